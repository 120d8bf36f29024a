"""The original on OpenVINO, in float and as NNCF quantises it. Neither is one of Slimline's own needs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from compression_core.batches import Arrays, Batch
from compression_core.errors import InputError
from compression_core.terminal import say
from slimline.benchmarking.baselines import Entrant


def openvino_peers(
    name: str, original: Path, input_dtype: str, calibration: Sequence[Batch], threads: int, scratch: Path
) -> list[Entrant]:
    if missing := [name for name in ("openvino", "nncf") if not find_spec(name)]:
        raise InputError(f"--openvino needs {' and '.join(missing)}; install requirements-peers.txt")
    os.environ.setdefault("CI", "true")  # both take this to mean that no usage statistics are to be sent
    os.environ.setdefault("NNCF_CI", "1")
    import nncf
    import openvino

    core = openvino.Core()
    model = core.read_model(original)
    names = [given.any_name for given in model.inputs]

    def fed(inputs: Arrays) -> dict[str, np.ndarray]:
        return {name: inputs[name].astype(input_dtype) for name in names}

    def entrant(name: str, graph: Any) -> Entrant:
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        request = core.compile_model(graph, "CPU", settings).create_infer_request()
        openvino.save_model(graph, scratch / "peer.xml", compress_to_fp16=False)
        return Entrant(
            name, lambda inputs: request.infer(fed(inputs)).to_tuple(), (scratch / "peer.bin").stat().st_size
        )

    say("quantising the original with NNCF")
    samples = nncf.Dataset([fed(batch.inputs) for batch in calibration])
    integers = nncf.quantize(
        model.clone(), samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration)
    )
    return [entrant(f"{name}, OpenVINO", model), entrant("OpenVINO, NNCF INT8", integers)]
