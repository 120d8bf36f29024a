"""Gram matrices and their inverses, in half the operations that general matrices take."""

from __future__ import annotations

import numpy as np
from scipy.linalg import blas, lapack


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
