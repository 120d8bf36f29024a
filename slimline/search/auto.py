"""The search: quantise, then cut, refit and distil in rounds, for as long as the time and the floor allow."""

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
from slimline.search.clock import Clock, fitting_size
from slimline.search.distillation import STEP_TOKENS, distil
from slimline.search.sensitivity import PruningConfig, SensitivityProfile
from slimline.search.trials import Trial, Trials
from slimline.selection.selector import Selector

FIRST_GAIN = 1.6
"""The speed gain of the first cut when one point may be lost. It shows how much this model can bear."""

LEAST_GAIN, MOST_GAIN = 1.05, 1.8  # of one cut over the best so far
AIM, NEAR = 0.85, 0.5  # shares of the largest divergence that should meet the floor
BOLD, BOLD_TIME = 3, 0.15  # a bold cut's divergence over that one, and the most that it takes of the time left
FATIGUE = 0.7  # how much a spell of distillation should gain, beside the one before
SLACK = 0.02  # the share of the budget for steps that run longer than they did before, and for exiting
NO_TIME = "no time was left for another model"
_LEARNT = "root", "logit_error", "export_seconds", "last_checks", "cuts_of", "distilled", "saliency_factor", "learning"


@dataclass(frozen=True)
class _Survey:
    """The study of a trial's model, and the cuts of it that have been made."""

    study: SensitivityProfile
    source: Trial
    tried: list[tuple[PruningConfig, Trial]]


class Search:
    def __init__(self, store: CandidateStore, selector: Selector, model: Model) -> None:
        self.store, self.data, self.options = store, store.data, store.data.options
        self.trials, self.stopwatch = Trials(store, selector, model), store.stopwatch
        self.text = AugmentedText(store.data, model.source.tokenizer)
        self.clock = Clock(self.stopwatch.started, self.options.budget_seconds)
        self.logit_error: float | None = tolerated_error(self.options)
        splits, seconds = self.data.task.splits, self.stopwatch.seconds
        self.clock.rates["entry"] = seconds["export"] + seconds["scoring"]
        # At the end the winner is exported in full, and it and the original are scored on the test file.
        self.export_seconds = seconds["export"]
        self.last_checks = 2 * seconds["export"] + 1.4 * len(splits.test or ()) / len(splits.dev) * seconds["scoring"]
        self.last_checks += SLACK * self.clock.budget
        self.handed: Trial | None = None
        self.survey: _Survey | None = None
        self.cuts_of: dict[Trial, list[tuple[PruningConfig, Trial]]] = {}
        self.distilled: dict[Trial, Trial] = {}  # each with the trial that it was distilled from
        # A cut's real divergence over the theory's, which sees only its own sample, and each token's error by itself.
        self.saliency_factor = 3.0
        self.learning = 0.18  # distilling on n × 100,000 tokens divides the divergence by 1 + learning × √n

    def run(self, exporter: ModelExporter) -> dict[str, Any]:
        """Search from the exporter's model, and return the report. An interrupt hands over the best model so far."""
        try:
            obstacle = self.start(exporter)
            return self.finish(obstacle or self.go_on())
        except KeyboardInterrupt:
            return self.stop()

    def start(self, exporter: ModelExporter) -> str:
        """Quantise the unpruned model. Return why the search should go no further, if it should not."""
        if not self._resume() and (obstacle := self._quantise(exporter)):
            return obstacle
        if self.trials.limit <= 0 and not self.options.target_speedup:
            return "the floor left nothing to spare for pruning"
        self._get_ready(exporter)
        return ""

    def _quantise(self, exporter: ModelExporter) -> str:
        if self.clock.left < 1.5 * self.clock.rates["entry"]:
            return "scoring the original left no time to compress; give a longer --time_budget"
        static = self.options.activation_quantize_type != "abs_max"
        while True:
            spec, error = self.trials.spec_for(exporter, self.logit_error, static=static)
            with self.clock.timing("entry"):
                self.root = self._enter(exporter, spec, error, "float graph" if error is None else "quantised")
            if self.options.target_speedup or self.trials.meets(self.root):
                return ""
            if error is None:
                return "even the unpruned float model was not within the floor"
            if self.clock.spare < 0:
                return "INT8 lost too much, and there was no time for another try"
            hopeful, static = self.trials.limit > self.root.divergence / 9, False
            if not (hopeful and spec.has_static_scales):
                self.logit_error = error / 3 if hopeful and self.logit_error == tolerated_error(self.options) else None

    def _get_ready(self, exporter: ModelExporter) -> None:
        self.teacher_graph = exporter.writer.optimized(self.root.spec or QuantizationSpec(), with_states=True)
        self.clock.set_pace(1 / (self.trials.base.throughput * self.store.scorer.mean_length))
        self._note()

    def _note(self) -> None:
        """Keep all that the search has learnt. A study is too large, and is made again."""
        ours, trials = {name: getattr(self, name) for name in _LEARNT}, self.trials
        self.store.journal.keep("search", [(ours, self.clock.rates, trials.all, trials.base, trials.round_seconds)])

    def _resume(self) -> bool:
        trials, noted = self.trials, self.store.journal.recall("search")
        if noted is None:
            trials.take_over([])
            return False
        ours, self.clock.rates, earlier, trials.base, trials.round_seconds = next(noted)
        vars(self).update(ours)
        trials.take_over(earlier)
        say(f"the search goes on from {len(earlier)} model(s)")
        self._take_stock(trials.best())
        return True

    def go_on(self) -> str:
        """Return why the search ended."""
        return self._towards_the_target() if self.options.target_speedup else self._towards_the_floor()

    def _cut_roughly(self) -> None:
        """Make plain cuts until one is fast enough or is near the floor, or a bold one has passed it."""
        if self.options.target_speedup:
            self._cut_for_the_target()
            return
        while self._come_near():
            if self._cut_boldly(BOLD, BOLD_TIME) and not self.trials.meets(self.trials.all[-1]):
                return

    def _cut_boldly(self, excess: float, time_share: float = 1) -> bool:
        """Aim at `excess` times the floor's divergence, if no cut has missed yet and that share of the time will do.

        A few fragile dev rows change under any cut, so gentle cuts alone can make the floor seem far too near.
        """
        survey = self._study(self.root)
        if not (survey and survey.tried and all(self.trials.meets(trial) for _, trial in survey.tried)):
            return False
        gain = survey.study.max_gain(excess * self.trials.limit - self.root.divergence, self.saliency_factor)
        quick = self._refit_seconds(survey) + self.clock.rates["entry"] < time_share * self.clock.left
        if worthwhile := quick and gain > LEAST_GAIN * max(cut.gain for cut, _ in survey.tried):
            self._make(survey, survey.study.least_divergent(gain, self.saliency_factor))
        return worthwhile

    def finish(self, reason: str) -> dict[str, Any]:
        self.survey = None
        best = self.trials.settle(min(self.clock.left - self.last_checks, 0.05 * self.clock.budget))
        return self._hand_over(best, reason, final=True)

    def stop(self) -> dict[str, Any]:
        say("interrupted; writing the best model so far")
        self.store.journal.unfinished = True
        return self._hand_over(self.trials.best(), "the search was interrupted", final=False)

    def _towards_the_floor(self) -> str:
        """Plain cuts find the floor first. Distillation takes much of the time that is left, and may win nothing."""
        while self._cut_for_the_floor(past=False):
            pass
        while self._come_near() or self._mend_a_miss() or self._cut_for_the_floor(past=True) or self._distil_the_safe():
            pass
        return NO_TIME if self.clock.spare < self.clock.budget / 4 else "no further cut was likely to meet the floor"

    def _safe(self) -> Trial:
        """Return the fastest model that meets the floor, in its distilled form if that meets it too."""
        bettered = [source for made, source in self.distilled.items() if self.trials.meets(made)]
        sound = [trial for trial in self.trials.all if self.trials.meets(trial) and trial not in bettered]
        return max(sound, key=lambda trial: trial.speedup, default=self.root)

    def _come_near(self) -> bool:
        """Make a plain cut, unless a safe one is near the floor. Any new model can show that one to be unsafe."""
        safe = self._safe()
        near = safe.pruned and safe.divergence > NEAR * self.trials.limit
        return not near and self._cut_for_the_floor(past=False)

    def _mend_a_miss(self) -> bool:
        """Distil the faster model that is nearest to the floor, if that should be enough for it."""
        trials, least = self.trials, self._safe().speedup
        misses = [t for t in trials.all if t.pruned and t.speedup > least and not trials.meets(t)]
        near = min((t for t in misses if not self._is_spent(t)), key=lambda t: t.divergence, default=None)
        return near is not None and near.divergence < trials.limit * self._recovery(near) and self._spell(near)

    def _is_spent(self, trial: Trial) -> bool:
        """Tell whether distilling a model would be a repeat, or would follow a spell that gained nothing."""
        return trial in self.distilled.values() or (trial in self.distilled and not self.learning)

    def _distil_the_safe(self) -> bool:
        return (safe := self._safe()).pruned and self._spell(safe)

    def _cut_for_the_floor(self, *, past: bool) -> bool:
        """Make the next cut, if there is time for one and it may meet the floor.

        It may go `past` the floor by as much as distillation should win back.
        """
        safe = self._safe()
        if not (survey := self._study(safe if safe in self.distilled else self.root)):
            return False
        study, source, limit = survey.study, survey.source, self.trials.limit
        if source is self.root and not survey.tried:
            gain = min(FIRST_GAIN ** math.sqrt(self.options.max_metric_drop), MOST_GAIN)
            self._make(survey, study.least_divergent(gain, self.saliency_factor))
            return True
        gained = max((cut.gain for cut, trial in survey.tried if self.trials.meets(trial)), default=1.0)
        missed = min((cut.gain for cut, _ in survey.tried if cut.gain > gained), default=math.inf)
        room = limit * (self._recovery(safe, self._refit_seconds(survey) + self.clock.rates["entry"]) if past else 1)
        reach = study.max_gain(AIM * room - source.divergence, self.saliency_factor)
        cut = study.least_divergent(
            max(LEAST_GAIN * gained, min(reach, MOST_GAIN * gained, missed / LEAST_GAIN**2)), self.saliency_factor
        )
        hopeful = source.divergence + cut.expected_divergence(self.saliency_factor) < 1.2 * room
        if fresh := hopeful and LEAST_GAIN * gained <= cut.gain < missed:
            self._make(survey, cut)
        return fresh

    def _towards_the_target(self) -> str:
        if self.trials.meets(self.root):
            return "the unpruned model was fast enough"
        if obstacle := self._cut_for_the_target():
            return obstacle
        while self._spell(self.trials.all[-1]):
            pass
        return NO_TIME if self.clock.spare < self.clock.budget / 4 else "distillation had stopped helping"

    def _cut_for_the_target(self) -> str:
        """Make ever deeper cuts until one is fast enough. Return why none was, if none was."""
        target = self.options.target_speedup or 1
        while not self.trials.meets(last := self.trials.all[-1]):
            if not (survey := self._study(self.root)):
                return NO_TIME
            gain = survey.tried[-1][0].gain if survey.tried else 1
            cut = survey.study.least_divergent(1.05 * gain * target / last.speedup, self.saliency_factor)
            if cut.gain < 1.01 * gain:
                return "nothing was left to cut"
            self._make(survey, cut)
        return ""

    def _study(self, trial: Trial) -> _Survey | None:
        """Return a survey of `trial`, or the last one if time is short, or None if there is no time for a cut."""
        if self.survey is None or (self.survey.source is not trial and trial.pruned):
            model, share = self.trials.model_of(trial), self._share(trial)
            if tokens := self.clock.study_tokens(model.config, share, needed=self.survey is None):
                self.survey = None  # its memory goes first
                graph, sample = self.store.folder.path / trial.candidate.path, self.text.sample(tokens, 16)
                with self.stopwatch("prune"), self.clock.timing("study", fitting_size(tokens, model.config, share)):
                    study = SensitivityProfile(model, graph, self.data, sample, self.store.scorer, self.trials.limit)
                self.survey = _Survey(study, trial, self.cuts_of.setdefault(trial, []))
            elif self.survey is not None:
                return None
        return self.survey if self.survey and self._refit_seconds(self.survey) <= self.clock.spare else None

    def _make(self, survey: _Survey, cut: PruningConfig) -> None:
        """Make a cut, and learn from how it turns out."""
        source = survey.source
        with self.stopwatch("prune"), self.clock.timing("refit", self._refit_size(survey)):
            model = survey.study.prune(cut)
        trial = self.try_model(model, f"pruned from {source.candidate.name}")
        survey.tried.append((cut, trial))
        if cut.saliency:
            added = trial.divergence - source.divergence - cut.cls_divergence
            self.saliency_factor = max(added / cut.saliency, self.saliency_factor / 10)
        self._note()

    def _recovery(self, trial: Trial, delay: float = 0) -> float:
        """Return what distilling a model like `trial` for all the time that is left should divide its divergence by."""
        if not self.clock.spell(self._share(trial), delay):
            return 1.0
        tokens = self.clock.distilled_tokens(self.clock.spare - delay, self._share(trial))
        return min(1 + self.learning * math.sqrt(tokens / 1e5), 2.5)

    def _spell(self, trial: Trial) -> bool:
        """Distil for a spell, and learn from how it turns out, unless it would be too short, a repeat or of no use."""
        seconds, share = self.clock.spell(self._share(trial)), self._share(trial)
        if self._is_spent(trial) or not seconds:
            return False
        made = self.distil(trial, seconds)
        self.distilled[made] = trial
        recovered = max(trial.divergence / max(made.divergence, 1e-12) - 1, 0)
        self.learning = FATIGUE * recovered / math.sqrt(self.clock.distilled_tokens(seconds, share) / 1e5)
        self._note()
        return True

    def distil(self, trial: Trial, seconds: float) -> Trial:
        with self.stopwatch("distillation"):
            batches = self.text.batches(STEP_TOKENS)
            student = self.trials.model_of(trial) if trial.pruned else self.trials.unpruned.copy()
            distil(student, self.data, self.teacher_graph, batches, seconds)
        return self.try_model(student, f"{trial.candidate.name}, distilled for {seconds:.0f} s")

    def try_model(self, model: Model, how: str) -> Trial:
        with self.clock.timing("entry"):
            exporter = self.store.exporter(model)
            return self._enter(exporter, *self.trials.spec_for(exporter, self.logit_error, self.root.spec), how)

    def _enter(
        self, exporter: ModelExporter, spec: QuantizationSpec, error: float | None, how: str, *, aside: bool = False
    ) -> Trial:
        trial = self.trials.enter(exporter, spec, error, how, aside=aside)
        self._take_stock(trial)
        return trial

    def _take_stock(self, new: Trial) -> None:
        say(f"{new.candidate.name}: {new.speedup:.2f}x as fast, and {self.trials.expected_drop(new):.2f} expected drop")
        self.clock.closing = self.trials.round_seconds + self.last_checks
        if (best := self.trials.best()) is not self.handed:
            self._hand_over(best, "the search was still running", final=False)
            say(f"best/ is now {best.candidate.name}; {max(self.clock.left, 0):.0f} s are left")

    def _hand_over(self, best: Trial, reason: str, *, final: bool) -> dict[str, Any]:
        trials = self.trials
        outcome = f"After {self.clock.spent:.0f} s of {self.clock.budget:.0f}, {reason}."
        faster = [trial for trial in trials.all if trial.speedup > best.speedup and not trials.meets(trial)]
        faster = [trial for trial in faster if not trial.aside]
        if faster and not self.options.target_speedup:
            near = min(faster, key=lambda trial: trial.divergence)
            outcome += (
                f" The nearest faster model, {near.candidate.name} at {near.speedup:.2f}x, loses"
                f" {trials.selector.original.score - near.candidate.score:.2f} on dev and may lose"
                f" {trials.expected_drop(near):.2f} on new data."
            )
            if lost := near.candidate.lost_classes:
                outcome += f" It loses too much of {', '.join(lost)}."
        summary = {"budget_seconds": self.clock.budget, "seconds": round(self.clock.spent, 1), "outcome": outcome}
        report = trials.hand_over(best, summary, final=final)
        self.handed = best
        return report

    def _share(self, trial: Trial) -> float:
        """Return about how much work a model is, beside the unpruned one."""
        return min(self.root.speedup / trial.speedup, 1)

    def _refit_size(self, survey: _Survey) -> float:
        return fitting_size(survey.study.tokens, survey.study.model.config, self._share(survey.source))

    def _refit_seconds(self, survey: _Survey) -> float:
        return self.clock.rates["refit"] * self._refit_size(survey)
