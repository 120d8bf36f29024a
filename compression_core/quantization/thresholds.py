"""Choosing the magnitude at which an activation is clipped, from a histogram of its magnitudes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

KL_BINS = 2048
BINS = KL_BINS * 32  # so fine that a bin is a small fraction of any INT8 step that is tried


class Magnitudes:
    """A running histogram of |x|, from 0 to a largest value that an earlier pass has found."""

    def __init__(self, largest: float) -> None:
        self.largest = largest
        self.counts = np.zeros(BINS, dtype=np.int64)

    def add(self, values: np.ndarray) -> None:
        scale = BINS / self.largest if self.largest else 0.0
        bins = (np.abs(values, dtype=np.float64).ravel() * scale).astype(np.int64)
        self.counts += np.bincount(np.minimum(bins, BINS - 1), minlength=BINS)


def abs_max_threshold(seen: Magnitudes) -> float:
    """Return the largest magnitude, so that nothing is clipped."""
    return seen.largest


def mse_threshold(seen: Magnitudes) -> float:
    """Return the share of the largest magnitude, from 0.30 to 1, with the least squared rounding error."""
    filled = np.flatnonzero(seen.counts)
    centres, counts = (filled + 0.5) / BINS, seen.counts[filled]

    def error(share: float) -> float:
        step = share / 127
        return float(counts @ (centres - np.minimum(np.rint(centres / step), 127) * step) ** 2)

    return seen.largest * min((fiftieths / 50 for fiftieths in range(50, 14, -1)), key=error)


def kl_threshold(seen: Magnitudes) -> float:
    """Return the clipping point at which 127 levels keep the most of the histogram's shape."""
    histogram = seen.counts.reshape(KL_BINS, -1).sum(axis=1).astype(np.float64)
    first = KL_BINS // 2 - 1
    ends = [end for end in range(first, KL_BINS) if histogram[end - 1]]
    if ends:
        end = min(ends, key=lambda end: _divergence(histogram, end))
    else:  # nothing lies between the bulk and the largest value
        end = int(max(np.flatnonzero(histogram[: first + 1]), default=KL_BINS - 1))
    return (end + 0.5) * seen.largest / KL_BINS


def _divergence(histogram: np.ndarray, end: int) -> float:
    """Return the KL divergence of the histogram clipped at bin `end` from its merger into 127 levels."""
    filled = np.flatnonzero(histogram[:end])
    counts = histogram[filled]
    levels = np.minimum(filled // (end // 127), 126)
    merged = np.bincount(levels, counts)[levels] / np.bincount(levels)[levels]
    counts[-1] += histogram[end:].sum()
    shares = counts / counts.sum()
    return float(shares @ np.log(shares * merged.sum() / merged))


THRESHOLDS: dict[str, Callable[[Magnitudes], float]] = {
    "abs_max": abs_max_threshold,
    "mse": mse_threshold,
    "KL": kl_threshold,
}
