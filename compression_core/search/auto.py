"""The search: quantise, then cut, refit and distil in rounds, for as long as the time and the floor allow."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from compression_core.batches import Runner, length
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
        self.study: tuple[Study, Trial] | None = None
        self.tried: list[Cut] = []  # of that study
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
            return self._hand_over(reason, final=True)
        except KeyboardInterrupt:
            say("interrupted; writing the best model so far")
            return self._hand_over("the search was interrupted", final=False)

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
        mean_length = np.mean([length(feature) for feature in self.stages.judge.features])
        self.clock.set_pace(float(1 / (self.trials.base.throughput * mean_length)))
        return self._towards_the_target() if self.options.target_speedup else self._towards_the_floor()

    def _towards_the_floor(self) -> str:
        tip, kept = self.root, list[_Node]()  # the latest, and the last few that met the floor
        stalled = False  # the last distillation gained too little to repeat
        while True:
            over, limit = not self.trials.meets(tip.trial), self.trials.limit
            kept = [node for node in (*kept, tip) if self.trials.meets(node.trial)][-2:]
            safe = kept[-1] if kept else self.root
            mendable = over and not stalled and tip.trial.divergence < limit * self.recovery**1.5
            cut = None if mendable and self.clock.spell(self._share(tip.trial)) else self._cut_for_the_floor(safe)
            if cut is not None:
                tip, stalled = self._make(cut, distils=tip is not self.root), False
                continue
            patient = tip if over and (mendable or safe is self.root) else safe
            if patient is self.root or stalled or not (seconds := self.clock.spell(self._share(patient.trial))):
                hurried = self.clock.spare < self.clock.budget / 4
                return _NO_TIME if hurried else "no further cut was likely to meet the floor"
            tip = self._distil(patient, seconds)
            stalled = tip.trial.divergence > 0.97 * patient.trial.divergence

    def _cut_for_the_floor(self, safe: _Node) -> Cut | None:
        """Return the next cut, if there is time for one and it may meet the floor."""
        if not self._study(safe):
            return None
        assert self.study is not None
        (study, source), limit = self.study, self.trials.limit
        if source is self.root.trial and not self.tried:
            gain = FIRST_GAIN ** math.sqrt(self.options.max_metric_drop)
            return study.gentlest(min(gain, MOST_GAIN), self.harm_factor)
        recovery = self.recovery if self.clock.spell(self._share(safe.trial), self._refit_seconds()) else 1.0
        reach = study.reach(AIM * limit * recovery - source.divergence, self.harm_factor)
        least = LEAST_GAIN * safe.trial.speedup / source.speedup
        cut = study.gentlest(max(least, min(reach, MOST_GAIN * least)), self.harm_factor)
        hopeful = source.divergence + cut.damage(self.harm_factor) < limit * recovery**2
        return cut if hopeful and cut.gain >= least and cut not in self.tried else None

    def _towards_the_target(self) -> str:
        tip, target = self.root, self.options.target_speedup or 1
        while not (self.trials.meets(tip.trial) and tip is self.root):
            if not self.trials.meets(tip.trial) and self._study(tip):
                assert self.study is not None
                study, source = self.study
                gain = 1.04 * target / source.speedup * (1.04 ** len(self.tried))
                in_two = gain > MOST_GAIN and self.clock.spare > 5 * (self._refit_seconds() + self.clock.rates["entry"])
                cut = study.gentlest(math.sqrt(gain) if in_two else gain, self.harm_factor)
                if cut.gain < 1.01 or cut in self.tried:
                    return "nothing was left to cut"
                tip = self._make(cut, distils=False)
            elif tip is not self.root and (seconds := self.clock.spell(self._share(tip.trial))):
                tip = self._distil(tip, seconds)
            else:
                return _NO_TIME
        return "the unpruned model was fast enough"

    def _study(self, node: _Node) -> bool:
        """Study `node`, or keep the last study if time is short. Return whether there is time for a cut."""
        neurons, share = node.model.shape.neurons, self._share(node.trial)
        studied = self.study is not None and self.study[1] is node.trial
        if studied or not (tokens := self.clock.study_tokens(neurons, share, needed=self.study is None)):
            return self.study is not None and self._refit_seconds() <= self.clock.spare
        self.study, self.tried = None, []  # its memory goes first
        graph, sample = self.stages.folder.path / node.trial.candidate.path, self.text.sample(tokens, 16)
        with self.stopwatch("prune"), self.clock.timing("study", fitting_size(tokens, neurons, share)):
            self.study = Study(node.model, graph, self.job, sample, self.stages.judge.features), node.trial
        return self._refit_seconds() <= self.clock.spare + 0.05 * self.clock.budget

    def _make(self, cut: Cut, *, distils: bool) -> _Node:
        """Make a cut, and learn from how it turns out."""
        assert self.study is not None
        study, source = self.study
        self.tried.append(cut)
        with self.stopwatch("prune"), self.clock.timing("refit", self._refit_size()):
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
        if self.trials.best() is not self.handed:
            self._hand_over("the search was still running", final=False)
            assert self.handed is not None
            say(f"best/ is now {self.handed.candidate.name}; {max(self.clock.left, 0):.0f} s are left")
        return trial

    def _hand_over(self, reason: str, *, final: bool) -> dict[str, Any]:
        best, trials = self.trials.best(), self.trials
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
        report = trials.hand_over(summary, final=final)
        self.handed = best
        return report

    def _share(self, trial: Trial) -> float:
        """Return about how much work a model is, beside the unpruned one."""
        return min(self.root.trial.speedup / trial.speedup, 1)

    def _refit_size(self) -> float:
        assert self.study is not None
        study, source = self.study
        return fitting_size(study.tokens, study.model.shape.neurons, self._share(source))

    def _refit_seconds(self) -> float:
        return self.clock.rates["refit"] * self._refit_size()
