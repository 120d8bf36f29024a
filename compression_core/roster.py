"""The models of one run: each is saved, checked and scored on its way in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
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
from compression_core.serving.runtime import graph_size
from compression_core.stopwatch import Stopwatch
from compression_core.terminal import say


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
        once: bool = True,
    ) -> Verdict:
        """Save a model by `write`, and score it. With `baseline`, it is the original, and that is its name.

        With `once`, the prefix stands for the same model in every try at the run, so an earlier try's will do.
        """
        if once and (noted := self.job.journal.recall(str(prefix))):
            candidate, verdict = noted
        else:
            with self.stopwatch("export"), self.folder.writing(prefix.parent) as staged:
                saved = write(staged / prefix.name)
            with self.stopwatch("scoring"):
                verdict = self.judge(saved.runner, self.job.options.serve_batch_size)
            path, details = prefix.with_suffix(".onnx"), {**details, "parity": saved.differences}
            size = graph_size(self.folder.path / path)
            candidate = Candidate(
                baseline or str(prefix), path, size, verdict, 0.0, details, work, saved.rounding_noise
            )
            if not baseline:
                drift = relative_error(verdict.logits, self.original.verdict.logits, self.job.task.outputs)
                candidate = replace(candidate, verdict=replace(verdict, logits=[]), logit_error=drift)
            if once and not (baseline and verdict.tallies is None):  # the user's own score takes its scale from this
                self.job.journal.keep(str(prefix), [candidate, verdict], self.folder.written)
        self._admit(candidate, baseline=bool(baseline))
        return verdict

    def recall(self, prefixes: Iterable[Path]) -> bool:
        """Enter these candidates as an earlier try left them, if it finished them all."""
        notes = [self.job.journal.recall(str(prefix)) for prefix in prefixes]
        for noted in filter(None, notes if all(notes) else ()):
            self._admit(next(noted))
        return all(notes)

    def _admit(self, candidate: Candidate, *, baseline: bool = False) -> None:
        say(f"{candidate.name}: {self.job.metric} {candidate.score:.2f}, {candidate.size_bytes / 1e6:.1f} MB")
        if not baseline:
            self.candidates.append(candidate)
            return
        self.original = candidate
        if self.judge.references is None:
            self.judge.references = candidate.verdict.answers


def describe_products(names: list[str], plan: Plan) -> dict[str, list[str]]:
    """Return, for the report, which of a quantised model's products are not on stored thresholds."""
    return {
        "float_products": [name for name in names if name not in plan.inputs],
        "run_time_products": [name for name, how in plan.inputs.items() if how.threshold is None],
    }


def kernels(plan: Plan) -> Hashable:
    """Return what of a plan bears on speed. Thresholds cost nothing, and decoding a table's rows next to nothing."""
    return frozenset((name, how.threshold is None) for name, how in plan.inputs.items())
