"""Storing every embedding matrix as one byte a value, or less."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from paddle import nn

from compression_core.errors import InputError
from compression_core.models.families import WORD_EMBEDDINGS
from compression_core.models.model import Model
from compression_core.quantization.spec import (
    Codebook,
    MixedPrecision,
    QuantizedEmbedding,
    QuantizedTensor,
    quantize_tensor,
)

_BLOCK_VALUES = 1 << 16
_ZERO, _LARGEST = -1200, 1023  # 8·log₂ of every other float32 lies between them
FREQUENT_TOKENS = 2048  # with none in INT8, 4 bits quadrupled an INT8 model's divergence; with these they add little
_INT4_SCALE = 0.335  # of the spread; at it, 16 even levels leave the least error in a normal distribution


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


def mixed_precision(matrix: np.ndarray, ids: np.ndarray) -> MixedPrecision | QuantizedTensor:
    """Return the matrix with 4 bits a value for all but the most frequent of `ids`, if that is clearly smaller."""
    if len(matrix) < 4 * FREQUENT_TOKENS or matrix.shape[1] % 2:
        return per_row(matrix)
    frequent = np.argsort(-np.bincount(ids, minlength=len(matrix)), kind="stable")[:FREQUENT_TOKENS]
    rows = np.full(len(matrix), len(frequent), np.int32)
    rows[frequent] = range(len(frequent))
    sample = matrix[np.flatnonzero(rows == len(frequent))[:: len(matrix) // FREQUENT_TOKENS]]
    in_int8, feature_scales = per_row(np.vstack([matrix[frequent], sample.mean(axis=0)])), sample.std(axis=0) + 1e-8
    mean, half = in_int8.dequantize()[-1], matrix.shape[1] // 2
    pairs, token_scales = np.empty((len(matrix), half), np.int8), np.empty((len(matrix), 1), np.float32)
    for some in _blocks(matrix):
        offsets = (matrix[some] - mean) / feature_scales
        token_scales[some] = _INT4_SCALE * np.sqrt(np.mean(offsets**2, axis=1, keepdims=True)) + 1e-8
        codes = np.clip(np.floor(offsets / token_scales[some]), -8, 7)
        pairs[some] = 16 * codes[:, :half] + codes[:, half:] + 8
    token_scales[frequent] = 0
    zero_points = np.repeat(np.array([-0.5, 7.5], np.float32), half)
    return MixedPrecision(in_int8.codes, in_int8.scales, rows, pairs, zero_points, feature_scales, token_scales)


EMBEDDING_KINDS: dict[str, Callable[[np.ndarray], QuantizedEmbedding]] = {"per_row": per_row, "log": log_codebook}


def quantize_embedding(
    matrix: np.ndarray, kind: str | None = None, name: str = "an embedding matrix", ids: np.ndarray | None = None
) -> QuantizedEmbedding:
    """Return a float matrix [rows, size] in the form that `embedding_quantize_type` names.

    Without one it has a scale for each row or, given the `ids` of some text, mixed precision.
    """
    if not np.isfinite([matrix.min(), matrix.max()]).all():
        raise InputError(f"{name} holds NaN or infinity; repair the model, or leave embeddings out of --strategy")
    return EMBEDDING_KINDS[kind or "per_row"](matrix) if kind or ids is None else mixed_precision(matrix, ids)


def quantize_embeddings(
    model: Model, kind: str | None = None, ids: np.ndarray | None = None
) -> dict[str, QuantizedEmbedding]:
    """Return the stored form of each embedding layer's weights. Any `ids` are for the word embeddings."""
    return {
        name: quantize_embedding(
            layer.weight.numpy(), kind, name, ids if f"{name}.weight".endswith(WORD_EMBEDDINGS) else None
        )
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
