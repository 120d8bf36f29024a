"""A loaded graph in ONNX: converted once, then rewritten under any number of specs."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from compression_core.batches import Signature
from compression_core.errors import CheckError, InputError
from compression_core.quantization.spec import QuantizationSpec
from slimline.export.onnx_builder import Builder, make_model, token_inputs
from slimline.export.onnx_graph import convert_saved
from slimline.export.onnx_optimized import token_scales
from slimline.export.onnx_padding import accept_left_padding
from slimline.graph_ptq.binding import Binding
from slimline.graph_ptq.graph import Graph
from slimline.graph_ptq.paddle_writer import PaddleWriter

CHOSEN = "chosen_product"


def convert(graph: Graph, binding: Binding, signature: Signature, input_dtype: str) -> onnx.ModelProto:
    """Return the float graph, with the inputs and outputs that `signature` names."""
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder) / "float"
        PaddleWriter(graph).write_for_conversion(prefix, binding, input_dtype)
        try:
            body = convert_saved(prefix)
        except Exception:  # it logs the cause, and then fails on something else
            body = onnx.GraphProto()
    if not body.output:
        raise InputError(
            f"paddle2onnx cannot convert {graph.prefix}, so it cannot be run on integer kernels; export it "
            "without unusual operators, or compress the model from its source"
        )
    whole, outputs = Builder("converted"), []
    whole.nodes += body.node
    if "token_type_ids" in {*binding.roles.values()} - {*signature.inputs}:
        whole.copy(whole("Sub", "input_ids", "input_ids"), "token_type_ids")
    for output, converted in zip(signature.outputs, body.output, strict=True):
        whole.copy(converted.name, output.name)
        outputs.append(helper.make_value_info(output.name, converted.type))
    accept_left_padding(whole, signature)
    inputs = token_inputs(signature.inputs, input_dtype)
    return make_model(whole.nodes, inputs, outputs, [*body.initializer, *whole.constants])


class OnnxRewriter:
    """Puts integer kernels and byte tables in place of float ones, and leaves every other node as it is."""

    def __init__(self, graph: Graph, converted: onnx.ModelProto) -> None:
        self.graph, self.body = graph, converted.graph
        self.matmuls = {name: matmul for matmul, names in graph.matmuls.items() for name in names}

    def under(self, spec: QuantizationSpec, *, one_at_a_time: bool = False) -> onnx.ModelProto:
        """Return the graph under `spec`.

        With `one_at_a_time` it has one more input, `CHOSEN`: the place in the spec of the only matmul to round.
        """
        builder, inputs = _Integers(spec), list(self.body.input)
        tables = {self._table_names[name]: table for name, table in spec.embeddings.items()}
        sums = {result: (name, tokens) for name in spec.weights for tokens, result in self._uses[name]}
        for node in self.body.node:
            if node.op_type == "Gather" and node.input[0] in tables:
                result = builder.lookup(tables[node.input[0]], node.input[1])
            elif node.output[0] in sums:
                name, tokens = sums[node.output[0]]
                result = builder.linear(tokens, name, self.matmuls[name])
                if one_at_a_time:
                    chosen = builder("Equal", CHOSEN, np.int64(list(spec.inputs).index(self.matmuls[name])))
                    result = builder("Where", chosen, result, builder("Add", *node.input))
            else:
                builder.nodes.append(node)
                continue
            builder.copy(result, node.output[0])
        if one_at_a_time:
            inputs.append(helper.make_tensor_value_info(CHOSEN, TensorProto.INT64, []))
        return make_model(builder.nodes, inputs, self.body.output, [*self.body.initializer, *builder.constants])

    def watched(self, matmuls: Mapping[str, Sequence[str]]) -> tuple[onnx.ModelProto, list[str]]:
        """Return the float graph that gives the matmuls' inputs, and the matmul that each of them is for."""
        watched = [(name, tokens) for name, layers in matmuls.items() for tokens, _ in self._uses[layers[0]]]
        copies = [helper.make_node("Identity", [tokens], [f"watched/{n}"]) for n, (_, tokens) in enumerate(watched)]
        outputs = [helper.make_tensor_value_info(copy.output[0], TensorProto.FLOAT, None) for copy in copies]
        model = make_model([*self.body.node, *copies], self.body.input, outputs, self.body.initializer)
        return model, [name for name, _ in watched]

    @cached_property
    def _uses(self) -> dict[str, list[tuple[str, str]]]:
        """For each linear layer, the names of its input and of its result wherever it is applied."""

        def nodes(kind: str, constant: str) -> list[NodeProto]:
            return [node for node in self.body.node if node.op_type == kind and constant in node.input]

        uses = {}
        for name, expected in self.graph.uses.items():
            matmuls, sums = nodes("MatMul", f"{name}.weight"), nodes("Add", f"{name}.bias")
            if len(matmuls) != len(sums) or len(sums) > len(expected):
                raise CheckError(f"the layer {name} of {self.graph.prefix} cannot be found in its ONNX form")
            uses[name] = [(matmul.input[0], total.output[0]) for matmul, total in zip(matmuls, sums, strict=True)]
        return uses

    def is_used(self, name: str) -> bool:
        """Return whether the logits depend on a layer. It may serve only another output of the graph."""
        return bool(self._uses[name])

    @cached_property
    def _table_names(self) -> dict[str, str]:
        """Each table's constant. It goes by the values, since an ONNX file written earlier has names of its own."""
        gathered = {node.input[0] for node in self.body.node if node.op_type == "Gather"}
        constants = [constant for constant in self.body.initializer if constant.name in gathered]
        names = {}
        for name in self.graph.tables:
            table = self.graph.table(name)
            alike = (constant for constant in constants if tuple(constant.dims) == table.shape)
            unequal_rows = {c.name: int((numpy_helper.to_array(c) != table).any(axis=1).sum()) for c in alike}
            nearest = min(unequal_rows, key=unequal_rows.__getitem__, default="")
            if unequal_rows.get(nearest, 2) > 1:  # the padding row may differ
                raise CheckError(f"the table {name} of {self.graph.prefix} cannot be found in its ONNX form")
            names[name] = nearest
            constants = [constant for constant in constants if constant.name != nearest]
        return names


class _Integers(Builder):
    """Writes integer matmuls. What several of them share is written once."""

    def __init__(self, spec: QuantizationSpec) -> None:
        super().__init__("bytes" if not spec.inputs else "int8")
        self.spec = spec
        self._rounded: dict[tuple[str, str], tuple[str, str]] = {}

    def linear(self, tokens: str, name: str, matmul: str) -> str:
        stored, bias, scale = self.spec.weights[name], self.spec.biases[name], self.spec.inputs[matmul]
        if (tokens, matmul) not in self._rounded:
            self._rounded[tokens, matmul] = self._round(tokens, matmul)
        rounded, step = self._rounded[tokens, matmul]
        codes, scales = self.shared(stored.codes), np.broadcast_to(stored.scales[0], len(bias))
        zero = np.uint8(scale.zero_point)
        if scale.threshold is not None:
            return self("MatMulIntegerToFloat", rounded, codes, step, scales, zero, "", bias)
        result = self("MatMulIntegerToFloat", rounded, codes, np.float32(1), scales, zero)
        return self("Add", self("Mul", result, step), bias[None])  # a bias of rank 2 is not fused into `BiasGelu`

    def _round(self, tokens: str, matmul: str) -> tuple[str, str]:
        """Return the names of a matmul's input as bytes, and of its step."""
        scale = self.spec.inputs[matmul]
        zero = np.uint8(scale.zero_point)
        if matmul in self.spec.factors:
            tokens = self("Mul", tokens, self.spec.factors[matmul])
        if scale.threshold is not None:
            step = self.constant(scale.value)
            return self("QuantizeLinear", tokens, step, zero), step
        step = token_scales(self, tokens, scale, keepdims=True)
        flat = self("Reshape", step, [-1])
        zeros = self("Expand", zero, self("Shape", flat))
        rounded = self("QuantizeLinear", self("Flatten", tokens, axis=-1), flat, zeros, axis=0)
        return self("Reshape", rounded, self("Shape", tokens)), step
