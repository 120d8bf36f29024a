"""Attention and the FFN seen alike: each computes units (heads or neurons), projects them, and adds the residual."""

from __future__ import annotations

from dataclasses import dataclass

import paddle
from paddle import Tensor, nn

from compression_core.models.encoder import Block
from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.packing import Packing


@dataclass(frozen=True)
class Sublayer:
    """A place in an encoder. Its methods take that layer's block, from whichever model."""

    layer: int
    is_attention: bool

    @property
    def residual_name(self) -> str:
        """The name, in the encoder, of the layer that its residual sum passes through."""
        return f"layers.{self.layer}.sum{1 if self.is_attention else 2}"

    def count(self, config: EncoderConfig) -> int:
        """Return how many heads or neurons an encoder has here."""
        return (config.heads if self.is_attention else config.neurons)[self.layer]

    def unit_size(self, config: EncoderConfig) -> int:
        return config.head_size if self.is_attention else 1

    def projection(self, block: Block) -> nn.Layer:
        return block.self_attn.out_proj if self.is_attention else block.linear2

    def units(self, block: Block, tokens: Tensor, packing: Packing, memory: Tensor | None) -> Tensor:
        """Return the projection's input [real tokens, features]: the heads' outputs, or the neurons'."""
        if not self.count(block.config):
            return paddle.zeros([len(tokens), 0])
        if not self.is_attention:
            return block.intermediate(tokens)
        return block.self_attn.attend(block.normed(tokens), block.normed(memory), packing).context

    def norm(self, block: Block) -> nn.Layer:
        return block.norm1 if self.is_attention else block.norm2

    def read(self, block: Block, tokens: Tensor) -> Tensor:
        """Return the hidden states as its first matmuls get them."""
        return self.norm(block)(tokens) if block.config.pre_norm else tokens

    def normalize(self, block: Block, residual_sum: Tensor) -> Tensor:
        """Return what the next sublayer gets."""
        return residual_sum if block.config.pre_norm else self.norm(block)(residual_sum)


def sublayers(config: EncoderConfig) -> list[Sublayer]:
    """Return every sublayer, in running order."""
    return [Sublayer(layer, is_attention) for layer in range(len(config.heads)) for is_attention in (True, False)]
