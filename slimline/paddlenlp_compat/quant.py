"""`Trainer.quant`: one quantising stage, whose files go beside those that are there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from pathlib import Path

from compression_core.batches import Runner
from compression_core.models.model import Model
from compression_core.options import DYNAMIC
from compression_core.quantization.spec import QuantizationSpec
from compression_core.terminal import say
from slimline.data.task_data import TaskData
from slimline.evaluation.scorer import Scorer
from slimline.export.exporter import ModelExporter, Saved
from slimline.graph_ptq.exporter import GraphExporter
from slimline.graph_ptq.graph import Graph
from slimline.methods.ptq import logit_error_meter, ptq
from slimline.methods.qat import STATE_FILE, qat
from slimline.storage.journal import Journal
from slimline.storage.layout import MANIFEST
from slimline.storage.output_folder import OutputFolder, read_manifest

_KINDS = ("json", "pdiparams", "onnx")


class SingleStage:
    """Writes in `place`, and shows scores if it has a scorer."""

    def __init__(self, place: Path, data: TaskData, scorer: Scorer | None) -> None:
        self.place, self.data, self.scorer = place.absolute(), data, scorer
        self.features = data.task.evaluator.encode(data.task.splits.dev.take())

    def ptq(self, graph: Graph) -> list[str]:
        """Write `int8.*` in a folder for each candidate, and return the folders' names."""
        exporter, names = GraphExporter(graph, self.data, self.features), [DYNAMIC, *self.data.options.grid]
        exporter.require_float()
        folder, base = self._output_folder(names)
        with folder.claimed(), folder.logging():
            self._show(graph.prefix, exporter.runner(QuantizationSpec()))
            for result in ptq(exporter, self.data):
                write = functools.partial(exporter.save, spec=result.spec, error=result.error)
                self._save(folder, base / result.name / "int8", write)
        return names

    def embeddings(self, graph: Graph) -> None:
        """Write `quant_emb.*`."""
        exporter = GraphExporter(graph, self.data, self.features)
        spec = QuantizationSpec(embeddings=exporter.quantized_embeddings)
        folder, base = self._output_folder(f"quant_emb.{kind}" for kind in _KINDS)
        with folder.claimed(), folder.logging():
            self._show(graph.prefix, exporter.runner(QuantizationSpec()))
            self._save(folder, base / "quant_emb", functools.partial(exporter.save, spec=spec))

    def qat(self, model: Model, scorer: Scorer) -> None:
        """Train a copy of `model`, and write `best_quant.pdparams` and `int8.*`."""
        data = self.data
        folder, base = self._output_folder([STATE_FILE, "int8.scales", *(f"int8.{kind}" for kind in _KINDS)])
        with folder.claimed(), folder.logging():
            self._show("the float model", ModelExporter(model, data, self.features).runner(QuantizationSpec()))
            trained = qat(model, data, scorer, Journal())
            with folder.writing(base) as staged:
                trained.save(staged)
            exporter = ModelExporter(trained.model, data, self.features)
            error = logit_error_meter(exporter, data)(trained.spec)
            self._save(folder, base / "int8", functools.partial(exporter.save, spec=trained.spec, error=error))

    def _save(self, folder: OutputFolder, prefix: Path, write: Callable[[Path], Saved]) -> None:
        with folder.writing(prefix.parent) as staged:
            saved = write(staged / prefix.name)
        self._show(folder.path / prefix, saved.runner)

    def _show(self, name: Path | str, runner: Runner) -> None:
        if self.scorer is None:
            say(f"{name}: not scored, as the trainer has no custom_evaluate")
        else:
            say(f"{name}: {self.data.metric} {self.scorer(runner, self.data.options.serve_batch_size).score:.2f}")

    def _output_folder(self, names: Iterable[str]) -> tuple[OutputFolder, Path]:
        """Return the run that `place` is part of, so that new files join it, and where it lies in that run."""
        here = self.place
        for root in (here, *here.parents[:2]):
            if (root / MANIFEST).is_file():
                manifest, base = read_manifest(root), here.relative_to(root)
                if root == here or any(Path(name).parent == base for name in manifest["files"]):
                    return OutputFolder(root, manifest["fingerprint"], names if root == here else (), False), base
        return OutputFolder(here, "quant", names, False), Path()
