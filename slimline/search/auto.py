"""The search for the fastest model within the floor, or with `--target_speedup` for the best that is fast enough.

1. Quantise the unpruned model, falling back towards float until it meets the floor.
2. Prune it towards the floor, by its sensitivity profile (`sensitivity.py`, `bisection.py`).
3. For a single-label classifier or a tagger, distil narrow students, and make a cascade (`cascading.py`).
   For any other task, distil and prune in turn.

It goes by modelled costs (`candidates/cost.py`), and reads the clock only through its plan (`plan.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from compression_core.cascade.options import CascadeOptions
from compression_core.models.source import Source
from compression_core.terminal import say
from slimline.export.exporter import ModelExporter
from slimline.methods.ptq import tolerated_error
from slimline.search import constants
from slimline.search.bisection import Bisection
from slimline.search.budget import Budget
from slimline.search.cascading import SWEEP_SHARE, CascadeSearch, can_cascade
from slimline.search.plan import Plan
from slimline.search.pretrained import pick_student, short_list
from slimline.search.results import finish, write_best
from slimline.search.steps import Steps
from slimline.search.timer import Timer
from slimline.search.trials import Trial, Trials
from slimline.search.unlabelled import hold_out
from slimline.selection.selector import Selector

MakeStudent = Callable[[Callable[[], float]], Trial | None]
"""A step that makes a student, given what tells it how long it may train for."""

NO_TIME = "no time was left for another model"
MOST_CASCADES = 3  # a saved one can miss the floor by rounding, where its estimate did not


class Search:
    def __init__(self, selector: Selector, exporter: ModelExporter, plan: Plan, student: Source | None) -> None:
        """`student` is the user's."""
        store, timer, self.plan, self.student = selector.store, Timer(selector), plan, student
        self.options, splits = store.options, store.data.task.splits
        self.trials = Trials(selector, timer, self.plan, exporter.model)
        test_share = store.scorer.share_of_first_run(len(splits.test) / len(splits.dev)) if splits.test else 0
        self.budget = Budget(timer, self.options.budget_seconds, test_share)
        affordable = len(splits.dev) * (
            constants.PROFILE_SHARE / 3 * self.budget.total / (timer.spent_on("scoring") + 1e-3)
        )
        text = hold_out(
            store, int(self.plan.decide("most rows to hold out", lambda: int(min(affordable, 1000)) // 100 * 100))
        )
        self.steps = Steps(self.trials, self.budget, exporter, text)
        picks = not self.options.student and exporter.model.source.folder is not None
        self.short_list = short_list(store.data.task, exporter.model.config.weights) if picks else {}
        self.wants_cascade = isinstance(self.options, CascadeOptions)
        self.is_supervised = bool(splits.supervised)
        self._written: Trial | None = None  # the model in best/

    def run(self) -> dict[str, Any]:
        """Search, and return the report. An interrupt leaves the best model so far."""
        try:
            reason = self._search()
            del self.steps  # and its memory
            return finish(self.trials, reason)
        except KeyboardInterrupt:
            say("interrupted; writing the best model so far")
            self.trials.store.journal.unfinished = True
            return write_best(self.trials, self.trials.best(), "the search was interrupted", final=False)

    def _search(self) -> str:
        """Return why it ends."""
        reason = self._quantize()
        if reason and not self.wants_cascade:
            return reason
        if reason and not any(trial.stage and self.trials.meets_goal(trial) for trial in self.trials.all):
            self.steps.unpruned = self._step(lambda: self.steps.quantize(None)) or self.steps.unpruned
        self.budget.estimate_rates(1 / (self.trials.original_speed.throughput * self.trials.store.scorer.mean_length))
        if self.wants_cascade or can_cascade(self.trials):
            self._search_cascades(prunes=not reason)
        else:
            self._distil_and_prune()
        if not reason and self.budget.available >= self.steps.pruning_seconds(self.steps.unpruned):
            return "no further step was likely to help"
        return reason or NO_TIME

    def _step(self, make: Callable[[], Trial | None]) -> Trial | None:
        """Take a step, say how its model did, and keep `best/` up to date."""
        trials = self.trials
        if (trial := trials.step(make)) and not trials.is_catching_up:
            say(trials.describe(trial))
            if any(map(trials.meets_goal, trials.all)) and (best := trials.best()) is not self._written:
                write_best(trials, best, "the search was still running", final=False)
                say(f"best/ is now {trials.title(best)}; {max(self.budget.left, 0):.0f} s are left")
                self._written = best
        return trial

    def _has_time(self, what: str, seconds: Callable[[], float], reserved: float = 0.0) -> bool:
        name = f"step {self.trials.steps_begun}: time for {what}"
        return bool(self.plan.decide(name, lambda: bool(seconds() <= self.budget.available - reserved)))

    # Quantising

    def _quantize(self) -> str:
        """Try static scales, dynamic ones, a third of the logit error, and float. Return "" if pruning may follow."""
        options, error = self.options, tolerated_error(self.steps.data)
        static, logit_error = options.activation_quantize_type != "abs_max", error if options.max_metric_drop else None
        while self._has_time("quantising", lambda: self.budget.trial_seconds(1) - self.budget.for_finishing / 2):
            trial = self._step(functools.partial(self.steps.quantize, logit_error, static=static))
            assert trial is not None and trial.spec is not None
            self.steps.unpruned, meets_goal = trial, self.trials.meets_goal(trial)
            if options.target_speedup:
                return "the unpruned model was fast enough" if meets_goal else ""
            if meets_goal:
                return "" if options.max_metric_drop else "the floor left no room for pruning"
            if trial.logit_error is None:
                return "even the unpruned float model was not within the floor"
            static = False
            if trial.candidate.drop.bound > 4 * options.max_metric_drop or logit_error != error:
                logit_error = None
            elif not trial.spec.has_static_scales:
                logit_error = trial.logit_error / 3
        if self.trials.all:
            return "INT8 lost too much, and there was no time for another try"
        return "scoring the original left no time to compress; give a longer --time_budget"

    def _prune_towards(self, base: Trial, aim: float, reserved: float = 0.0, *, finely: bool = False) -> None:
        """Prune `base` until a model is near that share of the allowed drop.

        The first may use the `reserved` seconds, and so may the second if the first misses.
        """

        def prune() -> Trial | None:
            bisection = Bisection(self.trials, base, aim, base is self.steps.unpruned)
            spare = reserved * (bisection.passed > 1 or len(bisection.tried) > 1)
            seconds = functools.partial(self.steps.pruning_seconds, base)
            if bisection.is_over or not self._has_time(f"pruning {base.name}", seconds, spare):
                return None
            least = constants.LAST_GAIN if finely else constants.MIN_GAIN
            config = bisection.next_config(self.steps.profile(base), least)
            return self.steps.prune(base, config) if config else None

        while self._step(prune):
            pass

    # Students and cascades

    def _search_cascades(self, *, prunes: bool) -> None:
        budget, unpruned = self.budget, self.steps.unpruned
        for_cascade = budget.trial_seconds(0.5) + self.wants_cascade * SWEEP_SHARE * budget.total
        if prunes:
            self._prune_towards(unpruned, constants.LAST_STAGE_AIM, (1 - constants.PRUNING_SHARE) * budget.available)
        students, sharing = self._students(for_cascade)
        for index, (keep_flops, make) in enumerate(students):
            overhead = self.steps.student_seconds(keep_flops)
            needed = functools.partial(max, 2 * overhead, constants.PRUNING_SHARE * budget.total)
            if index >= sharing and not self._has_time("a student", needed, for_cascade):
                break
            if index and any(
                self.trials.meets_goal(t) and t.cost < keep_flops * unpruned.cost for t in self.trials.all
            ):
                break
            for_others = (budget.available - for_cascade) * (1 - 1 / max(sharing - index, 1))
            self._train_student(make, overhead, for_cascade + for_others, prunes=prunes)
        if prunes:
            self._prune_towards(unpruned, constants.AIM, for_cascade * bool(sharing))
        search = functools.cache(lambda: CascadeSearch(self.trials))
        for attempt in range(MOST_CASCADES if len(self.trials.all) > 1 else 0):
            if (
                attempt
                and not self.wants_cascade
                and not self._has_time("a cascade", lambda: -budget.for_finishing / 2)
            ):
                return
            cascade = self._step(lambda: search().next_cascade())
            if cascade is None or self.trials.meets_goal(cascade):
                return

    def _students(self, reserved: float) -> tuple[list[tuple[float, MakeStudent]], int]:
        """Return each student's share of the FLOPs and its step, and how many of the first share the time.

        The others get what those leave, as they do when there is little text to train on.
        """
        steps, (small, medium) = self.steps, constants.STUDENT_FLOPS.values()
        students: list[tuple[float, MakeStudent]] = [(f, functools.partial(steps.student, f)) for f in (small, medium)]
        one = steps.student_seconds(small) + steps.pruning_seconds(steps.unpruned, small) / 2
        needed, available = (1, constants.SECOND_STUDENT), self.budget.available - reserved
        count = int(self.plan.decide("students", lambda: sum(bool(available > n * one) for n in needed)))
        if self.student or self._affords_pretrained(1 / 3):
            students.insert(0 if self.student else count, (medium, self._pretrained_student))
            count = max(count, 1) if self.student else count + 1
        return students, max(count, self.wants_cascade)

    def _train_student(self, make: MakeStudent, overhead: float, reserved: float, *, prunes: bool) -> None:
        """Distil a student, prune it, and with enough time distil that too. All but the training takes `overhead`."""
        steps, budget = self.steps, self.budget
        twice = prunes and make != self._pretrained_student  # which is short of training as it is
        twice = twice and self._has_time("two rounds", lambda: constants.SECOND_ROUND * overhead, reserved)
        share = constants.FIRST_ROUND_SHARE if twice else 1.0
        student = self._step(lambda: make(lambda: share * (budget.available - reserved - overhead)))
        if not (student and prunes):
            return
        self._prune_towards(student, constants.AIM, reserved + twice * (budget.available - reserved - overhead))
        latest = self.trials.all[-1]
        left = budget.available - reserved - budget.trial_seconds(steps.relative_cost(latest))
        if (
            twice
            and (again := self._step(lambda: steps.distil(latest, lambda: left)))
            and self.trials.meets_goal(again)
        ):
            self._prune_towards(again, constants.AIM, reserved)

    def _affords_pretrained(self, share: float) -> bool:
        """Tell whether that share of the time would train one of the short list for long enough to pay."""
        if not self.short_list:
            return False
        work = constants.PRETRAINED_TOKENS * min(self.short_list.values()) / self.trials.unpruned_model.config.weights
        seconds = functools.partial(self.budget.seconds, "distil", work / share)
        return self.steps.most_tokens >= constants.PRETRAINED_TOKENS and self._has_time("a pretrained student", seconds)

    def _pretrained_student(self, seconds: Callable[[], float]) -> Trial | None:
        original, text = self.trials.unpruned_model, self.trials.store.scorer.features
        source = self.student or (pick_student(original.source, text, self.short_list) if self.short_list else None)
        return self.steps.pretrained_student(source, seconds) if source else None

    # Distilling and pruning in turn

    def _distil_and_prune(self) -> None:
        steps, budget, first = self.steps, self.budget, self._first_student()
        has_student, reach = False, constants.SUPERVISED_NEAR_MISS if self.is_supervised else constants.NEAR_MISS
        is_ahead = first is not None and self.trials.meets_goal(first)
        if first and is_ahead:
            self._prune_towards(first, constants.AIM, budget.available / 2)
        elif first is not self._nearest_the_goal(reach):  # training a near miss further gains far more than this
            self._prune_towards(steps.unpruned, constants.AIM)
        if self.student and not first:
            self._try_pretrained()
        while (base := self._nearest_the_goal(reach)) is not steps.unpruned:
            cost = steps.relative_cost(base)
            # After the training: its trial and, under a floor, a pruned model.
            overhead = budget.trial_seconds(cost) + (0 if self.options.target_speedup else steps.pruning_seconds(base))

            def seconds(overhead: float = overhead) -> float:
                return budget.available / max(budget.available // (constants.SECOND_ROUND * overhead), 1) - overhead

            keep_flops = base.candidate.details["flops"] / steps.unpruned.candidate.details["flops"]
            narrows = keep_flops < 1.5 * max(constants.STUDENT_FLOPS.values()) and not (has_student or base.pretrained)
            if narrows and self._has_time("a student", functools.partial(steps.pruning_seconds, steps.unpruned, cost)):
                # So far down, a narrower model usually does better at the same cost.
                distilled, has_student = self._step(functools.partial(steps.student, keep_flops, seconds)), True
            else:
                distilled = self._step(functools.partial(steps.distil, base, seconds))
                gains = self.is_supervised and distilled and distilled.candidate.score > base.candidate.score
                if distilled is None or not (gains or distilled.divergence <= constants.AIM * base.divergence):
                    break
            if distilled and (self.options.target_speedup or self.trials.meets_goal(distilled)):
                self._prune_towards(distilled, constants.AIM, budget.available - overhead)
            else:
                reach = constants.NEAR_MISS
        if not is_ahead:
            self._prune_towards(steps.unpruned, constants.AIM, finely=True)
        # A student that is new to the task seldom meets the floor alone, so one of our choice gets only spare time.
        if not (first or self.student) and self._affords_pretrained(1 / 2):
            self._try_pretrained()

    def _try_pretrained(self) -> None:
        if student := self._step(lambda: self._pretrained_student(lambda: self.budget.available / 2)):
            self._prune_towards(student, constants.AIM, self.budget.available / 2)

    def _first_student(self) -> Trial | None:
        """Train a pretrained student first, if it has a start at the task and labels could show that it is as good."""
        task, budget = self.steps.data.task, self.budget
        has_start, can_gain = task.head.projection or task.students, self.is_supervised or task.students
        may_pick = can_gain and task.splits.dev.labelled and self.short_list
        if not (has_start and (self.student or (may_pick and self._has_time("a student", lambda: budget.total / 10)))):
            return None
        return self._step(functools.partial(self._pretrained_student, self._first_student_seconds))

    def _first_student_seconds(self) -> float:
        """Return how long the first student may train, which leaves time to prune the original should it miss."""
        spare = self.budget.available - 1.5 * self.steps.pruning_seconds(self.steps.unpruned)
        return max(min(spare, constants.FIRST_STUDENT_SHARE * self.budget.available), self.budget.available / 3)

    def _nearest_the_goal(self, reach: float) -> Trial:
        """Return the model to distil: the fastest that is within `reach` times the floor, or the best for a target."""
        if self.options.target_speedup:
            fast = [*filter(self.trials.meets_goal, self.trials.all)] or [self.trials.best()]
            return min(fast, key=lambda trial: trial.divergence)
        most = reach * self.options.max_metric_drop
        near = [trial for trial in self.trials.all if trial.stage and trial.candidate.drop.bound <= most]

        def place(trial: Trial) -> tuple[float, float]:
            """Supervised rows take a model away from the original, so its divergence then says little."""
            return round(trial.cost, 3), trial.candidate.drop.bound if self.is_supervised else trial.divergence

        return min(near, key=place, default=self.steps.unpruned)
