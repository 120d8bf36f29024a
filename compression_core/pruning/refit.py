"""Repairing a pruned model without training, by refitting each output projection with ridge regression.

From the first sublayer up, the units that are left learn to give the original's residual sum. So each
makes up for the units that it lost, and for what went wrong before it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import paddle
from paddle import Tensor

from compression_core.batches import Batch
from compression_core.models.encoder import Block, Packing, additive_mask
from compression_core.models.model import Model, evaluation_mode
from compression_core.pruning.sublayers import Sublayer, sublayers
from compression_core.pruning.surgery import keep
from compression_core.terminal import progress

RIDGE = 100.0
"""How many rows' worth of evidence pull each weight towards the value that it had."""


@dataclass(frozen=True)
class _Flow:
    """One batch on its way through a stack."""

    tokens: Tensor
    packing: Packing
    mask: Tensor
    others: Tensor | None = None  # once set, `tokens` are only those at position 0

    def entering(self, place: Sublayer, model: Model) -> _Flow:
        if place != Sublayer(model.shape.first_only_from(), attends=True):
            return self
        return replace(self, tokens=self.packing.first(self.tokens), others=self.tokens)

    def units(self, place: Sublayer, block: Block) -> Tensor:
        return place.units(block, self.tokens, self.packing, self.mask, self.others)

    def total(self, place: Sublayer, block: Block, units: Tensor) -> Tensor:
        return self.tokens + place.update(block, units)

    def after(self, place: Sublayer, block: Block, total: Tensor) -> _Flow:
        return replace(self, tokens=place.finish(block, total))


def refit(
    pruned: Model,
    original: Model,
    batches: Sequence[Batch],
    worth: Mapping[Sublayer, Sequence[np.ndarray]] | None = None,
) -> Model:
    """Return a refitted copy of `pruned`, a cut of `original`. `worth` weighs each batch's rows, by sublayer."""
    student, alike = pruned.copy(), True
    with paddle.no_grad(), evaluation_mode(student.network), evaluation_mode(original.network):
        taught = flows = list(_embedded(original, batches))
        for place in progress(sublayers(original.shape), "refit"):
            theirs, ours = original.encoder.layers[place.layer], student.encoder.layers[place.layer]
            taught = [flow.entering(place, original) for flow in taught]
            flows = [flow.entering(place, student) for flow in flows]
            narrower = flows[0].others is not None and taught[0].others is None
            alike = alike and not narrower and place.count(student.shape) == place.count(original.shape)
            sums = [flow.total(place, theirs, flow.units(place, theirs)) for flow in taught]
            taught = [flow.after(place, theirs, total) for flow, total in zip(taught, sums, strict=True)]
            if alike:
                flows = taught
                continue
            if narrower:
                sums = [flow.packing.first(total) for flow, total in zip(flows, sums, strict=True)]
            units = [flow.units(place, ours) for flow in flows]
            misses = [total - flow.total(place, ours, u) for total, flow, u in zip(sums, flows, units, strict=True)]
            # The norm that follows divides a token's error by that token's spread.
            known = None if narrower or not worth else worth.get(place)
            weights = known or [1 / (total.numpy().var(axis=1) + 1e-12) for total in sums]
            _correct(place, ours, units, misses, weights)
            flows = [flow.after(place, ours, flow.total(place, ours, u)) for flow, u in zip(flows, units, strict=True)]
    return student


def _embedded(model: Model, batches: Sequence[Batch]) -> Iterator[_Flow]:
    """Yield each batch as it enters the stack."""
    nothing = [np.arange(0)] * len(model.shape.heads)
    hollow = keep(model, nothing, nothing)
    for batch in batches:
        states: list[Tensor] = []
        with hollow.stack_arguments(record=states):
            hollow.forward(batch.inputs)
        real = paddle.to_tensor(batch.inputs["attention_mask"])
        yield _Flow(states[0], Packing(real > 0), additive_mask(real, states[0]))


def _correct(
    place: Sublayer, block: Block, units: Sequence[Tensor], misses: Sequence[Tensor], weights: Sequence[np.ndarray]
) -> None:
    """Add to the projection the change that best explains `misses` by `units` and a constant."""
    total, count = sum(float(part.sum()) for part in weights), sum(map(len, weights))
    size = units[0].shape[1]
    gram, cross = np.zeros((size + 1, size + 1)), np.zeros((size + 1, misses[0].shape[1]))
    for start in range(0, len(units), 8):  # a few batches at a time make a quicker product
        some = slice(start, start + 8)
        roots = np.sqrt(np.concatenate(weights[some]) * (count / total)).astype(np.float32)[:, None]
        rows = np.hstack([np.vstack([part.numpy() for part in units[some]]) * roots, roots])
        gram += rows.T @ rows
        cross += rows.T @ (np.vstack([part.numpy() for part in misses[some]]) * roots)
    if size:
        variances = np.diag(gram)[:size] / count - (gram[size, :size] / count) ** 2
        gram[range(size), range(size)] += RIDGE * (variances + np.median(variances)) / 2 + 1e-8
    change = np.linalg.solve(gram, cross).astype(np.float32)
    projection = place.projection(block)
    projection.bias.set_value(projection.bias.numpy() + change[size])
    if size:
        projection.weight.set_value(projection.weight.numpy() + change[:size])
