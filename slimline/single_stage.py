"""`Trainer.quant`: one quantising stage, whose files go beside those that are there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from pathlib import Path

from compression_core.batches import Runner
from compression_core.export.exporter import Exporter, Saved
from compression_core.export.parity import Parity
from compression_core.exported.exporter import GraphExporter
from compression_core.exported.graph import Graph
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.models.model import Model
from compression_core.options import RUN_TIME
from compression_core.quantization.plan import Plan
from compression_core.quantization.ptq import error_meter
from compression_core.quantization.qat import STATE_FILE, qat, save_state
from compression_core.results import MANIFEST, OutputFolder, read_manifest
from compression_core.terminal import say

_KINDS = ("json", "pdiparams", "onnx")


class SingleStage:
    """Writes in `place`, and shows scores if it has a judge."""

    def __init__(self, place: Path, job: Job, judge: Judge | None) -> None:
        self.place, self.job, self.judge = place.absolute(), job, judge
        self.features = job.task.evaluator.encode(job.task.splits.dev.take())

    def ptq(self, graph: Graph) -> list[str]:
        """Write `int8.*` in a folder for each candidate, and return the folders' names."""
        exporter, names = GraphExporter(graph, self.job, self.features), [RUN_TIME, *self.job.options.grid]
        exporter.require_float()
        folder, base = self._output_folder(names)
        with folder.claimed(), folder.logging():
            self._show(graph.prefix, exporter.runner(Plan()))
            for result in exporter.quantiser().plans():
                write = functools.partial(exporter.save, plan=result.plan, error=result.error)
                self._save(folder, base / result.name / "int8", write)
        return names

    def embeddings(self, graph: Graph) -> None:
        """Write `quant_emb.*`."""
        exporter = GraphExporter(graph, self.job, self.features)
        tables = exporter.tables()
        folder, base = self._output_folder(f"quant_emb.{kind}" for kind in _KINDS)
        with folder.claimed(), folder.logging():
            self._show(graph.prefix, exporter.runner(Plan()))
            self._save(folder, base / "quant_emb", functools.partial(exporter.save, plan=tables))

    def qat(self, model: Model, judge: Judge) -> None:
        """Train a copy of `model`, and write `best_quant.pdparams` and `int8.*`."""
        job, parity = self.job, Parity(self.job.signature, self.features)
        folder, base = self._output_folder([STATE_FILE, "int8.scales", *(f"int8.{kind}" for kind in _KINDS)])
        with folder.claimed(), folder.logging():
            self._show("the float model", Exporter(model, job, parity).runner(Plan()))
            trained = qat(model, job, judge)
            with folder.writing(base) as staged:
                save_state(trained, staged)
            exporter = Exporter(trained.model, job, parity)
            error = error_meter(job, exporter.runner)(trained.plan)
            self._save(folder, base / "int8", functools.partial(exporter.save, plan=trained.plan, error=error))

    def _save(self, folder: OutputFolder, prefix: Path, write: Callable[[Path], Saved]) -> None:
        with folder.writing(prefix.parent) as staged:
            saved = write(staged / prefix.name)
        self._show(folder.path / prefix, saved.runner)

    def _show(self, name: Path | str, runner: Runner) -> None:
        if self.judge is None:
            say(f"{name}: not scored, as the trainer has no custom_evaluate")
        else:
            say(f"{name}: {self.job.metric} {self.judge(runner, self.job.options.serve_batch_size).score:.2f}")

    def _output_folder(self, names: Iterable[str]) -> tuple[OutputFolder, Path]:
        """Return the run that `place` is part of, so that new files join it, and where it lies in that run."""
        here = self.place
        for root in (here, *here.parents[:2]):
            if (root / MANIFEST).is_file():
                manifest, base = read_manifest(root), here.relative_to(root)
                if root == here or any(Path(name).parent == base for name in manifest["files"]):
                    return OutputFolder(root, manifest["fingerprint"], names if root == here else (), False), base
        return OutputFolder(here, "quant", names, False), Path()
