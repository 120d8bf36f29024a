"""A report's models and scores in words, as in "INT8, 41% of the FLOPs" and "0.6 points better"."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any


def describe_model(model: Mapping[str, Any], original: Mapping[str, Any]) -> str:
    """Say how a model of a report differs from the original."""
    if "stages" in model:
        return f"cascade of {len(model['stages'])} models"
    if "float_products" in model:
        words = ["INT8"]
    else:
        words = ["float with INT8 embeddings" if PurePath(model["path"]).stem == "quant_emb" else "float"]
    if any(model.get(key) != original.get(key) for key in ("heads", "neurons", "first_layers", "tokens")):
        known = model.get("flops") is not None and original.get("flops")
        words.append(f"{model['flops'] / original['flops']:.0%} of the FLOPs" if known else "pruned")
    return ", ".join([*words, *["token pruning"] * (min(model.get("tokens", [1])) < 1)])


def describe_change(drop: float) -> str:
    """Say how a score compares with the original's."""
    return f"{abs(drop):.2f} points {'worse' if drop > 0 else 'better'}" if round(drop, 2) else "the same score"
