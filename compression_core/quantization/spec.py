"""The quantisation spec: plain data, from which both the Paddle graph and the ONNX graph are written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from compression_core.models.encoder_config import EncoderConfig

WEIGHT_LIMIT = 63
"""The largest integer weight. An x86 CPU without VNNI sums pairs of products in 16 bits, which 127 would overflow."""
SMALLEST_THRESHOLD = 1e-8
"""Stands in for a threshold of zero, whose scale could not be divided by."""


@dataclass(frozen=True)
class QuantizedTensor:
    """A matrix stored as one byte a value."""

    codes: np.ndarray  # int8
    scales: np.ndarray  # float32, broadcast against the codes

    def dequantize(self) -> np.ndarray:
        return self.codes * self.scales


@dataclass(frozen=True)
class Codebook:
    """A matrix stored as one byte a value: a code c stands for book[c], or for -book[c + 128] if it is negative."""

    codes: np.ndarray  # int8
    book: np.ndarray  # 128 magnitudes in float32, the first of them zero

    @property
    def signed_book(self) -> np.ndarray:
        """The values of all 256 codes, where a negative code counts from the end."""
        return np.concatenate([self.book, -self.book])

    def dequantize(self) -> np.ndarray:
        return self.signed_book[self.codes]


@dataclass(frozen=True)
class MixedPrecision:
    """An embedding matrix with frequent tokens' rows in INT8, and rare ones in 4 bits, less the mean rare row."""

    codes: np.ndarray  # int8 [frequent tokens + 1, size]; the last row is that mean
    scales: np.ndarray  # of those rows
    rows: np.ndarray  # int32: which of them each token takes
    pairs: np.ndarray  # int8 [tokens, size / 2]: the first half's codes in the high 4 bits, and the second's in the low
    zero_points: np.ndarray  # by feature
    feature_scales: np.ndarray
    token_scales: np.ndarray  # [tokens, 1], which is 0 for a frequent one

    def dequantize(self) -> np.ndarray:
        offsets = (np.hstack(np.divmod(self.pairs, 16)) - self.zero_points) * self.feature_scales * self.token_scales
        return (self.codes * self.scales)[self.rows] + offsets


QuantizedEmbedding = QuantizedTensor | Codebook | MixedPrecision


@dataclass(frozen=True)
class ActivationScale:
    """How a matmul's input is quantised: q = clip(round(x / scale) + zero_point, 0, 255).

    A static scale is `threshold` / 127. Without a threshold it is dynamic: each token takes the least scale that clips
    none of its values, up to `max_scale`. Either way a row's result does not depend on the rest of its batch.
    """

    threshold: float | None
    zero_point: int = 128
    max_scale: float | None = None

    @property
    def is_static(self) -> bool:
        return self.threshold is not None

    @property
    def value(self) -> np.float32:
        """The static scale."""
        assert self.threshold is not None
        return np.float32(max(self.threshold, SMALLEST_THRESHOLD) / 127)

    @property
    def range_factors(self) -> tuple[np.float32, np.float32]:
        """The factors that turn a token's least and largest value into the dynamic scales that they need."""
        return np.float32(-1 / self.zero_point), np.float32(1 / (255 - self.zero_point))

    def fake_quantize(self, tokens: np.ndarray) -> np.ndarray:
        """Return `tokens` [tokens, features] as the integer matmul sees them."""
        if self.is_static:
            scale: np.ndarray | np.float32 = self.value
        else:
            down, up = self.range_factors
            needed = np.maximum(tokens.min(1, keepdims=True) * down, tokens.max(1, keepdims=True) * up)
            scale = np.clip(needed, np.float32(SMALLEST_THRESHOLD), self.max_scale)
        return np.clip(np.rint(tokens / scale), -self.zero_point, 255 - self.zero_point) * scale


Scales = Mapping[str, ActivationScale]
"""By matmul. One that has no scale stays float."""


@dataclass(frozen=True)
class QuantizationSpec:
    """What is stored and computed in integers. Whatever it does not name stays float."""

    inputs: Scales = field(default_factory=dict)
    weights: Mapping[str, QuantizedTensor] = field(default_factory=dict)  # by linear layer of the encoder
    embeddings: Mapping[str, QuantizedEmbedding] = field(default_factory=dict)  # by embedding layer of the network
    biases: Mapping[str, np.ndarray] = field(default_factory=dict)  # by linear layer, in place of its own
    # SmoothQuant's, by matmul: each feature of its input is multiplied by one, and its row of weights divided.
    factors: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def has_static_scales(self) -> bool:
        return any(scale.is_static for scale in self.inputs.values())

    def restricted_to(self, inputs: Scales, linears: Mapping[str, Sequence[str]]) -> QuantizationSpec:
        """Return the spec of just the matmuls that have these scales. `linears` lists each matmul's layers."""
        names = [name for matmul in inputs for name in linears[matmul]]
        return QuantizationSpec(
            inputs,
            {name: self.weights[name] for name in names},
            self.embeddings,
            {name: self.biases[name] for name in names},
            {matmul: factors for matmul, factors in self.factors.items() if matmul in inputs},
        )


def matmuls(config: EncoderConfig) -> dict[str, tuple[str, ...]]:
    """Return the encoder's matmuls with the linear layers of each. Q, K and V share one input.

    In layers that update only [CLS] they do not, and cost next to nothing, so there they are left out and stay float.
    So do attention's own two matmuls and the head: they are little work, and the head's errors reach the logits whole.
    """
    found: dict[str, tuple[str, ...]] = {}
    for index, (heads, neurons) in enumerate(zip(config.heads, config.neurons, strict=True)):
        layer = f"layers.{index}"
        if heads and index < config.cls_only_from():
            found[f"{layer}.qkv"] = tuple(f"{layer}.self_attn.{part}_proj" for part in "qkv")
        if heads:
            found[f"{layer}.attention_out"] = (f"{layer}.self_attn.out_proj",)
        if neurons:
            found[f"{layer}.ffn_in"] = (f"{layer}.linear1", f"{layer}.linear1_gate")[: 1 + config.gated_ffn]
            found[f"{layer}.ffn_out"] = (f"{layer}.linear2",)
    return found


def quantize_tensor(matrix: np.ndarray, limit: int, axis: int | None) -> QuantizedTensor:
    """Round to the nearest of the codes from -limit to limit, with a scale for each slice along `axis`.

    For a weight [in, out], axis 0 gives a scale per output channel; None gives one for the whole matrix.
    """
    thresholds = np.maximum(np.abs(matrix).max(axis=axis, keepdims=True), SMALLEST_THRESHOLD)
    scales = (thresholds / limit).astype(np.float32)
    return QuantizedTensor(np.clip(np.rint(matrix / scales), -limit, limit).astype(np.int8), scales)
