"""How far a model's outputs have moved from the original's. Unlike a score, this has little luck in it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compression_core.batches import Logits
from compression_core.task import Feature, Output
from slimline.evaluation.logits import read_rows

_FLOAT_NOISE = 1e-12


def divergence(found: Logits, expected: Logits, features: Sequence[Feature], outputs: Sequence[Output]) -> float:
    """Return the sum of the outputs' divergences, each by its own kind."""
    total = sum(
        output.kind.divergence(read_rows(found, features, index, output), read_rows(expected, features, index, output))
        for index, output in enumerate(outputs)
    )
    return total if total > _FLOAT_NOISE else 0.0


def divergence_per_saliency(sample: Logits, features: Sequence[Feature], outputs: Sequence[Output]) -> float:
    """Return about how much divergence each unit of a pruner's saliency on `sample` stands for."""
    units = [o.kind.saliency_unit(read_rows(sample, features, index, o)) for index, o in enumerate(outputs)]
    return float(np.mean(np.reciprocal(units)))
