"""Building a physically different model from chosen heads and neurons of another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from compression_core.models.model import Model, views_of, weights_of
from compression_core.models.shape import StackShape
from compression_core.pruning.importance import Importance


def ranking(scores: np.ndarray) -> np.ndarray:
    """Return the indices by falling score, with ties in their own order."""
    return np.argsort(-scores, kind="stable")


def head_columns(heads: np.ndarray, head_size: int) -> np.ndarray:
    """Return the columns of a projection that belong to `heads`."""
    return (heads[:, None] * head_size + np.arange(head_size)).reshape(-1)


def at_width(shape: StackShape, width: Fraction) -> StackShape:
    """Return the shape that keeps `width` of each layer, rounded down but never to nothing."""

    def narrowed(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(min(size, max(1, math.floor(width * size))) for size in sizes)

    return replace(shape, heads=narrowed(shape.heads), neurons=narrowed(shape.neurons))


def keep(model: Model, heads: Sequence[np.ndarray], neurons: Sequence[np.ndarray]) -> Model:
    """Return a copy whose layers have just these heads and neurons, in this order. A list may be empty.

    A forked FFN's list must be in rising order. If it leaves one branch empty, the other takes every token.
    """
    weights, forks = views_of(model.encoder), []

    def select(makers: Sequence[str], reader: str, kept: np.ndarray) -> None:
        """Keep the outputs `kept` of the layers that make a sublayer's units, and those inputs of their reader."""
        axes = {f"{name}.{part}": -1 for name in makers for part in ("weight", "bias")} | {f"{reader}.weight": 0}
        for name, axis in axes.items():
            if len(kept):
                weights[name] = weights[name].take(kept, axis)
            else:
                weights.pop(name, None)

    for index, (kept_heads, kept_neurons) in enumerate(zip(heads, neurons, strict=True)):
        layer = f"layers.{index}"
        columns = head_columns(np.asarray(kept_heads, dtype=int), model.shape.head_size)
        select([f"{layer}.self_attn.{part}_proj" for part in "qkv"], f"{layer}.self_attn.out_proj", columns)
        select([f"{layer}.linear1"], f"{layer}.linear2", np.asarray(kept_neurons, dtype=int))
        wide = int(np.sum(np.less(kept_neurons, model.shape.fork_at(index))))
        forks.append(wide if wide < len(kept_neurons) else 0)
        if not forks[-1]:
            weights = {name: array for name, array in weights.items() if not name.startswith(f"{layer}.fork.")}
    shape = replace(model.shape, heads=tuple(map(len, heads)), neurons=tuple(map(len, neurons)), forks=_if_any(forks))
    return model.with_stack(shape, weights)


def _if_any(forks: Sequence[int]) -> tuple[int, ...]:
    return tuple(forks) if any(forks) else ()


def with_forks(model: Model, wide: Mapping[int, int]) -> Model:
    """Return a copy in which so many of these layers' neurons are a wide branch. It takes every token until fitted."""
    shape, weights = model.shape, views_of(model.encoder)
    for layer in wide:
        weights |= _open_gate(f"layers.{layer}.fork", shape.hidden_size)
    forks = [wide.get(layer, shape.fork_at(layer)) for layer in range(len(shape.heads))]
    return model.with_stack(replace(shape, forks=_if_any(forks)), weights)


def _open_gate(name: str, size: int) -> dict[str, np.ndarray]:
    return {f"{name}.weight": np.zeros((size, 1), np.float32), f"{name}.bias": np.ones(1, np.float32)}


def with_first_layers(model: Model, count: int) -> Model:
    """Return a copy whose last `count` layers update only position 0."""
    return model.with_stack(replace(model.shape, first_layers=count), weights_of(model.encoder))


def lowest_layers(model: Model, count: int) -> Model:
    """Return the model with only its first `count` layers."""
    shape = model.shape
    if count == len(shape.heads):
        return model
    gone = tuple(f"layers.{layer}." for layer in range(count, len(shape.heads)))
    weights = {name: array for name, array in weights_of(model.encoder).items() if not name.startswith(gone)}
    shape = replace(shape, heads=shape.heads[:count], neurons=shape.neurons[:count], forks=_if_any(shape.forks[:count]))
    return model.with_stack(shape, weights)


def with_gates(model: Model, layers: Iterable[int]) -> Model:
    """Return a copy with gates before just these layers. A new one keeps every token until it is fitted."""
    shape, size = replace(model.shape, gates=tuple(sorted(layers))), model.shape.hidden_size
    fresh = {"filler": np.zeros(size, np.float32)} if shape.gates else {}
    for layer in shape.gates:
        fresh |= _open_gate(f"gates.{layer}", size)
    kept = {n: w for n, w in weights_of(model.encoder).items() if n in fresh or not n.startswith(("gates.", "filler"))}
    return model.with_stack(shape, fresh | kept)


def reorder(model: Model, importance: Importance) -> Model:
    """Return an equal model with the most important units first, so that every width is a leading slice."""
    return keep(model, [ranking(s) for s in importance.heads], [ranking(s) for s in importance.neurons])


def sub_model(model: Model, width: Fraction, full: StackShape | None = None) -> Model:
    """Return an ordinary, trainable model made of the leading slices at `width` of `full`, or of its own shape."""
    shape = at_width(full or model.shape, width)
    return keep(model, [np.arange(n) for n in shape.heads], [np.arange(n) for n in shape.neurons])
