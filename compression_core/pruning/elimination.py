"""The order in which a sublayer's units should go, given that those that stay are refitted to stand in for them.

This is the Optimal Brain Surgeon's rule for whole units, so a unit that others can predict goes early.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from compression_core.pruning.algebra import inverse_of
from compression_core.pruning.surgery import head_columns, ranking

DAMPING = 0.02
STAYING = 0.92  # the share of the units that is left before they are ranked again


@dataclass(frozen=True)
class Ladder:
    """The sizes that a sublayer may be cut to, from all of its units down to none."""

    order: np.ndarray  # the units, with the last to go first
    sizes: np.ndarray
    harms: np.ndarray  # at each size, after a refit

    def kept(self, size: int) -> np.ndarray:
        return np.sort(self.order[:size])


def eliminate(covariance: np.ndarray, weight: np.ndarray, slopes: np.ndarray, unit_size: int, step: int) -> Ladder:
    """Remove units of `unit_size` rows of `weight`, the least harmful first, so that multiples of `step` stay."""
    variances = np.diag(covariance)
    inverse = inverse_of(covariance + np.diag(DAMPING * (variances + np.median(variances)) / 2 + 1e-12))
    # With `slopes` folded into the weights, a harm is a plain sum of squares.
    values, vectors = np.linalg.eigh(slopes)
    effects = weight @ (vectors * np.sqrt(np.maximum(values, 0)))
    left = np.arange(len(weight) // unit_size)
    gone, added = [], []  # the units in the order that they go, and the harm that each adds
    while len(left):
        order, size = ranking(_harms_alone(inverse, effects, unit_size)), int(len(left) * STAYING) // step * step
        leaving, staying = order[size:][::-1], np.sort(order[:size])
        stay, go = head_columns(staying, unit_size), head_columns(leaving, unit_size)
        whitening = np.linalg.inv(np.linalg.cholesky(inverse[np.ix_(go, go)]))
        moved, links = whitening @ effects[go], whitening @ inverse[np.ix_(go, stay)]
        added.append((moved**2).reshape(len(leaving), -1).sum(axis=1))
        effects = effects[stay] - links.T @ moved
        inverse = inverse.take(stay, axis=0).take(stay, axis=1)
        inverse -= links.T.copy() @ links
        gone.append(left[leaving])
        left = left[staying]
    count = sum(map(len, gone))
    sizes = np.array([count, *range((count - 1) // step * step, -1, -step)])
    return Ladder(np.concatenate(gone)[::-1], sizes, np.r_[0, np.cumsum(np.concatenate(added))][count - sizes])


def _harms_alone(inverse: np.ndarray, effects: np.ndarray, unit_size: int) -> np.ndarray:
    if unit_size == 1:
        return np.einsum("ij,ij->i", effects, effects) / np.diag(inverse)
    count = len(inverse) // unit_size
    blocks = inverse.reshape(count, unit_size, count, unit_size)[range(count), :, range(count)]
    grouped = effects.reshape(count, unit_size, -1)
    return (grouped * np.linalg.solve(blocks, grouped)).sum(axis=(1, 2))
