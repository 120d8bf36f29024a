"""The search's models. Each is quantised, saved, scored and timed as it is added, and the best goes to `best/`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from compression_core.cascade.options import CascadeOptions
from compression_core.models.checkpoint import restore_checkpoint
from compression_core.models.model import Model
from compression_core.quantization.spec import QuantizationSpec
from slimline.candidates.candidate import ROUNDS, Candidate, choose, within
from slimline.cascade.assembly import CASCADE_LOSES, Stage
from slimline.cascade.stages import can_route
from slimline.evaluation.divergence import divergence
from slimline.export.exporter import ModelExporter
from slimline.report.wording import describe_change, describe_model
from slimline.runtime.timing import Speed
from slimline.search.expected_drop import MARGIN, Observation, observe, points_per_divergence
from slimline.search.quantization import first_spec, spec_like
from slimline.search.timer import Timer
from slimline.selection.selector import TIMING_TOKENS, UNCOMPRESSED, Selector
from slimline.storage.layout import SEARCH_FOLDER

_SAME_SPEED = Speed(1.0, 1.0)


@dataclass(eq=False)
class Trial:
    """A candidate, with what the search knows about it."""

    candidate: Candidate
    observation: Observation
    made_by: str  # for the report
    joined: Observation | None = None  # a tagger's drop on joined rows, at the same divergence
    relative_speed: Speed = _SAME_SPEED  # its latency and throughput over the original's
    spec: QuantizationSpec | None = None  # None for the original itself, and for a cascade
    logit_error: float | None = None  # that quantisation adds; None for a float model

    pruned: bool = False  # its weights are not the original's, so it has a checkpoint
    pruned_from: Trial | None = None
    gain: float = 1.0  # the speed-up over `pruned_from` that the sensitivity profile predicted
    distilled_from: Trial | None = None

    as_stage: Stage | None = None  # the same model, as a cascade needs it
    for_cascade: bool = False  # a cascade or its first stage: too unlike the others to predict their drops
    stages: tuple[Trial, ...] = ()  # of a cascade
    early_exit_drop: float = 0.0  # the points that a cascade's early exits should lose, on top of its divergence

    def __getstate__(self) -> dict[str, Any]:
        """The spec is large, so the journal saves it once, and not with each state of the search."""
        return vars(self) | {"spec": None}

    @property
    def speedup(self) -> float:
        return self.relative_speed.throughput

    @property
    def divergence(self) -> float:
        return self.observation.divergence


class Trials:
    def __init__(self, selector: Selector, timer: Timer, unpruned_model: Model) -> None:
        self.selector, self.store, self.options = selector, selector.store, selector.store.data.options
        self.timer, self.unpruned_model = timer, unpruned_model
        self.all: list[Trial] = []
        self.requested_cascade: Trial | None = None  # the cascade command's, which wins unless it breaks the floor
        self.original_speed = Speed(math.nan, math.nan)  # at its last timing
        self.round_seconds = math.inf  # what one round of timing the original takes

    # Adding models

    def quantize(
        self,
        exporter: ModelExporter,
        logit_error: float | None,
        like: QuantizationSpec | None = None,
        *,
        static: bool = True,
    ) -> tuple[QuantizationSpec, float | None]:
        """Return the fastest spec for about `logit_error`, and its measured error. For None, everything stays float.

        With `like`, that spec gives the embedding matrices, and says which matmuls fall back.
        """
        if logit_error is None:
            return QuantizationSpec(), None
        data = self.store.data
        with self.store.stopwatch("ptq"):
            found = spec_like(exporter, data, like) if like else first_spec(exporter, data, logit_error, static=static)
            embeddings = like.embeddings if like else exporter.quantized_embeddings
        return replace(found.spec, embeddings=embeddings), found.error

    @property
    def next_folder(self) -> Path:
        return Path(SEARCH_FOLDER, str(len(self.all) + 1))

    def add(self, exporter: ModelExporter, spec: QuantizationSpec, error: float | None, made_by: str) -> Trial:
        """Save, score and time the exporter's model under `spec`, which adds that `error` to the logits."""
        store, folder, seed = self.store, self.next_folder, self.options.seed
        if pruned := exporter.model is not self.unpruned_model:
            store.save_checkpoint(exporter.model, folder)
        evaluation = store.add(exporter, folder / ("model" if error is None else "quant_emb"), spec, error, trial=True)
        candidate, original, task = store.candidates[-1], store.original, store.data.task
        files = [Path(name) for name in store.folder.files if Path(name).parent == folder]
        store.journal.keep(f"spec of {candidate.name}", [spec], files)

        diverged = divergence(evaluation.logits, original.evaluation.logits, store.scorer.features, task.outputs)
        observation = observe(store.scorer, original.evaluation, evaluation, diverged, len(task.splits.dev), seed)
        trial = Trial(candidate, observation, made_by, spec=spec, logit_error=error, pruned=pruned)
        if store.joined and original.joined and candidate.joined:
            rows = len(store.joined.rows)
            trial.joined = observe(store.joined, original.joined, candidate.joined, diverged, rows, seed)
        if can_route(task):
            trial.as_stage = Stage(candidate, evaluation, exporter.model.config)
        return self.time_and_add(trial)

    def time_and_add(self, trial: Trial, baseline: Trial | None = None) -> Trial:
        """Time a model against `baseline`, or the fastest so far, which is far quicker than against the original."""
        fastest = max(self.single_models, key=lambda other: other.speedup, default=None)
        self._time(trial, 0.015 * self.options.budget_seconds, baseline or fastest)
        self.all.append(trial)
        return trial

    def restore(self, finished: list[Trial]) -> None:
        """Start with the trials that an interrupted run finished, and remove the files of those that it did not."""
        store, self.all = self.store, finished
        store.candidates += [trial.candidate for trial in finished]
        for trial in finished:
            trial.spec = next(store.journal.recall(f"spec of {trial.candidate.name}") or iter([None]))
        kept = {trial.candidate.path.parent for trial in finished}
        for file in map(Path, sorted(store.folder.files)):
            if file.is_relative_to(SEARCH_FOLDER) and file.parent not in kept:
                store.journal.forget(f"spec of {file.with_suffix('')}")
                store.folder.remove(file)

    # Looking them up

    @property
    def single_models(self) -> list[Trial]:
        return [trial for trial in self.all if not trial.for_cascade]

    def pruned_from(self, source: Trial) -> list[Trial]:
        return [trial for trial in self.all if trial.pruned_from is source]

    def faster_misses(self, than: Trial) -> list[Trial]:
        return [trial for trial in self.all if trial.speedup > than.speedup and not self.meets_goal(trial)]

    def model_of(self, trial: Trial) -> Model:
        """Return a trial's float model. A pruned one is loaded from its checkpoint."""
        folder = self.store.folder.path / trial.candidate.path.parent
        return restore_checkpoint(self.unpruned_model, folder) if trial.pruned else self.unpruned_model

    def title(self, trial: Trial) -> str:
        """Return the model's name and what it is, as in "auto/2/quant_emb (INT8, 41% of the FLOPs)"."""
        model, original = ({"path": str(c.path), **c.details} for c in (trial.candidate, self.store.original))
        return f"{trial.candidate.name} ({describe_model(model, original)})"

    def describe(self, trial: Trial) -> str:
        on_dev = describe_change(self.selector.original.score - trial.candidate.score)
        expected = describe_change(self.expected_drop(trial))
        return f"{self.title(trial)}: {trial.speedup:.2f}x as fast, {on_dev} on dev, {expected} expected on new data"

    # Timing

    def _time(self, trial: Trial, seconds: float, baseline: Trial | None = None) -> None:
        """Time `trial` against `baseline`, or the original, for about `seconds`, and at least one round.

        With token pruning or a cascade the time depends on the text, so more text comes before more rounds.
        """
        cost = 2 / baseline.speedup if baseline else 1 + 1 / trial.speedup  # of running both, in runs of the original
        start, passes = self.timer.elapsed(), max(1, int(seconds / (self.round_seconds * cost)))
        samples = min(passes, 6 if trial.candidate.route else 3)
        rounds = min(passes // samples, ROUNDS)
        speeds = self.timer.speeds(
            trial.candidate, baseline.candidate if baseline else None, rounds, samples * TIMING_TOKENS
        )
        original = speeds[baseline.candidate.name] / baseline.relative_speed if baseline else speeds["original"]
        trial.relative_speed = speeds[trial.candidate.name] / original
        if not baseline:
            self.original_speed = original
            self.round_seconds = (self.timer.elapsed() - start) / (rounds * samples * (1 + 1 / trial.speedup))

    def correct_latencies(self, cascade: Trial, own: float, last_stage: float) -> None:
        """Take a cascade's latency and its last stage's, over the original's, from a timing of more rows.

        The few single rows of a short timing may all exit early, so they say little of it and nothing of other models.
        """
        factor = last_stage / cascade.stages[-1].relative_speed.latency_ms
        for trial in self.all if cascade.stages[-1] is self.all[0] else self.all[1:]:
            latency = own if trial is cascade else factor * trial.relative_speed.latency_ms
            trial.relative_speed = replace(trial.relative_speed, latency_ms=latency)

    # The expected drop on new data

    @property
    def _slope(self) -> float:
        return points_per_divergence([trial.observation for trial in self.single_models], self.options.max_metric_drop)

    @property
    def _joined_slope(self) -> float:
        observations = [trial.joined for trial in self.single_models if trial.joined]
        return points_per_divergence(observations, self.options.max_metric_drop)

    @property
    def max_divergence(self) -> float:
        """The largest divergence that should still meet the floor, and keep every class."""
        if self.store.original.score <= self.selector.floor:
            return 0.0
        losing_a_class = [t.divergence / 2 for t in self.single_models if t.pruned and t.candidate.lost_classes]
        return min(self._divergence_at_floor(self._slope), self.max_joined_divergence, *losing_a_class)

    @property
    def max_joined_divergence(self) -> float:
        """The largest divergence at which a tagger should still meet the floor on joined rows."""
        return self._divergence_at_floor(self._joined_slope)

    def _divergence_at_floor(self, slope: float) -> float:
        allowed = max(self.store.original.score - self.selector.floor, 0)
        return allowed / slope if slope else math.inf

    def drop_at(self, diverged: float) -> float:
        """Return the expected drop at a divergence. A pruned vocabulary adds what it lost on dev."""
        return self.selector.original.score - self.store.original.score + self._slope * diverged

    def joined_drop(self, trial: Trial) -> float:
        """Return the expected drop on joined rows. In a cascade, such long rows all go to the last stage."""
        return self.drop_at(0) + self._joined_slope * (trial.stages[-1] if trial.stages else trial).divergence

    def expected_drop(self, trial: Trial) -> float:
        """Return a cautious estimate of the drop on new data."""
        drop = max(self.drop_at(trial.divergence) + trial.early_exit_drop, self.joined_drop(trial), 0)
        if trial.for_cascade and trial.as_stage:  # a first stage, which the line was not fitted to
            drop = max(drop, trial.observation.drop + MARGIN * trial.observation.standard_error)
        return min(drop, 100.0)

    # Selecting

    def meets_goal(self, trial: Trial) -> bool:
        """Tell whether a model reaches `--target_speedup` or, without one, the floor on dev and on new data."""
        if self.options.target_speedup:
            return bool(trial.speedup >= self.options.target_speedup)
        on_new_data = self.expected_drop(trial) <= self.options.max_metric_drop + 1e-9
        return on_new_data and within(self.selector.floor, trial.candidate)

    def best(self) -> Trial:
        """Return the trial for `best/`. If none meets the floor, the uncompressed model is added as one."""
        if (cascade := self.requested_cascade) and isinstance(self.options, CascadeOptions):
            as_given = self.options.fixed_route and within(self.selector.floor, cascade.candidate)
            if as_given or self.options.target_speedup or self.meets_goal(cascade):
                return cascade
        if self.options.target_speedup and self.all:
            eligible = [*filter(self.meets_goal, self.all)] or [max(self.all, key=lambda trial: trial.speedup)]
            return max(eligible, key=lambda t: (not t.candidate.lost_classes, t.candidate.score, -t.divergence))
        eligible = [*filter(self.meets_goal, self.all)] or [self._uncompressed()]
        divergences = {trial.candidate.name: trial.divergence for trial in eligible}
        chosen = choose([trial.candidate for trial in eligible], self._speeds(), self.selector.floor, divergences)
        return next(trial for trial in eligible if trial.candidate is chosen)

    def _uncompressed(self) -> Trial:
        known = next((trial for trial in self.all if trial.candidate.name == UNCOMPRESSED), None)
        return known or self.time_and_add(
            Trial(self.store.unoptimised(UNCOMPRESSED), Observation(0.0, 0.0, 0.0), "nothing")
        )

    def finalize(self, seconds: float) -> Trial:
        """Time the best trial against the original for about `seconds`, write its Paddle graph, and return it."""
        timed: list[Trial] = []
        while (best := self.best()) not in timed:  # a new timing may change which is best
            before = best.relative_speed
            self._time(best, 0 if timed else seconds)
            timed.append(best)
            correction = best.relative_speed / before
            if best.stages:  # see `correct_latencies`
                correction = replace(correction, latency_ms=1.0)
            for trial in self.all[1:]:  # all but the first were timed against each other
                if trial not in timed:
                    trial.relative_speed *= correction
        for trial in best.stages or (best,):
            self._export_in_full(trial)
        return best

    def _export_in_full(self, trial: Trial) -> None:
        if trial.spec is not None:
            exporter, path = self.store.exporter(self.model_of(trial)), trial.candidate.path
            with self.store.stopwatch("export"), self.store.folder.writing(path.parent) as staged:
                parity = exporter.save(staged / path.stem, trial.spec, trial.logit_error).differences
                for duplicate in staged.glob("*.onnx*"):  # the file that was scored stays
                    duplicate.unlink()
            trial.candidate = replace(trial.candidate, details={**trial.candidate.details, "parity": parity})

    def write_best(self, best: Trial, summary: dict[str, Any], *, final: bool) -> dict[str, Any]:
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
        shortfall = CASCADE_LOSES if self.requested_cascade not in (None, best) else ""
        return self.selector.write_results(self._speeds(), described(best), shortfall=shortfall, final=final)

    def _speeds(self) -> dict[str, Speed]:
        speeds = {trial.candidate.name: trial.relative_speed * self.original_speed for trial in self.all}
        return {"original": self.original_speed} | speeds
