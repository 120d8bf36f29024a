"""The cuts that could be made to one model, each with the speed and the divergence that it should bring."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path

import numpy as np

from compression_core.batches import length
from compression_core.export.onnx_stack import body_scope
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.models.model import Model
from compression_core.pruning.forks import LEAST_TOKENS, Fork
from compression_core.pruning.lesson import tokens_in
from compression_core.pruning.sublayers import Sublayer, sublayers
from compression_core.pruning.surgery import with_first_layers
from compression_core.pruning.uneven import Pruner
from compression_core.search.divergence import divergence, divergence_of_harm
from compression_core.search.frontier import Frontier
from compression_core.serving.profile import kernel_times
from compression_core.serving.timing import sample_workload
from compression_core.task import Feature

PRICES = np.geomspace(1e-7, 30, 240)  # of the model's whole time, in divergence
PROBE_TOKENS, PROFILE_TOKENS = 2000, 2000
UNREPAIRED = 0.5
"""The share of the divergence from stopping the other tokens early that is left after a refit."""


@dataclass(frozen=True)
class Cut:
    sizes: Mapping[Sublayer, int]
    first_layers: int
    shares: Mapping[int, float]  # of the tokens, that the gate before each of these layers keeps
    gain: float  # its speed over that of the model that it is made from
    harm: float  # the divergence that its sizes, gates and forks add, by the pruner's theory
    narrowing: float  # the divergence that its new first-token layers add
    forks: Mapping[int, Fork] = field(default_factory=dict)

    def damage(self, harm_factor: float) -> float:
        return harm_factor * self.harm + self.narrowing


class Study:
    """A model, measured for what each of its parts is worth and for the time that each takes in `graph`."""

    def __init__(
        self, model: Model, graph: Path, job: Job, sample: Sequence[Feature], dev: Judge, limit: float
    ) -> None:
        """First-token layers are tried for as long as they add less divergence than `limit`."""
        self._times, self._layer_times = _time_shares(model, graph, job, dev)
        self.model, self.pruner, self.tokens = model, Pruner(model, job, sample), sum(map(length, sample))
        self._gate_harms = {layer: self.pruner.needs.harms(layer) for layer in self.pruner.needs.layers()}
        forking = job.options.serve_batch_size * dev.mean_length >= LEAST_TOKENS
        whole = range(model.shape.first_only_from(model.head.reads == "first") if forking else 0)
        self._masses = {
            Sublayer(layer, attends=False): self.pruner.needs.masses(layer)
            for layer in whole
            if model.shape.neurons[layer] and not model.shape.fork_at(layer)
        }
        probe, outputs = sample[: ceil(PROBE_TOKENS * len(sample) / self.tokens)], job.task.outputs
        logits, layers = job.signature.run(model, probe, 16), len(model.shape.heads)
        self._scale = divergence_of_harm(logits, probe, outputs) * len(probe) / len(sample)
        self.cuts = [*self.cuts_with(model.shape.first_layers)]
        narrowed = layers - model.shape.first_only_from(True)
        counts = range(narrowed + 1, layers - max(model.shape.gates, default=0))
        for count in counts if model.head.reads == "first" else ():
            found = job.signature.run(with_first_layers(model, count), probe, 16)
            if (moved := UNREPAIRED * divergence(found, logits, probe, outputs)) > limit:
                break
            self.cuts += self.cuts_with(count, moved)

    def cuts_with(
        self, first_layers: int, moved: float = 0.0, *, gates: bool = True, forks: bool = True
    ) -> Iterator[Cut]:
        """Layers that are newly left with the first token stay whole, since they then cost next to nothing."""
        shape, pruner, times = self.model.shape, self.pruner, self._times
        layers, before = len(shape.heads), shape.first_only_from(pruner.traffic.first_only)
        end = min(before, layers - first_layers)
        ladders = {place: ladder for place, ladder in pruner.ladders.items() if not end <= place.layer < before}
        alive = np.array([tokens_in(pruner.pages, layer) for layer in range(end)]) / self.tokens
        frontier = Frontier(
            ladders,
            {p: times[p] / p.count(shape) / (alive[p.layer] if p.layer < end else 1) for p in ladders},
            self._layer_times[:end] / alive,
            alive,
            {layer: harms for layer, harms in self._gate_harms.items() if gates and layer < end},
            self._masses if forks else {},
        )
        narrowed = sum(time for place, time in times.items() if end <= place.layer < before)
        rest = 1 - sum(times[place] for place in ladders) - self._layer_times[:end].sum()
        rest -= narrowed * (1 - 1 / pruner.traffic.mean_length)
        for choice in (frontier.best(price / self._scale) for price in PRICES):
            gain = 1 / max(rest + choice.time, 0.01)
            yield Cut(choice.sizes, first_layers, choice.shares, gain, self._scale * choice.harm, moved, choice.forks)

    def gentlest(self, gain: float, harm_factor: float) -> Cut:
        """Return the least harmful cut with at least that gain, or else the fastest."""
        gain = min(gain, max(cut.gain for cut in self.cuts))
        return min((cut for cut in self.cuts if cut.gain >= gain), key=lambda cut: cut.damage(harm_factor))

    def reach(self, damage: float, harm_factor: float) -> float:
        """Return the gain of the fastest cut with at most that damage."""
        return max((cut.gain for cut in self.cuts if cut.damage(harm_factor) <= damage), default=1.0)

    def make(self, cut: Cut) -> Model:
        return self.pruner.prune(cut.sizes, cut.first_layers, cut.shares, cut.forks)


def _time_shares(model: Model, graph: Path, job: Job, dev: Judge) -> tuple[dict[Sublayer, float], np.ndarray]:
    """Return the shares of the served graph's time that go to each sublayer's units, and to each layer's rest."""
    size = min(job.options.serve_batch_size, ceil(PROFILE_TOKENS / 2 / dev.mean_length))
    batches = sample_workload(job.signature, dev.features, size, PROFILE_TOKENS).batches
    with tempfile.TemporaryDirectory() as scratch:
        kernels = kernel_times(graph, batches, job.options.thread_count, Path(scratch))
    total = sum(spent for *_, spent in kernels)

    def share(scope: str) -> float:
        return max(sum(spent for node, _, spent in kernels if node.startswith(f"{scope}/")) / total, 1e-6)

    units = {place: share(body_scope(f"layers.{place.layer}", place.attends)) for place in sublayers(model.shape)}
    return units, np.array([share(f"layers.{layer}") for layer in range(len(model.shape.heads))])
