"""Batches as other people's code sends them: padded on the left, or with no rows."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from slimline.export.onnx_builder import Builder, nested, read_by


def accept_left_padding(graph: Builder, inputs: Sequence[str], by_position: Sequence[str]) -> None:
    """Roll each row to its first real token before the nodes so far, and its outputs by position back after them.

    A model counts positions from a row's start, and a classifier reads position 0.
    """
    inner = {name: f"{name}/rolled" for name in (*inputs, *by_position)}
    graph.nodes, graph.scope = [renamed(node, inner) for node in graph.nodes], "padding"
    size = graph("Gather", graph("Shape", "attention_mask"), np.int64(1))
    positions = graph("Range", np.int64(0), size, np.int64(1))
    shifts = graph("ArgMax", graph("Cast", "attention_mask", to=TensorProto.INT32), axis=1)
    there, back = (graph("Mod", graph(move, positions, shifts), size) for move in ("Add", "Sub"))
    for name in inputs:
        graph.copy(graph("GatherElements", name, there, axis=1), inner[name])
    for name in by_position:
        graph.copy(graph("GatherND", inner[name], graph("Unsqueeze", back, [2]), batch_dims=1), name)


def accept_empty_batches(body: GraphProto) -> None:
    """Give a batch of no rows one to compute, since reductions and reshapes fail on none, and drop it at the end."""
    before, after = Builder("empty_batch"), Builder("real_rows")
    inner = {value.name: f"{value.name}/filled" for value in (*body.input, *body.output)}
    rows = before("Shape", "input_ids", end=1)
    pads = before("Concat", [0, 0], before("Cast", before("Equal", rows, [0]), to=TensorProto.INT64), [0], axis=0)
    for given in body.input:
        filler = np.array(
            given.name == "attention_mask", helper.tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type)
        )
        before.copy(before("Pad", given.name, pads, filler), inner[given.name])
    for output in body.output:
        after.copy(after("Slice", inner[output.name], [0], rows, [0]), output.name)
    nodes = [*before.nodes, *(renamed(node, inner) for node in body.node), *after.nodes]
    body.ClearField("node")
    body.node.extend(nodes)
    body.initializer.extend([*before.constants, *after.constants])


def renamed(node: NodeProto, names: Mapping[str, str]) -> NodeProto:
    """Return the node with some of its inputs and outputs under other names. Other graphs share it, so it is copied."""
    if names.keys() & {*read_by([node]), *node.output}:
        node = copy.deepcopy(node)
        for values in (values for inside in nested([node]) for values in (inside.input, inside.output)):
            values[:] = [names.get(name, name) for name in values]
    return node
