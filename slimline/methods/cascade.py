"""A cascade of stages that the user names: train those that need it, save each, and choose the threshold."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from compression_core.cascade.options import CascadeOptions
from compression_core.data.store import column_values
from compression_core.errors import InputError
from compression_core.models.loading import load_model
from compression_core.models.model import Model
from compression_core.pruning.surgery import keep_first_layers
from compression_core.quantization.spec import QuantizationSpec
from compression_core.terminal import say, warn
from slimline.candidates.candidate import choose, within
from slimline.candidates.store import CandidateStore
from slimline.cascade.assembly import CASCADE_LOSES, Cascade, Stage, with_speeds
from slimline.cascade.difficulty import HARD, derive_difficulty, regularized
from slimline.cascade.stages import NamedStage
from slimline.cascade.sweep import Sweep
from slimline.data.task_data import TaskData
from slimline.methods.fine_tuning import fine_tune
from slimline.methods.ptq import ptq
from slimline.selection.selector import TIMING_TOKENS, Selector
from slimline.storage.layout import CASCADE_FOLDER, stage_folder
from slimline.validation.warnings import warn_of_a_doubtful_baseline

SWEEP_SECONDS = 40


def cascade_named_stages(store: CandidateStore, named: Sequence[NamedStage]) -> dict[str, Any]:
    """Write the cascade and its report, and return that. The original is the last stage, once trained, in float."""
    data, options = store.data, store.options
    assert isinstance(options, CascadeOptions)
    makers, stages = [StageMaker(stage, options, store) for stage in named], dict[int, Stage]()
    if any(stage.trains for stage in named):
        for maker in makers:
            maker.store.try_export(maker.load(options.seed))
    for index in reversed(range(len(named))):
        stages[index] = makers[index].make(index, store)
    warn_of_a_doubtful_baseline(data, store.original.score, named[-1].trains)
    *early, last = ordered = [stages[index] for index in range(len(named))]
    store.candidates = [stage.candidate for stage in ordered]
    sweep = Sweep.of(store, [stage.evaluation for stage in early])
    threshold = options.confidence_threshold
    if threshold is None:
        threshold = next((low for low in sweep.thresholds[::-1] if sweep.is_within_floor(low, last.evaluation)), 1.0)
    cascade = Cascade(store, ordered, sweep, threshold)
    evaluation = cascade.save(Path(CASCADE_FOLDER, "model"))
    selected = store.candidates[-1]
    selector = Selector(store, named[-1].source)
    speeds = selector.time(store.candidates, rounds=1, tokens=3 * TIMING_TOKENS)
    if not within(selector.floor, selected):
        return selector.write_results(speeds, choose(store.candidates, speeds, selector.floor), shortfall=CASCADE_LOSES)
    section, last_speed = cascade.describe(evaluation) | makers[0].report_fields, speeds[last.candidate.name]
    section = cascade.with_sweep_timed(section, last_speed, SWEEP_SECONDS)
    selector.sections["cascade"] = with_speeds(section, speeds["original"], last_speed, speeds[selected.name])
    return selector.write_results(speeds, selected)


class StageMaker:
    """Makes one stage. Its model is fed only the inputs that it takes, so it has a candidate store of its own."""

    def __init__(self, named: NamedStage, options: CascadeOptions, shared: CandidateStore) -> None:
        signature, scorer = replace(shared.data.signature, inputs=named.source.input_names), copy.copy(shared.scorer)
        self.named, self.options, self.report_fields = named, options, dict[str, Any]()
        self.data, scorer.signature = replace(shared.data, signature=signature), signature
        self.store = CandidateStore(shared.context, self.data, scorer)

    def load(self, seed: int) -> Model:
        return keep_first_layers(load_model(self.named.source, self.data.task.head, seed), self.named.layers)

    def make(self, index: int, shared: CandidateStore) -> Stage:
        """Return the saved stage. The first to be made also becomes the original."""
        store, options, base = self.store, self.options, Path(stage_folder(index))
        model = self.load(options.seed)
        if self.named.trains:
            say(f"{base}: training {self.named.layers} layers of {self.named.source.name}")
            data = self.training_data(first=index == 0)
            (model,) = store.run_or_restore(
                "fine_tuning", model, [base], lambda: [fine_tune(model, data, store.scorer, store.journal)]
            )
        exporter = store.exporter(model)
        if not hasattr(shared, "original"):
            store.add_original(exporter)
            shared.original, shared.scorer.references = store.original, store.scorer.references
            shared.estimator = store.estimator
        store.original, store.scorer.references = shared.original, shared.scorer.references
        store.estimator = shared.estimator

        name, spec, error = "model", QuantizationSpec(), None
        if "ptq" in options.stages:
            with store.stopwatch("ptq"):
                dynamic = next(ptq(exporter, self.data, with_grid=False))
            name, spec, error = "int8", dynamic.spec, dynamic.error
        if "embeddings" in options.stages:
            name, spec = "quant_emb", replace(spec, embeddings=exporter.quantized_embeddings)
        evaluation = store.add(exporter, base / name, spec, error)
        return Stage(store.candidates[-1], evaluation, model.config)

    def training_data(self, *, first: bool) -> TaskData:
        """Less than an epoch is drawn beforehand, so that difficulty is derived only for rows that are trained on."""
        options, steps = self.options, self.data.training_steps
        train = self.data.task.splits.train.sample(steps * self.data.step_rows, options.seed)
        data = self.data.with_splits(train=train)
        if len(train) < len(self.data.task.splits.train):
            data = replace(data, options=replace(options, max_steps=steps))
        if not (first and options.dar_weight):
            return data
        if given := HARD in train.take([0])[0]:
            hard = np.fromiter(column_values(train.rows, HARD), bool)
        elif len(train) < options.difficulty_folds:
            raise InputError(
                f"{len(train)} training rows make no {options.difficulty_folds} folds; leave out --dar_weight"
            )
        else:
            with self.store.stopwatch("difficulty"):
                hard = derive_difficulty(
                    self.load, data, self.store.journal, options.difficulty_folds, options.difficulty_runs
                )
        self.report_fields = {"difficulty": {"from": "column" if given else "folds", "hard": float(hard.mean())}}
        say(f"{hard.sum():,} of the {len(hard):,} training rows are hard, by {'the file' if given else 'folds'}")
        if hard.all() or not hard.any():
            warn(f"every training row is {'hard' if hard[0] else 'easy'}, so the regulariser has nothing to compare")
        return regularized(data, hard, options.dar_weight, options.confidence_margin)
