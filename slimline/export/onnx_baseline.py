"""The encoder as an ordinary exporter writes it. Every speed-up is measured against this form."""

from __future__ import annotations

from compression_core.quantization.spec import matmuls
from slimline.export.onnx_encoder import EncoderWriter


class BaselineEncoder(EncoderWriter):
    """Standard operators over padded batches, at every position of every layer."""

    def write(self, embedded: str) -> str:
        tokens = self.layers(embedded, self.config.cls_only_from())
        if self.config.gates and not self.config.first_layers:
            return self.packing.restore(self.packing.pack(tokens), self.weights["filler"])
        return tokens

    def prune_tokens(self, tokens: str, gate: str) -> str:
        kept = super().prune_tokens(self.packing.pack(tokens), gate)
        return self.packing.pad(kept)

    def cls_tokens(self, tokens: str) -> str:
        return self.graph("Gather", tokens, [0], axis=1)

    def as_tokens(self, padded: str) -> str:
        return padded

    def self_attention(self, tokens: str, memory: str | None, index: int) -> str:
        graph, heads, size = self.graph, self.config.heads[index], self.config.head_size

        def split(part: str) -> str:
            projected = self._linear(
                tokens if part == "q" else memory or tokens, f"layers.{index}.self_attn.{part}_proj"
            )
            return graph("Transpose", graph("Reshape", projected, [0, 0, heads, size]), perm=[0, 2, 1, 3])

        context = self.attention_by_head(index, *map(split, "qkv"), cls_only=bool(memory))
        return self.matmul(graph("Reshape", context, [0, 0, heads * size]), f"layers.{index}.attention_out")

    def ffn_inputs(self, tokens: str, index: int) -> list[str]:
        return [self._linear(tokens, linear) for linear in matmuls(self.config)[f"layers.{index}.ffn_in"]]

    def matmul(self, tokens: str, name: str) -> str:
        (linear,) = matmuls(self.config)[name]
        return self._linear(tokens, linear)

    def _linear(self, tokens: str, name: str) -> str:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.graph("Add", self.graph("MatMul", tokens, weight), bias)
