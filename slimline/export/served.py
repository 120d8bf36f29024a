"""Writing the config and the tokenizer that a served folder, such as `best/`, holds beside its graph."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compression_core.models.source import Source
from compression_core.outputs import KINDS
from slimline.data.task_data import TaskData
from slimline.export.hf_files import class_config, write_tokenizer_files
from slimline.runtime.session import LEAST_RUNTIME
from slimline.storage.formats import FORMAT_VERSION
from slimline.storage.output_folder import write_files, write_json


def write_served(folder: Path, data: TaskData, source: Source, **more: Any) -> None:
    """Write both into `folder`. `more` are further entries of the config."""
    settings, head = data.task.settings, data.task.head
    if source.tokenizer is not None:
        write_tokenizer_files(folder, source, data.signature.inputs, data.max_length or source.default_length)
    config = {
        "format_version": FORMAT_VERSION,
        **class_config(source, head.kind, [*settings.get("id2label", {}).values()]),
        **settings,
        "metric": data.metric,
        "pad_token_id": data.signature.pad_token_id,
        "inputs": list(data.signature.inputs),
        "input_dtype": data.options.input_dtype,
        "outputs": {output.name: output.kind.name for output in data.signature.outputs},
        "min_onnxruntime_version": LEAST_RUNTIME,
        "portable": data.options.portable,
    }
    # transformers refuses the first two, and applies no sigmoid to what is called a regression.
    if config.get("problem_type") in ("token_classification", "question_answering") or "function_to_apply" in config:
        config["problem_type"] = None
    if custom := {o.name: o.per_position for o in data.signature.outputs if KINDS.get(o.kind.name) is not o.kind}:
        config["per_position"] = custom  # all that serving needs to know of a task's own kinds
    write_files(folder, data.task.files)
    write_json(folder / "config.json", config | more)
