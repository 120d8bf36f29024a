"""SmoothQuant: moving outliers out of the activations and into the weights.

A few features of a norm's output are far larger than the rest, and they would set the scale for all.
Multiplying a feature by a factor, and dividing its row of weights by the same, leaves the matmul as it was.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from compression_core.quantization.calibration import Ranges
from compression_core.quantization.quantizable import Quantizable

CAP = 20
"""Times the root mean square. Up to here, a static scale rounds the inputs about as finely as the weights are."""
WORTH_CAPPING = 2  # times the cap; a lesser outlier is not worth the time of a pass over the neurons


def smoothing_factors(model: Quantizable, ranges: Mapping[str, Ranges]) -> dict[str, np.ndarray]:
    """Return, for each matmul that follows a norm, the factor of each feature of its input.

    Elsewhere most large values differ from token to token, and smoothing adds error.
    """
    return {
        name: balance(ranges[name].largest, np.abs(model.weight(name)).max(axis=1))
        for name in filter(model.follows_a_norm, model.matmuls)
    }


def capping_factors(ranges: Mapping[str, Ranges]) -> dict[str, np.ndarray]:
    """Return factors that shrink an FFN's few outlier neurons, where it has any.

    They are large on a few tokens, such as [SEP], so they spoil a static scale and not a dynamic one.
    """
    factors = {}
    for name, found in ranges.items():
        cap = max(CAP * found.root_mean_square, float(np.quantile(found.largest, 0.95)))
        if name.endswith(".ffn_out") and found.largest.max() > WORTH_CAPPING * cap:
            factors[name] = (cap / np.maximum(found.largest, cap)).astype(np.float32)
    return factors


def balance(inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the factors that share each feature's range equally, from the largest inputs and weights."""
    # A feature that is all but unused would otherwise get a factor that new text could overflow.
    inputs, weights = (np.maximum(sizes, max(0.1 * float(np.median(sizes)), 1e-8)) for sizes in (inputs, weights))
    factors = np.sqrt(weights / inputs)
    return (factors / np.median(factors)).astype(np.float32)
