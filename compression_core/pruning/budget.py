"""Counting a stack's operations, and sharing a budget of them out between its sublayers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from compression_core.models.shape import StackShape
from compression_core.pruning.elimination import Ladder
from compression_core.pruning.sublayers import Sublayer, sublayers


@dataclass(frozen=True)
class Traffic:
    """The sequences that a stack serves, as far as its work depends on them."""

    mean_length: float
    mean_keys: float  # the length of the sequence that a typical token is in
    first_only: bool  # the head reads one position

    def unit_cost(self, place: Sublayer, shape: StackShape) -> float:
        """Return the multiplications, for one token, of one head or neuron at `place`."""
        cost: float = 2 * shape.hidden_size
        if place.attends:
            cost = shape.head_size * (4 * shape.hidden_size + 2 * self.mean_keys)
        return cost / self.mean_length if place.layer >= shape.first_only_from(self.first_only) else cost

    def operations(self, shape: StackShape) -> float:
        return sum(place.count(shape) * self.unit_cost(place, shape) for place in sublayers(shape))


def allot(ladders: Mapping[Sublayer, Ladder], costs: Mapping[Sublayer, float], budget: float) -> dict[Sublayer, int]:
    """Return the sizes that leave little harm within `budget`, given the cost of one unit of each sublayer.

    From nothing, each round takes the affordable growth that removes the most harm for its cost.
    """
    rungs = {place: len(ladder.sizes) - 1 for place, ladder in ladders.items()}
    budget *= 1 + 1e-9
    while True:
        offers = []
        for place, rung in rungs.items():
            ladder = ladders[place]
            prices = (ladder.sizes[:rung] - ladder.sizes[rung]) * costs[place]
            gains = (ladder.harms[rung] - ladder.harms[:rung]) / prices
            offers += [(gains[to], place, int(to), prices[to]) for to in np.flatnonzero(prices <= budget)]
        if not offers:
            return {place: int(ladders[place].sizes[rung]) for place, rung in rungs.items()}
        _, place, to, price = max(offers, key=lambda offer: offer[0])
        rungs[place] = to
        budget -= price
