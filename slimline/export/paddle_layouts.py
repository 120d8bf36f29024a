"""The two layouts of a quantised Paddle graph, between which `onnx_format` chooses. They compute the same.

These are plain functions on tensors, which work eagerly and inside a static program alike.

With `onnx_format`, values pass through explicit quantise and dequantise pairs with ONNX's meaning. The pairs are
written in plain operators, because in a Paddle 3.3 graph `dequantize_linear` runs the kernel of `quantize_linear`,
which itself ignores the zero point. Without it, they pass through Paddle's own fake-quantise operators.
"""

from __future__ import annotations

import paddle
from paddle import Tensor, _C_ops

from compression_core.quantization.fake_quant import token_scales
from compression_core.quantization.spec import ActivationScale

_TIES_TO_EVEN = 0  # the `round_type` that rounds as ONNX does, and that also allows the code -128


def fake_quantize_input(values: Tensor, scale: ActivationScale, onnx_format: bool) -> Tensor:
    """Return float `values` [..., features] as an integer matmul sees them."""
    zero_point = scale.zero_point - 128  # of signed bytes
    if not onnx_format and scale.is_static:
        return _fake_quantize(values, float(scale.value), zero_point)
    scales = paddle.full([1], float(scale.value), "float32") if scale.is_static else token_scales(values, scale)
    if not onnx_format:  # no fake-quantise operator takes a threshold for each token
        return _fake_quantize(values / scales, 1.0, zero_point) * scales
    codes = paddle.clip(_shifted(paddle.round(values / scales), zero_point), -128, 127).astype("int8")
    return _shifted(codes.astype("float32"), -zero_point) * scales


def dequantize_weight(codes: Tensor, scales: Tensor, onnx_format: bool) -> Tensor:
    """Return the float matrix that int8 `codes` stand for. `scales` is [1, 1], [1, columns] or [rows, 1]."""
    if onnx_format:
        return codes.astype("float32") * scales
    thresholds = scales.flatten() * 127.0
    if thresholds.shape[0] == 1:
        return _C_ops.fake_dequantize_max_abs(codes.astype("float32"), thresholds, 127.0)
    axis = 1 if scales.shape[0] == 1 else 0
    return _C_ops.fake_channel_wise_dequantize_max_abs(codes.astype("float32"), [thresholds], [8], axis, 1)


def quantized_lookup(ids: Tensor, codes: Tensor, scales: Tensor | None = None, book: Tensor | None = None) -> Tensor:
    """Return the float rows [*ids.shape, size] of an embedding matrix that has `scales` by row, or a codebook."""
    flat = ids.reshape([-1])
    rows = paddle.gather(codes, flat)
    if book is None:
        values = rows.astype("float32") * paddle.gather(scales, flat)
    else:  # `dequantize_log` does this too, but a graph takes its result for int8, which the next operator refuses
        values = paddle.gather(paddle.concat([-book, book]), rows.astype("int32").flatten() + 128)
    return _shaped_as(ids, values, codes)


def mixed_lookup(
    ids: Tensor,
    rows: Tensor,
    pairs: Tensor,
    zero_points: Tensor,
    token_scales: Tensor,
    feature_scales: Tensor,
    **in_int8: Tensor,
) -> Tensor:
    """Return the float rows of an embedding matrix in `MixedPrecision`."""
    flat = ids.reshape([-1])
    both = paddle.gather(pairs, flat).astype("float32")
    high = paddle.floor(both / 16)
    codes = paddle.concat([high, both - 16 * high], axis=1)
    offsets = paddle.multiply(paddle.subtract(codes, zero_points), feature_scales)
    values = quantized_lookup(paddle.gather(rows, flat), **in_int8)
    return _shaped_as(ids, values + offsets * paddle.gather(token_scales, flat), in_int8["codes"])


def _shaped_as(ids: Tensor, values: Tensor, codes: Tensor) -> Tensor:
    return values.reshape([*(paddle.shape(ids)[axis] for axis in range(ids.ndim)), codes.shape[1]])


def _fake_quantize(values: Tensor, scale: float, zero_point: int) -> Tensor:
    """The operator has a threshold and no zero point, so an asymmetric range is moved to its centre and back."""
    threshold, offset = paddle.full([1], 127 * scale, "float32"), zero_point * scale
    moving_rate, bits, frozen = 0.9, 8, True
    rounded, *_ = _C_ops.fake_quantize_dequantize_moving_average_abs_max(
        _shifted(values, offset), threshold, None, None, moving_rate, bits, frozen, _TIES_TO_EVEN
    )
    return _shifted(rounded, -offset)


def _shifted(values: Tensor, offset: float) -> Tensor:
    return values + float(offset) if offset else values
