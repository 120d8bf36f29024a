"""The cuts that could be made to one model, each with the speed and the divergence that it should bring."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import numpy as np

from compression_core.batches import length
from compression_core.benchmarking.profile import kernel_times
from compression_core.export.onnx_stack import body_scope
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.models.model import Model
from compression_core.pruning.budget import allot
from compression_core.pruning.sublayers import Sublayer, sublayers
from compression_core.pruning.surgery import with_first_layers
from compression_core.pruning.uneven import Pruner
from compression_core.search.divergence import divergence, divergence_of_harm
from compression_core.serving.timing import sample_workload
from compression_core.task import Feature

SHARES = np.geomspace(1, 0.1, 60)
PROBE_TOKENS, PROFILE_TOKENS = 2000, 2000
MOST_NEW_FIRST_LAYERS = 3
UNREPAIRED = 0.5
"""The share of the divergence from stopping the other tokens early that is left after a refit."""


@dataclass(frozen=True)
class Cut:
    sizes: Mapping[Sublayer, int]
    first_layers: int
    gain: float  # its speed over that of the model that it is made from
    harm: float  # the divergence that its sizes add, by the pruner's theory
    narrowing: float  # the divergence that its new first-token layers add

    def damage(self, harm_factor: float) -> float:
        return harm_factor * self.harm + self.narrowing


class Study:
    """A model, measured for what each of its parts is worth and for the time that each takes in `graph`."""

    def __init__(self, model: Model, graph: Path, job: Job, sample: Sequence[Feature], dev: Judge) -> None:
        self.model, self.job, self.pruner = model, job, Pruner(model, job, sample)
        self.tokens = sum(map(length, sample))
        times = _time_shares(model, graph, job, dev)
        probe = sample[: ceil(PROBE_TOKENS * len(sample) / self.tokens)]
        logits = job.signature.run(model, probe, 16)
        scale = divergence_of_harm(logits, job.task.outputs) / len(sample)
        self.cuts = [*self._cuts(times, model.shape.first_layers, 0.0, scale)]
        narrowed = len(model.shape.heads) - model.shape.first_only_from(True)
        counts = range(narrowed + 1, min(narrowed + MOST_NEW_FIRST_LAYERS + 1, len(model.shape.heads)))
        for count in counts if model.head.reads == "first" else ():
            moved = divergence(job.signature.run(with_first_layers(model, count), probe, 16), logits, job.task.outputs)
            self.cuts += self._cuts(times, count, UNREPAIRED * moved, scale)

    def _cuts(self, times: Mapping[Sublayer, float], first_layers: int, moved: float, scale: float) -> Iterator[Cut]:
        """Layers that are newly left with the first token stay whole, since they then cost next to nothing."""
        shape, pruner = self.model.shape, self.pruner
        narrowed = range(len(shape.heads) - first_layers, shape.first_only_from(pruner.traffic.first_only))
        ladders = {place: ladder for place, ladder in pruner.ladders.items() if place.layer not in narrowed}
        costs = {place: times[place] / place.count(shape) for place in ladders}
        saved = sum(times[p] for p in pruner.ladders if p not in ladders) * (1 - 1 / pruner.traffic.mean_length)
        whole = sum(times[place] for place in ladders)
        for share in SHARES:
            sizes = allot(ladders, costs, share * whole)
            left = 1 - saved - whole + sum(size * costs[place] for place, size in sizes.items())
            yield Cut(sizes, first_layers, 1 / max(left, 0.01), scale * pruner.harm(sizes), moved)

    def gentlest(self, gain: float, harm_factor: float) -> Cut:
        """Return the least harmful cut with at least that gain, or else the fastest."""
        gain = min(gain, max(cut.gain for cut in self.cuts))
        return min((cut for cut in self.cuts if cut.gain >= gain), key=lambda cut: cut.damage(harm_factor))

    def reach(self, damage: float, harm_factor: float) -> float:
        """Return the gain of the fastest cut with at most that damage."""
        return max((cut.gain for cut in self.cuts if cut.damage(harm_factor) <= damage), default=1.0)

    def make(self, cut: Cut) -> Model:
        return self.pruner.prune(cut.sizes, cut.first_layers)


def _time_shares(model: Model, graph: Path, job: Job, dev: Judge) -> dict[Sublayer, float]:
    """Return the share of the served graph's time that would go with each sublayer."""
    size = min(job.options.serve_batch_size, ceil(PROFILE_TOKENS / 2 / dev.mean_length))
    batches = sample_workload(job.signature, dev.features, size, PROFILE_TOKENS).batches
    with tempfile.TemporaryDirectory() as scratch:
        kernels = kernel_times(graph, batches, job.options.thread_count, Path(scratch))
    total = sum(spent for *_, spent in kernels)
    scopes = {place: f"{body_scope(f'layers.{place.layer}', place.attends)}/" for place in sublayers(model.shape)}
    return {
        place: max(sum(spent for node, _, spent in kernels if node.startswith(scope)) / total, 1e-6)
        for place, scope in scopes.items()
    }
