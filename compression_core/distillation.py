"""The task loss and the distillation loss of a whole model. Padding and missing labels count in neither."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from compression_core.batches import Batch
from compression_core.models.model import Model
from compression_core.task import Output, Task


def label_loss(outputs: Sequence[Output], logits: Sequence[Tensor], batch: Batch) -> Tensor:
    """Return the mean, over the outputs, of the loss against the batch's labels, or its own predictions without any."""
    total = 0
    for output, values in zip(outputs, logits, strict=True):
        targets = batch.targets[output.name] if batch.targets else output.kind.pseudo_labels(values.numpy(), batch.real)
        count = max(1, int(output.kind.has_label(targets).sum()))
        total += output.kind.loss(values, targets, batch.real) / (count / (batch.weight(output.name) or 1))
    return total / len(outputs)


def distillation_loss(
    student: Model,
    outputs: Sequence[Output],
    batch: Batch,
    teacher_logits: Sequence[np.ndarray],
    teacher_states: Sequence[np.ndarray] = (),
    *,
    temperature: float = 1.0,
    hidden_weight: float = 0.0,
) -> Tensor:
    """Run the student, and return its loss against the teacher's logits and hidden states.

    `teacher_states` are [real tokens, hidden] each, and end with the last layer's. Their mean squared errors add up.
    """
    with student.tracing() as trace:
        logits = student.forward(batch.inputs)
    total = 0
    for output, ours, theirs in zip(outputs, logits, teacher_logits, strict=True):
        loss = output.kind.distillation_loss(ours, paddle.to_tensor(theirs), batch.read, temperature)
        total += loss * batch.weight() if output.kind.per_token else loss
    errors = 0
    for layer, theirs in enumerate(teacher_states, len(trace.states) - len(teacher_states)):
        ours = trace.states[layer]
        kept = theirs if len(theirs) == len(ours) else theirs[trace.packings[layer].token_indices(ours)]
        errors += functional.mse_loss(ours, paddle.to_tensor(kept))
    return temperature**2 * total / len(outputs) + hidden_weight * errors * batch.weight()


def task_loss(task: Task, logits: Sequence[Tensor], batch: Batch) -> Tensor:
    """Return the task's own loss, or else that of its outputs' kinds."""
    return task.loss(logits, batch) if task.loss else label_loss(task.outputs, logits, batch)
