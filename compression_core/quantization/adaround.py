"""AdaRound: learning whether each weight rounds down or up, so that the layer's output changes least."""

from __future__ import annotations

import math

import numpy as np

from compression_core.quantization.spec import QuantizedTensor

# On DistilBERT these leave 0.5 to 0.7 of nearest rounding's error, and the paper's 1,000 steps at 0.001 over 0.8.
STEPS, RATE, PENALTY, WARMUP = 100, 0.1, 5.0, 0.1
DAMPING = 0.01
_COLUMNS = 256  # columns do not affect each other, so they are learnt in blocks that fit the cache


def adaround(weight: np.ndarray, nearest: QuantizedTensor, gram: np.ndarray, limit: int) -> QuantizedTensor:
    """Return codes on the grid of `nearest`. `gram` is the mean outer product of the layer's input rows."""
    scaled = np.clip(weight / nearest.scales, -limit, limit)
    sizes = np.diag(gram)
    # Damping stands for the directions that the sample happens to lack.
    metric = gram / max(float(sizes.mean()), 1e-20) + DAMPING * np.eye(len(gram), dtype=np.float32)
    codes = nearest.codes.copy()
    for start in range(0, weight.shape[1], _COLUMNS):
        columns = slice(start, start + _COLUMNS)
        exact = np.ascontiguousarray(scaled[:, columns])
        floors = np.floor(exact)
        learnt = np.clip(floors + (_learn(exact - floors, metric) >= 0), -limit, limit)
        better = _errors(learnt - exact, gram) < _errors(codes[:, columns] - exact, gram)
        codes[:, columns][:, better] = learnt[:, better]
    return QuantizedTensor(codes, nearest.scales)


def starting_point(fractions: np.ndarray) -> np.ndarray:
    """Return the V at which the soft rounding, 1.2·sigmoid(V) − 0.1, equals `fractions`."""
    return np.log((fractions + 0.1) / (1.1 - fractions))


def _errors(changes: np.ndarray, gram: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", changes, gram @ changes)


def _learn(fractions: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """Return V after Adam has minimised the output's error plus a penalty on roundings that are not 0 or 1."""
    values = starting_point(fractions)
    first, second = np.zeros_like(values), np.zeros_like(values)
    warmup = round(WARMUP * STEPS)
    for step in range(1, STEPS - warmup + 1):  # during the warm-up the error is 0, and nothing moves
        sigmoid = 1 / (1 + np.exp(-values))
        soft = np.clip(1.2 * sigmoid - 0.1, 0, 1)
        beta = 2 + 9 * (1 + math.cos(math.pi * step / (STEPS - warmup)))
        centred = 2 * soft - 1
        slope = 2 * (metric @ (soft - fractions))
        slope -= 2 * PENALTY * beta * centred * np.exp((beta - 2) * np.log(np.maximum(np.abs(centred), 0.05)))
        slope *= sigmoid * (1 - sigmoid) * (np.abs(centred) < 1)
        first += 0.1 * (slope - first)
        second += 0.001 * (slope * slope - second)
        values -= RATE * math.sqrt(1 - 0.999**step) / (1 - 0.9**step) * first / (np.sqrt(second) + 1e-8)
    return values
