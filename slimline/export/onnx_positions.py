"""`RelativePositions` as ONNX nodes. What depends only on the tokens' positions is written once for all layers."""

from __future__ import annotations

import functools

import numpy as np
from onnx import TensorProto

from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.model import Weights
from compression_core.outputs import MASKED
from slimline.export.onnx_builder import Builder


class OnnxPositions:
    def __init__(self, graph: Builder, config: EncoderConfig, weights: Weights) -> None:
        self.graph, self.config, self.weights = graph, config, weights
        self._once = functools.cache(lambda write, *arguments: write(*arguments))

    def __call__(
        self, layer: int, queries: str, keys: str, positions: str, cls_only: bool
    ) -> tuple[str, str, list[str]]:
        """Return the queries and the keys [batch, heads, length, head size], and what to add to their scaled scores."""
        graph, config, path, biases = self.graph, self.config, f"layers.{layer}.self_attn.positions", []
        of_queries = graph("Slice", positions, [0], [1], [1]) if cls_only else positions
        if config.rope_thetas:
            first = config.rope_thetas.index(config.rope_thetas[layer])
            queries, keys = self._rotated(queries, of_queries, first), self._rotated(keys, positions, first)
        distances = self._once(self._distances, of_queries, positions)
        if window := config.window(layer):
            biases.append(self._once(self._window_mask, distances, window))
        if config.relative_attention == "bias":
            by_head = graph("Gather", self.weights[f"{path}.bias"].T.copy(), self._once(self._rows, distances), axis=1)
            biases.append(graph("Transpose", by_head, perm=[1, 0, 2, 3]))
        if config.relative_attention == "disentangled":
            rows, start, end = self._once(self._buckets, distances)
            swap = functools.partial(graph, "Transpose", perm=[0, 1, 3, 2])
            biases.append(self._scores(queries, f"{path}.keys", rows, start, end))
            biases.append(swap(self._scores(keys, f"{path}.queries", swap(rows), start, end)))
        return queries, keys, biases

    def _distances(self, of_queries: str, of_keys: str) -> str:
        return self.graph("Sub", self.graph("Unsqueeze", of_keys, [1]), self.graph("Unsqueeze", of_queries, [2]))

    def _window_mask(self, distances: str, window: int) -> str:
        outside = self.graph("Greater", self.graph("Abs", distances), np.int64(window))
        return self.graph("Unsqueeze", self.graph("Where", outside, np.float32(MASKED), np.float32(0)), [1])

    def _rows(self, distances: str) -> str:
        most = np.int64(self.config.max_distance)
        return self.graph("Add", self.graph("Clip", distances, -most, most), most)

    def _buckets(self, distances: str) -> tuple[str, str, str]:
        """Return the rows of the position embeddings, within the range of those that this length needs, and that."""
        graph = self.graph
        rows = graph("Gather", self.config.position_rows(), self._rows(distances))
        start, last = (graph(extreme, graph("Reshape", rows, [-1])) for extreme in ("ReduceMin", "ReduceMax"))
        return graph("Unsqueeze", graph("Sub", rows, start), [1]), start, graph("Add", last, [1])

    def _scores(self, content: str, name: str, rows: str, start: str, end: str) -> str:
        graph, embeddings = self.graph, self.weights[name]
        by_head = embeddings.reshape(len(embeddings), -1, self.config.head_size).transpose(1, 2, 0).copy()
        scores = graph("MatMul", content, graph("Slice", by_head, start, end, [2]))
        rows = graph("Expand", rows, graph("Concat", graph("Shape", content, end=2), [1, 1], axis=0))
        return graph("GatherElements", scores, rows, axis=3)

    def _rotated(self, values: str, positions: str, layer: int) -> str:
        graph, (cos, sin), half = self.graph, self._once(self._angles, positions, layer), self.config.head_size // 2
        halves = graph("Slice", values, [half], [2 * half], [3]), graph("Slice", values, [0], [half], [3])
        return graph("Add", graph("Mul", values, cos), graph("Mul", graph("Concat", *halves, axis=3), sin))

    def _angles(self, positions: str, layer: int) -> tuple[str, str]:
        """Return the cosines and the sines. The first half turns the other way."""
        graph, frequencies = self.graph, self.config.frequencies(layer)
        positions = graph("Unsqueeze", graph("Cast", positions, to=TensorProto.FLOAT), [1, 3])
        angles = graph("Mul", positions, np.concatenate([-frequencies, frequencies]))
        return graph("Cos", angles), graph("Sin", angles)
