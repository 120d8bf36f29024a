"""The candidate store: each of a run's models is saved, checked and scored on its way in."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from compression_core.batches import Logits, Runner
from compression_core.models.checkpoint import restore_checkpoint, save_checkpoint
from compression_core.models.loading import load_model
from compression_core.models.model import Model
from compression_core.models.source import open_source
from compression_core.quantization.spec import QuantizationSpec
from compression_core.terminal import say
from slimline.candidates.candidate import UNOPTIMISED, Candidate
from slimline.candidates.context import RunContext
from slimline.data.task_data import TaskData
from slimline.evaluation.divergence import divergence
from slimline.evaluation.drop import Drop, DropEstimator
from slimline.evaluation.logits import relative_error
from slimline.evaluation.rescaling import describe_probabilities, fit_rescalings
from slimline.evaluation.scorer import Evaluation, Scorer
from slimline.export.exporter import Exporter, ModelExporter, Saved
from slimline.export.parity import Parity
from slimline.report.wording import describe_model, describe_quantization
from slimline.runtime.session import graph_size


class CandidateStore:
    original: Candidate
    estimator: DropEstimator  # of drops from the model that sets the floor

    def __init__(self, context: RunContext, data: TaskData, scorer: Scorer) -> None:
        self.context, self.data, self.options, self.scorer = context, data, data.options, scorer
        self.folder, self.journal, self.stopwatch = context.folder, context.journal, context.stopwatch
        self.parity = Parity(data.signature, scorer.features)
        self.candidates: list[Candidate] = []
        self.joined = scorer.on_joined_rows(data.max_length, data.options.seed) if data.options.compresses else None
        self.uncut: Evaluation | None = None  # of the model that sets the floor, if `original` has a cut vocabulary
        self.unlabelled: DropEstimator | None = None  # on held-out training text, where that is like dev's

    def exporter(self, model: Any) -> ModelExporter:
        with self.stopwatch("export"):
            return ModelExporter(model, self.data, self.scorer.features)

    def try_export(self, model: Model) -> None:
        """An export that fails should fail before any training."""
        with tempfile.TemporaryDirectory() as trial:
            self.exporter(model).save(Path(trial) / "model", QuantizationSpec())

    def save_checkpoint(self, model: Model, base: Path) -> None:
        """Save a trainable checkpoint, and check that it reloads as the same model."""
        with self.stopwatch("export"), self.folder.writing(base) as staged:
            save_checkpoint(model, staged)
            live = model.source.folder is None  # its class may be the user's own, and it may have no tokenizer
            reloaded = restore_checkpoint(model, staged) if live else load_model(open_source(str(staged)), model.head)
            self.parity.check(f"the checkpoint in {self.folder.path / base}", reloaded, self.parity.run(model))

    def run_or_restore(
        self, method: str, like: Model, bases: Sequence[Path], make: Callable[[], list[Model]]
    ) -> Iterator[Model]:
        """Yield the model for each of `bases`. Unless an earlier attempt did, first `make` and save them."""
        name, models = f"{method} in {bases[0]}", list[Model]()
        if self.journal.recall(name):
            say(f"{method.replace('_', '-')} was finished before")
        else:
            with self.stopwatch(method), self.journal.stage(name):
                models, files = make(), []
                for index, base in enumerate(bases):
                    self.save_checkpoint(models[index], base)
                    files += self.folder.written
                self.journal.keep(name, (), files)
        for base in bases:
            yield models.pop(0) if models else restore_checkpoint(like, self.folder.path / base)

    def add_original(self, exporter: Exporter, name: str = "original", base: Path = Path()) -> None:
        """Save and score the baseline. It comes before any method, so a model that cannot export fails early."""
        write = functools.partial(exporter.save, spec=QuantizationSpec(), baseline=True)
        self.original, evaluation = self._save(name, base / "model", write, *exporter.describe(QuantizationSpec()))
        if evaluation.tallies is not None:  # the user's own score takes its scale from scoring the original
            self._remember(base / "model", self.original, evaluation)
            self.scorer.check_support(evaluation)
        self._show(self.original)
        self.estimator = DropEstimator(self.scorer, evaluation, self.options.seed)
        self.scorer.references = self.scorer.references or evaluation.answers
        self.scorer.index = self.scorer.index or evaluation.index
        if self.joined and self.original.joined:
            self.joined.references = self.joined.references or self.original.joined.answers

    def add(
        self,
        exporter: Exporter,
        prefix: Path,
        spec: QuantizationSpec,
        error: float | None = None,
        *,
        trial: bool = False,
    ) -> Evaluation:
        """Add the exporter's model under `spec`, which leaves that `error` in the logits.

        A search's `trial` gets no Paddle graph, and its prefix may stand for another model once the run is resumed.
        """
        write = functools.partial(exporter.save, spec=spec, error=error, onnx_only=trial)
        evaluation = self.add_file(prefix, write, *exporter.describe(spec, quantized=error is not None))
        if not trial:
            self._remember(prefix, self.candidates[-1], evaluation)
        return evaluation

    def add_file(
        self, prefix: Path, write: Callable[[Path], Saved], details: Mapping[str, Any], timing_key: Hashable
    ) -> Evaluation:
        """Add the model that `write` saves under a prefix. Return its evaluation, with the logits that it gave."""
        candidate, evaluation = self._save(str(prefix), prefix, write, details, timing_key, compare=True)
        self._show(candidate)
        self.candidates.append(candidate)
        return evaluation

    def recall(self, prefixes: Iterable[Path]) -> bool:
        """Add these candidates as an earlier attempt left them, if it finished them all."""
        notes = [self.journal.recall(str(prefix)) for prefix in prefixes]
        for noted in filter(None, notes if all(notes) else ()):
            self.candidates.append(next(noted))
            self._show(self.candidates[-1])
        return all(notes)

    def unoptimised(self, name: str) -> Candidate:
        """Return `original` as a candidate. After a cut of the vocabulary it has to prove itself like any other."""
        candidate = replace(self.original, name=name, timing_key=UNOPTIMISED)
        return self._compared(candidate) if self.uncut else candidate

    @property
    def expected_logits(self) -> Logits:
        """The original's on dev. Outputs by position can be compared only with a model that has the same tokens."""
        by_row = not any(output.per_position for output in self.data.task.outputs)
        return (self.uncut if self.uncut and by_row else self.original.evaluation).logits

    def lost_classes(self, tallies: np.ndarray | None) -> tuple[str, ...]:
        """Return the classes that a model with these tallies on dev loses too much of."""
        return self.scorer.lost_classes((self.uncut or self.original.evaluation).tallies, tallies, self.options)

    def drop_of(self, found: Evaluation) -> Drop:
        """Return the drop on new data of a model with these results. This one rule judges every candidate."""
        outputs, original = self.data.task.outputs, self.original.evaluation
        drop = self.estimator(found, divergence(found.logits, original.logits, self.scorer.compared, outputs))
        if not (self.unlabelled and (extra := found.unlabelled)):
            return drop
        diverged = divergence(extra.logits, self.unlabelled.original.logits, self.unlabelled.scorer.features, outputs)
        return drop.with_unlabelled(self.unlabelled(extra, diverged))

    def _save(
        self,
        name: str,
        prefix: Path,
        write: Callable[[Path], Saved],
        details: Mapping[str, Any],
        timing_key: Hashable,
        *,
        compare: bool = False,
    ) -> tuple[Candidate, Evaluation]:
        """Save and score a model, unless an earlier attempt at the run did."""
        if noted := self.journal.recall(str(prefix)):
            candidate, evaluation = noted
            return candidate, evaluation
        with self.stopwatch("export"), self.folder.writing(prefix.parent) as staged:
            saved = write(staged / prefix.name)
        path, details = prefix.with_suffix(".onnx"), {**details, "parity": saved.differences}
        size, batch_size = graph_size(self.folder.path / path), self.scorer.batch_size
        with self.stopwatch("scoring"):
            evaluation = self.scorer(saved.runner, batch_size)
            if self.unlabelled:
                evaluation = replace(evaluation, unlabelled=self.unlabelled.scorer(saved.runner, batch_size))
            joined = self.joined(saved.runner, batch_size) if self.joined else None
            candidate = Candidate(
                name, path, size, evaluation, 0.0, details, timing_key, saved.rounding_noise, joined=joined
            )
            if compare:
                candidate = self._compared(candidate, saved.runner)
        return candidate, replace(candidate.evaluation, logits=evaluation.logits, unlabelled=evaluation.unlabelled)

    def _remember(self, prefix: Path, candidate: Candidate, evaluation: Evaluation) -> None:
        if not self.journal.recall(str(prefix)):
            self.journal.keep(str(prefix), [candidate, evaluation], self.folder.written)

    def _compared(self, candidate: Candidate, runner: Runner | None = None) -> Candidate:
        """Return the candidate as it would be served, with how it differs from the original, and without its logits."""
        original, evaluation, outputs = self.original, candidate.evaluation, self.data.task.outputs
        reference = self.expected_logits, self.scorer.compared, outputs
        logit_error = relative_error(evaluation.logits, original.evaluation.logits, outputs)
        if any(rescalings := fit_rescalings(evaluation.logits, *reference)):
            evaluation = self.scorer.rescaled(evaluation, rescalings, runner)
        unscaled = candidate.evaluation
        drop = self.drop_of(replace(evaluation, logits=unscaled.logits, unlabelled=unscaled.unlabelled))
        if (joined := candidate.joined) and original.joined:
            score = original.score - original.joined.score + joined.score
            candidate = replace(candidate, joined=replace(joined, logits=[]), joined_score=score)
        if (moved := describe_probabilities(evaluation.logits, *reference)) and self.uncut:
            moved["against"] = "original" if reference[0] is self.uncut.logits else "cut model"
        worst = max(drop.bound, self.scorer.worst_drop(self.estimator.original, evaluation), 0)
        return replace(
            candidate,
            evaluation=replace(evaluation, logits=[], unlabelled=None, index=None),
            drop=drop,
            score_bound=self.estimator.original.score - worst,
            logit_error=logit_error,
            details={**candidate.details, "probabilities": moved},
            rescalings=rescalings,
            lost_classes=self.lost_classes(evaluation.tallies),
        )

    def _show(self, candidate: Candidate) -> None:
        model, original = ({"name": c.name, "path": str(c.path), **c.details} for c in (candidate, self.original))
        description = ", ".join([describe_model(model, original), *describe_quantization(model)])
        joined = f" ({candidate.joined.score:.2f} on joined rows)" if candidate.joined else ""
        score = f"{self.data.metric} {candidate.score:.2f}{joined}"
        say(f"{description}: {score}, {candidate.size_bytes / 1e6:.1f} MB, in {candidate.path}")
