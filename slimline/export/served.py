"""Writing the config and the tokenizer that a served folder, such as `best/`, holds beside its graph."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from compression_core.models.tokenizer import write_tokenizer
from compression_core.outputs import KINDS
from slimline.data.task_data import TaskData
from slimline.runtime.session import LEAST_RUNTIME
from slimline.storage.formats import FORMAT_VERSION
from slimline.storage.output_folder import write_json


def write_served(folder: Path, data: TaskData, tokenizer: Tokenizer | None, **more: Any) -> None:
    """Write both into `folder`. `more` are further entries of the config."""
    if tokenizer is not None:
        write_tokenizer(folder, tokenizer)
    config = {
        "format_version": FORMAT_VERSION,
        **data.task.settings,
        "metric": data.metric,
        "pad_token_id": data.signature.pad_token_id,
        "inputs": list(data.signature.inputs),
        "input_dtype": data.options.input_dtype,
        "outputs": {output.name: output.kind.name for output in data.signature.outputs},
        "min_onnxruntime_version": LEAST_RUNTIME,
    }
    if custom := {o.name: o.per_position for o in data.signature.outputs if KINDS.get(o.kind.name) is not o.kind}:
        config["per_position"] = custom  # all that serving needs to know of a task's own kinds
    write_json(folder / "config.json", config | more)
