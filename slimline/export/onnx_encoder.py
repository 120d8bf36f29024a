"""Our encoder as ONNX nodes: what the baseline and the optimised graph share, such as attention."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.model import Weights
from compression_core.outputs import MASKED
from slimline.export.onnx_builder import Builder, Operand
from slimline.export.onnx_packing import OnnxPacking
from slimline.export.onnx_positions import OnnxPositions


class EncoderWriter(ABC):
    """The order of operations. A subclass chooses the tokens' layout and the operators."""

    def __init__(self, graph: Builder, config: EncoderConfig, weights: Weights, real: str) -> None:
        """`real` names an int32 [batch, length] that is 0 at padding and 1 elsewhere."""
        self.graph, self.config, self.weights = graph, config, weights
        self.packing = OnnxPacking(graph, real, config.hidden_size)
        self.positions = OnnxPositions(graph, config, weights)
        self.states: list[str] = []  # each layer's output, once written

    @abstractmethod
    def write(self, embedded: str) -> str:
        """Write the encoder over `embedded` [batch, length, hidden], and return its output's name."""

    @abstractmethod
    def cls_tokens(self, tokens: str) -> str:
        """Write the selection of each sequence's [CLS] token."""

    @abstractmethod
    def as_tokens(self, padded: str) -> str:
        """Write [batch, length, hidden] in the tokens' layout."""

    @abstractmethod
    def self_attention(self, tokens: str, memory: str | None, index: int) -> str:
        """With `memory`, which gives the keys and values, `tokens` are only the [CLS] tokens."""

    @abstractmethod
    def matmul(self, tokens: str, name: str) -> str:
        """Write one of the matmuls that a quantisation spec names, with its bias."""

    @abstractmethod
    def ffn_inputs(self, tokens: str, index: int) -> list[str]:
        """Write what the FFN's activation takes and, in a gated FFN, what that is multiplied by."""

    def activate(self, values: str, activation: str) -> str:
        graph = self.graph
        if activation in ("relu", "tanh"):
            return graph(activation.title(), values)
        if activation == "gelu":
            curve = graph("Erf", graph("Div", values, np.float32(math.sqrt(2))))
        else:
            cubic = graph("Add", values, graph("Mul", graph("Pow", values, np.float32(3)), np.float32(0.044715)))
            curve = graph("Tanh", graph("Mul", cubic, np.float32(math.sqrt(2 / math.pi))))
        return graph("Mul", graph("Mul", values, graph("Add", curve, np.float32(1))), np.float32(0.5))

    def attention_by_head(self, index: int, queries: str, keys: str, values: str, *, cls_only: bool) -> str:
        """Write attention with any relative positions. It takes the heads before the length, and gives them after."""
        graph, biases = self.graph, list[str]()
        if self.config.has_relative_positions:
            queries, keys, biases = self.positions(index, queries, keys, self.packing.positions, cls_only)
        context = self.attention(queries, graph("Transpose", keys, perm=[0, 1, 3, 2]), values, [1, 2], biases)
        return graph("Transpose", context, perm=[0, 2, 1, 3])

    def attention(
        self, queries: str, transposed_keys: str, values: str, mask_axes: list[int], biases: Sequence[str] = ()
    ) -> str:
        """Write scaled dot-product attention. The scores have the `mask_axes` between their batch and their keys."""
        graph = self.graph
        padding = graph("Sub", np.float32(1), graph("Cast", self.packing.real, to=TensorProto.FLOAT))
        mask = graph("Unsqueeze", graph("Mul", padding, np.float32(MASKED)), mask_axes)
        scores = graph("Div", graph("MatMul", queries, transposed_keys), np.float32(self.config.head_size**0.5))
        for bias in (*biases, mask):
            scores = graph("Add", scores, bias)
        return graph("MatMul", graph("Softmax", scores, axis=-1), values)

    def prune_tokens(self, tokens: str, gate: str) -> str:
        """Return the rows of real tokens that a gate keeps, and take their layout from here on."""
        tokens, self.packing = self.packing.keeping(tokens, self._picked(tokens, gate))
        return tokens

    def layers(self, embedded: str, cls_only_from: int) -> str:
        """Write every layer, and the norm after them."""
        config, memory, tokens = self.config, None, self.as_tokens(embedded)
        for index, (heads, neurons) in enumerate(zip(config.heads, config.neurons, strict=True)):
            layer = self.graph.scope = f"layers.{index}"
            if index in config.gates:
                tokens = self.prune_tokens(tokens, f"gates.{index}")
            if index == cls_only_from:
                tokens, memory = self.cls_tokens(tokens), tokens
            normed = self._norm(memory, f"{layer}.norm1") if memory and config.pre_norm else memory
            attention = functools.partial(self.self_attention, memory=normed, index=index)
            tokens = self._sublayer(tokens, attention if heads else None, layer, "self_attn.out_proj", "norm1")
            ffn = functools.partial(self._ffn, index=index, before_norm=tokens)
            tokens = self._sublayer(tokens, ffn if neurons else None, layer, "linear2", "norm2")
            if config.conv_kernel and not index:
                update = self.as_tokens(self._convolved(embedded))
                tokens = self._norm(
                    self.graph("Add", tokens, self.cls_tokens(update) if memory else update), "conv.norm"
                )
            self.states.append(tokens)
        if config.final_norm:
            self.states[-1] = self._norm(tokens, "norm")
        return self.states[-1]

    def _convolved(self, embedded: str) -> str:
        graph, parameters = self.graph, [self.weights[f"conv.conv.{part}"] for part in ("weight", "bias")]
        real = graph("Unsqueeze", graph("Cast", self.packing.real, to=TensorProto.FLOAT), [2])
        channels = graph("Transpose", graph("Mul", embedded, real), perm=[0, 2, 1])
        mixed = graph("Conv", channels, *parameters, pads=[self.config.conv_kernel // 2] * 2)
        return self.activate(graph("Transpose", mixed, perm=[0, 2, 1]), self.config.conv_activation)

    def _ffn(self, tokens: str, index: int, before_norm: str) -> str:
        values, *gate = self.ffn_inputs(tokens, index)
        values = self.activate(values, self.config.activation)
        values = self.graph("Mul", values, *gate) if gate else values
        if routed := self.config.routed_neurons(index):  # the branch that a token does not take gives zeros
            in_first_branch = np.arange(self.config.neurons[index]) < routed
            taken = self.graph("Equal", self._picked(before_norm, f"layers.{index}.fork"), in_first_branch)
            values = self.graph("Where", taken, values, np.float32(0))
        return self.matmul(values, f"layers.{index}.ffn_out")

    def _sublayer(self, tokens: str, body: Callable[[str], str] | None, layer: str, last: str, norm: str) -> str:
        """Return `tokens` plus the body's output, or plus the bias of `last` where the body is pruned away."""
        update: Operand = self.weights[f"{layer}.{last}.bias"]
        if body is not None:
            given = self._norm(tokens, f"{layer}.{norm}") if self.config.pre_norm else tokens
            self.graph.scope = f"{layer}.{'heads' if norm == 'norm1' else 'neurons'}"
            update = body(given)
            self.graph.scope = layer
        total = self.graph("Add", tokens, update)
        return total if self.config.pre_norm else self._norm(total, f"{layer}.{norm}")

    def _norm(self, tokens: str, name: str) -> str:
        if name == "layers.0.norm1" and not self.config.first_norm:
            return tokens
        scale, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.graph("LayerNormalization", tokens, scale, bias, axis=-1, epsilon=self.config.norm_epsilon)

    def _picked(self, tokens: str, gate: str) -> str:
        """Return whether a gate picks each of the tokens, as a column."""
        scores = self.graph("MatMul", tokens, self.weights[f"{gate}.weight"])
        return self.graph("Greater", scores, -self.weights[f"{gate}.bias"])
