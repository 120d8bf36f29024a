"""Distillation from a teacher that runs in ONNX Runtime, for as many steps as the plan has."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from compression_core.batches import Batch, Logits, Runner, length
from compression_core.distillation import distillation_loss, task_loss
from compression_core.models.model import Model
from compression_core.options import Options
from compression_core.outputs import TEMPERATURE
from compression_core.task import CORPUS
from slimline.console import progress
from slimline.data.augmentation import shuffled_groups
from slimline.data.task_data import TaskData
from slimline.machine import process_count
from slimline.search import constants
from slimline.search.plan import Plan
from slimline.training.loop import Objective
from slimline.training.schedules import Schedule, Snapshot, Step, learning_rates

PACING_STEPS = 7  # at a tenth of the learning rate; all but the first are timed, to set the number of steps
RETIMED_AT = 0.5  # of the planned steps
_POOL_ROWS = 1500
OVERRUN = 1.03  # times its planned seconds, at which the clock stops a training


@dataclass(frozen=True)
class TeacherBatch(Batch):
    logits: Sequence[np.ndarray] = ()
    states: Sequence[np.ndarray] = ()  # after each layer, as rows of real tokens


class Distillation(Objective):
    """A batch is learnt from its teacher's outputs, from its labels, or from both."""

    def __init__(
        self, model: Model, data: TaskData, trains_embeddings: bool = False, weightings: Sequence[np.ndarray] = ()
    ) -> None:
        super().__init__(model, data, trains_embeddings, weightings)
        self.trains_embeddings, self.weightings = trains_embeddings, weightings

    def losses(self, batch: Batch) -> list[Tensor]:
        if not isinstance(batch, TeacherBatch):
            return [task_loss(self.data.task, self.model.forward(batch.inputs), batch)]
        weight = constants.HIDDEN_WEIGHT / len(self.model.config.heads)
        given = self.model, self.data.task.outputs, batch, batch.logits, batch.states
        settings: dict[str, Any] = {"temperature": TEMPERATURE, "hidden_weight": weight, "weightings": self.weightings}
        return [distillation_loss(*given, **settings, label_loss=self.data.task.loss if batch.targets else None)]


def with_teacher(
    batches: Iterator[Batch], teacher: Runner, outputs: int, projection: np.ndarray | None, *, states: bool
) -> Iterator[TeacherBatch]:
    """Yield the batches with the teacher's `outputs` and, if wanted, its hidden `states` under any `projection`."""
    matrix = None if projection is None else paddle.to_tensor(projection)
    for batch in batches:
        results = teacher(batch.inputs)
        hidden = results[outputs:] if states else []
        if matrix is not None:
            hidden = [paddle.matmul(paddle.to_tensor(state), matrix).numpy() for state in hidden]
        yield TeacherBatch(**vars(batch), logits=results[:outputs], states=hidden)


def replayed(batches: Iterator[Batch], lags: Sequence[int]) -> Iterator[Batch]:
    """Yield each batch, and then those that came each of the `lags` before it."""
    kept: deque[Batch] = deque(maxlen=max(lags) + 1)
    for batch in batches:
        kept.appendleft(batch)
        yield from (kept[lag * len(kept) // (max(lags) + 1)] for lag in (0, *lags))


def interleaved(batches: Iterator[Batch], others: Iterator[Batch], count: int) -> Iterator[Batch]:
    """Yield each batch, and then `count` of the `others`."""
    for batch in batches:
        yield from (batch, *itertools.islice(others, count))


def labelled_batches(data: TaskData, stream: int) -> Iterator[Batch]:
    """Yield the training rows as they are, without end."""
    features, random = data.endless_features(stream), np.random.default_rng(data.options.seed)
    while True:
        pool = [*itertools.islice(features, _POOL_ROWS)]
        yield from map(data.signature.collate, shuffled_groups(pool, constants.STEP_TOKENS, random))


def supervised_batches(data: TaskData, index: Logits | None, stream: int) -> Iterator[Batch]:
    """Yield the task's supervised rows without end, with the original's `index` of any corpus.

    A row's features stay together and in order, since the loss may compare them.
    """
    rows, corpus = data.task.splits.supervised, {CORPUS: np.array([outputs[0] for outputs in index])} if index else {}
    assert rows is not None
    random = np.random.default_rng([data.options.seed, stream])
    order = (row for _ in itertools.count() for row in random.permutation(len(rows)))
    while True:
        features = data.task.evaluator.encode(rows.take(itertools.islice(order, _POOL_ROWS)))
        pool = [[*own] for _, own in itertools.groupby(features, lambda feature: feature.example)]
        pool.sort(key=lambda own: max(map(length, own)))
        numbers = np.cumsum([sum(map(length, own)) for own in pool]) // constants.STEP_TOKENS
        for number in random.permutation(np.unique(numbers)):
            batch = data.signature.collate([f for row in np.flatnonzero(numbers == number) for f in pool[row]])
            yield replace(batch, targets=batch.targets | corpus)


@dataclass
class PlannedSteps(Schedule):
    """Any batches, at `rate_factor` times the learning rate, for the steps that the plan has under `title`.

    If it has none, they are as many as fit in `seconds`, up to `most_batches`.
    """

    title: str
    options: Options
    batches: Iterator[Batch]
    rate_factor: float
    plan: Plan
    seconds: float
    most_batches: float
    clock: Callable[[], float]
    done: int = 0

    def steps(self, losses: Sequence[float], snapshot: Snapshot) -> Iterator[Step]:
        start, count = self.clock(), self.options.gradient_accumulation_steps * process_count()

        def step(rate: float) -> Step:
            self.done += 1
            return Step(
                self.done, self.rate_factor * rate, [*itertools.islice(self.batches, count)], [1 / count] * count
            )

        times = []
        for _ in range(PACING_STEPS):
            yield step(self.options.learning_rate / 10)
            times.append(self.clock())

        def fitting(since: int, first: float) -> int:
            """Return how many more steps fit, at the pace of the last `since`, which began at `first`."""
            now = self.clock()
            steps = (start + self.seconds / OVERRUN - now) * since / max(now - first, 1e-9)
            return max(int(min(steps, self.most_batches / count + PACING_STEPS - self.done)), 0)

        planned = self.plan.decide(f"{self.title}: steps", lambda: fitting(PACING_STEPS - 1, times[0]))
        rate_at, taken = learning_rates(replace(self.options, warmup_steps=0), planned), f"{self.title}: steps taken"
        deadline = math.inf if taken in self.plan.given else start + OVERRUN * self.seconds

        most = int(self.plan.given[taken]) if taken in self.plan.given else None

        def positions() -> Iterator[float]:
            """The rest of the schedule is stretched to the pace of its start, so that the rate ends where it should."""
            yield from range(early := int(RETIMED_AT * planned))
            rest = self.plan.decide(
                f"{self.title}: later steps", lambda: fitting(early, times[-1]) if early else planned
            )
            yield from np.linspace(early, planned, int(rest), endpoint=False).tolist()

        for position in progress(itertools.islice(positions(), most), self.title, planned):
            if self.clock() > deadline:
                break
            yield step(rate_at(position) * min(planned / constants.FULL_RATE_STEPS, 1) ** 0.5)
        self.plan.decide(taken, lambda: self.done - PACING_STEPS)
