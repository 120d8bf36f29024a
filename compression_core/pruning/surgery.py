"""Building a physically smaller model from chosen heads, neurons and layers of another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.model import Model, views_of


def ranking(scores: np.ndarray) -> np.ndarray:
    """Return the indices by falling score, with ties in their own order."""
    return np.argsort(-scores, kind="stable")


def head_columns(heads: np.ndarray, head_size: int) -> np.ndarray:
    """Return the columns of a projection that belong to `heads`."""
    return (heads[:, None] * head_size + np.arange(head_size)).reshape(-1)


def keep_units(model: Model, heads: Sequence[np.ndarray], neurons: Sequence[np.ndarray]) -> Model:
    """Return a copy whose layers have just these heads and neurons, in this order. A list may be empty.

    A routed FFN's list must be in rising order. If it leaves one branch empty, the other takes every token.
    """
    weights, routed = views_of(model.encoder), []

    def select(producers: Sequence[str], projection: str, kept: np.ndarray) -> None:
        """Keep the outputs `kept` of the layers that compute a sublayer's units, and those inputs of its projection."""
        for name in [name for name in weights if name.startswith((*producers, f"{projection}.weight"))]:
            weights[name] = weights[name].take(kept, 0 if name.startswith(projection) else -1)

    for index, (kept_heads, kept_neurons) in enumerate(zip(heads, neurons, strict=True)):
        layer = f"layers.{index}"
        columns = head_columns(np.asarray(kept_heads, dtype=int), model.config.head_size)
        parts = "q_proj", "k_proj", "v_proj", "positions.keys", "positions.queries"
        select([f"{layer}.self_attn.{part}" for part in parts], f"{layer}.self_attn.out_proj", columns)
        if (bias := f"{layer}.self_attn.positions.bias") in weights:
            weights[bias] = weights[bias].take(np.asarray(kept_heads, dtype=int), -1)
        select([f"{layer}.linear1"], f"{layer}.linear2", np.asarray(kept_neurons, dtype=int))
        first_branch = int(np.sum(np.less(kept_neurons, model.config.routed_neurons(index))))
        routed.append(first_branch if first_branch < len(kept_neurons) else 0)
    config = replace(model.config, heads=tuple(map(len, heads)), neurons=tuple(map(len, neurons)))
    return model.with_encoder(replace(config, forks=tuple(routed) if any(routed) else ()), weights)


def config_at_width(config: EncoderConfig, width: Fraction) -> EncoderConfig:
    """Return the config that keeps `width` of each layer, rounded down but never to nothing."""

    def narrowed(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(min(size, max(1, math.floor(width * size))) for size in sizes)

    return replace(config, heads=narrowed(config.heads), neurons=narrowed(config.neurons))


def at_width(model: Model, width: Fraction, full: EncoderConfig | None = None) -> Model:
    """Return an ordinary, trainable model made of the leading units at `width` of `full`, or of its own sizes."""
    config = config_at_width(full or model.config, width)
    return keep_units(model, [*map(np.arange, config.heads)], [*map(np.arange, config.neurons)])


def keep_first_layers(model: Model, count: int) -> Model:
    """Return the model with only its first `count` layers."""
    config = model.config
    if count == len(config.heads):
        return model
    config = replace(config, heads=config.heads[:count], neurons=config.neurons[:count], forks=config.forks[:count])
    return model.with_encoder(config, views_of(model.encoder))


def with_cls_layers(model: Model, count: int) -> Model:
    """Return a copy whose last `count` layers update only the [CLS] token."""
    return model.with_encoder(replace(model.config, first_layers=count), views_of(model.encoder))


def with_gates(model: Model, layers: Iterable[int]) -> Model:
    """Return a copy with token-pruning gates before just these layers. A new one keeps every token until fitted."""
    config, size = replace(model.config, gates=tuple(sorted(layers))), model.config.hidden_size
    new = {"filler": np.zeros(size, np.float32)}
    for layer in config.gates:
        new[f"gates.{layer}.weight"], new[f"gates.{layer}.bias"] = np.zeros((size, 1), "f4"), np.ones(1, "f4")
    return model.with_encoder(config, new | views_of(model.encoder))
