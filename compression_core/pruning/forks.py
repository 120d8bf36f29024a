"""Choosing how to fork an FFN: a wide branch for the tokens that bear on the answer, and a narrow one for the rest."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from compression_core.pruning.elimination import Ladder
from compression_core.pruning.tokens import SHARES

LEAST_TOKENS = 256
"""In a batch, for forks to pay. With fewer, the time goes to reading the weights, of which a fork has more."""


@dataclass(frozen=True)
class Fork:
    share: float  # of all the tokens, that take the wide branch
    narrow: int  # the other branch's neurons


def best_fork(ladder: Ladder, masses: np.ndarray, present: float, price: float) -> tuple[int, Fork, float] | None:
    """Return the wide branch's size, the fork and the harm, for the least harm plus `price` a neuron for all tokens.

    The neediest of the tokens, at each of `SHARES`, bear `masses` of a cut's harm. `present` of them reach the layer.
    """
    sizes, harms, possible = ladder.sizes[:-1], ladder.harms[:-1], np.flatnonzero(present > SHARES)
    if not len(possible):
        return None
    shares, borne = SHARES[possible, None], masses[possible, None]
    wide, narrow = borne * harms + price * shares * sizes, (1 - borne) * harms + price * (present - shares) * sizes
    best = np.argmin(wide.min(axis=1) + narrow.min(axis=1))
    upper, lower, mass = wide[best].argmin(), narrow[best].argmin(), borne[best, 0]
    fork = Fork(float(shares[best, 0]), int(sizes[lower]))
    return (int(sizes[upper]), fork, mass * harms[upper] + (1 - mass) * harms[lower]) if upper < lower else None
