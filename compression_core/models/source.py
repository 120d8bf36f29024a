"""What is known about a model before its weights are read. Importing this does not load Paddle."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from compression_core.errors import InputError
from compression_core.models.config import (
    check_head_is_named,
    head_kind,
    label_names,
    names_its_class,
    read_config,
    stack_shape,
)
from compression_core.models.families import Family
from compression_core.models.hub import Location, locate
from compression_core.models.shape import StackShape
from compression_core.models.tokenizer import lower_casing, padding_id, read_tokenizer, table_rows, uses_token_types
from compression_core.models.weights import read_arrays, weight_files
from compression_core.terminal import warn

_SPARE_ROWS = 512  # tables are often padded to a round size
_READ_FIRST = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
)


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
    shape: StackShape
    location: Location | None = field(default=None, repr=False)
    weights_digest: str | None = field(default=None, repr=False)  # of a live network

    @property
    def default_length(self) -> int:
        """The most tokens in one sequence, where the user does not say."""
        return self.max_length

    def weight_files(self) -> list[Path]:
        """Return the files that hold the weights, after downloading them if need be."""
        if self.folder is None:
            raise InputError(f"{self.name} is a live network, with no weight files; save it first")
        if self.location and self.location.download_weights:
            self.location.download_weights()
        return weight_files(self.folder)

    def check_length(self, max_seq_length: int) -> None:
        """Stop if the position table is too short for sequences of that many tokens."""
        if max_seq_length > self.max_length:
            raise InputError(
                f"--max_seq_length is {max_seq_length}, but {self.name} takes at most "
                f"{self.max_length} tokens; lower it"
            )

    def fingerprint(self, *, with_weights: bool = True) -> str:
        """Return a digest that changes with the config, the tokenizer or the weights."""
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True, default=str).encode())
        if self.tokenizer is not None:
            digest.update(self.tokenizer.to_str().encode())
        if known := self.weights_digest or (self.location and self.location.revision):
            digest.update(known.encode())
        elif with_weights:
            for path in self.weight_files():
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def open_source(
    name_or_path: str,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    config_file: str | None = None,
    lower_case: bool = False,
    with_weights: bool = True,
) -> Source:
    """Read a model's config and tokenizer, from a folder, the Hugging Face hub or PaddleNLP's."""
    name = str(name_or_path)
    replacement = Path(config_file).expanduser() if config_file else None
    if replacement and not replacement.is_file():
        raise InputError(f"{replacement}: no such file; give --config the path of a config.json")
    location = locate(name)
    family, config = read_config(location.folder, replacement)
    tokenizer, pad_token = read_tokenizer(location.folder)
    if lower_case:
        tokenizer = lower_casing(tokenizer)
    if with_weights and location.download_weights is None:
        for path in weight_files(location.folder):
            if not path.is_file():
                raise InputError(f"{path} is missing; copy or download the model again")
            if path.suffix == ".safetensors" and not names_its_class(config):  # only its header is read
                check_head_is_named(config, family, read_arrays(path), name)
    tokens, rows = table_rows(tokenizer), config["vocab_size"]
    if with_weights and "stack" not in config and rows - tokens > min(_SPARE_ROWS, rows / 4):
        warn(
            f"{name}: the tokenizer has {tokens:,} tokens, but the embedding table {rows:,}; "
            "check that it is the tokenizer that the model was trained with"
        )
    try:
        return describe(name, family, config, tokenizer, pad_token, location)
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"{replacement or name}: the config has an entry of the wrong form ({error!r}); restore it"
        ) from error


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
    pad_token: str | None = None,
    location: Location | None = None,
) -> Source:
    """Return the source with a normalised `config` and `tokenizer`, if the two fit each other."""
    pad_token_id, token_types = config["pad_token_id"], config["type_vocab_size"] > 1
    if tokenizer is not None:
        tokens = table_rows(tokenizer)
        if tokens > config["vocab_size"]:
            raise InputError(
                f"{name}: the tokenizer has {tokens} tokens, but the embedding table only "
                f"{config['vocab_size']}; use the tokenizer that the model was trained with"
            )
        token_types = token_types and uses_token_types(tokenizer)
        # Some configs keep BERT's 0 beside another family's tokenizer. Where positions are counted from
        # the config's id, though, that is the one to pad with.
        if not family.positions_after_padding:
            pad_token_id = padding_id(tokenizer, pad_token, pad_token_id)
    first_position = config["pad_token_id"] + 1 if family.positions_after_padding else 0
    kind, labels = head_kind(config), label_names(config)
    one_output = kind == "SequenceClassification" and len(labels) == 1
    return Source(
        name=name,
        folder=location.folder if location else None,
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
        shape=stack_shape(config),
        location=location,
    )
