"""A cascade's first stage: every layer pruned to a few units, reconstructed, and then trained for a given time.

At the same speed, a model that is thin throughout keeps more of what the original knows than its lowest layers do.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from compression_core.batches import Batch, length
from compression_core.models.model import Model
from compression_core.outputs import TEMPERATURE
from compression_core.pruning.flops import allocate
from compression_core.pruning.pruner import Pruner
from slimline.data.augmentation import AugmentedText, by_length
from slimline.data.task_data import TaskData
from slimline.export.onnx_files import OnnxGraph
from slimline.search.distillation import STEP_TOKENS, Distillation
from slimline.training.loop import train
from slimline.training.schedules import FixedTime

FIRST_STAGE_FLOPS = 0.08  # as a share of the original's
FIRST_STAGE_COST = 0.15  # about its share of the inference time, since the norms and residual sums stay
RATE_FACTOR = 2.0
LABELLED_EPOCHS, MAX_EPOCHS, MIN_STEPS = 2, 10, 200
DISTIL_EVERY = 4  # steps, while there are labels to learn from
_POOL_ROWS = 1500


def prune_first_stage(pruner: Pruner) -> Model:
    """Units that see only the [CLS] token are nearly free in a batch, but not at batch 1 or in training."""
    config, flops = pruner.model.config, replace(pruner.flops, mean_length=min(pruner.flops.mean_length, 4))
    costs = {sublayer: flops.of_unit(sublayer, config) for sublayer in pruner.orders}
    least = 3 * max(costs.values())  # without a head or two, nothing reaches the [CLS] token
    return pruner.prune(allocate(pruner.orders, costs, max(FIRST_STAGE_FLOPS * flops.total(config), least)))


def train_first_stage(
    model: Model, data: TaskData, teacher: OnnxGraph, text: AugmentedText, seconds: float, clock: Callable[[], float]
) -> None:
    """Train the model in place for at most `seconds`, on the teacher's logits for augmented text and on the labels.

    The teacher costs as much as the student does, and on unchanged training rows it would only repeat their labels.
    """
    task, sample = data.task, list(itertools.islice(data.endless_features(), 200))
    labelled = task.splits.dev.labelled and task.outputs[0].name in sample[0].targets
    epoch_steps = len(task.splits.train) * sum(map(length, sample)) / len(sample) / STEP_TOKENS

    def batches() -> Iterator[Batch]:
        with_labels = _labelled_batches(data, LABELLED_EPOCHS * len(task.splits.train) * labelled)
        for batch in text.batches(STEP_TOKENS):
            yield batch
            yield from itertools.islice(with_labels, DISTIL_EVERY - 1)

    most = max(MAX_EPOCHS * epoch_steps, MIN_STEPS)
    schedule = FixedTime("distillation", data.options, batches(), seconds, RATE_FACTOR, most, clock)
    train(Distillation(model, data, teacher, 0.0, 1 / TEMPERATURE), schedule)


def _labelled_batches(data: TaskData, rows: int) -> Iterator[Batch]:
    features, random = itertools.islice(data.endless_features(), rows), np.random.default_rng(data.options.seed)
    while pool := list(itertools.islice(features, _POOL_ROWS)):
        groups = by_length(pool, STEP_TOKENS)
        yield from (data.signature.collate(groups[index]) for index in random.permutation(len(groups)))
