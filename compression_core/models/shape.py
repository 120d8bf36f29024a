"""The sizes of an encoder stack, as plain data that a checkpoint records."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class StackShape:
    """Everything but the weights that is needed to build an encoder stack."""

    hidden_size: int
    head_size: int
    heads: tuple[int, ...]  # for each layer; 0 leaves only the output projection's bias
    neurons: tuple[int, ...]  # the FFN size of each layer, likewise
    activation: Literal["gelu", "gelu_tanh", "relu"] = "gelu"
    norm_epsilon: float = 1e-12
    pre_norm: bool = False
    final_norm: bool = False
    dropout: float = 0.1
    attention_dropout: float = 0.1
    # So many of the last layers update only position 0. It attends to the tokens as they entered the first of them.
    first_layers: int = 0
    gates: tuple[int, ...] = ()  # the layers before which a gate drops tokens; none is after the first of those above
    # For each layer, if any FFN forks: so many of its neurons serve the tokens that its gate picks, and the rest
    # serve the others. 0 is no fork.
    forks: tuple[int, ...] = ()

    def fork_at(self, layer: int) -> int:
        return self.forks[layer] if self.forks else 0

    def first_only_from(self, reads_first: bool = False) -> int:
        """Return the first layer that computes only position 0. For a head that reads no other, the last need not."""
        return len(self.heads) - max(self.first_layers, reads_first)
