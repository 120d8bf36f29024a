"""Mend the two habits of PaddleNLP's embeddings that stop an export. Only the given instance changes."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn

from compression_core.models.families import Family

_UNTRACEABLE_IDS = {"Roberta": ("token_type_ids",), "Ernie": ("position_ids", "token_type_ids", "task_type_ids")}
"""The ids that PaddleNLP's embeddings for a family make from a Python shape, in which a traced free axis is -1."""


def make_exportable(network: nn.Layer, family: Family) -> None:
    """Change `network` in place, so that it can be traced with free axes and converted. Results stay."""
    for layer in network.sublayers():
        if isinstance(layer, nn.Embedding) and layer._padding_idx is not None:
            # paddle2onnx cannot convert a `padding_idx`, and a row of zeros does the same.
            table = layer.weight.numpy()
            table[layer._padding_idx] = 0
            layer.weight.set_value(table)
            layer._padding_idx = None
        is_embeddings = type(layer).__name__ == f"{family.classes}Embeddings"
        if is_embeddings and family.classes in _UNTRACEABLE_IDS and not hasattr(layer, "implicit_ids"):
            layer.implicit_ids = _UNTRACEABLE_IDS[family.classes]
            layer.register_forward_pre_hook(_supply_ids, with_kwargs=True)


def _supply_ids(layer: nn.Layer, arguments: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Give the layer its `implicit_ids`, made from tensors."""
    if keywords.get("input_ids") is None:
        return arguments, keywords
    zeros = paddle.zeros_like(keywords["input_ids"], dtype="int64")
    supplied = {
        "position_ids": paddle.cumsum(zeros + 1, axis=1) + ((keywords.get("past_key_values_length") or 0) - 1),
        "token_type_ids": zeros,
        "task_type_ids": zeros + getattr(layer, "task_id", 0),
    }
    return arguments, keywords | {name: supplied[name] for name in layer.implicit_ids if keywords.get(name) is None}
