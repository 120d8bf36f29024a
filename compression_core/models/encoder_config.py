"""The sizes of an encoder, as plain data. A checkpoint stores these fields under `stack`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class EncoderConfig:
    """Everything but the weights that is needed to build an encoder."""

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
    # So many of the last layers update only [CLS], which attends to the tokens as they entered the first of them.
    first_layers: int = 0
    gates: tuple[int, ...] = ()  # token pruning: the layers before which a gate drops tokens, all below those layers
    # Routed FFNs, which only stored checkpoints have: so many of a layer's neurons serve the tokens that its router
    # picks, and the rest serve the others. 0 is a plain FFN.
    forks: tuple[int, ...] = ()

    def routed_neurons(self, layer: int) -> int:
        return self.forks[layer] if self.forks else 0

    @property
    def weights(self) -> int:
        """The number of weights in the layers' matrices."""
        return self.hidden_size * (4 * self.head_size * sum(self.heads) + 2 * sum(self.neurons))

    def cls_only_from(self, head_reads_cls: bool = False) -> int:
        """Return the first layer that updates only the [CLS] token. For a head that reads no other, the last may."""
        return len(self.heads) - max(self.first_layers, head_reads_cls)
