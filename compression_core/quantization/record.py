"""A plan's scales, kept beside an export, so that a later process can make the plan again from the float model."""

from __future__ import annotations

import zlib
from dataclasses import asdict
from pathlib import Path

from compression_core.errors import CheckError
from compression_core.formats import FORMAT_VERSION, read_versioned
from compression_core.models.model import Model
from compression_core.options import Options
from compression_core.quantization.plan import Plan, Scaling, products
from compression_core.quantization.ptq import integer_weights
from compression_core.results import write_json

_WEIGHT_OPTIONS = ("weight_quantize_type", "weight_limit")


def record_path(prefix: Path) -> Path:
    return Path(f"{prefix}.scales")  # JSON, but `paddle.jit.load` takes any `prefix.*.json` for a graph


def write_record(prefix: Path, plan: Plan, options: Options, error: float) -> None:
    """Write `prefix.scales`. `error` is the relative error that the plan leaves in the logits."""
    content = {
        "format_version": FORMAT_VERSION,
        **{name: getattr(options, name) for name in _WEIGHT_OPTIONS},
        "weights_checksum": _checksum(plan),
        "logit_error": error,
        "inputs": {product: asdict(scaling) for product, scaling in plan.inputs.items()},
    }
    write_json(record_path(prefix), content)


def read_record(prefix: Path, model: Model) -> tuple[Plan, float]:
    """Return the recorded plan, without tables, and its error. Raise unless it was made for `model`."""
    content = read_versioned(record_path(prefix))
    inputs = {product: Scaling(**scaling) for product, scaling in content["inputs"].items()}
    weights = integer_weights(model, Options(output_dir=".", **{name: content[name] for name in _WEIGHT_OPTIONS}))
    linears = products(model.shape)
    plan = Plan(inputs, {name: weights[name] for product in inputs for name in linears.get(product, ())})
    if _checksum(plan) != content["weights_checksum"]:
        raise CheckError(f"its weights are not the ones that {prefix.name} was rounded from")
    return plan, content["logit_error"]


def _checksum(plan: Plan) -> int:
    checksum = 0
    for name in sorted(plan.weights):
        checksum = zlib.crc32(plan.weights[name].codes.tobytes(), checksum)
    return checksum
