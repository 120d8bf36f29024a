"""Positions that enter at attention: a bias by distance, DeBERTa's disentangled scores, RoPE and a sliding window."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from compression_core.models.encoder_config import EncoderConfig
from compression_core.outputs import MASKED


class RelativePositions(nn.Layer):
    """Each layer has its own position embeddings, with the heads on the last axis, so that they go with a head."""

    def __init__(self, config: EncoderConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer, heads = config, layer, config.heads[layer]
        if config.relative_attention == "bias":
            self.register_buffer("bias", paddle.zeros([2 * config.max_distance + 1, heads]))
        if config.relative_attention == "disentangled":
            for name in ("keys", "queries"):
                self.register_buffer(name, paddle.zeros([2 * config.position_span, heads * config.head_size]))

    def forward(
        self, queries: Tensor, keys: Tensor, positions: Tensor, cls_only: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries and the keys [batch, heads, length, head size], and what to add to their scaled scores."""
        config, of_queries = self.config, positions[:, :1] if cls_only else positions
        if config.rope_thetas:
            queries, keys = self._rotated(queries, of_queries), self._rotated(keys, positions)
        distances, bias = positions.unsqueeze(1) - of_queries.unsqueeze(2), paddle.zeros([1])
        if window := config.window(self.layer):
            bias = (distances.abs() > window).astype("float32").unsqueeze(1) * MASKED
        rows = paddle.clip(distances, -config.max_distance, config.max_distance) + config.max_distance
        if config.relative_attention == "bias":
            bias = bias + nn.functional.embedding(rows, self.bias[:, : keys.shape[1]]).transpose([0, 3, 1, 2])
        if config.relative_attention == "disentangled":
            rows = paddle.gather_nd(paddle.to_tensor(config.position_rows()), rows.unsqueeze(-1)).unsqueeze(1)
            from_keys = self._scores(keys, self.queries, rows.transpose([0, 1, 3, 2])).transpose([0, 1, 3, 2])
            bias = bias + self._scores(queries, self.keys, rows) + from_keys
        return queries, keys, bias

    def _rotated(self, values: Tensor, positions: Tensor) -> Tensor:
        angles = positions.astype("float32").unsqueeze([1, 3]) * paddle.to_tensor(self.config.frequencies(self.layer))
        (first, second), cos, sin = paddle.split(values, 2, axis=3), paddle.cos(angles), paddle.sin(angles)
        return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=3)

    def _scores(self, content: Tensor, embeddings: Tensor, rows: Tensor) -> Tensor:
        """Return each token's score with the position embedding in each of its `rows`."""
        by_head = embeddings.reshape([0, -1, self.config.head_size])[:, : content.shape[1]].transpose([1, 2, 0])
        rows = rows + paddle.zeros_like(content[:, :, :, :1], dtype="int64")
        return paddle.take_along_axis(paddle.matmul(content, by_head), rows, axis=3, broadcast=False)
