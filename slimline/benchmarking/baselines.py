"""What a user would get without us: the original in each runtime, and ONNX Runtime's own INT8."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from compression_core.batches import Batch, Runner
from compression_core.errors import InputError
from compression_core.terminal import say
from slimline.runtime.session import data_file, graph_size, open_graph
from slimline.storage.formats import read_versioned


@dataclass(frozen=True)
class Entrant:
    name: str
    runner: Runner
    size_bytes: int
    graph: Path | None = None  # its ONNX file, if it has one


def onnx_entrant(name: str, graph: Path, threads: int) -> Entrant:
    return Entrant(name, open_graph(graph, threads), graph_size(graph), graph)


def float_model(run: Path) -> tuple[str, Path]:
    """Return the name and the folder of the run's float model that reads the same token ids as its `best/`."""
    report = read_versioned(run / "report.json")
    original, best = (Path((report.get(key) or {}).get("path", "model.onnx")) for key in ("original", "best"))
    uncut = original in (Path("model.onnx"), best)
    return ("original", run / original.parent) if uncut else ("cut model", run)


def baselines(run: Path, input_dtype: str, calibration: Sequence[Batch], threads: int, scratch: Path) -> list[Entrant]:
    """Return the baselines of the run in the folder `run`, starting with the one that speed-ups refer to."""
    name, run = float_model(run)
    if name != "original":
        say("the run cut the vocabulary, so the baselines start from the cut model; its report has the cut's loss")
    entrants = [onnx_entrant(f"{name}, ONNX Runtime", run / "model.onnx", threads)]
    if find_spec("paddle") and (run / "model.pdiparams").is_file():
        from slimline.export.paddle_graph import predictor_runner

        try:
            runner = predictor_runner(run / "model", input_dtype, threads, onednn=True)
        except Exception:  # Paddle's C++ errors arrive as many kinds
            raise InputError(
                f"Paddle cannot load {run / 'model.pdiparams'}; restore it, or give --no_baselines"
            ) from None
        entrants.append(Entrant(f"{name}, Paddle Inference", runner, (run / "model.pdiparams").stat().st_size))
    else:
        say("Paddle or the original's Paddle graph is not here, so that baseline is left out")
    if not (find_spec("onnx") and find_spec("ml_dtypes")):
        say("onnx or ml_dtypes is not installed, so ONNX Runtime's INT8 baselines are left out")
        return entrants
    if data_file(run / "model.onnx").exists():
        say("the original is over 2 GB, so ONNX Runtime's INT8 baselines are left out")
        return entrants
    say("quantising the original with ONNX Runtime's own tools")
    _quantise(run / "model.onnx", input_dtype, calibration, scratch)
    return [
        *entrants,
        *(onnx_entrant(f"ONNX Runtime {k} INT8", scratch / f"{k}.onnx", threads) for k in ("dynamic", "static")),
    ]


def _quantise(original: Path, input_dtype: str, calibration: Sequence[Batch], scratch: Path) -> None:
    """Write `dynamic.onnx` and `static.onnx`, with 7-bit weights per channel, which no CPU saturates on."""
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.batches = iter(calibration)

        def get_next(self) -> dict | None:
            batch = next(self.batches, None)
            return batch and {name: array.astype(input_dtype) for name, array in batch.inputs.items()}  # type: ignore[return-value]

    model = onnx.load(original)
    constants = {tensor.name for tensor in model.graph.initializer}
    # Attention's own matmuls are both quicker and more exact in float.
    linears = [node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in constants]
    safe = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    # The quantiser writes working files beside a path, so it is given the graph itself.
    quantization.quantize_dynamic(model, scratch / "dynamic.onnx", extra_options=dict(extra), **safe)
    quantization.quantize_static(
        onnx.load(original),
        scratch / "static.onnx",
        Reader(),
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=linears,
        # Float outputs are more exact, and let the runtime fuse each product with its rescaling.
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"], **extra},
        **safe,
    )
