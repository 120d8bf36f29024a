"""Moving a norm's outliers out of the activations and into the weights, as SmoothQuant does.

A few features of a norm's output are far larger than the rest, and they would set the step for all.
Multiplying a feature by a factor, and dividing its row of weights by the same, leaves the product as it was.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from compression_core.quantization.calibration import Ranges
from compression_core.quantization.subject import Quantisable, subject_of, weight_of

CAP = 20
"""Times the typical value. Up to here, a stored step rounds the inputs about as finely as the weights are."""

WORTH_CAPPING = 2  # times the cap; a lesser outlier does less harm than the time of a pass over the neurons is worth


def smoothing_factors(model: Quantisable, ranges: Mapping[str, Ranges]) -> dict[str, np.ndarray]:
    """Return, for each product that reads a norm, the factor of each feature of its input.

    Elsewhere most large values differ from token to token, and balancing does harm.
    """
    subject = subject_of(model)
    return {
        name: balance(ranges[name].largest, np.abs(weight_of(subject, name)).max(axis=1))
        for name in filter(subject.reads_a_norm, subject.products)
    }


def capping_factors(ranges: Mapping[str, Ranges]) -> dict[str, np.ndarray]:
    """Return factors that shrink the few neurons of an FFN that fire far harder than the rest, where it has any.

    They fire on a few tokens, such as [SEP], so they harm a stored step and not one that each token takes for itself.
    """
    factors = {}
    for name, found in ranges.items():
        cap = max(CAP * found.typical, float(np.quantile(found.largest, 0.95)))
        if name.endswith(".ffn_out") and found.largest.max() > WORTH_CAPPING * cap:
            factors[name] = (cap / np.maximum(found.largest, cap)).astype(np.float32)
    return factors


def balance(inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the factors that share each feature's range equally, from the largest inputs and weights."""
    # A feature that is all but unused would otherwise get a factor that new text could overflow.
    inputs, weights = (np.maximum(sizes, max(0.1 * float(np.median(sizes)), 1e-8)) for sizes in (inputs, weights))
    factors = np.sqrt(weights / inputs)
    return (factors / np.median(factors)).astype(np.float32)
