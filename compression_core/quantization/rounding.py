"""Quantising the weights of a model's matmuls: to the nearest code or by AdaRound, with or without bias correction."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from compression_core.batches import Batch
from compression_core.quantization.adaround import adaround
from compression_core.quantization.quantizable import Factors, Quantizable
from compression_core.quantization.spec import WEIGHT_LIMIT, QuantizationSpec, QuantizedTensor, quantize_tensor


class _Moments:
    """The sum of a matmul's input rows and, if wanted, of their outer products."""

    def __init__(self, features: int, with_gram: bool) -> None:
        self.count, self.sum = 0, np.zeros(features)
        self.gram = np.zeros((features, features) if with_gram else 0, np.float32)

    def add(self, tokens: np.ndarray) -> None:
        self.count += len(tokens)
        self.sum += tokens.sum(axis=0, dtype=np.float64)
        if self.gram.size:
            self.gram += tokens.T @ tokens


def quantize_weights(
    model: Quantizable,
    factors: Factors,
    batches: Iterable[Batch] = (),
    *,
    per_channel: bool = True,
    use_adaround: bool = False,
    bias_correction: bool = False,
) -> QuantizationSpec:
    """Return a spec with every linear layer's weights and bias, and no scales for inputs.

    Only AdaRound and bias correction read the `batches`.
    """
    moments = {}
    if use_adaround or bias_correction:
        moments = {name: _Moments(len(model.weight(name)), use_adaround) for name in model.matmuls}
        model.observe(batches, lambda name, tokens, _: moments[name].add(tokens), factors)
    weights, biases = {}, {}
    for matmul, linears in model.matmuls.items():
        seen = moments.pop(matmul, None)
        for name in linears:
            weight, bias = model.weight_and_bias(name)
            weight = weight / factors[matmul][:, None] if matmul in factors else weight
            stored = quantize_tensor(weight, WEIGHT_LIMIT, 0 if per_channel else None)
            if seen and use_adaround:
                stored = adaround(weight, stored, seen.gram / np.float32(seen.count), WEIGHT_LIMIT)
            if seen and bias_correction:
                stored, bias = correct_bias(weight, bias, stored, (seen.sum / seen.count).astype(np.float32))
            weights[name], biases[name] = stored, bias
    return QuantizationSpec(weights=weights, biases=biases, factors=factors)


def correct_bias(
    weight: np.ndarray, bias: np.ndarray, stored: QuantizedTensor, mean_input: np.ndarray
) -> tuple[QuantizedTensor, np.ndarray]:
    """Give each channel back its spread, through the scale, and its mean output, through the bias."""
    axis = 0 if stored.scales.size > 1 else None
    spread, rounded_spread = (matrix.std(axis=axis, keepdims=True) for matrix in (weight, stored.dequantize()))
    # A channel whose codes are all alike has no spread to restore.
    ratios = np.where(rounded_spread > 1e-8, spread / (rounded_spread + 1e-8), 1)
    corrected = QuantizedTensor(stored.codes, (stored.scales * ratios).astype(np.float32))
    return corrected, (bias + mean_input @ (weight - corrected.dequantize())).astype(np.float32)
