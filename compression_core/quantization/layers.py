"""A plan as Paddle layers: integer weights, and operators that round as the integer kernels do."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core.models.model import Model, replace_sublayer, set_training
from compression_core.quantization.layouts import decoded_weights, log_lookup, per_row_lookup, rounded_input
from compression_core.quantization.plan import Codebook, Integers, Plan, Scaling, products


class _Stored(nn.Layer):
    """A layer whose arrays are saved with it, and not trained."""

    def __init__(self, **arrays: np.ndarray) -> None:
        super().__init__()
        for name, array in arrays.items():
            self.register_buffer(name, paddle.to_tensor(array))


class IntegerLinear(_Stored):
    """y = round(x)·W + b. Without a scaling, only the weights are rounded."""

    def __init__(
        self,
        weights: Integers,
        bias: np.ndarray,
        scaling: Scaling | None,
        onnx_format: bool = True,
        factors: np.ndarray | None = None,
    ) -> None:
        super().__init__(codes=weights.codes, steps=weights.steps, bias=bias)
        self.register_buffer("factors", None if factors is None else paddle.to_tensor(factors))
        self.scaling, self.onnx_format = scaling, onnx_format

    def forward(self, tokens: Tensor) -> Tensor:
        if self.factors is not None:
            tokens = tokens * self.factors
        if self.scaling is not None:
            tokens = rounded_input(tokens, self.scaling, self.onnx_format)
        return paddle.matmul(tokens, decoded_weights(self.codes, self.steps, self.onnx_format)) + self.bias


class IntegerEmbedding(_Stored):
    def __init__(self, table: Integers) -> None:
        super().__init__(codes=table.codes, steps=table.steps)

    def forward(self, ids: Tensor) -> Tensor:
        return per_row_lookup(self.codes, self.steps, ids)


class CodebookEmbedding(_Stored):
    def __init__(self, table: Codebook) -> None:
        super().__init__(codes=table.codes, book=table.book)

    def forward(self, ids: Tensor) -> Tensor:
        return log_lookup(self.codes, self.book, ids)


def apply_plan(model: Model, plan: Plan, onnx_format: bool = True) -> Model:
    """Return a copy of the model that computes what the plan's ONNX graph does, in either layout."""
    result = model.copy(share_weights=True)
    layers = dict(result.encoder.named_sublayers())
    # Where only the first position is read, the ONNX graph never forms the last keys and values.
    last = f"layers.{len(model.shape.heads) - 1}.self_attn"
    folded = {f"{last}.k_proj", f"{last}.v_proj"} if model.head.reads == "first" else set()
    linears = products(model.shape)
    for product, scaling in plan.inputs.items():
        for name in linears[product]:
            bias = plan.biases[name] if name in plan.biases else layers[name].bias.numpy()
            rounding = None if name in folded else scaling
            layer = IntegerLinear(plan.weights[name], bias, rounding, onnx_format, plan.factors.get(product))
            replace_sublayer(result.encoder, name, layer)
    for name, table in plan.tables.items():
        lookup = CodebookEmbedding(table) if isinstance(table, Codebook) else IntegerEmbedding(table)
        replace_sublayer(result.network, name, lookup)
    set_training(result.network, False)
    return result
