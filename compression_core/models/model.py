"""A network together with what it takes to run, copy and save it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core.batches import Arrays
from compression_core.errors import CheckError
from compression_core.models.encoder import Encoder, Trace, find_encoder
from compression_core.models.encoder_config import EncoderConfig
from compression_core.task import Head

Weights = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Model:
    """A network around our encoder. Pruning and quantisation never change one in place."""

    network: nn.Layer
    head: Head
    source: Any  # the `Source` that it came from: config, tokenizer and input names

    @property
    def encoder(self) -> Encoder:
        return find_encoder(self.network)[1]

    @property
    def config(self) -> EncoderConfig:
        return self.encoder.config

    @property
    def head_reads_cls(self) -> bool:
        return self.head.reads == "first" and not getattr(self.network, "pools_by_mean", False)

    def forward(self, inputs: Arrays) -> tuple[Tensor, ...]:
        """Return the network's outputs, in its current mode and with gradients."""
        return as_outputs(self.network(**{name: paddle.to_tensor(array) for name, array in inputs.items()}))

    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        """Return the outputs as they are served: no dropout, and only what the head reads is computed."""
        with paddle.no_grad(), self.as_served():
            return [output.numpy() for output in self.forward(inputs)]

    def at_every_position(self, inputs: Arrays) -> list[np.ndarray]:
        """Return the outputs with no dropout and no shortcut."""
        with paddle.no_grad(), evaluation_mode(self.network):
            return [output.numpy() for output in self.forward(inputs)]

    @contextmanager
    def encoder_arguments(self, **arguments: Any) -> Iterator[None]:
        """Inside the block, pass the encoder arguments that the network around it knows nothing of."""
        encoder = self.encoder
        before = vars(encoder).get("forward")
        encoder.forward = functools.partial(encoder.forward, **arguments)  # type: ignore[method-assign]
        try:
            yield
        finally:
            del encoder.forward
            if before is not None:
                encoder.forward = before  # type: ignore[method-assign]

    @contextmanager
    def tracing(self) -> Iterator[Trace]:
        """Yield a trace that each forward pass inside the block fills in."""
        with self.encoder_arguments(trace=(trace := Trace())):
            yield trace

    @contextmanager
    def as_served(self) -> Iterator[None]:
        """Inside the block there is no dropout, and the last layer computes only what the head reads."""
        encoder = self.encoder
        before, encoder.cls_only = encoder.cls_only, self.head_reads_cls
        try:
            with evaluation_mode(self.network):
                yield
        finally:
            encoder.cls_only = before

    def copy(self, *, share_weights: bool = False) -> Model:
        """Return a copy. One that shares the weights may have its layers replaced, but not be trained."""
        shared = {id(tensor): tensor for tensor in self.network.state_dict().values()} if share_weights else {}
        return replace(self, network=copy.deepcopy(self.network, shared))

    def frozen(self) -> Model:
        """Return a copy to take gradients through, with `backward`, without paying for its matrices.

        Paddle's CPU kernel leaves a norm's scale out of the gradient of its input unless the scale's own
        gradient is computed too. So norms stay unfrozen, and `paddle.grad`, which skips them, must not be used.
        """
        matrices = {}
        for parameter in (parameter for parameter in self.network.parameters() if parameter.ndim > 1):
            matrices[id(parameter)] = twin = type(parameter)(parameter.shape, parameter.dtype)
            parameter._share_buffer_to(twin)
        result = replace(self, network=copy.deepcopy(self.network, matrices))
        for parameter in result.network.parameters():
            parameter.stop_gradient = parameter.ndim > 1
            parameter.clear_gradient(set_to_zero=False)
        return result

    def with_encoder(self, config: EncoderConfig, weights: Weights) -> Model:
        """Return a copy with another encoder, which takes those of the `weights` that it has a place for."""
        encoder = Encoder(config)
        load_weights(encoder, {name: weights[name] for name in encoder.state_dict()})
        set_training(encoder, self.network.training)
        return replace(self, network=copy.deepcopy(self.network, {id(self.encoder): encoder}))

    def with_weights(self, config: EncoderConfig, weights: Weights) -> Model:
        """Return a copy with an encoder of that config, and with all the weights of a network that has one."""
        result = replace(self, network=copy.deepcopy(self.network, {id(self.encoder): Encoder(config)}))
        load_weights(result.network, weights)
        set_training(result.encoder, self.network.training)
        return result


def as_outputs(result: Any) -> tuple[Tensor, ...]:
    """Return what a network returned as a tuple of tensors."""
    if isinstance(result, Mapping):
        return tuple(result.values())
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def weights_of(layer: nn.Layer) -> dict[str, np.ndarray]:
    """Return a copy of the layer's parameters and buffers, by name."""
    return {name: tensor.numpy() for name, tensor in layer.state_dict().items()}


def views_of(layer: nn.Layer) -> dict[str, np.ndarray]:
    """Return the same without copying them, to read while the layer stays as it is."""
    return {name: np.from_dlpack(tensor.detach().cpu()) for name, tensor in layer.state_dict().items()}


def load_weights(layer: nn.Layer, weights: Weights) -> None:
    """Set every parameter of `layer`. A missing, extra or misshapen weight is an error."""
    state = layer.state_dict()
    if odd := sorted(state.keys() ^ weights.keys()):
        raise CheckError(f"these weights are missing or have no place in the model: {', '.join(odd)}")
    for name, tensor in state.items():
        if tuple(tensor.shape) != weights[name].shape:
            raise CheckError(f"{name} has the shape {weights[name].shape}, not {tuple(tensor.shape)}")
        tensor.set_value(np.ascontiguousarray(weights[name]))


def replace_sublayer(root: nn.Layer, name: str, layer: nn.Layer) -> nn.Layer:
    """Put `layer` at the dotted `name` under `root`, and return the layer that was there."""
    *path, last = name.split(".")
    parent = root
    for step in path:
        parent = parent._sub_layers[step]
    before, parent._sub_layers[last] = parent._sub_layers[last], layer
    return before


def freeze_embeddings(model: Model, frozen: bool) -> None:
    """Keep the embedding matrices out of training, where they would take a large share of each step, or let them in."""
    for layer in model.network.sublayers():
        if isinstance(layer, nn.Embedding):
            layer.weight.stop_gradient = frozen


def set_training(network: nn.Layer, training: bool) -> None:
    """Set the network's mode. Paddle's own `train` and `eval` also switch a mode of the whole process."""
    for layer in network.sublayers(include_self=True):
        layer.training = training


@contextmanager
def evaluation_mode(network: nn.Layer) -> Iterator[None]:
    """Turn dropout off inside the block, then give each layer back the mode that it had."""
    modes = [(layer, layer.training) for layer in network.sublayers(include_self=True)]
    try:
        set_training(network, False)
        yield
    finally:
        for layer, training in modes:
            layer.training = training


@contextmanager
def hooked(root: nn.Layer, hooks: Mapping[str, Callable[[Tensor, Tensor], Tensor | None]]) -> Iterator[None]:
    """Inside the block, show each named sublayer's input and output to its hook, which may replace the output."""
    layers = dict(root.named_sublayers())
    handles = [
        layers[name].register_forward_post_hook(lambda _, given, result, hook=hook: hook(given[0], result))
        for name, hook in hooks.items()
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Paddle inside the block, then let its random numbers go on from where they were."""
    states = {device: paddle.get_rng_state(device) for device in {"cpu", paddle.get_device()}}
    paddle.seed(seed)
    try:
        yield
    finally:
        for device, state in states.items():
            paddle.set_rng_state(state, device)
