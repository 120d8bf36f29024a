"""One quantisation stage on a model that has been exported, by way of the model that it was exported from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import paddle

from compression_core.batches import Arrays, Runner
from compression_core.errors import CheckError, InputError
from compression_core.export.exporter import Exporter
from compression_core.export.paddle_graph import predictor_runner
from compression_core.export.parity import Parity, rounding_noise
from compression_core.formats import read_versioned
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.models.checkpoint import restore_checkpoint
from compression_core.models.model import Model
from compression_core.options import RUN_TIME
from compression_core.quantization.embeddings import integer_tables
from compression_core.quantization.layers import apply_plan
from compression_core.quantization.plan import Plan
from compression_core.quantization.ptq import quantise
from compression_core.quantization.record import read_record, record_path
from compression_core.results import MANIFEST, OutputFolder
from compression_core.terminal import say
from slimline.live_model import LiveModel


def check_exported(prefix: Path) -> None:
    """Raise unless `prefix` names the files of an exported model."""
    for file in (Path(f"{prefix}.json"), Path(f"{prefix}.pdiparams")):
        if not file.is_file():
            raise InputError(
                f"{file}: no such file; export the model with paddle.jit.save, then give ptq the folder "
                "that holds model.json, or embeddings a prefix such as output/model or output/mse4_1/int8"
            )


@dataclass(frozen=True)
class _Origin:
    """An exported graph, as the float model and the plan that give it."""

    model: Model
    plan: Plan
    error: float


class Requantiser:
    """Writes quantised models beside an exported one, and scores them if it has a judge."""

    def __init__(self, prefix: Path, live: LiveModel, job: Job, judge: Judge | None) -> None:
        self.prefix, self.live, self.job, self.judge = prefix.absolute(), live, job, judge
        self.parity = Parity(job.signature, job.task.evaluator.encode(job.task.splits.dev.take()))
        self.origin = self._find_origin()
        self.exporter = Exporter(self.origin.model, job, self.parity)

    def ptq(self) -> list[str]:
        """Write `int8.*` in a folder for each candidate, and return the folders' names."""
        results = quantise(self.origin.model, self.job, self.exporter.runner)
        names = [RUN_TIME, *self.job.options.grid]
        self._save(names, ((Path(result.name, "int8"), result.plan, result.error) for result in results))
        return names

    def embeddings(self) -> None:
        """Write `quant_emb.*`."""
        plan = replace(self.origin.plan, tables=integer_tables(self.origin.model))
        names = [f"quant_emb.{kind}" for kind in ("json", "pdiparams", "onnx")]
        self._save(names, [(Path("quant_emb"), plan, self.origin.error)])

    def _save(self, names: list[str], results: Iterable[tuple[Path, Plan, float]]) -> None:
        folder, base = self._output_folder(names)
        with folder.claimed():
            self._show(self.prefix, self.exporter.runner(self.origin.plan))
            for prefix, plan, error in results:
                with folder.writing(base / prefix.parent) as staged:
                    saved = self.exporter.save(staged / prefix.name, plan, error=error)
                self._show(self.prefix.parent / prefix, saved.runner)

    def _show(self, prefix: Path, runner: Runner) -> None:
        if self.judge is None:
            say(f"{prefix}: not scored, as the trainer has no custom_evaluate")
        else:
            say(f"{prefix}: {self.job.metric} {self.judge(runner, self.job.options.serve_batch_size).score:.2f}")

    def _output_folder(self, names: list[str]) -> tuple[OutputFolder, Path]:
        """Return the run that the export is part of, so that new files join it, and the export's place in it."""
        here, overwrite = self.prefix.parent, self.job.options.overwrite_output_dir
        for root in (here, *here.parents[:2]):
            if (root / MANIFEST).is_file():
                manifest, base = read_versioned(root / MANIFEST), here.relative_to(root)
                if root == here or f"{base / self.prefix.name}.json" in manifest["files"]:
                    return OutputFolder(root, manifest["fingerprint"], names if root == here else (), overwrite), base
        return OutputFolder(here, "quant", names, overwrite), Path()

    def _find_origin(self) -> _Origin:
        quantised = record_path(self.prefix).is_file()
        folder = self.prefix.parent.parent if quantised else self.prefix.parent
        graph, reasons = self._graph(), []
        for name, model in self._sources(folder):
            try:
                plan, error = read_record(self.prefix, model) if quantised else (Plan(), 0.0)
                expected = self.parity.run(apply_plan(model, plan) if quantised else model.at_every_position)
                self.parity.check("the graph", graph, expected, rounding_noise(error) if quantised else None)
            except CheckError as failure:
                reasons.append(f"{name}: {str(failure).strip().splitlines()[0]}")
            else:
                return _Origin(model, plan, error)
        raise InputError(
            f"{self.prefix} is not an export of a model at hand ({'; '.join(reasons)}). A graph cannot be quantised "
            "without its source; give the trainer the model that it was exported from"
        )

    def _sources(self, folder: Path) -> Iterator[tuple[str, Model]]:
        try:
            restored = restore_checkpoint(self.live.model, folder)
        except (InputError, CheckError, OSError):
            pass  # the folder has no checkpoint of ours, or one of another network
        else:
            yield f"the checkpoint in {folder}", restored
        yield "the trainer's model", self.live.model

    def _graph(self) -> Runner:
        """Return the exported graph. An input whose name is not the model's is bound by its position."""
        try:
            specs = paddle.jit.load(str(self.prefix))._input_spec()
            dtype = "int32" if "int32" in str(specs[0].dtype).lower() else "int64"
            runner = predictor_runner(self.prefix, dtype, self.job.options.thread_count)
        except Exception as error:  # Paddle's C++ errors arrive as many kinds
            raise InputError(f"{self.prefix}: Paddle cannot load it ({error}); export the model again") from None
        names, parameters = [spec.name for spec in specs], self.live.parameters
        known = {*parameters, *self.job.signature.inputs}

        def run(inputs: Arrays) -> list[np.ndarray]:
            meant = {name: name if name in known else parameters[place] for place, name in enumerate(names)}
            zeros = np.zeros_like(inputs["input_ids"])
            return list(self.live.returned.logits_among(runner({k: inputs.get(v, zeros) for k, v in meant.items()})))

        return run
