"""Repairing a pruned model without training, by refitting each output projection with ridge regression.

From the first sublayer up, the units that are left learn to give the original's residual sum. So each
makes up for the units that it lost, and for what went wrong before it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import paddle
from paddle import Tensor

from compression_core import team
from compression_core.models.encoder import Block, Gate
from compression_core.models.model import Model, evaluation_mode
from compression_core.models.packing import Packing
from compression_core.pruning.algebra import Gram, with_ones
from compression_core.pruning.curvature import worth
from compression_core.pruning.lesson import Page
from compression_core.pruning.sublayers import Sublayer, sublayers
from compression_core.pruning.tokens import Needs, fit_gate
from compression_core.terminal import progress

RIDGE = 4.0
"""How many rows' worth of evidence, for each of its inputs, pull a projection towards the weights that it had."""


@dataclass(frozen=True)
class Picking:
    """The shares of the tokens that new gates are to pick, by layer, and what they should go by."""

    kept: Mapping[int, float]  # by the gate before the layer
    wide: Mapping[int, float]  # by the one at its fork
    needs: Needs


@dataclass(frozen=True)
class _Flow:
    """One page on its way through a stack."""

    page: Page
    tokens: Tensor
    packing: Packing
    others: Tensor | None = None  # once set, `tokens` are only those at position 0

    @property
    def origins(self) -> np.ndarray:
        return self.packing.origins_of(self.tokens)

    def through(self, gate: Gate, layer: int) -> _Flow:
        """A token that the original has dropped has nothing to be fitted to, and goes too."""
        taught = np.isin(self.origins, self.page.taught[Sublayer(layer, attends=True)].origins)
        tokens, packing = self.packing.keeping(self.tokens, gate(self.tokens) & paddle.to_tensor(taught))
        return replace(self, tokens=tokens, packing=packing)

    def wanted(self, place: Sublayer) -> tuple[np.ndarray, np.ndarray]:
        """Return the original's residual sums at these tokens, and their weights."""
        taught = self.page.taught[place]
        rows = np.searchsorted(taught.origins, self.origins)
        sums = paddle.to_tensor(taught.sums[rows]).astype("float32").numpy()
        if taught.slopes is None:  # the norm that follows divides a token's error by that token's spread
            return sums, 1 / (sums.var(axis=1) + 1e-12)
        # A refit has far more to learn than a ranking has, so it can afford even less to lean on a few tokens.
        return sums, np.sqrt(worth(taught.slopes))[rows]


def refit(pruned: Model, original: Model, pages: Sequence[Page], picking: Picking | None = None) -> Model:
    """Return a refitted copy of `pruned`, a cut of `original`, whose pages these are."""
    student, shape, alike = pruned.copy(), pruned.shape, True
    encoder, narrow_from = student.encoder, shape.first_only_from(student.head.reads == "first")
    flows = [_Flow(p, paddle.to_tensor(p.embedded), Packing(paddle.to_tensor(p.batch.real))) for p in pages]
    with paddle.no_grad(), evaluation_mode(student.network):
        for place in progress(sublayers(shape), "refit"):
            layer, block = place.layer, encoder.layers[place.layer]
            if place.attends and layer in shape.gates:
                if picking and layer in picking.kept:
                    _set_gate(encoder.gates[str(layer)], flows, picking.needs.at(layer), picking.kept[layer])
                flows, alike = [flow.through(encoder.gates[str(layer)], layer) for flow in flows], False
            if place.attends and layer == narrow_from:
                flows = [replace(flow, tokens=flow.packing.first(flow.tokens), others=flow.tokens) for flow in flows]
                alike = alike and shape.first_layers == original.shape.first_layers
            if picking and layer in picking.wide and block.fork is not None and not place.attends:
                _set_gate(block.fork, flows, picking.needs.at(layer + 1), picking.wide[layer])
                alike = False
            alike = alike and place.count(shape) == place.count(original.shape)
            units = [place.units(block, flow.tokens, flow.packing, flow.others) for flow in flows]
            if not alike:
                _correct(place, block, flows, units)
            flows = [
                replace(flow, tokens=place.finish(block, flow.tokens + place.update(block, part)))
                for flow, part in zip(flows, units, strict=True)
            ]
    filler = picking.needs.filler([flow.origins for flow in flows]) if picking and picking.kept else None
    if filler is not None and encoder.filler is not None:
        encoder.filler.set_value(filler)
    return student


def _set_gate(gate: Gate, flows: Sequence[_Flow], needs: Sequence[np.ndarray], share: float) -> None:
    """Fit the gate to the tokens that reach it, so that it picks `share` of all there were."""
    states = np.vstack([flow.tokens.numpy() for flow in flows])
    weights = fit_gate(states, np.concatenate([part[flow.origins] for part, flow in zip(needs, flows, strict=True)]))
    firsts = np.concatenate([np.isin(flow.origins, flow.page.batch.starts) for flow in flows])
    scores = np.r_[np.inf, -np.sort(-states[~firsts] @ weights[:-1]), -np.inf]
    count = int(np.clip(share * sum(map(len, needs)) - firsts.sum(), 0, len(scores) - 2))
    gate.weight.set_value(weights[:-1, None])
    gate.bias.set_value(-np.clip(scores[count : count + 2], -1e9, 1e9).mean(keepdims=True).astype(np.float32))


def _correct(place: Sublayer, block: Block, flows: Sequence[_Flow], units: Sequence[Tensor]) -> None:
    """Add to the projection the change that best explains what the sums miss, by `units` and a constant."""
    projection = place.projection(block)
    size = projection.weight.shape[0] if hasattr(projection, "weight") else 0
    gram, cross, count = _products(place, block, flows, units, size)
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


def _products(
    place: Sublayer, block: Block, flows: Sequence[_Flow], units: Sequence[Tensor], size: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the weighed products of `units` and a constant with themselves and with what the sums miss, and a count.

    A fork's branches are summed apart, since one's neurons are zero for the other's tokens. One of several
    processes may have no flows.
    """
    fork, hidden = None if place.attends else block.fork, place.projection(block).bias.shape[0]
    branches = [slice(0, size)] if fork is None else [slice(0, block.wide), slice(block.wide, size)]
    moments = [Gram(branch.stop - branch.start + 1) for branch in branches]
    gram, cross, count = np.zeros((size + 1, size + 1)), np.zeros((size + 1, hidden)), 0
    for start in range(0, len(units), 4):  # a few batches at a time make a quicker product
        some = slice(start, start + 4)
        sums, weights = map(np.concatenate, zip(*(flow.wanted(place) for flow in flows[some]), strict=True))
        fired, tokens = np.vstack([u.numpy() for u in units[some]]), paddle.concat([f.tokens for f in flows[some]])
        missed = (sums - tokens.numpy()) * weights.astype(np.float32)[:, None]
        wide = np.ones(len(sums), bool) if fork is None else fork(tokens).numpy()
        for branch, moment, taken in zip(branches, moments, (wide, ~wide), strict=False):
            if taken.any():
                rows = with_ones(fired[taken, branch])
                moment.add(rows, weights[taken])
                cross[np.r_[branch, size]] += rows.T @ missed[taken]
        count += len(sums)
    for branch, moment in zip(branches, moments, strict=True):
        gram[np.ix_(np.r_[branch, size], np.r_[branch, size])] += moment.total()
    return gram, team.total(cross), team.total(np.array([count]))[0]
