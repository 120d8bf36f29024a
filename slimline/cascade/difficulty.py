"""CascadeBERT's difficulty-aware regulariser, and finding out which training rows are hard."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from compression_core.batches import Batch
from compression_core.distillation import task_loss
from compression_core.models.model import Model
from compression_core.task import IGNORED, Feature, Row
from slimline.data.task_data import TaskData
from slimline.storage.journal import Journal
from slimline.training.loop import TaskLoss, train
from slimline.training.schedules import FixedSteps

HARD = "hard"
"""The field of a row, and the target of its feature, that says whether it is hard."""

_SCORED_ROWS, _BATCH_SIZE = 4096, 64


def regularizer(confidence: Tensor, hard: np.ndarray, margin: float, random: np.random.Generator) -> Tensor | float:
    """Return the mean by which an easy row fails to be `margin` more confident than a hard one drawn at random."""
    easy_rows, hard_rows = np.flatnonzero(~hard), np.flatnonzero(hard)
    if not (len(easy_rows) and len(hard_rows)):
        return 0.0
    pairs = easy_rows, random.choice(hard_rows, len(easy_rows))
    easier, harder = (paddle.gather(confidence, paddle.to_tensor(rows)) for rows in pairs)
    return functional.relu(margin - (easier - harder)).mean()


def regularized(data: TaskData, hard: np.ndarray, weight: float, margin: float) -> TaskData:
    """Return the data with the regulariser in its loss. `hard` has a flag for each training row."""
    task = data.task

    def loss(logits: Sequence[Tensor], batch: Batch) -> Tensor:
        random = np.random.default_rng([data.options.seed, batch.inputs["input_ids"].sum()])  # a resumed run's too
        confidence = functional.softmax(logits[0]).max(axis=-1)
        return task_loss(task, logits, batch) + weight * regularizer(confidence, batch.targets[HARD], margin, random)

    def encode(rows: Sequence[Row]) -> list[Feature]:
        return [replace(f, targets={**f.targets, HARD: rows[f.example][HARD]}) for f in task.evaluator.encode(rows)]

    evaluator: Any = copy.copy(task.evaluator)
    evaluator.encode = encode
    marked = data.with_splits(train=replace(task.splits.train, rows=_Marked(task.splits.train.rows, hard)))
    return replace(marked, task=replace(marked.task, loss=loss, evaluator=evaluator))


def derive_difficulty(
    new_model: Callable[[int], Model], data: TaskData, journal: Journal, folds: int, runs: int
) -> np.ndarray:
    """Return whether each training row is hard: some model that was trained without it gets it wrong.

    `new_model` gives the model to train, for a seed.
    """
    hard = np.zeros(len(data.task.splits.train), bool)
    for run in range(runs):
        fold_of = np.random.default_rng([data.options.seed, run]).permutation(len(hard)) % folds
        for fold in range(folds):
            number = run * folds + fold + 1
            title, seed = f"difficulty {number}/{runs * folds}", (data.options.seed + number) % 2**32
            hard |= journal.once(
                title, functools.partial(_mistakes, new_model, seed, data, journal, fold_of == fold, title)
            )
    return hard


def _mistakes(
    new_model: Callable[[int], Model], seed: int, data: TaskData, journal: Journal, held_out: np.ndarray, title: str
) -> np.ndarray:
    """Return which of the `held_out` rows a model gets wrong, when it is trained on the others."""
    split, name, wrong = data.task.splits.train, data.task.outputs[0].name, np.zeros_like(held_out)
    model, rest = new_model(seed), data.with_splits(train=split.subset(np.flatnonzero(~held_out).tolist()))
    rest = replace(rest, options=replace(data.options, seed=seed, dataloader_drop_last=False))
    train(TaskLoss(model, rest), FixedSteps(title, rest, journal))
    for rows in np.split(np.flatnonzero(held_out), range(_SCORED_ROWS, held_out.sum(), _SCORED_ROWS)):
        features = data.task.evaluator.encode(split.take(rows))
        predictions = [logits.argmax() for (logits,) in data.signature.run(model, features, _BATCH_SIZE)]
        labels = np.array([feature.targets[name] for feature in features])
        wrong[rows] = (labels != predictions) & (labels != IGNORED)
    return wrong


@dataclass(frozen=True)
class _Marked:
    """Training rows, each with its `HARD` field."""

    rows: Any
    hard: np.ndarray

    def __len__(self) -> int:
        return len(self.hard)

    def __getitem__(self, index: int) -> Row:
        return {**self.rows[index], HARD: bool(self.hard[index])}
