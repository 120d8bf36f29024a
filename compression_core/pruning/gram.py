"""Gram matrices, their inverses in half the operations that general matrices take, and ridge regression."""

from __future__ import annotations

import numpy as np
from scipy.linalg import blas, lapack

RIDGE = 0.01  # as a share of the inputs' variance


class Gram:
    """A running, weighted sum of the outer products of rows."""

    def __init__(self, size: int) -> None:
        self._upper = np.zeros((size, size), np.float32, order="F")

    def add(self, rows: np.ndarray, weights: np.ndarray) -> None:
        scaled = rows * np.sqrt(weights).astype(np.float32)[:, None]
        self._upper = blas.ssyrk(1.0, scaled.T, beta=1.0, c=self._upper, overwrite_c=True)

    def total(self) -> np.ndarray:
        return _mirrored(self._upper).astype(np.float64)


def with_intercept(rows: np.ndarray) -> np.ndarray:
    return np.hstack([rows, np.ones((len(rows), 1), np.float32)])


def symmetric_inverse(matrix: np.ndarray) -> np.ndarray:
    """Invert by Cholesky's method, where rounding has left the matrix positive definite."""
    factor, failed = lapack.dpotrf(matrix)
    return np.linalg.pinv(matrix, hermitian=True) if failed else _mirrored(lapack.dpotri(factor, overwrite_c=True)[0])


def _mirrored(upper: np.ndarray) -> np.ndarray:
    whole = np.add(upper, upper.T, order="C")
    np.fill_diagonal(whole, np.diag(upper))
    return whole


def ridge_regression(inputs: np.ndarray, targets: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return the weights, with the bias as a last row, of a ridge regression that is pulled towards `prior`."""
    mean = inputs.mean(axis=0)
    centred, missing = inputs - mean, targets - inputs @ prior
    gram = (centred.T @ centred).astype(np.float64)
    gram += (RIDGE * np.trace(gram) / len(gram) * max(1, 10 * len(gram) / len(inputs)) + 1e-12) * np.eye(len(gram))
    change = np.linalg.solve(gram, centred.T @ missing)
    return np.vstack([prior + change, missing.mean(axis=0) - mean @ change]).astype(np.float32)
