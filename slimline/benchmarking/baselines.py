"""What a user would get without us: the original in each runtime, and those runtimes' own INT8."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from compression_core.batches import Arrays, Runner
from compression_core.errors import InputError
from compression_core.terminal import say
from slimline.runtime.session import TOKENS_OUTPUT, data_file, graph_size, open_graph
from slimline.storage.formats import read_versioned


@dataclass(frozen=True)
class BenchmarkModel:
    name: str
    runner: Runner
    size_bytes: int
    graph: Path | None = None  # its ONNX file, if it has one


def onnx_model(name: str, graph: Path, threads: int) -> BenchmarkModel:
    return BenchmarkModel(name, open_graph(graph, threads), graph_size(graph), graph)


class Baselines:
    """The baselines of the run in the folder `run`. They start from its float model with the same tokens as `best/`."""

    def __init__(self, run: Path, input_dtype: str, calibration: Sequence[Arrays], threads: int, scratch: Path) -> None:
        self.input_dtype, self.threads, self.scratch = input_dtype, threads, scratch
        self.calibration = [{name: ids.astype(input_dtype) for name, ids in inputs.items()} for inputs in calibration]
        report = read_versioned(run / "report.json")
        original, best = (Path((report.get(key) or {}).get("path", "model.onnx")) for key in ("original", "best"))
        if original in (Path("model.onnx"), best):
            self.name, self.graph = "original", run / original.parent / "model.onnx"
        else:
            self.name, self.graph = "cut model", run / "model.onnx"
            say("the run cut the vocabulary, so the baselines start from the cut model; its report has the cut's loss")

    def in_float(self) -> Iterator[BenchmarkModel]:
        """Yield the model on ONNX Runtime, which speed-ups refer to, and on Paddle Inference."""
        yield onnx_model(f"{self.name}, ONNX Runtime", self.graph, self.threads)
        weights = self.graph.with_suffix(".pdiparams")
        if not (find_spec("paddle") and weights.is_file()):
            say("Paddle or the original's Paddle graph is not here, so that baseline is left out")
            return
        from slimline.export.paddle_graph import predictor_runner

        try:
            runner = predictor_runner(weights.with_suffix(""), self.input_dtype, self.threads, onednn=True)
        except Exception:  # Paddle's C++ errors arrive as many kinds
            raise InputError(f"Paddle cannot load {weights}; restore it, or give --no_baselines") from None
        yield BenchmarkModel(f"{self.name}, Paddle Inference", runner, weights.stat().st_size)

    def onnxruntime_int8(self) -> Iterator[BenchmarkModel]:
        """Yield ONNX Runtime's dynamic and static INT8, with 7-bit weights per channel, which no CPU saturates on."""
        if not (find_spec("onnx") and find_spec("ml_dtypes")):
            say("onnx or ml_dtypes is not installed, so ONNX Runtime's INT8 baselines are left out")
            return
        if data_file(self.graph).exists():
            say("the original is over 2 GB, so ONNX Runtime's INT8 baselines are left out")
            return
        import onnx
        from onnxruntime import quantization

        say("quantising the original with ONNX Runtime's own tools")
        model, batches = onnx.load(self.graph), iter(self.calibration)
        constants = {tensor.name for tensor in model.graph.initializer}
        # Attention's own matmuls are both quicker and more exact in float.
        linears = [node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in constants]
        safe = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
        extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        # The quantiser writes working files beside a path, so it is given the graph itself.
        quantization.quantize_dynamic(model, self.scratch / "dynamic.onnx", extra_options=dict(extra), **safe)
        quantization.quantize_static(
            onnx.load(self.graph),
            self.scratch / "static.onnx",
            SimpleNamespace(get_next=lambda: next(batches, None)),
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=linears,
            # Float outputs are more exact, and let the runtime fuse each matmul with its dequantisation.
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"], **extra},
            **safe,
        )
        for kind in ("dynamic", "static"):
            yield onnx_model(f"ONNX Runtime {kind} INT8", self.scratch / f"{kind}.onnx", self.threads)

    def openvino(self) -> list[BenchmarkModel]:
        """Return the model on OpenVINO, in float and as NNCF quantises it. Slimline itself needs neither."""
        if missing := [name for name in ("openvino", "nncf") if not find_spec(name)]:
            raise InputError(f"--openvino needs {' and '.join(missing)}; install requirements-peers.txt")
        os.environ.setdefault("CI", "true")  # both take this to mean that no usage statistics are to be sent
        os.environ.setdefault("NNCF_CI", "1")
        import nncf
        import openvino

        core = openvino.Core()
        model = core.read_model(self.graph)
        input_names = [given.any_name for given in model.inputs]
        first = int(TOKENS_OUTPUT in model.outputs[0].names)
        hints = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}

        def feed(inputs: Arrays) -> Arrays:
            return {name: inputs[name].astype(self.input_dtype) for name in input_names}

        def compiled(name: str, graph: Any) -> BenchmarkModel:
            executable = core.compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": self.threads, **hints})
            request = executable.create_infer_request()
            openvino.save_model(graph, self.scratch / "openvino.xml", compress_to_fp16=False)
            size = (self.scratch / "openvino.bin").stat().st_size
            return BenchmarkModel(name, lambda inputs: request.infer(feed(inputs)).to_tuple()[first:], size)

        say("quantising the original with NNCF")
        samples, count = nncf.Dataset([feed(inputs) for inputs in self.calibration]), len(self.calibration)
        int8 = nncf.quantize(model.clone(), samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=count)
        return [compiled(f"{self.name}, OpenVINO", model), compiled("OpenVINO, NNCF INT8", int8)]
