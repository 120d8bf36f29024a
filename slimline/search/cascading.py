"""The search for a single-label classifier or a tagger, which ends by putting a very small model before a cut one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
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
from slimline.cascade.sweep import Point, Sweep
from slimline.evaluation.divergence import divergence
from slimline.export.exporter import ModelExporter
from slimline.methods.prune import pruning_batches
from slimline.search.auto import AIM, NO_TIME, Search
from slimline.search.first_stage import WORK, prune_first_stage, train_first_stage
from slimline.search.trials import Trial
from slimline.selection.selector import Selector
from slimline.storage.layout import SEARCH_FOLDER

WORTHWHILE = 1.04  # the gain in speed for which another last stage is cut
DARING = 1.5  # a spare cut's divergence over the largest that should meet the floor; no later cut can learn from it
TARGET_MARGIN = 1.08
WINDOWS = 1.1  # the most for a mean row; the sweep cannot score a row whose windows leave at different stages
MEASURING = 0.02  # the share of the budget for timing the sweep, and again for timing the winner


def make_search(store: CandidateStore, selector: Selector, model: Model) -> Search:
    """A cascade's threshold is chosen from the scores of single rows, which a user's own score does not give."""
    tallies = store.original.evaluation.tallies
    routes = can_route(store.data.task) and tallies is not None and len(store.scorer.features) <= WINDOWS * len(tallies)
    return (CascadeSearch if routes else Search)(store, selector, model)


@dataclass(frozen=True)
class _Offer:
    """A last stage at a threshold, and what that cascade should give."""

    last: Trial
    point: Point
    speedup: float
    divergence: float  # of the last stage's answers, as a mean over all the rows
    expected_drop: float
    score: float


class CascadeSearch(Search):
    """For `auto` a cascade is one more candidate. For the cascade command, which `insists`, it is the result."""

    def __init__(self, store: CandidateStore, selector: Selector, model: Model) -> None:
        super().__init__(store, selector, model)
        self.insists = self.options if isinstance(self.options, CascadeOptions) else None
        self.cascades: dict[Trial, tuple[Cascade, dict[str, Any]]] = {}  # each with its part of the report
        self.obstacle = ""
        self.lengths = np.array([*map(length, store.scorer.features)])

    def start(self, exporter: ModelExporter) -> str:
        self.obstacle = super().start(exporter)
        if not (self.insists and self.obstacle):
            return self.obstacle
        if not any(trial.stage and (trial.error is None or self.trials.meets(trial)) for trial in self.trials.all):
            self.logit_error, self.root = None, self._enter(exporter, QuantizationSpec(), None, "float graph")
        self._get_ready(exporter)
        return ""

    def go_on(self) -> str:
        fast_enough = self.options.target_speedup and self.trials.meets(self.root)
        if fast_enough and not self.insists:
            return super().go_on()
        first = next((trial for trial in self.trials.all if trial.aside), None)  # from an earlier try
        if not (self.obstacle or fast_enough) and self._study(self.root) and not first:
            self._cut_without_distilling()
        if not (first or self.insists or self._is_promising()):
            return super().go_on()
        first = first or self._make_first_stage()
        self._note()
        scorer, original = self.store.scorer, self.store.original.evaluation
        sweep = Sweep(scorer, original, [_stage(first).evaluation], self.options.seed, self._unread())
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
            last, original = best.parts[-1].ratio * self.trials.base, self.trials.selector.original
            section = cascade.measured(section, best.candidate, original, last, MEASURING * self.clock.budget)
            self.cascades[best] = cascade, section
            self.last_checks += self.export_seconds
        return super().finish(reason)

    def _hand_over(self, best: Trial, reason: str, *, final: bool) -> dict[str, Any]:
        sections = self.trials.selector.sections
        sections.pop("cascade", None)
        if best in self.cascades:
            sections["cascade"] = self.cascades[best][1]
            if singles := sections["cascade"].get("batch_1_ms"):
                own, last, original = (singles[name]["mean"] for name in ("cascade", "last_stage", "original"))
                self.trials.correct_latencies(best, own / original, last / original)
        return super()._hand_over(best, reason, final=final)

    def _unread(self) -> tuple[int, ...]:
        """Return the ids of a tagger's special tokens and later sub-words, where doubt calls for no other stage."""
        if not self.data.task.outputs[0].per_position:
            return ()
        ids, subwords = self.store.scorer.features[0].inputs["input_ids"], self.text.subwords
        return ids[0], ids[-1], *(np.flatnonzero(subwords.continues).tolist() if subwords and subwords.by_id else ())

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

    def _make_first_stage(self) -> Trial:
        with self.stopwatch("prune"):
            if self.survey:
                pruner = self.survey.study.pruner
            else:
                batches = pruning_batches(self.data, self.text.sample(2000, 16))
                pruner = Pruner(self.trials.unpruned, self.data.task.outputs, batches)
            model = prune_first_stage(pruner)
        seconds = max(self._training_seconds(), 0.02 * self.clock.budget)
        say(f"training a cascade's first stage for up to {seconds:.0f} s")
        with self.stopwatch("distillation"):
            train_first_stage(model, self.data, self.teacher_graph, self.text, seconds)
        exporter = self.store.exporter(model)
        static = (self.root.spec or QuantizationSpec()).has_static_scales
        spec, error = self.trials.spec_for(exporter, self.logit_error, static=static)
        return self._enter(exporter, spec, error, "pruned and distilled, as a cascade's first stage", aside=True)

    def _offers(self, first: Trial, last: Trial, sweep: Sweep, points: list[Point]) -> list[_Offer]:
        scorer, evaluation, offers = self.store.scorer, _stage(last).evaluation, []
        for point in points:
            rows = np.flatnonzero(point.places)
            ours, theirs = ([v.logits[row] for row in rows] for v in (evaluation, self.store.original.evaluation))
            features = [scorer.features[row] for row in rows]
            share = float(np.mean(point.places[sweep.owners] > 0)) if last.divergence else 0
            moved = share * divergence(ours, theirs, features, self.data.task.outputs) if share else 0
            speedup = 1 / (1 / first.speedup + self._onward(point) / last.speedup)
            expected = max(self.trials.drop_for(moved) + point.risk, self.trials.joined_drop_of(last))
            score = min(sweep.score(point, evaluation), last.candidate.joined_score)
            offers.append(_Offer(last, point, speedup, moved, expected, score))
        return offers

    def _onward(self, point: Point) -> float:
        """Return the share of the tokens that reach the last stage."""
        return float(self.lengths[point.places > 0].sum() / self.lengths.sum())

    def _ranked(self, first: Trial, sweep: Sweep, points: list[Point]) -> list[_Offer]:
        """Return the cascades that should meet the goal, the best first, or else just the one that comes nearest."""
        lasts = [trial for trial in self.trials.all if trial.stage and not trial.aside]
        offers = [offer for last in lasts for offer in self._offers(first, last, sweep, points)]
        if target := self.options.target_speedup:
            fast = sorted((o for o in offers if o.speedup >= TARGET_MARGIN * target), key=lambda o: o.expected_drop)
            return fast or [max(offers, key=lambda offer: offer.speedup)]
        floor, allowed = self.trials.selector.floor - 1e-9, self.options.max_metric_drop + 1e-9
        safe = sorted((o for o in offers if o.expected_drop <= allowed and o.score >= floor), key=lambda o: -o.speedup)
        safe = [o for o in safe if not self.store.lost_classes(sweep.tallies(o.point, _stage(o.last).evaluation))]
        return safe or [min(offers, key=lambda offer: offer.expected_drop)]

    def _points(self, sweep: Sweep) -> list[Point]:
        """Return the thresholds that the options leave open."""
        if not (self.insists and self.insists.fixed_route):
            return sweep.points
        given = self.insists.confidence_threshold
        return [sweep.at(float(self.insists.infer_mode == "big") if given is None else given)]

    def _cut_a_last_stage(self, first: Trial, sweep: Sweep) -> bool:
        """PruningConfig the model that best shares the floor with the early exits, if it should beat those at hand.

        If none should, the time that was kept for it goes to a bolder one.
        """
        survey, trials, closing = self.survey, self.trials, 2 * MEASURING * self.clock.budget + self.export_seconds
        if survey is None or not survey.tried or self.options.target_speedup:
            return False
        if self._refit_seconds(survey) + self.clock.rates["entry"] + closing > self.clock.spare + closing / 2:
            return False
        points = self._points(sweep)
        best, (known, like) = self._ranked(first, sweep, points)[0], survey.tried[-1]
        speed_per_gain, choices = like.speedup / known.gain, []
        for offer in self._offers(first, like, sweep, points):
            room = self.options.max_metric_drop - trials.drop_for(0) - offer.point.risk
            if room <= 0 or not offer.divergence:
                continue
            reach = AIM * like.divergence * room / (trials.drop_for(offer.divergence) - trials.drop_for(0))
            reach = min(reach, AIM * trials.joined_limit)
            gain = survey.study.max_gain(reach - self.root.divergence, self.saliency_factor)
            choices.append((1 / (1 / first.speedup + self._onward(offer.point) / (speed_per_gain * gain)), gain))
        speedup, gain = max(choices, default=(0, 1))
        repeats = any(1 / WORTHWHILE < gain / tried < WORTHWHILE for tried in (1, *(c.gain for c, _ in survey.tried)))
        if worthwhile := speedup > WORTHWHILE * best.speedup and not repeats:
            self._make(survey, survey.study.least_divergent(gain, self.saliency_factor))
        return worthwhile or self._cut_boldly(DARING)

    def _enter_cascade(self, first: Trial, sweep: Sweep) -> None:
        """Save the best offer. If the real file misses the goal, by a rounding or on the clock, try a safer one."""
        asked, trials, target = self.insists, self.trials, self.options.target_speedup
        mode, with_exits = (asked.infer_mode, asked.require_exit_distribution) if asked else ("cascade", True)
        offers = self._ranked(first, sweep, self._points(sweep))
        while offers:
            offer = offers[0]
            if not (asked or target) and offer.speedup < trials.best().speedup:
                return
            cascade = Cascade(self.store, (_stage(first), _stage(offer.last)), sweep, offer.point, mode, with_exits)
            evaluation = cascade.enter(Path(SEARCH_FOLDER, str(len(trials.all) + 1), "cascade"))
            observation = replace(offer.last.observation, divergence=offer.divergence)
            made_by = f"{first.candidate.name}, then {offer.last.candidate.name}"
            trial = trials.admit(Trial(self.store.candidates[-1], observation, made_by, aside=True), offer.last)
            trial.exit_risk, trial.parts = offer.point.risk, (first, offer.last)
            self.cascades[trial], trials.required = (cascade, cascade.describe(evaluation)), trial if asked else None
            self._take_stock(trial)
            if trials.meets(trial) or (not asked and self.clock.spare < 0):
                return
            needed = WORTHWHILE * offer.speedup * (target or 0) / trial.speedup
            offers = [other for other in offers if (other.speedup > needed if target else _is_safer(other, offer))]


def _is_safer(offer: _Offer, missed: _Offer) -> bool:
    """Tell whether an offer scores better than one that missed the floor, or is clearly more cautious."""
    return offer.score > missed.score or offer.expected_drop < AIM * missed.expected_drop


def _stage(trial: Trial) -> Stage:
    assert trial.stage is not None
    return trial.stage
