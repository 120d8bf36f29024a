"""The sensitivity profile: the ways to prune one model, each with the speed and the divergence that it should bring."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from compression_core.batches import length
from compression_core.models.model import Model
from compression_core.pruning.pruner import Pruner
from compression_core.pruning.sublayers import Sublayer
from compression_core.pruning.surgery import with_cls_layers
from compression_core.task import Feature
from slimline.data.task_data import TaskData
from slimline.evaluation.divergence import divergence, divergence_per_saliency
from slimline.methods.prune import pruning_batches
from slimline.search.frontier import Frontier
from slimline.search.timer import TimeShares

PRICES = np.geomspace(1e-7, 30, 240)  # Lagrange multipliers: the divergence that the model's whole time is worth
PROBE_TOKENS = 2000  # on which the divergence of [CLS]-only layers is measured
AFTER_RECONSTRUCTION = 0.5
"""The share of the divergence from layers that update only [CLS] that is left after reconstruction."""


@dataclass(frozen=True)
class PruningConfig:
    sizes: Mapping[Sublayer, int]  # the heads or neurons that each sublayer keeps
    cls_layers: int  # how many of the last layers update only the [CLS] token
    token_shares: Mapping[int, float]  # of the tokens, that token pruning keeps before each of these layers
    gain: float  # its speed over that of the model that it is made from
    saliency: float  # the divergence that pruning its units and tokens adds, by the pruner's estimate
    cls_divergence: float  # the divergence that its new [CLS]-only layers add

    def expected_divergence(self, saliency_factor: float) -> float:
        return saliency_factor * self.saliency + self.cls_divergence


class SensitivityProfile:
    """A model, measured for the saliency of each of its parts and for the time that each takes."""

    def __init__(
        self, model: Model, times: TimeShares, data: TaskData, sample: Sequence[Feature], max_divergence: float
    ) -> None:
        """More [CLS]-only layers are tried for as long as they add at most `max_divergence`."""
        config, outputs = model.config, data.task.outputs
        self._times, self._layer_times = times.units, times.layers
        self.model, self.tokens = model, sum(map(length, sample))
        self.pruner = Pruner(model, outputs, pruning_batches(data, sample))
        importance = self.pruner.token_importance
        self._token_saliencies = {layer: importance.saliencies(layer) for layer in importance.gate_layers()}
        probe = sample[: ceil(PROBE_TOKENS * len(sample) / self.tokens)]
        logits, layers = data.signature.run(model, probe, 16), len(config.heads)
        self._scale = divergence_per_saliency(logits, probe, outputs) * len(probe) / len(sample)
        self.configs = [*self._configs_with(config.first_layers)]
        counts = range(layers - config.cls_only_from(True) + 1, layers - max(config.gates, default=0))
        for count in counts if model.head_reads_cls else ():
            found = data.signature.run(with_cls_layers(model, count), probe, 16)
            if (diverged := AFTER_RECONSTRUCTION * divergence(found, logits, probe, outputs)) > max_divergence:
                break
            self.configs += self._configs_with(count, diverged)

    def least_divergent(self, gain: float, saliency_factor: float) -> PruningConfig:
        """Return the best config with at least that gain, or else the fastest."""
        gain = min(gain, max(config.gain for config in self.configs))
        return min((c for c in self.configs if c.gain >= gain), key=lambda c: c.expected_divergence(saliency_factor))

    def max_gain(self, allowed: float, saliency_factor: float) -> float:
        """Return the gain of the fastest config whose expected divergence is `allowed`."""
        return max((c.gain for c in self.configs if c.expected_divergence(saliency_factor) <= allowed), default=1.0)

    def prune(self, config: PruningConfig) -> Model:
        return self.pruner.prune(config.sizes, config.cls_layers, config.token_shares)

    def _configs_with(self, cls_layers: int, cls_divergence: float = 0.0) -> Iterator[PruningConfig]:
        """Layers that are newly left with the [CLS] token stay whole, since they then cost next to nothing."""
        config, pruner, times = self.model.config, self.pruner, self._times
        before = config.cls_only_from(self.model.head_reads_cls)
        end = min(before, len(config.heads) - cls_layers)
        orders = {sublayer: order for sublayer, order in pruner.orders.items() if not end <= sublayer.layer < before}
        counts = [sum(len(c.residuals[Sublayer(layer, True)].sums) for c in pruner.cache) for layer in range(end)]
        shares = np.array(counts) / self.tokens
        frontier = Frontier(
            orders,
            {s: times[s] / s.count(config) / (shares[s.layer] if s.layer < end else 1) for s in orders},
            self._layer_times[:end] / shares,
            shares,
            {layer: saliencies for layer, saliencies in self._token_saliencies.items() if layer < end},
        )
        newly_cls = sum(time for sublayer, time in times.items() if end <= sublayer.layer < before)
        rest = 1 - sum(times[sublayer] for sublayer in orders) - self._layer_times[:end].sum()
        rest -= newly_cls * (1 - 1 / pruner.flops.mean_length)
        for point in (frontier.best(price / self._scale) for price in PRICES):
            gain, saliency = 1 / max(rest + point.time, 0.01), self._scale * point.saliency
            yield PruningConfig(point.sizes, cls_layers, point.token_shares, gain, saliency, cls_divergence)
