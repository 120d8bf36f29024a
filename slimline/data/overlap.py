"""Keeping the rows that are scored on out of the rows that are fitted on.

Two rows are the same if the model gets the same input for them, in any one window, whatever their labels.
"""

from __future__ import annotations

import random
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from compression_core.data.splits import HELD_OUT, MAX_DEV_ROWS
from compression_core.data.store import column_values
from compression_core.errors import InputError
from compression_core.task import Feature, Row, Split, Splits
from compression_core.terminal import say, warn
from slimline.data.task_data import TaskData

LEAST_LEFT = 0.1  # the share of the training rows below which the shared rows are divided between the splits
_ROWS_AT_ONCE, _PROBED_ROWS, _COMPARED_CHARACTERS = 500, 8, 128
_UNSEEN = re.compile(r"[\x00-\x1f\xad\u0300-\u036f\u200b-\u200f\ufeff]")

Numbered = Iterable[tuple[int, Feature]]
"""Features, each with the index of its row in the split."""


@dataclass(frozen=True, kw_only=True)
class _CheckedSplits(Splits):
    overlap: dict[str, int]


def overlap_of(data: TaskData) -> dict[str, int] | None:
    """Return how many dev and test rows were also training rows, and how many rows each split lost for that."""
    splits = data.task.splits
    return splits.overlap if isinstance(splits, _CheckedSplits) else None


def without_overlap(
    data: TaskData, fine_tunes: bool, training: Numbered | None = None, *, divide: bool = True
) -> TaskData:
    """Return the data without the training rows that are in dev or test. `training` has all their features, if at hand.

    If that leaves next to nothing, half of the shared rows leave dev and test instead, provided that we may `divide`.
    """
    options, splits = data.options, data.task.splits
    scored = {name: split for name in ("dev", "test") if (split := getattr(splits, name)) is not None}
    hashes = {name: _hashed(data, _encoded(data, split, range(len(split)))) for name, split in scored.items()}
    if training is None:
        training = _encoded(data, splits.train, _possible_duplicates(data, [*scored.values()]))
    train, overlap = _hashed(data, training), dict[str, int]()
    duplicates = _rows_among(hashes["dev"], train[:, 1])
    if splits.dev.source.endswith(HELD_OUT) and 0 < 2 * len(duplicates) <= len(splits.dev):
        # The choice of these rows was ours, and a text that recurs is one that training can least do without.
        scored["dev"] = _without(splits.dev, duplicates)
        hashes["dev"] = hashes["dev"][~np.isin(hashes["dev"][:, 0], duplicates)]
        hashes["dev"][:, 0] -= np.searchsorted(duplicates, hashes["dev"][:, 0])
        overlap["removed_from_dev"] = len(duplicates)
        say(f"{len(duplicates):,} of the held-out rows have a copy among the training rows, so they are not scored on.")
    shared = {name: _rows_among(found, train[:, 1]) for name, found in hashes.items()}
    overlap |= {f"{name}_rows": len(rows) for name, rows in shared.items()}

    removed = _rows_among(train, np.concatenate([*hashes.values()])[:, 1])
    if not (fine_tunes or options.trains or options.reads_training_text or options.prune_embeddings):
        removed = removed[:0]
    elif len(splits.train) - len(removed) < LEAST_LEFT * len(splits.train):
        for_training = _half_of(train[np.isin(train[:, 0], removed)], options.seed)
        for name, found in hashes.items():
            leaving = _rows_among(found, for_training)
            scored[name], hashes[name] = _without(scored[name], leaving), found[~np.isin(found[:, 0], leaving)]
            overlap[f"removed_from_{name}"] = overlap.get(f"removed_from_{name}", 0) + len(leaving)
        removed = _rows_among(train, np.concatenate([*hashes.values()])[:, 1])
        names = " or ".join(scored[name].source for name, rows in shared.items() if len(rows))
        problem = f"the rows of {splits.train.source} are all, or nearly all, in {names} too"
        if not (divide and all(scored.values())) or len(removed) == len(splits.train):
            raise InputError(f"{problem}, which leaves none to fit on; give training rows that are not scored on")
        warn(f"{problem}, so they are divided between fitting and scoring; give separate rows to use them all")
    overlap["removed_from_train"] = len(removed)
    parts: dict[str, Any] = {**vars(splits), **scored, "train": _without(splits.train, removed), "overlap": overlap}
    return replace(data, task=replace(data.task, splits=_CheckedSplits(**parts)))


def _encoded(data: TaskData, split: Split, indices: Sequence[int]) -> Iterator[tuple[int, Feature]]:
    for start in range(0, len(indices), _ROWS_AT_ONCE):
        part = indices[start : start + _ROWS_AT_ONCE]
        for feature in data.task.evaluator.encode(split.subset(part).take()):
            yield part[feature.example], feature


def _hashed(data: TaskData, features: Numbered) -> np.ndarray:
    """Return [features, 2]: the index of its row, and a hash of its inputs that is the same in every process."""
    names = [name for name in data.signature.inputs if name != "attention_mask"]
    pairs = ((row, hash(tuple(tuple(f.inputs.get(name, ())) for name in names))) for row, f in features)
    return np.fromiter(pairs, np.dtype((np.int64, 2)))


def _rows_among(hashed: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    return np.unique(hashed[np.isin(hashed[:, 1], hashes), 0])


def _half_of(hashed: np.ndarray, seed: int) -> np.ndarray:
    """Return the hashes of a random half of the distinct rows, or of all but as many as a held-out dev set has."""
    distinct = np.unique(hashed[np.unique(hashed[:, 0], return_index=True)[1], 1]).tolist()
    return np.array(
        random.Random(seed).sample(distinct, max(len(distinct) // 2, len(distinct) - MAX_DEV_ROWS)), np.int64
    )


def _without(split: Split, rows: np.ndarray) -> Split:
    return split.subset(np.delete(np.arange(len(split)), rows).tolist()) if len(rows) else split


def _possible_duplicates(data: TaskData, scored: Sequence[Split]) -> Sequence[int]:
    """Return the training rows whose texts start as a scored row's do. Only those are worth tokenising."""
    train = data.task.splits.train
    if not (len(train) and (fields := _text_fields(data, scored[0].sample(_PROBED_ROWS, seed=0).take()))):
        return range(len(train))
    # No more than the model is sure to see of each text of a pair.
    size = min(_COMPARED_CHARACTERS, max(data.task.settings.get("max_seq_length", np.inf) // 2 - 2, 1))

    def start(value: Any) -> str:
        """Without case, accents and spaces, which a tokenizer may ignore."""
        text = (value if isinstance(value, str) else "".join(value or ()))[: 4 * size]
        if not (text.isascii() and text.isprintable()):
            text = _UNSEEN.sub("", unicodedata.normalize("NFKD", text))
        return "".join(text.casefold().split())[:size]

    def starts(split: Split) -> Iterator[tuple[str, ...]]:
        return zip(*(map(start, column_values(split.rows, name)) for name in fields), strict=True)

    wanted = {texts for split in scored for texts in starts(split)}
    return [index for index, texts in enumerate(starts(train)) if texts in wanted]


def _text_fields(data: TaskData, rows: Sequence[Row]) -> list[str]:
    """Return the fields that hold the model's text or words: those that change its input when reversed."""

    def inputs(rows: Sequence[Row]) -> list[list[int]]:
        return [list(feature.inputs["input_ids"]) for feature in data.task.evaluator.encode(rows)]

    def backwards(value: Any) -> Any:
        """A list keeps its entries whole, so that tags stay valid."""
        return value[::-1] if all(isinstance(part, str) for part in value) else value

    fields, plain = [], inputs(rows)
    for name in rows[0]:
        with suppress(Exception):  # a label is no label any more, and a task may raise anything for it
            fields += [name] * (inputs([{**row, name: backwards(row[name])} for row in rows]) != plain)
    return fields
