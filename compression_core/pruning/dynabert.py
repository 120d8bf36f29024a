"""DynaBERT: order the units by importance, then distil the original into several widths at once."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from fractions import Fraction

import paddle
from paddle import Tensor

from compression_core import team
from compression_core.batches import Batch
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.losses import distillation_loss, hidden_loss, self_labelled_loss, task_loss
from compression_core.models.model import Model, Weights, evaluation_mode, freeze_tables, set_training, weights_of
from compression_core.pruning.importance import measure_importance
from compression_core.pruning.lesson import read_pages
from compression_core.pruning.refit import refit
from compression_core.pruning.supernet import elastic
from compression_core.pruning.surgery import at_width, reorder, sub_model
from compression_core.terminal import progress, say
from compression_core.training import BestSoFar, train

IMPORTANCE_TOKENS, IMPORTANCE_EXAMPLES = 16_000, 64
REFIT_TOKENS = 24_000


@team.shared
def dynabert(teacher: Model, job: Job, judge: Judge) -> dict[Fraction, Model]:
    """Return a smaller model for each width, each with the weights at which it scored best on dev."""
    student, full = _supernet(teacher, job), teacher.shape
    best: dict[Fraction, BestSoFar[Weights]] = {width: BestSoFar() for width in job.options.widths}

    def losses(batch: Batch) -> Iterator[Tensor]:
        with paddle.no_grad(), evaluation_mode(teacher.network):
            taught, taught_states = _with_states(teacher, batch)
        for width in best:
            with elastic(student, width, full):
                logits, states = _with_states(student, batch)
            inner = hidden_loss(states, taught_states) * batch.density()
            yield distillation_loss(job.task.outputs, logits, taught, batch) + inner

    def evaluate(step: int) -> None:
        for width, holder in best.items():
            narrow = sub_model(student, width, full)
            score = 0.0
            if job.training_steps > job.options.save_steps:  # otherwise there is nothing to choose between
                score = judge(narrow, job.options.per_device_eval_batch_size).score
                say(f"dynabert: step {step}, width {width}, dev {job.metric} {score:.2f}")
            holder.offer(step, score, functools.partial(weights_of, narrow.network))

    freeze_tables(student, True)  # they lose nothing to pruning
    set_training(student.network, False)
    train(student.network, job, "dynabert", losses, evaluate, [*best.values()], beside=[teacher.network])
    freeze_tables(student, False)
    return {width: student.with_weights(at_width(full, width), holder.kept) for width, holder in best.items()}


def _supernet(teacher: Model, job: Job) -> Model:
    """Return the widest width, refitted, which gives distillation a start that a short run could not reach."""
    widest = sub_model(by_importance(teacher, job), job.options.widths[0])
    resumed = job.journal.recall(job.journal.checkpoint) is not None  # that has the refitted weights
    if team.told(resumed or widest.shape == teacher.shape):
        return widest
    sample = job.training_sample("refit", tokens=REFIT_TOKENS, least=IMPORTANCE_EXAMPLES)
    batches = job.fitting_batches(sample, 16)
    return refit(widest, teacher, read_pages(teacher, team.my_share(progress(batches, "refit"))))


def by_importance(model: Model, job: Job) -> Model:
    """Return the model reordered by importance on a bounded sample of training data."""
    sample = job.training_sample("importance", tokens=IMPORTANCE_TOKENS, least=IMPORTANCE_EXAMPLES)
    batches = job.fitting_batches(sample, 8)
    if job.task.splits.train.labelled:
        loss = functools.partial(task_loss, job.task)
    else:
        loss = functools.partial(self_labelled_loss, job.task.outputs)
    return reorder(model, measure_importance(model, progress(batches, "importance"), loss))


def _with_states(model: Model, batch: Batch) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    states: list[Tensor] = []
    with model.stack_arguments(record=states):
        return model.forward(batch.inputs), states
