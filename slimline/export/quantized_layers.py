"""A spec as Paddle layers: integer weights, and operators that round as the integer kernels do."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core.models.model import Model, replace_sublayer, set_training
from compression_core.quantization.spec import (
    ActivationScale,
    MixedPrecision,
    QuantizationSpec,
    QuantizedEmbedding,
    QuantizedTensor,
    matmuls,
)
from slimline.export.paddle_layouts import dequantize_weight, fake_quantize_input, mixed_lookup, quantized_lookup


class IntegerLinear(nn.Layer):
    """y = quantise(x)·W + b. Without a scale, only the weights are quantised."""

    def __init__(
        self,
        weights: QuantizedTensor,
        bias: np.ndarray,
        scale: ActivationScale | None,
        onnx_format: bool,
        factors: np.ndarray | None,
    ) -> None:
        super().__init__()
        for name, array in (vars(weights) | {"bias": bias, "factors": factors}).items():
            self.register_buffer(name, None if array is None else paddle.to_tensor(array))
        self.scale, self.onnx_format = scale, onnx_format

    def forward(self, tokens: Tensor) -> Tensor:
        if self.factors is not None:
            tokens = tokens * self.factors
        if self.scale is not None:
            tokens = fake_quantize_input(tokens, self.scale, self.onnx_format)
        return paddle.matmul(tokens, dequantize_weight(self.codes, self.scales, self.onnx_format)) + self.bias


class IntegerEmbedding(nn.Layer):
    """An embedding matrix of bytes. Only the rows that are looked up are dequantised."""

    def __init__(self, embedding: QuantizedEmbedding) -> None:
        super().__init__()
        self.lookup: Callable[..., Tensor] = mixed_lookup if isinstance(embedding, MixedPrecision) else quantized_lookup
        for name, array in vars(embedding).items():
            self.register_buffer(name, paddle.to_tensor(array))

    def forward(self, ids: Tensor) -> Tensor:
        return self.lookup(ids, **dict(self.named_buffers()))


def apply_spec(model: Model, spec: QuantizationSpec, onnx_format: bool = True) -> Model:
    """Return a copy of the model that computes what the spec's ONNX graph does, in either layout."""
    result = model.copy(share_weights=True)
    layers = dict(result.encoder.named_sublayers())
    # Where only [CLS] is read, the ONNX graph never forms the last keys and values.
    last = f"layers.{len(model.config.heads) - 1}.self_attn"
    absorbs = model.head_reads_cls and not model.config.has_relative_positions
    folded = {f"{last}.k_proj", f"{last}.v_proj"} if absorbs else set()
    linears = matmuls(model.config)
    for matmul, scale in spec.inputs.items():
        for name in linears[matmul]:
            bias = spec.biases[name] if name in spec.biases else layers[name].bias.numpy()
            input_scale = None if name in folded else scale
            layer = IntegerLinear(spec.weights[name], bias, input_scale, onnx_format, spec.factors.get(matmul))
            replace_sublayer(result.encoder, name, layer)
    for name, embedding in spec.embeddings.items():
        replace_sublayer(result.network, name, IntegerEmbedding(embedding))
    set_training(result.network, False)
    return result
