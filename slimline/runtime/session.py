"""An ONNX graph in ONNX Runtime."""

from __future__ import annotations

import functools
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime

from compression_core.batches import Arrays
from compression_core.errors import InputError

LEAST_RUNTIME = "1.19.0"
"""The oldest ONNX Runtime that imports beside NumPy 2, and on which our graphs are tested."""

EXIT_OUTPUT = "exit_stage"
"""A cascade's second output, which is not among its logits."""

TOKENS_OUTPUT = "last_hidden_state"
"""The output of a `Head.projection`, which comes first and is not among the logits either."""

THRESHOLD_METADATA = "confidence_threshold"
"""Under this key, a cascade's graph says what it routes by."""
_TYPES = {"tensor(int32)": np.int32, "tensor(float)": np.float32}


@functools.cache
def _share_an_arena() -> None:
    """Let sessions take turns with one pool of working memory. For long batches each would keep a gigabyte."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    with suppress(Exception):  # the program around us has registered one already
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1}))


class OnnxRunner:
    """Runs a graph on the CPU, feeding it the inputs that it names, in the type that it takes."""

    def __init__(self, graph: Path | bytes, threads: int, *, profile_to: Path | None = None) -> None:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.log_severity_level = 4  # errors arrive as exceptions
        # Otherwise one session's idle threads spin on the cores that the next one is timed on.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        _share_an_arena()
        settings.enable_mem_pattern = False  # it sets another block aside for each shape that comes twice
        settings.add_session_config_entry("session.use_env_allocators", "1")
        if profile_to is not None:
            settings.enable_profiling, settings.profile_file_prefix = True, str(profile_to)
        self.session = onnxruntime.InferenceSession(graph, settings, providers=["CPUExecutionProvider"])
        self.types = {given.name: _TYPES.get(given.type, np.int64) for given in self.session.get_inputs()}
        self.outputs = [
            output.name for output in self.session.get_outputs() if output.name not in (EXIT_OUTPUT, TOKENS_OUTPUT)
        ]

    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        feed = {name: inputs[name].astype(kind, copy=False) for name, kind in self.types.items()}
        return self.session.run(self.outputs, feed)


def data_file(graph: Path) -> Path:
    """Return where the weights are of a graph that is too large to hold them."""
    return graph.with_name(f"{graph.name}.data")


def graph_size(graph: Path) -> int:
    return sum(file.stat().st_size for file in (graph, data_file(graph)) if file.exists())


def open_graph(path: Path, threads: int, *, with_exits: bool = False) -> OnnxRunner:
    """Return a runner for a file that the user named. `with_exits`, a cascade also gives each row's stage, last."""
    try:
        runner = OnnxRunner(path, threads)
        if with_exits and EXIT_OUTPUT not in (output.name for output in runner.session.get_outputs()):
            declared = EXIT_OUTPUT.encode()  # every cascade computes it, and protobuf appends what follows a message
            for field in 1, 12, 7:  # the name, of an output, of the graph
                declared = bytes([field << 3 | 2, len(declared)]) + declared
            runner = OnnxRunner(path.read_bytes() + declared, threads)
        runner.outputs += [EXIT_OUTPUT] * with_exits
        return runner
    except Exception as error:  # the runtime's exceptions have no common base
        raise InputError(
            f"{path}: ONNX Runtime {onnxruntime.__version__} cannot load it ({str(error).strip()}); "
            f"copy the file again, and check that the runtime is {LEAST_RUNTIME} or later"
        ) from None
