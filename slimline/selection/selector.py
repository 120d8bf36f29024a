"""The end of a run: timing, the choice of a model, `best/` and the report."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from compression_core.batches import Runner, length
from compression_core.terminal import warn
from slimline.candidates.candidate import ROUNDS, SPEED_TIE, UNOPTIMISED, Candidate, choose, time_candidates, within
from slimline.candidates.store import CandidateStore
from slimline.data.subwords import Subwords, find_subwords
from slimline.data.task_data import TaskData
from slimline.evaluation.scorer import Scorer
from slimline.export.onnx_files import copy_graph
from slimline.export.paddle_graph import predictor_runner
from slimline.export.served import write_served
from slimline.graph_ptq.exporter import GraphExporter
from slimline.report.page import render_page
from slimline.runtime.session import OnnxRunner, graph_size
from slimline.runtime.timing import Speed, sample_workload
from slimline.selection.changes import describe_changes
from slimline.selection.checks import check_selected
from slimline.selection.content import describe_candidate, describe_run
from slimline.selection.endings import endings_of
from slimline.storage.output_folder import write_json

TIMING_TOKENS = 4000
LEAST_LAG_MS = 1.0  # for a batch; a smaller difference between two models is within the noise of timing them
UNCOMPRESSED = "uncompressed"  # the original, as a candidate of the search


@dataclass(frozen=True)
class Uncut:
    """A model from before its vocabulary was cut, with what tokenises for it. It stands as the original."""

    original: Candidate
    data: TaskData
    scorer: Scorer
    tokenizer: Tokenizer

    def on_own_tokens(self, speed: Speed, timed: Scorer) -> Speed:
        """Return its `speed`, which was taken on the cut tokens of `timed`, for its own shorter texts."""
        ratio = sum(map(length, timed.features)) / sum(map(length, self.scorer.features))
        return Speed(speed.latency_ms / ratio, speed.throughput * ratio)


@dataclass
class Selector:
    store: CandidateStore
    tokenizer: Tokenizer | None
    uncut: Uncut | None = None
    graph: GraphExporter | None = None  # an exported graph has inputs and outputs of its own
    sections: dict[str, Any] = field(default_factory=dict)  # for the report

    @property
    def original(self) -> Candidate:
        return replace((self.uncut or self.store).original, name="original")

    @property
    def floor(self) -> float:
        return self.original.score - self.store.data.options.max_metric_drop

    def select_by_the_floor(self) -> dict[str, Any]:
        """Time every candidate, hand over the fastest within the floor, and return the report."""
        candidates = self.store.candidates
        speeds = self.time(candidates)
        compresses = self.store.data.options.compresses and candidates
        return self.hand_over(speeds, choose(candidates, speeds, self.floor) if compresses else None)

    def time(
        self,
        candidates: Sequence[Candidate],
        rounds: int = ROUNDS,
        beside: Candidate | None = None,
        tokens: int = TIMING_TOKENS,
    ) -> dict[str, Speed]:
        """Return the speeds of `candidates`, and of the original or else of `beside`, by name."""
        data, scorer, base = self.store.data, self.store.scorer, beside or self.original
        with self.store.stopwatch("timing"):
            workload = sample_workload(data.signature, scorer.features, data.options.serve_batch_size, tokens)
            speeds = time_candidates(
                self.store.folder.path, base, candidates, self.floor, workload, data.options.thread_count, rounds
            )
        if self.uncut and not beside:
            speeds[base.name] = self.uncut.on_own_tokens(speeds[base.name], scorer)
        return speeds

    def hand_over(
        self, speeds: Mapping[str, Speed], selected: Candidate | None, *, shortfall: str = "", final: bool = True
    ) -> dict[str, Any]:
        """Write `best/` and the reports, and return the report. The original replaces a selected model that breaks the floor.

        `shortfall` is what the caller could not do as it was asked. Only a `final` selection gets the slow checks, and
        sees the test file.
        """
        store, original = self.store, self.original
        data, folder = store.data, store.folder
        if selected and data.options.speed_target is None and not within(self.floor, selected):
            selected = original
        report: dict[str, Any] = {
            "original": _describe(original, original, speeds),
            "best": None,
            "shortfall": None,
            "candidates": [_describe(candidate, original, speeds) for candidate in store.candidates],
            **self.sections,
        }
        with store.stopwatch("scoring"):
            if selected is not None:
                best = _describe(selected, original, speeds) | self._examine(selected, final)
                report["best"] = best | {"met": bool(best["speedup"] >= (data.options.speed_target or 0))}
                report["shortfall"] = self._shortfall(selected, speeds) or shortfall or None
                report["changes"] = describe_changes(store.scorer, original.evaluation, selected.evaluation)
                with folder.writing("best", as_a_whole=True, durably=True) as staged:
                    endings = endings_of(selected, original, data.task, self._subwords)
                    copy_graph(folder.path / selected.path, staged / "model.onnx", endings)
                    report["best"]["size_bytes"] = graph_size(staged / "model.onnx")
                    cascade = {"cascade": selected.route.settings} if selected.route else {}
                    write_served(
                        staged, self._maker(selected).data, (self._uncut(selected) or self).tokenizer, **cascade
                    )
            if final and data.task.splits.test is not None:
                both = self._maker(original).data, self._maker(selected).data if selected else None
                report["test"] = _score_test(folder.path, original, *both)
        report = describe_run(data, store.stopwatch.seconds, store.context.warnings) | report
        with folder.writing(durably=True) as staged:
            write_json(staged / "report.json", report)
            (staged / "report.html").write_text(render_page(report), "utf-8", errors="replace")
        return report

    def _uncut(self, candidate: Candidate) -> Uncut | None:
        return self.uncut if candidate.name == self.original.name else None

    def _maker(self, candidate: Candidate) -> Uncut | CandidateStore:
        """Return what has the data and the scorer that tokenise for a model."""
        return self._uncut(candidate) or self.store

    def _shortfall(self, selected: Candidate, speeds: Mapping[str, Speed]) -> str:
        """Say why the selected model is not what the user asked for, if it is not."""
        options, ours, theirs = self.store.data.options, speeds[selected.name], speeds[self.original.name]
        speedup = ours.throughput / theirs.throughput
        if target := options.speed_target:
            return f"no model is {target:g}x as fast, so best/ is the fastest" if speedup < target else ""
        compressed = any(c.work != UNOPTIMISED and within(self.floor, c) for c in self.store.candidates)
        if selected.name in (self.original.name, UNCOMPRESSED) or not compressed:
            served = "has only its vocabulary cut" if self.uncut and not self._uncut(selected) else "is the original"
            return f"no faster model is within the floor, so best/ {served}"
        lag_ms = 1000 * options.serve_batch_size * (1 / ours.throughput - 1 / theirs.throughput)
        slower = speedup < 1 - SPEED_TIE and lag_ms > LEAST_LAG_MS
        return "best/ is slower than the original on this machine, so it gains only in size" if slower else ""

    @functools.cached_property
    def _subwords(self) -> Subwords | None:
        return find_subwords(self.tokenizer, self.store.data.task.outputs, self.store.scorer.features)

    def _examine(self, selected: Candidate, in_full: bool) -> dict[str, Any]:
        maker, path, before = self._maker(selected), self.store.folder.path, self.original.evaluation
        data, scorer, unchanged = maker.data, maker.scorer, selected.path == self.original.path
        found = {
            "drop_interval": None
            if unchanged
            else scorer.drop_interval(before, selected.evaluation, data.options.seed),
            "agreement": scorer.agreement(selected.evaluation.answers, before.answers),
        }
        if not in_full:
            return found

        def in_paddle(graph: Path) -> Runner:
            prefix, options = (path / graph).with_suffix(""), data.options
            if self.graph:
                return self.graph.predictor(prefix)
            return predictor_runner(prefix, options.input_dtype, options.thread_count)

        reference = selected.route.reference(in_paddle) if selected.route else in_paddle(selected.path)
        return found | check_selected(data, scorer, self.store.parity, path, selected, reference)


def _describe(candidate: Candidate, original: Candidate, speeds: Mapping[str, Speed]) -> dict[str, Any]:
    described = describe_candidate(candidate, original, speeds)
    if candidate.joined_score < math.inf:
        described["joined_drop"] = original.score - candidate.joined_score
    return described | {"lost_classes": list(candidate.lost_classes)}


def _score_test(folder: Path, original: Candidate, original_data: TaskData, data: TaskData | None) -> dict[str, Any]:
    """Score the original and, with its `data`, the model in `best/` on the test file, which has had no say in either."""
    options, split = original_data.options, original_data.task.splits.test
    assert split is not None
    scorer = Scorer(original_data.task.evaluator, original_data.signature, split, original_data.metric)
    before = scorer(OnnxRunner(folder / original.path, options.thread_count), options.serve_batch_size)
    result: dict[str, Any] = {"rows": len(split), "labelled": split.labelled, "original": before.score}
    if data is not None:
        if original_data is not data:  # the two have different tokenizers
            references, scorer = scorer.references, Scorer(data.task.evaluator, data.signature, split, data.metric)
            scorer.references = references
        after = scorer(OnnxRunner(folder / "best" / "model.onnx", options.thread_count), options.serve_batch_size)
        drop = before.score - after.score
        result |= {
            "best": after.score,
            "drop": drop,
            "drop_interval": scorer.drop_interval(before, after, options.seed),
        }
        if drop > options.max_metric_drop + 1e-9 and options.speed_target is None:
            warn(
                f"on {split.source} the selected model loses {drop:.2f} points, more than --max_metric_drop allows on dev"
            )
    return result
