"""The sensitivity profile: the ways to prune one model, each with the speed and the divergence that it should bring."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

import numpy as np

from compression_core.batches import length
from compression_core.models.model import Model
from compression_core.pruning.pruner import Pruner
from compression_core.pruning.sublayers import Sublayer, sublayers
from compression_core.pruning.surgery import with_cls_layers
from compression_core.task import Feature
from slimline.candidates.cost import CostModel
from slimline.data.task_data import TaskData
from slimline.evaluation.divergence import divergence, divergence_per_saliency
from slimline.methods.prune import pruning_batches
from slimline.search.frontier import Frontier

PRICES = np.geomspace(1e-7, 30, 160)  # Lagrange multipliers: the divergence that the model's whole cost is worth
PROBE_TOKENS = 2000  # on which the divergence of [CLS]-only layers is measured


@dataclass(frozen=True)
class PruningConfig:
    sizes: Mapping[Sublayer, int]  # the heads or neurons that each sublayer keeps
    cls_layers: int  # how many of the last layers update only the [CLS] token
    token_shares: Mapping[int, float]  # of the tokens, that token pruning keeps before each of these layers
    gain: float  # its speed over that of the model that it is made from
    saliency: float  # the divergence that it adds on training text, by the pruner's estimate


class SensitivityProfile:
    """A model, measured for the saliency of each of its parts."""

    def __init__(self, model: Model, costs: CostModel, data: TaskData, sample: Sequence[Feature]) -> None:
        self.model, self.costs, self.data, self.sample = model, costs, data, sample
        self.pruner = Pruner(model, data.task.outputs, pruning_batches(data, sample))

    def least_divergent(self, gain: float) -> PruningConfig:
        """Return the best config with at least that gain, or else the fastest."""
        gain = min(gain, max(config.gain for config in self.configs))
        return min((c for c in self.configs if c.gain >= gain), key=lambda c: c.saliency)

    def max_gain(self, saliency: float) -> float:
        """Return the gain of the fastest config that is within that `saliency`."""
        return max((c.gain for c in self.configs if c.saliency <= saliency), default=1.0)

    @cached_property
    def configs(self) -> list[PruningConfig]:
        """At most half of the layers update only [CLS]."""
        model, config, outputs = self.model, self.model.config, self.data.task.outputs
        probe = self.sample[: ceil(PROBE_TOKENS * len(self.sample) / sum(map(length, self.sample)))]
        logits, layers = self.data.signature.run(model, probe, 16), len(config.heads)
        scale = divergence_per_saliency(logits, probe, outputs) * len(probe) / len(self.sample)
        importance = self.pruner.token_importance
        tokens = {layer: importance.saliencies(layer) for layer in importance.gate_layers()}
        configs = [*self._configs_with(config.first_layers, 0.0, tokens, scale)]
        absorbs = model.head_reads_cls and not config.has_relative_positions  # else keys and values cost in full
        most = min(layers // 2, layers - max(config.gates, default=0) - 1) if absorbs else 0
        for count in range(layers - config.cls_only_from(True) + 1, most + 1):
            found = self.data.signature.run(with_cls_layers(model, count), probe, 16)
            diverged = divergence(found, logits, probe, outputs)
            configs += self._configs_with(count, diverged, tokens, scale)
        return configs

    def _configs_with(
        self, cls_layers: int, cls_divergence: float, token_saliencies: Mapping[int, np.ndarray], scale: float
    ) -> Iterator[PruningConfig]:
        costs, cache, config = self.costs, self.pruner.cache, replace(self.model.config, first_layers=cls_layers)
        end, layers = config.cls_only_from(self.model.head_reads_cls), range(len(config.heads))
        counts = [sum(len(c.residuals[Sublayer(layer, True)].sums) for c in cache) for layer in range(end)]
        shares = np.array(counts) / sum(len(cached.embedded) for cached in cache)
        before = costs.total(self.model.config, [shares[min(layer, end - 1)] if end else 1 for layer in layers])
        frontier = Frontier(
            self.pruner.orders,
            {sublayer: costs.of_unit(sublayer, config) / before for sublayer in self.pruner.orders},
            costs.of_call / before,
            np.array([costs.of_norms(layer, config) / before for layer in range(end)]),
            shares,
            {layer: saliencies for layer, saliencies in token_saliencies.items() if layer < end},
        )
        for point in (frontier.best(price / scale) for price in PRICES):
            sizes, kept = [point.sizes.get(sublayer, 0) for sublayer in sublayers(config)], point.token_shares
            pruned = replace(config, heads=tuple(sizes[::2]), neurons=tuple(sizes[1::2]), gates=tuple(kept))
            after = costs.total(
                pruned, [min((s for at, s in kept.items() if at <= layer), default=1) for layer in layers]
            )
            yield PruningConfig(point.sizes, cls_layers, kept, before / after, scale * point.saliency + cls_divergence)
