"""ONNX graphs of any size, on their way to a file or to the runtime. No weight is copied before it has to be."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from slimline.export.onnx_builder import Builder
from slimline.export.onnx_padding import accept_empty_batches
from slimline.runtime.session import OnnxRunner, data_file

MOST_BYTES = 2_000_000_000
"""Of weights in one file. Protobuf reads no more than 2 GiB, so beyond this they go in a file beside the graph."""

_MOST_IN_MEMORY = 200_000_000  # to open a graph from bytes takes four times its size, and from a file far less
_PAGE = 1 << 16  # the runtime maps weights that start on one


@dataclass(frozen=True)
class OnnxGraph:
    """A graph whose large constants are still the model's own arrays."""

    proto: ModelProto  # without the large constants
    arrays: dict[str, np.ndarray]  # those, by name

    @property
    def size_bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def serialised(self) -> bytes:
        return b"".join(self._pieces())

    def save(self, path: Path) -> None:
        if self.size_bytes > MOST_BYTES:
            self._save_with_external_data(path)
            return
        with path.open("wb") as file:
            file.writelines(self._pieces())

    def runner(self, threads: int) -> OnnxRunner:
        if self.size_bytes <= _MOST_IN_MEMORY:
            return OnnxRunner(self.serialised(), threads)
        with tempfile.TemporaryDirectory() as scratch:
            self._save_with_external_data(Path(scratch, "model.onnx"))
            return OnnxRunner(Path(scratch, "model.onnx"), threads)

    def _pieces(self) -> Iterator[bytes]:
        """Protobuf reads messages that follow each other as one."""
        yield self.proto.SerializeToString()
        for name, array in self.arrays.items():
            yield ModelProto(graph=GraphProto(initializer=[numpy_helper.from_array(array, name)])).SerializeToString()

    def _save_with_external_data(self, path: Path) -> None:
        model = ModelProto()
        model.CopyFrom(self.proto)
        with data_file(path).open("wb") as file:
            for name, array in self.arrays.items():
                file.write(bytes(-file.tell() % _PAGE))
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor = model.graph.initializer.add(name=name, data_type=kind, dims=array.shape)
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in ("location", data_file(path).name), ("offset", file.tell()), ("length", array.nbytes):
                    tensor.external_data.add(key=key, value=str(value))
                file.write(np.ascontiguousarray(array).data)
        path.write_bytes(model.SerializeToString())


def copy_graph(source: Path, target: Path, endings: Mapping[str, Callable[[Builder, str], str]] | None) -> None:
    """Copy a saved graph to be served, with its external data if it has any.

    Each of `endings` writes nodes that one output, by name, is to pass through. With None, the graph stays as it is.
    """
    if endings is None and not data_file(source).exists():
        shutil.copyfile(source, target)
        return
    model, graph = onnx.load(source, load_external_data=False), Builder("ending")
    if data_file(source).exists():
        shutil.copyfile(data_file(source), data_file(target))
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = data_file(target).name
    for name, ending in (endings or {}).items():
        producer = next(node for node in model.graph.node if name in node.output)
        producer.output[0] = f"{name}/raw"
        graph.copy(ending(graph, producer.output[0]), name)
    model.graph.node.extend(graph.nodes)
    model.graph.initializer.extend(graph.constants)
    accept_empty_batches(model.graph)
    target.write_bytes(model.SerializeToString())
