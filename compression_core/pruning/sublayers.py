"""Attention and the FFN seen alike: each makes units, projects them, and adds the result to the residual sum."""

from __future__ import annotations

from dataclasses import dataclass

import paddle
from paddle import Tensor, nn

from compression_core.models.encoder import Block
from compression_core.models.packing import Packing
from compression_core.models.shape import StackShape


@dataclass(frozen=True)
class Sublayer:
    """A place in a stack. Its methods take that layer's block, from whichever model."""

    layer: int
    attends: bool

    @property
    def sum_name(self) -> str:
        """The name, in the stack, of the layer that its residual sum passes through."""
        return f"layers.{self.layer}.sum{1 if self.attends else 2}"

    def count(self, shape: StackShape) -> int:
        """Return how many heads or neurons a stack has here."""
        return (shape.heads if self.attends else shape.neurons)[self.layer]

    def unit_size(self, shape: StackShape) -> int:
        return shape.head_size if self.attends else 1

    def projection(self, block: Block) -> nn.Layer:
        return block.self_attn.out_proj if self.attends else block.linear2

    def units(self, block: Block, tokens: Tensor, packing: Packing, others: Tensor | None) -> Tensor:
        """Return what the projection reads [real tokens, its inputs]: the heads' outputs, or the neurons'."""
        if not (block.self_attn.heads if self.attends else block.neurons):
            return paddle.zeros([len(tokens), 0])
        if not self.attends:
            return block.fire(tokens)
        return block.self_attn.attend(block.normed(tokens), packing, packing.mask, None, None, block.normed(others))[0]

    def update(self, block: Block, units: Tensor) -> Tensor:
        projection = self.projection(block)
        return projection(units) if units.shape[1] else projection.bias

    def finish(self, block: Block, total: Tensor) -> Tensor:
        """Return what the next sublayer gets, given the residual sum."""
        return total if block.stack_shape.pre_norm else self._norm(block)(total)

    def _norm(self, block: Block) -> nn.Layer:
        return block.norm1 if self.attends else block.norm2


def sublayers(shape: StackShape) -> list[Sublayer]:
    """Return every sublayer, in running order."""
    return [Sublayer(layer, attends) for layer in range(len(shape.heads)) for attends in (True, False)]
