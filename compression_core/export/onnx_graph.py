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
from paddlenlp.transformers.model_outputs import BaseModelOutputWithPastAndCrossAttentions

from compression_core.batches import Signature
from compression_core.errors import CheckError
from compression_core.export.onnx_builder import RUNTIME_DOMAIN, Builder
from compression_core.export.onnx_files import OnnxGraph
from compression_core.export.onnx_plain import PlainStack
from compression_core.export.onnx_stack import FastStack, StackWriter
from compression_core.export.paddle_graph import input_specs, save_traced
from compression_core.models.encoder import additive_mask, find_encoder, real_positions
from compression_core.models.families import WORD_TABLE
from compression_core.models.model import Model, as_outputs, replace_sublayer, set_training, views_of
from compression_core.quantization.plan import Codebook, Plan, Table

OPSET = 17
_ENCODED = "encoded"


class OnnxWriter:
    """Writes one float model under any number of plans, converting its embeddings and head only once."""

    def __init__(self, model: Model, signature: Signature, input_dtype: str = "int64") -> None:
        self.shape, self.first_only = model.shape, model.head.reads == "first"
        self.signature, self.input_dtype = signature, input_dtype
        self.weights = views_of(model.encoder)
        network = model.copy(share_weights=True).network
        self.word_tables = _set_word_tables_aside(network)
        self.shell = _convert_shell(network, self.shape.hidden_size, signature, input_dtype)
        self.table_names = {
            name: layer.weight.name for name, layer in network.named_sublayers() if isinstance(layer, nn.Embedding)
        }

    def fast(self, plan: Plan, *, with_states: bool = False) -> OnnxGraph:
        """Return the graph that we serve. `with_states` adds each layer's output, as rows of real tokens."""
        tables = {self.table_names[name]: table for name, table in plan.tables.items()}
        return self._assemble(
            lambda graph, real: FastStack(graph, self.shape, self.weights, real, plan, self.first_only),
            tables,
            with_states,
        )

    def plain(self) -> OnnxGraph:
        """Return the float graph that an ordinary exporter would write."""
        return self._assemble(lambda graph, real: PlainStack(graph, self.shape, self.weights, real), {})

    def _assemble(
        self, stack: Callable[[Builder, str], StackWriter], tables: dict[str, Table], with_states: bool = False
    ) -> OnnxGraph:
        embedded, real, *results = (output.name for output in self.shell.output)
        large = dict(self.word_tables)
        graph = Builder("embeddings", large)
        for node in self.shell.node:
            if node.op_type == "Gather" and node.input[0] in tables:
                rows = _integer_lookup(graph, tables[node.input[0]], node.input[1])
                graph.nodes.append(helper.make_node("Identity", [rows], node.output))
            else:
                graph.nodes.append(node)
        graph.scope = "stack"
        writer = stack(graph, real)
        graph.nodes.append(helper.make_node("Identity", [writer.write(embedded)], [_ENCODED]))
        outputs = []
        for output, result, converted in zip(self.signature.outputs, results, self.shell.output[2:], strict=True):
            graph.nodes.append(helper.make_node("Identity", [result], [output.name]))
            axes = ["batch", "length"] if output.per_position else ["batch"]
            sizes = [axis.dim_value if axis.dim_value > 0 else None for axis in converted.type.tensor_type.shape.dim]
            outputs.append(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, axes + sizes[len(axes) :]))
        if with_states:
            outputs += [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in writer.states]
        kind = TensorProto.INT32 if self.input_dtype == "int32" else TensorProto.INT64
        inputs = [helper.make_tensor_value_info(name, kind, ["batch", "length"]) for name in self.signature.inputs]
        nodes = _in_running_order(graph.nodes, [output.name for output in outputs])
        used = {name for node in nodes for name in node.input}
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
        result = helper.make_model(
            helper.make_graph(nodes, "slimline", inputs, outputs),
            opset_imports=opsets,
            ir_version=8,
            producer_name="slimline",
        )
        small = used - large.keys()
        result.graph.initializer.extend(c for c in (*self.shell.initializer, *graph.constants) if c.name in small)
        return OnnxGraph(result, {name: array for name, array in large.items() if name in used})


def _integer_lookup(graph: Builder, table: Table, ids: str) -> str:
    codes = graph("Gather", table.codes, ids)
    if isinstance(table, Codebook):
        return graph("Gather", table.signed_book, graph("Cast", codes, to=TensorProto.INT32))
    return graph("Mul", graph("Cast", codes, to=TensorProto.FLOAT), graph("Gather", table.steps, ids))


def _in_running_order(nodes: list[onnx.NodeProto], outputs: list[str]) -> list[onnx.NodeProto]:
    """Return the nodes that `outputs` need, each after those that feed it."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    placed: dict[int, None] = {}
    pending = [makers[name] for name in outputs]
    while pending:
        feeders = (makers[name] for name in nodes[pending[-1]].input if name in makers)
        if waiting := [index for index in feeders if index not in placed]:
            pending.extend(waiting)
        else:
            placed[pending.pop()] = None
    return [nodes[index] for index in placed]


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
        if settings.get("return_dict"):
            return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=self.values[_ENCODED])
        return self.values[_ENCODED]


def _set_word_tables_aside(network: nn.Layer) -> dict[str, np.ndarray]:
    """Give each word table a small stand-in, since paddle2onnx takes at most 2 GB. Return the tables by its name."""
    tables = {}
    for name, layer in network.named_sublayers():
        if isinstance(layer, nn.Embedding) and f"{name}.weight".endswith(WORD_TABLE):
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
            converted = paddle2onnx.export(
                f"{prefix}.json", f"{prefix}.pdiparams", opset_version=OPSET, auto_upgrade_opset=False,
                enable_optimize=False, optimize_tool=None,
            )  # fmt: skip
            graph = onnx.load_from_string(converted).graph
        except Exception as error:
            raise CheckError(f"paddle2onnx cannot convert the model's embeddings or head: {error}") from error
    if len(graph.output) != len(signature.outputs) + 2:
        raise CheckError(f"the model has {len(graph.output) - 2} outputs, but its task names {len(signature.outputs)}")
    # paddle2onnx writes weights as nodes, which other tools, ONNX Runtime's quantiser among them, overlook.
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]
    return graph
