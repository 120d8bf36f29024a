"""A split's logits as matrices, and the distance between two models'."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compression_core.batches import Logits, read_positions
from compression_core.task import Feature, Output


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


def read_rows(logits: Logits, features: Sequence[Feature], index: int, output: Output) -> list[np.ndarray]:
    """Return output `index` of each feature, with only the positions that a prediction depends on."""
    rows = [row[index].astype(np.float64) for row in logits]
    if not output.per_position:
        return rows
    return [row[read_positions(feature)] for row, feature in zip(rows, features, strict=True)]
