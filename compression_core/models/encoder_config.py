"""The sizes of an encoder, as plain data. A checkpoint stores these fields under `stack`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np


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
    first_norm: bool = True  # if not, the first attention of a pre-norm encoder reads the embeddings as they are
    gated_ffn: bool = False  # each neuron's activation is multiplied by a second projection, as in GeGLU
    # Scores by the distance from query to key: a bias for each head, or DeBERTa's position keys and queries.
    relative_attention: Literal["bias", "disentangled"] | None = None
    max_distance: int = 0  # past which all distances are alike
    position_buckets: int = 0  # on each side, where DeBERTa's far distances share logarithmic buckets
    rope_thetas: tuple[float, ...] = ()  # the base of each layer's rotary embedding
    windows: tuple[int, ...] = ()  # how far each layer attends to either side; 0 is everywhere
    conv_kernel: int = 0  # of DeBERTa-v2's convolution over the embeddings, which is added to the first layer's output
    conv_activation: Literal["gelu", "tanh"] = "tanh"

    @property
    def has_relative_positions(self) -> bool:
        return bool(self.relative_attention or self.rope_thetas or self.windows)

    @property
    def ffn_matrices(self) -> int:
        return 2 + self.gated_ffn

    def window(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0

    def frequencies(self, layer: int) -> np.ndarray:
        """Return the angle by which RoPE turns each pair of a head's features, from one position to the next."""
        exponents = np.arange(0, self.head_size, 2, dtype=np.float32) / np.float32(self.head_size)
        return 1 / (self.rope_thetas[layer] ** exponents.astype(np.float64)).astype(np.float32)

    @property
    def position_span(self) -> int:
        return self.position_buckets or self.max_distance

    def position_rows(self) -> np.ndarray:
        """Return the row of DeBERTa's position embeddings for each distance, from -`max_distance` up."""
        buckets = -np.arange(-self.max_distance, self.max_distance + 1)
        if exact := self.position_buckets // 2:
            shares = np.log(np.maximum(abs(buckets), exact) / exact) / np.log((self.max_distance - 1) / exact)
            buckets = np.sign(buckets) * np.minimum(abs(buckets), np.ceil(shares * (exact - 1)) + exact)
        return np.clip(buckets + self.position_span, 0, 2 * self.position_span - 1).astype(np.int64)

    def routed_neurons(self, layer: int) -> int:
        return self.forks[layer] if self.forks else 0

    @property
    def weights(self) -> int:
        """The number of weights in the layers' matrices."""
        return self.hidden_size * (4 * self.head_size * sum(self.heads) + self.ffn_matrices * sum(self.neurons))

    def cls_only_from(self, head_reads_cls: bool = False) -> int:
        """Return the first layer that updates only the [CLS] token. For a head that reads no other, the last may."""
        return len(self.heads) - max(self.first_layers, head_reads_cls)
