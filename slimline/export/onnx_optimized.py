"""The encoder as we serve it, in the form that ONNX Runtime runs fastest on a CPU.

Tokens travel as one matrix [real tokens, hidden], and only attention sees the padded layout. Besides
skipping the padding, the matrix form keeps the runtime from fusing `SkipLayerNormalization` and
`BiasGelu`, whose CPU kernels are slower than the operators that they replace.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.model import Weights
from compression_core.quantization.spec import QuantizationSpec, matmuls
from slimline.export.onnx_builder import Builder, Operand
from slimline.export.onnx_encoder import EncoderWriter
from slimline.export.onnx_matmul import QuantizedInput, integer_matmul, quantize_input


class OptimizedEncoder(EncoderWriter):
    """The matmuls that `spec` names run in integers."""

    def __init__(
        self, graph: Builder, config: EncoderConfig, weights: Weights, real: str, spec: QuantizationSpec, cls_only: bool
    ) -> None:
        replaced = {f"{linear}.bias": bias for linear, bias in spec.biases.items()}
        super().__init__(graph, config, {**weights, **replaced}, real)
        self.spec, self.cls_only, self.linears = spec, cls_only, matmuls(replace(config, first_layers=0))
        self._quantized: dict[tuple[str, str], QuantizedInput] = {}  # by input and matmul

    def write(self, embedded: str) -> str:
        cls_only_from = self.config.cls_only_from(self.cls_only)
        tokens = self.layers(embedded, cls_only_from)
        if cls_only_from < len(self.config.heads):
            return self.graph("Unsqueeze", tokens, [1])
        return self.packing.restore(tokens, self.weights.get("filler"))

    def cls_tokens(self, tokens: str) -> str:
        return self.graph("Gather", tokens, self.graph("Gather", self.packing.slots, np.int64(0), axis=1))

    def as_tokens(self, padded: str) -> str:
        return self.packing.pack(padded)

    def activate(self, values: str, activation: str) -> str:
        fused = None if self.graph.portable else {"gelu": "Gelu", "gelu_tanh": "FastGelu"}.get(activation)
        return self.graph(fused, values) if fused else super().activate(values, activation)

    def ffn_inputs(self, tokens: str, index: int) -> list[str]:
        """A gated FFN has two matmuls, since splitting the result of one would copy it."""
        name = f"layers.{index}.ffn_in"
        return [self.matmul(tokens, name, (linear,)) for linear in self.linears[name]]

    def self_attention(self, tokens: str, memory: str | None, index: int) -> str:
        if not memory:
            context = self._from_all(tokens, index)
        elif self.config.has_relative_positions:
            context = self._from_cls_with_keys(tokens, memory, index)
        else:
            context = self._from_cls(tokens, memory, f"layers.{index}", self.config.heads[index])
        return self.matmul(context, f"layers.{index}.attention_out")

    def _from_all(self, tokens: str, index: int) -> str:
        """Hand the projections to the runtime's own attention kernel, where that will do."""
        graph, packing, heads = self.graph, self.packing, self.config.heads[index]
        stacked, size = self.matmul(tokens, f"layers.{index}.qkv"), heads * self.config.head_size
        by_head = graph("Reshape", stacked, [-1, self.config.head_size])
        queries, keys, values = (graph("Gather", by_head, slots) for slots in packing.head_slots(heads))
        if graph.portable or self.config.has_relative_positions:
            return packing.pack(self.attention_by_head(index, queries, keys, values, cls_only=False), size)
        queries = graph("Gather", graph("Reshape", stacked, [-1, size]), packing.query_slots)
        return packing.pack(graph("MultiHeadAttention", queries, keys, values, "", packing.real, num_heads=heads), size)

    def _from_cls_with_keys(self, tokens: str, memory: str, index: int) -> str:
        """Attend from [CLS] where positions need the keys themselves."""
        graph, name, heads, size = self.graph, f"layers.{index}.qkv", self.config.heads[index], self.config.head_size

        def of_memory(linear: str) -> str:
            padded = self.packing.pad(self.matmul(memory, name, (linear,)))
            return graph("Transpose", graph("Reshape", padded, [0, 0, heads, size]), perm=[0, 2, 1, 3])

        query, key, value = self.linears[name]
        queries = graph("Reshape", self.matmul(tokens, name, (query,)), [-1, heads, 1, size])
        context = self.attention_by_head(index, self._doubled(queries), of_memory(key), of_memory(value), cls_only=True)
        return graph("Reshape", graph("Gather", context, [0], axis=1), [-1, heads * size])

    def _doubled(self, query: str) -> str:
        """The kernel for a single row sums in an order that depends on the padding, so a lone query goes twice."""
        return self.graph("Concat", query, query, axis=-2)

    def _from_cls(self, tokens: str, memory: str, layer: str, heads: int) -> str:
        """Attend from [CLS] with the key and value projections absorbed: q·(XW_k)ᵀ = (W_k q)·Xᵀ, p·(XW_v) = (pX)·W_v.

        The key bias adds the same to every score, so softmax ignores it. The value bias passes through
        whole, because the probabilities sum to 1.
        """
        graph, size = self.graph, self.config.head_size
        query, key, value = self.linears[f"{layer}.qkv"]

        def times(rows: str, linear: str, order: tuple[int, int, int]) -> str:
            """Each row goes alone. A batch would take another kernel, whose last bits could change an INT8 code."""
            alone = graph("Unsqueeze", graph("Transpose", rows, perm=[1, 0, 2]), [2])
            products = graph("Squeeze", graph("MatMul", alone, self._by_head(linear, heads, order)), [2])
            return graph("Transpose", products, perm=[1, 0, 2])

        queries = graph("Reshape", self.matmul(tokens, f"{layer}.qkv", (query,)), [-1, heads, size])
        queries = times(queries, key, (1, 2, 0))
        padded = self.packing.pad(self._smoothed(memory, f"{layer}.qkv"))
        transposed = graph("Transpose", padded, perm=[0, 2, 1])
        if heads > 1:
            mixed = self.attention(queries, transposed, padded, [1])
        else:
            mixed = graph("Gather", self.attention(self._doubled(queries), transposed, padded, [1]), [0], axis=1)
        context = times(mixed, value, (1, 0, 2))
        return graph("Add", graph("Reshape", context, [-1, heads * size]), self.weights[f"{value}.bias"])

    def _by_head(self, linear: str, heads: int, order: tuple[int, int, int]) -> Operand:
        """Return a projection's [hidden, heads, head size] weights with the axes in `order`, to broadcast over rows."""

        def arranged(matrix: np.ndarray) -> np.ndarray:
            columns = np.broadcast_to(matrix, (len(matrix), heads * self.config.head_size))
            by_head = columns.reshape(len(matrix), heads, -1).transpose(order)
            return by_head[:, None] if heads > 1 else by_head[0]  # a lone matrix has one kernel for any batch

        if (stored := self.spec.weights.get(linear)) is None:
            return arranged(self.weights[f"{linear}.weight"])
        codes = self.graph("Cast", arranged(stored.codes), to=TensorProto.FLOAT)
        return self.graph("Mul", codes, arranged(stored.scales))  # the runtime dequantises it once, on loading

    def matmul(self, tokens: str, name: str, linears: tuple[str, ...] = ()) -> str:
        """Return the outputs of a matmul's linear layers, or of some of them, side by side."""
        graph, linears = self.graph, linears or self.linears[name]
        bias = np.concatenate([self.weights[f"{linear}.bias"] for linear in linears])
        if (scale := self.spec.inputs.get(name)) is None:
            return graph("Gemm", tokens, np.hstack([self.weights[f"{linear}.weight"] for linear in linears]), bias)

        stored = [self.spec.weights[linear] for linear in linears]
        codes = np.hstack([part.codes for part in stored])
        scales = np.concatenate([np.broadcast_to(part.scales[0], part.codes.shape[1]) for part in stored])
        if (tokens, name) not in self._quantized:
            self._quantized[tokens, name] = quantize_input(graph, self._smoothed(tokens, name), scale, is_matrix=True)
        return integer_matmul(graph, self._quantized[tokens, name], codes, scales, bias)

    def _smoothed(self, tokens: str, name: str) -> str:
        return self.graph("Mul", tokens, self.spec.factors[name]) if name in self.spec.factors else tokens
