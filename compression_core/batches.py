"""Padding features into batches, and running any model over features, with NumPy alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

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
    densities: Mapping[str, float] = field(default_factory=dict)

    def density(self, output: str = "attention_mask") -> float:
        return self.densities.get(output, 1.0)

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

    def collate(self, features: Sequence[Feature]) -> Batch:
        """Return the features as one batch, padded on the right."""
        inputs = {}
        for name in self.inputs:
            if name == "attention_mask":
                rows: list[Sequence[int]] = [[1] * length(feature) for feature in features]
            else:
                rows = [feature.inputs.get(name, [0] * length(feature)) for feature in features]
            inputs[name] = _padded(rows, self.pad_token_id if name == "input_ids" else 0)
        kinds = {output.name: output.kind for output in self.outputs}
        targets = {}
        for name in features[0].targets:
            values = [feature.targets[name] for feature in features]
            targets[name] = _padded(values, IGNORED) if kinds.get(name) == "token" else np.asarray(values)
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


def as_one_step(batches: Sequence[Batch], outputs: Sequence[Output]) -> list[Batch]:
    """Return the batches with the densities at which their losses add up to that of one batch of them all."""
    counts = {"attention_mask": [batch.real.sum() for batch in batches]}
    for output in (output for output in outputs if output.name in batches[0].targets):
        counts[output.name] = [has_label(output, batch.targets[output.name]).sum() for batch in batches]
    rows = np.array([len(batch.lengths) for batch in batches])
    factors = {name: np.array(found) / max(sum(found), 1) * rows.sum() / rows for name, found in counts.items()}
    return [replace(batch, densities={n: float(f[at]) for n, f in factors.items()}) for at, batch in enumerate(batches)]


def has_label(output: Output, targets: np.ndarray) -> np.ndarray:
    """Return which entries of an output's targets count in its loss."""
    return ~np.isnan(targets) if output.kind == "regression" else targets != IGNORED


def length(feature: Feature) -> int:
    return len(feature.inputs["input_ids"])


def read_positions(feature: Feature) -> np.ndarray:
    """Return whether an answer depends on the outputs at each position."""
    read = np.full(length(feature), feature.read is None)
    read[list(feature.read or ())] = True
    return read


def by_output(logits: Logits, outputs: Sequence[Output]) -> list[np.ndarray]:
    """Return each output as one matrix, with a row for each feature or each real position."""
    matrices = []
    for index, output in enumerate(outputs):
        parts = [feature[index] for feature in logits]
        rows = np.concatenate(parts) if output.per_position else np.stack(parts)
        matrices.append(rows.reshape(len(rows), -1))
    return matrices


def relative_error(found: Logits, expected: Logits, outputs: Sequence[Output]) -> float:
    """Return the root mean square difference of the logits, as a share of how much they vary.

    They vary between the labels of one row as well as between rows, so a sample that holds only one
    class still has a scale. With several outputs, the worst counts.
    """
    pairs = zip(by_output(found, outputs), by_output(expected, outputs), strict=True)
    return float(np.max([np.sqrt(np.mean((a - b) ** 2)) / max(b.std(), 1e-6) for a, b in pairs]))


def _padded(rows: Sequence[Sequence[int] | np.ndarray], filler: int) -> np.ndarray:
    array = np.full((len(rows), max(map(len, rows))), filler, dtype=np.int64)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array
