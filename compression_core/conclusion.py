"""The end of a run: timing, the choice of a winner, `best/` and the report."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from compression_core.batches import Runner
from compression_core.candidates import SPEED_TIE, Candidate, choose, time_candidates, within
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.report.content import describe_candidate, describe_run
from compression_core.results import write_json
from compression_core.roster import Roster
from compression_core.serving.folder import write_served
from compression_core.serving.runtime import OnnxRunner
from compression_core.serving.timing import sample_workload
from compression_core.terminal import warn
from compression_core.vocabulary.uncut import Uncut
from compression_core.winner import check_winner

TIMING_TOKENS = 4000


def conclude(
    roster: Roster,
    tokenizer: Tokenizer | None,
    in_paddle: Callable[[Path], Runner],
    warnings: list[str],
    *,
    uncut: Uncut | None = None,
    sections: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write `best/` and the report, and return the report.

    `in_paddle` opens a saved Paddle graph by its prefix. `uncut` stands as the original, and
    `sections` are added to the report.
    """
    job, judge, folder, stopwatch = roster.job, roster.judge, roster.folder, roster.stopwatch
    options, original = job.options, replace(uncut.original if uncut else roster.original, name="original")
    floor = original.score - options.max_metric_drop
    with stopwatch("timing"):
        workload = sample_workload(job.signature, judge.features, options.serve_batch_size, TIMING_TOKENS)
        speeds = time_candidates(folder.path, original, roster.candidates, floor, workload, options.thread_count)
    if uncut:
        speeds[original.name] = uncut.on_own_tokens(speeds[original.name], judge)
    report: dict[str, Any] = {
        "original": describe_candidate(original, original, speeds),
        "best": None,
        "candidates": [describe_candidate(candidate, original, speeds) for candidate in roster.candidates],
        **(sections or {}),
    }
    winner = choose(roster.candidates, speeds, floor) if options.compresses and roster.candidates else None
    with stopwatch("scoring"):
        if winner is not None:
            reference = in_paddle((folder.path / winner.path).with_suffix(""))
            report["best"] = describe_candidate(winner, original, speeds) | {
                "met": within(floor, winner),
                "drop_interval": judge.drop_interval(original.verdict, winner.verdict, options.seed),
                "agreement": judge.agreement(winner.verdict.answers, original.verdict.answers),
                **check_winner(job, judge, roster.parity, folder.path, winner, reference),
            }
        if job.task.splits.test is not None:
            report["test"] = _score_test(job, folder.path, original, winner, uncut.job if uncut else job)
    if winner is not None:
        if report["best"]["speedup"] < 1 - SPEED_TIE:
            warn("the winner is slower than the original on this machine, so it gains only in size")
        with folder.writing("best", as_a_whole=True) as staged:
            write_served(staged, folder.path / winner.path, job, tokenizer)
    report = describe_run(job, stopwatch.seconds, warnings) | report
    with folder.writing() as staged:
        write_json(staged / "report.json", report)
    return report


def _score_test(
    job: Job, folder: Path, original: Candidate, winner: Candidate | None, original_job: Job
) -> dict[str, Any]:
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
