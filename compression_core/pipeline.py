"""A whole run: model, stages, candidates, measurement, then `best/` and the report."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from compression_core.candidates import SPEED_TIE, Candidate, choose, time_candidates, within
from compression_core.cautions import warn_of_a_doubtful_baseline
from compression_core.export.exporter import Exporter
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.models.framework import copying_kernels
from compression_core.models.loading import load_model
from compression_core.models.model import Model
from compression_core.quantization.plan import Plan
from compression_core.report.content import describe_candidate, describe_run
from compression_core.results import OutputFolder, export_folder, write_json
from compression_core.serving.folder import write_served
from compression_core.serving.runtime import OnnxRunner
from compression_core.serving.timing import sample_workload
from compression_core.stages import Stages, Stopwatch
from compression_core.terminal import say, warn
from compression_core.training import fine_tune
from compression_core.vocabulary.cut import Cut
from compression_core.vocabulary.stage import apply_cut
from compression_core.vocabulary.uncut import Uncut, save_uncut
from compression_core.winner import check_winner

TIMING_TOKENS = 4000


@copying_kernels()
def run_cut_pipeline(
    cut: Cut, job: Job, folder: OutputFolder, *, train_first: bool, warnings: list[str]
) -> dict[str, Any]:
    """Cut the vocabulary, and run the pipeline on the cut model as it reloads."""
    stopwatch, uncut = Stopwatch(), None
    with stopwatch("vocabulary"):
        source, cut_job, effect = apply_cut(cut, job, folder)
    judge = Judge(cut_job.task.evaluator, cut_job.signature, job.task.splits.dev, job.metric)
    if cut.source.head_kind == job.task.head.kind:
        uncut = save_uncut(cut.source, job, folder, stopwatch)
        judge.references = uncut.judge.references  # without labels, these are the uncut model's answers
    model = load_model(source, job.task.head, job.options.seed)
    return run_pipeline(
        model, cut_job, judge, folder,
        train_first=train_first, warnings=warnings, stopwatch=stopwatch, vocabulary=effect, uncut=uncut,
    )  # fmt: skip


@copying_kernels()
def run_pipeline(
    model: Model,
    job: Job,
    judge: Judge,
    folder: OutputFolder,
    *,
    train_first: bool,
    warnings: list[str],
    stopwatch: Stopwatch | None = None,
    vocabulary: dict[str, Any] | None = None,
    uncut: Uncut | None = None,
) -> dict[str, Any]:
    """Do what the options ask with `model`, which is left as it was. Write the report, and return it.

    For a model that has been cut, `vocabulary` describes the cut, and `uncut` is the trained model before it.
    """
    options, stopwatch = job.options, stopwatch or Stopwatch()
    stages = Stages(job, judge, folder, stopwatch)
    if train_first:
        with tempfile.TemporaryDirectory() as trial:  # an export that fails should fail before the training
            stages.exporter(model).save(Path(trial) / "model", Plan())
        with stopwatch("fine_tuning"):
            model = fine_tune(model, job, judge)
        stages.save_trainable(model, Path())
    exporter = stages.exporter(model)
    stages.save_original(exporter, "cut" if uncut else "original")
    if uncut and vocabulary:
        vocabulary = vocabulary | uncut.compare(stages.original)
    if uncut and train_first and stages.original.score >= uncut.original.score:
        uncut = None  # fine-tuning has made up for the cut, and its result sets the higher floor
    if uncut:
        stages.candidates.append(replace(stages.original, work="unoptimised"))
    original = replace(uncut.original if uncut else stages.original, name="original")
    warn_of_a_doubtful_baseline(job, original.score, train_first)
    if options.do_export:
        with stopwatch("export"):
            _export_float(job, exporter)
    if options.compresses:
        stages.run(exporter)
    del exporter

    floor = original.score - options.max_metric_drop
    with stopwatch("timing"):
        workload = sample_workload(job.signature, judge.features, options.serve_batch_size, TIMING_TOKENS)
        speeds = time_candidates(folder.path, original, stages.candidates, floor, workload, options.thread_count)
    if uncut:
        speeds[original.name] = uncut.on_own_tokens(speeds[original.name], judge)
    report: dict[str, Any] = {
        "original": describe_candidate(original, original, speeds),
        "best": None,
        "candidates": [describe_candidate(candidate, original, speeds) for candidate in stages.candidates],
    }
    if vocabulary:
        report["vocabulary"] = vocabulary
    winner = choose(stages.candidates, speeds, floor) if options.compresses and stages.candidates else None
    with stopwatch("scoring"):
        if winner is not None:
            report["best"] = describe_candidate(winner, original, speeds) | {
                "met": within(floor, winner),
                "drop_interval": judge.drop_interval(original.verdict, winner.verdict, options.seed),
                "agreement": judge.agreement(winner.verdict.answers, original.verdict.answers),
                **check_winner(job, judge, stages.parity, folder.path, winner),
            }
        if job.task.splits.test is not None:
            report["test"] = _score_test(job, folder.path, original, winner, uncut.job if uncut else job)
    if winner is not None:
        if report["best"]["speedup"] < 1 - SPEED_TIE:
            warn("the winner is slower than the original on this machine, so it gains only in size")
        with folder.writing("best", as_a_whole=True) as staged:
            write_served(staged, folder.path / winner.path, job, model.source.tokenizer)
    report = describe_run(job, stopwatch.seconds, warnings) | report
    with folder.writing() as staged:
        write_json(staged / "report.json", report)
    return report


def _export_float(job: Job, exporter: Exporter) -> None:
    """Write the float model, in both formats and ready to serve, to `export_model_dir`."""
    folder = export_folder(job.options)
    replacing = bool(folder.files)
    with folder.claimed(), folder.writing() as staged:
        exporter.save(staged / "model", Plan())
        write_served(staged, None, job, exporter.model.source.tokenizer)
    say(f"exported the float model to {folder.path}{', in place of an earlier export' if replacing else ''}")


def _score_test(job: Job, folder: Path, original: Candidate, winner: Candidate | None, original_job: Job) -> dict[str, Any]:
    """Score the original and the winner on the test file, which has had no say in anything."""
    options, split = job.options, job.task.splits.test
    assert split is not None
    judge = Judge(original_job.task.evaluator, original_job.signature, split, job.metric)
    before = judge(OnnxRunner(folder / original.path, options.thread_count), options.serve_batch_size)
    result: dict[str, Any] = {"rows": len(split), "labelled": split.labelled, "original": before.score}
    if winner is not None:
        if original_job is not job:  # the two have different tokenizers
            references, judge = judge.references, Judge(job.task.evaluator, job.signature, split, job.metric)
            judge.references = references
        after = judge(OnnxRunner(folder / winner.path, options.thread_count), options.serve_batch_size)
        drop = before.score - after.score
        result |= {
            "best": after.score,
            "drop": drop,
            "drop_interval": judge.drop_interval(before, after, options.seed),
        }
        if drop > options.max_metric_drop + 1e-9:
            warn(f"on {split.source} the winner loses {drop:.2f} points, more than --max_metric_drop allows on dev")
    return result
