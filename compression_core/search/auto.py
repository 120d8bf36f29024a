"""The search: quantise, then cut, refit and distil in rounds, for as long as the time and the floor allow."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from compression_core.batches import Runner
from compression_core.conclusion import Conclusion
from compression_core.export.exporter import Exporter
from compression_core.models.model import Model
from compression_core.pruning.text import Text
from compression_core.quantization.plan import Plan
from compression_core.quantization.ptq import tolerated_error
from compression_core.search.clock import Clock, fitting_size
from compression_core.search.cuts import Cut, Study
from compression_core.search.distillation import STEP_TOKENS, distil
from compression_core.search.trials import Trial, Trials
from compression_core.serving.runtime import OnnxRunner
from compression_core.stages import Stages, describe_sizes
from compression_core.terminal import say

FIRST_GAIN = 1.45
"""The speed gain of the first cut when one point may be lost. It shows how much this model can bear."""

LEAST_GAIN, MOST_GAIN = 1.07, 2.0  # of one cut
AIM = 0.85  # of the largest divergence that should meet the floor
_NO_TIME = "no time was left for another model"


@dataclass(frozen=True)
class _Node:
    """A trial with its float model, from which others can be made."""

    trial: Trial
    model: Model


@dataclass(frozen=True)
class _Survey:
    """The study of a trial's model, and the cuts of it that have been made."""

    study: Study
    source: Trial
    tried: list[Cut] = field(default_factory=list)


class Search:
    def __init__(self, stages: Stages, conclusion: Conclusion) -> None:
        self.stages, self.job, self.options = stages, stages.job, stages.job.options
        self.trials, self.text, self.stopwatch = Trials(stages, conclusion), Text(stages.job), stages.stopwatch
        started = self.stopwatch.started + self.stopwatch.seconds.get("fine_tuning", 0)
        self.clock = Clock(started, self.options.budget_seconds)
        self.logit_error: float | None = tolerated_error(self.options)
        splits = self.job.task.splits  # the original and the winner are scored on the test file at the end
        self.test_seconds = 1.6 * len(splits.test or ()) / len(splits.dev) * self.stopwatch.seconds["scoring"]
        self.handed: Trial | None = None
        self.survey: _Survey | None = None
        # A cut's real divergence over the theory's, which sees only its own sample, and each token's error by itself.
        self.harm_factor = 10.0
        self.recovery = 1.3  # what a spell of distillation divides the divergence by

    def run(self, exporter: Exporter) -> dict[str, Any]:
        """Search from the exporter's model, and return the report."""
        try:
            reason = self._search(exporter)
            best = self.trials.best()
            rivals = [t for t in self.trials.all if t is not best and self.trials.meets(t)][-1:]
            close = [trial for trial in rivals if trial.speedup > best.speedup / LEAST_GAIN**2]
            self.trials.race([best, *close], min(self.clock.left - self.test_seconds, 0.1 * self.clock.budget))
            return self._hand_over(self.trials.best(), reason, final=True)
        except KeyboardInterrupt:
            say("interrupted; writing the best model so far")
            return self._hand_over(self.trials.best(), "the search was interrupted", final=False)

    def _search(self, exporter: Exporter) -> str:
        """Return why the search ended."""
        seconds = self.stopwatch.seconds
        self.clock.rates["entry"] = 1.5 * (seconds["export"] + seconds["scoring"])
        if self.clock.left + 0.1 * self.clock.budget < self.clock.rates["entry"]:
            return "scoring the original left no time to compress; give a longer --time_budget"
        while True:
            plan, error = self.trials.plan_for(exporter, self.logit_error)
            how = "float graph" if error is None else "quantised"
            with self.clock.timing("entry", 0.8):  # for a later model, choosing the plan takes the rest
                root = _Node(self._enter(exporter, plan, error, how, trainable=False), exporter.model)
            if self.options.target_speedup or self.trials.meets(root.trial):
                break
            if error is None:
                return "even the unpruned float model was not within the floor"
            if self.clock.spare < 0:
                return "INT8 lost too much, and there was no time for another try"
            first_try = self.logit_error == tolerated_error(self.options)
            self.logit_error = error / 3 if first_try and self.trials.limit > root.trial.divergence / 9 else None
        if self.trials.limit <= 0 and not self.options.target_speedup:
            return "the floor left nothing to spare for pruning"
        self.root, self.like = root, Plan(plan.inputs)
        self.teacher: Runner = OnnxRunner(
            exporter.writer.fast(plan, with_states=True).SerializeToString(), self.options.thread_count
        )
        self.clock.set_pace(1 / (self.trials.base.throughput * self.stages.judge.mean_length))
        return self._towards_the_target() if self.options.target_speedup else self._towards_the_floor()

    def _towards_the_floor(self) -> str:
        tip, kept = self.root, list[_Node]()  # the latest, and the last few that met the floor
        stalled = False  # the last distillation gained too little to repeat
        while True:
            over, limit = not self.trials.meets(tip.trial), self.trials.limit
            kept = [node for node in (*kept, tip) if self.trials.meets(node.trial)][-2:]
            safe = kept[-1] if kept else self.root
            mendable = over and not stalled and tip.trial.divergence < limit * self.recovery**1.5
            mending = mendable and self.clock.spell(self._share(tip.trial))
            if not mending and (made := self._cut_for_the_floor(safe, distils=tip is not self.root)):
                tip, stalled = made, False
                continue
            patient = tip if over and (mendable or safe is self.root) else safe
            if patient is self.root or stalled or not (seconds := self.clock.spell(self._share(patient.trial))):
                hurried = self.clock.spare < self.clock.budget / 4
                return _NO_TIME if hurried else "no further cut was likely to meet the floor"
            tip = self._distil(patient, seconds)
            stalled = tip.trial.divergence > 0.97 * patient.trial.divergence

    def _cut_for_the_floor(self, safe: _Node, *, distils: bool) -> _Node | None:
        """Make the next cut, if there is time for one and it may meet the floor."""
        if not (survey := self._study(safe)):
            return None
        study, source, limit = survey.study, survey.source, self.trials.limit
        if source is self.root.trial and not survey.tried:
            gain = min(FIRST_GAIN ** math.sqrt(self.options.max_metric_drop), MOST_GAIN)
            return self._make(survey, study.gentlest(gain, self.harm_factor), distils=distils)
        recovery = self.recovery if self.clock.spell(self._share(safe.trial), self._refit_seconds(survey)) else 1.0
        reach = study.reach(AIM * limit * recovery - source.divergence, self.harm_factor)
        least = LEAST_GAIN * safe.trial.speedup / source.speedup
        cut = study.gentlest(max(least, min(reach, MOST_GAIN * least)), self.harm_factor)
        hopeful = source.divergence + cut.damage(self.harm_factor) < limit * recovery**2
        if hopeful and cut.gain >= least and cut not in survey.tried:
            return self._make(survey, cut, distils=distils)
        return None

    def _towards_the_target(self) -> str:
        tip, target = self.root, self.options.target_speedup or 1
        while not (self.trials.meets(tip.trial) and tip is self.root):
            if not self.trials.meets(tip.trial) and (survey := self._study(tip)):
                gain = 1.04 * target / survey.source.speedup * (1.04 ** len(survey.tried))
                unhurried = self.clock.spare > 5 * (self._refit_seconds(survey) + self.clock.rates["entry"])
                in_two = gain > MOST_GAIN and unhurried
                cut = survey.study.gentlest(math.sqrt(gain) if in_two else gain, self.harm_factor)
                if cut.gain < 1.01 or cut in survey.tried:
                    return "nothing was left to cut"
                tip = self._make(survey, cut, distils=False)
                del survey  # so that the next study can free it
            elif tip is not self.root and (seconds := self.clock.spell(self._share(tip.trial))):
                tip = self._distil(tip, seconds)
            else:
                return _NO_TIME
        return "the unpruned model was fast enough"

    def _study(self, node: _Node) -> _Survey | None:
        """Return a survey of `node`, or the last one if time is short, or None if there is no time for a cut."""
        neurons, share = node.model.shape.neurons, self._share(node.trial)
        studied = self.survey is not None and self.survey.source is node.trial
        if studied or not (tokens := self.clock.study_tokens(neurons, share, needed=self.survey is None)):
            return self.survey if self.survey and self._refit_seconds(self.survey) <= self.clock.spare else None
        self.survey = None  # its memory goes first
        graph, sample = self.stages.folder.path / node.trial.candidate.path, self.text.sample(tokens, 16)
        with self.stopwatch("prune"), self.clock.timing("study", fitting_size(tokens, neurons, share)):
            self.survey = _Survey(Study(node.model, graph, self.job, sample, self.stages.judge), node.trial)
        return self.survey if self._refit_seconds(self.survey) <= self.clock.spare + 0.05 * self.clock.budget else None

    def _make(self, survey: _Survey, cut: Cut, *, distils: bool) -> _Node:
        """Make a cut, and learn from how it turns out."""
        study, source = survey.study, survey.source
        survey.tried.append(cut)
        with self.stopwatch("prune"), self.clock.timing("refit", self._refit_size(survey)):
            model = study.make(cut)
        say(f"cut {source.candidate.name} to {describe_sizes(model.shape)}")
        how = f"cut from {source.candidate.name}"
        seconds = self.clock.spell(self._share(source) / cut.gain) if distils else 0
        node = self._distil(_Node(source, model), seconds, how) if seconds else self._try(model, how)
        expected = source.divergence + cut.damage(self.harm_factor)
        if seconds and expected > node.trial.divergence:
            self.recovery = min(expected / max(node.trial.divergence, 1e-12), 2.5)
        elif cut.harm:
            found = node.trial.divergence * (self.recovery if seconds else 1)
            self.harm_factor = max((found - source.divergence - cut.narrowing) / cut.harm, self.harm_factor / 5)
        return node

    def _distil(self, node: _Node, seconds: float, how: str = "") -> _Node:
        with self.stopwatch("distillation"):
            model = distil(node.model, self.teacher, self.text.batches(STEP_TOKENS), self.job, seconds)
        return self._try(model, f"{how or node.trial.candidate.name}, distilled for {seconds:.0f} s")

    def _try(self, model: Model, how: str) -> _Node:
        with self.clock.timing("entry"):
            exporter = self.stages.exporter(model)
            plan, error = self.trials.plan_for(exporter, self.logit_error, self.like)
            return _Node(self._enter(exporter, plan, error, how, trainable=True), model)

    def _enter(self, exporter: Exporter, plan: Plan, error: float | None, how: str, *, trainable: bool) -> Trial:
        trial = self.trials.enter(exporter, plan, error, how, trainable=trainable)
        self.clock.closing = 2 * self.trials.round_seconds + self.test_seconds
        if (best := self.trials.best()) is not self.handed:
            self._hand_over(best, "the search was still running", final=False)
            say(f"best/ is now {best.candidate.name}; {max(self.clock.left, 0):.0f} s are left")
        return trial

    def _hand_over(self, best: Trial, reason: str, *, final: bool) -> dict[str, Any]:
        trials = self.trials
        outcome = f"After {self.clock.spent:.0f} s of {self.clock.budget:.0f}, {reason}."
        faster = [trial for trial in trials.all if trial.speedup > best.speedup and not trials.meets(trial)]
        if faster and not self.options.target_speedup:
            near = min(faster, key=lambda trial: trial.divergence)
            outcome += (
                f" The nearest faster model, {near.candidate.name} at {near.speedup:.2f}x, loses"
                f" {trials.conclusion.original.score - near.candidate.score:.2f} on dev and may lose"
                f" {trials.expected_drop(near):.2f} on new data."
            )
        summary = {"budget_seconds": self.clock.budget, "seconds": round(self.clock.spent, 1), "outcome": outcome}
        report = trials.hand_over(best, summary, final=final)
        self.handed = best
        return report

    def _share(self, trial: Trial) -> float:
        """Return about how much work a model is, beside the unpruned one."""
        return min(self.root.trial.speedup / trial.speedup, 1)

    def _refit_size(self, survey: _Survey) -> float:
        return fitting_size(survey.study.tokens, survey.study.model.shape.neurons, self._share(survey.source))

    def _refit_seconds(self, survey: _Survey) -> float:
        return self.clock.rates["refit"] * self._refit_size(survey)
