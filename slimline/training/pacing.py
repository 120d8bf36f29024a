"""How many training steps and dev evaluations fit in the time that fine-tuning has."""

from __future__ import annotations

from dataclasses import dataclass

from compression_core.options import Options
from slimline.data.task_data import TaskData

BUDGET_SHARE = 0.5  # of what is left of `--time_budget` when fine-tuning starts
EVALUATION_SHARE = 0.15  # of fine-tuning's time, where that is too short for all the evaluations


@dataclass
class Pace:
    """Times are the run's elapsed seconds. It holds only numbers, so that a checkpoint can keep it."""

    start: float
    deadline: float
    step_seconds: float = 0.0
    evaluation_seconds: float = 0.0  # of the latest
    evaluations: int = 0

    @classmethod
    def within_budget(cls, options: Options, now: float) -> Pace | None:
        """Return None for a run that has no budget."""
        if not (options.compresses and "auto" in options.stages):
            return None
        return cls(now, now + BUDGET_SHARE * (options.budget_seconds - now))

    def last_step(self, data: TaskData, step: int, seconds: float, now: float) -> int:
        """Return the step to end at, now that `step` has taken `seconds`."""
        self.step_seconds += (seconds - self.step_seconds) / max(step - 1, 1)  # the mean, but for the slow first one
        closing = min(self.evaluation_seconds, (self.deadline - self.start) / 2)
        more = int((self.deadline - closing - now) / self.step_seconds)
        return min(data.training_steps, step + max(more, int(step < 2)))  # the first step's rate may be 0

    def may_evaluate(self, data: TaskData, step: int, last: int, now: float) -> bool:
        # Until one has been timed: a row's forward pass is about a third of its training.
        cost = self.evaluation_seconds or self.step_seconds * len(data.task.splits.dev) / data.step_rows / 3
        if step == last:  # without an earlier score there is nothing to choose between
            return self.evaluations > 0 or now + cost <= self.deadline
        to_come = (last - step) * self.step_seconds + (2 + (last - step) // data.options.save_steps) * cost
        return now + to_come <= self.deadline or (self.evaluations + 1) * cost <= EVALUATION_SHARE * (now - self.start)

    def evaluated(self, seconds: float) -> None:
        self.evaluation_seconds, self.evaluations = seconds, self.evaluations + 1
