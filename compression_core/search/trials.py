"""The search's models: each is quantised, saved, scored and timed on its way in, and the best is handed over."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from compression_core.candidates import ROUNDS, Candidate, choose, within
from compression_core.conclusion import Conclusion
from compression_core.export.exporter import Exporter
from compression_core.options import SEARCH_FOLDER
from compression_core.quantization.embeddings import integer_tables
from compression_core.quantization.plan import Plan
from compression_core.quantization.ptq import quantise, quantise_like
from compression_core.search.divergence import divergence
from compression_core.search.evidence import Sighting, points_per_divergence, sight
from compression_core.serving.timing import Speed
from compression_core.stages import Stages
from compression_core.terminal import say

CALIBRATION_TOKENS = 1000


@dataclass
class Trial:
    candidate: Candidate
    sighting: Sighting
    made_by: str
    ratio: Speed  # its latency and throughput over the original's, when they were last timed together

    @property
    def speedup(self) -> float:
        return self.ratio.throughput

    @property
    def divergence(self) -> float:
        return self.sighting.divergence


class Trials:
    def __init__(self, stages: Stages, conclusion: Conclusion) -> None:
        self.stages, self.conclusion, self.options = stages, conclusion, stages.job.options
        self.all: list[Trial] = []
        self.base = Speed(math.nan, math.nan)  # the original's, at the last timing
        self.round_seconds = math.inf  # what a round of timing one model takes

    def plan_for(
        self, exporter: Exporter, logit_error: float | None, like: Plan | None = None
    ) -> tuple[Plan, float | None]:
        """Return the quickest plan within `logit_error`, and its own error. For None, all stays float.

        With `like`, that plan says which products to spare, which saves most of the time.
        """
        if logit_error is None:
            return Plan(), None
        rows = max(4, int(CALIBRATION_TOKENS / self.stages.judge.mean_length))
        options = replace(
            self.options, max_logit_error=logit_error, algo_list=("mse",), batch_size_list=(rows,), batch_num_list=(1,)
        )
        given = exporter.model, replace(self.stages.job, options=options), exporter.runner
        with self.stages.stopwatch("ptq"):
            stored = quantise_like(*given, like) if like else [*quantise(*given)][-1]
            tables = integer_tables(exporter.model, self.options.embedding_quantize_type)
        return replace(stored.plan, tables=tables), stored.error

    def enter(self, exporter: Exporter, plan: Plan, error: float | None, made_by: str, *, trainable: bool) -> Trial:
        stages, base = self.stages, Path(SEARCH_FOLDER, str(len(self.all) + 1))
        if trainable:
            stages.save_trainable(exporter.model, base)
        verdict = stages.add(exporter, base / ("model" if error is None else "quant_emb"), plan, error)
        original, task = stages.original.verdict, stages.job.task
        moved = divergence(verdict.logits, original.logits, task.outputs)
        sighting = sight(stages.judge, original, verdict, moved, len(task.splits.dev), self.options.seed)
        trial = self._admit(stages.candidates[-1], sighting, made_by)
        say(f"{trial.candidate.name}: {trial.speedup:.2f}x as fast, and {self.expected_drop(trial):.2f} expected drop")
        return trial

    def enter_uncompressed(self) -> Trial:
        candidate = replace(self.stages.original, name="uncompressed", work="unoptimised")
        return self._admit(candidate, Sighting(0.0, 0.0, 0.0), "nothing")

    def _admit(self, candidate: Candidate, sighting: Sighting, made_by: str) -> Trial:
        trial = Trial(candidate, sighting, made_by, Speed(1.0, 1.0))
        self.race([trial], 0.01 * self.options.budget_seconds)
        self.all.append(trial)
        return trial

    def race(self, trials: list[Trial], seconds: float) -> None:
        """Time `trials` beside the original, for about `seconds` or else one round."""
        models = (1 + len(trials)) / 2
        start, rounds = time.monotonic(), max(1, min(ROUNDS, int(seconds / (self.round_seconds * models))))
        speeds = self.conclusion.time([trial.candidate for trial in trials], rounds)
        self.round_seconds, self.base = (time.monotonic() - start) / rounds / models, speeds["original"]
        for trial in trials:
            trial.ratio = speeds[trial.candidate.name] / self.base

    @property
    def _slope(self) -> float:
        return points_per_divergence([trial.sighting for trial in self.all])

    @property
    def limit(self) -> float:
        """The largest divergence that should still meet the floor."""
        allowed = max(self.stages.original.score - self.conclusion.floor, 0)
        limit, last = allowed / self._slope if self._slope else math.inf, self.all[-1]
        return limit if within(self.conclusion.floor, last.candidate) else min(limit, 0.9 * last.divergence)

    def expected_drop(self, trial: Trial) -> float:
        """Return a cautious estimate of the drop on new data. A cut of the vocabulary adds what it lost on dev."""
        return self.conclusion.original.score - self.stages.original.score + self._slope * trial.divergence

    def meets(self, trial: Trial) -> bool:
        if self.options.target_speedup:
            return trial.speedup >= self.options.target_speedup
        safe = self.expected_drop(trial) <= self.options.max_metric_drop + 1e-9
        return safe and within(self.conclusion.floor, trial.candidate)

    def best(self) -> Trial:
        """Return the trial to hand over. If none meets the floor, the uncompressed model becomes one."""
        if self.options.target_speedup and self.all:
            eligible = [*filter(self.meets, self.all)] or [max(self.all, key=lambda trial: trial.speedup)]
            return max(eligible, key=lambda trial: (trial.candidate.score, -trial.divergence))
        if not any(self.meets(trial) or trial.made_by == "nothing" for trial in self.all):
            self.enter_uncompressed()
        eligible = [*filter(self.meets, self.all)] or self.all
        chosen = choose([trial.candidate for trial in eligible], self._speeds(), self.conclusion.floor)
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
        return self.conclusion.hand_over(self._speeds(), described(best), met=self.meets(best), final=final)

    def _speeds(self) -> dict[str, Speed]:
        return {"original": self.base} | {trial.candidate.name: trial.ratio * self.base for trial in self.all}
