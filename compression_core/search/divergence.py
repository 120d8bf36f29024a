"""How far a model's answers have moved from the original's. Unlike a score, this has little luck in it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compression_core.batches import Logits, by_output
from compression_core.pruning.curvature import TEMPERATURE
from compression_core.task import Output

_SCALES = np.geomspace(2 / 3, 3 / 2, 17)


def divergence(found: Logits, expected: Logits, outputs: Sequence[Output]) -> float:
    """Return the Kullback–Leibler divergence of the softened answers, summed over the outputs.

    Logits that are only less bold give the same answers, so `found` is taken at the scale that suits it best.
    For a regression, this is the squared error over the variance.
    """
    total = 0.0
    for index, output in enumerate(outputs):
        ours, theirs = (_rows([(row[index],) for row in logits], output) for logits in (found, expected))
        if output.kind == "regression":
            total += float(np.mean((ours - theirs) ** 2) / max(theirs.var(), 1e-12))
        else:
            wanted = _log_softmax(theirs)
            chances = np.exp(wanted)
            total += min(float((chances * (wanted - _log_softmax(s * ours))).sum(axis=1).mean()) for s in _SCALES)
    return max(total, 0.0)


def divergence_of_harm(sample: Logits, outputs: Sequence[Output]) -> float:
    """Return the divergence, to second order, for each unit of a pruner's harm a sequence on text like `sample`."""
    scales = []
    for index, output in enumerate(outputs):
        rows = _rows([(row[index],) for row in sample], output)
        spread = max(rows.var(), 1e-12) if output.kind == "regression" else 2 * TEMPERATURE**2
        scales.append(len(sample) / len(rows) / spread)
    return float(np.mean(scales))


def _rows(logits: Logits, output: Output) -> np.ndarray:
    """Return one output as a matrix, in which each row is a choice between its columns."""
    if output.kind == "position":
        rows = np.full((len(logits), max(len(row) for (row,) in logits)), -1e4)
        for padded, (row,) in zip(rows, logits, strict=True):
            padded[: len(row)] = row
        return rows
    rows = by_output(logits, [output])[0].astype(np.float64)
    return np.stack([rows.ravel(), np.zeros(rows.size)], axis=1) if output.kind == "multi_label" else rows


def _log_softmax(rows: np.ndarray) -> np.ndarray:
    shifted = (rows - rows.max(axis=1, keepdims=True)) / TEMPERATURE
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
