"""A report's models and scores in words, as in "INT8, 41% of the FLOPs" and "0.6 points better"."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from compression_core.options import DYNAMIC

Entry = Mapping[str, Any]
"""A model, as `report.json` has it."""

_GRID_CELL = re.compile(r"(?P<algorithm>\D+)(?P<size>\d+)_(?P<count>\d+)")
_QAT_FOLDER = re.compile(r"|keep_flops_.*|width_mult_.*")  # QAT saves its model beside the float one


def describe_model(model: Entry, original: Entry) -> str:
    """Say briefly how a model differs from the original."""
    if model.get("name") in ("original", "uncut"):
        return "original"
    if "stages" in model:
        return f"cascade of {len(model['stages'])} models"
    if "float_products" in model:
        words = ["INT8"]
    else:
        words = ["float with INT8 embeddings" if _has_int8_embeddings(model) else "float"]
    if any(
        model.get(key) != original.get(key) for key in ("heads", "neurons", "first_layers", "tokens", "hidden_size")
    ):
        words.append(_share_of_flops(model, original))
    if model.get("hidden_size") != original.get("hidden_size"):
        words.append(f"hidden size {model['hidden_size']}")
    if "student" in model:
        words.append("pretrained student")
    if min(model.get("tokens", [1])) < 1:
        words.append("token pruning")
    if "distil" in model.get("made_by", ""):
        words.append("distilled")
    if model.get("name") == "cut":
        words.append("cut vocabulary")
    elif model.get("name") == "uncompressed":
        words.append("uncompressed")
    return ", ".join(words)


def describe_quantization(model: Entry) -> list[str]:
    """Return what tells apart the INT8 versions of one model. A float model has none of it."""
    if "float_products" not in model:
        return []
    folder = PurePath(model["path"]).parent.name
    if folder == DYNAMIC or _has_mostly_dynamic_scales(model):
        words = ["dynamic scales"]
    elif cell := _GRID_CELL.fullmatch(folder):
        rows = {"0": "all", "1": cell["size"]}.get(cell["count"], f"{cell['count']}x{cell['size']}")
        words = [f"static scales ({cell['algorithm']} on {rows} rows)"]
    else:
        words = ["static scales"]
    if _QAT_FOLDER.fullmatch(folder):
        words.append("QAT")
    if _has_int8_embeddings(model):
        words.append("INT8 and INT4 embeddings" if model.get("int4_embeddings") else "INT8 embeddings")
    return words


def describe_models(report: Mapping[str, Any]) -> dict[str, str]:
    """Return a description of each of a report's models, by name. It leaves out what all the INT8 ones share."""
    models = [report["original"], *report["candidates"]]
    variants = [words for words in map(describe_quantization, models) if words]

    def described(model: Entry) -> str:
        telling = [word for word in describe_quantization(model) if not all(word in other for other in variants)]
        return ", ".join([describe_model(model, report["original"]), *telling])

    return {model["name"]: described(model) for model in models}


def describe_change(drop: float) -> str:
    """Say how a score compares with the original's."""
    return f"{abs(drop):.2f} points {_direction(drop)}" if round(drop, 2) else "the same score"


def brief_change(drop: float) -> str:
    """The same, for a table."""
    return f"{abs(drop):.2f} {_direction(drop)}" if round(drop, 2) else "same"


def describe_interval(drop: float, interval: Sequence[float]) -> str:
    """Word the interval of a drop so that it runs in the direction of the change, as in "0.30 worse to 1.50 better"."""
    start, end = (round(bound, 2) for bound in sorted(interval, reverse=round(drop, 2) <= 0))
    first = brief_change(start) if start * end < 0 or (start and not end) else f"{abs(start):.2f}"
    return f"{first} to {brief_change(end) if end else '0.00'}"


def _direction(drop: float) -> str:
    return "worse" if drop > 0 else "better"


def _share_of_flops(model: Entry, original: Entry) -> str:
    if "flops" not in model or not original.get("flops"):  # the first release did not count them
        return "fewer FLOPs"
    share = model["flops"] / original["flops"]
    return f"{share:.0%} of the FLOPs" if share >= 0.01 else "under 1% of the FLOPs"


def _has_int8_embeddings(model: Entry) -> bool:
    return PurePath(model["path"]).stem == "quant_emb"


def _has_mostly_dynamic_scales(model: Entry) -> bool:
    """Each attention block and each FFN has two matmuls. The layers of an exported graph are not known."""
    blocks = sum(map(bool, (*model.get("heads", ()), *model.get("neurons", ()))))
    return bool(blocks) and 2 * len(model["run_time_products"]) > 2 * blocks - len(model["float_products"])
