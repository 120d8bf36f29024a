"""Moving a norm's outliers out of the activations and into the weights, as SmoothQuant does.

A few features of a norm's output are far larger than the rest, and they would set the step for all.
Multiplying a feature by a factor, and dividing its row of weights by the same, leaves the product as it was.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from compression_core.batches import Batch
from compression_core.models.model import Model
from compression_core.quantization.calibration import observe
from compression_core.quantization.plan import products

_AFTER_A_NORM = (".qkv", ".ffn_in")  # elsewhere the large features differ from token to token, and factors do harm


def smoothing_factors(model: Model, batches: Iterable[Batch]) -> dict[str, np.ndarray]:
    """Return, for each product that reads a norm, the factor of each feature of its input."""
    linears = {name: names for name, names in products(model.shape).items() if name.endswith(_AFTER_A_NORM)}
    largest: dict[str, np.ndarray] = {}

    def see(name: str, tokens: np.ndarray, _: object) -> None:
        if name in linears:
            largest[name] = np.maximum(largest.get(name, 0), np.abs(tokens).max(axis=0))

    observe(model, batches, see)
    layers = dict(model.encoder.named_sublayers())
    return {
        name: balance(largest[name], np.abs(np.hstack([layers[n].weight.numpy() for n in names])).max(axis=1))
        for name, names in linears.items()
    }


def balance(inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the factors that share each feature's range equally, from the largest inputs and weights."""
    # A feature that is all but unused would otherwise get a factor that new text could overflow.
    inputs, weights = (np.maximum(sizes, max(0.1 * float(np.median(sizes)), 1e-8)) for sizes in (inputs, weights))
    factors = np.sqrt(weights / inputs)
    return (factors / np.median(factors)).astype(np.float32)
