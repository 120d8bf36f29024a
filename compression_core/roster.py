"""The models of one run: each is saved, checked and scored on its way in."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from compression_core.batches import relative_error
from compression_core.candidates import Candidate
from compression_core.export.exporter import Saved
from compression_core.export.parity import Parity
from compression_core.job import Job
from compression_core.judging import Judge, Verdict
from compression_core.quantization.plan import Plan
from compression_core.results import OutputFolder
from compression_core.terminal import say


class Stopwatch:
    """Seconds by stage. Time in a stage within another counts for the inner one alone."""

    def __init__(self, started: float | None = None) -> None:
        self.started = started or time.monotonic()
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start, counted = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            inner = sum(self.seconds.values()) - counted
            self.seconds[stage] += time.perf_counter() - start - inner


class Roster:
    original: Candidate

    def __init__(self, job: Job, judge: Judge, folder: OutputFolder, stopwatch: Stopwatch) -> None:
        self.job, self.judge, self.folder, self.stopwatch = job, judge, folder, stopwatch
        self.parity = Parity(job.signature, judge.features)
        self.candidates: list[Candidate] = []

    def enter(
        self,
        prefix: Path,
        write: Callable[[Path], Saved],
        details: Mapping[str, Any],
        work: Hashable,
        *,
        baseline: str = "",
    ) -> Verdict:
        """Save a model by `write`, and score it. With `baseline`, it is the original, and that is its name."""
        with self.stopwatch("export"), self.folder.writing(prefix.parent) as staged:
            saved = write(staged / prefix.name)
        with self.stopwatch("scoring"):
            verdict = self.judge(saved.runner, self.job.options.serve_batch_size)
        name, path = baseline or str(prefix), prefix.with_suffix(".onnx")
        size, details = (self.folder.path / path).stat().st_size, {**details, "parity": saved.differences}
        say(f"{name}: {self.job.metric} {verdict.score:.2f}, {size / 1e6:.1f} MB")
        if baseline:
            self.original = Candidate(name, path, size, verdict, 0.0, details, work)
            return verdict
        drift = relative_error(verdict.logits, self.original.verdict.logits, self.job.task.outputs)
        light = replace(verdict, logits=[])
        self.candidates.append(Candidate(name, path, size, light, drift, details, work, saved.rounding_noise))
        return verdict


def describe_products(names: list[str], plan: Plan) -> dict[str, list[str]]:
    """Return, for the report, which of a quantised model's products are not on stored thresholds."""
    return {
        "float_products": [name for name in names if name not in plan.inputs],
        "run_time_products": [name for name, how in plan.inputs.items() if how.threshold is None],
    }


def kernels(plan: Plan) -> Hashable:
    """Return what of a plan bears on speed. Thresholds cost nothing, and decoding a table's rows next to nothing."""
    return frozenset((name, how.threshold is None) for name, how in plan.inputs.items())
