"""What PTQ needs to know of the model that it rounds. A network with our stack is one kind, and a graph another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import numpy as np
import paddle

from compression_core.batches import Batch
from compression_core.models.model import Model, evaluation_mode, hooked
from compression_core.models.packing import Packing
from compression_core.quantization.plan import products

See = Callable[[str, np.ndarray, np.ndarray], None]
"""Gets a product's name, its input [real tokens, features], and how many of those rows each sequence has."""


class Subject(Protocol):
    products: Mapping[str, tuple[str, ...]]  # the linear layers of each

    def watch(self, batches: Iterable[Batch], see: See) -> None:
        """Run the float model, and show every product's input."""

    def weight_and_bias(self, linear: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a linear layer's weight as [in, out], and its bias."""

    def reads_a_norm(self, product: str) -> bool: ...


Quantisable = Model | Subject


def subject_of(model: Quantisable) -> Subject:
    return _Stack(model) if isinstance(model, Model) else model


def weight_of(subject: Subject, product: str) -> np.ndarray:
    """Return the weights of a product's linear layers, side by side."""
    return np.hstack([subject.weight_and_bias(linear)[0] for linear in subject.products[product]])


class _Stack(Subject):
    def __init__(self, model: Model) -> None:
        self.model, self.products = model, products(model.shape)
        self._layers = dict(model.encoder.named_sublayers())

    def watch(self, batches: Iterable[Batch], see: See) -> None:
        model, packings = self.model, list[Packing]()

        def show(name: str, tokens: paddle.Tensor, _: paddle.Tensor) -> None:
            see(name, tokens.numpy(), packings[-1].counts_of(tokens))

        watched = hooked(model.encoder, {names[0]: functools.partial(show, n) for n, names in self.products.items()})
        with paddle.no_grad(), evaluation_mode(model.network), watched, model.stack_arguments(packings=packings):
            for batch in batches:
                model.forward(batch.inputs)

    def weight_and_bias(self, linear: str) -> tuple[np.ndarray, np.ndarray]:
        return self._layers[linear].weight.numpy(), self._layers[linear].bias.numpy()

    def reads_a_norm(self, product: str) -> bool:
        return product.endswith((".qkv", ".ffn_in"))
