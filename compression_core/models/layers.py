"""A linear layer and a norm that give Paddle's results, and train faster on a CPU.

There, Paddle's kernels that broadcast a row over a matrix, or sum a matrix into a row, take as long as the matmul.
"""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.autograd import PyLayer
from paddle.nn import functional


def is_eager_on_cpu(tokens: Tensor) -> bool:
    return paddle.in_dynamic_mode() and tokens.place.is_cpu_place() and tokens.dtype == paddle.float32


class Linear(nn.Linear):
    def forward(self, tokens: Tensor) -> Tensor:
        """The bias is added as a matmul with a column of ones."""
        if not (tokens.ndim == 2 and is_eager_on_cpu(tokens)):
            return super().forward(tokens)
        bias = paddle.matmul(paddle.ones([len(tokens), 1]), self.bias.unsqueeze(0))
        return paddle.matmul(tokens, self.weight).add_(bias)


class LayerNorm(nn.LayerNorm):
    def forward(self, tokens: Tensor) -> Tensor:
        if not (paddle.is_grad_enabled() and is_eager_on_cpu(tokens)):
            return super().forward(tokens)
        return _LayerNorm.apply(tokens, self.weight, self.bias, self._epsilon)


class _LayerNorm(PyLayer):
    """Paddle's forward pass, with the backward pass in NumPy."""

    @staticmethod
    def forward(context: PyLayer, tokens: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        context.save_for_backward(tokens, scale)
        context.epsilon, context.frozen = epsilon, [tensor.stop_gradient for tensor in (tokens, scale, bias)]
        return functional.layer_norm(tokens, len(scale), scale, bias, epsilon)

    @staticmethod
    def backward(context: PyLayer, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors = (*context.saved_tensor(), gradient)
        tokens, scale, outer = (np.from_dlpack(t.detach()).reshape(-1, gradient.shape[-1]) for t in tensors)
        size, normed = scale.size, tokens - tokens.mean(axis=1, keepdims=True)
        inverse_spread = (np.einsum("ij,ij->i", normed, normed)[:, None] / size + context.epsilon) ** -0.5
        normed *= inverse_spread
        of_scale, inner = np.einsum("ij,ij->j", outer, normed), outer * scale
        normed *= np.einsum("ij,ij->i", inner, normed)[:, None] / size
        inner -= inner.mean(axis=1, keepdims=True)
        inner -= normed
        inner *= inverse_spread
        found = inner.reshape(gradient.shape), of_scale, outer.sum(axis=0)
        return tuple(None if frozen else paddle.to_tensor(x) for x, frozen in zip(found, context.frozen, strict=True))
