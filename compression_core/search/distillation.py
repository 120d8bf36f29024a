"""Distillation by the clock, from a teacher that runs in ONNX Runtime."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import paddle
from paddle import Tensor

from compression_core.batches import Batch, Runner
from compression_core.job import Job
from compression_core.losses import distillation_loss, hidden_loss
from compression_core.models.model import Model, freeze_tables, set_training
from compression_core.models.packing import Packing
from compression_core.pruning.curvature import TEMPERATURE
from compression_core.schedule import learning_rate
from compression_core.terminal import progress
from compression_core.training import optimiser_for, take_step

STEP_TOKENS = 1000
# A refit leaves little to gain, and the logits' gradient is noisy. At the whole learning rate, or with the layers'
# outputs weighed as lightly as in DynaBERT, a spell can undo more than it makes up for.
RATE_SHARE, STATES_WEIGHT = 0.4, 18.0
_TICKS = 1000  # the schedule's steps, of equal time


def distil(model: Model, teacher: Runner, batches: Iterator[Batch], job: Job, seconds: float) -> Model:
    """Return a copy trained for `seconds`. The teacher gives its logits, then each layer's output."""

    def losses(student: Model) -> Iterator[Tensor]:
        return (_loss(student, teacher, batch, job) for batch in batches)

    return train_by_the_clock(model, losses, job, seconds, RATE_SHARE)


def train_by_the_clock(
    model: Model,
    losses_of: Callable[[Model], Iterator[Tensor]],
    job: Job,
    seconds: float,
    rate_share: float,
    most_steps: float = math.inf,
) -> Model:
    """Return a copy that has taken a step on each of its losses, until the time or the steps are used up."""
    student, options = model.copy(), replace(job.options, warmup_steps=0)
    freeze_tables(student, True)
    set_training(student.network, False)
    _take_shortcuts(student, True)
    optimiser, losses, start, steps = optimiser_for(student.network, job), losses_of(student), time.monotonic(), 0
    with progress((), "distillation", _TICKS) as bar:
        while (tick := int(_TICKS * max((time.monotonic() - start) / seconds, steps / most_steps))) < _TICKS:
            bar.update(tick - bar.n)
            optimiser.set_lr(rate_share * learning_rate(options, tick, _TICKS))
            loss, steps = next(losses), steps + 1
            loss.backward()
            take_step(optimiser, float(loss), "distillation", steps)
    freeze_tables(student, False)
    _take_shortcuts(student, False)
    return student


def _take_shortcuts(model: Model, wanted: bool) -> None:
    model.encoder.first_only = wanted and model.head.reads == "first"
    for block in model.encoder.layers:
        block.self_attn.folds = wanted


def _loss(student: Model, teacher: Runner, batch: Batch, job: Job) -> Tensor:
    outputs, states, packings = job.task.outputs, list[Tensor](), list[Packing]()
    taught = teacher(batch.inputs)
    with student.stack_arguments(record=states, packings=packings):
        logits = student.forward(batch.inputs)

    def softened(values: Sequence[Tensor]) -> list[Tensor]:
        return [v if o.kind == "regression" else v / TEMPERATURE for o, v in zip(outputs, values, strict=True)]

    targets = softened([paddle.to_tensor(values) for values in taught[: len(outputs)]])
    wanted = [
        paddle.to_tensor(theirs if len(theirs) == len(ours) else theirs[packing.origins_of(ours)])
        for ours, packing, theirs in zip(states[1:], packings[1:], taught[len(outputs) :], strict=True)
    ]
    read = Batch({"attention_mask": batch.read}, {})
    soft = TEMPERATURE**2 * distillation_loss(outputs, softened(logits), targets, read)
    return soft + hidden_loss(states[1:], wanted, STATES_WEIGHT / len(wanted))
