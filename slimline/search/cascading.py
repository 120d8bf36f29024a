"""The search for a single-label classifier or a tagger, which ends in a cascade of two models.

1. Prune without distillation, until it is roughly known how much the floor allows.
2. Make a very small first stage, and train it for most of the time that is left (`first_stage.py`).
3. Estimate the speed and the drop of each threshold, with each model so far as the last stage.
4. Prune another last stage if that should be faster, and save the best cascade.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from compression_core.batches import length
from compression_core.cascade.options import CascadeOptions
from compression_core.models.model import Model
from compression_core.pruning.pruner import Pruner
from compression_core.quantization.spec import QuantizationSpec
from compression_core.terminal import say
from slimline.candidates.store import CandidateStore
from slimline.cascade.assembly import Cascade, Stage
from slimline.cascade.stages import can_route
from slimline.cascade.sweep import OperatingPoint, Sweep
from slimline.evaluation.divergence import divergence
from slimline.export.exporter import ModelExporter
from slimline.methods.prune import pruning_batches
from slimline.search.auto import AIM, MIN_GAIN, Search
from slimline.search.first_stage import FIRST_STAGE_COST, prune_first_stage, train_first_stage
from slimline.search.trials import Trial
from slimline.selection.selector import Selector

MIN_IMPROVEMENT = 1.04  # the speed-up of the cascade for which another last stage is made
# A probe is pruned past the floor, to this many times the allowed divergence. No later model learns from a late one.
EARLY_PROBE, LATE_PROBE = 3, 1.5
EARLY_PROBE_TIME = 0.15  # the most that it may take of the time left
TARGET_MARGIN = 1.08  # by which a cascade's estimated speed must pass `--target_speedup`
MAX_WINDOWS = 1.1  # for a mean row; the sweep cannot score a row whose windows exit at different stages
TIMING_SHARE = 0.02  # of the budget, for timing the sweep, and again for timing the best model


def make_search(store: CandidateStore, selector: Selector, model: Model) -> Search:
    """A cascade's threshold is chosen from the scores of single rows, which a user's own score does not give."""
    tallies, windows = store.original.evaluation.tallies, len(store.scorer.features)
    cascades = can_route(store.data.task) and tallies is not None and windows <= MAX_WINDOWS * len(tallies)
    return (CascadeSearch if cascades else Search)(store, selector, model)


@dataclass(frozen=True)
class _Estimate:
    """What a cascade should give with one last stage at one threshold, worked out without building it."""

    last: Trial
    point: OperatingPoint
    speedup: float
    divergence: float  # of the rows that reach the last stage, as a mean over all the rows
    expected_drop: float
    score: float

    def is_safer_than(self, missed: _Estimate) -> bool:
        return self.score > missed.score or self.expected_drop < AIM * missed.expected_drop


class CascadeSearch(Search):
    """For `auto` a cascade is one more candidate. Where the cascade command has `requested` one, it is the result."""

    first: Trial  # the first stage
    sweep: Sweep  # of its thresholds

    def __init__(self, store: CandidateStore, selector: Selector, model: Model) -> None:
        super().__init__(store, selector, model)
        self.requested = self.options if isinstance(self.options, CascadeOptions) else None
        self.cascades: dict[Trial, tuple[Cascade, dict[str, Any]]] = {}  # each with its section of the report
        self.why_no_pruning = ""
        self.lengths = np.array([*map(length, store.scorer.features)])

    def _start(self, exporter: ModelExporter) -> str:
        """A requested cascade is made even where the plain search would end, if need be on the float model."""
        self.why_no_pruning = super()._start(exporter)
        if not (self.requested and self.why_no_pruning):
            return self.why_no_pruning
        trials = self.trials
        if not any(t.as_stage and (t.logit_error is None or trials.meets_goal(t)) for t in trials.all):
            self.logit_error = None
            self.unpruned = self._announce(trials.add(exporter, QuantizationSpec(), None, "float graph"))
        self._prepare_for_pruning(exporter)
        return ""

    def _search(self) -> str:
        fast_enough = self.options.target_speedup and self.trials.meets_goal(self.unpruned)
        if fast_enough and not self.requested:
            return super()._search()
        resumed = next((trial for trial in self.trials.all if trial.for_cascade), None)
        if not (self.why_no_pruning or fast_enough) and self._profile(self.unpruned) and not resumed:
            self._prune_roughly()
        if not (resumed or self.requested or self._cascade_is_promising()):
            return super()._search()
        self.first = resumed or self._make_first_stage()
        self._save_state()
        scorer, original, early = self.store.scorer, self.store.original.evaluation, _stage(self.first).evaluation
        self.sweep = Sweep(scorer, original, [early], self.options.seed, self._ignored_ids())
        while self._prune_last_stage():
            pass
        self._add_cascade()
        return self.why_no_pruning or self._out_of_time_or("the first stage had seen all its text")

    def _finish(self, reason: str) -> dict[str, Any]:
        self.profiled = None
        if (best := self.trials.best()) in self.cascades:
            cascade, section = self.cascades[best]
            last_speed = best.stages[-1].relative_speed * self.trials.original_speed
            original, seconds = self.trials.selector.original, TIMING_SHARE * self.budget.total
            self.cascades[best] = cascade, cascade.with_timings(section, best.candidate, original, last_speed, seconds)
            self.final_seconds += self.export_seconds
        return super()._finish(reason)

    def _write_best(self, best: Trial, reason: str, *, final: bool) -> dict[str, Any]:
        sections = self.trials.selector.sections
        sections.pop("cascade", None)
        if best in self.cascades:
            sections["cascade"] = self.cascades[best][1]
            if latencies := sections["cascade"].get("batch_1_ms"):
                own, last, original = (latencies[name]["mean"] for name in ("cascade", "last_stage", "original"))
                self.trials.correct_latencies(best, own / original, last / original)
        return super()._write_best(best, reason, final=final)

    # Pruning last stages

    def _prune_roughly(self) -> None:
        """Prune until a model is fast enough, or is near the floor, or a probe has missed it.

        This takes half of the available time at most, since the rest is worth more to the first stage.
        """
        self.budget.reserved = max(self.budget.available, 0) / 2
        if self.options.target_speedup:
            self._prune_to_target()
        else:
            while self._prune_unless_near_floor():
                if self._probe(EARLY_PROBE, EARLY_PROBE_TIME) and not self.trials.meets_goal(self.trials.all[-1]):
                    break
        self.budget.reserved = 0

    def _probe(self, overshoot: float, time_share: float = 1) -> bool:
        """Prune to `overshoot` times the allowed divergence, if no model has missed and that share of the time will do.

        A few borderline dev rows change under any pruning, so light pruning alone overestimates the drop.
        """
        if not (source := self._profile(self.unpruned)):
            return False
        earlier = self.trials.pruned_from(source.trial)
        if not (earlier and all(map(self.trials.meets_goal, earlier))):
            return False
        gain = self._gain_at(source, overshoot * self.trials.max_divergence)
        in_time = self._pruning_seconds(source) + self.budget.trial_seconds < time_share * self.budget.left
        if not (in_time and gain > MIN_GAIN * max(trial.gain for trial in earlier)):
            return False
        self._prune(source, self._config_for(source, gain))
        return True

    def _prune_last_stage(self) -> bool:
        """Prune the last stage that best shares the allowed drop with the early exits, if it should beat those at hand.

        If none should, the time that was kept for it goes to a probe.
        """
        source, trials = self.profiled, self.trials
        if source is None or self.options.target_speedup or not (earlier := trials.pruned_from(source.trial)):
            return False
        if (
            self._pruning_seconds(source) + self.budget.trial_seconds + self._cascade_seconds / 2
            > self.budget.available
        ):
            return False
        # At each threshold, extrapolate from the latest pruned model to the one that would use up the allowed drop.
        latest, choices = earlier[-1], []
        for estimate in self._estimates(latest):
            room = self.options.max_metric_drop - trials.drop_at(0) - estimate.point.expected_drop
            if room <= 0 or not estimate.divergence:
                continue
            allowed = latest.divergence * room / (trials.drop_at(estimate.divergence) - trials.drop_at(0))
            gain = self._gain_at(source, AIM * min(allowed, trials.max_joined_divergence))
            choices.append((self._speedup(estimate.point, latest.speedup / latest.gain * gain), gain))
        speedup, gain = max(choices, default=(0, 1))
        tried = 1, *(trial.gain for trial in earlier)
        is_repeat = any(1 / MIN_IMPROVEMENT < gain / other < MIN_IMPROVEMENT for other in tried)
        if is_repeat or speedup <= MIN_IMPROVEMENT * self._ranked_estimates()[0].speedup:
            return self._probe(LATE_PROBE)
        self._prune(source, self._config_for(source, gain))
        return True

    # The first stage

    @property
    def _cascade_seconds(self) -> float:
        """What a cascade adds to the end of the run: a second export, and two timings."""
        return self.export_seconds + 2 * TIMING_SHARE * self.budget.total

    def _training_seconds(self) -> float:
        """Return the time for training the first stage, less that for making it, a last stage or two, and the end."""
        one_model = self.budget.trial_seconds + (self._pruning_seconds(self.profiled) if self.profiled else 0)
        left = self.budget.available - one_model / 2 - self._cascade_seconds
        return left - (2 if left > 20 * one_model else 1) * one_model

    def _cascade_is_promising(self) -> bool:
        """Tell whether a first stage can be made in time, and would be far faster than the best model so far."""
        gain, needed = self._cost(self.trials.best()) / FIRST_STAGE_COST, 1 if self.options.target_speedup else 2
        return bool(self.profiled) and self._training_seconds() > 0 and gain > needed

    def _make_first_stage(self) -> Trial:
        with self.stopwatch("prune"):
            if self.profiled:
                pruner = self.profiled.profile.pruner
            else:
                batches = pruning_batches(self.data, self.text.sample(2000, 16))
                pruner = Pruner(self.trials.unpruned_model, self.data.task.outputs, batches)
            model = prune_first_stage(pruner)
        seconds = max(self._training_seconds(), 0.02 * self.budget.total)
        say(f"training a cascade's first stage for up to {seconds:.0f} s")
        with self.stopwatch("distillation"):
            train_first_stage(model, self.data, self.teacher, self.text, seconds, self.timer.elapsed)
        exporter = self.store.exporter(model)
        static = (self.unpruned.spec or QuantizationSpec()).has_static_scales
        spec, error = self.trials.quantize(exporter, self.logit_error, static=static)
        first = self.trials.add(exporter, spec, error, "pruned and distilled, as a cascade's first stage")
        first.for_cascade = True
        return self._announce(first)

    def _ignored_ids(self) -> tuple[int, ...]:
        """Return the ids of a tagger's special tokens and later sub-words, whose confidence does not matter."""
        if not self.data.task.outputs[0].per_position:
            return ()
        ids, subwords = self.store.scorer.features[0].inputs["input_ids"], self.text.subwords
        return ids[0], ids[-1], *(np.flatnonzero(subwords.continues).tolist() if subwords and subwords.by_id else ())

    # Choosing the last stage and the threshold

    def _operating_points(self) -> list[OperatingPoint]:
        """Return the thresholds that the options leave open."""
        if not (self.requested and self.requested.fixed_route):
            return self.sweep.points
        given = self.requested.confidence_threshold
        return [self.sweep.at(float(self.requested.infer_mode == "big") if given is None else given)]

    def _speedup(self, point: OperatingPoint, last_speedup: float) -> float:
        """Return a cascade's speed-up. Every token goes through the first stage, and some through the last."""
        reaching_last = float(self.lengths[point.exits > 0].sum() / self.lengths.sum())
        return 1 / (1 / self.first.speedup + reaching_last / last_speedup)

    def _estimates(self, last: Trial) -> list[_Estimate]:
        """Return an estimate for each threshold, with `last` as the last stage."""
        evaluation, estimates = _stage(last).evaluation, []
        dev = evaluation.logits, self.store.original.evaluation.logits, self.store.scorer.features
        for point in self._operating_points():
            diverged, share = 0.0, float(np.mean(point.exits[self.sweep.feature_of] > 0))
            if share and last.divergence:
                ours, theirs, features = ([part[row] for row in np.flatnonzero(point.exits)] for part in dev)
                diverged = share * divergence(ours, theirs, features, self.data.task.outputs)  # type: ignore[arg-type]
            drop = max(self.trials.drop_at(diverged) + point.expected_drop, self.trials.joined_drop(last))
            score = min(self.sweep.score(point, evaluation), last.candidate.joined_score)
            estimates.append(_Estimate(last, point, self._speedup(point, last.speedup), diverged, drop, score))
        return estimates

    def _ranked_estimates(self) -> list[_Estimate]:
        """Return the cascades that should meet the goal, the best first, or else just the one that comes nearest."""
        estimates = [each for last in self.trials.single_models if last.as_stage for each in self._estimates(last)]
        if target := self.options.target_speedup:
            fast = [each for each in estimates if each.speedup >= TARGET_MARGIN * target]
            return sorted(fast, key=lambda e: e.expected_drop) or [max(estimates, key=lambda e: e.speedup)]
        passing = sorted(filter(self._meets_floor, estimates), key=lambda e: -e.speedup)
        return passing or [min(estimates, key=lambda e: e.expected_drop)]

    def _meets_floor(self, estimate: _Estimate) -> bool:
        return (
            estimate.expected_drop <= self.options.max_metric_drop + 1e-9
            and estimate.score >= self.trials.selector.floor - 1e-9
            and not self.store.lost_classes(self.sweep.tallies(estimate.point, _stage(estimate.last).evaluation))
        )

    def _add_cascade(self) -> None:
        """Build the best cascade. If its file misses the goal, by rounding or by timing, go on to the next best."""
        trials, target = self.trials, self.options.target_speedup
        estimates = self._ranked_estimates()
        while estimates:
            best = estimates[0]
            if not (self.requested or target) and best.speedup < trials.best().speedup:
                return
            trial = self._build(best)
            if trials.meets_goal(trial) or (not self.requested and self.budget.available < 0):
                return
            if target:
                needed = MIN_IMPROVEMENT * best.speedup * target / trial.speedup
                estimates = [other for other in estimates if other.speedup > needed]
            else:
                estimates = [other for other in estimates if other.is_safer_than(best)]

    def _build(self, estimate: _Estimate) -> Trial:
        """Save, score and time a cascade, and add it to the trials."""
        first, last, point = self.first, estimate.last, estimate.point
        cascade = Cascade(self.store, (_stage(first), _stage(last)), self.sweep, point)
        evaluation = cascade.save(self.trials.next_folder / "cascade")
        trial = Trial(
            self.store.candidates[-1],
            replace(last.observation, divergence=estimate.divergence),
            f"{first.candidate.name}, then {last.candidate.name}",
            for_cascade=True,
            stages=(first, last),
            early_exit_drop=point.expected_drop,
        )
        self.trials.time_and_add(trial, last)
        self.cascades[trial] = cascade, cascade.describe(evaluation)
        if self.requested:
            self.trials.requested_cascade = trial
        return self._announce(trial)


def _stage(trial: Trial) -> Stage:
    assert trial.as_stage is not None
    return trial.as_stage
