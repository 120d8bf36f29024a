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
from compression_core.job import Job
from compression_core.losses import task_loss
from compression_core.models.model import Model
from compression_core.task import IGNORED, Feature, Row, Split
from compression_core.training import fit

HARD = "hard"
"""The field of a row, and the target of its feature, that says whether it is hard."""

_SCORED_ROWS, _BATCH_SIZE = 4096, 64


def regulariser(confidence: Tensor, hard: np.ndarray, margin: float, random: np.random.Generator) -> Tensor | float:
    """Return the mean by which an easy row fails to be `margin` more confident than a hard one drawn at random."""
    easy_rows, hard_rows = np.flatnonzero(~hard), np.flatnonzero(hard)
    if not (len(easy_rows) and len(hard_rows)):
        return 0.0
    pairs = easy_rows, random.choice(hard_rows, len(easy_rows))
    easier, harder = (paddle.gather(confidence, paddle.to_tensor(rows)) for rows in pairs)
    return functional.relu(margin - (easier - harder)).mean()


def regularised(job: Job, hard: np.ndarray, weight: float, margin: float) -> Job:
    """Return the job with the regulariser in its loss. `hard` has a flag for each training row."""
    task = job.task

    def loss(logits: Sequence[Tensor], batch: Batch) -> Tensor:
        random = np.random.default_rng([job.options.seed, batch.inputs["input_ids"].sum()])  # a resumed run's too
        confidence = functional.softmax(logits[0]).max(axis=-1)
        return task_loss(task, logits, batch) + weight * regulariser(confidence, batch.targets[HARD], margin, random)

    def encode(rows: Sequence[Row]) -> list[Feature]:
        return [replace(f, targets={**f.targets, HARD: rows[f.example][HARD]}) for f in task.evaluator.encode(rows)]

    evaluator: Any = copy.copy(task.evaluator)
    evaluator.encode = encode
    marked = with_training_rows(job, replace(task.splits.train, rows=_Marked(task.splits.train.rows, hard)))
    return replace(marked, task=replace(marked.task, loss=loss, evaluator=evaluator))


def with_training_rows(job: Job, split: Split) -> Job:
    return replace(job, task=replace(job.task, splits=replace(job.task.splits, train=split)))


def derive_difficulty(fresh: Callable[[int], Model], job: Job, folds: int, runs: int) -> np.ndarray:
    """Return whether each training row is hard: some model that was trained without it gets it wrong.

    `fresh` gives the model to train, for a seed.
    """
    hard = np.zeros(len(job.task.splits.train), bool)
    for run in range(runs):
        fold_of = np.random.default_rng([job.options.seed, run]).permutation(len(hard)) % folds
        for fold in range(folds):
            number = run * folds + fold + 1
            title, seed = f"difficulty {number}/{runs * folds}", (job.options.seed + number) % 2**32
            hard |= job.journal.once(title, functools.partial(_mistakes, fresh, seed, job, fold_of == fold, title))
    return hard


def _mistakes(fresh: Callable[[int], Model], seed: int, job: Job, held: np.ndarray, title: str) -> np.ndarray:
    """Return which of the rows that are `held` out a model gets wrong, when it is trained on the others."""
    train, name, wrong = job.task.splits.train, job.task.outputs[0].name, np.zeros_like(held)
    model, rest = fresh(seed), with_training_rows(job, train.subset(np.flatnonzero(~held).tolist()))
    fit(model, replace(rest, options=replace(job.options, seed=seed, dataloader_drop_last=False)), title)
    for rows in np.split(np.flatnonzero(held), range(_SCORED_ROWS, held.sum(), _SCORED_ROWS)):
        features = job.task.evaluator.encode(train.take(rows))
        answers = [logits.argmax() for (logits,) in job.signature.run(model, features, _BATCH_SIZE)]
        labels = np.array([feature.targets[name] for feature in features])
        wrong[rows] = (labels != answers) & (labels != IGNORED)
    return wrong


@dataclass(frozen=True)
class _Marked:
    rows: Any
    hard: np.ndarray

    def __len__(self) -> int:
        return len(self.hard)

    def __getitem__(self, index: int) -> Row:
        return {**self.rows[index], HARD: bool(self.hard[index])}
