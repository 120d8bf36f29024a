"""Turning one layer's weights into integers, as the options ask: nearest or learnt, with or without correction."""

from __future__ import annotations

import numpy as np

from compression_core import team
from compression_core.options import Options
from compression_core.quantization.adaround import adaround
from compression_core.quantization.plan import WEIGHT_LIMIT, Integers, to_integers


class Moments:
    """The running mean of a layer's input rows and, if wanted, of their outer products."""

    def __init__(self, features: int, with_gram: bool) -> None:
        self.count, self._sum = 0, np.zeros(features)
        self._products = np.zeros((features, features), np.float32) if with_gram else None

    def add(self, tokens: np.ndarray) -> None:
        self.count += len(tokens)
        self._sum += tokens.sum(axis=0, dtype=np.float64)
        if self._products is not None:
            self._products += tokens.T @ tokens

    def pool(self) -> None:
        """Take in the rows that the other processes have seen."""
        self.count, self._sum = int(team.total(np.array([self.count]))[0]), team.total(self._sum)
        if self._products is not None:
            self._products = team.total(self._products)

    @property
    def mean(self) -> np.ndarray:
        return (self._sum / self.count).astype(np.float32)

    @property
    def gram(self) -> np.ndarray:
        assert self._products is not None
        return self._products / np.float32(self.count)


def needs_moments(options: Options) -> bool:
    return options.bias_correction or options.round_type == "adaround"


def weight_axis(options: Options) -> int | None:
    """Return the axis over which a weight's threshold is taken."""
    return 0 if options.weight_quantize_type == "channel_wise_abs_max" else None


def round_weights(
    weight: np.ndarray, bias: np.ndarray, moments: Moments | None, options: Options
) -> tuple[Integers, np.ndarray]:
    """Return the integers of `weight` [in, out], and the bias that goes with them."""
    stored = to_integers(weight, WEIGHT_LIMIT, weight_axis(options))
    if options.round_type == "adaround":
        assert moments is not None
        stored = adaround(weight, stored, moments.gram, WEIGHT_LIMIT)
    if options.bias_correction:
        assert moments is not None
        return correct_bias(weight, bias, stored, moments.mean)
    return stored, bias


def correct_bias(
    weight: np.ndarray, bias: np.ndarray, stored: Integers, mean_input: np.ndarray
) -> tuple[Integers, np.ndarray]:
    """Give each channel back its spread, through the step, and its mean output, through the bias."""
    axis = 0 if stored.steps.size > 1 else None
    spread, rounded_spread = (matrix.std(axis=axis, keepdims=True) for matrix in (weight, stored.decode()))
    # A channel whose codes are all alike has no spread to restore.
    ratios = np.where(rounded_spread > 1e-8, spread / (rounded_spread + 1e-8), 1)
    corrected = Integers(stored.codes, (stored.steps * ratios).astype(np.float32))
    return corrected, (bias + mean_input @ (weight - corrected.decode())).astype(np.float32)
