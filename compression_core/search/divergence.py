"""How far a model's answers have moved from the original's. Unlike a score, this has little luck in it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from compression_core.batches import Logits, read_positions
from compression_core.models.packing import MASKED
from compression_core.pruning.curvature import TEMPERATURE
from compression_core.task import Feature, Output

_SCALES = np.geomspace(2 / 3, 3 / 2, 17)


def divergence(found: Logits, expected: Logits, features: Sequence[Feature], outputs: Sequence[Output]) -> float:
    """Return the mean squared distance between the softened answers' probabilities, summed over the outputs.

    Like a score, it is bounded for one answer, and takes no notice of which unlikely answer is the least so. Logits
    that are only less bold give the same answers, so `found` is taken at the scale that suits it best. For a
    regression, this is the squared error over the variance.
    """
    total = 0.0
    for index, output in enumerate(outputs):
        ours, theirs = (_rows(logits, features, index, output) for logits in (found, expected))
        if output.kind == "regression":
            total += float(np.mean((ours - theirs) ** 2) / max(theirs.var(), 1e-12))
        else:
            wanted = softmax(theirs / TEMPERATURE, 1)
            total += min(((softmax(ours * s / TEMPERATURE, 1) - wanted) ** 2).sum(axis=1).mean() for s in _SCALES)
    return float(total)


def divergence_of_harm(sample: Logits, features: Sequence[Feature], outputs: Sequence[Output]) -> float:
    """Return about how much divergence each unit of a pruner's harm on `sample` stands for."""
    scales = []
    for index, output in enumerate(outputs):
        rows = _rows(sample, features, index, output)
        spread = max(rows.var(), 1e-12) if output.kind == "regression" else 2 * TEMPERATURE**2
        scales.append(1 / len(rows) / spread)
    return float(np.mean(scales))


def _rows(logits: Logits, features: Sequence[Feature], index: int, output: Output) -> np.ndarray:
    """Return what is read of one output as a matrix, in which each row is a choice between its columns."""
    parts = [row[index].astype(np.float64) for row in logits]
    if output.per_position:
        parts = [part[read_positions(feature)] for part, feature in zip(parts, features, strict=True)]
    if output.kind == "position":
        width = max(map(len, parts))
        return np.stack([np.pad(part, (0, width - len(part)), constant_values=MASKED) for part in parts])
    rows = np.vstack(parts)
    return np.stack([rows.ravel(), np.zeros(rows.size)], axis=1) if output.kind == "multi_label" else rows
