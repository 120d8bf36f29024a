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
