"""What is known about a model before its weights are read. Importing this does not load Paddle."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from tokenizers import Tokenizer

from compression_core.errors import InputError
from compression_core.models.adapter import Adapter, read_adapter
from compression_core.models.config import (
    ADAPTER_CONFIG,
    CONFIG_FILES,
    check_head_is_named,
    cross_encoder_settings,
    head_kind,
    head_outputs,
    label_names,
    names_its_class,
    read_config,
    read_encoder_config,
)
from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.families import Family
from compression_core.models.location import Location
from compression_core.models.tokenizer import VOCABULARY_FILES, lower_casing, read_tokenizer, special_tokens, table_rows
from compression_core.models.tokenizer_config import SETTINGS_FILES, TokenizerConfig
from compression_core.models.weights import StoredWeights, read_weights
from compression_core.terminal import warn

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SPARE_ROWS = 512  # tables are often padded to a round size
_READ_FIRST = ("model.safetensors", "model.safetensors.index.json", ADAPTER_CONFIG, *SETTINGS_FILES)


@dataclass(frozen=True)
class Source:
    """A model's config, tokenizer and trained head."""

    name: str
    folder: Path | None  # a local folder or a hub's snapshot; None for a live network
    family: Family
    config: Mapping[str, Any] = field(repr=False)  # with PaddleNLP's key names
    tokenizer: Tokenizer = field(repr=False)  # None only for a live network that came without one
    input_names: tuple[str, ...]
    pad_token_id: int
    max_length: int  # the most tokens that the position table allows
    head_kind: str | None  # None for a bare or pretraining checkpoint
    labels: tuple[str, ...]
    problem_type: str | None
    head_settings: Mapping[str, Any]
    encoder_config: EncoderConfig
    location: Location | None = field(default=None, repr=False)  # with an adapter, the base model's
    weights_digest: str | None = field(default=None, repr=False)  # of a live network
    adapter: Adapter | None = field(default=None, repr=False)
    model_max_length: int | None = None  # the length that the tokenizer was saved with
    truncation_side: str = "right"  # the end at which a text that is too long loses tokens

    @property
    def default_length(self) -> int:
        """The most tokens in one sequence, where the user does not say."""
        return min(self.model_max_length or self.max_length, self.max_length)

    @property
    def tokenizer_settings(self) -> dict[str, Any]:
        """What a saved model needs beside its tokenizer.json to read text as this one does."""
        return {
            "model_max_length": self.default_length,
            "truncation_side": self.truncation_side,
            "model_input_names": list(self.input_names),
        }

    def weight_files(self) -> list[Path]:
        """Return the files that hold the weights, with an adapter's last, after downloading them if need be."""
        if self.location is None:
            raise InputError(f"{self.name} is a live network, with no weight files; save it first")
        return [*self.location.weight_files(), *([self.adapter.file] if self.adapter else [])]

    def fetched(self, file: str) -> Path | None:
        """Return a file that was saved with the model, by its relative path, if there is one."""
        location = self.adapter.location if self.adapter else self.location
        return location.fetched(file) if location else None

    def weights(self) -> StoredWeights:
        """Return the weights, with any adapter merged into them."""
        files = self.weight_files()
        stored = read_weights(files[:-1] if self.adapter else files, self.family, self.encoder_config.hidden_size)
        stored = self.adapter.merged(stored, self.family) if self.adapter else stored
        check_head_is_named(self.config, self.family, stored.head, self.name)
        return stored.converted(self.family, self.config, self.name)

    def open_arguments(self, revision: str | None, subfolder: str | None, config_file: str | None) -> dict[str, Any]:
        """Return the `name` and the other arguments of `open_source` that open this very model from any folder."""
        found = {"name": self.name, "revision": revision, "subfolder": subfolder}
        if Path(self.name).expanduser().is_dir():
            found = {"name": str(self.folder)}
        elif not self.adapter:
            found["revision"] = getattr(self.location, "commit", None)
        found["config_file"] = config_file and str(Path(config_file).expanduser().absolute())
        return {key: value for key, value in found.items() if value}

    def check_length(self, max_seq_length: int) -> None:
        """Stop if the position table is too short for sequences of that many tokens."""
        if max_seq_length > self.max_length:
            raise InputError(
                f"--max_seq_length is {max_seq_length}, but {self.name} takes at most "
                f"{self.max_length} tokens; lower it"
            )

    def fingerprint(self, *, with_weights: bool = True) -> str:
        """Return a digest that changes with the config, the tokenizer or the weights."""
        settings = [self.config, self.tokenizer_settings, self.adapter and self.adapter.settings]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        if self.tokenizer is not None:
            digest.update(self.tokenizer.to_str().encode())
        digest.update((self.weights_digest or "").encode())
        if self.location:
            digest.update(self.location.fingerprint(with_weights=with_weights))
        if self.adapter:
            digest.update(self.adapter.location.fingerprint(with_weights=with_weights))
        return digest.hexdigest()


def open_source(
    name_or_path: str,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    config_file: str | None = None,
    lower_case: bool = False,
    with_weights: bool = True,
    dry_run: bool = False,
) -> Source:
    """Read a model's config and tokenizer, from a folder, the Hugging Face hub or PaddleNLP's.

    Weights are downloaded only if nothing less shows the head's size, and never for a `dry_run`.
    """
    name = str(name_or_path)
    replacement = Path(config_file).expanduser() if config_file else None
    if replacement and not replacement.is_file():
        raise InputError(f"{replacement}: no such file; give --config the path of a config.json")
    own = _locate(name, revision, subfolder)
    adapter = read_adapter(own)
    base = _base_of(adapter) if adapter else own
    own_config = bool(replacement) or own.has_any(CONFIG_FILES)
    family, config = read_config((own if own_config else base).folder, replacement)
    try:
        shapes = {}
        if adapter:
            shapes = adapter.shapes(may_download=not dry_run)
            config = adapter.adapted(config, shapes, family, own=own_config)
        config |= cross_encoder_settings(own.folder, config)
        tokenizer, settings = read_tokenizer(_tokenizer_folder(own, base), config)
        if lower_case:
            tokenizer = lower_casing(tokenizer)
        if with_weights:
            if base.revision is None:
                base.weight_files()  # a missing one is named at once
            has_labels = bool(label_names(config)) and "head_kind" not in config
            if head_outputs(shapes) is None and (has_labels or not names_its_class(config)):
                shapes = base.shapes(may_download=has_labels and not dry_run) | shapes
            check_head_is_named(config, family, shapes, name)
            _warn_of_spare_rows(name, config, table_rows(tokenizer))
        config = _with_a_label_each(name, config, head_outputs(shapes))
        source = describe(name, family, config, tokenizer, settings)
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"{replacement or name}: the config has an entry of the wrong form ({error!r}); restore it"
        ) from error
    return replace(source, folder=own.folder, location=base, adapter=adapter)


def _locate(name: str, revision: str | None = None, subfolder: str | None = None) -> Location:
    """Find `name` on this machine, on the Hugging Face hub or among PaddleNLP's models, in that order."""
    path, inner = Path(name).expanduser(), PurePosixPath(subfolder or "")
    if inner.is_absolute() or ".." in inner.parts:
        raise InputError(f"--model_subfolder is {subfolder}; name a folder inside the model's, such as checkpoint-500")
    if name and path.is_dir():
        if revision:
            raise InputError(f"--model_revision is for a model on the hub, and {name} is a folder; leave it out")
        if not (path / inner).is_dir():
            raise InputError(f"{name} has no folder {inner}; check --model_subfolder")
        return Location((path / inner).absolute())
    if path.is_file():
        raise InputError(f"{name} is a file; pass the model's folder, {path.parent}")
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f'the model folder "{name}" does not exist; check the path')
    from compression_core.models.hub import find_on_hubs  # only now, since its libraries are slow to import

    return find_on_hubs(name, revision, inner)


def _tokenizer_folder(own: Location, base: Location) -> Path:
    """An adapter may leave the tokenizer to its base model, and a `Trainer`'s checkpoint to the folder around it."""
    around = [Location(own.folder.parent)] if re.fullmatch(r"checkpoint-\d+", own.folder.name) else []
    return next((place for place in (own, *around) if place.has_any(VOCABULARY_FILES)), base).folder


def _base_of(adapter: Adapter) -> Location:
    """Return the model that an adapter was trained on."""
    name, folder = str(adapter.settings["base_model_name_or_path"]), adapter.location.folder
    try:
        base = _locate(name, None if Path(name).expanduser().is_dir() else adapter.settings.get("revision"))
    except InputError as error:
        raise InputError(
            f"{folder / ADAPTER_CONFIG}: its base_model_name_or_path cannot be opened, since {error}"
        ) from error
    if base.has_any([ADAPTER_CONFIG]) and base.folder.resolve() != folder.resolve():
        raise InputError(
            f"{folder / ADAPTER_CONFIG}: its base model {name} is an adapter too; merge that one with PEFT's "
            "merge_and_unload(), and name the result as base_model_name_or_path"
        )
    return base


def _warn_of_spare_rows(name: str, config: Mapping[str, Any], tokens: int) -> None:
    rows = config["vocab_size"]
    if "stack" not in config and rows - tokens > min(_SPARE_ROWS, rows / 4):
        warn(
            f"{name}: the tokenizer has {tokens:,} tokens, but the embedding matrix {rows:,}; "
            "check that it is the tokenizer that the model was trained with"
        )


def _with_a_label_each(name: str, config: dict[str, Any], outputs: int | None) -> dict[str, Any]:
    """Return the config with a label for each of the head's outputs."""
    named, labels = label_names(config), label_names(config, outputs)
    if named == labels:
        return config
    if any(label != f"LABEL_{index}" for index, label in enumerate(named)):
        warn(
            f"{name}: the config names {len(named)} label(s), but the head has {outputs} output(s), "
            f"which are taken to be {', '.join(labels)}; to name them otherwise, correct id2label"
        )
    by_name = {label: index for index, label in enumerate(labels)}
    return config | {"id2label": dict(enumerate(labels)), "label2id": by_name, "num_labels": len(labels)}


def refuse_strays(folder: Path, written: Collection[str]) -> None:
    """Stop if a model that is saved in `folder`, as the files `written`, would be read with another's files."""
    if strays := [name for name in _READ_FIRST if name not in written and (folder / name).exists()]:
        raise InputError(
            f"{folder} holds another model's {strays[0]}, which would be read with the one that is saved there; "
            "remove it, or choose another --output_dir"
        )


def describe(
    name: str,
    family: Family,
    config: Mapping[str, Any],
    tokenizer: Tokenizer | None,
    settings: TokenizerConfig,
) -> Source:
    """Return the source with a normalised `config` and `tokenizer`, if the two fit each other."""
    pad_token_id, token_types = config["pad_token_id"], settings.token_types and config["type_vocab_size"] > 1
    if tokenizer is not None:
        tokens = table_rows(tokenizer)
        if tokens > config["vocab_size"]:
            raise InputError(
                f"{name}: the tokenizer has {tokens} tokens, but the embedding matrix only "
                f"{config['vocab_size']}; use the tokenizer that the model was trained with"
            )
        token_types = token_types and any(tokenizer.encode("a", "a").type_ids)  # a pair has two types
        # Some configs keep BERT's 0 beside another family's tokenizer. Where positions are counted from
        # the config's id, though, that is the one to pad with.
        pad_token = special_tokens(tokenizer, {"pad_token": settings.pad_token}).get("pad")
        if pad_token and not family.positions_after_padding:
            pad_token_id = tokenizer.token_to_id(pad_token)
    first_position = config["pad_token_id"] + 1 if family.positions_after_padding else 0
    kind, labels = head_kind(config), label_names(config)
    one_output = kind == "SequenceClassification" and len(labels) == 1
    return Source(
        name=name,
        folder=None,
        family=family,
        config=config,
        tokenizer=tokenizer,
        input_names=("input_ids", "attention_mask", *(["token_type_ids"] if token_types else [])),
        pad_token_id=pad_token_id,
        max_length=config["max_position_embeddings"] - first_position,
        head_kind=kind,
        labels=labels,
        problem_type=(config.get("problem_type") or ("regression" if one_output else None)) if kind else None,
        head_settings=config.get("head_settings", {}),
        encoder_config=read_encoder_config(config),
        model_max_length=settings.model_max_length,
        truncation_side=settings.truncation_side,
    )
