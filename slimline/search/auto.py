"""The search: quantise the model, then prune and distil it in rounds, for as long as the budget and the floor allow.

1. Quantise the unpruned model, falling back towards float until it meets the floor.
2. Take a sensitivity profile, which predicts the speed and the divergence of each way to prune (`sensitivity.py`).
3. Prune to the fastest config that should meet the floor, correct the predictions by the result, and repeat.
4. Distil a model that just misses the floor, or prune past the floor by what distillation should recover.

Each model is a trial (`trials.py`). The search steers by divergence from the original, since dev scores are too noisy
(`expected_drop.py`), and starts no step that it lacks the time for (`budget.py`). With `--target_speedup` it prunes
until a model is fast enough, and distils that. A *gain* is a speed-up over the model that was pruned.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from compression_core.models.model import Model
from compression_core.quantization.spec import QuantizationSpec
from compression_core.terminal import say
from slimline.candidates.store import CandidateStore
from slimline.data.augmentation import AugmentedText
from slimline.export.exporter import ModelExporter
from slimline.methods.ptq import tolerated_error
from slimline.search.budget import Budget, pruning_work
from slimline.search.distillation import STEP_TOKENS, distil
from slimline.search.sensitivity import PruningConfig, SensitivityProfile
from slimline.search.timer import Timer
from slimline.search.trials import Trial, Trials
from slimline.selection.selector import Selector

FIRST_GAIN = 1.6  # of the first pruned model, when one point may be lost; it shows how sensitive the model is
MIN_GAIN, MAX_GAIN = 1.05, 1.8  # of a pruned model over the fastest one so far that meets the floor
AIM = 0.85  # the share of the allowed divergence that pruning aims at
NEAR_FLOOR = 0.5  # the share of it beyond which a model counts as near the floor
DIMINISHING_RETURNS = 0.7  # what a distillation round should recover, relative to the round before
SLACK = 0.02  # the share of the budget for steps that run longer than they did before, and for exiting
NO_TIME = "no time was left for another model"
_SAVED = "unpruned", "logit_error", "export_seconds", "final_seconds", "saliency_factor", "recovery_rate"


@dataclass(frozen=True)
class Profiled:
    """A trial that can be pruned, because its sensitivity profile is at hand."""

    trial: Trial
    profile: SensitivityProfile


class Search:
    """A method that returns a bool tells whether it made a model. One that returns a str says why the search ends."""

    unpruned: Trial  # quantised as far as the floor allows; the teacher, and what pruning starts from

    def __init__(self, store: CandidateStore, selector: Selector, model: Model) -> None:
        self.store, self.data, self.options, self.stopwatch = store, store.data, store.data.options, store.stopwatch
        self.timer = Timer(selector)
        self.budget = Budget(self.timer, self.options.budget_seconds)
        self.trials = Trials(selector, self.timer, model)
        self.text = AugmentedText(store.data, model.source.tokenizer)
        self.logit_error: float | None = tolerated_error(self.options)  # that quantisation may add; None is float
        # At the end the best model is exported in full, and it and the original are scored on the test file.
        splits, self.export_seconds = self.data.task.splits, self.timer.spent_on("export")
        test_seconds = 1.4 * len(splits.test or ()) / len(splits.dev) * self.timer.spent_on("scoring")
        self.final_seconds = 2 * self.export_seconds + test_seconds + SLACK * self.budget.total
        self.written: Trial | None = None  # the model in best/
        self.profiled: Profiled | None = None  # only the latest, since a profile takes much memory
        # Measured divergence over the profile's saliency, which sees only its own sample and each token by itself.
        self.saliency_factor = 3.0
        self.recovery_rate = 0.18  # distilling on n × 100,000 tokens divides the divergence by 1 + this × √n

    def run(self, exporter: ModelExporter) -> dict[str, Any]:
        """Search from the exporter's model, and return the report. An interrupt leaves the best model so far."""
        try:
            return self._finish(self._start(exporter) or self._search())
        except KeyboardInterrupt:
            say("interrupted; writing the best model so far")
            self.store.journal.unfinished = True
            return self._write_best(self.trials.best(), "the search was interrupted", final=False)

    def _start(self, exporter: ModelExporter) -> str:
        """Resume, or quantise the unpruned model. Return "" if pruning may follow."""
        if not self._resume() and (reason := self._quantize_unpruned(exporter)):
            return reason
        if self.trials.max_divergence <= 0 and not self.options.target_speedup:
            return "the floor left no room for pruning"
        self._prepare_for_pruning(exporter)
        return ""

    def _search(self) -> str:
        return self._search_for_target() if self.options.target_speedup else self._search_within_floor()

    def _finish(self, reason: str) -> dict[str, Any]:
        self.profiled = None
        best = self.trials.finalize(min(self.budget.left - self.final_seconds, 0.05 * self.budget.total))
        return self._write_best(best, reason, final=True)

    # Quantising

    def _quantize_unpruned(self, exporter: ModelExporter) -> str:
        """Try static scales, dynamic ones, a third of the logit error, and then float, until one meets the floor."""
        if self.budget.left < 1.5 * self.budget.trial_seconds:
            return "scoring the original left no time to compress; give a longer --time_budget"
        static = self.options.activation_quantize_type != "abs_max"
        while True:
            spec, error = self.trials.quantize(exporter, self.logit_error, static=static)
            with self.budget.measuring("trial"):
                made_by = "float graph" if error is None else "quantised"
                self.unpruned = self._announce(self.trials.add(exporter, spec, error, made_by))
            if self.options.target_speedup or self.trials.meets_goal(self.unpruned):
                return ""
            if error is None:
                return "even the unpruned float model was not within the floor"
            if self.budget.available < 0:
                return "INT8 lost too much, and there was no time for another try"
            static = False
            if self.unpruned.divergence / 9 >= self.trials.max_divergence:  # a third of the error leaves a ninth
                self.logit_error = None
            elif not spec.has_static_scales:
                self.logit_error = error / 3 if self.logit_error == tolerated_error(self.options) else None

    def _prepare_for_pruning(self, exporter: ModelExporter) -> None:
        self.teacher = exporter.writer.optimized(self.unpruned.spec or QuantizationSpec(), with_states=True)
        self.budget.estimate_rates(1 / (self.trials.original_speed.throughput * self.store.scorer.mean_length))
        self._save_state()

    # The fastest model within the floor

    def _search_within_floor(self) -> str:
        """Pruning alone comes first. Distillation takes much of the time that is left, and may recover nothing."""
        while self._prune_to_floor():
            pass
        while (
            self._prune_unless_near_floor()
            or self._distil_nearest_miss()
            or self._prune_to_floor(before_distillation=True)
            or self._distil_fastest_passing()
        ):
            pass
        return self._out_of_time_or("no further pruning was likely to meet the floor")

    def _fastest_passing(self) -> Trial:
        """Return the fastest model that meets the floor, in its distilled form if that meets it too."""
        passing = [trial for trial in self.trials.all if self.trials.meets_goal(trial)]
        superseded = [trial.distilled_from for trial in passing]
        latest = [trial for trial in passing if trial not in superseded]
        return max(latest, key=lambda trial: trial.speedup, default=self.unpruned)

    def _prune_unless_near_floor(self) -> bool:
        """Each new trial changes the expected drops, so a model that passed before may no longer do so."""
        passing = self._fastest_passing()
        near_floor = passing.pruned and passing.divergence > NEAR_FLOOR * self.trials.max_divergence
        return not near_floor and self._prune_to_floor()

    def _prune_to_floor(self, *, before_distillation: bool = False) -> bool:
        """Prune to the fastest config that should meet the floor, if that is a new one and there is time.

        `before_distillation`, it may miss the floor by as much as distillation should then recover.
        """
        passing = self._fastest_passing()
        if not (source := self._profile(passing if passing.distilled_from else self.unpruned)):
            return False
        earlier, allowed = self.trials.pruned_from(source.trial), self.trials.max_divergence
        if source.trial is self.unpruned and not earlier:
            gain = min(FIRST_GAIN ** math.sqrt(self.options.max_metric_drop), MAX_GAIN)
            self._prune(source, self._config_for(source, gain))
            return True
        if before_distillation:
            allowed *= self._expected_recovery(passing, self._pruning_seconds(source) + self.budget.trial_seconds)
        # The new gain lies between the highest that has passed and the lowest above it, which has failed.
        passed = max((trial.gain for trial in earlier if self.trials.meets_goal(trial)), default=1.0)
        failed = min((trial.gain for trial in earlier if trial.gain > passed), default=math.inf)
        gain = min(self._gain_at(source, AIM * allowed), MAX_GAIN * passed, failed / MIN_GAIN**2)
        config = self._config_for(source, max(gain, MIN_GAIN * passed))
        may_pass = source.trial.divergence + config.expected_divergence(self.saliency_factor) < 1.2 * allowed
        if not (may_pass and MIN_GAIN * passed <= config.gain < failed):
            return False
        self._prune(source, config)
        return True

    def _distil_nearest_miss(self) -> bool:
        """Distil the faster model that is nearest to the floor, if that should be enough for it to pass."""
        misses = [t for t in self.trials.faster_misses(self._fastest_passing()) if t.pruned and self._may_distil(t)]
        if not misses:
            return False
        nearest = min(misses, key=lambda trial: trial.divergence)
        recoverable = nearest.divergence < self.trials.max_divergence * self._expected_recovery(nearest)
        return recoverable and self._distil(nearest)

    def _distil_fastest_passing(self) -> bool:
        """Lowering its divergence makes room to prune it further."""
        passing = self._fastest_passing()
        return passing.pruned and self._distil(passing)

    # The best model at a target speed

    def _search_for_target(self) -> str:
        if self.trials.meets_goal(self.unpruned):
            return "the unpruned model was fast enough"
        if reason := self._prune_to_target():
            return reason
        while self._distil(self.trials.all[-1]):
            pass
        return self._out_of_time_or("distillation had stopped helping")

    def _prune_to_target(self) -> str:
        """Prune ever more until a model is fast enough, and then return ""."""
        target = self.options.target_speedup or 1
        while not self.trials.meets_goal(latest := self.trials.all[-1]):
            if not (source := self._profile(self.unpruned)):
                return NO_TIME
            earlier = self.trials.pruned_from(source.trial)
            gain = earlier[-1].gain if earlier else 1
            config = self._config_for(source, 1.05 * gain * target / latest.speedup)
            if config.gain < 1.01 * gain:
                return "nothing was left to prune"
            self._prune(source, config)
        return ""

    # Pruning and distilling one model

    def _profile(self, trial: Trial) -> Profiled | None:
        """Return the model to prune next, with its sensitivity profile, or None if there is no time to prune it.

        That is `trial`, but a profile that is at hand is never replaced by the unpruned model's.
        """
        if self.profiled is None or (self.profiled.trial is not trial and trial.pruned):
            model, cost = self.trials.model_of(trial), self._cost(trial)
            if not (tokens := self.budget.profile_tokens(model.config, cost, first=self.profiled is None)):
                return None
            self.profiled = None  # free its memory first
            sample = self.text.sample(tokens, 16)
            with self.stopwatch("prune"), self.budget.measuring("profile", pruning_work(tokens, model.config, cost)):
                times = self.timer.time_shares(trial.candidate, model.config)
                profile = SensitivityProfile(model, times, self.data, sample, self.trials.max_divergence)
            self.profiled = Profiled(trial, profile)
        return self.profiled if self._pruning_seconds(self.profiled) <= self.budget.available else None

    def _config_for(self, source: Profiled, gain: float) -> PruningConfig:
        return source.profile.least_divergent(gain, self.saliency_factor)

    def _gain_at(self, source: Profiled, divergence: float) -> float:
        """Return the highest gain at which the pruned model should be within `divergence` of the original."""
        return source.profile.max_gain(divergence - source.trial.divergence, self.saliency_factor)

    def _prune(self, source: Profiled, config: PruningConfig) -> None:
        """Prune, reconstruct and try a model, and correct the saliency factor by its measured divergence."""
        with self.stopwatch("prune"), self.budget.measuring("prune", self._pruning_work(source)):
            model = source.profile.prune(config)
        trial = self._try(model, f"pruned from {source.trial.candidate.name}")
        trial.pruned_from, trial.gain = source.trial, config.gain
        if config.saliency:
            added = trial.divergence - source.trial.divergence - config.cls_divergence
            self.saliency_factor = max(added / config.saliency, self.saliency_factor / 10)
        self._save_state()

    def _may_distil(self, trial: Trial) -> bool:
        """No model is distilled twice, and a distilled one goes on only if the last round recovered something."""
        if any(other.distilled_from is trial for other in self.trials.all):
            return False
        return trial.distilled_from is None or self.recovery_rate > 0

    def _distil(self, trial: Trial) -> bool:
        """Distil a model for one round, try the result, and correct the recovery rate by its measured divergence."""
        cost = self._cost(trial)
        seconds = self.budget.distillation_seconds(cost)
        if not (seconds and self._may_distil(trial)):
            return False
        with self.stopwatch("distillation"):
            student = self.trials.model_of(trial) if trial.pruned else self.trials.unpruned_model.copy()
            distil(student, self.data, self.teacher, self.text.batches(STEP_TOKENS), seconds, self.timer.elapsed)
        distilled = self._try(student, f"{trial.candidate.name}, distilled for {seconds:.0f} s")
        distilled.distilled_from = trial
        recovered = max(trial.divergence / max(distilled.divergence, 1e-12) - 1, 0)
        tokens = self.budget.distillation_tokens(seconds, cost)
        self.recovery_rate = DIMINISHING_RETURNS * recovered / math.sqrt(tokens / 1e5)
        self._save_state()
        return True

    def _try(self, model: Model, made_by: str) -> Trial:
        """Quantise a model as the unpruned one was, and add it to the trials."""
        with self.budget.measuring("trial"):
            exporter = self.store.exporter(model)
            spec, error = self.trials.quantize(exporter, self.logit_error, self.unpruned.spec)
            return self._announce(self.trials.add(exporter, spec, error, made_by))

    # Estimates

    def _cost(self, trial: Trial) -> float:
        """Return a model's inference time over the unpruned model's."""
        return min(self.unpruned.speedup / trial.speedup, 1)

    def _pruning_work(self, source: Profiled) -> float:
        return pruning_work(source.profile.tokens, source.profile.model.config, self._cost(source.trial))

    def _pruning_seconds(self, source: Profiled) -> float:
        return self.budget.rates["prune"] * self._pruning_work(source)

    def _expected_recovery(self, trial: Trial, delay: float = 0) -> float:
        """Return what distilling a model like `trial`, from `delay` seconds on, should divide its divergence by."""
        if not self.budget.distillation_seconds(self._cost(trial), delay):
            return 1.0
        tokens = self.budget.distillation_tokens(self.budget.available - delay, self._cost(trial))
        return min(1 + self.recovery_rate * math.sqrt(tokens / 1e5), 2.5)

    # Reporting and resuming

    def _announce(self, trial: Trial) -> Trial:
        """Say how a new trial did, keep `best/` up to date, and return the trial."""
        say(self.trials.describe(trial))
        self.budget.for_finishing = self.trials.round_seconds + self.final_seconds
        if (best := self.trials.best()) is not self.written:
            self._write_best(best, "the search was still running", final=False)
            say(f"best/ is now {self.trials.title(best)}; {max(self.budget.left, 0):.0f} s are left")
        return trial

    def _out_of_time_or(self, reason: str) -> str:
        return NO_TIME if self.budget.available < self.budget.total / 4 else reason

    def _write_best(self, best: Trial, reason: str, *, final: bool) -> dict[str, Any]:
        """Write `best/` and the reports, which give `reason` for going no further. Return the report."""
        outcome = f"After {self.timer.elapsed():.0f} s of {self.budget.total:.0f}, {reason}."
        misses = [trial for trial in self.trials.faster_misses(best) if not trial.for_cascade]
        if misses and not self.options.target_speedup:
            nearest = min(misses, key=lambda trial: trial.divergence)
            outcome += f" The nearest faster model is {self.trials.describe(nearest)}."
            if lost := nearest.candidate.lost_classes:
                outcome += f" It loses too much of {', '.join(lost)}."
        summary = {"budget_seconds": self.budget.total, "seconds": round(self.timer.elapsed(), 1), "outcome": outcome}
        report = self.trials.write_best(best, summary, final=final)
        self.written = best
        return report

    def _save_state(self) -> None:
        """Save what a resumed search needs. A sensitivity profile is too large, and is taken again."""
        own, trials = {name: getattr(self, name) for name in _SAVED}, self.trials
        state = own, self.budget.rates, trials.all, trials.original_speed, trials.round_seconds
        self.store.journal.keep("search", [state])

    def _resume(self) -> bool:
        trials, saved = self.trials, self.store.journal.recall("search")
        if saved is None:
            trials.restore([])
            return False
        own, self.budget.rates, finished, trials.original_speed, trials.round_seconds = next(saved)
        vars(self).update(own)
        trials.restore(finished)
        say(f"the search goes on from {len(finished)} model(s)")
        self._announce(trials.best())
        return True
