"""A plan as Paddle layers: integer weights, and plain operators that round as the integer kernels do."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core.models.model import Model, replace_sublayer, set_training
from compression_core.quantization.plan import SMALLEST_THRESHOLD, Integers, Plan, Scaling, products


class _Stored(nn.Layer):
    """A layer whose matrix is kept as codes and steps."""

    def __init__(self, matrix: Integers) -> None:
        super().__init__()
        self.register_buffer("codes", paddle.to_tensor(matrix.codes))
        self.register_buffer("steps", paddle.to_tensor(matrix.steps))


class IntegerLinear(_Stored):
    """y = round(x)·W + b. Without a scaling, only the weights are rounded."""

    def __init__(self, weights: Integers, bias: np.ndarray, scaling: Scaling | None) -> None:
        super().__init__(weights)
        self.register_buffer("bias", paddle.to_tensor(bias))
        self.scaling = scaling

    def forward(self, tokens: Tensor) -> Tensor:
        weights = self.codes.astype("float32")
        if self.scaling is None:
            return paddle.matmul(tokens, weights) * self.steps + self.bias
        if self.scaling.threshold is None:
            down, up = map(float, self.scaling.reaches)
            needed = paddle.maximum(tokens.min(1, keepdim=True) * down, tokens.max(1, keepdim=True) * up)
            step = paddle.clip(needed, min=SMALLEST_THRESHOLD, max=self.scaling.largest_step)
        else:
            step = paddle.full([1], float(self.scaling.step))
        zero = self.scaling.zero_point
        codes = paddle.clip(paddle.round(tokens / step), -zero, 255 - zero)
        return paddle.matmul(codes, weights) * self.steps * step + self.bias


class IntegerEmbedding(_Stored):
    """A lookup that decodes only the rows that it fetches."""

    def forward(self, ids: Tensor) -> Tensor:
        flat = ids.reshape([-1])
        rows = paddle.gather(self.codes, flat).astype("float32") * paddle.gather(self.steps, flat)
        return rows.reshape([*(paddle.shape(ids)[axis] for axis in range(ids.ndim)), self.codes.shape[1]])


def apply_plan(model: Model, plan: Plan) -> Model:
    """Return a copy of the model that computes what the plan's ONNX graph does."""
    result = model.copy(share_weights=True)
    layers = dict(result.encoder.named_sublayers())
    # Where only the first position is read, the ONNX graph never forms the last keys and values.
    last = f"layers.{len(model.shape.heads) - 1}.self_attn"
    folded = {f"{last}.k_proj", f"{last}.v_proj"} if model.head.reads == "first" else set()
    linears = products(model.shape)
    for product, scaling in plan.inputs.items():
        for name in linears[product]:
            bias = plan.biases[name] if name in plan.biases else layers[name].bias.numpy()
            layer = IntegerLinear(plan.weights[name], bias, None if name in folded else scaling)
            replace_sublayer(result.encoder, name, layer)
    for name, table in plan.tables.items():
        replace_sublayer(result.network, name, IntegerEmbedding(table))
    set_training(result.network, False)
    return result
