"""For any price of time, the sizes, gates and forks with the least harm plus time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from compression_core.pruning.elimination import Ladder
from compression_core.pruning.forks import Fork, best_fork
from compression_core.pruning.sublayers import Sublayer
from compression_core.pruning.tokens import SHARES

FORK_TIME = 0.6
"""Of sorting the tokens into a fork's branches and back, beside the time of the layer's norms and sums."""


@dataclass(frozen=True)
class Choice:
    sizes: Mapping[Sublayer, int]
    shares: Mapping[int, float]  # of the tokens, that the gate before each of these layers keeps
    forks: Mapping[int, Fork]
    time: float
    harm: float


@dataclass(frozen=True)
class _Pick:
    """One sublayer's size. Its time is `each` for every token that it gets, plus `fixed`."""

    size: int
    harm: float
    each: float
    fixed: float = 0.0
    fork: Fork | None = None

    def time(self, present: float) -> float:
        return present * self.each + self.fixed


@dataclass(frozen=True)
class Frontier:
    """The arrays cover the layers that update every token. Their times are what they would be with no token dropped."""

    ladders: Mapping[Sublayer, Ladder]
    unit_times: Mapping[Sublayer, float]
    layer_times: np.ndarray  # of the norms and sums, which no cut removes
    alive: np.ndarray  # the share of the tokens that each layer has now
    gate_harms: Mapping[int, np.ndarray]  # by layer, for each of `SHARES`
    masses: Mapping[Sublayer, np.ndarray] = field(default_factory=dict)  # likewise, of the FFNs that may fork

    def best(self, price: float) -> Choice:
        """Fewer tokens make units cheaper, and the other way round, so the two are chosen in turns.

        Forks come in last. They make idle tokens cheap, which would hide what dropping them is worth.
        """
        kept = dict(enumerate(self.alive))
        for forking in (False, False, True):
            times = defaultdict(float, enumerate(self.layer_times))
            for place in self.ladders:
                times[place.layer] += self._pick(place, kept.get(place.layer, 1), price, forking).each
            harm, shares = self._gates([price * times[layer] for layer in kept], price * self.layer_times)
            kept = {layer: min((s for at, s in shares.items() if at <= layer), default=1.0) for layer in kept}
        picks = {place: self._pick(place, kept.get(place.layer, 1), price, True) for place in self.ladders}
        time = sum(kept[layer] * self.layer_times[layer] for layer in (*kept, *shares))
        return Choice(
            {place: pick.size for place, pick in picks.items()},
            shares,
            {place.layer: pick.fork for place, pick in picks.items() if pick.fork},
            time + sum(pick.time(kept.get(place.layer, 1)) for place, pick in picks.items()),
            harm + sum(pick.harm for pick in picks.values()),
        )

    def _pick(self, place: Sublayer, present: float, price: float, forking: bool) -> _Pick:
        ladder, unit = self.ladders[place], self.unit_times[place]
        rung = np.argmin(ladder.harms + price * present * unit * ladder.sizes)
        picks = [_Pick(int(ladder.sizes[rung]), ladder.harms[rung], unit * ladder.sizes[rung])]
        if forking and place in self.masses and (found := best_fork(ladder, self.masses[place], present, price * unit)):
            wide, fork, harm = found
            each = unit * fork.narrow + FORK_TIME * self.layer_times[place.layer]
            picks.append(_Pick(wide, harm, each, fork.share * unit * (wide - fork.narrow), fork))
        return min(picks, key=lambda pick: pick.harm + price * pick.time(present))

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
