"""The end of a run: timing, the choice of a model, `best/` and the report."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from compression_core.batches import Runner, length
from compression_core.models.source import Source
from compression_core.models.weights import PADDLE_WEIGHTS
from slimline.candidates.candidate import ROUNDS, SPEED_TIE, UNOPTIMISED, Candidate, choose, time_candidates, within
from slimline.candidates.store import CandidateStore
from slimline.data.subwords import Subwords, find_subwords
from slimline.data.task_data import TaskData
from slimline.evaluation.scorer import Scorer
from slimline.export.onnx_files import copy_graph
from slimline.export.paddle_graph import predictor_runner
from slimline.export.served import write_served
from slimline.graph_ptq.exporter import GraphExporter
from slimline.report.card import licence_of, render_card
from slimline.report.page import render_page
from slimline.runtime.card import CARD
from slimline.runtime.session import graph_size
from slimline.runtime.timing import Speed, sample_workload
from slimline.selection.changes import describe_changes
from slimline.selection.checks import check_endings, check_selected, score_test_file
from slimline.selection.content import describe_candidate, describe_run
from slimline.selection.endings import endings_of
from slimline.storage.layout import BEST, REPORT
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
    source: Source

    def on_own_tokens(self, speed: Speed, timed: Scorer) -> Speed:
        """Return its `speed`, which was taken on the cut tokens of `timed`, for its own shorter texts."""
        ratio = sum(map(length, timed.features)) / sum(map(length, self.scorer.features))
        return Speed(speed.latency_ms / ratio, speed.throughput * ratio, speed.p95_ms / ratio)


@dataclass
class Selector:
    """Times the candidates of a store, and writes the selected one to `best/`, with the reports."""

    store: CandidateStore
    source: Source
    uncut: Uncut | None = None
    graph: GraphExporter | None = None  # an exported graph has inputs and outputs of its own
    named: Source | None = None  # the model that the user named, if `source` is a cut of it
    sections: dict[str, Any] = field(default_factory=dict)  # for the report

    @property
    def original(self) -> Candidate:
        return replace((self.uncut or self.store).original, name="original")

    @property
    def floor(self) -> float:
        return self.original.score - self.store.options.max_metric_drop

    def select_by_the_floor(self) -> dict[str, Any]:
        """Time every candidate, select the fastest within the floor, and return the report."""
        candidates = self.store.candidates
        speeds = self.time(candidates)
        compresses = self.store.options.compresses and candidates
        return self.write_results(speeds, choose(candidates, speeds, self.floor) if compresses else None)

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
            if rounds > 2:  # single rows are slow, and their median needs fewer
                workload = replace(workload, singles=workload.singles[:: 4 if workload.singles[32:] else 1])
            speeds = time_candidates(
                self.store.folder.path, base, candidates, self.floor, workload, data.options.thread_count, rounds
            )
        if self.uncut and not beside:
            speeds[base.name] = self.uncut.on_own_tokens(speeds[base.name], scorer)
        return speeds

    def write_results(
        self, speeds: Mapping[str, Speed], selected: Candidate | None, *, shortfall: str = "", final: bool = True
    ) -> dict[str, Any]:
        """Write `best/` and the reports, and return the report. The original replaces a model below the floor.

        `shortfall` is what the caller could not do as it was asked. Only a `final` selection gets the slow checks, and
        sees the test file.
        """
        store, original = self.store, self.original
        data, folder = store.data, store.folder
        if selected and data.options.speed_target is None and not within(self.floor, selected):
            selected = original
        report: dict[str, Any] = {
            "original": describe_candidate(original, original, speeds),
            "best": None,
            "shortfall": None,
            "candidates": [describe_candidate(candidate, original, speeds) for candidate in store.candidates],
            **self.sections,
        }
        with store.stopwatch("scoring"):
            if selected:
                best = describe_candidate(selected, original, speeds) | self._compare(selected)
                best |= self._check(selected) if final else {}
                best["met"] = bool(best["speedup"] >= (data.options.speed_target or 0))
                report["shortfall"] = self._shortfall(selected, speeds) or shortfall or None
                report["more_rows"] = self._more_rows(selected, speeds)
                report["changes"] = describe_changes(store.scorer, original.evaluation, selected.evaluation)
                report["best"] = best
                self._write_best(selected, report)
            if final and data.task.splits.test is not None:
                best_data = self._owner(selected).data if selected else None
                report["test"] = score_test_file(folder.path, original, self._owner(original).data, best_data)
        report = describe_run(data, store.stopwatch.seconds, store.context.warnings) | report
        with folder.writing(durably=True) as staged:
            write_json(staged / REPORT, report)
            (staged / "report.html").write_text(render_page(report), "utf-8", errors="replace")
        return report

    def _write_best(self, selected: Candidate, report: dict[str, Any]) -> None:
        """Write `best/`, and give the report the size of its graph."""
        folder, owner = self.store.folder, self._owner(selected)
        endings = endings_of(selected, self.original, self.store.data.task, self._subwords)
        source = owner.source if isinstance(owner, Uncut) else self.source
        is_original = selected.path == self.original.path
        cascade = {"cascade": selected.route.settings} if selected.route else {}
        with folder.writing(BEST, as_a_whole=True, durably=True) as staged:
            copy_graph(folder.path / selected.path, staged / "model.onnx", None if is_original else endings)
            paths = staged / "model.onnx", folder.path / selected.path
            check_endings(owner.data, owner.scorer, *paths, selected.rescalings)
            write_served(staged, owner.data, source, **cascade)
            report["best"]["size_bytes"] = graph_size(staged / "model.onnx")
            (staged / CARD).write_text(self._card(report), "utf-8", errors="replace")

    def _card(self, report: dict[str, Any]) -> str:
        """An original that this run trained, or that only a task's own code can build, is the run's own graph."""
        data, folder, source = self.store.data, self.store.folder, self.named or self.source
        options, original = data.options, dict[str, Any](name=str(folder.path.resolve()))
        is_trained = str(self.original.path.with_name(PADDLE_WEIGHTS)) in folder.files
        if source.folder and not (is_trained or self.graph or data.task.head.build):
            original = source.open_arguments(options.model_revision, options.model_subfolder, options.config)
            original |= {"lower_case": True} if options.do_lower_case else {}
        report = describe_run(data, {}, []) | report
        return render_card(report, source, self._licence, data.task, original)

    @functools.cached_property
    def _licence(self) -> str | None:
        return licence_of(self.named or self.source)

    def _owner(self, model: Candidate) -> Uncut | CandidateStore:
        """Return what holds the data and the scorer that use a model's own vocabulary."""
        return self.uncut if self.uncut and model.name == self.original.name else self.store

    def _shortfall(self, selected: Candidate, speeds: Mapping[str, Speed]) -> str:
        """Say why the selected model is not what the user asked for, if it is not."""
        options, ours, theirs = self.store.options, speeds[selected.name], speeds[self.original.name]
        speedup = ours.throughput / theirs.throughput
        if target := options.speed_target:
            return f"no model is {target:g}x as fast, so best/ is the fastest" if speedup < target else ""
        compressed = any(c.timing_key != UNOPTIMISED and within(self.floor, c) for c in self.store.candidates)
        if selected.name in (self.original.name, UNCOMPRESSED) or not compressed:
            served = "has only its vocabulary cut" if self.uncut and selected.name != "original" else "is the original"
            return f"no faster model is within the floor, so best/ {served}"
        lag_ms = 1000 * options.serve_batch_size * (1 / ours.throughput - 1 / theirs.throughput)
        slower = speedup < 1 - SPEED_TIE and lag_ms > LEAST_LAG_MS
        return "best/ is slower than the original on this machine, so it gains only in size" if slower else ""

    def _more_rows(self, selected: Candidate, speeds: Mapping[str, Speed]) -> dict[str, Any] | None:
        """Return the fastest model that only the doubt about new data bars, and the dev rows that should allow it."""
        options, least = self.store.options, speeds[selected.name].throughput / (1 - SPEED_TIE)
        barred = [c for c in self.store.candidates if speeds[c.name].throughput > least and not within(self.floor, c)]
        for candidate in sorted(
            barred if options.speed_target is None else (), key=lambda c: -speeds[c.name].throughput
        ):
            growth = candidate.drop.growth_needed(options.max_metric_drop)
            if growth and within(self.floor, replace(candidate, score_bound=math.inf)):
                rows = growth * len(self.store.data.task.splits.dev)
                return {"model": candidate.name, "dev_rows": math.ceil(rows / 100) * 100}
        return None

    @functools.cached_property
    def _subwords(self) -> Subwords | None:
        return find_subwords(self.source.tokenizer, self.store.data.task.outputs, self.store.scorer.features)

    def _compare(self, selected: Candidate) -> dict[str, Any]:
        """Return the interval of the selected model's drop, and its agreement with the original."""
        scorer, before, after = self._owner(selected).scorer, self.original.evaluation, selected.evaluation
        unchanged = selected.path == self.original.path
        return {
            "drop_interval": None if unchanged else scorer.drop_interval(before, after, self.store.options.seed),
            "agreement": scorer.agreement(after.answers, before.answers),
        } | ({"notes": notes} if not unchanged and (notes := scorer.notes(before, after)) else {})

    def _check(self, selected: Candidate) -> dict[str, Any]:
        """Check the selected model against its Paddle graph, and return what was found."""
        owner, folder, options = self._owner(selected), self.store.folder.path, self.store.options

        def in_paddle(graph: Path) -> Runner:
            prefix = (folder / graph).with_suffix("")
            if self.graph:
                return self.graph.predictor(prefix)
            return predictor_runner(prefix, options.input_dtype, options.thread_count)

        reference = selected.route.reference(in_paddle) if selected.route else in_paddle(selected.path)
        return check_selected(owner.data, owner.scorer, self.store.parity, folder, selected, reference)
