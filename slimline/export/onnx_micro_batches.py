"""A graph that runs its batch as micro-batches of rows of like length.

Many long rows at once overflow the cache, and attention pads each of them to the longest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from slimline.export.onnx_builder import Builder, needed_nodes
from slimline.export.onnx_padding import renamed

MICRO_BATCH_TOKENS = 768  # enough to pay for reading the weights again
LONG_ROWS = 48  # tokens in the mean row; from here a batch of 32 fills two micro-batches


def run_in_micro_batches(graph: Builder, inputs: Sequence[str], by_position: Mapping[str, bool]) -> None:
    """Move the nodes so far into a `Loop`, longest rows first. `by_position` says which outputs have a length axis."""
    inner = {name: f"{name}/micro_batch" for name in (*inputs, *by_position)}
    model, graph.nodes, graph.scope = [renamed(node, inner) for node in graph.nodes], [], "micro_batches"
    rows, width = (graph("Shape", "attention_mask", start=axis, end=axis + 1) for axis in (0, 1))
    mask = graph("Cast", "attention_mask", to=TensorProto.INT32)
    ends = graph("Add", graph("ArgMax", mask, axis=1, keepdims=0, select_last_index=1), np.int64(1))
    lengths, order = graph.with_outputs(2, "TopK", ends, rows)
    ordered = {name: graph("Gather", name, order) for name in inputs}

    body, start, earlier = Builder("micro_batch"), "micro_batch/start", [f"{name}/earlier" for name in by_position]
    longest = body("Gather", lengths, start)
    stop = body("Min", body("Add", start, body("Max", body("Div", [MICRO_BATCH_TOKENS], longest), [1])), rows)
    for name, values in ordered.items():
        corners = body("Concat", start, [0], axis=0), body("Concat", stop, longest, axis=0)
        body.copy(body("Slice", values, *corners), inner[name])
    results = [body("Squeeze", body("Less", stop, rows)), stop]
    for (name, is_padded), sequence in zip(by_position.items(), earlier, strict=True):
        found = inner[name]
        if is_padded:
            unused = body("Expand", [0], body("Sub", body("Shape", body("Shape", found)), [2]))
            found = body("Pad", found, body("Concat", [0, 0], unused, [0], body("Sub", width, longest), unused, axis=0))
        results.append(body("SequenceInsert", sequence, found))

    def declared(flag: str, position: str, *sequences: str) -> list[ValueInfoProto]:
        return [
            helper.make_tensor_value_info(flag, TensorProto.BOOL, []),
            helper.make_tensor_value_info(position, TensorProto.INT64, [1]),
            *(helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None) for name in sequences),
        ]

    given = [helper.make_tensor_value_info("micro_batch/number", TensorProto.INT64, [])]
    given += declared("micro_batch/runs", start, *earlier)
    loop = helper.make_graph(needed_nodes([*model, *body.nodes], results), body.scope, given, declared(*results))
    graph.constants += body.constants
    empty = [graph("SequenceEmpty") for _ in earlier]
    _, *parts = graph.with_outputs(1 + len(empty), "Loop", "", np.True_, [0], *empty, body=loop)
    _, places = graph.with_outputs(2, "TopK", order, rows, largest=0)
    for name, sequence in zip(by_position, parts, strict=True):
        graph.copy(graph("Gather", graph("ConcatFromSequence", sequence, axis=0), places), name)
