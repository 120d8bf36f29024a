"""Distillation by the clock, from a teacher that runs in ONNX Runtime."""

from __future__ import annotations

import functools
import gc
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import paddle
from paddle import Tensor

from compression_core import team
from compression_core.batches import Batch, Runner
from compression_core.export.onnx_files import OnnxGraph
from compression_core.job import Job
from compression_core.losses import distillation_loss, hidden_loss
from compression_core.machine import fair_threads
from compression_core.models.framework import on_device, training_device
from compression_core.models.model import Model, freeze_tables, set_training
from compression_core.models.packing import Packing
from compression_core.optimiser import Optimiser
from compression_core.pruning.curvature import TEMPERATURE
from compression_core.schedule import learning_rate
from compression_core.terminal import progress

STEP_TOKENS = 1000
# A refit leaves little to gain, and the logits' gradient is noisy. At the whole learning rate, or with the layers'
# outputs weighed as lightly as in DynaBERT, a spell can undo more than it makes up for.
RATE_SHARE, STATES_WEIGHT = 0.4, 18.0
_TICKS = 1000  # the schedule's steps, of equal time


@team.shared
def distil(model: Model, job: Job, teacher: OnnxGraph, batches: Iterator[Batch], seconds: float) -> Model:
    """Train the model for `seconds`, and return it. The teacher gives its logits, then each layer's output."""
    losses = functools.partial(_losses, open_teacher(teacher, job), job)
    return train_by_the_clock(model, job, batches, losses, seconds, RATE_SHARE)


def open_teacher(graph: OnnxGraph, job: Job) -> Runner:
    return team.told(graph).runner(fair_threads(job.options.thread_count))


def train_by_the_clock(
    student: Model,
    job: Job,
    lessons: Iterator[Batch],
    losses: Callable[[Model, Batch], list[Tensor]],
    seconds: float,
    rate_share: float,
    most_lessons: float = math.inf,
) -> Model:
    """Train the model itself until the time or the lessons are used up. The first process hands them out."""
    options = replace(job.options, warmup_steps=0)
    freeze_tables(student, True)
    set_training(student.network, False)
    _take_shortcuts(student, True)
    count, start = options.gradient_accumulation_steps * team.size(), time.monotonic()

    def next_step(done: int) -> tuple[int, list[Batch]]:
        tick = int(_TICKS * max((time.monotonic() - start) / seconds, done * count / most_lessons))
        return tick, [*itertools.islice(lessons, count)] if tick < _TICKS else []

    with on_device(training_device(options), student.network), progress((), "distillation", _TICKS) as bar:
        optimiser = Optimiser(student.network, options, "distillation")
        for done in itertools.count():
            tick, drawn = team.told(next_step(done) if team.leads() else (0, []))
            if not drawn:
                break
            bar.update(tick - bar.n)
            for lesson in team.my_share(drawn):
                for loss in optimiser.in_precision(losses, student, lesson):
                    optimiser.learn(loss, 1 / count)
            optimiser.step(rate_share * learning_rate(options, tick, _TICKS), done + 1)
    optimiser.report_skipped_steps()
    del optimiser
    gc.collect()  # Paddle's optimiser refers to itself, and would keep twice the model's size in moments
    freeze_tables(student, False)
    _take_shortcuts(student, False)
    return student


def _take_shortcuts(model: Model, wanted: bool) -> None:
    model.encoder.first_only = wanted and model.head.reads == "first"
    for block in model.encoder.layers:
        block.self_attn.folds = wanted


def _losses(teacher: Runner, job: Job, student: Model, batch: Batch) -> list[Tensor]:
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
    return [soft + hidden_loss(states[1:], wanted, STATES_WEIGHT / len(wanted))]
