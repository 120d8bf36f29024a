"""The task loss and the distillation loss of each kind of output. Padding and missing labels count in none."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from compression_core.batches import Batch, has_label
from compression_core.models.packing import MASKED
from compression_core.task import IGNORED, Output, Task

HIDDEN_WEIGHT = 0.1


def task_loss(task: Task, logits: Sequence[Tensor], batch: Batch) -> Tensor:
    """Return the mean, over the outputs, of the loss against the batch's labels."""
    if task.loss is not None:
        return task.loss(logits, batch)
    pairs = zip(task.outputs, logits, strict=True)
    return sum(_hard(output, values, batch.targets[output.name], batch) for output, values in pairs) / len(logits)


def self_labelled_loss(outputs: Sequence[Output], logits: Sequence[Tensor], batch: Batch) -> Tensor:
    """Return the task loss with the model's own answers as labels, for text that has none."""
    total = 0
    for output, values in zip(outputs, logits, strict=True):
        own = _over_real_positions(output, values, batch).numpy()
        if output.kind == "regression":
            target = own + 1  # its own answer has no gradient; an error of one unit weighs all rows alike
        else:
            target = own > 0 if output.kind == "multi_label" else own.argmax(axis=-1)
        if output.kind == "token":
            target = np.where(batch.inputs["attention_mask"] == 1, target, IGNORED)
        total += _hard(output, values, target, batch)
    return total / len(outputs)


def distillation_loss(
    outputs: Sequence[Output], student: Sequence[Tensor], teacher: Sequence[Tensor], batch: Batch
) -> Tensor:
    """Return the mean, over the outputs, of the loss against the teacher's logits."""
    return sum(_soft(*parts, batch) for parts in zip(outputs, student, teacher, strict=True)) / len(outputs)


def hidden_loss(student: Sequence[Tensor], teacher: Sequence[Tensor], weight: float = HIDDEN_WEIGHT) -> Tensor:
    """Return the weighted sum of the layers' mean squared errors. The states hold only real tokens."""
    return weight * sum(functional.mse_loss(*pair) for pair in zip(student, teacher, strict=True))


def _hard(output: Output, logits: Tensor, target: np.ndarray, batch: Batch) -> Tensor:
    counted = has_label(output, target)
    if output.kind in ("regression", "multi_label"):
        wanted, weights = (
            paddle.to_tensor(values.astype(np.float32)).reshape(logits.shape)
            for values in (np.where(counted, target, 0), counted)
        )
        loss = functional.mse_loss if output.kind == "regression" else functional.binary_cross_entropy_with_logits
        total = (loss(logits, wanted, reduction="none") * weights).sum()
    else:
        rows = _over_real_positions(output, logits, batch).reshape([-1, logits.shape[-1]])
        labels = paddle.to_tensor(target.astype(np.int64).reshape(-1))
        total = functional.cross_entropy(rows, labels, ignore_index=IGNORED, reduction="sum")
    return total / (max(1, int(counted.sum())) / (batch.density(output.name) or 1))


def _soft(output: Output, student: Tensor, teacher: Tensor, batch: Batch) -> Tensor:
    if output.kind == "regression":
        return functional.mse_loss(student, teacher)
    if output.kind == "multi_label":
        return functional.binary_cross_entropy_with_logits(student, functional.sigmoid(teacher))
    student, teacher = (_over_real_positions(output, logits, batch) for logits in (student, teacher))
    losses = -(functional.softmax(teacher) * functional.log_softmax(student)).sum(axis=-1)
    if output.kind == "token":
        real = _real(batch)
        return (losses * real).sum() / real.sum() * batch.density()
    return losses.mean()


def _over_real_positions(output: Output, logits: Tensor, batch: Batch) -> Tensor:
    """Return the logits, with padding out of reach where the softmax runs over positions."""
    return logits + (1 - _real(batch)) * MASKED if output.kind == "position" else logits


def _real(batch: Batch) -> Tensor:
    return paddle.to_tensor(batch.inputs["attention_mask"].astype(np.float32))
