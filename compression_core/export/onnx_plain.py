"""The stack as an ordinary exporter writes it. Every speed-up is measured against this form."""

from __future__ import annotations

import math

import numpy as np

from compression_core.export.onnx_stack import StackWriter


class PlainStack(StackWriter):
    """Standard operators over padded batches, at every position of every layer."""

    def write(self, embedded: str) -> str:
        self.mask = self.additive_mask([1, 2])
        tokens = self.layers(embedded, self.shape.first_only_from())
        if self.shape.gates and not self.shape.first_layers:
            return self.packing.restore(self.packing.pack(tokens), self.weights["filler"])
        return tokens

    def gate(self, tokens: str, name: str) -> str:
        kept = super().gate(self.packing.pack(tokens), name)
        self.mask = self.additive_mask([1, 2])
        return self.packing.pad(kept)

    def first(self, tokens: str) -> str:
        return self.graph("Gather", tokens, [0], axis=1)

    def attention(self, tokens: str, layer: str, heads: int) -> str:
        return self.first_position_attention(tokens, tokens, layer, heads)

    def first_position_attention(self, tokens: str, others: str, layer: str, heads: int) -> str:
        graph, size = self.graph, self.shape.head_size

        def split(part: str, order: list[int]) -> str:
            projected = self.linear(tokens if part == "q" else others, f"{layer}.self_attn.{part}_proj")
            return graph("Transpose", graph("Reshape", projected, [0, 0, heads, size]), perm=order)

        scores = graph("MatMul", split("q", [0, 2, 1, 3]), split("k", [0, 2, 3, 1]))
        scores = graph("Add", graph("Div", scores, np.float32(math.sqrt(size))), self.mask)
        context = graph("MatMul", graph("Softmax", scores, axis=-1), split("v", [0, 2, 1, 3]))
        context = graph("Reshape", graph("Transpose", context, perm=[0, 2, 1, 3]), [0, 0, heads * size])
        return self.linear(context, f"{layer}.self_attn.out_proj")

    def ffn(self, tokens: str, layer: str) -> str:
        return self.linear(self.activate(self.linear(tokens, f"{layer}.linear1")), f"{layer}.linear2")

    def forked_ffn(self, tokens: str, layer: str, picked: str, wide: int) -> str:
        fired = self.activate(self.linear(tokens, f"{layer}.linear1"))
        taken = self.graph("Equal", picked, np.arange(len(self.weights[f"{layer}.linear1.bias"])) < wide)
        return self.linear(self.graph("Where", taken, fired, np.float32(0)), f"{layer}.linear2")

    def linear(self, tokens: str, name: str) -> str:
        product = self.graph("MatMul", tokens, self.weights[f"{name}.weight"])
        return self.graph("Add", product, self.weights[f"{name}.bias"])

    def activate(self, values: str) -> str:
        graph = self.graph
        if self.shape.activation == "relu":
            return graph("Relu", values)
        if self.shape.activation == "gelu":
            curve = graph("Erf", graph("Div", values, np.float32(math.sqrt(2))))
        else:
            cubic = graph("Add", values, graph("Mul", graph("Pow", values, np.float32(3)), np.float32(0.044715)))
            curve = graph("Tanh", graph("Mul", cubic, np.float32(math.sqrt(2 / math.pi))))
        return graph("Mul", graph("Mul", values, graph("Add", curve, np.float32(1))), np.float32(0.5))
