"""What PTQ needs to know of a model. Our encoder is one kind, and an exported graph another."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import paddle

from compression_core.batches import Batch
from compression_core.models.model import Model, evaluation_mode, hooked
from compression_core.quantization.spec import matmuls

Observer = Callable[[str, np.ndarray, np.ndarray], None]
"""Gets a matmul's name, its input [real tokens, features], and how many of those rows each sequence has."""
Factors = Mapping[str, np.ndarray]
"""SmoothQuant's factors, by matmul."""


class Quantizable(ABC):
    matmuls: Mapping[str, tuple[str, ...]]  # the linear layers of each

    @abstractmethod
    def run(self, batches: Iterable[Batch], observer: Observer) -> None:
        """Run the float model, and show every matmul's input."""

    @abstractmethod
    def weight_and_bias(self, linear: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a linear layer's weight as [in, out], and its bias."""

    @abstractmethod
    def follows_a_norm(self, matmul: str) -> bool: ...

    def weight(self, matmul: str) -> np.ndarray:
        """Return the weights of a matmul's linear layers, side by side."""
        return np.hstack([self.weight_and_bias(linear)[0] for linear in self.matmuls[matmul]])

    def observe(self, batches: Iterable[Batch], observer: Observer, factors: Factors | None = None) -> None:
        """Show every matmul's input as it is after smoothing."""

        def smoothed(name: str, tokens: np.ndarray, counts: np.ndarray) -> None:
            observer(name, tokens * factors[name] if factors and name in factors else tokens, counts)

        self.run(batches, smoothed)


class QuantizableEncoder(Quantizable):
    def __init__(self, model: Model) -> None:
        self.model, self.matmuls = model, matmuls(model.config)
        self._layers = dict(model.encoder.named_sublayers())

    def run(self, batches: Iterable[Batch], observer: Observer) -> None:
        def show(name: str, tokens: paddle.Tensor, _: paddle.Tensor) -> None:
            observer(name, tokens.numpy(), trace.packings[-1].row_counts(tokens))

        model, hooks = self.model, {linears[0]: functools.partial(show, name) for name, linears in self.matmuls.items()}
        with paddle.no_grad(), evaluation_mode(model.network), hooked(model.encoder, hooks), model.tracing() as trace:
            for batch in batches:
                model.forward(batch.inputs)

    def weight_and_bias(self, linear: str) -> tuple[np.ndarray, np.ndarray]:
        return self._layers[linear].weight.numpy(), self._layers[linear].bias.numpy()

    def follows_a_norm(self, matmul: str) -> bool:
        return matmul.endswith((".qkv", ".ffn_in"))
