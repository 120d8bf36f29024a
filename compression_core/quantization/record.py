"""A plan's activation scales, written beside an export for people and other tools to read."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from compression_core.formats import FORMAT_VERSION
from compression_core.options import Options
from compression_core.quantization.plan import WEIGHT_LIMIT, Plan
from compression_core.results import write_json


def record_path(prefix: Path) -> Path:
    return Path(f"{prefix}.scales")  # JSON, but `paddle.jit.load` takes any `prefix.*.json` for a graph


def write_record(prefix: Path, plan: Plan, options: Options, error: float) -> None:
    """Write `prefix.scales`. `error` is the relative error that the plan leaves in the logits."""
    content = {
        "format_version": FORMAT_VERSION,
        "weight_quantize_type": options.weight_quantize_type,
        "weight_limit": WEIGHT_LIMIT,
        "logit_error": error,
        "smoothed": sorted(plan.factors),
        "inputs": {product: asdict(scaling) for product, scaling in plan.inputs.items()},
    }
    write_json(record_path(prefix), content)
