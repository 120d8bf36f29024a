"""A whole run: model, stages, candidates, measurement, then `best/` and the report."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import Any

from compression_core import team
from compression_core.cautions import warn_of_a_doubtful_baseline
from compression_core.conclusion import Conclusion
from compression_core.export.exporter import Exporter
from compression_core.export.paddle_graph import predictor_runner
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.models.framework import copying_kernels
from compression_core.models.loading import load_model
from compression_core.models.model import Model
from compression_core.quantization.plan import Plan
from compression_core.results import OutputFolder, export_folder
from compression_core.search.auto import Search
from compression_core.search.cascading import CascadeSearch, suits_a_cascade
from compression_core.serving.folder import write_served
from compression_core.stages import Stages
from compression_core.stopwatch import Stopwatch
from compression_core.terminal import say
from compression_core.training import fine_tune
from compression_core.vocabulary.cut import Cut
from compression_core.vocabulary.stage import apply_cut, open_cut
from compression_core.vocabulary.uncut import Uncut, save_uncut


@copying_kernels()
def run_cut_pipeline(
    cut: Cut, job: Job, folder: OutputFolder, stopwatch: Stopwatch, *, train_first: bool, warnings: list[str]
) -> dict[str, Any]:
    """Cut the vocabulary, and run the pipeline on the cut model as it reloads."""
    uncut = None
    with stopwatch("vocabulary"):
        source, cut_job, effect = apply_cut(cut, job, folder)
    judge = Judge(cut_job.task.evaluator, cut_job.signature, job.task.splits.dev, job.metric)
    if cut.source.head_kind == job.task.head.kind:
        uncut = save_uncut(cut.source, job, folder, stopwatch)
        judge.references = uncut.judge.references  # without labels, these are the uncut model's answers
    model = load_model(source, job.task.head, job.options.seed)
    return run_pipeline(
        model, cut_job, judge, folder, stopwatch,
        train_first=train_first, warnings=warnings, vocabulary=effect, uncut=uncut,
    )  # fmt: skip


@copying_kernels()
def run_pipeline(
    model: Model,
    job: Job,
    judge: Judge,
    folder: OutputFolder,
    stopwatch: Stopwatch,
    *,
    train_first: bool,
    warnings: list[str],
    vocabulary: dict[str, Any] | None = None,
    uncut: Uncut | None = None,
) -> dict[str, Any]:
    """Do what the options ask with `model`, which is left as it was. Write the report, and return it.

    For a model that has been cut, `vocabulary` describes the cut, and `uncut` is the trained model before it.
    """
    options = job.options
    stages = Stages(job, judge, folder, stopwatch)
    team.enlist(job)
    if train_first:
        stages.try_export(model)
        (model,) = stages.made("fine_tuning", model, [Path()], lambda: [fine_tune(model, job, judge)])
    exporter = stages.exporter(model)
    stages.save_original(exporter, "cut" if uncut else "original")
    if uncut and vocabulary:
        vocabulary = vocabulary | uncut.compare(stages.original)
    if uncut and train_first and stages.original.score >= uncut.original.score:
        uncut = None  # fine-tuning has made up for the cut, and its result sets the higher floor
    if uncut:
        stages.uncut = uncut.original.verdict
        stages.candidates.append(stages.unoptimised(stages.original.name))
    warn_of_a_doubtful_baseline(job, (uncut or stages).original.score, train_first)
    if options.do_export:
        with stopwatch("export"):
            _export_float(job, exporter)
    in_paddle = functools.partial(predictor_runner, input_dtype=options.input_dtype, threads=options.thread_count)
    sections = {"vocabulary": vocabulary} if vocabulary else {}
    conclusion = Conclusion(stages, model.source.tokenizer, in_paddle, warnings, uncut, sections)
    if options.compresses and "auto" in options.stages:
        search = (CascadeSearch if suits_a_cascade(stages) else Search)(stages, conclusion, model)
        try:
            obstacle = search.start(exporter)
            return search.finish(obstacle or search.go_on())
        except KeyboardInterrupt:
            return search.stop()
    if options.compresses:
        stages.run(exporter)
    return conclusion.by_the_floor()


@copying_kernels()
def assist(job: Job, model: Model | None, cut: Cut | None) -> dict[str, Any]:
    """Help the first process with its run, and return its report."""
    if cut is None:
        return team.assist(model, job)
    with tempfile.TemporaryDirectory() as own:
        cut.save(Path(own))
        source, job = open_cut(Path(own), job)
        model = load_model(source, job.task.head, job.options.seed)
    return team.assist(model, job)


def _export_float(job: Job, exporter: Exporter) -> None:
    """Write the float model, in both formats and ready to serve, to `export_model_dir`."""
    folder = export_folder(job.options)
    replacing = bool(folder.files)
    with folder.claimed(), folder.writing() as staged:
        exporter.save(staged / "model", Plan())
        write_served(staged, job, exporter.model.source.tokenizer)
    say(f"exported the float model to {folder.path}{', in place of an earlier export' if replacing else ''}")
