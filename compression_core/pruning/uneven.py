"""`prune`: keep the heads and neurons that are worth their cost across the whole model, and refit what is left."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from compression_core import team
from compression_core.batches import length
from compression_core.job import Job
from compression_core.models.model import Model
from compression_core.pruning.budget import Traffic, allot
from compression_core.pruning.curvature import measure_curvature
from compression_core.pruning.elimination import Ladder, eliminate
from compression_core.pruning.forks import Fork
from compression_core.pruning.refit import Picking, refit
from compression_core.pruning.sublayers import Sublayer, sublayers
from compression_core.pruning.surgery import keep, with_first_layers, with_forks, with_gates
from compression_core.pruning.text import Text, by_length
from compression_core.pruning.tokens import Needs
from compression_core.task import Feature
from compression_core.terminal import progress

TOKENS, LEAST_EXAMPLES = 24_000, 128
BATCH_TOKENS = 800
NEURON_STEP = 64  # a multiple of what the integer kernels work in


class Pruner:
    """Studies a model once, and can then cut it to any share of its operations."""

    def __init__(self, model: Model, job: Job, sample: Sequence[Feature]) -> None:
        lengths = np.array([length(feature) for feature in sample])
        self.model, shape = model, model.shape
        self.traffic = Traffic(lengths.mean(), (lengths**2).sum() / lengths.sum(), model.head.reads == "first")
        batches = [job.signature.collate(group) for group in by_length(sample, BATCH_TOKENS)]
        curvatures, self.pages = measure_curvature(model, job.task.outputs, progress(batches, "importance"))
        self.outputs = job.task.outputs
        self.ladders: dict[Sublayer, Ladder] = {}
        for place in progress(list(curvatures), "ranking"):
            found, weight = curvatures.pop(place), place.projection(model.encoder.layers[place.layer]).weight.numpy()
            step = 1 if place.attends else int(np.clip(place.count(shape) // 128 * 8, 4, NEURON_STEP))
            given = found.covariance, weight, found.slopes, place.unit_size(shape), step
            self.ladders[place] = team.told(eliminate(*given) if team.leads() else None)  # type: ignore[assignment]

    @cached_property
    def needs(self) -> Needs:
        return Needs(self.model, self.outputs, self.pages)

    def harm(self, sizes: Mapping[Sublayer, int]) -> float:
        """Return the squared change of the logits, weighed by how it bears on the answers, that a cut should make.

        It is summed over the sample.
        """
        return sum(float(self.ladders[p].harms[self.ladders[p].sizes == size][0]) for p, size in sizes.items())

    def prune(
        self,
        sizes: Mapping[Sublayer, int],
        first_layers: int = 0,
        shares: Mapping[int, float] | None = None,
        forks: Mapping[int, Fork] | None = None,
    ) -> Model:
        """Return a refitted copy with those sizes, and with at least so many layers that update only position 0.

        With `shares`, its gates are new: they stand before those layers, and keep those shares of the tokens.
        In a layer that is among `forks`, the FFN's size is that of its wide branch.
        """
        shape, shares, forks, wide = self.model.shape, shares or {}, forks or {}, {}
        kept = [self.ladders[p].kept(sizes[p]) if p in sizes else np.arange(p.count(shape)) for p in sublayers(shape)]
        heads, neurons = kept[::2], kept[1::2]
        for layer, fork in forks.items():
            wide[layer] = len(neurons[layer])
            neurons[layer] = np.r_[neurons[layer], self.ladders[Sublayer(layer, attends=False)].kept(fork.narrow)]
        cut = keep(self.model, heads, neurons)
        if first_layers > shape.first_layers:
            cut = with_first_layers(cut, first_layers)
        cut = with_gates(cut, shares) if shares else cut
        cut = with_forks(cut, wide) if forks else cut
        if shares or forks:
            picking = Picking(shares, {layer: fork.share for layer, fork in forks.items()}, self.needs)
            return refit(cut, self.model, self.pages, picking)
        return cut if cut.shape == shape else refit(cut, self.model, self.pages)


@team.shared
def prune(model: Model, job: Job) -> Model:
    """Return a refitted copy with at most `keep_flops` of the stack's operations."""
    pruner = Pruner(model, job, Text(job, model.source.tokenizer).sample(TOKENS, LEAST_EXAMPLES))
    costs = {place: pruner.traffic.unit_cost(place, model.shape) for place in pruner.ladders}
    return pruner.prune(allot(pruner.ladders, costs, job.options.keep_flops * pruner.traffic.operations(model.shape)))
