"""AdamW over a network's unfrozen weights, in the precision that was asked for, with a state that can be saved."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core.errors import CheckError
from compression_core.options import Options
from compression_core.terminal import warn
from slimline.training.distributed import Group


class Optimizer:
    """Use it as a context manager, around the training."""

    def __init__(self, network: nn.Layer, options: Options, title: str, group: Group) -> None:
        self.title, self.group, self.steps, self.skipped = title, group, 0, 0
        self.losses: list[float] = []  # of each step so far
        self._loss = 0.0
        self.parameters = [parameter for parameter in network.parameters() if not parameter.stop_gradient]
        self._half = {"fp16": "float16", "bf16": "bfloat16", None: None}[options.half_precision]
        # Small gradients vanish in float16.
        self._scaler = paddle.amp.GradScaler(enable=options.fp16, decr_every_n_nan_or_inf=1)
        matrices = {parameter.name for parameter in self.parameters if parameter.ndim > 1}  # not biases or norms
        self._adam = paddle.optimizer.AdamW(
            learning_rate=options.learning_rate,
            beta1=options.adam_beta1,
            beta2=options.adam_beta2,
            epsilon=options.adam_epsilon,
            parameters=self.parameters,
            weight_decay=float(options.weight_decay),
            apply_decay_param_fun=matrices.__contains__,
            grad_clip=nn.ClipGradByGlobalNorm(options.max_grad_norm) if options.max_grad_norm else None,
        )

    def in_precision(self, losses: Callable[..., Iterable[Tensor]], *given: Any) -> Iterator[Tensor]:
        """Yield the `losses`, each from a forward pass in mixed precision if that is on."""
        pending = None
        while True:
            with paddle.amp.auto_cast(dtype=self._half) if self._half else nullcontext():
                pending = pending or iter(losses(*given))
                loss = next(pending, None)
            if loss is None:
                return
            yield loss

    def backward(self, loss: Tensor) -> None:
        """Add a loss's gradient to the step's."""
        self._scaler.scale(loss).backward()
        self._loss += float(loss)

    def step(self, rate: float, number: int) -> None:
        """Apply and clear the gradients, unless the loss shows that they would ruin the weights."""
        loss, self._loss = sum(self.group.gather(self._loss)), 0.0
        if not math.isfinite(loss):
            causes = "try a lower --learning_rate" if number > 1 else "check the labels, the loss and --learning_rate"
            causes += ", or --bf16 in place of --fp16" if self._half == "float16" else ""
            raise CheckError(f"{self.title}: the loss is {str(loss).replace('nan', 'NaN')} at step {number}; {causes}")
        self.group.sum_gradients(self.parameters)
        self._adam.set_lr(rate)
        scale = self._scale()
        self._scaler.step(self._adam)
        self._scaler.update()
        self.steps, self.skipped = number, self.skipped + (self._scale() < scale)  # it is lowered after each overflow
        self._adam.clear_grad(set_to_zero=False)
        self.losses.append(loss)

    def _scale(self) -> float:
        return float(np.max(self._scaler.state_dict().get("scale", 1)))

    def __enter__(self) -> Optimizer:
        return self

    def __exit__(self, *_: object) -> None:
        del self._adam
        gc.collect()  # Paddle's optimizer refers to itself, and would keep twice the model's size in moments
        if self.skipped:
            warn(
                f"{self.title}: --fp16 skipped {self.skipped:,} of {self.steps:,} steps, whose gradients overflowed; "
                "if that is more than a few, use --bf16 or leave --fp16 out"
            )

    def state(self, *, moments: bool) -> Iterator[Any]:
        """Yield the scaler's state, then each weight with its moments. Paddle's names for them differ between runs."""
        yield self._scaler.state_dict(), self.steps, self.skipped
        for parameter in self.parameters:
            tensors = self._moments(parameter) if moments else {}
            yield parameter.numpy(), {kind: tensor.numpy() for kind, tensor in tensors.items()}

    def restore(self, state: Iterable[Any]) -> None:
        (scale, self.steps, self.skipped), *saved = state
        self._scaler.load_state_dict(scale)
        for parameter, (_, moments) in zip(self.parameters, saved, strict=True):
            if moments:
                parameter.grad = paddle.zeros_like(parameter)
        self._adam.step()  # makes the moments
        self._adam.clear_grad(set_to_zero=False)
        for parameter, (values, moments) in zip(self.parameters, saved, strict=True):
            parameter.set_value(values)
            for kind, tensor in self._moments(parameter).items():
                tensor.set_value(moments[kind])

    def _moments(self, parameter: Tensor) -> dict[str, Tensor]:
        kinds = self._adam._accumulators.items()
        return {kind: by_name[parameter.name] for kind, by_name in kinds if parameter.name in by_name}
