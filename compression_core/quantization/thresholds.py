"""Choosing the range to which an activation is clipped, from running statistics of its values."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from compression_core.errors import InputError
from compression_core.quantization.spec import SMALLEST_THRESHOLD, ActivationScale

KL_BINS = 2048
BINS = KL_BINS * 32  # so fine that a bin is a small fraction of any INT8 scale that is tried
HIST_SHARE = 0.9999
_SHARES = tuple(fiftieths / 50 for fiftieths in range(50, 14, -1))  # falling, so that ties go to the larger


@dataclass
class Extremes:
    """What a first pass over the data finds. The range always holds zero."""

    low: float = 0.0
    high: float = 0.0
    summed_maxima: float = 0.0
    examples: int = 0

    def add(self, examples: Iterable[np.ndarray]) -> None:
        """Take in each example's values at its real positions."""
        for values in examples:
            low, high = float(values.min()), float(values.max())
            self.low, self.high = min(self.low, low), max(self.high, high)
            self.summed_maxima += max(-low, high)
            self.examples += 1


class Histogram:
    """What a second pass finds: counts of |x| from 0 to the largest, and the balance of their signs."""

    def __init__(self, extremes: Extremes) -> None:
        self.extremes, self.largest = extremes, max(-extremes.low, extremes.high)
        self.counts = np.zeros(BINS, dtype=np.int64)
        self.signs = np.zeros(BINS)

    def add(self, values: np.ndarray) -> None:
        scale = BINS / self.largest if self.largest else 0.0
        bins = np.minimum((np.abs(values, dtype=np.float64).ravel() * scale).astype(np.int64), BINS - 1)
        self.counts += np.bincount(bins, minlength=BINS)
        self.signs += np.bincount(bins, np.sign(values).ravel(), minlength=BINS)

    def filled(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the centres, as shares of the largest magnitude, the counts and the signs of the bins in use."""
        bins = np.flatnonzero(self.counts)
        return (bins + 0.5) / BINS, self.counts[bins], self.signs[bins]

    def coarse(self) -> np.ndarray:
        return self.counts.reshape(KL_BINS, -1).sum(axis=1).astype(np.float64)


def choose_scale(algorithm: str, histogram: Histogram) -> ActivationScale:
    """Return the static scale that an entry of `algo_list` gives."""
    if algorithm != "min_max" and algorithm not in THRESHOLDS:
        raise InputError(f"unknown calibration algorithm {algorithm!r}; choose from min_max, {', '.join(THRESHOLDS)}")
    return (
        min_max_scale(histogram.extremes)
        if algorithm == "min_max"
        else ActivationScale(THRESHOLDS[algorithm](histogram))
    )


def min_max_scale(extremes: Extremes) -> ActivationScale:
    """Return the scale that spreads all 256 codes from the least value to the largest."""
    scale = max(extremes.high - extremes.low, SMALLEST_THRESHOLD) / 255
    return ActivationScale(127 * scale, round(-extremes.low / scale))


def abs_max_threshold(histogram: Histogram) -> float:
    """Return the largest magnitude, so that nothing is clipped."""
    return histogram.largest


def avg_threshold(histogram: Histogram) -> float:
    """Return the mean, over the examples, of each one's largest magnitude."""
    return histogram.extremes.summed_maxima / histogram.extremes.examples


def mse_threshold(histogram: Histogram) -> float:
    """Return the share of the largest magnitude, from 0.30 to 1, with the least squared rounding error."""
    centres, counts, _ = histogram.filled()
    return histogram.largest * min(_SHARES, key=lambda share: float(counts @ (centres - _rounded(centres, share)) ** 2))


def emd_threshold(histogram: Histogram) -> float:
    """Return the share, likewise, at which rounding changes the mean and the standard deviation least."""
    centres, counts, signs = histogram.filled()

    def moments(magnitudes: np.ndarray) -> np.ndarray:
        mean, square = signs @ magnitudes / counts.sum(), counts @ magnitudes**2 / counts.sum()
        return np.array([mean, np.sqrt(max(square - mean**2, 0))])

    exact = moments(centres)
    return histogram.largest * min(_SHARES, key=lambda share: np.abs(moments(_rounded(centres, share)) - exact).sum())


def _rounded(magnitudes: np.ndarray, threshold: float) -> np.ndarray:
    scale = threshold / 127
    return np.minimum(np.rint(magnitudes / scale), 127) * scale


def hist_threshold(histogram: Histogram) -> float:
    """Return the magnitude that all but one value in 10,000 lie within."""
    cumulative = np.cumsum(histogram.coarse())
    return (int(np.argmax(cumulative / cumulative[-1] >= HIST_SHARE)) + 0.5) * histogram.largest / KL_BINS


def kl_threshold(histogram: Histogram) -> float:
    """Return the clipping point at which 127 levels keep the most of the histogram's shape."""
    counts = histogram.coarse()
    first = KL_BINS // 2 - 1
    ends = [end for end in range(first, KL_BINS) if counts[end - 1]]
    if ends:
        end = min(ends, key=lambda end: _divergence(counts, end))
    else:  # nothing lies between the bulk and the largest value
        end = int(max(np.flatnonzero(counts[: first + 1]), default=KL_BINS - 1))
    return (end + 0.5) * histogram.largest / KL_BINS


def _divergence(histogram: np.ndarray, end: int) -> float:
    """Return the KL divergence of the histogram clipped at bin `end` from its merger into 127 levels."""
    filled = np.flatnonzero(histogram[:end])
    counts = histogram[filled]
    levels = np.minimum(filled // (end // 127), 126)
    merged = np.bincount(levels, counts)[levels] / np.bincount(levels)[levels]
    counts[-1] += histogram[end:].sum()
    shares = counts / counts.sum()
    return float(shares @ np.log(shares * merged.sum() / merged))


THRESHOLDS: dict[str, Callable[[Histogram], float]] = {
    "abs_max": abs_max_threshold,
    "avg": avg_threshold,
    "mse": mse_threshold,
    "emd": emd_threshold,
    "hist": hist_threshold,
    "KL": kl_threshold,
}
