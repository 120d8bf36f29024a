"""The search for a single-label classifier or a tagger, which ends by putting a very small model before a cut one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from compression_core.batches import length
from compression_core.cascade.assembly import Cascade, Stage
from compression_core.cascade.lineup import can_route
from compression_core.cascade.options import CascadeOptions
from compression_core.cascade.sweep import Point, Sweep
from compression_core.conclusion import Conclusion
from compression_core.export.exporter import Exporter
from compression_core.models.model import Model
from compression_core.options import SEARCH_FOLDER
from compression_core.pruning.uneven import Pruner
from compression_core.quantization.plan import Plan
from compression_core.search.auto import AIM, NO_TIME, Search
from compression_core.search.cuts import Study
from compression_core.search.divergence import divergence
from compression_core.search.first_stage import WORK, smallest, teach, unread_tokens
from compression_core.search.trials import Trial
from compression_core.stages import Stages, describe_sizes
from compression_core.terminal import say

WORTHWHILE = 1.04  # the gain in speed for which another last stage is cut
DARING = 1.5  # a spare cut's divergence over the largest that should meet the floor; no later cut can learn from it
TRIM_GAIN = 1.3  # of the cut that a trained first stage gets
TRIM_ENTRIES, TRIM_TIME = 1.5, 0.2  # it takes as long as so many entries, and at most this share of the training's time
TARGET_MARGIN = 1.08
WINDOWS = 1.1  # the most for a mean row; the sweep cannot score a row whose windows leave at different stages
MEASURING = 0.02  # the share of the budget for timing the sweep, and again for timing the winner


def suits_a_cascade(stages: Stages) -> bool:
    """A cascade's threshold is chosen from the scores of single rows, which a user's own score does not give."""
    tallies = stages.original.verdict.tallies
    return can_route(stages.job.task) and tallies is not None and len(stages.judge.features) <= WINDOWS * len(tallies)


@dataclass(frozen=True)
class _Offer:
    """Two stages at a threshold, and what that cascade should give."""

    first: Trial
    last: Trial
    point: Point
    speedup: float
    divergence: float  # of the last stage's answers, as a mean over all the rows
    expected_drop: float
    score: float


class CascadeSearch(Search):
    """For `auto` a cascade is one more candidate. For the cascade command, which `insists`, it is the result."""

    def __init__(self, stages: Stages, conclusion: Conclusion, model: Model) -> None:
        super().__init__(stages, conclusion, model)
        self.insists = self.options if isinstance(self.options, CascadeOptions) else None
        self.cascades: dict[Trial, tuple[Cascade, dict[str, Any]]] = {}  # each with its part of the report
        self.divergences: dict[tuple[Trial, Trial], list[float]] = {}  # of two stages, at each threshold
        self.obstacle = ""
        self.lengths = np.array([*map(length, stages.judge.features)])

    def start(self, exporter: Exporter) -> str:
        self.obstacle = super().start(exporter)
        if not (self.insists and self.obstacle):
            return self.obstacle
        if not any(trial.stage and (trial.error is None or self.trials.meets(trial)) for trial in self.trials.all):
            self.logit_error, self.root = None, self._enter(exporter, Plan(), None, "float graph")
        self._get_ready(exporter)
        return ""

    def go_on(self) -> str:
        fast_enough = self.options.target_speedup and self.trials.meets(self.root)
        if fast_enough and not self.insists:
            return super().go_on()
        firsts = [trial for trial in self.trials.all if trial.aside and trial.stage]  # from an earlier try
        if not (self.obstacle or fast_enough) and self._study(self.root) and not firsts:
            self._cut_without_distilling()
        if not (firsts or self.insists or self._is_promising()):
            return super().go_on()
        first, sweep = self._best_first_stage(firsts or self._make_first_stages())
        while self._cut_a_last_stage(first, sweep):
            pass
        self._enter_cascade(first, sweep)
        if self.obstacle:
            return self.obstacle
        return NO_TIME if self.clock.spare < self.clock.budget / 4 else "the first stage had seen all its text"

    def finish(self, reason: str) -> dict[str, Any]:
        self.survey = None
        best = self.trials.best()
        if best in self.cascades:
            cascade, section = self.cascades[best]
            last, original = best.parts[-1].ratio * self.trials.base, self.trials.conclusion.original
            section = cascade.measured(section, best.candidate, original, last, MEASURING * self.clock.budget)
            self.cascades[best] = cascade, section
            self.last_checks += self.export_seconds
        return super().finish(reason)

    def _hand_over(self, best: Trial, reason: str, *, final: bool) -> dict[str, Any]:
        sections = self.trials.conclusion.sections
        sections.pop("cascade", None)
        if best in self.cascades:
            sections["cascade"] = self.cascades[best][1]
        return super()._hand_over(best, reason, final=final)

    def _cut_without_distilling(self) -> None:
        """Find the floor roughly, in half the time that is left at most. The rest is worth more to the first stage."""
        self.clock.kept_back = max(self.clock.spare, 0) / 2
        self._cut_roughly()
        self.clock.kept_back = 0

    def _training_seconds(self) -> float:
        """Return the time for the first stage, once the rest has its share: a cut or two, the cascade and the end."""
        entry, refit = self.clock.rates["entry"], self._refit_seconds(self.survey) if self.survey else 0
        left = self.clock.spare - refit / 2 - entry / 2 - self.export_seconds - 2 * MEASURING * self.clock.budget
        return left - (2 if left > 20 * (entry + refit) else 1) * (entry + refit)

    def _is_promising(self) -> bool:
        """Tell whether a first stage can be made in time, and would be far faster than the best model so far."""
        room = self._share(self.trials.best()) / WORK
        return bool(self.survey) and self._training_seconds() > 0 and room > (1 if self.options.target_speedup else 2)

    def _make_first_stages(self) -> list[Trial]:
        """Return a trained first stage and, if that leaves its training most of the time, a faster cut of it."""
        with self.stopwatch("prune"):
            unpruned = self.trials.unpruned
            pruner = self.survey.study.pruner if self.survey else Pruner(unpruned, self.job, self.text.sample(2000, 16))
            model = smallest(pruner)
        seconds, trimming = self._training_seconds(), TRIM_ENTRIES * self.clock.rates["entry"]
        trims = trimming < TRIM_TIME * seconds
        seconds = max(seconds - trims * trimming, 0.02 * self.clock.budget)
        say(f"cut a first stage to {describe_sizes(model.shape)}, and training it for up to {seconds:.0f} s")
        with self.stopwatch("distillation"):
            model = teach(model, self.job, self.teacher_graph, self.text, seconds)
        whole = self._enter_first_stage(model, "cut and distilled, as a cascade's first stage")
        return [whole, self._trim(whole, model)] if trims else [whole]

    def _trim(self, first: Trial, model: Model) -> Trial:
        """Half of a thin model's time is in its norms and sums, which only gates and first-token layers can save."""
        graph, sample = self.stages.folder.path / first.candidate.path, self.text.sample(12 * model.shape.hidden_size)
        with self.stopwatch("prune"):
            study = Study(model, graph, self.job, sample, self.stages.judge, first.divergence)
            trimmed = study.make(study.gentlest(TRIM_GAIN, self.harm_factor))
        say(f"cut {first.candidate.name} to {describe_sizes(trimmed.shape)}")
        return self._enter_first_stage(trimmed, f"cut from {first.candidate.name}, as a cascade's first stage")

    def _enter_first_stage(self, model: Model, how: str) -> Trial:
        exporter = self.stages.exporter(model)
        stores = (self.root.plan or Plan()).stores_scales
        first = self._enter(exporter, *self.trials.plan_for(exporter, self.logit_error, stores=stores), how, aside=True)
        self._note()
        return first

    def _best_first_stage(self, firsts: list[Trial]) -> tuple[Trial, Sweep]:
        """Return the one that makes the best cascade with the last stages at hand, and its sweep."""
        judge, original, unread = self.stages.judge, self.stages.original.verdict, unread_tokens(self.job)
        sweeps = {first: Sweep(judge, original, [_stage(first).verdict], self.options.seed, unread) for first in firsts}
        offers = [offer for first, sweep in sweeps.items() for offer in self._all_offers(first, sweep)]
        first = self._ranked(offers)[0].first
        return first, sweeps[first]

    def _all_offers(self, first: Trial, sweep: Sweep) -> list[_Offer]:
        lasts = [trial for trial in self.trials.all if trial.stage and not trial.aside]
        return [offer for last in lasts for offer in self._offers(first, last, sweep)]

    def _offers(self, first: Trial, last: Trial, sweep: Sweep) -> list[_Offer]:
        points, verdict, offers = self._points(sweep), _stage(last).verdict, []
        if (first, last) not in self.divergences:
            self.divergences[first, last] = [self._onward_divergence(last, sweep, point) for point in points]
        for point, moved in zip(points, self.divergences[first, last], strict=True):
            speedup = 1 / (1 / first.speedup + self._onward(point) / last.speedup)
            expected = self.trials.drop_for(moved) + point.risk
            offers.append(_Offer(first, last, point, speedup, moved, expected, sweep.score(point, verdict)))
        return offers

    def _onward_divergence(self, last: Trial, sweep: Sweep, point: Point) -> float:
        rows, verdicts = np.flatnonzero(point.places), (_stage(last).verdict, self.stages.original.verdict)
        ours, theirs = ([verdict.logits[row] for row in rows] for verdict in verdicts)
        features = [self.stages.judge.features[row] for row in rows]
        share = float(np.mean(point.places[sweep.owners] > 0)) if last.divergence else 0
        return share * divergence(ours, theirs, features, self.job.task.outputs) if share else 0

    def _onward(self, point: Point) -> float:
        """Return the share of the tokens that reach the last stage."""
        return float(self.lengths[point.places > 0].sum() / self.lengths.sum())

    def _ranked(self, offers: list[_Offer]) -> list[_Offer]:
        """Return the cascades that should meet the goal, the best first, or else just the one that comes nearest."""
        if target := self.options.target_speedup:
            fast = sorted((o for o in offers if o.speedup >= TARGET_MARGIN * target), key=lambda o: o.expected_drop)
            return fast or [max(offers, key=lambda offer: offer.speedup)]
        floor, allowed = self.trials.conclusion.floor - 1e-9, self.options.max_metric_drop + 1e-9
        safe = sorted((o for o in offers if o.expected_drop <= allowed and o.score >= floor), key=lambda o: -o.speedup)
        return safe or [min(offers, key=lambda offer: offer.expected_drop)]

    def _points(self, sweep: Sweep) -> list[Point]:
        """Return the thresholds that the options leave open."""
        if not (self.insists and self.insists.fixed_route):
            return sweep.points
        given = self.insists.confidence_threshold
        return [sweep.at(float(self.insists.infer_mode == "big") if given is None else given)]

    def _cut_a_last_stage(self, first: Trial, sweep: Sweep) -> bool:
        """Cut the model that best shares the floor with the early exits, if it should beat those at hand.

        If none should, the time that was kept for it goes to a bolder one.
        """
        survey, trials, closing = self.survey, self.trials, 2 * MEASURING * self.clock.budget + self.export_seconds
        if survey is None or not survey.tried or self.options.target_speedup:
            return False
        if self._refit_seconds(survey) + self.clock.rates["entry"] + closing > self.clock.spare + closing / 2:
            return False
        best, (known, like) = self._ranked(self._all_offers(first, sweep))[0], survey.tried[-1]
        speed_per_gain, choices = like.speedup / known.gain, []
        for offer in self._offers(first, like, sweep):
            room = self.options.max_metric_drop - trials.drop_for(0) - offer.point.risk
            if room <= 0 or not offer.divergence:
                continue
            reach = AIM * like.divergence * room / (trials.drop_for(offer.divergence) - trials.drop_for(0))
            gain = survey.study.reach(reach - self.root.divergence, self.harm_factor)
            choices.append((1 / (1 / first.speedup + self._onward(offer.point) / (speed_per_gain * gain)), gain))
        speedup, gain = max(choices, default=(0, 1))
        repeats = any(1 / WORTHWHILE < gain / tried < WORTHWHILE for tried in (1, *(c.gain for c, _ in survey.tried)))
        if worthwhile := speedup > WORTHWHILE * best.speedup and not repeats:
            self._make(survey, survey.study.gentlest(gain, self.harm_factor))
        return worthwhile or self._cut_boldly(DARING)

    def _enter_cascade(self, first: Trial, sweep: Sweep) -> None:
        """Save the best offer. If the real file misses the goal, by a rounding or on the clock, try a safer one."""
        asked, trials, target = self.insists, self.trials, self.options.target_speedup
        mode, with_exits = (asked.infer_mode, asked.require_exit_distribution) if asked else ("cascade", True)
        offers = self._ranked(self._all_offers(first, sweep))
        while offers:
            offer = offers[0]
            if not (asked or target) and offer.speedup < trials.best().speedup:
                return
            cascade = Cascade(self.stages, (_stage(first), _stage(offer.last)), sweep, offer.point, mode, with_exits)
            verdict = cascade.enter(Path(SEARCH_FOLDER, str(len(trials.all) + 1), "cascade"))
            sighting = replace(offer.last.sighting, divergence=offer.divergence)
            made_by = f"{first.candidate.name}, then {offer.last.candidate.name}"
            trial = trials.admit(Trial(self.stages.candidates[-1], sighting, made_by, aside=True), offer.last)
            trial.exit_risk, trial.parts = offer.point.risk, (first, offer.last)
            self.cascades[trial], trials.required = (cascade, cascade.describe(verdict)), trial if asked else None
            self._take_stock(trial)
            if trials.meets(trial) or (not asked and self.clock.spare < 0):
                return
            needed = WORTHWHILE * offer.speedup * (target or 0) / trial.speedup
            offers = [other for other in offers if (other.speedup > needed if target else other.score > offer.score)]


def _stage(trial: Trial) -> Stage:
    assert trial.stage is not None
    return trial.stage
