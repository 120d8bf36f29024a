"""The activation cache: a model's residual sums on some batches, from which any pruned copy can be reconstructed."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from compression_core.batches import Batch
from compression_core.models.model import Model, evaluation_mode, hooked
from compression_core.pruning.sublayers import Sublayer, sublayers

_LARGEST = np.finfo(np.float16).max


@dataclass
class Residuals:
    """One sublayer on one batch. Each array has a row for each token that it updated."""

    token_indices: np.ndarray  # which of the batch's real tokens those are, in rising order
    sums: np.ndarray  # in float16
    gradient_norms: np.ndarray | None = None  # at those sums, once the Fisher information has been measured


@dataclass(frozen=True)
class CachedBatch:
    batch: Batch
    embedded: np.ndarray
    residuals: dict[Sublayer, Residuals]
    logits: list[np.ndarray]


def hidden_states(model: Model, cached: CachedBatch, sublayer: Sublayer) -> np.ndarray:
    """Return the hidden states that leave one of the model's sublayers."""
    total = paddle.to_tensor(cached.residuals[sublayer].sums).astype("float32")
    with paddle.no_grad():
        return sublayer.normalize(model.encoder.layers[sublayer.layer], total).numpy()


def cache_batch(model: Model, batch: Batch) -> tuple[CachedBatch, tuple[Tensor, ...], dict[Sublayer, Tensor]]:
    """Run a batch. Return its cache, then the logits and the residual sums as tensors to take gradients of."""
    sums: dict[Sublayer, Tensor] = {}

    def keep(sublayer: Sublayer, total: Tensor, _: Tensor) -> None:
        sums[sublayer] = total

    hooks = {sublayer.residual_name: functools.partial(keep, sublayer) for sublayer in sublayers(model.config)}
    with hooked(model.encoder, hooks), model.tracing() as trace:
        logits = model.forward(batch.inputs)
    residuals = {}
    for sublayer, total in sums.items():
        halved = total.detach().clip(-_LARGEST, _LARGEST).astype("float16").numpy()
        residuals[sublayer] = Residuals(trace.packings[sublayer.layer + 1].token_indices(total), halved)
    return CachedBatch(batch, trace.states[0].numpy(), residuals, [part.numpy() for part in logits]), logits, sums


def cache_activations(model: Model, batches: Iterable[Batch]) -> list[CachedBatch]:
    with paddle.no_grad(), evaluation_mode(model.network):
        return [cache_batch(model, batch)[0] for batch in batches]
