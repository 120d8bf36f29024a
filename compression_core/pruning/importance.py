"""DynaBERT's importance of each head and FFN neuron: the size of the loss's gradient at a mask on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from compression_core.batches import Batch
from compression_core.models.model import Model
from compression_core.pruning.surgery import keep_units, ranking


@dataclass(frozen=True)
class Importance:
    """A score for each head, and for each neuron, of each layer."""

    heads: list[np.ndarray]
    neurons: list[np.ndarray]


def measure_importance(
    model: Model, batches: Iterable[Batch], loss: Callable[[Sequence[Tensor], Batch], Tensor]
) -> Importance:
    """Return the sum, over the batches, of the absolute gradient at each mask, with dropout off.

    A neuron has two masks. The gradient at the one before the activation equals Σ W1·∂W1 + b1·∂b1, and
    at the one after it Σ W2·∂W2, so no gradient of a weight has to be computed.
    """
    model = model.frozen()
    masks: list[tuple[Tensor, np.ndarray]] = []

    def mask_for(scores: np.ndarray) -> Tensor:
        masks.append((paddle.to_tensor(np.ones(len(scores), np.float32), stop_gradient=False), scores))
        return masks[-1][0]

    result = Importance([*map(np.zeros, model.config.heads)], [*map(np.zeros, model.config.neurons)])
    for block, neurons in zip(model.encoder.layers, result.neurons, strict=True):
        if len(neurons):  # these hooks are on our own copy, and go with it
            before, after = mask_for(neurons), mask_for(neurons)
            block.linear1.register_forward_post_hook(lambda _, __, result, mask=before: result * mask)
            block.linear2.register_forward_pre_hook(lambda _, given, mask=after: given[0] * mask)
    head_mask = [mask_for(heads) if len(heads) else None for heads in result.heads]

    with model.as_served(), model.encoder_arguments(head_mask=head_mask):
        for batch in batches if masks else ():
            loss(model.forward(batch.inputs), batch).backward()
            for mask, scores in masks:
                scores += np.abs(mask.grad.numpy())
                mask.clear_gradient()
    return result


def reorder(model: Model, importance: Importance) -> Model:
    """Return an equal model with the most important units first, so that every width is a leading slice."""
    return keep_units(model, [*map(ranking, importance.heads)], [*map(ranking, importance.neurons)])
