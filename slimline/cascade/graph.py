"""The stages' ONNX files as one graph, in which each stage runs inside an `If` on just the rows that are left."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from compression_core.errors import InputError
from slimline.candidates.route import Route
from slimline.export.onnx_builder import Builder, nested
from slimline.export.onnx_endings import write_rescaling
from slimline.export.onnx_files import MOST_BYTES
from slimline.runtime.session import EXIT_OUTPUT, THRESHOLD_METADATA, graph_size

THRESHOLD_INPUT = "threshold"


def cascade_graph(route: Route, folder: Path, *, with_exits: bool = True, tunable: bool = False) -> onnx.ModelProto:
    """Return the cascade of the stages under `folder`. A `tunable` one takes its threshold as an input."""
    if (size := sum(graph_size(folder / path) for path in route.paths)) > MOST_BYTES:
        raise InputError(
            f"a cascade is one file of at most 2 GB, but its stages take {size / 1e9:.1f}; "
            "name smaller ones, or give --strategy ptq+embeddings"
        )
    models = [onnx.load(folder / path) for path in route.paths]
    inputs = {given.name: given for model in models for given in model.graph.input}
    output, graph = models[-1].graph.output[0], Builder("cascade")
    stages = {index: onnx.compose.add_prefix_graph(models[index].graph, _prefix(index)) for index in route.used}
    graph.constants += _share_embeddings([*stages.values()])
    threshold = THRESHOLD_INPUT if tunable else graph.constant(np.float32(route.threshold))
    logits, exits = _Writer(route, stages, threshold).write(graph, route.used, {name: name for name in inputs})
    graph.copy(logits, output.name)
    graph.copy(exits, EXIT_OUTPUT)
    if tunable:
        inputs[THRESHOLD_INPUT] = helper.make_tensor_value_info(THRESHOLD_INPUT, TensorProto.FLOAT, [])
    outputs = [output, helper.make_tensor_value_info(EXIT_OUTPUT, TensorProto.INT64, ["batch"])]
    cascade = helper.make_model(
        helper.make_graph(graph.nodes, "slimline", [*inputs.values()], outputs[: 1 + with_exits], graph.constants),
        opset_imports=max((model.opset_import for model in models), key=len),
        ir_version=models[-1].ir_version,
        producer_name=models[-1].producer_name,
    )
    helper.set_model_props(cascade, {THRESHOLD_METADATA: str(route.threshold)})
    return cascade


class _Writer:
    def __init__(self, route: Route, stages: Mapping[int, onnx.GraphProto], threshold: str) -> None:
        self.route, self.stages, self.threshold = route, stages, threshold

    def write(self, graph: Builder, remaining: Sequence[int], inputs: Mapping[str, str]) -> tuple[str, str]:
        """Write the `remaining` stages, and return the names of the logits and of each row's exit."""
        index, *later = remaining
        stage = self.stages[index]
        outer = {given.name: inputs[given.name.removeprefix(_prefix(index))] for given in stage.input}
        for node in stage.node:  # with an `Identity` instead, OpenVINO would list an input under the stage's name
            node.input[:] = [outer.get(name, name) for name in node.input]
        graph.nodes += stage.node
        graph.constants += stage.initializer
        logits = raw = stage.output[0].name
        if self.route.rescalings and (rescaling := self.route.rescalings[index]):
            logits = write_rescaling(rescaling, graph, raw)
        exits = graph("Expand", np.int64(index), graph("Shape", inputs["input_ids"], end=1))
        if not later:
            return logits, exits
        softened = graph("Softmax", graph("Div", raw, np.float32(self.route.temperatures[index])), axis=-1)
        confidence = graph("ReduceMax", softened, axes=[-1], keepdims=0)
        if is_tagger := len(stage.output[0].type.tensor_type.shape.dim) > 2:
            confidence = _mean_over_tokens(graph, confidence, inputs, self.route.ignored_ids)
        confident = graph("Greater", confidence, self.threshold)
        if self.route.max_length:
            lengths = graph("ReduceSum", graph("Cast", inputs["attention_mask"], to=TensorProto.INT64), [1], keepdims=0)
            confident = graph("And", confident, graph("LessOrEqual", lengths, np.int64(self.route.max_length)))
        rows = graph("Reshape", graph("NonZero", graph("Not", confident)), [-1])
        onward, all_exited = Builder(f"after_{index}"), Builder(f"exited_{index}")
        found = self.write(onward, later, _select_rows(onward, inputs, rows))
        if is_tagger:  # back to the length of the whole batch
            missing = onward("Sub", *(onward("Shape", part, start=1, end=2) for part in (logits, found[0])))
            found = onward("Pad", found[0], onward("Concat", [0] * 4, missing, [0], axis=0)), found[1]
        indices = onward("Unsqueeze", rows, [1])
        merged = [onward("ScatterND", old, indices, new) for old, new in zip((logits, exits), found, strict=True)]
        kept = [all_exited("Identity", values) for values in (logits, exits)]
        results = f"route_{index}/logits", f"route_{index}/exits"
        branches = {"then_branch": _branch(onward, merged), "else_branch": _branch(all_exited, kept)}
        any_left = graph("Greater", graph("Size", rows), np.int64(0))
        graph.nodes.append(helper.make_node("If", [any_left], results, f"route_{index}", **branches))
        return results


def _mean_over_tokens(graph: Builder, confidence: str, inputs: Mapping[str, str], ignored_ids: Sequence[int]) -> str:
    """Write `row_confidences` for a tagger, from the `confidence` at each position."""
    counted = ~np.isin(np.arange(max(ignored_ids, default=0) + 2), ignored_ids)  # the last stands for all higher ids
    ids = graph("Min", graph("Cast", inputs["input_ids"], to=TensorProto.INT64), np.int64(len(counted) - 1))
    real = graph("Cast", inputs["attention_mask"], to=TensorProto.FLOAT)
    weights = graph("Mul", graph("Cast", graph("Gather", counted, ids), to=TensorProto.FLOAT), real)
    uncertainty = graph("Mul", graph("Sub", np.float32(1), confidence), weights)
    total, length = (graph("ReduceSum", values, [1], keepdims=0) for values in (uncertainty, real))
    return graph("Sub", np.float32(1), graph("Div", total, length))


def _select_rows(graph: Builder, inputs: Mapping[str, str], rows: str) -> dict[str, str]:
    """Return the inputs of just these rows, without the columns that only the others filled."""
    taken = {name: graph("Gather", values, rows) for name, values in inputs.items()}
    mask = graph("Cast", taken["attention_mask"], to=TensorProto.FLOAT)
    filled = graph("ReduceMax", mask, axes=[0], keepdims=0)
    end = graph("Add", graph("ArgMax", filled, axis=0, select_last_index=1), np.int64(1))
    return {name: graph("Slice", values, [0], end, [1]) for name, values in taken.items()}


def _branch(graph: Builder, results: Sequence[str]) -> onnx.GraphProto:
    kinds = TensorProto.FLOAT, TensorProto.INT64
    outputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in zip(results, kinds, strict=True)]
    return helper.make_graph(graph.nodes, graph.scope, [], outputs, graph.constants)


def _share_embeddings(stages: Sequence[onnx.GraphProto]) -> list[TensorProto]:
    """Take the embedding matrices out of the stages, and return one of each. Stages of one model have the same."""
    shared: dict[tuple, TensorProto] = {}
    for stage in stages:
        looked_up, renamed = {node.input[0] for node in nested(stage.node) if node.op_type == "Gather"}, {}
        for position in reversed(range(len(stage.initializer))):
            if (matrix := stage.initializer[position]).name in looked_up:
                values = onnx.numpy_helper.to_array(matrix)
                key = values.shape, values.dtype, hashlib.sha256(values.tobytes()).digest()
                renamed[matrix.name] = shared.setdefault(key, onnx.numpy_helper.from_array(values, matrix.name)).name
                del stage.initializer[position]
        for node in nested(stage.node):
            node.input[:] = [renamed.get(name, name) for name in node.input]
    return [*shared.values()]


def _prefix(index: int) -> str:
    return f"stage_{index}/"
