"""Padding features into batches, and running any model over features, with NumPy alone."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from compression_core.errors import InputError
from compression_core.task import IGNORED, Feature, Output

Arrays = Mapping[str, np.ndarray]

Runner = Callable[[Arrays], Sequence[np.ndarray]]
"""A model in any runtime: named inputs in, one array for each output out."""

Logits = list[tuple[np.ndarray, ...]]
"""For each feature, each output without its padding."""


@dataclass(frozen=True)
class Batch:
    """Features padded to the longest of them."""

    inputs: dict[str, np.ndarray]
    targets: dict[str, np.ndarray]
    unread: np.ndarray | None = None  # [batch, length]: the positions whose outputs no answer depends on
    # In a step of several batches, each counts by its rows. These factors make a mean over its tokens, or over an
    # output's targets, count by those instead.
    weights: Mapping[str, float] = field(default_factory=dict)

    def weight(self, output: str = "attention_mask") -> float:
        return self.weights.get(output, 1.0)

    @property
    def real(self) -> np.ndarray:
        return self.inputs["attention_mask"] > 0

    @property
    def read(self) -> np.ndarray:
        return self.real if self.unread is None else self.real & ~self.unread

    @property
    def lengths(self) -> np.ndarray:
        return self.real.sum(axis=1)

    @property
    def starts(self) -> np.ndarray:
        """Where each sequence starts among the batch's real tokens."""
        return np.cumsum(self.lengths) - self.lengths


@dataclass(frozen=True)
class Signature:
    """What a model takes and gives."""

    inputs: tuple[str, ...]
    outputs: tuple[Output, ...]
    pad_token_id: int

    @classmethod
    def of(cls, model: Any) -> Signature:
        """Return the signature of a `Model` with a built-in head."""
        head = model.head
        several = head.problem_type == "multi_label_classification"
        sequence_kind = "multi_label" if several else "regression" if len(head.labels) == 1 else "class"
        outputs = {
            "SequenceClassification": (Output("logits", sequence_kind),),
            "TokenClassification": (Output("logits", "token"),),
            "QuestionAnswering": (Output("start_logits", "position"), Output("end_logits", "position")),
        }
        if head.kind not in outputs:
            raise InputError(f"{head.kind} is not a built-in head, so its outputs must be named")
        return cls(model.source.input_names, outputs[head.kind], model.source.pad_token_id)

    def collate(self, features: Sequence[Feature]) -> Batch:
        """Return the features as one batch, padded on the right."""
        inputs = {}
        for name in self.inputs:
            if name == "attention_mask":
                rows: list[Sequence[int]] = [[1] * length(feature) for feature in features]
            else:
                rows = [feature.inputs.get(name, [0] * length(feature)) for feature in features]
            inputs[name] = _padded(rows, self.pad_token_id if name == "input_ids" else 0)
        per_token = {output.name for output in self.outputs if output.kind.per_token}
        targets = {}
        for name in features[0].targets:
            values = [feature.targets[name] for feature in features]
            targets[name] = _padded(values, IGNORED) if name in per_token else np.asarray(values)
        return Batch(inputs, targets, _padded([~read_positions(feature) for feature in features], 1) > 0)

    def sorted_batches(self, features: Sequence[Feature], size: int) -> Iterator[tuple[list[int], Batch]]:
        """Yield batches of features of like length, each with its features' indices."""
        order = sorted(range(len(features)), key=lambda index: length(features[index]))
        for start in range(0, len(order), size):
            indices = order[start : start + size]
            yield indices, self.collate([features[index] for index in indices])

    def run(self, runner: Runner, features: Sequence[Feature], size: int) -> Logits:
        """Return the logits of every feature, in the features' order."""
        logits: Logits = [()] * len(features)
        # The longest go first. A runtime can reuse their memory for shorter ones, but not the other way round.
        for indices, batch in [*self.sorted_batches(features, size)][::-1]:
            arrays = runner(batch.inputs)
            for row, index in enumerate(indices):
                logits[index] = tuple(
                    array[row, : length(features[index])] if output.per_position else array[row]
                    for output, array in zip(self.outputs, arrays, strict=True)
                )
        return logits


def text_batches(model: Any, texts: Sequence[str | tuple[str, str]], size: int = 16) -> list[Batch]:
    """Return texts, or pairs of them, as batches for a `Model`, truncated as its tokenizer was saved to."""
    source = model.source
    tokenizer = copy.deepcopy(source.tokenizer)
    tokenizer.enable_truncation(source.default_length, direction=source.truncation_side)
    features = [Feature(0, {"input_ids": e.ids, "token_type_ids": e.type_ids}) for e in tokenizer.encode_batch(texts)]
    return [batch for _, batch in Signature(source.input_names, (), source.pad_token_id).sorted_batches(features, size)]


def length(feature: Feature) -> int:
    return len(feature.inputs["input_ids"])


def read_positions(feature: Feature) -> np.ndarray:
    """Return whether an answer depends on the outputs at each position."""
    read = np.full(length(feature), feature.read is None)
    read[list(feature.read or ())] = True
    return read


def _padded(rows: Sequence[Sequence[int] | np.ndarray], filler: int) -> np.ndarray:
    array = np.full((len(rows), max(map(len, rows))), filler, dtype=np.int64)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array
