"""Optimal Brain Surgeon (OBS) for whole heads and neurons.

A unit's saliency is the error that is left once the others have been reconstructed to stand in for it. So a unit that
others can predict goes early.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from compression_core.pruning.gram import symmetric_inverse
from compression_core.pruning.surgery import head_columns, ranking

DAMPING = 0.02
RERANK_AT = 0.92  # the share of the units that is left when they are ranked again


@dataclass(frozen=True)
class RemovalOrder:
    """The sizes that a sublayer may be pruned to, from all of its units down to none."""

    order: np.ndarray  # the units, with the last to go first
    sizes: np.ndarray
    saliencies: np.ndarray  # of all that has gone, at each size

    def kept(self, size: int) -> np.ndarray:
        return np.sort(self.order[:size])


def removal_order(
    covariance: np.ndarray, weight: np.ndarray, output_fisher: np.ndarray, unit_size: int, multiple: int
) -> RemovalOrder:
    """Remove units of `unit_size` rows of `weight`, the least salient first, leaving a multiple of `multiple` units."""
    variances = np.diag(covariance)
    inverse = symmetric_inverse(covariance + np.diag(DAMPING * (variances + np.median(variances)) / 2 + 1e-12))
    # With the output's Fisher information folded into the weights, a saliency is a plain sum of squares.
    values, vectors = np.linalg.eigh(output_fisher)
    effects = weight @ (vectors * np.sqrt(np.maximum(values, 0)))
    left = np.arange(len(weight) // unit_size)
    removed, added = [], []  # the units in the order that they go, and the saliency that each adds
    while len(left):
        order, size = ranking(_saliencies(inverse, effects, unit_size)), int(len(left) * RERANK_AT)
        size -= size % multiple
        leaving, staying = order[size:][::-1], np.sort(order[:size])
        stay, go = head_columns(staying, unit_size), head_columns(leaving, unit_size)
        whitening = np.linalg.inv(np.linalg.cholesky(inverse[np.ix_(go, go)]))
        moved, links = whitening @ effects[go], whitening @ inverse[np.ix_(go, stay)]
        added.append((moved**2).reshape(len(leaving), -1).sum(axis=1))
        effects = effects[stay] - links.T @ moved
        inverse = inverse.take(stay, axis=0).take(stay, axis=1)
        inverse -= links.T.copy() @ links
        removed.append(left[leaving])
        left = left[staying]
    count = sum(map(len, removed))
    sizes = np.array([count, *range((count - 1) // multiple * multiple, -1, -multiple)])
    totals = np.r_[0, np.cumsum(np.concatenate(added))]
    return RemovalOrder(np.concatenate(removed)[::-1], sizes, totals[count - sizes])


def _saliencies(inverse: np.ndarray, effects: np.ndarray, unit_size: int) -> np.ndarray:
    """Return the saliency of each unit, were it the only one to go."""
    if unit_size == 1:
        return np.einsum("ij,ij->i", effects, effects) / np.diag(inverse)
    count = len(inverse) // unit_size
    blocks = inverse.reshape(count, unit_size, count, unit_size)[range(count), :, range(count)]
    grouped = effects.reshape(count, unit_size, -1)
    return (grouped * np.linalg.solve(blocks, grouped)).sum(axis=(1, 2))
