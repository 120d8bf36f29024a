"""The models that a search has tried: adding, resuming and timing them, and which of them is best."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from compression_core.batches import length
from compression_core.cascade.options import CascadeOptions
from compression_core.models.checkpoint import restore_checkpoint
from compression_core.models.loading import load_model
from compression_core.models.model import Model
from compression_core.models.source import open_source
from compression_core.pruning.flops import FlopCounter
from compression_core.quantization.spec import QuantizationSpec
from compression_core.terminal import say
from slimline.candidates.candidate import ROUNDS, SIZE_TIE, SPEED_TIE, Candidate, within
from slimline.candidates.cost import CostModel, int8_cost
from slimline.cascade.assembly import Stage
from slimline.export.exporter import ModelExporter
from slimline.report.wording import describe_change, describe_model
from slimline.runtime.timing import Speed
from slimline.search import constants
from slimline.search.plan import Plan
from slimline.search.timer import Timer
from slimline.selection.selector import UNCOMPRESSED, Selector
from slimline.storage.layout import SEARCH_FOLDER

FIRST_TIMING_TOKENS = 1500
_ONE = Speed(1.0, 1.0, 1.0)


@dataclass(eq=False)
class Trial:
    """One model. Others are known to it by their names."""

    candidate: Candidate
    made_by: str
    cost: float  # its time over the original's, by the cost model or, with `--target_speedup`, as it was timed
    stage: Stage | None = None  # its sizes and its results on dev; a cascade has none
    spec: QuantizationSpec | None = None
    logit_error: float | None = None  # None if it is float
    relative_speed: Speed = _ONE  # as it was timed, against the original's

    pruned_from: str = ""
    gain: float = 1.0  # over that model, as its sensitivity profile predicted
    saliency_factor: float = constants.SALIENCY_FACTOR  # that it showed, for the next model of that profile
    # What it learns from: the teacher's hidden states under this projection, or only the logits for a pretrained one.
    projection: np.ndarray | None = None
    pretrained: dict[str, Any] = field(default_factory=dict)  # the name and the licence of the encoder that it was

    stages: tuple[str, ...] = ()  # of a cascade
    section: dict[str, Any] = field(default_factory=dict)  # of the report, for a cascade

    @property
    def name(self) -> str:
        return self.candidate.name

    @property
    def divergence(self) -> float:
        return self.candidate.drop.divergence


class Trials:
    def __init__(self, selector: Selector, timer: Timer, plan: Plan, model: Model) -> None:
        self.selector, self.store, self.options = selector, selector.store, selector.store.options
        self.timer, self.plan, self.unpruned_model = timer, plan, model
        self.all: list[Trial] = []
        self.original_speed = Speed(math.nan, math.nan, math.nan)  # at its last timing
        self.steps_begun = 0
        self._restore()
        lengths = FlopCounter.for_lengths(np.array([*map(length, self.store.scorer.features)]), model.head_reads_cls)
        self.costs = CostModel(lengths, self.options.serve_batch_size, plan.decide("cost of INT8", int8_cost))
        baseline = CostModel(replace(lengths, head_reads_cls=False), self.options.serve_batch_size, 1.0)
        self._original_cost = baseline.total(model.config)

    # Adding models

    def step(self, make: Callable[[], Trial | None]) -> Trial | None:
        """Add and return what `make` gives, or gave at this step of an interrupted run."""
        store, self.steps_begun = self.store, self.steps_begun + 1
        if self.steps_begun <= len(self._finished):
            if trial := self._finished[self.steps_begun - 1]:
                store.candidates.append(trial.candidate)
                self.all.append(trial)
            return trial
        folder, trial = self.next_folder, make()
        if trial:
            self._time(trial)
            self.all.append(trial)
        files = [Path(name) for name in store.folder.files if Path(name).parent == folder]
        store.journal.keep(f"step {self.steps_begun}", [trial, self.plan.decisions, self.original_speed], files)
        return trial

    def _restore(self) -> None:
        """Recall the steps that an interrupted run finished, and remove the files of the one that it did not."""
        store, self._finished = self.store, list[Trial | None]()
        while noted := store.journal.recall(f"step {len(self._finished) + 1}"):
            trial, self.plan.decisions, self.original_speed = noted
            self._finished.append(trial)
        kept = {trial.candidate.path.parent for trial in self._finished if trial}
        for file in map(Path, sorted(store.folder.files)):
            if file.is_relative_to(SEARCH_FOLDER) and file.parent not in kept:
                store.folder.remove(file)
        if kept:
            say(f"the search goes on from {len(kept)} model(s)")

    @property
    def is_catching_up(self) -> bool:
        return self.steps_begun < len(self._finished)

    @property
    def next_folder(self) -> Path:
        return Path(SEARCH_FOLDER, str(len(self.all) + 1))

    def save(self, exporter: ModelExporter, spec: QuantizationSpec, error: float | None, made_by: str) -> Trial:
        """Save and score the exporter's model under `spec`, which adds that `error` to the logits."""
        store, folder, config = self.store, self.next_folder, exporter.model.config
        if exporter.model is not self.unpruned_model:
            store.save_checkpoint(exporter.model, folder)
        evaluation = store.add(exporter, folder / ("model" if error is None else "quant_emb"), spec, error, trial=True)
        candidate, costs = store.candidates[-1], self.costs if spec.inputs else self.costs.in_float()
        cost = costs.total(config, candidate.details.get("tokens", ())) / self._original_cost
        return Trial(candidate, made_by, cost, Stage(candidate, evaluation, config), spec, error)

    # Looking them up

    def named(self, name: str) -> Trial:
        return next(trial for trial in self.all if trial.name == name)

    def model_of(self, trial: Trial) -> Model:
        """Return a trial's float model. Any but the unpruned one is loaded from its checkpoint."""
        folder, like = self.store.folder.path / trial.candidate.path.parent, self.unpruned_model
        if trial.stage is None or (trial.stage.config == like.config and not (folder / "config.json").exists()):
            return like
        live = like.source.folder is None
        return restore_checkpoint(like, folder) if live else load_model(open_source(str(folder)), like.head)

    def title(self, trial: Trial) -> str:
        """Return the model's name and what it is, as in "auto/2/quant_emb (INT8, 41% of the FLOPs)"."""
        model, original = ({"path": str(c.path), **c.details} for c in (trial.candidate, self.store.original))
        return f"{trial.name} ({describe_model(model, original)})"

    def describe(self, trial: Trial) -> str:
        on_dev = describe_change(self.selector.original.score - trial.candidate.score)
        on_new_data = f"up to {trial.candidate.drop.bound:.2f} worse on new data"
        return f"{self.title(trial)}: {trial.relative_speed.throughput:.2f}x as fast, {on_dev} on dev, {on_new_data}"

    # Timing

    def _time(self, trial: Trial) -> None:
        """Time a new model briefly, against the first, which is quicker than the original. Only a target reads this."""
        first = self.all[0] if self.all else None
        share = constants.TIMING_SHARE * (5 if self.options.target_speedup else 1)
        self.time([trial], share * self.options.budget_seconds, first)
        if self.options.target_speedup:
            trial.cost = 1 / self.plan.decide(f"speed-up of {trial.name}", lambda: trial.relative_speed.throughput)

    def time(self, trials: list[Trial], seconds: float, baseline: Trial | None = None) -> None:
        """Time the trials together, against `baseline` or the original, for about `seconds`.

        With token pruning or a cascade the time depends on the text, so more text comes before more rounds.
        """
        scorer, tokens = self.store.scorer, FIRST_TIMING_TOKENS
        if not math.isnan(rate := self.original_speed.throughput * scorer.mean_length):
            cost = sum(trial.cost for trial in trials) + (baseline.cost if baseline else 1)
            tokens = max(tokens, int(seconds * rate / cost / 1.75))  # the single rows take the rest
        rounds = int(np.clip(tokens // (2 * sum(map(length, scorer.features))), 1, ROUNDS))
        speeds = self.timer.speeds(
            [t.candidate for t in trials], baseline.candidate if baseline else None, rounds, tokens
        )
        original = speeds[baseline.name] / baseline.relative_speed if baseline else speeds["original"]
        for trial in trials:
            trial.relative_speed = speeds[trial.name] / original
        if not baseline:
            self.original_speed = original

    def speeds(self) -> dict[str, Speed]:
        return {"original": self.original_speed} | {t.name: t.relative_speed * self.original_speed for t in self.all}

    # Selecting

    def meets_goal(self, trial: Trial) -> bool:
        """Tell whether a model reaches `--target_speedup` or, without one, is within the floor."""
        if target := self.options.target_speedup:
            return 1 / trial.cost >= target
        return within(self.selector.floor, trial.candidate)

    def best(self) -> Trial:
        """Return the trial for `best/`. If none meets the floor, the uncompressed model is added as one."""
        if isinstance(self.options, CascadeOptions):  # the command asks for a cascade, unless that breaks the floor
            for trial in (trial for trial in reversed(self.all) if trial.stages):
                if self.options.target_speedup or self.meets_goal(trial):
                    return trial
        passing = [*filter(self.meets_goal, self.all)]
        if self.options.target_speedup and self.all:
            eligible = passing or [min(self.all, key=lambda trial: trial.cost)]
            return max(
                eligible, key=lambda t: (not t.candidate.lost_classes, t.candidate.score, not t.stages, -t.divergence)
            )
        passing = passing or [self._uncompressed()]
        quick = [trial for trial in passing if (1 - SPEED_TIE) * trial.cost <= min(other.cost for other in passing)]
        smallest = min(trial.candidate.size_bytes for trial in quick)
        return min(
            (t for t in quick if t.candidate.size_bytes <= (1 + SIZE_TIE) * smallest), key=lambda t: t.divergence
        )

    def _uncompressed(self) -> Trial:
        if UNCOMPRESSED not in (trial.name for trial in self.all):
            self._time(trial := Trial(self.store.unoptimised(UNCOMPRESSED), "nothing", 1.0))
            self.all.append(trial)
        return self.named(UNCOMPRESSED)
