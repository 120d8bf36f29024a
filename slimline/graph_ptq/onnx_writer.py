"""A loaded graph in ONNX: converted once, then rewritten under any number of specs."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from compression_core.batches import Signature
from compression_core.errors import CheckError, InputError
from compression_core.quantization.spec import QuantizationSpec
from slimline.export.onnx_builder import Builder, make_model, token_inputs
from slimline.export.onnx_graph import convert_saved
from slimline.export.onnx_matmul import QuantizedInput, integer_matmul, quantize_input
from slimline.export.onnx_padding import accept_left_padding
from slimline.graph_ptq.binding import Binding
from slimline.graph_ptq.graph import Graph
from slimline.graph_ptq.paddle_writer import PaddleWriter

CHOSEN = "chosen_matmul"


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
    builder, outputs = Builder("converted"), []
    builder.nodes += body.node
    if "token_type_ids" in {*binding.roles.values()} - {*signature.inputs}:
        builder.copy(builder("Sub", "input_ids", "input_ids"), "token_type_ids")
    for output, converted in zip(signature.outputs, body.output, strict=True):
        builder.copy(converted.name, output.name)
        outputs.append(helper.make_value_info(output.name, converted.type))
    accept_left_padding(builder, signature.inputs, [output.name for output in signature.outputs if output.per_position])
    inputs = token_inputs(signature.inputs, input_dtype)
    return make_model(builder.nodes, inputs, outputs, [*body.initializer, *builder.constants])


class OnnxRewriter:
    """Puts integer matmuls and embedding matrices in place of float ones, and leaves every other node as it is."""

    def __init__(self, graph: Graph, converted: onnx.ModelProto, portable: bool) -> None:
        self.graph, self.body, self.portable = graph, converted.graph, portable

    def under(self, spec: QuantizationSpec, *, one_at_a_time: bool = False) -> onnx.ModelProto:
        """Return the graph under `spec`.

        With `one_at_a_time` it has one more input, `CHOSEN`: the index in the spec of the only matmul to quantise.
        """
        # A graph that is in INT8 already has nodes with that scope, and names must not repeat.
        builder = Builder("int8" if spec.inputs else "int8_embeddings", portable=self.portable)
        inputs = list(self.body.input)
        embeddings = {self._embedding_names[name]: matrix for name, matrix in spec.embeddings.items()}
        sums = {result: (name, tokens) for name in spec.weights for tokens, result in self._uses[name]}

        @cache  # the linear layers of one matmul share their input
        def quantized(tokens: str, matmul: str) -> QuantizedInput:
            smoothed = builder("Mul", tokens, spec.factors[matmul]) if matmul in spec.factors else tokens
            return quantize_input(builder, smoothed, spec.inputs[matmul], is_matrix=False)

        for node in self.body.node:
            if node.op_type == "Gather" and node.input[0] in embeddings:
                result = builder.lookup(embeddings[node.input[0]], node.input[1])
            elif node.output[0] in sums:
                name, tokens = sums[node.output[0]]
                matmul, weight, bias = self.graph.matmul_of[name], spec.weights[name], spec.biases[name]
                codes, scales = builder.shared(weight.codes), np.broadcast_to(weight.scales[0], len(bias))
                result = integer_matmul(builder, quantized(tokens, matmul), codes, scales, bias)
                if one_at_a_time:
                    chosen = builder("Equal", CHOSEN, np.int64(list(spec.inputs).index(matmul)))
                    result = builder("Where", chosen, result, builder("Add", *node.input))
            else:
                builder.nodes.append(node)
                continue
            builder.copy(result, node.output[0])
        if one_at_a_time:
            inputs.append(helper.make_tensor_value_info(CHOSEN, TensorProto.INT64, []))
        return make_model(builder.nodes, inputs, self.body.output, [*self.body.initializer, *builder.constants])

    def with_matmul_inputs(self, matmuls: Mapping[str, Sequence[str]]) -> tuple[onnx.ModelProto, list[str]]:
        """Return the float graph that gives the matmuls' inputs, and the matmul that each of them is for."""
        observed = [(name, tokens) for name, layers in matmuls.items() for tokens, _ in self._uses[layers[0]]]
        copies = [helper.make_node("Identity", [tokens], [f"observed/{n}"]) for n, (_, tokens) in enumerate(observed)]
        outputs = [helper.make_tensor_value_info(copy.output[0], TensorProto.FLOAT, None) for copy in copies]
        model = make_model([*self.body.node, *copies], self.body.input, outputs, self.body.initializer)
        return model, [name for name, _ in observed]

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
    def _embedding_names(self) -> dict[str, str]:
        """Each embedding matrix's constant, found by its values, since an earlier ONNX file has names of its own."""
        gathered = {node.input[0] for node in self.body.node if node.op_type == "Gather"}
        constants = [constant for constant in self.body.initializer if constant.name in gathered]
        names = {}
        for name in self.graph.embeddings:
            matrix = self.graph.embedding_matrix(name)
            alike = (constant for constant in constants if tuple(constant.dims) == matrix.shape)
            unequal_rows = {c.name: int((numpy_helper.to_array(c) != matrix).any(axis=1).sum()) for c in alike}
            nearest = min(unequal_rows, key=unequal_rows.__getitem__, default="")
            if unequal_rows.get(nearest, 2) > 1:  # the padding row may differ
                raise CheckError(f"the embedding matrix {name} of {self.graph.prefix} cannot be found in its ONNX form")
            names[name] = nearest
            constants = [constant for constant in constants if constant.name != nearest]
        return names
