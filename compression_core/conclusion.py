"""The end of a run: timing, the choice of a winner, `best/` and the report."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from compression_core.batches import Runner
from compression_core.candidates import ROUNDS, SPEED_TIE, Candidate, choose, time_candidates, within
from compression_core.export.onnx_files import copy_graph
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.report.changes import describe_changes
from compression_core.report.content import describe_candidate, describe_run
from compression_core.report.page import render_page
from compression_core.results import write_json
from compression_core.roster import Roster
from compression_core.serving.folder import write_served
from compression_core.serving.runtime import OnnxRunner
from compression_core.serving.timing import Speed, sample_workload
from compression_core.terminal import warn
from compression_core.vocabulary.uncut import Uncut
from compression_core.winner import check_winner

TIMING_TOKENS = 4000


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
        winner = choose(candidates, speeds, self.floor) if self.roster.job.options.compresses and candidates else None
        return self.hand_over(speeds, winner, met=winner is not None and within(self.floor, winner))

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
        self, speeds: Mapping[str, Speed], winner: Candidate | None, *, met: bool, final: bool = True
    ) -> dict[str, Any]:
        """Write `best/` and the reports, and return the report.

        Only a `final` winner gets the slow checks, and sees the test file.
        """
        roster, original = self.roster, self.original
        job, folder = roster.job, roster.folder
        report: dict[str, Any] = {
            "original": describe_candidate(original, original, speeds),
            "best": None,
            "candidates": [describe_candidate(candidate, original, speeds) for candidate in roster.candidates],
            **self.sections,
        }
        with roster.stopwatch("scoring"):
            if winner is not None:
                report["best"] = (
                    describe_candidate(winner, original, speeds) | {"met": met} | self._examine(winner, final)
                )
                report["changes"] = describe_changes(roster.judge, original.verdict, winner.verdict)
            if final and job.task.splits.test is not None:
                report["test"] = _score_test(job, folder.path, original, winner, (self.uncut or roster).job)
        if winner is not None:
            if final and report["best"]["speedup"] < 1 - SPEED_TIE:
                warn("the winner is slower than the original on this machine, so it gains only in size")
            with folder.writing("best", as_a_whole=True, durably=True) as staged:
                copy_graph(folder.path / winner.path, staged / "model.onnx")
                write_served(staged, job, self.tokenizer, winner.route)
        report = describe_run(job, roster.stopwatch.seconds, self.warnings) | report
        with folder.writing(durably=True) as staged:
            write_json(staged / "report.json", report)
            (staged / "report.html").write_text(render_page(report), "utf-8", errors="replace")
        return report

    def _examine(self, winner: Candidate, in_full: bool) -> dict[str, Any]:
        job, judge, path, before = self.roster.job, self.roster.judge, self.roster.folder.path, self.original.verdict
        found = {
            "drop_interval": judge.drop_interval(before, winner.verdict, job.options.seed),
            "agreement": judge.agreement(winner.verdict.answers, before.answers),
        }
        if not in_full:
            return found

        def in_paddle(graph: Path) -> Runner:
            return self.in_paddle((path / graph).with_suffix(""))

        reference = winner.route.reference(in_paddle) if winner.route else in_paddle(winner.path)
        return found | check_winner(job, judge, self.roster.parity, path, winner, reference)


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
        if drop > options.max_metric_drop + 1e-9 and options.speed_target is None:
            warn(f"on {split.source} the winner loses {drop:.2f} points, more than --max_metric_drop allows on dev")
    return result
