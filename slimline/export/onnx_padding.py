"""Padding on the left. A model counts positions from a row's start, and a classifier reads position 0."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import numpy as np
from onnx import NodeProto, TensorProto

from compression_core.batches import Signature
from slimline.export.onnx_builder import Builder


def accept_left_padding(graph: Builder, signature: Signature) -> None:
    """Roll each row to its first real token before the nodes so far, and its outputs by position back after them."""
    by_position = [output.name for output in signature.outputs if output.per_position]
    inner = {name: f"{name}/rolled" for name in (*signature.inputs, *by_position)}
    graph.nodes, graph.scope = [_renamed(node, inner) for node in graph.nodes], "padding"
    size = graph("Gather", graph("Shape", "attention_mask"), np.int64(1))
    positions = graph("Range", np.int64(0), size, np.int64(1))
    shifts = graph("ArgMax", graph("Cast", "attention_mask", to=TensorProto.INT32), axis=1)
    there, back = (graph("Mod", graph(move, positions, shifts), size) for move in ("Add", "Sub"))
    for name in signature.inputs:
        graph.copy(graph("GatherElements", name, there, axis=1), inner[name])
    for name in by_position:
        graph.copy(graph("GatherND", inner[name], graph("Unsqueeze", back, [2]), batch_dims=1), name)


def _renamed(node: NodeProto, names: Mapping[str, str]) -> NodeProto:
    """Return the node with some of its inputs and outputs under other names. Other graphs share it, so it is copied."""
    if names.keys() & {*node.input, *node.output}:
        node = copy.deepcopy(node)
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
    return node
