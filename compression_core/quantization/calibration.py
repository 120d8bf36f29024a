"""Watching the inputs of a model's products, in memory that does not grow with the data."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from compression_core import team
from compression_core.batches import Batch
from compression_core.quantization.plan import Scaling
from compression_core.quantization.subject import Quantisable, See, subject_of
from compression_core.quantization.thresholds import Extremes, Histogram, choose_scaling, min_max_scaling

Factors = Mapping[str, np.ndarray] | None
"""A plan's smoothing factors. An input is watched as it is after them."""


def observe(model: Quantisable, batches: Iterable[Batch], see: See, factors: Factors = None) -> None:
    def show(name: str, tokens: np.ndarray, counts: np.ndarray) -> None:
        see(name, tokens * factors[name] if factors and name in factors else tokens, counts)

    subject_of(model).watch(batches, show)


class Ranges:
    """The least and the largest value of each feature of a product's input. Each range holds zero."""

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
    def typical(self) -> float:
        """The root mean square of all the values."""
        return math.sqrt(self._squares / self._count)

    def scaling(self, factors: np.ndarray | float = 1.0) -> Scaling:
        """Return the stored scaling that clips none of the values, once they are multiplied by `factors`."""
        return min_max_scaling(Extremes(float((self.low * factors).min()), float((self.high * factors).max())))


def feature_ranges(model: Quantisable, batches: Iterable[Batch]) -> dict[str, Ranges]:
    ranges = {name: Ranges() for name in subject_of(model).products}
    observe(model, batches, lambda name, tokens, _: ranges[name].add(tokens))
    return ranges


def calibrate(
    model: Quantisable, batches: Callable[[], Iterable[Batch]], algorithms: Sequence[str], factors: Factors = None
) -> dict[str, dict[str, Scaling]]:
    """Return each algorithm's scaling of each product, from two passes that all algorithms share."""
    extremes = {name: Extremes() for name in subject_of(model).products}

    def see_examples(name: str, tokens: np.ndarray, counts: np.ndarray) -> None:
        extremes[name].add(np.split(tokens, np.cumsum(counts)[:-1]))

    observe(model, team.my_share(batches()), see_examples, factors)
    seen = {name: Histogram(_of_all_processes(found)) for name, found in extremes.items()}
    observe(model, team.my_share(batches()), lambda name, tokens, _: seen[name].add(tokens), factors)
    for histogram in seen.values():
        histogram.counts, histogram.signs = team.total(histogram.counts), team.total(histogram.signs)
    return {
        algorithm: {name: choose_scaling(algorithm, histogram) for name, histogram in seen.items()}
        for algorithm in algorithms
    }


def _of_all_processes(found: Extremes) -> Extremes:
    below, high = team.largest(np.array([-found.low, found.high])).tolist()
    summed_maxima, examples = team.total(np.array([found.summed_maxima, found.examples])).tolist()
    return Extremes(-below, high, summed_maxima, int(examples))


def run_time_scalings(model: Quantisable, batches: Iterable[Batch], factors: Factors = None) -> dict[str, Scaling]:
    """Return scalings whose steps are taken at run time, each with zero where its tokens usually have it.

    GELU's output is hardly ever negative, and a norm's outliers lie on one side, so a zero point in
    the middle would waste half of the codes.
    """
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def see(name: str, tokens: np.ndarray, _: np.ndarray) -> None:
        below, above = np.maximum(-tokens.min(axis=1), 0), np.maximum(tokens.max(axis=1), 0)
        totals[name] += (below / np.maximum(below + above, 1e-12)).sum(), len(tokens)

    observe(model, batches, see, factors)
    return {
        name: Scaling(None, int(np.clip(round(255 * share / count), 1, 254))) for name, (share, count) in totals.items()
    }
