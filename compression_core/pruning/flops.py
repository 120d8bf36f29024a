"""Counting an encoder's FLOPs, and sharing a budget of them out between its sublayers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from compression_core.models.encoder_config import EncoderConfig
from compression_core.pruning.obs import RemovalOrder
from compression_core.pruning.sublayers import Sublayer, sublayers


@dataclass(frozen=True)
class FlopCounter:
    """Counts multiply-adds for one token of sequences of a given length."""

    mean_length: float
    mean_keys: float  # the length of the sequence that a typical token is in
    head_reads_cls: bool

    @classmethod
    def for_lengths(cls, lengths: np.ndarray, head_reads_cls: bool) -> FlopCounter:
        return cls(lengths.mean(), (lengths**2).sum() / lengths.sum(), head_reads_cls)

    def of_unit(self, sublayer: Sublayer, config: EncoderConfig) -> float:
        """Return the cost of one head or neuron."""
        cost: float = config.ffn_matrices * config.hidden_size
        if sublayer.is_attention:
            cost = config.head_size * (4 * config.hidden_size + 2 * self.mean_keys)
        return cost / self.mean_length if sublayer.layer >= config.cls_only_from(self.head_reads_cls) else cost

    def total(self, config: EncoderConfig, token_shares: Sequence[float] = ()) -> float:
        """Return the encoder's cost. With token pruning, `token_shares` are those that reach each layer."""
        shares = dict(enumerate(token_shares[: config.cls_only_from(self.head_reads_cls)]))
        return sum(s.count(config) * self.of_unit(s, config) * shares.get(s.layer, 1) for s in sublayers(config))


def allocate(
    orders: Mapping[Sublayer, RemovalOrder], costs: Mapping[Sublayer, float], budget: float
) -> dict[Sublayer, int]:
    """Return the sizes that remove little saliency within `budget`, given the cost of one unit of each sublayer.

    From nothing, each round adds back the affordable units that have the most saliency for their cost.
    """
    chosen = {sublayer: len(order.sizes) - 1 for sublayer, order in orders.items()}  # indices into their sizes
    budget *= 1 + 1e-9
    while True:
        offers = []
        for sublayer, index in chosen.items():
            order = orders[sublayer]
            prices = (order.sizes[:index] - order.sizes[index]) * costs[sublayer]
            gains = (order.saliencies[index] - order.saliencies[:index]) / prices
            offers += [(gains[to], sublayer, int(to), prices[to]) for to in np.flatnonzero(prices <= budget)]
        if not offers:
            return {sublayer: int(orders[sublayer].sizes[index]) for sublayer, index in chosen.items()}
        _, sublayer, chosen_index, price = max(offers, key=lambda offer: offer[0])
        chosen[sublayer] = chosen_index
        budget -= price
