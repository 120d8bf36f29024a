"""Post-training quantisation (PTQ) in one call: smooth, round the weights, and calibrate.

A run takes the same steps in `slimline/methods/ptq.py`, with its grid of calibrations and its fallbacks.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from compression_core.batches import Batch
from compression_core.errors import InputError
from compression_core.models.model import Model
from compression_core.quantization.calibration import dynamic_scales, feature_ranges, static_scales
from compression_core.quantization.embeddings import quantize_embeddings
from compression_core.quantization.quantizable import QuantizableEncoder
from compression_core.quantization.rounding import quantize_weights
from compression_core.quantization.smoothing import smoothing_factors
from compression_core.quantization.spec import QuantizationSpec


def quantize(model: Model, batches: Iterable[Batch], algorithm: str | None = None) -> QuantizationSpec:
    """Return the spec that puts every matmul of the encoder, and every embedding matrix, in INT8.

    Activation scales are dynamic or, with an `algorithm` such as "mse", static.
    """
    encoder, calibration = QuantizableEncoder(model), list(batches)
    if not calibration:
        raise InputError("quantisation needs at least one batch of text")
    factors = smoothing_factors(encoder, feature_ranges(encoder, calibration))
    if algorithm is None:
        scales = dynamic_scales(encoder, calibration, factors)
    else:
        scales = static_scales(encoder, lambda: calibration, [algorithm], factors)[algorithm]
    return replace(quantize_weights(encoder, factors), inputs=scales, embeddings=quantize_embeddings(model))
