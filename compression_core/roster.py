"""The models of one run: each is saved, checked and scored on its way in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from compression_core.batches import Logits, Runner, relative_error
from compression_core.candidates import UNOPTIMISED, Candidate
from compression_core.export.exporter import Saved
from compression_core.export.parity import Parity
from compression_core.job import Job
from compression_core.judging import Judge, Verdict
from compression_core.quantization.plan import Plan
from compression_core.rescaling import describe_probabilities, fit_rescalings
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
        self.joined = judge.on_joined_rows(job.max_length, job.options.seed) if job.options.compresses else None
        self.uncut: Verdict | None = None  # of the model that sets the floor, if `original` is a cut of its vocabulary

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
            path, details = prefix.with_suffix(".onnx"), {**details, "parity": saved.differences}
            size, batch_size = graph_size(self.folder.path / path), self.job.options.serve_batch_size
            with self.stopwatch("scoring"):
                verdict = self.judge(saved.runner, batch_size)
                joined = self.joined(saved.runner, batch_size) if self.joined else None
                name = baseline or str(prefix)
                candidate = Candidate(
                    name, path, size, verdict, 0.0, details, work, saved.rounding_noise, joined=joined
                )
                if not baseline:
                    candidate = self._beside_the_original(candidate, saved.runner)
                    verdict = replace(candidate.verdict, logits=verdict.logits)
            if once and not (baseline and verdict.tallies is None):  # the user's own score takes its scale from this
                self.job.journal.keep(str(prefix), [candidate, verdict], self.folder.written)
        self._admit(candidate, baseline=bool(baseline))
        return verdict

    def _beside_the_original(self, candidate: Candidate, runner: Runner | None = None) -> Candidate:
        """Return the candidate as it would be served, with how it differs from the original, and without its logits."""
        original, verdict, outputs = self.original, candidate.verdict, self.job.task.outputs
        beside = self.expected_logits, self.judge.compared, outputs
        drift = relative_error(verdict.logits, original.verdict.logits, outputs)
        if any(rescalings := fit_rescalings(verdict.logits, *beside)):
            verdict = self.judge.rescaled(verdict, rescalings, runner)
        if (joined := candidate.joined) and original.joined:
            score = original.score - original.joined.score + joined.score
            candidate = replace(candidate, joined=replace(joined, logits=[]), joined_score=score)
        if (moved := describe_probabilities(verdict.logits, *beside)) and self.uncut:
            moved["against"] = "original" if beside[0] is self.uncut.logits else "cut model"
        return replace(
            candidate,
            verdict=replace(verdict, logits=[]),
            logit_error=drift,
            details={**candidate.details, "probabilities": moved},
            rescalings=rescalings,
            lost_classes=self.lost_classes(verdict.tallies),
        )

    @property
    def expected_logits(self) -> Logits:
        """The original's on dev. Outputs by position can be compared only with a model that has the same tokens."""
        by_row = not any(output.per_position for output in self.job.task.outputs)
        return (self.uncut if self.uncut and by_row else self.original.verdict).logits

    def unoptimised(self, name: str) -> Candidate:
        """Return `original` as a candidate. After a cut of the vocabulary it has to prove itself like any other."""
        candidate = replace(self.original, name=name, work=UNOPTIMISED)
        return self._beside_the_original(candidate) if self.uncut else candidate

    def lost_classes(self, tallies: np.ndarray | None) -> tuple[str, ...]:
        """Return the classes that a model with these tallies on dev loses too much of."""
        return self.judge.lost_classes((self.uncut or self.original.verdict).tallies, tallies, self.job.options)

    def recall(self, prefixes: Iterable[Path]) -> bool:
        """Enter these candidates as an earlier try left them, if it finished them all."""
        notes = [self.job.journal.recall(str(prefix)) for prefix in prefixes]
        for noted in filter(None, notes if all(notes) else ()):
            self._admit(next(noted))
        return all(notes)

    def _admit(self, candidate: Candidate, *, baseline: bool = False) -> None:
        joined = f" ({candidate.joined.score:.2f} on joined rows)" if candidate.joined else ""
        say(f"{candidate.name}: {self.job.metric} {candidate.score:.2f}{joined}, {candidate.size_bytes / 1e6:.1f} MB")
        if not baseline:
            self.candidates.append(candidate)
            return
        self.original = candidate
        if self.judge.references is None:
            self.judge.references = candidate.verdict.answers
        if self.joined and self.joined.references is None and candidate.joined:
            self.joined.references = candidate.joined.answers


def describe_products(names: list[str], plan: Plan) -> dict[str, list[str]]:
    """Return, for the report, which of a quantised model's products are not on stored thresholds."""
    return {
        "float_products": [name for name in names if name not in plan.inputs],
        "run_time_products": [name for name, how in plan.inputs.items() if how.threshold is None],
    }


def kernels(plan: Plan) -> Hashable:
    """Return what of a plan bears on speed. Thresholds cost nothing, and decoding a table's rows next to nothing."""
    return frozenset((name, how.threshold is None) for name, how in plan.inputs.items())
