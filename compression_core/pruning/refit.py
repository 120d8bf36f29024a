"""Repairing a pruned model without training, by refitting each output projection with ridge regression.

From the first sublayer up, the units that are left learn to give the original's residual sum. So each
makes up for the units that it lost, and for what went wrong before it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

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


def refit(
    pruned: Model,
    original: Model,
    batches: Sequence[Batch],
    worth: Mapping[Sublayer, Sequence[np.ndarray]] | None = None,
) -> Model:
    """Return a refitted copy of `pruned`. `worth` weighs each batch's real tokens, by sublayer."""
    student = pruned.copy()
    with paddle.no_grad(), evaluation_mode(student.network), evaluation_mode(original.network):
        layouts, taught = zip(*_embedded(original, batches), strict=True)
        states = taught
        for place in progress(sublayers(original.shape), "refit"):
            theirs, ours = original.encoder.layers[place.layer], student.encoder.layers[place.layer]
            sums = [
                x + place.update(theirs, place.units(theirs, x, *at)) for x, at in zip(taught, layouts, strict=True)
            ]
            units = [place.units(ours, x, *at) for x, at in zip(states, layouts, strict=True)]
            misses = [s - x - place.update(ours, u) for s, x, u in zip(sums, states, units, strict=True)]
            # The norm that follows divides a token's error by that token's spread.
            weights = worth[place] if worth else [1 / (total.numpy().var(axis=1) + 1e-12) for total in sums]
            _correct(place, ours, units, misses, weights)
            states = tuple(place.finish(ours, x + place.update(ours, u)) for x, u in zip(states, units, strict=True))
            taught = tuple(place.finish(theirs, total) for total in sums)
    return student


def _embedded(model: Model, batches: Sequence[Batch]) -> Iterator[tuple[tuple[Packing, Tensor], Tensor]]:
    """Yield each batch's layout, and the rows that enter the stack."""
    nothing = [np.arange(0)] * len(model.shape.heads)
    hollow = keep(model, nothing, nothing)
    for batch in batches:
        states: list[Tensor] = []
        with hollow.stack_arguments(record=states):
            hollow.forward(batch.inputs)
        real = paddle.to_tensor(batch.inputs["attention_mask"])
        yield (Packing(real > 0), additive_mask(real, states[0])), states[0]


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
