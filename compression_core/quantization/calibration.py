"""Watching the inputs of the stack's products, in memory that does not grow with the data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import paddle

from compression_core.batches import Batch
from compression_core.models.model import Model, evaluation_mode, hooked
from compression_core.quantization.plan import Scaling, products
from compression_core.quantization.thresholds import THRESHOLDS, Magnitudes


def observe(model: Model, batches: Iterable[Batch], see: Callable[[str, np.ndarray], None]) -> None:
    """Run the float model, and show `see` each product's name and its input [real tokens, features]."""
    hooks = {
        linears[0]: lambda tokens, _, name=name: see(name, tokens.numpy())
        for name, linears in products(model.shape).items()
    }
    with paddle.no_grad(), evaluation_mode(model.network), hooked(model.encoder, hooks):
        for batch in batches:
            model.forward(batch.inputs)


def calibrate(
    model: Model, batches: Callable[[], Iterable[Batch]], algorithms: Sequence[str]
) -> dict[str, dict[str, Scaling]]:
    """Return each algorithm's scaling of each product, from two passes that all algorithms share."""
    largest: dict[str, float] = defaultdict(float)

    def see_largest(name: str, tokens: np.ndarray) -> None:
        largest[name] = max(largest[name], float(np.abs(tokens).max()))

    observe(model, batches(), see_largest)
    seen = {name: Magnitudes(value) for name, value in largest.items()}
    observe(model, batches(), lambda name, tokens: seen[name].add(tokens))
    return {
        algorithm: {name: Scaling(THRESHOLDS[algorithm](magnitudes)) for name, magnitudes in seen.items()}
        for algorithm in algorithms
    }


def run_time_scalings(model: Model, batches: Iterable[Batch]) -> dict[str, Scaling]:
    """Return scalings whose steps are taken at run time, each with zero where its tokens usually have it.

    GELU's output is hardly ever negative, and a norm's outliers lie on one side, so a zero point in
    the middle would waste half of the codes.
    """
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def see(name: str, tokens: np.ndarray) -> None:
        below, above = np.maximum(-tokens.min(axis=1), 0), np.maximum(tokens.max(axis=1), 0)
        totals[name] += (below / np.maximum(below + above, 1e-12)).sum(), len(tokens)

    observe(model, batches, see)
    return {
        name: Scaling(None, int(np.clip(round(255 * share / count), 1, 254))) for name, (share, count) in totals.items()
    }
