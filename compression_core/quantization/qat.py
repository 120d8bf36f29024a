"""Quantisation-aware training (QAT): a copy of a model whose matmuls fake-quantise as the served graph will."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core.models.model import Model, replace_sublayer
from compression_core.quantization.fake_quant import PactBound, RangeObserver, fake_quantize, token_scales
from compression_core.quantization.quantizable import Factors
from compression_core.quantization.spec import (
    WEIGHT_LIMIT,
    ActivationScale,
    QuantizationSpec,
    QuantizedTensor,
    Scales,
    matmuls,
    quantize_tensor,
)


class InputQuantizer(nn.Layer):
    """Fake-quantises a matmul's input. With no observer, its scale is dynamic."""

    def __init__(self, observer: RangeObserver | None, bound: PactBound | None) -> None:
        super().__init__()
        self.observer, self.bound = observer, bound

    def forward(self, tokens: Tensor, observed: bool = True) -> Tensor:
        if self.observer is not None and self.training and observed:
            self.observer.update(float(tokens.detach().abs().max()))
        if self.bound is not None:
            tokens = self.bound(tokens)
        scale = self.scale()
        if scale.is_static:
            return fake_quantize(tokens, paddle.full([1], scale.threshold))
        return fake_quantize(tokens, 127 * token_scales(tokens.detach(), scale))

    def scale(self) -> ActivationScale:
        bound = self.bound.value if self.bound is not None else None
        if self.observer is None:
            return ActivationScale(None, max_scale=bound and bound / 127)
        return ActivationScale(min(self.observer.threshold, bound or np.inf))


class FakeQuantLinear(nn.Layer):
    """y = quantise(x)·quantise(W) + b, over the float layer's own parameters."""

    def __init__(
        self, linear: nn.Linear, quantizer: InputQuantizer, observed: bool, factors: np.ndarray | None, axis: int | None
    ) -> None:
        super().__init__()
        self.register_buffer("factors", None if factors is None else paddle.to_tensor(factors), persistable=False)
        self.linear, self.quantizer, self.observed, self.axis = linear, quantizer, observed, axis
        self.bound = None if quantizer.bound is None else PactBound(float(self._smoothed().abs().max()))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.astype("float32")  # mixed precision would round it twice
        tokens, weight = tokens if self.factors is None else tokens * self.factors, self._clipped()
        thresholds = paddle.to_tensor(np.abs(weight.numpy()).max(axis=self.axis, keepdims=True))  # quicker in NumPy
        weight = fake_quantize(weight, thresholds, WEIGHT_LIMIT)
        return nn.functional.linear(self.quantizer(tokens, self.observed), weight, self.linear.bias)

    def quantized_weight(self) -> QuantizedTensor:
        return quantize_tensor(self._clipped().numpy(), WEIGHT_LIMIT, self.axis)

    def _clipped(self) -> Tensor:
        return self._smoothed() if self.bound is None else self.bound(self._smoothed())

    def _smoothed(self) -> Tensor:
        return self.linear.weight if self.factors is None else self.linear.weight * (1 / self.factors).unsqueeze(1)


class FakeQuantModel:
    """`model` is the copy to train, and `float` a view of the same parameters that does not quantise.

    `observer` makes each matmul's range observer. With `pact_start`, clipping bounds are learnt from those thresholds.
    """

    def __init__(
        self,
        model: Model,
        factors: Factors,
        observer: Callable[[], RangeObserver | None],
        pact_start: Scales | None = None,
        *,
        per_channel: bool = True,
    ) -> None:
        self.float, self.factors = model.copy(), factors
        self.model = self.float.copy(share_weights=True)
        self.quantizers: dict[str, InputQuantizer] = {}
        self.linears: dict[str, FakeQuantLinear] = {}
        layers, axis = dict(self.model.encoder.named_sublayers()), 0 if per_channel else None
        for matmul, names in matmuls(model.config).items():
            bound = PactBound(pact_start[matmul].threshold or 0.0) if pact_start else None
            self.quantizers[matmul] = quantizer = InputQuantizer(observer(), bound)
            for name in names:
                # Q, K and V share one quantizer. K is the first to run, and it always sees every token.
                observed = not name.endswith(("q_proj", "v_proj", "linear1_gate"))
                self.linears[name] = FakeQuantLinear(layers[name], quantizer, observed, factors.get(matmul), axis)
                replace_sublayer(self.model.encoder, name, self.linears[name])
        owners = {f"{matmul}.input_bound": quantizer for matmul, quantizer in self.quantizers.items()}
        owners |= {f"{name}.weight_bound": linear for name, linear in self.linears.items()}
        self.bounds = {name: owner.bound for name, owner in owners.items() if owner.bound is not None}

    def spec(self) -> QuantizationSpec:
        """Return the spec that quantises `float` as training does now."""
        return QuantizationSpec(
            {matmul: quantizer.scale() for matmul, quantizer in self.quantizers.items()},
            {name: linear.quantized_weight() for name, linear in self.linears.items()},
            factors=self.factors,
        )
