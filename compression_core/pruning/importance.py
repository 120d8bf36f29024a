"""How much each head and FFN neuron matters: the size of the loss's slope at a gate on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from compression_core import team
from compression_core.batches import Batch
from compression_core.models.model import Model


@dataclass(frozen=True)
class Importance:
    """A score for each head, and for each neuron, of each layer."""

    heads: list[np.ndarray]
    neurons: list[np.ndarray]


def measure_importance(
    model: Model, batches: Iterable[Batch], loss: Callable[[Sequence[Tensor], Batch], Tensor]
) -> Importance:
    """Return the sum, over the batches, of the absolute gradient at each gate, with dropout off.

    A neuron has two gates. The gradient at the one before the activation equals Σ W1·∂W1 + b1·∂b1, and
    at the one after it Σ W2·∂W2, so no gradient of a weight has to be computed.
    """
    model = model.frozen()
    gates: list[tuple[Tensor, np.ndarray]] = []

    def gate_for(scores: np.ndarray) -> Tensor:
        gates.append((paddle.to_tensor(np.ones(len(scores), np.float32), stop_gradient=False), scores))
        return gates[-1][0]

    shape = model.shape
    result = Importance([np.zeros(n) for n in shape.heads], [np.zeros(n) for n in shape.neurons])
    for block, neurons in zip(model.encoder.layers, result.neurons, strict=True):
        if len(neurons):  # these hooks are on our own copy, and go with it
            before, after = gate_for(neurons), gate_for(neurons)
            block.linear1.register_forward_post_hook(lambda _, __, result, gate=before: result * gate)
            block.linear2.register_forward_pre_hook(lambda _, given, gate=after: given[0] * gate)
    head_mask = [gate_for(heads) if len(heads) else None for heads in result.heads]
    with model.as_served(), model.stack_arguments(head_mask=head_mask):
        for batch in team.my_share(batches) if gates else ():
            loss(model.forward(batch.inputs), batch).backward()
            for gate, scores in gates:
                scores += np.abs(gate.grad.numpy())
                gate.clear_gradient()
    return Importance([*map(team.total, result.heads)], [*map(team.total, result.neurons)])
