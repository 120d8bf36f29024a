"""Storing every embedding matrix as one byte a value."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from paddle import nn

from compression_core.errors import InputError
from compression_core.models.model import Model
from compression_core.quantization.spec import Codebook, QuantizedEmbedding, QuantizedTensor, quantize_tensor

_BLOCK_VALUES = 1 << 16
_ZERO, _LARGEST = -1200, 1023  # 8·log₂ of every other float32 lies between them


def per_row(matrix: np.ndarray) -> QuantizedTensor:
    """Return the matrix with a scale for each row. It enters no integer matmul, so it may use all of ±127."""
    stored = QuantizedTensor(np.empty(matrix.shape, np.int8), np.empty((len(matrix), 1), np.float32))
    for rows in _blocks(matrix):
        block = quantize_tensor(matrix[rows], 127, axis=1)
        stored.codes[rows], stored.scales[rows] = block.codes, block.scales
    return stored


def log_codebook(matrix: np.ndarray) -> Codebook:
    """Return the matrix with a book of zero and the 127 largest of its magnitudes, in eighths of an octave."""
    used = np.zeros(_LARGEST - _ZERO + 1, dtype=bool)
    for rows in _blocks(matrix):
        used[_levels(matrix[rows])] = True
    kept = (np.flatnonzero(used[1:]) + 1)[-127:]
    book = np.zeros(128, np.float32)
    book[1 : len(kept) + 1] = np.exp2((kept + _ZERO) / 8)
    # A level that is not kept lies below all that are, so the first entry after zero is the nearest.
    indices = np.ones(len(used), np.int8)
    indices[0], indices[kept] = 0, np.arange(1, len(kept) + 1)
    codes = np.empty(matrix.shape, np.int8)
    for rows in _blocks(matrix):
        codes[rows] = indices.take(_levels(matrix[rows])) + (matrix[rows] < 0) * np.int8(-128)
    return Codebook(codes, book)


EMBEDDING_KINDS: dict[str, Callable[[np.ndarray], QuantizedEmbedding]] = {"per_row": per_row, "log": log_codebook}


def quantize_embedding(
    matrix: np.ndarray, kind: str = "per_row", name: str = "an embedding matrix"
) -> QuantizedEmbedding:
    """Return a float matrix [rows, size] in the form that `embedding_quantize_type` names."""
    if not np.isfinite([matrix.min(), matrix.max()]).all():
        raise InputError(f"{name} holds NaN or infinity; repair the model, or leave embeddings out of --strategy")
    return EMBEDDING_KINDS[kind](matrix)


def quantize_embeddings(model: Model, kind: str = "per_row") -> dict[str, QuantizedEmbedding]:
    """Return the stored form of each embedding layer's weights."""
    return {
        name: quantize_embedding(layer.weight.numpy(), kind, name)
        for name, layer in model.network.named_sublayers()
        if isinstance(layer, nn.Embedding)
    }


def _blocks(matrix: np.ndarray) -> Iterator[slice]:
    """Yield a few rows at a time, so that the temporaries stay in the cache however large the matrix is."""
    count = max(1, _BLOCK_VALUES // matrix.shape[1])
    return (slice(start, start + count) for start in range(0, len(matrix), count))


def _levels(values: np.ndarray) -> np.ndarray:
    """Return round(8·log₂|v|), counted from the level that stands for zero."""
    with np.errstate(divide="ignore"):
        exponents = np.rint(8 * np.log2(np.abs(values)))
    return (np.clip(exponents, _ZERO, _LARGEST) - _ZERO).astype(np.intp)
