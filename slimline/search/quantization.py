"""The search's one INT8 spec for each model.

Its scales are static wherever they can be. Dynamic scales take four more passes over a matmul's input and output,
and in a pruned model those cost far more than the error that they save would buy in pruning.
"""

from __future__ import annotations

from dataclasses import replace

from compression_core.options import DYNAMIC
from compression_core.quantization.calibration import dynamic_scales, feature_ranges
from compression_core.quantization.quantizable import Quantizable
from compression_core.quantization.smoothing import capping_factors, smoothing_factors
from compression_core.quantization.spec import QuantizationSpec
from slimline.data.task_data import TaskData
from slimline.export.exporter import Exporter
from slimline.methods.ptq import Quantized, logit_error_meter, ptq, rounded_weights, with_fallbacks

RANGE_TOKENS, RANGE_EXAMPLES = 2500, 12
STATIC_ERROR = 1.6
"""How many times the error of dynamic scales static ones may leave, if that is more than is otherwise tolerated."""


def first_spec(exporter: Exporter, data: TaskData, logit_error: float, *, static: bool) -> Quantized:
    """Return a spec whose most sensitive matmuls fall back. Unless it may be `static`, all its scales are dynamic."""
    model, asked = exporter.quantizable, data.options.max_logit_error
    data = replace(data, options=replace(data.options, max_logit_error=logit_error))
    if not static:
        return next(ptq(exporter, data, with_grid=False))
    spec = _static_spec(model, data, capped=True)
    choices = {DYNAMIC: dynamic_scales(model, data.probe_batches(), spec.factors), "static": spec.inputs}

    def static_error(least: float) -> float:
        return max(logit_error, STATIC_ERROR * least) if asked is None else logit_error

    return [*with_fallbacks(exporter, data, spec, choices, static_error)][-1]


def spec_like(exporter: Exporter, data: TaskData, like: QuantizationSpec) -> Quantized:
    """Return a spec with new scales, in which the same matmuls fall back as in `like`, a related model's spec."""
    spec = _static_spec(exporter.quantizable, data, capped=like.has_static_scales)
    scales = {
        name: scale if like.inputs[name].is_static else like.inputs[name]
        for name, scale in spec.inputs.items()
        if name in like.inputs
    }
    spec = spec.restricted_to(scales, exporter.quantizable.matmuls)
    return Quantized("static", spec, logit_error_meter(exporter, data)(spec))


def _static_spec(model: Quantizable, data: TaskData, *, capped: bool) -> QuantizationSpec:
    """Return a spec with a static scale for every matmul, from one pass over some training text."""
    sample = data.training_sample("ranges", tokens=RANGE_TOKENS, least=RANGE_EXAMPLES)
    ranges, factors = feature_ranges(model, data.fitting_batches(sample, 16)), {}
    if data.options.smooth_outliers:
        factors = smoothing_factors(model, ranges) | (capping_factors(ranges) if capped else {})
    scales = {name: found.min_max_scale(factors.get(name, 1.0)) for name, found in ranges.items()}
    return replace(rounded_weights(model, data, factors), inputs=scales)
