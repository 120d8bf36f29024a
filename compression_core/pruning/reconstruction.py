"""Layer-wise reconstruction: repairing a pruned model without training, by ridge regression.

From the first sublayer up, each output projection is fitted so that the units that are left give the original's
residual sum. So it makes up for the units that it lost, and for the errors of the sublayers before it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core.models.encoder import Gate
from compression_core.models.model import Model, evaluation_mode
from compression_core.models.packing import Packing
from compression_core.pruning.activations import CachedBatch
from compression_core.pruning.fisher import token_weights
from compression_core.pruning.gram import Gram, with_intercept
from compression_core.pruning.sublayers import Sublayer, sublayers
from compression_core.pruning.token_pruning import TokenImportance, fit_gate

RIDGE = 4.0
"""How many rows' worth of evidence, for each of its inputs, pull a projection towards the weights that it had."""


@dataclass(frozen=True)
class State:
    """One cached batch on its way through the pruned encoder."""

    cached: CachedBatch
    tokens: Tensor
    packing: Packing
    memory: Tensor | None = None  # the keys' and values' input, once `tokens` are only the [CLS] tokens

    @classmethod
    def embedded(cls, cached: CachedBatch) -> State:
        """Return the batch as it enters the encoder."""
        return cls(cached, paddle.to_tensor(cached.embedded), Packing(paddle.to_tensor(cached.batch.real)))

    @property
    def token_indices(self) -> np.ndarray:
        return self.packing.token_indices(self.tokens)

    def through(self, gate: Gate, layer: int) -> State:
        """A token that the original has dropped has no target, and goes too."""
        has_target = np.isin(self.token_indices, self.cached.residuals[Sublayer(layer, True)].token_indices)
        tokens, packing = self.packing.keeping(self.tokens, gate(self.tokens) & paddle.to_tensor(has_target))
        return replace(self, tokens=tokens, packing=packing)

    def convolved(self, conv: nn.Layer) -> State:
        embedded = paddle.to_tensor(self.cached.embedded)
        return replace(self, tokens=conv(self.tokens, embedded, self.packing, self.memory is not None))

    def targets(self, sublayer: Sublayer) -> tuple[np.ndarray, np.ndarray]:
        """Return the original's residual sums at these tokens, and their weights."""
        residuals = self.cached.residuals[sublayer]
        rows = np.searchsorted(residuals.token_indices, self.token_indices)
        sums = paddle.to_tensor(residuals.sums[rows]).astype("float32").numpy()
        if residuals.gradient_norms is None:  # the norm that follows divides a token's error by that token's spread
            return sums, 1 / (sums.var(axis=1) + 1e-12)
        # A regression has far more to learn than a ranking has, so it can afford even less to lean on a few tokens.
        return sums, np.sqrt(token_weights(residuals.gradient_norms))[rows]


def reconstruct(
    pruned: Model,
    original: Model,
    cache: Sequence[CachedBatch],
    token_shares: Mapping[int, float] | None = None,
    importance: TokenImportance | None = None,
) -> Model:
    """Return a repaired copy of `pruned`, given the activation cache of the `original` that it was pruned from.

    With `importance`, the gate before each layer of `token_shares` is fitted too, to keep that share of the tokens.
    """
    result, config, unchanged = pruned.copy(), pruned.config, True
    encoder = result.encoder
    states = [*map(State.embedded, cache)]
    with paddle.no_grad(), evaluation_mode(result.network):
        for sublayer in sublayers(config):
            layer, block = sublayer.layer, encoder.layers[sublayer.layer]
            if sublayer.is_attention and layer in config.gates:
                if importance and token_shares:
                    _fit_gate(encoder.gates[str(layer)], states, importance.before(layer), token_shares[layer])
                states, unchanged = [state.through(encoder.gates[str(layer)], layer) for state in states], False
            if sublayer.is_attention and layer == config.cls_only_from(pruned.head_reads_cls):
                states = [replace(s, tokens=s.packing.first(s.tokens), memory=s.tokens) for s in states]
                unchanged = unchanged and config.first_layers == original.config.first_layers
            unchanged = unchanged and sublayer.count(config) == sublayer.count(original.config)
            units = [sublayer.units(block, state.tokens, state.packing, state.memory) for state in states]
            projection = sublayer.projection(block)
            if not unchanged:
                fit_projection(projection, sublayer, states, units)
            states = [
                replace(state, tokens=sublayer.normalize(block, state.tokens + projection(part)))
                for state, part in zip(states, units, strict=True)
            ]
            if encoder.conv is not None and sublayer == Sublayer(0, False):
                states = [state.convolved(encoder.conv) for state in states]
    filler = importance.filler([state.token_indices for state in states]) if importance else None
    if filler is not None and encoder.filler is not None:
        encoder.filler.set_value(filler)
    return result


def _fit_gate(gate: Gate, states: Sequence[State], importance: Sequence[np.ndarray], share: float) -> None:
    """Fit the gate to the tokens that reach it, so that it keeps `share` of all there were."""
    tokens = np.vstack([state.tokens.numpy() for state in states])
    reaching = [part[state.token_indices] for part, state in zip(importance, states, strict=True)]
    weights = fit_gate(tokens, np.concatenate(reaching))
    is_cls = np.concatenate([np.isin(state.token_indices, state.cached.batch.starts) for state in states])
    scores = np.r_[np.inf, -np.sort(-tokens[~is_cls] @ weights[:-1]), -np.inf]
    count = int(np.clip(share * sum(map(len, importance)) - is_cls.sum(), 0, len(scores) - 2))
    gate.weight.set_value(weights[:-1, None])
    gate.bias.set_value(-np.clip(scores[count : count + 2], -1e9, 1e9).mean(keepdims=True).astype(np.float32))


def fit_projection(
    projection: nn.Layer,
    sublayer: Sublayer,
    states: Sequence[State],
    units: Sequence[Tensor],
    narrowing: np.ndarray | None = None,
) -> None:
    """Add to the projection the change that best explains what the residual sums miss, by `units` and a constant.

    Where the hidden size is pruned, `narrowing` takes the original's sums to the new size.
    """
    size = units[0].shape[1]
    moments, cross, count = Gram(size + 1), np.zeros((size + 1, projection.bias.shape[0])), 0
    for start in range(0, len(units), 4):  # a few batches at a time make a quicker matmul
        some = slice(start, start + 4)
        sums, weights = map(np.concatenate, zip(*(state.targets(sublayer) for state in states[some]), strict=True))
        rows = with_intercept(np.vstack([part.numpy() for part in units[some]]))
        sums = sums if narrowing is None else sums @ narrowing
        missing = sums - np.vstack([state.tokens.numpy() for state in states[some]])
        moments.add(rows, weights)
        cross += rows.T @ (missing * weights.astype(np.float32)[:, None])
        count += len(sums)
    gram = moments.total()
    before = np.vstack([projection.weight.numpy(), projection.bias.numpy()]) if size else projection.bias.numpy()[None]
    cross -= gram @ before
    if size:
        mass = gram[size, size]
        variances = np.maximum(np.diag(gram)[:size] / mass - (gram[size, :size] / mass) ** 2, 0)
        gram[range(size), range(size)] += mass / count * (RIDGE * size * (variances + np.median(variances)) / 2 + 1e-8)
    after = (before + np.linalg.solve(gram, cross)).astype(np.float32)
    projection.bias.set_value(after[size])
    if size:
        projection.weight.set_value(after[:size])
