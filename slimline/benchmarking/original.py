"""The original that a served folder is checked against: a run's own graph, or a model from a folder or a hub."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from compression_core.batches import Runner, Signature
from compression_core.data.labels import are_placeholders, label_key, shown
from compression_core.errors import InputError
from compression_core.task import Evaluator
from slimline.runtime.folder import Served
from slimline.runtime.session import open_graph
from slimline.storage.formats import read_versioned
from slimline.storage.layout import REPORT

_WEIGHTS = "*.safetensors", "*.bin", "*.pdparams"


@dataclass(frozen=True)
class Original:
    runner: Runner
    evaluator: Evaluator  # with its own tokenizer, which a cut vocabulary changes
    signature: Signature


def open_original(served: Served, threads: int, name: str, **where: Any) -> Original:
    """Open the model `name`. `where` are further arguments of `open_source`."""
    folder = Path(name).expanduser()
    if (folder / REPORT).is_file():
        described = read_versioned(folder / REPORT)
        graph = folder / described["original"]["path"]
    elif (folder / "model.onnx").is_file() and not any(map(any, map(folder.glob, _WEIGHTS))):
        described, graph = (
            read_versioned(folder / "config.json", "give --against its float model"),
            folder / "model.onnx",
        )
    else:
        return _from_checkpoint(served, threads, name, where)
    _check_alike(
        name, described.get("task") == served.config["task"], [*described.get("id2label", {}).values()], served
    )
    own = graph.with_name("tokenizer.json")
    evaluator = served.evaluator_with(own) if own.is_file() else served.evaluator
    return Original(open_graph(graph, threads), evaluator, served.signature)


def _from_checkpoint(served: Served, threads: int, name: str, where: dict[str, Any]) -> Original:
    if not find_spec("paddle"):
        raise InputError(f"running {name} needs the full install; or give --against the folder of the run")
    from compression_core.models.families import HEAD_KINDS
    from compression_core.models.loading import load_model
    from compression_core.models.source import open_source
    from compression_core.quantization.spec import QuantizationSpec
    from slimline.export.onnx_graph import OnnxWriter

    source = open_source(name, **where)
    if source.head_kind not in HEAD_KINDS:
        raise InputError(f"{name} has no trained head of a built-in kind; give --against the folder of the run")
    source.check_length(served.config["max_seq_length"])
    signature = Signature.of(model := load_model(source))
    shapes = [[(output.name, output.per_position) for output in each.outputs] for each in (signature, served.signature)]
    _check_alike(name, shapes[0] == shapes[1], source.labels, served)
    runner = OnnxWriter(model, signature).optimized(QuantizationSpec()).runner(threads)
    return Original(runner, served.evaluator_with(source.tokenizer), signature)


def _check_alike(name: str, same_task: bool, labels: Sequence[str], served: Served) -> None:
    ours = [*served.config.get("id2label", {}).values()]
    if not same_task:
        raise InputError(f"{name} is for another task than {served.folder}; give --against its original")
    unnamed = len(labels) == len(ours) and (are_placeholders(labels) or are_placeholders(ours))
    if labels and not unnamed and [*map(label_key, labels)] != [*map(label_key, ours)]:
        raise InputError(
            f"{name} has the labels {shown(labels)}, but {served.folder} has {shown(ours)}; give --against its original"
        )
