"""A folder that is ready to serve: `model.onnx`, `tokenizer.json` and `config.json`."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from tokenizers import Tokenizer

from compression_core.batches import Runner, Signature
from compression_core.errors import InputError
from compression_core.script import folder_package
from compression_core.task import Answer, Evaluator, Output, Row
from slimline.runtime.session import THRESHOLD_METADATA, OnnxRunner, open_graph
from slimline.runtime.tokenizer import tokenizer_from_str
from slimline.storage.formats import read_versioned


@dataclass(frozen=True)
class Served:
    """A served folder, with the task folder whose code turns text into its inputs and logits into predictions."""

    folder: Path
    config: dict[str, Any]
    task_folder: Path

    @property
    def graph(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def signature(self) -> Signature:
        # Serving only takes the padding off, so a task's own kind runs as a built-in one of the same shape.
        custom = {name: "position" if flag else "class" for name, flag in self.config.get("per_position", {}).items()}
        outputs = tuple(Output(name, kind) for name, kind in (self.config["outputs"] | custom).items())
        return Signature(tuple(self.config["inputs"]), outputs, self.config["pad_token_id"])

    @property
    def data(self) -> ModuleType:
        """The task's `data.py`."""
        return importlib.import_module(f"{folder_package(self.task_folder)}.data")

    @cached_property
    def evaluator(self) -> Evaluator:
        return self.evaluator_with(self.folder / "tokenizer.json")

    def evaluator_with(self, tokenizer: Tokenizer | Path) -> Evaluator:
        try:
            tokenizer = tokenizer_from_str(tokenizer.read_text("utf-8")) if isinstance(tokenizer, Path) else tokenizer
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise InputError(f"{tokenizer}: cannot be read ({error}); copy the whole folder again") from None
        module = importlib.import_module(f"{folder_package(self.task_folder)}.evaluator")
        try:
            return module.Evaluator(self.config, tokenizer)
        except KeyError as error:
            raise InputError(f"{self.folder / 'config.json'}: has no {error}; copy the whole folder again") from error

    def runner(self, threads: int, *, with_exits: bool = False) -> OnnxRunner:
        """Open the graph, unless a cascade's config has been edited to a threshold that the graph does not have."""
        runner = open_graph(self.graph, threads, with_exits=with_exits and "cascade" in self.config)
        stated = self.config.get("cascade", {}).get("confidence_threshold")
        held = runner.session.get_modelmeta().custom_metadata_map.get(THRESHOLD_METADATA)
        if held and stated is not None and float(held) != stated:
            raise InputError(
                f"{self.folder / 'config.json'} has the confidence_threshold {stated}, but the graph has {held}; "
                f"to change that, run `slimline set-threshold {self.folder} {stated}`"
            )
        return runner

    def predict(self, runner: Runner, rows: Sequence[Row], batch_size: int) -> list[Answer]:
        """Return a prediction for each row."""
        features = self.evaluator.encode(rows)
        try:
            logits = self.signature.run(runner, features, batch_size)
        except InvalidArgument as error:
            raise InputError(
                f"{self.graph} cannot take what the tokenizer and the config beside it give ({str(error).strip()}); "
                "copy the whole folder again"
            ) from None
        return self.evaluator.decode(rows, features, logits)


def served_folder(folder: Path) -> Path:
    """Return a served folder, or the `best/` in a run's folder, if it is whole."""
    if (folder / "best" / "config.json").is_file():
        folder = folder / "best"
    for name in ("config.json", "model.onnx", "tokenizer.json"):
        if not (folder / name).is_file():
            raise InputError(f"{folder}: has no {name}; name the best/ folder of a finished run")
    return folder


def open_served(folder: Path, tasks: Path, task_folder: Path | None = None) -> Served:
    """Open a served folder. Its task is looked for under `tasks`."""
    folder = served_folder(folder)
    config = read_versioned(folder / "config.json")
    if missing := [key for key in ("task", "inputs", "outputs", "pad_token_id") if key not in config]:
        raise InputError(f"{folder / 'config.json'}: has no {missing[0]!r}; name the best/ folder of a finished run")
    # Only the name is taken from the config, so that a model folder cannot point at code.
    task_folder = task_folder or tasks / Path(str(config["task"])).name
    if not (task_folder / "evaluator.py").is_file():
        raise InputError(
            f"{folder} is for the task {config['task']!r}, which is not in {task_folder.parent}; give --task_folder"
        )
    return Served(folder, config, task_folder)
