"""Fake quantisation that training can pass gradients through, and the observers and bounds that set its thresholds."""

from __future__ import annotations

from collections import deque
from typing import Any

import paddle
from paddle import Tensor, nn

from compression_core.quantization.spec import SMALLEST_THRESHOLD, ActivationScale

BOUND_RATE = 20.0
"""How many times the weights' learning rate the logarithm of a bound gets."""


class MovingAverage:
    """The mean of the batches' largest magnitudes, each counting `rate` times as much as the next."""

    def __init__(self, rate: float) -> None:
        self.rate, self.total, self.weight = rate, 0.0, 0.0

    def update(self, largest: float) -> None:
        self._latest = largest, self.total, self.weight
        self.total, self.weight = self.rate * self.total + largest, self.rate * self.weight + 1

    def undo(self) -> float:
        """Take the latest update back, and return its value."""
        largest, self.total, self.weight = self._latest
        return largest

    @property
    def threshold(self) -> float:
        return self.total / self.weight


class RecentRange:
    """The largest magnitude of the latest batches."""

    def __init__(self, window: int = 10_000) -> None:
        self.recent: deque[float] = deque(maxlen=window)

    def update(self, largest: float) -> None:
        self.recent.append(largest)

    def undo(self) -> float:
        return self.recent.pop()

    @property
    def threshold(self) -> float:
        return max(self.recent)


RangeObserver = MovingAverage | RecentRange


def token_scales(values: Tensor, scale: ActivationScale) -> Tensor:
    """Return the dynamic scale [..., 1] of each token."""
    down, up = map(float, scale.range_factors)
    needed = paddle.maximum(values.min(-1, keepdim=True) * down, values.max(-1, keepdim=True) * up)
    return paddle.clip(needed, min=SMALLEST_THRESHOLD, max=scale.max_scale)


class _StraightThrough(paddle.autograd.PyLayer):
    @staticmethod
    def forward(_: Any, values: Tensor, scales: list[Tensor], limit: int) -> Tensor:
        return paddle.clip(paddle.round(values / scales[0]), -limit - 1, limit) * scales[0]

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def fake_quantize(values: Tensor, thresholds: Tensor, limit: int = 127) -> Tensor:
    """Round to codes, with `limit` at the threshold, and back. The gradient passes as if nothing had happened.

    As in the served graph, a value beyond the threshold has one more code below zero than above.
    """
    scales = paddle.clip(thresholds.detach(), min=SMALLEST_THRESHOLD) / limit
    return _StraightThrough.apply(values, [scales], limit)


class _Clip(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, values: Tensor, bound: Tensor) -> Tensor:
        clipped = paddle.clip(values, -bound.item(), bound.item())
        context.sides, context.frozen = paddle.sign(values - clipped), values.stop_gradient
        return clipped

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        outside = gradient * context.sides
        return None if context.frozen else gradient - outside * context.sides, outside.sum().reshape([1])


def pact_clip(values: Tensor, bound: Tensor) -> Tensor:
    """Clip to ±`bound`, which takes the gradient of every value that it clips."""
    return _Clip.apply(values, bound)


class PactBound(nn.Layer):
    """A learnt clipping bound (PACT).

    Adam moves a parameter by about the learning rate a step, which is nothing to a bound near 10. So
    what is learnt is the logarithm of the bound's ratio to its start. That also keeps it above zero.
    """

    def __init__(self, start: float) -> None:
        super().__init__()
        self.start = max(start, SMALLEST_THRESHOLD)
        settings = paddle.ParamAttr(initializer=nn.initializer.Constant(0.0), learning_rate=BOUND_RATE)
        self.growth = self.create_parameter([1], settings)

    @property
    def ratio(self) -> Tensor:
        return paddle.exp(self.growth)

    @property
    def value(self) -> float:
        return self.start * self.ratio.item()

    def forward(self, values: Tensor) -> Tensor:
        return pact_clip(values, self.start * self.ratio)
