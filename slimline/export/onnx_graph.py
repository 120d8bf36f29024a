"""A whole model as an ONNX graph.

paddle2onnx converts the parts that we do not know, the embeddings and the head, around a gap where
the stack was. We write the stack into that gap ourselves.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import paddle2onnx
from onnx import TensorProto, helper
from paddle import Tensor, nn
from paddle.static import InputSpec

from compression_core.batches import Signature
from compression_core.errors import CheckError
from compression_core.models.encoder import additive_mask, as_paddlenlp_output, find_encoder, real_positions
from compression_core.models.families import WORD_EMBEDDINGS
from compression_core.models.model import Model, as_outputs, replace_sublayer, set_training, views_of
from compression_core.quantization.spec import QuantizationSpec, QuantizedEmbedding
from slimline.export.onnx_baseline import BaselineEncoder
from slimline.export.onnx_builder import OPSET, Builder, make_model, token_inputs
from slimline.export.onnx_encoder import EncoderWriter
from slimline.export.onnx_files import OnnxGraph
from slimline.export.onnx_optimized import OptimizedEncoder
from slimline.export.onnx_padding import accept_left_padding
from slimline.export.paddle_graph import input_specs, save_traced

_ENCODED = "encoded"


class OnnxWriter:
    """Writes one float model under any number of specs, converting its embeddings and head only once."""

    def __init__(self, model: Model, signature: Signature, input_dtype: str = "int64") -> None:
        self.config, self.cls_only = model.config, model.head_reads_cls
        self.signature, self.input_dtype = signature, input_dtype
        self.weights = views_of(model.encoder)
        network = model.copy(share_weights=True).network
        self.word_tables = _set_word_tables_aside(network)
        self.shell = _convert_shell(network, self.config.hidden_size, signature, input_dtype)
        self.table_names = {
            name: layer.weight.name for name, layer in network.named_sublayers() if isinstance(layer, nn.Embedding)
        }

    def optimized(self, spec: QuantizationSpec, *, with_states: bool = False) -> OnnxGraph:
        """Return the graph that we serve. `with_states` adds each layer's output, as rows of real tokens."""
        tables = {self.table_names[name]: table for name, table in spec.embeddings.items()}
        return self._assemble(
            lambda graph, real: OptimizedEncoder(graph, self.config, self.weights, real, spec, self.cls_only),
            tables,
            with_states,
        )

    def baseline(self) -> OnnxGraph:
        """Return the float graph that an ordinary exporter would write."""
        return self._assemble(lambda graph, real: BaselineEncoder(graph, self.config, self.weights, real), {})

    def _assemble(
        self,
        stack: Callable[[Builder, str], EncoderWriter],
        tables: dict[str, QuantizedEmbedding],
        with_states: bool = False,
    ) -> OnnxGraph:
        embedded, real, *results = (output.name for output in self.shell.output)
        large = dict(self.word_tables)
        graph = Builder("embeddings", large)
        for node in self.shell.node:
            if node.op_type == "Gather" and node.input[0] in tables:
                graph.copy(graph.lookup(tables[node.input[0]], node.input[1]), node.output[0])
            else:
                graph.nodes.append(node)
        graph.scope = "stack"
        writer = stack(graph, real)
        graph.copy(writer.write(embedded), _ENCODED)
        outputs = []
        for output, result, converted in zip(self.signature.outputs, results, self.shell.output[2:], strict=True):
            graph.copy(result, output.name)
            axes = ["batch", "length"] if output.per_position else ["batch"]
            sizes = [axis.dim_value if axis.dim_value > 0 else None for axis in converted.type.tensor_type.shape.dim]
            outputs.append(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, axes + sizes[len(axes) :]))
        accept_left_padding(graph, self.signature)
        if with_states:
            outputs += [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in writer.states]
        small = (constant for constant in (*self.shell.initializer, *graph.constants) if constant.name not in large)
        frame = make_model(graph.nodes, token_inputs(self.signature.inputs, self.input_dtype), outputs, small)
        used = {name for node in frame.graph.node for name in node.input}
        return OnnxGraph(frame, {name: array for name, array in large.items() if name in used})


class _Gap(nn.Layer):
    """Stands where the stack was: notes what goes in, and hands on a value from outside."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Tensor] = {}
        # DistilBERT looks here for the float type of its mask.
        self.layers = [SimpleNamespace(norm1=SimpleNamespace(weight=SimpleNamespace(dtype="float32")))]

    def forward(self, src: Tensor, src_mask: Tensor | None = None, **settings: Any) -> Any:
        self.values["embedded"] = src
        self.values["real"] = real_positions(additive_mask(src_mask, src)).astype("int32")
        return as_paddlenlp_output(self.values[_ENCODED], settings.get("return_dict"))


def _set_word_tables_aside(network: nn.Layer) -> dict[str, np.ndarray]:
    """Give each embedding matrix a small stand-in, since paddle2onnx takes at most 2 GB. Return the tables by its name."""
    tables = {}
    for name, layer in network.named_sublayers():
        if isinstance(layer, nn.Embedding) and f"{name}.weight".endswith(WORD_EMBEDDINGS):
            table = views_of(layer)["weight"]
            layer.weight = layer.create_parameter([2, table.shape[1]], is_bias=True)  # of zeros, so nothing is drawn
            tables[layer.weight.name] = table
    return tables


def _convert_shell(network: nn.Layer, hidden_size: int, signature: Signature, input_dtype: str) -> onnx.GraphProto:
    """Return the graph from (inputs, the stack's output) to (the stack's input, real positions, logits)."""
    gap = _Gap()
    replace_sublayer(network, find_encoder(network)[0], gap)
    set_training(network, False)

    def forward(inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        gap.values[_ENCODED] = inputs.pop(_ENCODED)
        results = as_outputs(network(**inputs))
        return gap.values["embedded"], gap.values["real"], *results

    specs = [
        *input_specs(signature, input_dtype),
        InputSpec([None, None, hidden_size], name=_ENCODED),
    ]
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder) / "shell"
        save_traced(network, forward, specs, prefix)
        try:
            graph = convert_saved(prefix)
        except Exception as error:
            raise CheckError(f"paddle2onnx cannot convert the model's embeddings or head: {error}") from error
    if len(graph.output) != len(signature.outputs) + 2:
        raise CheckError(f"the model has {len(graph.output) - 2} outputs, but its task names {len(signature.outputs)}")
    return graph


def convert_saved(prefix: Path) -> onnx.GraphProto:
    """Return a saved Paddle graph as paddle2onnx converts it."""
    converted = paddle2onnx.export(
        f"{prefix}.json", f"{prefix}.pdiparams", opset_version=OPSET, auto_upgrade_opset=False,
        enable_optimize=False, optimize_tool=None,
    )  # fmt: skip
    graph = onnx.load_from_string(converted).graph
    # paddle2onnx writes weights as nodes, which other tools, ONNX Runtime's quantiser among them, overlook.
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]
    return graph


def save_onnx(model: Model, path: str | Path, spec: QuantizationSpec | None = None) -> None:
    """Write a model with a built-in head as the graph that we serve, in float or under `spec`."""
    OnnxWriter(model, Signature.of(model)).optimized(spec or QuantizationSpec()).save(Path(path))
