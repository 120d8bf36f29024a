"""The Pareto frontier of pruning: for any price of time, the sizes and token shares that cost the least saliency."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from compression_core.pruning.obs import RemovalOrder
from compression_core.pruning.sublayers import Sublayer
from compression_core.pruning.token_pruning import SHARES


@dataclass(frozen=True)
class FrontierPoint:
    sizes: Mapping[Sublayer, int]
    token_shares: Mapping[int, float]  # of the tokens, that token pruning keeps before each of these layers
    saliency: float


@dataclass(frozen=True)
class Frontier:
    """The arrays cover the layers that update every token. Their times are what they would be with no token pruned."""

    orders: Mapping[Sublayer, RemovalOrder]
    unit_times: Mapping[Sublayer, float]
    sublayer_time: float  # of each that has any units
    layer_times: np.ndarray  # of the norms and sums, which stay whatever is pruned
    current_shares: np.ndarray  # of the tokens, that each layer has now
    token_saliencies: Mapping[int, np.ndarray]  # of pruning tokens before a layer, down to each of `SHARES`

    def best(self, price: float) -> FrontierPoint:
        """Minimise saliency + `price` × time. Fewer tokens make units cheaper and vice versa, so the two alternate."""
        kept = dict(enumerate(self.current_shares))
        for _ in range(3):
            times = defaultdict(float, enumerate(self.layer_times))
            for sublayer in self.orders:
                times[sublayer.layer] += self.unit_times[sublayer] * self._size(sublayer, kept, price)[0]
            saliency, shares = self._token_pruning([price * times[layer] for layer in kept], price * self.layer_times)
            kept = {layer: min((s for at, s in shares.items() if at <= layer), default=1.0) for layer in kept}
        sizes = {}
        for sublayer in self.orders:
            sizes[sublayer], removed = self._size(sublayer, kept, price)
            saliency += removed
        return FrontierPoint(sizes, shares, saliency)

    def _size(self, sublayer: Sublayer, kept: Mapping[int, float], price: float) -> tuple[int, float]:
        """Return a sublayer's best size, given the share of the tokens that each layer keeps, and its saliency."""
        order, unit_price = self.orders[sublayer], price * kept.get(sublayer.layer, 1) * self.unit_times[sublayer]
        index = np.argmin(order.saliencies + unit_price * order.sizes + price * self.sublayer_time * (order.sizes > 0))
        return int(order.sizes[index]), order.saliencies[index]

    def _token_pruning(self, costs: Sequence[float], pruning_costs: np.ndarray) -> tuple[float, dict[int, float]]:
        """Return the best token pruning's saliency and shares, by dynamic programming over the share that is left."""
        totals = np.where(SHARES == 1, 0.0, np.inf)
        paths: list[tuple[float, dict[int, float]]] = [(0.0, {})] * len(SHARES)
        for layer, cost in enumerate(costs):
            if (dropped := self.token_saliencies.get(layer)) is not None:
                for to in range(len(SHARES) - 1, 0, -1):
                    arrivals = totals[:to] + dropped[to] - dropped[:to] + pruning_costs[layer] * SHARES[to]
                    if arrivals[start := int(np.argmin(arrivals))] < totals[to]:
                        saliency, shares = paths[start]
                        totals[to] = arrivals[start]
                        paths[to] = saliency + dropped[to] - dropped[start], {**shares, layer: float(SHARES[to])}
            totals[max(1.05 * self.current_shares[layer], SHARES[-1]) < SHARES] = np.inf  # no token comes back
            totals += cost * SHARES
        return paths[int(np.argmin(totals))]
