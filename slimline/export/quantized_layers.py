"""A spec as Paddle layers: integer weights, and operators that round as the integer kernels do."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core.models.model import Model, replace_sublayer, set_training
from compression_core.quantization.spec import ActivationScale, Codebook, QuantizationSpec, QuantizedTensor, matmuls
from slimline.export.paddle_layouts import decoded_weights, log_lookup, per_row_lookup, rounded_input


class _Stored(nn.Layer):
    """A layer whose arrays are saved with it, and not trained."""

    def __init__(self, **arrays: np.ndarray) -> None:
        super().__init__()
        for name, array in arrays.items():
            self.register_buffer(name, paddle.to_tensor(array))


class IntegerLinear(_Stored):
    """y = round(x)·W + b. Without a scale, only the weights are rounded."""

    def __init__(
        self,
        weights: QuantizedTensor,
        bias: np.ndarray,
        scale: ActivationScale | None,
        onnx_format: bool = True,
        factors: np.ndarray | None = None,
    ) -> None:
        super().__init__(codes=weights.codes, scales=weights.scales, bias=bias)
        self.register_buffer("factors", None if factors is None else paddle.to_tensor(factors))
        self.scale, self.onnx_format = scale, onnx_format

    def forward(self, tokens: Tensor) -> Tensor:
        if self.factors is not None:
            tokens = tokens * self.factors
        if self.scale is not None:
            tokens = rounded_input(tokens, self.scale, self.onnx_format)
        return paddle.matmul(tokens, decoded_weights(self.codes, self.scales, self.onnx_format)) + self.bias


class IntegerEmbedding(_Stored):
    def __init__(self, table: QuantizedTensor) -> None:
        super().__init__(codes=table.codes, scales=table.scales)

    def forward(self, ids: Tensor) -> Tensor:
        return per_row_lookup(self.codes, self.scales, ids)


class CodebookEmbedding(_Stored):
    def __init__(self, table: Codebook) -> None:
        super().__init__(codes=table.codes, book=table.book)

    def forward(self, ids: Tensor) -> Tensor:
        return log_lookup(self.codes, self.book, ids)


def apply_spec(model: Model, spec: QuantizationSpec, onnx_format: bool = True) -> Model:
    """Return a copy of the model that computes what the spec's ONNX graph does, in either layout."""
    result = model.copy(share_weights=True)
    layers = dict(result.encoder.named_sublayers())
    # Where only the first position is read, the ONNX graph never forms the last keys and values.
    last = f"layers.{len(model.config.heads) - 1}.self_attn"
    folded = {f"{last}.k_proj", f"{last}.v_proj"} if model.head_reads_cls else set()
    linears = matmuls(model.config)
    for matmul, scale in spec.inputs.items():
        for name in linears[matmul]:
            bias = spec.biases[name] if name in spec.biases else layers[name].bias.numpy()
            rounding = None if name in folded else scale
            layer = IntegerLinear(spec.weights[name], bias, rounding, onnx_format, spec.factors.get(matmul))
            replace_sublayer(result.encoder, name, layer)
    for name, table in spec.embeddings.items():
        lookup = CodebookEmbedding(table) if isinstance(table, Codebook) else IntegerEmbedding(table)
        replace_sublayer(result.network, name, lookup)
    set_training(result.network, False)
    return result
