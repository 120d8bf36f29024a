"""The search's models: each is quantised, saved, scored and timed on its way in, and the best is handed over."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from compression_core.cascade.options import CascadeOptions
from compression_core.models.checkpoint import restore_checkpoint
from compression_core.models.model import Model
from compression_core.quantization.spec import QuantizationSpec
from slimline.candidates.candidate import ROUNDS, Candidate, choose, within
from slimline.candidates.store import CandidateStore
from slimline.cascade.assembly import CASCADE_LOSES, Stage
from slimline.cascade.stages import can_route
from slimline.evaluation.divergence import divergence
from slimline.export.exporter import ModelExporter
from slimline.runtime.timing import Speed
from slimline.search.expected_drop import CAUTION, Observation, points_per_divergence, sight
from slimline.search.quantization import first_spec, spec_like
from slimline.selection.selector import TIMING_TOKENS, UNCOMPRESSED, Selector
from slimline.storage.layout import SEARCH_FOLDER

_SAME = Speed(1.0, 1.0)


@dataclass(eq=False)
class Trial:
    candidate: Candidate
    observation: Observation
    made_by: str
    ratio: Speed = _SAME  # its latency and throughput over the original's
    spec: QuantizationSpec | None = None  # None for the original itself
    error: float | None = None  # that the spec leaves in the logits
    pruned: bool = False
    stage: Stage | None = None  # the same model, as a cascade needs it
    aside: bool = False  # a cascade or its first stage: too unlike the others to say anything about them
    joined: Observation | None = None  # a tagger's drop on joined rows, beside the same divergence
    parts: tuple[Trial, ...] = ()  # a cascade's stages
    exit_risk: float = 0.0  # the points that its early exits should lose, on top of its divergence

    def __getstate__(self) -> dict[str, Any]:
        """The spec is large, and has a note of its own in the journal."""
        return vars(self) | {"spec": None}

    @property
    def speedup(self) -> float:
        return self.ratio.throughput

    @property
    def divergence(self) -> float:
        return self.observation.divergence


class Trials:
    def __init__(self, store: CandidateStore, selector: Selector, unpruned: Model) -> None:
        self.store, self.selector, self.options = store, selector, store.data.options
        self.unpruned, self.all = unpruned, list[Trial]()
        self.required: Trial | None = None  # wins whatever the others do, unless it breaks the floor
        self.base = Speed(math.nan, math.nan)  # the original's, at the last timing
        self.round_seconds = math.inf  # what a round of timing the original takes

    def spec_for(
        self,
        exporter: ModelExporter,
        logit_error: float | None,
        like: QuantizationSpec | None = None,
        *,
        static: bool = True,
    ) -> tuple[QuantizationSpec, float | None]:
        """Return the quickest spec for about `logit_error`, and its own error. For None, all stays float.

        With `like`, that spec gives the tables, and says which matmuls to spare.
        """
        if logit_error is None:
            return QuantizationSpec(), None
        data = self.store.data
        with self.store.stopwatch("ptq"):
            stored = spec_like(exporter, data, like) if like else first_spec(exporter, data, logit_error, static=static)
            embeddings = like.embeddings if like else exporter.quantized_embeddings
        return replace(stored.spec, embeddings=embeddings), stored.error

    def enter(
        self, exporter: ModelExporter, spec: QuantizationSpec, error: float | None, made_by: str, *, aside: bool = False
    ) -> Trial:
        store, base = self.store, Path(SEARCH_FOLDER, str(len(self.all) + 1))
        if pruned := exporter.model is not self.unpruned:
            store.save_checkpoint(exporter.model, base)
        evaluation = store.add(exporter, base / ("model" if error is None else "quant_emb"), spec, error, trial=True)
        files = [Path(name) for name in store.folder.files if Path(name).parent == base]
        store.journal.keep(f"spec of {store.candidates[-1].name}", [spec], files)
        original, task = store.original.evaluation, store.data.task
        moved = divergence(evaluation.logits, original.logits, store.scorer.features, task.outputs)
        observation = sight(store.scorer, original, evaluation, moved, len(task.splits.dev), self.options.seed)
        candidate = store.candidates[-1]
        joined = None
        if store.joined and store.original.joined and candidate.joined:
            rows = len(store.joined.rows)
            joined = sight(store.joined, store.original.joined, candidate.joined, moved, rows, self.options.seed)
        stage = Stage(candidate, evaluation, exporter.model.config) if can_route(task) else None
        return self.admit(Trial(candidate, observation, made_by, _SAME, spec, error, pruned, stage, aside, joined))

    def take_over(self, earlier: list[Trial]) -> None:
        """Start with the trials that an earlier try finished, and clear away those that it did not."""
        store, self.all = self.store, earlier
        store.candidates += [trial.candidate for trial in earlier]
        for trial in earlier:
            trial.spec = next(store.journal.recall(f"spec of {trial.candidate.name}") or iter([None]))
        kept = {trial.candidate.path.parent for trial in earlier}
        for file in map(Path, sorted(store.folder.files)):
            if file.is_relative_to(SEARCH_FOLDER) and file.parent not in kept:
                store.journal.forget(f"spec of {file.with_suffix('')}")
                store.folder.remove(file)

    def model_of(self, trial: Trial) -> Model:
        """Return a trial's float model. The pruned ones wait on disk."""
        folder = self.store.folder.path / trial.candidate.path.parent
        return restore_checkpoint(self.unpruned, folder) if trial.pruned else self.unpruned

    def enter_uncompressed(self) -> Trial:
        return self.admit(Trial(self.store.unoptimised(UNCOMPRESSED), Observation(0.0, 0.0, 0.0), "nothing"))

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
        speeds = self.selector.time(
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
        if trial.spec is not None:
            exporter, path = self.store.exporter(self.model_of(trial)), trial.candidate.path
            with self.store.stopwatch("export"), self.store.folder.writing(path.parent) as staged:
                parity = exporter.save(staged / path.stem, trial.spec, trial.error).differences
                for again in staged.glob("*.onnx*"):  # the file that was scored stays
                    again.unlink()
            trial.candidate = replace(trial.candidate, details={**trial.candidate.details, "parity": parity})

    @property
    def _slope(self) -> float:
        return points_per_divergence([t.observation for t in self.all if not t.aside], self.options.max_metric_drop)

    @property
    def _joined_slope(self) -> float:
        observations = [trial.joined for trial in self.all if trial.joined and not trial.aside]
        return points_per_divergence(observations, self.options.max_metric_drop)

    @property
    def joined_limit(self) -> float:
        """The largest divergence at which a tagger should still meet the floor on joined rows."""
        return self._limit_at(self._joined_slope)

    def _limit_at(self, slope: float) -> float:
        allowed = max(self.store.original.score - self.selector.floor, 0)
        return allowed / slope if slope else math.inf

    @property
    def limit(self) -> float:
        """The largest divergence that should still meet the floor, and keep every class."""
        if self.store.original.score <= self.selector.floor:
            return 0.0
        losers = [trial for trial in self.all if trial.candidate.lost_classes and trial.pruned and not trial.aside]
        return min(self._limit_at(self._slope), self.joined_limit, *(trial.divergence / 2 for trial in losers))

    def expected_drop(self, trial: Trial) -> float:
        """Return a cautious estimate of the drop on new data."""
        own = max(trial.observation.drop + CAUTION * trial.observation.doubt, 0) if trial.aside and trial.stage else 0
        on_joined = self.joined_drop_of(trial.parts[-1] if trial.parts else trial)
        return min(max(self.drop_for(trial.divergence) + trial.exit_risk, on_joined, own), 100.0)

    def joined_drop_of(self, trial: Trial) -> float:
        """Return the expected drop on joined rows. In a cascade, the last stage answers the long ones alone."""
        return self.drop_for(0) + self._joined_slope * trial.divergence

    def drop_for(self, moved: float) -> float:
        """Return the expected drop at a divergence. A cut of the vocabulary adds what it lost on dev."""
        return self.selector.original.score - self.store.original.score + self._slope * moved

    def meets(self, trial: Trial) -> bool:
        if self.options.target_speedup:
            return bool(trial.speedup >= self.options.target_speedup)
        safe = self.expected_drop(trial) <= self.options.max_metric_drop + 1e-9
        return safe and within(self.selector.floor, trial.candidate)

    def best(self) -> Trial:
        """Return the trial to hand over. If none meets the floor, the uncompressed model becomes one."""
        if (required := self.required) and isinstance(self.options, CascadeOptions):
            on_dev = self.options.fixed_route and within(self.selector.floor, required.candidate)
            if on_dev or self.options.target_speedup or self.meets(required):
                return required
        if self.options.target_speedup and self.all:
            eligible = [*filter(self.meets, self.all)] or [max(self.all, key=lambda trial: trial.speedup)]
            return max(eligible, key=lambda t: (not t.candidate.lost_classes, t.candidate.score, -t.divergence))
        if not any(self.meets(trial) or trial.made_by == "nothing" for trial in self.all):
            self.enter_uncompressed()
        eligible = [*filter(self.meets, self.all)] or [trial for trial in self.all if trial.made_by == "nothing"]
        distances = {trial.candidate.name: trial.divergence for trial in eligible}
        chosen = choose([trial.candidate for trial in eligible], self._speeds(), self.selector.floor, distances)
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

        self.store.candidates = [*map(described, self.all)]
        self.selector.sections["search"] = summary
        shortfall = CASCADE_LOSES if self.required not in (None, best) else ""
        return self.selector.hand_over(self._speeds(), described(best), shortfall=shortfall, final=final)

    def _speeds(self) -> dict[str, Speed]:
        return {"original": self.base} | {trial.candidate.name: trial.ratio * self.base for trial in self.all}
