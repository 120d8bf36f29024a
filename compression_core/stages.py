"""Running a strategy. Each stage runs on every output of the one before, and every result is a candidate."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from compression_core.batches import relative_error
from compression_core.candidates import Candidate
from compression_core.errors import InputError
from compression_core.export.exporter import Exporter
from compression_core.export.parity import Parity
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.models.checkpoint import restore_checkpoint, save_checkpoint
from compression_core.models.loading import load_model
from compression_core.models.model import Model
from compression_core.models.source import open_source
from compression_core.options import width_folder
from compression_core.pruning.dynabert import dynabert
from compression_core.quantization.embeddings import integer_tables
from compression_core.quantization.plan import Plan, products
from compression_core.quantization.ptq import quantise
from compression_core.results import OutputFolder
from compression_core.terminal import progress, say


class Stopwatch:
    """Seconds by stage. Time in a stage within another counts for the inner one alone."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start, counted = time.perf_counter(), sum(self.seconds.values())
        yield
        inner = sum(self.seconds.values()) - counted
        self.seconds[stage] += time.perf_counter() - start - inner


class Stages:
    """Makes, saves, checks and scores the models of one run."""

    original: Candidate

    def __init__(self, job: Job, judge: Judge, folder: OutputFolder, stopwatch: Stopwatch) -> None:
        self.job, self.judge, self.folder, self.stopwatch = job, judge, folder, stopwatch
        self.parity = Parity(job.signature, judge.features)
        self.candidates: list[Candidate] = []

    def exporter(self, model: Model) -> Exporter:
        with self.stopwatch("export"):
            return Exporter(model, self.job, self.parity)

    def save_original(self, exporter: Exporter) -> None:
        """Save and score the baseline. It comes before any stage, so a model that cannot export fails early."""
        self.original = self._save(exporter, Path("model"), Plan(), plain=True)

    def save_trainable(self, model: Model, base: Path) -> None:
        """Save a checkpoint, and check that it reloads as the same model."""
        with self.stopwatch("export"), self.folder.writing(base) as staged:
            save_checkpoint(model, staged)
            live = model.source.folder is None  # its class may be the user's own, and it may have no tokenizer
            reloaded = restore_checkpoint(model, staged) if live else load_model(open_source(str(staged)), model.head)
            self.parity.check(f"the checkpoint in {self.folder.path / base}", reloaded, self.parity.run(model))

    def run(self, exporter: Exporter) -> None:
        """Run the strategy on the exporter's model."""
        pruning = "dynabert" in self.job.options.stages
        # After pruning, the unpruned INT8 model is the one to fall back on; it needs no grid.
        self._quantise(exporter, Path(), with_grid=not pruning)
        if not pruning:
            return
        with self.stopwatch("dynabert"):
            narrow = dynabert(exporter.model, self.job, self.judge)
        for width in list(narrow):
            model, base = narrow.pop(width), Path(width_folder(width))
            shape = model.shape
            say(f"{base}: keeps {_sizes(shape.heads)} heads and {_sizes(shape.neurons)} FFN neurons a layer")
            self.save_trainable(model, base)
            narrow_exporter = self.exporter(model)
            self._add(narrow_exporter, base / "model", Plan())
            self._quantise(narrow_exporter, base, with_grid=True)

    def _quantise(self, exporter: Exporter, base: Path, *, with_grid: bool) -> None:
        stages = self.job.options.stages
        tables = integer_tables(exporter.model) if "embeddings" in stages else {}
        if "embeddings" in stages and not tables:
            raise InputError("the model has no embedding table; leave embeddings out of --strategy")
        if "ptq" not in stages:
            if tables:
                self._add(exporter, base / "quant_emb", Plan(tables=tables))
            return
        total = 1 + (len(self.job.options.grid) if with_grid else 0)
        with self.stopwatch("ptq"):
            results = quantise(exporter.model, self.job, exporter.runner, with_grid=with_grid)
            for result in progress(results, "ptq", total):
                self._add(exporter, base / result.name / "int8", result.plan, result.error)
                if tables:
                    plan = replace(result.plan, tables=tables)
                    self._add(exporter, base / result.name / "quant_emb", plan, result.error)

    def _add(self, exporter: Exporter, prefix: Path, plan: Plan, error: float | None = None) -> None:
        self.candidates.append(self._save(exporter, prefix, plan, error=error))

    def _save(
        self, exporter: Exporter, prefix: Path, plan: Plan, *, error: float | None = None, plain: bool = False
    ) -> Candidate:
        with self.stopwatch("export"), self.folder.writing(prefix.parent) as staged:
            saved = exporter.save(staged / prefix.name, plan, error=error or 0.0, plain=plain)
        with self.stopwatch("scoring"):
            verdict = self.judge(saved.runner, self.job.options.serve_batch_size)
        name, path = "original" if plain else str(prefix), prefix.with_suffix(".onnx")
        size = (self.folder.path / path).stat().st_size
        say(f"{name}: {self.job.metric} {verdict.score:.2f}, {size / 1e6:.1f} MB")
        drift = 0.0 if plain else relative_error(verdict.logits, self.original.verdict.logits, self.job.task.outputs)
        details = _describe(exporter.model, plan, error is not None) | {"parity": saved.differences}
        # Thresholds cost nothing, and decoding the rows fetched from a table next to nothing.
        work = exporter.model.shape, frozenset((key, how.threshold is None) for key, how in plan.inputs.items())
        kept = verdict if plain else replace(verdict, logits=[])
        return Candidate(name, path, size, kept, drift, details, work, saved.rounding_noise)


def _describe(model: Model, plan: Plan, quantised: bool) -> dict[str, Any]:
    details: dict[str, Any] = {"heads": list(model.shape.heads), "neurons": list(model.shape.neurons)}
    if quantised:
        details["float_products"] = [name for name in products(model.shape) if name not in plan.inputs]
        details["run_time_products"] = [name for name, how in plan.inputs.items() if how.threshold is None]
    return details


def _sizes(sizes: tuple[int, ...]) -> str:
    return str(sizes[0]) if len(set(sizes)) == 1 else f"{min(sizes)} to {max(sizes)}"
