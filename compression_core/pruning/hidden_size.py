"""Pruning the hidden size: the residual stream is projected onto the directions that the outputs depend on most.

One projection serves every layer, so the residual sums need no matmuls of their own, and it folds into the embedding
matrices. A norm does not commute with it. So from the first sublayer up, each norm is fitted to the projected hidden
state, and each sublayer reads the original's hidden state through a linear decoder that is folded into its weights.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import paddle
from paddle import Tensor, nn
from scipy.fft import dct

from compression_core.models.backbone import Backbone, find_backbone
from compression_core.models.building import with_sizes
from compression_core.models.encoder import Block
from compression_core.models.model import Model, hooked, load_weights, views_of
from compression_core.pruning.activations import CachedBatch, hidden_states
from compression_core.pruning.gram import ridge_regression
from compression_core.pruning.reconstruction import State, fit_projection
from compression_core.pruning.sublayers import Sublayer, sublayers


def can_project(model: Model) -> bool:
    """A live network cannot be built at another size, and the hidden size is pruned before any token is."""
    config = model.config
    return model.source.folder is not None and not (
        config.gates or config.first_layers or config.forks or config.conv_kernel
    )


def principal_directions(
    model: Model, cache: Sequence[CachedBatch], gradients: Mapping[Sublayer, np.ndarray], size: int
) -> np.ndarray:
    """Return the projection [hidden, size], given the second moments of the gradients at each residual sum.

    Its directions are the states' principal ones under the Fisher information. A rotation then spreads them evenly over
    the features, which suits INT8, and leaves nothing in the features' mean, which a norm would remove.
    """
    hidden = model.config.hidden_size
    covariance, fisher = np.zeros((2, hidden, hidden))
    for sublayer, moments in gradients.items():
        states = np.vstack([hidden_states(model, cached, sublayer) for cached in cache[::2]])
        own = np.cov(states, rowvar=False, bias=True)
        covariance += own / (np.median(np.diag(own)) + 1e-12) * len(states)
        fisher += moments / (np.trace(moments) + 1e-30) * len(states)
    values, vectors = np.linalg.eigh(fisher)
    root = vectors * np.sqrt(np.maximum(values, 1e-8 * values[-1]))
    directions = root @ np.linalg.eigh(root.T @ covariance @ root)[1][:, :-size:-1]
    return (np.linalg.qr(directions)[0] @ dct(np.eye(size), norm="ortho", axis=0)[1:]).astype(np.float32)


def project(pruned: Model, original: Model, cache: Sequence[CachedBatch], projection: np.ndarray) -> Model:
    """Return `pruned` with the hidden size of the `projection`, reconstructed from the original's activation cache."""
    size = projection.shape[1]
    heads = math.gcd(original.source.config["num_attention_heads"], size)  # only for the checks of a config
    config = replace(pruned.config, hidden_size=size)
    result = with_sizes(pruned, config, {"hidden_size": size, "embedding_size": size, "num_attention_heads": heads})
    with paddle.no_grad():
        states = _project_embeddings(find_backbone(original.network), find_backbone(result.network), cache, projection)
        wide = [cached.embedded for cached in cache]
        for sublayer in sublayers(config):
            block, source = (model.encoder.layers[sublayer.layer] for model in (result, pruned))
            if sublayer.count(config):
                found = np.vstack([sublayer.read(block, state.tokens).numpy() for state in states])
                wanted = sublayer.read(source, paddle.to_tensor(np.vstack(wide))).numpy()
                decoder = ridge_regression(found, wanted, projection.T)
                for ours, theirs in zip(_readers(block, sublayer), _readers(source, sublayer), strict=True):
                    _set(ours, decoder @ theirs.weight.numpy())
                    ours.bias.set_value(ours.bias + theirs.bias)
            if sublayer.is_attention and block.self_attn.positions is not None:
                load_weights(block.self_attn.positions, views_of(source.self_attn.positions))
            if sublayer.is_attention and sublayer.layer == config.cls_only_from(pruned.head_reads_cls):
                states = [replace(s, tokens=s.packing.first(s.tokens), memory=s.tokens) for s in states]
            writer = sublayer.projection(block)
            for ours, theirs in zip(writer.parameters(), sublayer.projection(source).parameters(), strict=True):
                ours.set_value(theirs.numpy() @ projection)
            units = [sublayer.units(block, state.tokens, state.packing, state.memory) for state in states]
            fit_projection(writer, sublayer, states, units, projection)
            sums = [state.tokens + writer(part) for state, part in zip(states, units, strict=True)]
            wide = [hidden_states(original, cached, sublayer) for cached in cache]
            if config.pre_norm:
                states = [replace(state, tokens=total) for state, total in zip(states, sums, strict=True)]
            else:
                states = _through_norm(sublayer.norm(block), states, sums, wide, projection)
        if original.encoder.norm is not None:
            wide = [original.encoder.norm(paddle.to_tensor(rows)).numpy() for rows in wide]
            states = _through_norm(result.encoder.norm, states, [state.tokens for state in states], wide, projection)
        _fit_head(result, original, states, wide)
    return result


def _readers(block: Block, sublayer: Sublayer) -> list[nn.Layer]:
    attention = block.self_attn
    if sublayer.is_attention:
        return [attention.q_proj, attention.k_proj, attention.v_proj]
    return [block.linear1, block.linear1_gate][: 1 + block.config.gated_ffn]


def _project_embeddings(
    wide: Backbone, narrow: Backbone, cache: Sequence[CachedBatch], projection: np.ndarray
) -> list[State]:
    """Fold the norm's scale and the projection into each embedding matrix. Return the states that enter the encoder."""
    folded = projection if wide.embeddings_project is None else wide.embeddings_project.weight.numpy() @ projection
    folded = wide.embeddings.layer_norm.weight.numpy()[:, None] * folded
    for ours, theirs in zip(narrow.embeddings.children(), wide.embeddings.children(), strict=True):
        if isinstance(ours, nn.Embedding):
            ours.weight.set_value(theirs.weight.numpy() @ (folded - folded.mean(axis=0)))
    states = [*map(State.embedded, cache)]
    inputs = [{name: paddle.to_tensor(ids) for name, ids in cached.batch.inputs.items()} for cached in cache]
    sums = [
        state.packing.pack(narrow.embeddings.summed(given["input_ids"], given.get("token_type_ids")))
        for state, given in zip(states, inputs, strict=True)
    ]
    return _through_norm(narrow.embeddings.layer_norm, states, sums, [c.embedded for c in cache], projection)


def _through_norm(
    norm: nn.Layer, states: Sequence[State], sums: Sequence[Tensor], wide: Sequence[np.ndarray], projection: np.ndarray
) -> list[State]:
    """Give the new norm's output the mean and the spread of the projected `wide` states, and return the next states."""
    found, wanted = np.vstack([norm(total).numpy() for total in sums]), np.vstack(wide) @ projection
    scale = (wanted.std(axis=0) + 1e-6) / (found.std(axis=0) + 1e-6)
    norm.weight.set_value(scale)
    norm.bias.set_value(wanted.mean(axis=0) - scale * found.mean(axis=0))
    return [replace(state, tokens=norm(total)) for state, total in zip(states, sums, strict=True)]


def _set(linear: nn.Layer, weights: np.ndarray) -> None:
    linear.weight.set_value(np.ascontiguousarray(weights[:-1]))
    if linear.bias is not None:
        linear.bias.set_value(weights[-1])


def _fit_head(result: Model, original: Model, states: Sequence[State], wide: Sequence[np.ndarray]) -> None:
    """Fit each of the head's linear layers in turn to the original's outputs there, or to as many as it has."""
    layers = {name: layer for name, layer in result.network.named_sublayers() if isinstance(layer, nn.Linear)}
    expected = _head_activations(original, layers, states, [*map(paddle.to_tensor, wide)])
    for name in expected:
        inputs, _ = _head_activations(result, [name], states, [state.tokens for state in states])[name]
        shape = layers[name].weight.shape
        _set(layers[name], ridge_regression(inputs, expected[name][1][:, : shape[1]], np.zeros(shape, np.float32)))


def _head_activations(
    model: Model, layers: Collection[str], states: Sequence[State], encoded: Sequence[Tensor]
) -> dict[str, list[np.ndarray]]:
    """Return the inputs and outputs of the `layers` around the encoder, in running order, given its outputs."""
    model, stand_in, seen = model.copy(share_weights=True), nn.Identity(), defaultdict(list)
    find_backbone(model.network).encoder = stand_in
    names = [name for name, _ in model.network.named_sublayers() if name in layers]

    def keep(name: str, real: np.ndarray, *tensors: Tensor) -> None:
        arrays = (tensor.numpy() for tensor in tensors)
        seen[name].append([a[real] if a.shape[:-1] == real.shape else a.reshape(-1, a.shape[-1]) for a in arrays])

    for state, rows in zip(states, encoded, strict=True):
        batch, padded = state.cached.batch, state.packing.pad(rows) if state.memory is None else rows.unsqueeze(1)
        stand_in.forward = lambda *_, output=padded: output
        with hooked(model.network, {name: functools.partial(keep, name, batch.real) for name in names}):
            model.forward(batch.inputs)
    return {name: [*map(np.vstack, zip(*pairs, strict=True))] for name, pairs in seen.items()}
