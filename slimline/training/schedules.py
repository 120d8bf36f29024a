"""Schedules: the batches and the learning rate of each training step."""

from __future__ import annotations

import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from compression_core.batches import Batch
from compression_core.options import Options
from compression_core.terminal import say, warn
from slimline.console import progress
from slimline.data.task_data import TaskData
from slimline.storage.journal import Journal
from slimline.training.pacing import Pace

Snapshot = Callable[..., Iterator[Any]]


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    learning_rate: float
    batches: Sequence[Batch]
    shares: Sequence[float]  # of each batch in the step's loss


class Schedule(ABC):
    title: str

    @abstractmethod
    def steps(self, losses: Sequence[float], snapshot: Snapshot) -> Iterator[Step]:
        """Yield the steps. `losses` grows by each one's loss, and `snapshot` gives what a checkpoint must keep."""

    def resume(self) -> list[Any] | None:
        """Go on from an earlier try's checkpoint, if there is one, and return its snapshot."""
        return None


def learning_rates(options: Options, steps: int) -> Callable[[float], float]:
    """Return the learning rate as a function of the step, counted from 0, by PaddleNLP's schedulers."""
    from paddlenlp.trainer.trainer_utils import get_scheduler  # only now, because it takes seconds to import

    warmup = options.warmup_steps or math.floor(round(options.warmup_ratio * steps, 6))
    settings = options.num_cycles, options.lr_end, options.power
    # The polynomial scheduler divides by the steps after the warm-up.
    scheduler = get_scheduler(
        options.lr_scheduler_type, options.learning_rate, warmup, max(steps, warmup + 1), *settings
    )
    return lambda step: options.learning_rate * scheduler.lr_lambda(step)


class BestSoFar:
    """What was at hand at the best score. Of equal scores the later wins, having been trained longer."""

    kept: Any

    def __init__(self) -> None:
        self.score, self.step = -math.inf, 0

    def offer(self, step: int, score: float, snapshot: Callable[[], Any]) -> None:
        if score >= self.score or not hasattr(self, "kept"):
            self.score, self.step, self.kept = max(self.score, score), step, snapshot()


@dataclass
class FixedSteps(Schedule):
    """The training rows, for `--max_steps` or `--num_train_epochs`.

    `evaluate` gets the step's number every `save_steps` steps, and after the last. A checkpoint follows, which also has
    the attributes of the objects in `state`. A `pace` leaves out the steps and evaluations that it has no time for.
    """

    title: str
    data: TaskData
    journal: Journal = field(default_factory=Journal)
    evaluate: Callable[[int], None] = lambda step: None
    state: Sequence[object] = ()
    pace: Pace | None = None

    def __post_init__(self) -> None:
        self.done, self.last = 0, self.data.training_steps
        self.state = [*self.state, self.pace] if self.pace else self.state

    def resume(self) -> list[Any] | None:
        if not (checkpoint := self.journal.recall(self.journal.checkpoint)):
            return None
        self.done, self.last, attributes, *snapshot = checkpoint
        for holder, values in zip(self.state, attributes, strict=True):
            vars(holder).update(values)
        say(f"{self.title}: resuming after step {self.done} of {self.last}")
        return snapshot

    def steps(self, losses: Sequence[float], snapshot: Snapshot) -> Iterator[Step]:
        data, options, planned, pace = self.data, self.data.options, self.data.training_steps, self.pace
        rate_at, stream = learning_rates(options, planned), data.training_batches(self.done)
        logged_steps, logged_at = 0, time.perf_counter()
        with progress((), self.title, self.last - self.done) as bar:
            while self.done < self.last:
                start, batches, rate = time.perf_counter(), next(stream), rate_at(self.done * planned / self.last)
                rows = [len(batch.lengths) for batch in batches]
                self.done += 1
                yield Step(self.done, rate, batches, [count / sum(rows) for count in rows])
                if pace:
                    self.last = pace.last_step(data, self.done, time.perf_counter() - start, self.journal.elapsed)
                bar.total = bar.n + 1 + self.last - self.done
                bar.update()
                if self.done % options.logging_steps == 0:
                    self._log(rate, losses[logged_steps:], time.perf_counter() - logged_at)
                    logged_steps, logged_at = len(losses), time.perf_counter()
                if self.done % options.save_steps == 0 or self.done == self.last:
                    if not pace or pace.may_evaluate(data, self.done, self.last, self.journal.elapsed):
                        self.evaluate(self.done)
                    own = [self.done, self.last, [*map(vars, self.state)]]
                    parts = itertools.chain(own, snapshot(resumable=self.done < self.last))
                    self.journal.keep(self.journal.checkpoint, parts)
        if self.last < planned:
            asked = (
                f"--max_steps {planned}"
                if options.max_steps > 0
                else f"--num_train_epochs {options.num_train_epochs:g}"
            )
            warn(
                f"{self.title} ended after {self.last:,} of the {planned:,} steps of {asked}, which do not fit in half "
                f"of --time_budget {options.time_budget}; give a longer one, or fine-tune first with --do_train alone"
            )

    def _log(self, rate: float, losses: Sequence[float], seconds: float) -> None:
        epoch, batch = divmod(self.done - 1, self.data.steps_per_epoch)
        say(
            f"{self.title}: step {self.done}/{self.last}, epoch {epoch + 1}, batch {batch + 1}, "
            f"learning rate {rate:.2e}, loss {np.mean(losses):.4f}, {len(losses) / seconds:.2f} steps/s"
        )
