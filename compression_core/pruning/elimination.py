"""The order in which a sublayer's units should go, given that those that stay are refitted to stand in for them.

This is the Optimal Brain Surgeon's rule for whole units, so a unit that others can predict goes early.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from compression_core.pruning.surgery import head_columns, ranking

DAMPING = 0.02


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
    inverse = np.linalg.inv(covariance + np.diag(DAMPING * (variances + np.median(variances)) / 2 + 1e-12))
    # With `slopes` folded into the weights, a harm is a plain sum of squares.
    values, vectors = np.linalg.eigh(slopes.astype(np.float64))
    effects = weight @ (vectors * np.sqrt(np.maximum(values, 0)))
    left = np.arange(len(weight) // unit_size)
    gone, sizes, harms = [], [len(left)], [0.0]
    while len(left):
        order, size = ranking(_harms_alone(inverse, effects, unit_size)), (len(left) - 1) // step * step
        stay, go = (head_columns(part, unit_size) for part in (np.sort(order[:size]), order[size:]))
        pivot, links = np.linalg.inv(inverse[np.ix_(go, go)]), inverse[np.ix_(stay, go)]
        moved = pivot @ effects[go]
        harms.append(harms[-1] + float((effects[go] * moved).sum()))
        effects = effects[stay] - links @ moved
        inverse = inverse[stay][:, stay]
        inverse -= links @ (pivot @ links.T)
        gone.append(left[order[size:]])
        left = left[np.sort(order[:size])]
        sizes.append(size)
    return Ladder(np.concatenate(gone[::-1]), np.array(sizes), np.array(harms))


def _harms_alone(inverse: np.ndarray, effects: np.ndarray, unit_size: int) -> np.ndarray:
    if unit_size == 1:
        return np.einsum("ij,ij->i", effects, effects) / np.diag(inverse)
    count = len(inverse) // unit_size
    blocks = inverse.reshape(count, unit_size, count, unit_size)[range(count), :, range(count)]
    grouped = effects.reshape(count, unit_size, -1)
    return (grouped * np.linalg.solve(blocks, grouped)).sum(axis=(1, 2))
