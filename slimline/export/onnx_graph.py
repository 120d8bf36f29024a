"""A whole model as an ONNX graph.

paddle2onnx converts the parts that may be a user's own, the embeddings and the head, around a placeholder for the
encoder. We write the encoder's nodes ourselves.
"""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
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
from compression_core.models.model import Model, as_outputs, hooked, replace_sublayer, set_training, views_of
from compression_core.quantization.spec import QuantizationSpec
from slimline.export.onnx_baseline import BaselineEncoder
from slimline.export.onnx_builder import OPSET, Builder, make_model, read_by, token_inputs
from slimline.export.onnx_files import OnnxGraph
from slimline.export.onnx_micro_batches import LONG_ROWS, run_in_micro_batches
from slimline.export.onnx_optimized import OptimizedEncoder
from slimline.export.onnx_padding import accept_left_padding
from slimline.export.paddle_graph import input_specs, save_traced
from slimline.runtime.session import TOKENS_OUTPUT

_ENCODED = "encoded"


class OnnxWriter:
    """Writes one float model under any number of specs, converting its embeddings and head only once."""

    def __init__(
        self,
        model: Model,
        signature: Signature,
        input_dtype: str = "int64",
        mean_length: float = 0.0,
        *,
        portable: bool = False,
    ) -> None:
        """`mean_length` is that of the rows that the model will serve, in tokens."""
        self.has_long_rows = mean_length >= LONG_ROWS
        self.config, self.cls_only = model.config, model.head_reads_cls
        self.signature, self.input_dtype, self.portable = signature, input_dtype, portable
        self.weights = views_of(model.encoder)
        network = model.copy(share_weights=True).network
        self.word_embeddings = _set_word_embeddings_aside(network)
        self.converted = _convert_around_encoder(network, model, signature, input_dtype)
        self.weight_names = {
            name: layer.weight.name for name, layer in network.named_sublayers() if isinstance(layer, nn.Embedding)
        }

    def optimized(self, spec: QuantizationSpec, *, with_states: bool = False) -> OnnxGraph:
        """Return the graph that we serve. `with_states` adds each layer's output, as rows of real tokens."""
        graph, embedded, real = self._start(spec)
        graph.portable = self.portable and not with_states  # a teacher is never served
        encoder = OptimizedEncoder(graph, self.config, self.weights, real, spec, self.cls_only)
        loops = self.has_long_rows and not (self.portable or with_states)
        return self._finish(graph, encoder.write(embedded), encoder.states if with_states else (), loops=loops)

    def baseline(self) -> OnnxGraph:
        """Return the float graph that an ordinary exporter would write."""
        graph, embedded, real = self._start(QuantizationSpec())
        return self._finish(graph, BaselineEncoder(graph, self.config, self.weights, real).write(embedded))

    def _start(self, spec: QuantizationSpec) -> tuple[Builder, str, str]:
        """Return a builder that holds the embeddings and the head, then the names of the encoder's input and mask."""
        graph = Builder("embeddings", dict(self.word_embeddings))
        quantized = {self.weight_names[name]: embedding for name, embedding in spec.embeddings.items()}
        for node in self.converted.node:
            if node.op_type == "Gather" and node.input[0] in quantized:
                graph.copy(graph.lookup(quantized[node.input[0]], node.input[1]), node.output[0])
            else:
                graph.nodes.append(node)
        graph.scope = "encoder"
        return graph, self.converted.output[0].name, self.converted.output[1].name

    def _finish(self, graph: Builder, encoded: str, states: Sequence[str] = (), *, loops: bool = False) -> OnnxGraph:
        """Connect the encoder's output to the head, and return the graph of the logits and of the `states`."""
        graph.copy(encoded, _ENCODED)
        outputs = []
        results, has_tokens = self.converted.output[2:], len(self.converted.output) > len(self.signature.outputs) + 2
        if has_tokens and not states:  # a head that reads only the first position may get only that
            graph.copy(results[-1].name, TOKENS_OUTPUT)
            width = results[-1].type.tensor_type.shape.dim[2].dim_value
            shape = ["batch", "positions" if self.cls_only else "length", width]
            outputs.append(helper.make_tensor_value_info(TOKENS_OUTPUT, TensorProto.FLOAT, shape))
        for output, converted in zip(self.signature.outputs, results, strict=False):
            graph.copy(converted.name, output.name)
            axes = ["batch", "length"] if output.per_position else ["batch"]
            sizes = [axis.dim_value if axis.dim_value > 0 else None for axis in converted.type.tensor_type.shape.dim]
            outputs.append(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, axes + sizes[len(axes) :]))
        tokens = {TOKENS_OUTPUT: not self.cls_only} if has_tokens and not states else {}
        by_position = tokens | {output.name: output.per_position for output in self.signature.outputs}
        if loops:
            run_in_micro_batches(graph, self.signature.inputs, by_position)
        accept_left_padding(graph, self.signature.inputs, [name for name in by_position if by_position[name]])
        outputs += [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in states]
        large = graph.large or {}
        small = (constant for constant in (*self.converted.initializer, *graph.constants) if constant.name not in large)
        proto = make_model(graph.nodes, token_inputs(self.signature.inputs, self.input_dtype), outputs, small)
        used = read_by(proto.graph.node)
        return OnnxGraph(proto, {name: array for name, array in large.items() if name in used})


class _Placeholder(nn.Layer):
    """Stands in for the encoder: records its inputs, and returns one of the graph's inputs as its output."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Tensor] = {}
        # DistilBERT looks here for the float type of its mask.
        self.layers = [SimpleNamespace(norm1=SimpleNamespace(weight=SimpleNamespace(dtype="float32")))]

    def forward(self, src: Tensor, src_mask: Tensor | None = None, **settings: Any) -> Any:
        self.values["embedded"] = src
        self.values["real"] = real_positions(additive_mask(src_mask, src)).astype("int32")
        return as_paddlenlp_output(self.values[_ENCODED], settings.get("return_dict"))


def _set_word_embeddings_aside(network: nn.Layer) -> dict[str, np.ndarray]:
    """Return the word embedding matrices by name, and leave small stand-ins, since paddle2onnx takes at most 2 GB."""
    matrices = {}
    for name, layer in network.named_sublayers():
        if isinstance(layer, nn.Embedding) and f"{name}.weight".endswith(WORD_EMBEDDINGS):
            matrix = views_of(layer)["weight"]
            layer.weight = layer.create_parameter([2, matrix.shape[1]], is_bias=True)  # of zeros, so nothing is drawn
            matrices[layer.weight.name] = matrix
    return matrices


def _convert_around_encoder(network: nn.Layer, model: Model, signature: Signature, input_dtype: str) -> onnx.GraphProto:
    """Return the graph from (inputs, the encoder's output) to (the encoder's input, real positions, logits).

    The output of any `Head.projection` comes last.
    """
    placeholder, tokens, hidden_size = _Placeholder(), list[Tensor](), model.config.hidden_size
    hooks = {name: lambda _, result: tokens.append(result * 1.0) for name in filter(None, [model.head.projection])}
    replace_sublayer(network, find_encoder(network)[0], placeholder)
    set_training(network, False)

    def forward(inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        placeholder.values[_ENCODED] = inputs.pop(_ENCODED)
        with hooked(network, hooks):
            results = as_outputs(network(**inputs))
        return placeholder.values["embedded"], placeholder.values["real"], *results, *tokens[-1:]

    specs = [*input_specs(signature, input_dtype), InputSpec([None, None, hidden_size], name=_ENCODED)]
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder) / "model"
        save_traced(network, forward, specs, prefix)
        try:
            graph = convert_saved(prefix)
        except Exception as error:
            raise CheckError(f"paddle2onnx cannot convert the model's embeddings or head: {error}") from error
    if (count := len(graph.output) - 2 - len(hooks)) != len(signature.outputs):
        raise CheckError(f"the model has {count} outputs, but its task names {len(signature.outputs)}")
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
