"""The task loss and the distillation loss of a whole model. Padding and missing labels count in neither."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import paddle
from paddle import Tensor

from compression_core.batches import Batch
from compression_core.models.encoder import Trace
from compression_core.models.model import Model, load_weights
from compression_core.pruning.fisher import probe
from compression_core.pruning.gram import ridge_regression
from compression_core.task import Output, Task

FISHER_POWER, FISHER_DAMPING = 0.75, 0.02  # a student's own Fisher information is only a guide to the teacher's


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
    weightings: Sequence[np.ndarray] = (),
    label_loss: Callable[[Sequence[Tensor], Batch], Tensor] | None = None,
) -> Tensor:
    """Run the student, and return its loss against the teacher's logits and hidden states.

    `teacher_states` are [real tokens, hidden] each, and end with the last layer's. Their mean squared errors add up,
    each under its matrix from `fisher_weightings` if those are given. Any `label_loss` is added.
    """
    with student.tracing() as trace:
        logits = student.forward(batch.inputs)
    total = 0
    for output, ours, theirs in zip(outputs, logits, teacher_logits, strict=True):
        loss = output.kind.distillation_loss(ours, paddle.to_tensor(theirs), batch.read, temperature)
        total += loss * batch.weight() if output.kind.per_token else loss
    errors = 0
    for index, error in enumerate(_state_errors(student, trace, teacher_states)):
        error = paddle.matmul(error, paddle.to_tensor(weightings[index])) if weightings else error
        errors += (error * error).mean()
    of_labels = label_loss(logits, batch) if label_loss else 0
    return temperature**2 * total / len(outputs) + hidden_weight * errors * batch.weight() + of_labels


def fit_head_projection(student: Model, teacher: Model, batches: Iterable[tuple[Batch, np.ndarray]]) -> None:
    """Fit the student's `Head.projection` in place, given each batch with its teacher's last hidden states.

    It is fitted to each sequence's mean, since most of what tells single tokens apart cancels in pooling.
    """

    def means(rows: np.ndarray, batch: Batch) -> np.ndarray:
        is_pooled = len(rows) == len(batch.lengths)
        return rows if is_pooled else np.add.reduceat(rows, batch.starts) / batch.lengths[:, None].astype(np.float32)

    pairs = []
    with student.tracing() as trace:
        for batch, states in batches:
            student(batch.inputs)
            pairs.append((means(trace.states[-1].numpy(), batch), means(states, batch)))
    found, wanted = map(np.vstack, zip(*pairs, strict=True))
    ours, theirs = (dict(model.network.named_sublayers())[model.head.projection] for model in (student, teacher))
    weights = ridge_regression(found, theirs(paddle.to_tensor(wanted)).numpy(), np.zeros(ours.weight.shape, np.float32))
    load_weights(ours, {"weight": weights[:-1], "bias": weights[-1]})


def fisher_weightings(
    student: Model, outputs: Sequence[Output], batches: Iterable[tuple[Batch, Sequence[np.ndarray]]]
) -> list[np.ndarray]:
    """Return, for each layer, the matrix that weights the error of its hidden states by their Fisher information.

    A small student cannot match all of a state, and would spend itself on the directions with the most variance.
    Each batch comes with its teacher's states, and the weighted error is scaled to the plain one on them.
    """
    student, random, moments = student.frozen(), np.random.default_rng(0), np.zeros(1, np.float32)
    with student.as_served(), student.tracing() as trace:
        for batch, teacher_states in batches:
            logits = student.forward(batch.inputs)
            for state in (states := trace.states[-len(teacher_states) :]):
                state.retain_grads()
            errors = [error.numpy() for error in _state_errors(student, trace, teacher_states)]
            probes = [probe(output, ours.numpy(), batch, random) for output, ours in zip(outputs, logits, strict=True)]
            paddle.autograd.backward(list(logits), probes)
            gradients = [state.grad.numpy() for state in states]
            # As in pruning, a handful of tokens would otherwise outweigh all the others.
            gradients = [rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-20) ** 0.5 for rows in gradients]
            moments = moments + [[rows.T @ rows for rows in pair] for pair in zip(gradients, errors, strict=True)]
    return [_weighting(*pair) for pair in moments]


def _weighting(fisher: np.ndarray, errors: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(fisher)
    root = vectors * (np.maximum(values, 0) / (values.mean() + 1e-30) + FISHER_DAMPING) ** (FISHER_POWER / 2)
    return (root * np.sqrt((np.trace(errors) + 1e-12) / (np.vdot(root, errors @ root) + 1e-12))).astype(np.float32)


def _state_errors(student: Model, trace: Trace, teacher_states: Sequence[np.ndarray]) -> Iterator[Tensor]:
    """Yield each layer's difference from the teacher's, at the tokens that the student has kept."""
    for layer, theirs in enumerate(teacher_states, len(trace.states) - len(teacher_states)):
        ours = trace.states[layer]
        kept = theirs if len(theirs) == len(ours) else theirs[trace.packings[layer].token_indices(ours)]
        error = ours - paddle.to_tensor(kept)
        # No norm bounds a pre-norm encoder's residual stream, and a few tokens grow a thousandfold.
        yield error / paddle.to_tensor(kept.std(axis=1, keepdims=True) + 1e-6) if student.config.pre_norm else error


def task_loss(task: Task, logits: Sequence[Tensor], batch: Batch) -> Tensor:
    """Return the task's own loss, or else that of its outputs' kinds."""
    return task.loss(logits, batch) if task.loss else label_loss(task.outputs, logits, batch)
