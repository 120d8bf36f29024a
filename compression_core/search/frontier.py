"""For any price of time, the sizes and the gates with the least harm plus time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from compression_core.pruning.elimination import Ladder
from compression_core.pruning.sublayers import Sublayer
from compression_core.pruning.tokens import SHARES


@dataclass(frozen=True)
class Choice:
    sizes: Mapping[Sublayer, int]
    shares: Mapping[int, float]  # of the tokens, that the gate before each of these layers keeps
    time: float
    harm: float


@dataclass(frozen=True)
class Frontier:
    """The arrays cover the layers that update every token. Their times are what they would be with no token dropped."""

    ladders: Mapping[Sublayer, Ladder]
    unit_times: Mapping[Sublayer, float]
    layer_times: np.ndarray  # of the norms and sums, which no cut removes
    alive: np.ndarray  # the share of the tokens that each layer has now
    gate_harms: Mapping[int, np.ndarray]  # by layer, for each of `SHARES`

    def best(self, price: float) -> Choice:
        """Fewer tokens make units cheaper, and the other way round, so the two are chosen in turns."""
        kept = dict(enumerate(self.alive))
        for _ in range(3):
            times, sizes, harm = defaultdict(float, enumerate(self.layer_times)), {}, 0.0
            for place, ladder in self.ladders.items():
                spent = self.unit_times[place] * ladder.sizes
                rung = np.argmin(ladder.harms + price * kept.get(place.layer, 1) * spent)
                sizes[place] = int(ladder.sizes[rung])
                times[place.layer] += spent[rung]
                harm += ladder.harms[rung]
            dropping, shares = self._gates([price * times[layer] for layer in kept], price * self.layer_times)
            kept = {layer: min((s for at, s in shares.items() if at <= layer), default=1.0) for layer in kept}
        total = sum(kept.get(layer, 1) * spent for layer, spent in times.items())
        return Choice(sizes, shares, total + sum(kept[at] * self.layer_times[at] for at in shares), harm + dropping)

    def _gates(self, costs: Sequence[float], gate_costs: np.ndarray) -> tuple[float, dict[int, float]]:
        """Return the harm and the shares of the best gates, by dynamic programming over the share that is left."""
        totals = np.where(SHARES == 1, 0.0, np.inf)
        paths: list[tuple[float, dict[int, float]]] = [(0.0, {})] * len(SHARES)
        for layer, cost in enumerate(costs):
            if (harms := self.gate_harms.get(layer)) is not None:
                for to in range(len(SHARES) - 1, 0, -1):
                    offers = totals[:to] + harms[to] - harms[:to] + gate_costs[layer] * SHARES[to]
                    if offers[start := int(np.argmin(offers))] < totals[to]:
                        harm, shares = paths[start]
                        totals[to] = offers[start]
                        paths[to] = harm + harms[to] - harms[start], {**shares, layer: float(SHARES[to])}
            totals[max(1.05 * self.alive[layer], SHARES[-1]) < SHARES] = np.inf  # dropped tokens cannot come back
            totals += cost * SHARES
        return paths[int(np.argmin(totals))]
