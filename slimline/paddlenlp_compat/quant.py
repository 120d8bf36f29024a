"""`Trainer.quant`: one quantisation stage, whose files go beside those that are there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from compression_core.batches import Runner
from compression_core.models.model import Model
from compression_core.options import DYNAMIC
from compression_core.quantization.spec import QuantizationSpec
from compression_core.terminal import say
from slimline.data.task_data import TaskData
from slimline.evaluation.scorer import Scorer
from slimline.export.exporter import Exporter, ModelExporter
from slimline.graph_ptq.exporter import GraphExporter
from slimline.graph_ptq.graph import Graph
from slimline.methods.ptq import logit_error_meter, ptq
from slimline.methods.qat import STATE_FILE, qat
from slimline.storage.journal import Journal
from slimline.storage.layout import MANIFEST
from slimline.storage.output_folder import OutputFolder, read_manifest

_SUFFIXES = ("json", "pdiparams", "onnx")


class SingleStage:
    """Writes in the folder `place`, and shows scores if it has a scorer."""

    def __init__(self, place: Path, data: TaskData, scorer: Scorer | None) -> None:
        self.place, self.data, self.scorer = place.absolute(), data, scorer
        self.features = data.task.evaluator.encode(data.task.splits.dev.take())

    def ptq(self, graph: Graph) -> list[str]:
        """Write `int8.*` in a folder for each candidate, and return the folders' names."""
        exporter, names = GraphExporter(graph, self.data, self.features), [DYNAMIC, *self.data.options.grid]
        exporter.require_float()
        with _output_folder(self.place, names) as (folder, base):
            self._show(graph.prefix, exporter.runner(QuantizationSpec()))
            for result in ptq(exporter, self.data):
                self._save(folder, base / result.name / "int8", exporter, result.spec, result.error)
        return names

    def embeddings(self, graph: Graph) -> None:
        """Write `quant_emb.*`."""
        exporter = GraphExporter(graph, self.data, self.features)
        spec = QuantizationSpec(embeddings=exporter.quantized_embeddings)
        with _output_folder(self.place, [f"quant_emb.{suffix}" for suffix in _SUFFIXES]) as (folder, base):
            self._show(graph.prefix, exporter.runner(QuantizationSpec()))
            self._save(folder, base / "quant_emb", exporter, spec)

    def qat(self, model: Model, scorer: Scorer) -> None:
        """Train a copy of `model`, and write `best_quant.pdparams` and `int8.*`."""
        data, names = self.data, [STATE_FILE, "int8.scales", *(f"int8.{suffix}" for suffix in _SUFFIXES)]
        with _output_folder(self.place, names) as (folder, base):
            self._show("the float model", ModelExporter(model, data, self.features).runner(QuantizationSpec()))
            trained = qat(model, data, scorer, Journal())
            with folder.writing(base) as staged:
                trained.save(staged)
            exporter = ModelExporter(trained.model, data, self.features)
            self._save(folder, base / "int8", exporter, trained.spec, logit_error_meter(exporter, data)(trained.spec))

    def _save(
        self, folder: OutputFolder, prefix: Path, exporter: Exporter, spec: QuantizationSpec, error: float | None = None
    ) -> None:
        with folder.writing(prefix.parent) as staged:
            saved = exporter.save(staged / prefix.name, spec, error)
        self._show(folder.path / prefix, saved.runner)

    def _show(self, name: Path | str, runner: Runner) -> None:
        if self.scorer is None:
            say(f"{name}: not scored, as the trainer has no custom_evaluate")
        else:
            say(f"{name}: {self.data.metric} {self.scorer(runner, self.data.options.serve_batch_size).score:.2f}")


@contextmanager
def _output_folder(place: Path, names: Iterable[str]) -> Iterator[tuple[OutputFolder, Path]]:
    """Claim the run that `place` is part of, so that new files join its manifest. Yield it, and `place` within it."""
    root, fingerprint = place, "quant"
    for parent in (place, *place.parents[:2]):
        if (parent / MANIFEST).is_file():
            manifest = read_manifest(parent)
            if parent == place or any((parent / name).parent == place for name in manifest["files"]):
                root, fingerprint = parent, manifest["fingerprint"]
                break
    folder = OutputFolder(root, fingerprint, names if root == place else (), False)
    with folder.claimed(), folder.logging():
        yield folder, place.relative_to(root)
