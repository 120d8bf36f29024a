"""An encoder with sentence-transformers' pooling, Dense and Normalize modules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn


class Embedder(nn.Layer):
    """A student's tokens are projected into the original's space. The modules after that are never trained."""

    def __init__(
        self,
        backbone: nn.Layer,
        settings: Mapping[str, Any],
        weights: Mapping[str, np.ndarray],
        prompts: Sequence[tuple[list[int], int]],
    ) -> None:
        """`prompts` are those that pooling leaves out, as `prompt_ids` gives them."""
        super().__init__()
        backbone.pooler, is_student = None, getattr(backbone.config, "resized", False)
        self.backbone, self.settings, self.prompts = backbone, settings, prompts
        self.projection = (
            nn.Linear(backbone.config.hidden_size, settings["hidden_size"]) if is_student else nn.Identity()
        )
        for name in (name for name in weights if name.startswith("dense_")):
            self.register_buffer(name, paddle.to_tensor(weights[name]))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        tokens = self.projection(self.backbone(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids))
        positions = paddle.cumsum(paddle.ones_like(input_ids), axis=1) - 1
        real = attention_mask.astype("float32")
        for ids, length in self.prompts:
            expected = paddle.gather_nd(paddle.to_tensor([*ids, -1]), paddle.clip(positions, max=len(ids)).unsqueeze(2))
            has_it = (input_ids == expected).astype("int64").sum(axis=1, keepdim=True) == len(ids)
            real = real * (positions >= has_it.astype("int64") * length).astype("float32")
        vectors = paddle.concat([self._pooled(mode, tokens, real, positions) for mode in self.settings["pooling"]], 1)
        for index, step in enumerate(self.settings["after_pooling"]):
            if step == "Normalize":
                vectors = vectors / paddle.sqrt((vectors * vectors).sum(axis=1, keepdim=True) + 1e-24)
            else:
                weight, bias = (getattr(self, f"dense_{index}_{part}") for part in ("weight", "bias"))
                vectors = getattr(nn, step.replace("SiLU", "Silu"))()(paddle.matmul(vectors, weight) + bias)
        return vectors[:, :size] if (size := self.settings["truncate_dim"]) else vectors

    def _pooled(self, mode: str, tokens: Tensor, real: Tensor, positions: Tensor) -> Tensor:
        if mode == "cls" and not self.prompts:
            return tokens[:, 0]
        if mode == "max":
            return (tokens + (real.unsqueeze(2) - 1) * 1e9).max(axis=1)
        weights = real * (positions + 1).astype("float32") if mode == "weightedmean" else real
        if mode in ("cls", "lasttoken"):
            wanted = 1.0 if mode == "cls" else real.sum(axis=1, keepdim=True)
            weights = real * ((paddle.cumsum(real, axis=1) - wanted).abs() < 0.5).astype("float32")
        total = paddle.clip(weights.sum(axis=1, keepdim=True), min=1e-9)
        summed = paddle.matmul(weights.unsqueeze(1), tokens)[:, 0]
        return summed / (paddle.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
