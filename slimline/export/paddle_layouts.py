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


def rounded_input(values: Tensor, scale: ActivationScale, onnx_format: bool) -> Tensor:
    """Return float `values` [..., features] as an integer matmul sees them."""
    zero_point = scale.zero_point - 128  # of signed bytes
    if scale.threshold is None:
        scale_value = token_scales(values, scale)
        if not onnx_format:  # no fake-quantise operator takes a threshold for each token
            return _fake_quantise(values / scale_value, 1.0, zero_point) * scale_value
    elif onnx_format:
        scale_value = paddle.full([1], float(scale.value), "float32")
    else:
        return _fake_quantise(values, float(scale.value), zero_point)
    return dequantise(quantise(values, scale_value, zero_point), scale_value, zero_point)


def decoded_weights(codes: Tensor, scales: Tensor, onnx_format: bool) -> Tensor:
    """Return the float matrix that int8 `codes` stand for. `scales` is [1, 1], [1, columns] or [rows, 1]."""
    if onnx_format:
        return dequantise(codes, scales)
    thresholds = scales.flatten() * 127.0
    if thresholds.shape[0] == 1:
        return _C_ops.fake_dequantize_max_abs(codes.astype("float32"), thresholds, 127.0)
    axis = 1 if scales.shape[0] == 1 else 0
    return _C_ops.fake_channel_wise_dequantize_max_abs(codes.astype("float32"), [thresholds], [8], axis, 1)


def per_row_lookup(codes: Tensor, scales: Tensor, ids: Tensor) -> Tensor:
    """Return the rows [*ids.shape, size] of a table with a scale for each row. Only those are decoded."""
    flat = ids.reshape([-1])
    return _shaped_like(ids, dequantise(paddle.gather(codes, flat), paddle.gather(scales, flat)), codes.shape[1])


def log_lookup(codes: Tensor, book: Tensor, ids: Tensor) -> Tensor:
    """Return the rows [*ids.shape, size] of a table with a codebook. Only those are decoded."""
    # Paddle's `dequantize_log` does this too, but a graph takes its result for int8, which the next operator refuses.
    places = paddle.gather(codes, ids.reshape([-1])).astype("int32").flatten() + 128
    return _shaped_like(ids, paddle.gather(paddle.concat([-book, book]), places), codes.shape[1])


def quantise(values: Tensor, scale_value: Tensor, zero_point: int = 0) -> Tensor:
    """Return int8 codes, as ONNX's `QuantizeLinear` does. The shape of `scale_value` gives the axis."""
    return paddle.clip(_shifted(paddle.round(values / scale_value), zero_point), -128, 127).astype("int8")


def dequantise(codes: Tensor, scale_value: Tensor, zero_point: int = 0) -> Tensor:
    """Return the values of int8 codes, as ONNX's `DequantizeLinear` does."""
    return _shifted(codes.astype("float32"), -zero_point) * scale_value


def _fake_quantise(values: Tensor, scale_value: float, zero_point: int) -> Tensor:
    """The operator has a threshold and no zero point, so a lopsided range is moved to its centre and back."""
    threshold, offset = paddle.full([1], 127 * scale_value, "float32"), zero_point * scale_value
    moving_rate, bits, frozen = 0.9, 8, True
    rounded, *_ = _C_ops.fake_quantize_dequantize_moving_average_abs_max(
        _shifted(values, offset), threshold, None, None, moving_rate, bits, frozen, _TIES_TO_EVEN
    )
    return _shifted(rounded, -offset)


def _shifted(values: Tensor, offset: float) -> Tensor:
    return values + float(offset) if offset else values


def _shaped_like(ids: Tensor, rows: Tensor, size: int) -> Tensor:
    return rows.reshape([*(paddle.shape(ids)[axis] for axis in range(ids.ndim)), size])
