"""Our encoder stack as ONNX nodes, in the form that ONNX Runtime runs fastest on a CPU.

Tokens travel as one matrix [real tokens, hidden], and only attention sees the padded layout. Besides
skipping the padding, the matrix form keeps the runtime from fusing `SkipLayerNormalization` and
`BiasGelu`, whose CPU kernels are slower than the operators that they replace.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from compression_core.export.onnx_builder import Builder, Operand
from compression_core.export.onnx_packing import OnnxPacking
from compression_core.models.model import Weights
from compression_core.models.packing import MASKED
from compression_core.models.shape import StackShape
from compression_core.quantization.plan import SMALLEST_THRESHOLD, Integers, Plan, Scaling, products

_ALL = slice(None)


def body_scope(layer: str, attends: bool) -> str:
    """Return how the names start of the nodes that go when a layer's heads, or its neurons, do."""
    return f"{layer}.{'heads' if attends else 'neurons'}"


class StackWriter:
    """The order of operations that every form of the stack shares."""

    def __init__(self, graph: Builder, shape: StackShape, weights: Weights, real: str) -> None:
        """`real` names an int32 [batch, length] that is 0 at padding and 1 elsewhere."""
        self.graph, self.shape, self.weights = graph, shape, weights
        self.packing = OnnxPacking(graph, real, shape.hidden_size)
        self.states: list[str] = []  # each layer's output, once written

    def write(self, embedded: str) -> str:
        """Write the stack over `embedded` [batch, length, hidden], and return its output's name."""
        raise NotImplementedError

    def gate(self, tokens: str, name: str) -> str:
        """Return the rows of real tokens that a gate keeps, and take their layout from here on."""
        tokens, self.packing = self.packing.keeping(tokens, self.picked(tokens, name))
        return tokens

    def picked(self, tokens: str, gate: str) -> str:
        """Return whether a gate picks each of the tokens, as a column."""
        scores = self.graph("MatMul", tokens, self.weights[f"{gate}.weight"])
        return self.graph("Greater", scores, -self.weights[f"{gate}.bias"])

    def first(self, tokens: str) -> str:
        raise NotImplementedError

    def first_position_attention(self, tokens: str, others: str, layer: str, heads: int) -> str:
        raise NotImplementedError

    def attention(self, tokens: str, layer: str, heads: int) -> str:
        raise NotImplementedError

    def ffn(self, tokens: str, layer: str) -> str:
        raise NotImplementedError

    def forked_ffn(self, tokens: str, layer: str, picked: str, wide: int) -> str:
        raise NotImplementedError

    def layers(self, tokens: str, first_only_from: int) -> str:
        """Write every layer, and the norm after them."""
        others = None
        for index, (heads, neurons) in enumerate(zip(self.shape.heads, self.shape.neurons, strict=True)):
            layer = self.graph.scope = f"layers.{index}"
            if index in self.shape.gates:
                tokens = self.gate(tokens, f"gates.{index}")
            if index == first_only_from:
                tokens, others = self.first(tokens), tokens
            attend = functools.partial(self.attention, layer=layer, heads=heads)
            if others is not None:
                seen = self.norm(others, f"{layer}.norm1") if self.shape.pre_norm else others
                attend = functools.partial(self.first_position_attention, others=seen, layer=layer, heads=heads)
            tokens = self.sublayer(tokens, attend if heads else None, layer, "self_attn.out_proj", "norm1")
            ffn = functools.partial(self.ffn, layer=layer)
            if wide := self.shape.fork_at(index):
                picked = self.picked(tokens, f"{layer}.fork")
                ffn = functools.partial(self.forked_ffn, layer=layer, picked=picked, wide=wide)
            tokens = self.sublayer(tokens, ffn if neurons else None, layer, "linear2", "norm2")
            self.states.append(tokens)
        if self.shape.final_norm:
            self.states[-1] = self.norm(tokens, "norm")
        return self.states[-1]

    def sublayer(self, tokens: str, body: Callable[[str], str] | None, layer: str, last: str, norm: str) -> str:
        """Return `tokens` plus the body's output, or plus the bias of `last` where the body is pruned away."""
        update: Operand = self.weights[f"{layer}.{last}.bias"]
        if body is not None:
            given = self.norm(tokens, f"{layer}.{norm}") if self.shape.pre_norm else tokens
            self.graph.scope = body_scope(layer, attends=norm == "norm1")
            update = body(given)
            self.graph.scope = layer
        total = self.graph("Add", tokens, update)
        return total if self.shape.pre_norm else self.norm(total, f"{layer}.{norm}")

    def norm(self, tokens: str, name: str) -> str:
        scale, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.graph("LayerNormalization", tokens, scale, bias, axis=-1, epsilon=self.shape.norm_epsilon)

    def additive_mask(self, axes: list[int]) -> str:
        padding = self.graph("Sub", np.float32(1), self.graph("Cast", self.packing.real, to=TensorProto.FLOAT))
        return self.graph("Unsqueeze", self.graph("Mul", padding, np.float32(MASKED)), axes)


class FastStack(StackWriter):
    """The stack as we serve it, with the products that `plan` names in integers."""

    def __init__(
        self, graph: Builder, shape: StackShape, weights: Weights, real: str, plan: Plan, first_only: bool
    ) -> None:
        replaced = {f"{linear}.bias": bias for linear, bias in plan.biases.items()}
        super().__init__(graph, shape, {**weights, **replaced}, real)
        self.plan, self.first_only, self.linears = plan, first_only, products(replace(shape, first_layers=0))

    def write(self, embedded: str) -> str:
        narrow_from = self.shape.first_only_from(self.first_only)
        tokens = self.layers(self.packing.pack(embedded), narrow_from)
        if narrow_from < len(self.shape.heads):
            return self.graph("Unsqueeze", tokens, [1])
        return self.packing.restore(tokens, self.weights.get("filler"))

    def first(self, tokens: str) -> str:
        return self.graph("Gather", tokens, self.graph("Gather", self.packing.slots, np.int64(0), axis=1))

    def attention(self, tokens: str, layer: str, heads: int) -> str:
        graph, packing, size = self.graph, self.packing, heads * self.shape.head_size
        stacked = self.product(tokens, f"{layer}.qkv")
        queries = graph("Gather", graph("Reshape", stacked, [-1, size]), packing.query_slots)
        by_head = graph("Reshape", stacked, [-1, self.shape.head_size])
        keys, values = (graph("Gather", by_head, slots) for slots in packing.key_and_value_slots(heads))
        context = graph("MultiHeadAttention", queries, keys, values, "", packing.real, num_heads=heads)
        return self.product(packing.pack(context, size), f"{layer}.attention_out")

    def ffn(self, tokens: str, layer: str, neurons: slice = _ALL) -> str:
        fired = self.activate(self.product(tokens, f"{layer}.ffn_in", columns=neurons))
        return self.product(fired, f"{layer}.ffn_out", rows=neurons)

    def forked_ffn(self, tokens: str, layer: str, picked: str, wide: int) -> str:
        """Each branch is also given the first row, so that no kernel meets an empty matrix."""
        graph, results, counts = self.graph, [], []
        picked = graph("Reshape", picked, [-1])
        for taken, neurons in ((picked, slice(wide)), (graph("Not", picked), slice(wide, None))):
            rows = graph("Concat", [0], graph("Reshape", graph("NonZero", taken), [-1]), axis=0)
            results.append(self.ffn(graph("Gather", tokens, rows), layer, neurons))
            counts.append(graph("CumSum", graph("Cast", taken, to=TensorProto.INT64), np.int64(0)))
        places = graph("Where", picked, counts[0], graph("Add", counts[1], graph("Shape", results[0], end=1)))
        return graph("Gather", graph("Concat", *results, axis=0), places)

    def activate(self, values: str) -> str:
        return self.graph({"gelu": "Gelu", "gelu_tanh": "FastGelu", "relu": "Relu"}[self.shape.activation], values)

    def first_position_attention(self, tokens: str, others: str, layer: str, heads: int) -> str:
        """Attend from position 0 without forming keys or values: q·(XW_k)ᵀ = (W_k q)·Xᵀ, p·(XW_v) = (pX)·W_v.

        The key bias adds the same to every score, so softmax ignores it. The value bias passes through
        whole, because the probabilities sum to 1.
        """
        graph, size = self.graph, self.shape.head_size
        query_name, key_name, value_name = self.linears[f"{layer}.qkv"]

        def swap(values: str) -> str:  # between [batch, heads, ...] and [heads, batch, ...]
            return graph("Transpose", values, perm=[1, 0, 2])

        queries = self.product(tokens, f"{layer}.qkv", (query_name,))
        queries = swap(graph("Reshape", queries, [-1, heads, size]))
        probes = swap(graph("MatMul", queries, self.by_head(key_name, heads, (1, 2, 0))))
        padded = self.packing.pad(self.smoothed(others, f"{layer}.qkv"))
        scores = graph("FusedMatMul", probes, padded, transB=1, alpha=size**-0.5)
        probabilities = graph("Softmax", graph("Add", scores, self.additive_mask([1])), axis=-1)
        mixed = swap(graph("MatMul", probabilities, padded))
        context = swap(graph("MatMul", mixed, self.by_head(value_name, heads, (1, 0, 2))))
        context = graph("Add", graph("Reshape", context, [-1, heads * size]), self.weights[f"{value_name}.bias"])
        return self.product(context, f"{layer}.attention_out")

    def by_head(self, linear: str, heads: int, order: tuple[int, int, int]) -> Operand:
        """Return a projection's weights as [hidden, heads, head size], with the axes put in `order`."""

        def arranged(matrix: np.ndarray) -> np.ndarray:
            columns = np.broadcast_to(matrix, (len(matrix), heads * self.shape.head_size))
            return columns.reshape(len(matrix), heads, -1).transpose(order)

        if (stored := self.plan.weights.get(linear)) is None:
            return arranged(self.weights[f"{linear}.weight"])
        return self.graph.decoded(Integers(arranged(stored.codes), arranged(stored.steps)))

    def product(
        self, tokens: str, name: str, linears: tuple[str, ...] = (), *, rows: slice = _ALL, columns: slice = _ALL
    ) -> str:
        """Return the outputs of a product's linear layers, or of some of them, side by side.

        It takes only those `rows` and `columns` of their weights.
        """
        graph, linears = self.graph, linears or self.linears[name]
        bias = np.concatenate([self.weights[f"{linear}.bias"] for linear in linears])[columns]
        if (scaling := self.plan.inputs.get(name)) is None:
            return graph("Gemm", tokens, np.hstack([self.weights[f"{n}.weight"] for n in linears])[rows, columns], bias)
        tokens = self.smoothed(tokens, name, rows)
        stored = [self.plan.weights[linear] for linear in linears]
        codes = np.hstack([part.codes for part in stored])[rows, columns]
        steps = np.concatenate([np.broadcast_to(part.steps[0], part.codes.shape[1]) for part in stored])[columns]
        zero = graph.constant(np.uint8(scaling.zero_point))
        if scaling.threshold is not None:
            step = graph.constant(scaling.step)
            rounded = graph("QuantizeLinear", tokens, step, zero)
            return graph("MatMulIntegerToFloat", rounded, codes, step, steps, zero, "", bias)
        step = self.step_of_each_token(tokens, scaling)
        rounded = graph("QuantizeLinear", tokens, step, graph("Expand", zero, graph("Shape", step)), axis=0)
        result = graph("MatMulIntegerToFloat", rounded, codes, np.float32(1), steps, zero)
        # A bias of rank 2 is not fused into `BiasGelu`.
        return graph("Add", graph("Mul", result, graph("Unsqueeze", step, [1])), bias[None])

    def smoothed(self, tokens: str, name: str, features: slice = _ALL) -> str:
        return self.graph("Mul", tokens, self.plan.factors[name][features]) if name in self.plan.factors else tokens

    def step_of_each_token(self, tokens: str, scaling: Scaling) -> str:
        needed = [
            self.graph("Mul", self.graph(extreme, tokens, axes=[1], keepdims=0), reach)
            for extreme, reach in zip(("ReduceMin", "ReduceMax"), scaling.reaches, strict=True)
        ]
        step = self.graph("Max", *needed, np.float32(SMALLEST_THRESHOLD))
        return step if scaling.largest_step is None else self.graph("Min", step, np.float32(scaling.largest_step))
