"""The last nodes of `best/model.onnx`, which make its logits stand in for the original's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from compression_core.outputs import LEAST_MARGIN
from slimline.data.subwords import Subwords
from slimline.evaluation.rescaling import Rescaling
from slimline.export.onnx_builder import Builder

_DAMPING = np.float32(0.99)  # so that a decoder that takes a word's most confident sub-word takes its first


def write_rescaling(rescaling: Rescaling, graph: Builder, logits: str) -> str:
    """Write the rescaling of `logits`, and return the name of the result."""
    x = logits
    if rescaling.by_margin:
        top, least = (graph(extreme, logits, axes=[-1]) for extreme in ("ReduceMax", "ReduceMin"))
        second = graph("ReduceMax", graph("Where", graph("Less", logits, top), logits, least), axes=[-1])
        x = graph("Max", graph("Sub", top, second), LEAST_MARGIN)
    mapped = graph("Add", graph("Mul", x, np.float32(rescaling.slope)), np.float32(rescaling.offset))
    if rescaling.knots:
        past = graph("Relu", graph("Sub", graph("Unsqueeze", x, [-1]), np.array(rescaling.knots, np.float32)))
        bent = graph("ReduceSum", graph("Mul", past, np.array(rescaling.bends, np.float32)), [-1], keepdims=0)
        mapped = graph("Add", mapped, bent)
    return graph("Mul", logits, graph("Div", mapped, x)) if rescaling.by_margin else mapped


def write_subword_copy(subwords: Subwords, graph: Builder, logits: str, labels: Sequence[str]) -> str:
    """Give each later sub-word the `logits` [batch, length, labels] of its word's first, with I- for B-."""
    ids = graph("Min", graph("Cast", "input_ids", to=TensorProto.INT64), np.int64(len(subwords.continues) - 1))
    after_open = graph("Pad", graph("Slice", graph("Gather", subwords.is_open, ids), [0], [-1], [1]), [0, 1, 0, 0])
    later = graph("Reshape", graph("And", graph("Gather", subwords.continues, ids), after_open), [-1])
    starts = graph("Not", later)
    words = graph("Sub", graph("CumSum", graph("Cast", starts, to=TensorProto.INT64), np.int64(0)), np.int64(1))
    firsts = graph("Gather", graph("Reshape", graph("NonZero", starts), [-1]), words)
    rows = graph("Flatten", logits, axis=2)
    copied = graph("Mul", graph("Gather", rows, firsts), _DAMPING)
    if (partners := _partners(labels)) != sorted(partners):
        others, inside = graph("Gather", copied, partners, axis=1), np.char.startswith(labels, "I-")
        copied = graph("Where", inside, graph("Max", copied, others), graph("Min", copied, others))
    return graph("Reshape", graph("Where", graph("Unsqueeze", later, [1]), copied, rows), graph("Shape", logits))


def _partners(labels: Sequence[str]) -> list[int]:
    """Return, for each B- tag, the id of its I- tag, and the other way round. Any other label has its own."""
    ids = {label: index for index, label in enumerate(labels)}
    swaps = {"B-": "I-", "I-": "B-"}
    return [ids.get(swaps.get(label[:2], label[:2]) + label[2:], index) for index, label in enumerate(labels)]
