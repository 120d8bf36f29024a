"""The end of a run: timing, the choice of a winner, `best/` and the report."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from compression_core.batches import Runner
from compression_core.candidates import ROUNDS, SPEED_TIE, UNOPTIMISED, Candidate, choose, time_candidates, within
from compression_core.export.onnx_endings import endings_of
from compression_core.export.onnx_files import copy_graph
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.report.changes import describe_changes
from compression_core.report.content import describe_candidate, describe_run
from compression_core.report.page import render_page
from compression_core.results import write_json
from compression_core.roster import Roster
from compression_core.serving.folder import write_served
from compression_core.serving.runtime import OnnxRunner, graph_size
from compression_core.serving.timing import Speed, sample_workload
from compression_core.subwords import Subwords, find_subwords
from compression_core.terminal import warn
from compression_core.vocabulary.uncut import Uncut
from compression_core.winner import check_winner

TIMING_TOKENS = 4000
LEAST_LAG_MS = 1.0  # for a batch; a smaller difference between two models is within the noise of timing them
UNCOMPRESSED = "uncompressed"  # the original, as a candidate of the search


@dataclass
class Conclusion:
    """`in_paddle` opens a saved Paddle graph by its prefix, `uncut` stands as the original, and the report gains
    `sections`.
    """

    roster: Roster
    tokenizer: Tokenizer | None
    in_paddle: Callable[[Path], Runner]
    warnings: list[str]
    uncut: Uncut | None = None
    sections: dict[str, Any] = field(default_factory=dict)

    @property
    def original(self) -> Candidate:
        return replace((self.uncut or self.roster).original, name="original")

    @property
    def floor(self) -> float:
        return self.original.score - self.roster.job.options.max_metric_drop

    def by_the_floor(self) -> dict[str, Any]:
        """Time every candidate, hand over the fastest within the floor, and return the report."""
        candidates = self.roster.candidates
        speeds = self.time(candidates)
        compresses = self.roster.job.options.compresses and candidates
        return self.hand_over(speeds, choose(candidates, speeds, self.floor) if compresses else None)

    def time(
        self,
        candidates: Sequence[Candidate],
        rounds: int = ROUNDS,
        beside: Candidate | None = None,
        tokens: int = TIMING_TOKENS,
    ) -> dict[str, Speed]:
        """Return the speeds of `candidates`, and of the original or else of `beside`, by name."""
        job, judge, base = self.roster.job, self.roster.judge, beside or self.original
        with self.roster.stopwatch("timing"):
            workload = sample_workload(job.signature, judge.features, job.options.serve_batch_size, tokens)
            speeds = time_candidates(
                self.roster.folder.path, base, candidates, self.floor, workload, job.options.thread_count, rounds
            )
        if self.uncut and not beside:
            speeds[base.name] = self.uncut.on_own_tokens(speeds[base.name], judge)
        return speeds

    def hand_over(
        self, speeds: Mapping[str, Speed], winner: Candidate | None, *, shortfall: str = "", final: bool = True
    ) -> dict[str, Any]:
        """Write `best/` and the reports, and return the report. The original replaces a winner that breaks the floor.

        `shortfall` is what the caller could not do as it was asked. Only a `final` winner gets the slow checks, and
        sees the test file.
        """
        roster, original = self.roster, self.original
        job, folder = roster.job, roster.folder
        if winner and job.options.speed_target is None and not within(self.floor, winner):
            winner = original
        report: dict[str, Any] = {
            "original": _describe(original, original, speeds),
            "best": None,
            "shortfall": None,
            "candidates": [_describe(candidate, original, speeds) for candidate in roster.candidates],
            **self.sections,
        }
        with roster.stopwatch("scoring"):
            if winner is not None:
                best = _describe(winner, original, speeds) | self._examine(winner, final)
                report["best"] = best | {"met": bool(best["speedup"] >= (job.options.speed_target or 0))}
                report["shortfall"] = self._shortfall(winner, speeds) or shortfall or None
                report["changes"] = describe_changes(roster.judge, original.verdict, winner.verdict)
                with folder.writing("best", as_a_whole=True, durably=True) as staged:
                    endings = endings_of(winner, original, job.task, self._subwords)
                    copy_graph(folder.path / winner.path, staged / "model.onnx", endings)
                    report["best"]["size_bytes"] = graph_size(staged / "model.onnx")
                    write_served(staged, self._maker(winner).job, (self._uncut(winner) or self).tokenizer, winner.route)
            if final and job.task.splits.test is not None:
                jobs = self._maker(original).job, self._maker(winner).job if winner else None
                report["test"] = _score_test(folder.path, original, *jobs)
        report = describe_run(job, roster.stopwatch.seconds, self.warnings) | report
        with folder.writing(durably=True) as staged:
            write_json(staged / "report.json", report)
            (staged / "report.html").write_text(render_page(report), "utf-8", errors="replace")
        return report

    def _uncut(self, candidate: Candidate) -> Uncut | None:
        return self.uncut if candidate.name == self.original.name else None

    def _maker(self, candidate: Candidate) -> Uncut | Roster:
        """Return what has the job and the judge that tokenise for a model."""
        return self._uncut(candidate) or self.roster

    def _shortfall(self, winner: Candidate, speeds: Mapping[str, Speed]) -> str:
        """Say why the winner is not what the user asked for, if it is not."""
        options, ours, theirs = self.roster.job.options, speeds[winner.name], speeds[self.original.name]
        speedup = ours.throughput / theirs.throughput
        if target := options.speed_target:
            return f"no model is {target:g}x as fast, so best/ is the fastest" if speedup < target else ""
        compressed = any(c.work != UNOPTIMISED and within(self.floor, c) for c in self.roster.candidates)
        if winner.name in (self.original.name, UNCOMPRESSED) or not compressed:
            served = "has only its vocabulary cut" if self.uncut and not self._uncut(winner) else "is the original"
            return f"no faster model is within the floor, so best/ {served}"
        lag_ms = 1000 * options.serve_batch_size * (1 / ours.throughput - 1 / theirs.throughput)
        slower = speedup < 1 - SPEED_TIE and lag_ms > LEAST_LAG_MS
        return "best/ is slower than the original on this machine, so it gains only in size" if slower else ""

    @functools.cached_property
    def _subwords(self) -> Subwords | None:
        return find_subwords(self.tokenizer, self.roster.job.task.outputs, self.roster.judge.features)

    def _examine(self, winner: Candidate, in_full: bool) -> dict[str, Any]:
        maker, path, before = self._maker(winner), self.roster.folder.path, self.original.verdict
        job, judge, unchanged = maker.job, maker.judge, winner.path == self.original.path
        found = {
            "drop_interval": None if unchanged else judge.drop_interval(before, winner.verdict, job.options.seed),
            "agreement": judge.agreement(winner.verdict.answers, before.answers),
        }
        if not in_full:
            return found

        def in_paddle(graph: Path) -> Runner:
            return self.in_paddle((path / graph).with_suffix(""))

        reference = winner.route.reference(in_paddle) if winner.route else in_paddle(winner.path)
        return found | check_winner(job, judge, self.roster.parity, path, winner, reference)


def _describe(candidate: Candidate, original: Candidate, speeds: Mapping[str, Speed]) -> dict[str, Any]:
    described = describe_candidate(candidate, original, speeds)
    if candidate.joined_score < math.inf:
        described["joined_drop"] = original.score - candidate.joined_score
    return described | {"lost_classes": list(candidate.lost_classes)}


def _score_test(folder: Path, original: Candidate, original_job: Job, job: Job | None) -> dict[str, Any]:
    """Score the original and, with its `job`, the model in `best/` on the test file, which has had no say in either."""
    options, split = original_job.options, original_job.task.splits.test
    assert split is not None
    judge = Judge(original_job.task.evaluator, original_job.signature, split, original_job.metric)
    before = judge(OnnxRunner(folder / original.path, options.thread_count), options.serve_batch_size)
    result: dict[str, Any] = {"rows": len(split), "labelled": split.labelled, "original": before.score}
    if job is not None:
        if original_job is not job:  # the two have different tokenizers
            references, judge = judge.references, Judge(job.task.evaluator, job.signature, split, job.metric)
            judge.references = references
        after = judge(OnnxRunner(folder / "best" / "model.onnx", options.thread_count), options.serve_batch_size)
        drop = before.score - after.score
        result |= {
            "best": after.score,
            "drop": drop,
            "drop_interval": judge.drop_interval(before, after, options.seed),
        }
        if drop > options.max_metric_drop + 1e-9 and options.speed_target is None:
            warn(f"on {split.source} the winner loses {drop:.2f} points, more than --max_metric_drop allows on dev")
    return result
