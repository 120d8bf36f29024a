"""A whole run on stages that the user names: train those that need it, save each, choose the threshold, hand over."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from compression_core.candidates import choose, within
from compression_core.cascade.assembly import CASCADE_LOSES, Cascade, Stage
from compression_core.cascade.difficulty import HARD, derive_difficulty, regularised, with_training_rows
from compression_core.cascade.lineup import CASCADE_FOLDER, Member, stage_folder
from compression_core.cascade.options import CascadeOptions
from compression_core.cascade.sweep import Point, Sweep
from compression_core.cautions import warn_of_a_doubtful_baseline
from compression_core.conclusion import TIMING_TOKENS, Conclusion
from compression_core.data.store import column_values
from compression_core.errors import InputError
from compression_core.export.paddle_graph import predictor_runner
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.models.framework import copying_kernels
from compression_core.models.loading import load_model
from compression_core.models.model import Model
from compression_core.pruning.surgery import lowest_layers
from compression_core.quantization.embeddings import integer_tables
from compression_core.quantization.plan import Plan
from compression_core.quantization.ptq import quantise
from compression_core.results import OutputFolder
from compression_core.roster import Roster
from compression_core.stages import Stages
from compression_core.stopwatch import Stopwatch
from compression_core.terminal import say, warn
from compression_core.training import fine_tune

SWEEP_SECONDS = 40


@copying_kernels()
def run_named_stages(
    members: Sequence[Member], judge: Judge, warnings: list[str], job: Job, folder: OutputFolder, stopwatch: Stopwatch
) -> dict[str, Any]:
    """Write the cascade and its report, and return that. The original is the last stage, once trained, in float."""
    options = job.options
    assert isinstance(options, CascadeOptions)
    makers = [StageMaker(member, options, Stages(job, judge, folder, stopwatch)) for member in members]
    if any(member.trains for member in members):
        for maker in makers:
            maker.stages.try_export(maker.load(options.seed))
    roster, stages = Roster(job, judge, folder, stopwatch), dict[int, Stage]()
    for index in reversed(range(len(members))):
        stages[index] = makers[index].make(index, roster)
    warn_of_a_doubtful_baseline(job, roster.original.score, members[-1].trains)
    *early, last = ordered = [stages[index] for index in range(len(members))]
    roster.candidates = [stage.candidate for stage in ordered]
    sweep = Sweep(judge, roster.original.verdict, [stage.verdict for stage in early], options.seed)
    point = _choose(sweep, last, roster, options)
    cascade = Cascade(roster, ordered, sweep, point, options.infer_mode, options.require_exit_distribution)
    verdict = cascade.enter(Path(CASCADE_FOLDER, "model"))
    winner = roster.candidates[-1]
    in_paddle = functools.partial(predictor_runner, input_dtype=options.input_dtype, threads=options.thread_count)
    conclusion = Conclusion(roster, members[-1].source.tokenizer, in_paddle, warnings)
    speeds = conclusion.time(roster.candidates, rounds=1, tokens=3 * TIMING_TOKENS)
    if not within(conclusion.floor, winner):
        return conclusion.hand_over(
            speeds, choose(roster.candidates, speeds, conclusion.floor), shortfall=CASCADE_LOSES
        )
    section = cascade.describe(verdict) | makers[0].notes
    conclusion.sections["cascade"] = cascade.measured(
        section, winner, roster.original, speeds[last.candidate.name], SWEEP_SECONDS
    )
    return conclusion.hand_over(speeds, winner)


def _choose(sweep: Sweep, last: Stage, roster: Roster, options: CascadeOptions) -> Point:
    """Return the user's threshold, or the lowest that is within the floor on dev and should be on new data."""
    if options.confidence_threshold is not None:
        return sweep.at(options.confidence_threshold)
    original, allowed = roster.original.score, options.max_metric_drop + 1e-9
    lost = max(original - last.verdict.score, 0)
    safe = [p for p in sweep.points if max(lost + p.risk, original - sweep.score(p, last.verdict)) <= allowed]
    return next((p for p in safe[::-1] if not roster.lost_classes(sweep.tallies(p, last.verdict))), sweep.points[0])


class StageMaker:
    """Makes one stage. Its model is fed only the inputs that it takes."""

    def __init__(self, member: Member, options: CascadeOptions, run: Stages) -> None:
        signature, judge = replace(run.job.signature, inputs=member.source.input_names), copy.copy(run.judge)
        self.member, self.options, self.notes, self.shared_judge = member, options, dict[str, Any](), run.judge
        self.job, judge.signature = replace(run.job, signature=signature), signature
        self.stages = Stages(self.job, judge, run.folder, run.stopwatch)

    def load(self, seed: int) -> Model:
        return lowest_layers(load_model(self.member.source, self.job.task.head, seed), self.member.layers)

    def make(self, index: int, roster: Roster) -> Stage:
        """Return the saved stage. The first to be made also becomes the roster's original."""
        stages, options, base = self.stages, self.options, Path(stage_folder(index))
        model = self.load(options.seed)
        if self.member.trains:
            say(f"{base}: training {self.member.layers} layers of {self.member.source.name}")
            job = self.training_job(first=index == 0)
            (model,) = stages.made("fine_tuning", model, [base], lambda: [fine_tune(model, job, stages.judge)])
        exporter = stages.exporter(model)
        if not hasattr(roster, "original"):
            stages.save_original(exporter)
            roster.original, self.shared_judge.references = stages.original, stages.judge.references
        stages.original, stages.judge.references = roster.original, self.shared_judge.references
        name, plan, error = "model", Plan(), None
        if "ptq" in options.stages:
            with stages.stopwatch("ptq"):
                rounded = next(quantise(model, self.job, exporter.runner, with_grid=False))
            name, plan, error = "int8", rounded.plan, rounded.error
        if "embeddings" in options.stages:
            name, plan = "quant_emb", replace(plan, tables=integer_tables(model, options.embedding_quantize_type))
        verdict = stages.add(exporter, base / name, plan, error)
        return Stage(stages.candidates[-1], verdict, model.shape)

    def training_job(self, *, first: bool) -> Job:
        """Less than an epoch is drawn beforehand, so that difficulty is derived only for rows that are trained on."""
        options, steps = self.options, self.job.training_steps
        train = self.job.task.splits.train.sample(steps * self.job.step_rows, options.seed)
        job = with_training_rows(self.job, train)
        if len(train) < len(self.job.task.splits.train):
            job = replace(job, options=replace(options, max_steps=steps))
        if not (first and options.dar_weight):
            return job
        if given := HARD in train.take([0])[0]:
            hard = np.fromiter(column_values(train.rows, HARD), bool)
        elif len(train) < options.difficulty_folds:
            raise InputError(
                f"{len(train)} training rows make no {options.difficulty_folds} folds; give --dar_weight 0"
            )
        else:
            with self.stages.stopwatch("difficulty"):
                hard = derive_difficulty(self.load, job, options.difficulty_folds, options.difficulty_runs)
        self.notes = {"difficulty": {"from": "column" if given else "folds", "hard": float(hard.mean())}}
        say(f"{hard.sum():,} of the {len(hard):,} training rows are hard, by {'the file' if given else 'folds'}")
        if hard.all() or not hard.any():
            warn(f"every training row is {'hard' if hard[0] else 'easy'}, so the regulariser has nothing to compare")
        return regularised(job, hard, options.dar_weight, options.confidence_margin)
