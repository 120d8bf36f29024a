"""The integer matmul in ONNX: unsigned bytes times signed bytes, with a float result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from compression_core.quantization.spec import SMALLEST_THRESHOLD, ActivationScale
from slimline.export.onnx_builder import Builder, Operand


@dataclass(frozen=True)
class QuantizedInput:
    """The names of a matmul's input as bytes, of its scale (if dynamic, [..., 1]), and of its zero point."""

    codes: str
    scale: str
    zero_point: str
    is_static: bool


def quantize_input(graph: Builder, tokens: str, scale: ActivationScale, *, is_matrix: bool) -> QuantizedInput:
    """Quantise `tokens` [..., features]. If they are known to be a matrix, dynamic scales need fewer nodes."""
    zero_point = graph.constant(np.uint8(scale.zero_point))
    if scale.is_static:
        value = graph.constant(scale.value)
        return QuantizedInput(graph("QuantizeLinear", tokens, value, zero_point), value, zero_point, is_static=True)

    if graph.portable:  # runtimes fuse only a scale for the whole input into their integer kernels
        scales = _token_scales(graph, tokens, scale, keepdims=True)
        codes = graph("QuantizeLinear", graph("Div", tokens, scales), np.float32(1), zero_point)
        return QuantizedInput(codes, scales, zero_point, is_static=False)

    def by_row(rows: str, scales: str) -> str:
        return graph("QuantizeLinear", rows, scales, graph("Expand", zero_point, graph("Shape", scales)), axis=0)

    scales = _token_scales(graph, tokens, scale, keepdims=not is_matrix)
    if is_matrix:
        return QuantizedInput(by_row(tokens, scales), graph("Unsqueeze", scales, [1]), zero_point, is_static=False)
    codes = by_row(graph("Flatten", tokens, axis=-1), graph("Reshape", scales, [-1]))
    return QuantizedInput(graph("Reshape", codes, graph("Shape", tokens)), scales, zero_point, is_static=False)


def integer_matmul(graph: Builder, x: QuantizedInput, codes: Operand, scales: np.ndarray, bias: np.ndarray) -> str:
    """Write xW + b, where W is `codes` with one of the `scales` for each column."""
    if graph.portable:
        inputs = graph("DequantizeLinear", x.codes, x.scale if x.is_static else np.float32(1), x.zero_point)
        result = graph(
            "MatMul", inputs, graph("DequantizeLinear", codes, scales, np.zeros(len(scales), np.int8), axis=1)
        )
        # ONNX Runtime would fuse an addition into a float Gemm.
        return graph("Sub", result if x.is_static else graph("Mul", result, x.scale), -bias)
    if x.is_static:
        return graph("MatMulIntegerToFloat", x.codes, codes, x.scale, scales, x.zero_point, "", bias)
    result = graph("Mul", graph("MatMulIntegerToFloat", x.codes, codes, np.float32(1), scales, x.zero_point), x.scale)
    return graph("Add", result, bias[None]) if bias.any() else result  # a bias of rank 2 is not fused into `BiasGelu`


def _token_scales(graph: Builder, tokens: str, scale: ActivationScale, *, keepdims: bool) -> str:
    """Write the dynamic scale of each token."""
    needed = [
        graph("Mul", graph(extreme, tokens, axes=[-1], keepdims=int(keepdims)), factor)
        for extreme, factor in zip(("ReduceMin", "ReduceMax"), scale.range_factors, strict=True)
    ]
    value = graph("Max", *needed, np.float32(SMALLEST_THRESHOLD))
    return value if scale.max_scale is None else graph("Min", value, np.float32(scale.max_scale))
