"""A cascade's first stage: a sliver of every layer, refitted, and then trained by the clock.

For its time, a model that is thin throughout keeps more of what the original knows than its lowest layers do.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import paddle
from paddle import Tensor

from compression_core import team
from compression_core.batches import Batch, length
from compression_core.export.onnx_files import OnnxGraph
from compression_core.job import Job
from compression_core.losses import distillation_loss, task_loss
from compression_core.models.families import WORD_TABLE
from compression_core.models.model import Model, views_of
from compression_core.pruning.budget import allot
from compression_core.pruning.curvature import TEMPERATURE
from compression_core.pruning.rewording import Rewording
from compression_core.pruning.text import Text, by_length
from compression_core.pruning.uneven import Pruner
from compression_core.search.distillation import STEP_TOKENS, open_teacher, train_by_the_clock

OPERATIONS = 0.08  # its share of the original's
WORK = 0.15  # and about its share of the time, since the norms and sums stay
RATE_SHARE = 2.0
LABELLED_EPOCHS, MOST_EPOCHS, LEAST_STEPS = 2, 10, 200
TAUGHT_EVERY = 4  # steps, while there are labels to learn from
_POOL_ROWS = 1500


def smallest(pruner: Pruner) -> Model:
    """Units that see only the first token are nearly free in a batch, but not at batch 1 or in training."""
    shape, traffic = pruner.model.shape, replace(pruner.traffic, mean_length=min(pruner.traffic.mean_length, 4))
    costs = {place: traffic.unit_cost(place, shape) for place in pruner.ladders}
    least = 3 * max(costs.values())  # without a head or two, nothing reaches the first token
    return pruner.prune(allot(pruner.ladders, costs, max(OPERATIONS * traffic.operations(shape), least)))


@team.shared
def teach(model: Model, job: Job, teacher: OnnxGraph, text: Text, seconds: float) -> Model:
    """Train the model for at most `seconds`, on the teacher's answers to reworded text and on the labels.

    The teacher costs as much as the student does, and on unchanged training rows it would only repeat their labels.
    """
    task, sample = job.task, list(itertools.islice(job.endless_features(), 200))
    labelled = task.splits.dev.labelled and task.outputs[0].name in sample[0].targets
    epoch_steps = len(task.splits.train) * sum(map(length, sample)) / len(sample) / STEP_TOKENS
    runner = open_teacher(teacher, job)

    def lessons() -> Iterator[Batch]:
        known = _labelled_batches(job, LABELLED_EPOCHS * len(task.splits.train) * labelled)
        tables = (table for name, table in views_of(model.network).items() if name.endswith(WORD_TABLE))
        for batch in text.batches(STEP_TOKENS, next(map(Rewording, tables), None)):
            yield batch
            yield from itertools.islice(known, TAUGHT_EVERY - 1)

    def losses(student: Model, batch: Batch) -> list[Tensor]:
        if batch.targets:
            return [task_loss(task, student.forward(batch.inputs), batch)]
        softened = [paddle.to_tensor(runner(batch.inputs)[0] / TEMPERATURE)]
        (logits,) = student.forward(batch.inputs)
        read = Batch({"attention_mask": batch.read}, {})
        return [TEMPERATURE * distillation_loss(task.outputs, [logits / TEMPERATURE], softened, read)]

    most = max(MOST_EPOCHS * epoch_steps, LEAST_STEPS)
    return train_by_the_clock(model, job, lessons(), losses, seconds, RATE_SHARE, most)


def _labelled_batches(job: Job, rows: int) -> Iterator[Batch]:
    features, random = itertools.islice(job.endless_features(), rows), np.random.default_rng(job.options.seed)
    while pool := list(itertools.islice(features, _POOL_ROWS)):
        groups = by_length(pool, STEP_TOKENS)
        yield from (job.signature.collate(groups[index]) for index in random.permutation(len(groups)))
