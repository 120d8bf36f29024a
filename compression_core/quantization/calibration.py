"""Calibration: activation scales from the inputs of a model's matmuls, in memory that does not grow with the data."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from compression_core.batches import Batch
from compression_core.quantization.quantizable import Factors, Quantizable
from compression_core.quantization.spec import ActivationScale, Scales
from compression_core.quantization.thresholds import Extremes, Histogram, choose_scale, min_max_scale


class Ranges:
    """The least and the largest value of each feature of a matmul's input. Each range holds zero."""

    def __init__(self) -> None:
        self.low = self.high = np.zeros(1, np.float32)
        self._squares, self._count = 0.0, 0

    def add(self, tokens: np.ndarray) -> None:
        self.low, self.high = np.minimum(self.low, tokens.min(axis=0)), np.maximum(self.high, tokens.max(axis=0))
        self._squares += float(np.vdot(tokens, tokens))
        self._count += tokens.size

    @property
    def largest(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)

    @property
    def root_mean_square(self) -> float:
        return math.sqrt(self._squares / self._count)

    def min_max_scale(self, factors: np.ndarray | float = 1.0) -> ActivationScale:
        """Return the static scale that clips none of the values, once they are multiplied by `factors`."""
        return min_max_scale(Extremes(float((self.low * factors).min()), float((self.high * factors).max())))


def feature_ranges(model: Quantizable, batches: Iterable[Batch]) -> dict[str, Ranges]:
    ranges = {name: Ranges() for name in model.matmuls}
    model.observe(batches, lambda name, tokens, _: ranges[name].add(tokens))
    return ranges


def static_scales(
    model: Quantizable,
    batches: Callable[[], Iterable[Batch]],
    algorithms: Sequence[str],
    factors: Factors | None = None,
) -> dict[str, Scales]:
    """Return each algorithm's scales, from two passes over the `batches` that all algorithms share."""
    extremes = {name: Extremes() for name in model.matmuls}

    def add_examples(name: str, tokens: np.ndarray, counts: np.ndarray) -> None:
        extremes[name].add(np.split(tokens, np.cumsum(counts)[:-1]))

    model.observe(batches(), add_examples, factors)
    histograms = {name: Histogram(found) for name, found in extremes.items()}
    model.observe(batches(), lambda name, tokens, _: histograms[name].add(tokens), factors)
    return {
        algorithm: {name: choose_scale(algorithm, histogram) for name, histogram in histograms.items()}
        for algorithm in algorithms
    }


def dynamic_scales(model: Quantizable, batches: Iterable[Batch], factors: Factors | None = None) -> Scales:
    """Return per-token dynamic scales, each with its zero point where its tokens usually have zero.

    GELU's output is hardly ever negative, and a norm's outliers lie on one side, so a zero point in
    the middle would waste half of the codes.
    """
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def add(name: str, tokens: np.ndarray, _: np.ndarray) -> None:
        below, above = np.maximum(-tokens.min(axis=1), 0), np.maximum(tokens.max(axis=1), 0)
        totals[name] += (below / np.maximum(below + above, 1e-12)).sum(), len(tokens)

    model.observe(batches, add, factors)
    return {
        name: ActivationScale(None, int(np.clip(round(255 * share / count), 1, 254)))
        for name, (share, count) in totals.items()
    }
