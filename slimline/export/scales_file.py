"""A spec's activation scales, written beside an export for people and other tools to read."""

from __future__ import annotations

from pathlib import Path

from compression_core.options import Options
from compression_core.quantization.spec import WEIGHT_LIMIT, QuantizationSpec
from slimline.storage.formats import FORMAT_VERSION
from slimline.storage.output_folder import write_json


def scales_path(prefix: Path) -> Path:
    return Path(f"{prefix}.scales")  # JSON, but `paddle.jit.load` takes any `prefix.*.json` for a graph


def write_scales(prefix: Path, spec: QuantizationSpec, options: Options, error: float) -> None:
    """Write `prefix.scales`. `error` is the relative error that the spec leaves in the logits."""
    content = {
        "format_version": FORMAT_VERSION,
        "weight_quantize_type": options.weight_quantize_type,
        "weight_limit": WEIGHT_LIMIT,
        "logit_error": error,
        "smoothed": sorted(spec.factors),
        "inputs": {
            matmul: {"threshold": scale.threshold, "zero_point": scale.zero_point, "largest_step": scale.max_scale}
            for matmul, scale in spec.inputs.items()
        },
    }
    write_json(scales_path(prefix), content)
