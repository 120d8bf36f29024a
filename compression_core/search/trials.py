"""The search's models: each is quantised, saved, scored and timed on its way in, and the best is handed over."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from compression_core.candidates import ROUNDS, Candidate, choose, within
from compression_core.cascade.assembly import CASCADE_LOSES, Stage
from compression_core.cascade.lineup import can_route
from compression_core.cascade.options import CascadeOptions
from compression_core.conclusion import TIMING_TOKENS, UNCOMPRESSED, Conclusion
from compression_core.export.exporter import Exporter
from compression_core.models.checkpoint import restore_checkpoint
from compression_core.models.model import Model
from compression_core.options import SEARCH_FOLDER
from compression_core.quantization.embeddings import integer_tables
from compression_core.quantization.plan import Plan
from compression_core.search.divergence import divergence
from compression_core.search.evidence import CAUTION, Sighting, points_per_divergence, sight
from compression_core.search.quantising import first_plan, plan_like
from compression_core.serving.timing import Speed
from compression_core.stages import Stages

_SAME = Speed(1.0, 1.0)


@dataclass(eq=False)
class Trial:
    candidate: Candidate
    sighting: Sighting
    made_by: str
    ratio: Speed = _SAME  # its latency and throughput over the original's
    plan: Plan | None = None  # None for the original itself
    error: float | None = None  # that the plan leaves in the logits
    pruned: bool = False
    stage: Stage | None = None  # the same model, as a cascade needs it
    aside: bool = False  # a cascade or its first stage: too unlike the others to say anything about them
    joined: Sighting | None = None  # a tagger's drop on joined rows, beside the same divergence
    parts: tuple[Trial, ...] = ()  # a cascade's stages
    exit_risk: float = 0.0  # the points that its early exits should lose, on top of its divergence

    def __getstate__(self) -> dict[str, Any]:
        """The plan is large, and has a note of its own in the journal."""
        return vars(self) | {"plan": None}

    @property
    def speedup(self) -> float:
        return self.ratio.throughput

    @property
    def divergence(self) -> float:
        return self.sighting.divergence


class Trials:
    def __init__(self, stages: Stages, conclusion: Conclusion, unpruned: Model) -> None:
        self.stages, self.conclusion, self.options = stages, conclusion, stages.job.options
        self.unpruned, self.all = unpruned, list[Trial]()
        self.required: Trial | None = None  # wins whatever the others do, unless it breaks the floor
        self.base = Speed(math.nan, math.nan)  # the original's, at the last timing
        self.round_seconds = math.inf  # what a round of timing the original takes

    def plan_for(
        self, exporter: Exporter, logit_error: float | None, like: Plan | None = None, *, stores: bool = True
    ) -> tuple[Plan, float | None]:
        """Return the quickest plan for about `logit_error`, and its own error. For None, all stays float.

        With `like`, that plan gives the tables, and says which products to spare.
        """
        if logit_error is None:
            return Plan(), None
        job = self.stages.job
        with self.stages.stopwatch("ptq"):
            stored = plan_like(exporter, job, like) if like else first_plan(exporter, job, logit_error, stores=stores)
            tables = like.tables if like else integer_tables(exporter.model, self.options.embedding_quantize_type)
        return replace(stored.plan, tables=tables), stored.error

    def enter(self, exporter: Exporter, plan: Plan, error: float | None, made_by: str, *, aside: bool = False) -> Trial:
        stages, base = self.stages, Path(SEARCH_FOLDER, str(len(self.all) + 1))
        if pruned := exporter.model is not self.unpruned:
            stages.save_trainable(exporter.model, base)
        verdict = stages.add(exporter, base / ("model" if error is None else "quant_emb"), plan, error, trial=True)
        files = [Path(name) for name in stages.folder.files if Path(name).parent == base]
        stages.job.journal.keep(stages.candidates[-1].name, [plan], files)
        original, task = stages.original.verdict, stages.job.task
        moved = divergence(verdict.logits, original.logits, stages.judge.features, task.outputs)
        sighting = sight(stages.judge, original, verdict, moved, len(task.splits.dev), self.options.seed)
        candidate = stages.candidates[-1]
        joined = None
        if stages.joined and stages.original.joined and candidate.joined:
            rows = len(stages.joined.rows)
            joined = sight(stages.joined, stages.original.joined, candidate.joined, moved, rows, self.options.seed)
        stage = Stage(candidate, verdict, exporter.model.shape) if can_route(task) else None
        return self.admit(Trial(candidate, sighting, made_by, _SAME, plan, error, pruned, stage, aside, joined))

    def take_over(self, earlier: list[Trial]) -> None:
        """Start with the trials that an earlier try finished, and clear away those that it did not."""
        stages, self.all = self.stages, earlier
        stages.candidates += [trial.candidate for trial in earlier]
        for trial in earlier:
            trial.plan = next(stages.job.journal.recall(trial.candidate.name) or iter([None]))
        kept = {trial.candidate.path.parent for trial in earlier}
        for file in map(Path, sorted(stages.folder.files)):
            if file.is_relative_to(SEARCH_FOLDER) and file.parent not in kept:
                stages.job.journal.forget(str(file.with_suffix("")))
                stages.folder.remove(file)

    def model_of(self, trial: Trial) -> Model:
        """Return a trial's float model. The pruned ones wait on disk."""
        folder = self.stages.folder.path / trial.candidate.path.parent
        return restore_checkpoint(self.unpruned, folder) if trial.pruned else self.unpruned

    def enter_uncompressed(self) -> Trial:
        return self.admit(Trial(self.stages.unoptimised(UNCOMPRESSED), Sighting(0.0, 0.0, 0.0), "nothing"))

    def admit(self, trial: Trial, beside: Trial | None = None) -> Trial:
        """Time a model beside another, or the fastest so far. That takes far less time than beside the original."""
        fastest = max((other for other in self.all if not other.aside), key=lambda t: t.speedup, default=None)
        self._time(trial, 0.015 * self.options.budget_seconds, beside or fastest)
        self.all.append(trial)
        return trial

    def _time(self, trial: Trial, seconds: float, beside: Trial | None = None) -> None:
        """Time `trial` beside another, or the original, for about `seconds` or else one round.

        Where tokens are dropped the time depends on the text, so more text comes before more rounds.
        """
        work = 2 / beside.speedup if beside else 1 + 1 / trial.speedup
        start, turns = time.monotonic(), max(1, int(seconds / (self.round_seconds * work)))
        samples = min(turns, 6 if trial.candidate.route else 3)
        rounds = min(turns // samples, ROUNDS)
        speeds = self.conclusion.time(
            [trial.candidate], rounds, beside.candidate if beside else None, samples * TIMING_TOKENS
        )
        base = speeds[beside.candidate.name] / beside.ratio if beside else speeds["original"]
        trial.ratio = speeds[trial.candidate.name] / base
        if not beside:
            self.base = base
            self.round_seconds = (time.monotonic() - start) / (rounds * samples * (1 + 1 / trial.speedup))

    def settle(self, seconds: float) -> Trial:
        """Time the best trial beside the original, and give it its Paddle graph. Return it."""
        timed: list[Trial] = []
        while (best := self.best()) not in timed:
            before = best.ratio
            self._time(best, 0 if timed else seconds)
            timed.append(best)
            change = replace(best.ratio / before, latency_ms=1.0) if best.parts else best.ratio / before
            for trial in self.all[1:]:  # these were timed beside each other
                trial.ratio = trial.ratio if trial in timed else trial.ratio * change
        for trial in best.parts or (best,):
            self._export_in_full(trial)
        return best

    def correct_latencies(self, cascade: Trial, own: float, last_stage: float) -> None:
        """Take a cascade's latency and its last stage's, over the original's, from a timing of more rows.

        The few single rows of a short timing may all leave early, so they say little of it and nothing of other models.
        """
        factor = last_stage / cascade.parts[-1].ratio.latency_ms
        for trial in self.all if cascade.parts[-1] is self.all[0] else self.all[1:]:
            latency = own if trial is cascade else factor * trial.ratio.latency_ms
            trial.ratio = replace(trial.ratio, latency_ms=latency)

    def _export_in_full(self, trial: Trial) -> None:
        if trial.plan is not None:
            exporter, path = self.stages.exporter(self.model_of(trial)), trial.candidate.path
            with self.stages.stopwatch("export"), self.stages.folder.writing(path.parent) as staged:
                parity = exporter.save(staged / path.stem, trial.plan, error=trial.error or 0.0).differences
                for again in staged.glob("*.onnx*"):  # the file that was scored stays
                    again.unlink()
            trial.candidate = replace(trial.candidate, details={**trial.candidate.details, "parity": parity})

    @property
    def _slope(self) -> float:
        return points_per_divergence([t.sighting for t in self.all if not t.aside], self.options.max_metric_drop)

    @property
    def _joined_slope(self) -> float:
        sightings = [trial.joined for trial in self.all if trial.joined and not trial.aside]
        return points_per_divergence(sightings, self.options.max_metric_drop)

    @property
    def joined_limit(self) -> float:
        """The largest divergence at which a tagger should still meet the floor on joined rows."""
        return self._limit_at(self._joined_slope)

    def _limit_at(self, slope: float) -> float:
        allowed = max(self.stages.original.score - self.conclusion.floor, 0)
        return allowed / slope if slope else math.inf

    @property
    def limit(self) -> float:
        """The largest divergence that should still meet the floor, and keep every class."""
        if self.stages.original.score <= self.conclusion.floor:
            return 0.0
        losers = [trial for trial in self.all if trial.candidate.lost_classes and trial.pruned and not trial.aside]
        return min(self._limit_at(self._slope), self.joined_limit, *(trial.divergence / 2 for trial in losers))

    def expected_drop(self, trial: Trial) -> float:
        """Return a cautious estimate of the drop on new data."""
        own = max(trial.sighting.drop + CAUTION * trial.sighting.doubt, 0) if trial.aside and trial.stage else 0
        on_joined = self.joined_drop_of(trial.parts[-1] if trial.parts else trial)
        return min(max(self.drop_for(trial.divergence) + trial.exit_risk, on_joined, own), 100.0)

    def joined_drop_of(self, trial: Trial) -> float:
        """Return the expected drop on joined rows. In a cascade, the last stage answers the long ones alone."""
        return self.drop_for(0) + self._joined_slope * trial.divergence

    def drop_for(self, moved: float) -> float:
        """Return the expected drop at a divergence. A cut of the vocabulary adds what it lost on dev."""
        return self.conclusion.original.score - self.stages.original.score + self._slope * moved

    def meets(self, trial: Trial) -> bool:
        if self.options.target_speedup:
            return bool(trial.speedup >= self.options.target_speedup)
        safe = self.expected_drop(trial) <= self.options.max_metric_drop + 1e-9
        return safe and within(self.conclusion.floor, trial.candidate)

    def best(self) -> Trial:
        """Return the trial to hand over. If none meets the floor, the uncompressed model becomes one."""
        if (required := self.required) and isinstance(self.options, CascadeOptions):
            on_dev = self.options.fixed_route and within(self.conclusion.floor, required.candidate)
            if on_dev or self.options.target_speedup or self.meets(required):
                return required
        if self.options.target_speedup and self.all:
            eligible = [*filter(self.meets, self.all)] or [max(self.all, key=lambda trial: trial.speedup)]
            return max(eligible, key=lambda t: (not t.candidate.lost_classes, t.candidate.score, -t.divergence))
        if not any(self.meets(trial) or trial.made_by == "nothing" for trial in self.all):
            self.enter_uncompressed()
        eligible = [*filter(self.meets, self.all)] or [trial for trial in self.all if trial.made_by == "nothing"]
        distances = {trial.candidate.name: trial.divergence for trial in eligible}
        chosen = choose([trial.candidate for trial in eligible], self._speeds(), self.conclusion.floor, distances)
        return next(trial for trial in eligible if trial.candidate is chosen)

    def hand_over(self, best: Trial, summary: dict[str, Any], *, final: bool) -> dict[str, Any]:
        """Write `best` to `best/`, with the reports, and return the report."""

        def described(trial: Trial) -> Candidate:
            more = {
                "made_by": trial.made_by,
                "divergence": trial.divergence,
                "expected_drop": self.expected_drop(trial),
            }
            return replace(trial.candidate, details={**trial.candidate.details, **more})

        self.stages.candidates = [*map(described, self.all)]
        self.conclusion.sections["search"] = summary
        shortfall = CASCADE_LOSES if self.required not in (None, best) else ""
        return self.conclusion.hand_over(self._speeds(), described(best), shortfall=shortfall, final=final)

    def _speeds(self) -> dict[str, Speed]:
        return {"original": self.base} | {trial.candidate.name: trial.ratio * self.base for trial in self.all}
