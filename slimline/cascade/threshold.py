"""Changing the threshold of a served cascade, in its graph, its config and its model card."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from compression_core.errors import InputError
from slimline.runtime.card import note_threshold
from slimline.runtime.session import THRESHOLD_METADATA
from slimline.storage.formats import read_versioned
from slimline.storage.output_folder import replace_file, write_json


def change_threshold(folder: Path, threshold: float) -> float:
    """Return the threshold that the graph had."""
    config, path = read_versioned(folder / "config.json"), folder / "model.onnx"
    if "confidence_threshold" not in config.get("cascade", {}):
        raise InputError(f"{folder} is not a cascade that routes rows, so it has no threshold to set")
    model = onnx.load(path)
    routing = {
        node.input[1] for node in model.graph.node if node.op_type == "Greater" and node.name.startswith("cascade/")
    }
    constants = [c for c in model.graph.initializer if c.name in routing and c.data_type == onnx.TensorProto.FLOAT]
    if len(constants) != 1:
        raise InputError(f"{path} runs one stage for every row, so it has no threshold to set")
    before = round(float(onnx.numpy_helper.to_array(constants[0])), 6)
    constants[0].CopyFrom(onnx.numpy_helper.from_array(np.array(threshold, np.float32), constants[0].name))
    onnx.helper.set_model_props(model, {THRESHOLD_METADATA: str(threshold)})
    replace_file(path, model.SerializeToString(), durably=True)
    write_json(folder / "config.json", config | {"cascade": config["cascade"] | {"confidence_threshold": threshold}})
    note_threshold(folder, threshold)
    return before
