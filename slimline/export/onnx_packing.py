"""`Packing` as ONNX nodes. Those that no output needs are left out of the graph."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from onnx import TensorProto

from slimline.export.onnx_builder import Builder


class OnnxPacking:
    """Its attributes and methods are those of `Packing`, with the names of values in place of tensors."""

    def __init__(
        self, graph: Builder, real: str, hidden: int, whole: OnnxPacking | None = None, numbers: str = ""
    ) -> None:
        """`real` names an int32 [batch, length] that is 0 at padding and 1 elsewhere."""
        self.graph, self.real, self.hidden, self.whole, self.numbers = graph, real, hidden, whole, numbers
        flat = graph("Reshape", real, [-1])
        self.rows = graph("Reshape", graph("NonZero", flat), [-1])
        counted = graph("Sub", graph("CumSum", flat, np.int64(0)), np.int32(1))
        self.slots = graph("Reshape", graph("Max", counted, np.int32(0)), graph("Shape", real))
        # With Q, K and V side by side in each row, one lookup both splits and pads each of them.
        self.query_slots = graph("Mul", self.slots, np.int32(3))
        self._by_head: dict[int, list[str]] = {}

    @cached_property
    def positions(self) -> str:
        graph = self.graph
        if self.whole is None:
            size = graph("Gather", graph("Shape", self.real), np.int64(1))
            return graph("Unsqueeze", graph("Range", np.int64(0), size, np.int64(1)), [0])
        counted = graph("CumSum", graph("Cast", self.whole.real, to=TensorProto.INT64), np.int64(1), exclusive=1)
        before = graph("Reshape", self.whole.pack(counted, 1), [-1])
        return self.pad(graph("Gather", before, graph("Reshape", graph("NonZero", self.numbers), [-1])))

    def head_slots(self, heads: int) -> list[str]:
        """Return the rows [batch, heads, length] of Q, K and V. A row is one head, so nothing is transposed."""
        if heads not in self._by_head:
            starts = self.graph("Mul", self.graph("Unsqueeze", self.query_slots, [1]), np.int32(heads))
            offsets = np.arange(3 * heads, dtype=np.int32).reshape(3, heads, 1)
            self._by_head[heads] = [self.graph("Add", starts, part) for part in offsets]
        return self._by_head[heads]

    def pack(self, padded: str, size: int | None = None) -> str:
        return self.graph("Gather", self.graph("Reshape", padded, [-1, size or self.hidden]), self.rows)

    def pad(self, packed: str) -> str:
        return self.graph("Gather", packed, self.slots)

    def keeping(self, packed: str, wanted: str) -> tuple[str, OnnxPacking]:
        graph = self.graph

        def as_int32(flags: str) -> str:
            return graph("Cast", flags, to=TensorProto.INT32)

        firsts = self.pack(graph("Equal", graph("CumSum", self.real, np.int64(1)), np.int32(1)), 1)
        kept = graph("Reshape", as_int32(graph("Or", wanted, firsts)), [-1])
        counts = graph("ReduceSum", graph("Mul", self.pad(kept), self.real), [1])
        positions = graph("Range", np.int32(0), graph("ReduceMax", counts, keepdims=0), np.int32(1))
        numbers = graph("Mul", graph("CumSum", kept, np.int64(0)), kept)
        if self.numbers:
            numbers = graph("Gather", graph("Concat", np.zeros(1, np.int32), numbers, axis=0), self.numbers)
        real = as_int32(graph("Less", positions, counts))
        rows = graph("Reshape", graph("NonZero", kept), [-1])
        return graph("Gather", packed, rows), OnnxPacking(graph, real, self.hidden, self.whole or self, numbers)

    def restore(self, packed: str, filler: np.ndarray | None) -> str:
        if self.whole is None or filler is None:
            return self.pad(packed)
        return self.graph("Gather", self.graph("Concat", filler[None], packed, axis=0), self.whole.pad(self.numbers))
