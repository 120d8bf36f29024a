"""Planning the cut of a stored model to the tokens of a corpus, and writing the cut model."""

from __future__ import annotations

import itertools
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from compression_core.errors import InputError
from compression_core.models.source import Source, refuse_strays
from compression_core.models.weights import PADDLE_WEIGHTS, PRETRAINING_HEADS, as_float32
from slimline.console import progress
from slimline.data.task_data import TaskData
from slimline.storage.output_folder import write_json
from slimline.vocabulary.embeddings import cut_weights, special_ids
from slimline.vocabulary.pieces import Pieces
from slimline.vocabulary.selection import choose_tokens
from slimline.vocabulary.tokenizer import cut_tokenizer, save_tokenizer

FILES = (PADDLE_WEIGHTS, "vocab.txt", "tokenizer.json", "tokenizer_config.json", "config.json")

_ROWS_AT_ONCE = 500
_STALE_KEYS = ("_name_or_path", "dtype", "torch_dtype", "transformers_version", "tokenizer_class")
_HEAD_KEYS = ("head_kind", "head_settings", "labels", "id2label", "label2id", "num_labels", "problem_type")


@dataclass(frozen=True)
class Cut:
    """The tokens and positions of a model that are kept."""

    source: Source
    pieces: Pieces  # of the uncut tokenizer
    kept: Sequence[int]  # the old id of each new one
    max_length: int

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return cut_tokenizer(self.pieces, self.kept)

    def save(self, folder: Path) -> None:
        """Write the cut model into `folder`, which exists."""
        self.write(folder, *self._uncut(), self.source.tokenizer_settings)

    def write(
        self, folder: Path, weights: Mapping[str, np.ndarray], config: dict[str, Any], settings: Mapping[str, Any]
    ) -> None:
        """Write the cut of these weights, this config and these settings of the tokenizer."""
        source = self.source
        config = config | {"pad_token_id": source.pad_token_id}
        weights, changes = cut_weights(weights, config, source.family, self.kept, self.max_length)
        with (folder / PADDLE_WEIGHTS).open("wb") as file:  # Paddle's own format is a pickle
            pickle.dump({name: _widened(array) for name, array in weights.items()}, file, protocol=4)
        write_json(folder / "config.json", config | changes)
        pad_token = source.tokenizer.id_to_token(source.pad_token_id)
        length = min(source.default_length, self.max_length)
        save_tokenizer(self.tokenizer, folder, {**settings, "pad_token": pad_token, "model_max_length": length})

    def _uncut(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return the source's weights and config, less any head that no task would use."""
        source = self.source
        stored = source.weights()
        config = {key: value for key, value in source.config.items() if key not in _STALE_KEYS}
        if source.family.convert:  # its weights are now our encoder's
            config["stack"] = asdict(source.encoder_config)
        if source.head_kind is None:
            weights = stored.bare
            config = {key: value for key, value in config.items() if key not in _HEAD_KEYS}
            config["architectures"] = [f"{source.family.classes}Model"]
        else:
            weights = {stored.prefix + name: array for name, array in stored.bare.items()} | stored.head
        return {name: array for name, array in weights.items() if not name.startswith(PRETRAINING_HEADS)}, config


def plan_cut(source: Source, sequences: Iterable[Sequence[int]], size: int, max_length: int, origin: str) -> Cut:
    """Return the cut to at most `size` tokens, from the token ids of each text of the corpus `origin`."""
    pieces = Pieces(source.tokenizer)
    counts = Counter(itertools.chain.from_iterable(sequences))
    if not counts.keys() - pieces.special:
        raise InputError(f"{origin} has no text that {source.name} has tokens for; check the file and its columns")
    named = {*special_ids(source.config).values()} & pieces.tokens.keys()
    return Cut(source, pieces, choose_tokens(pieces, counts, size, {source.pad_token_id, *named}), max_length)


def plan_cut_for(data: TaskData, source: Source) -> Cut:
    """Return the cut of `--prune_embeddings`, from the training text exactly as the task gives it to the model."""
    train, options = data.task.splits.train, data.options

    def sequences() -> Iterator[Sequence[int]]:
        for start in progress(range(0, len(train), _ROWS_AT_ONCE), "counting tokens"):
            rows = train.subset(range(start, min(start + _ROWS_AT_ONCE, len(train)))).take()
            yield from (feature.inputs["input_ids"] for feature in data.task.evaluator.encode(rows))

    return plan_cut(source, sequences(), options.max_vocab_size, options.max_seq_length, train.source)


def check_folder(path: Path) -> None:
    """Raise unless a cut model may be written to `path`."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file; give --output_dir the name of a folder")
    refuse_strays(path, FILES)


def _widened(array: np.ndarray) -> np.ndarray:
    """Return floats of any width as float32. The type code H is that of bfloat16's raw bits."""
    return as_float32(array) if array.dtype.char in "efdH" else np.array(array)
