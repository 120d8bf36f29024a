"""A quantisation plan: plain data, from which both the Paddle graph and the ONNX graph are written."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from compression_core.models.shape import StackShape

WEIGHT_LIMIT = 63
"""The largest integer weight. An x86 CPU without VNNI sums pairs of products in 16 bits, which 127 would overflow."""

SMALLEST_THRESHOLD = 1e-8
"""Stands in for a threshold of zero, whose step could not be divided by."""


@dataclass(frozen=True)
class Integers:
    """A matrix stored as one byte a value."""

    codes: np.ndarray  # int8
    steps: np.ndarray  # float32, broadcast against the codes

    def decode(self) -> np.ndarray:
        return self.codes * self.steps


@dataclass(frozen=True)
class Codebook:
    """A table stored as one byte a value: a code c stands for book[c], or for -book[c + 128] if it is negative."""

    codes: np.ndarray  # int8
    book: np.ndarray  # 128 magnitudes in float32, the first of them zero

    @property
    def signed_book(self) -> np.ndarray:
        """The values of all 256 codes, where a negative code counts from the end."""
        return np.concatenate([self.book, -self.book])

    def decode(self) -> np.ndarray:
        return self.signed_book[self.codes]


Table = Integers | Codebook


@dataclass(frozen=True)
class Scaling:
    """How a product's input becomes bytes: q = clip(round(x / step) + zero_point, 0, 255).

    With a threshold T, the step is T/127. Without one, each token takes at run time the least step
    that clips none of its values, but at most `largest_step`. Either way a row's result does not depend
    on the rest of its batch.
    """

    threshold: float | None
    zero_point: int = 128
    largest_step: float | None = None

    @property
    def step(self) -> np.float32:
        assert self.threshold is not None
        return np.float32(max(self.threshold, SMALLEST_THRESHOLD) / 127)

    @property
    def reaches(self) -> tuple[np.float32, np.float32]:
        """The factors that turn a token's least and largest value into the steps that they need."""
        return np.float32(-1 / self.zero_point), np.float32(1 / (255 - self.zero_point))

    def rounded(self, tokens: np.ndarray) -> np.ndarray:
        """Return `tokens` [tokens, features] as the integer product sees them."""
        if self.threshold is None:
            down, up = self.reaches
            needed = np.maximum(tokens.min(1, keepdims=True) * down, tokens.max(1, keepdims=True) * up)
            step: np.ndarray | np.float32 = np.clip(needed, np.float32(SMALLEST_THRESHOLD), self.largest_step)
        else:
            step = self.step
        return np.clip(np.rint(tokens / step), -self.zero_point, 255 - self.zero_point) * step


@dataclass(frozen=True)
class Plan:
    """What is stored and computed in integers. Whatever it does not name stays float."""

    inputs: Mapping[str, Scaling] = field(default_factory=dict)  # by product
    weights: Mapping[str, Integers] = field(default_factory=dict)  # by linear layer of the stack
    tables: Mapping[str, Table] = field(default_factory=dict)  # by embedding layer of the network
    biases: Mapping[str, np.ndarray] = field(default_factory=dict)  # by linear layer, in place of its own
    # By product: what each feature of its input is multiplied by first. Its weights' rows are divided by the same.
    factors: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def stores_scales(self) -> bool:
        return any(scaling.threshold is not None for scaling in self.inputs.values())


def products(shape: StackShape) -> dict[str, tuple[str, ...]]:
    """Return the stack's matrix products with the linear layers of each. Q, K and V share one input.

    In the shape's `first_layers` they do not, and cost next to nothing, so there they are left out and stay float.
    """
    found: dict[str, tuple[str, ...]] = {}
    for index, (heads, neurons) in enumerate(zip(shape.heads, shape.neurons, strict=True)):
        layer = f"layers.{index}"
        if heads and index < shape.first_only_from():
            found[f"{layer}.qkv"] = tuple(f"{layer}.self_attn.{part}_proj" for part in "qkv")
        if heads:
            found[f"{layer}.attention_out"] = (f"{layer}.self_attn.out_proj",)
        if neurons:
            found[f"{layer}.ffn_in"] = (f"{layer}.linear1",)
            found[f"{layer}.ffn_out"] = (f"{layer}.linear2",)
    return found


def to_integers(matrix: np.ndarray, limit: int, axis: int | None) -> Integers:
    """Round to the nearest of the codes from -limit to limit, with a step for each slice along `axis`.

    For a weight [in, out], axis 0 gives a step per output channel; None gives one for the whole matrix.
    """
    thresholds = np.maximum(np.abs(matrix).max(axis=axis, keepdims=True), SMALLEST_THRESHOLD)
    steps = (thresholds / limit).astype(np.float32)
    return Integers(np.clip(np.rint(matrix / steps), -limit, limit).astype(np.int8), steps)
