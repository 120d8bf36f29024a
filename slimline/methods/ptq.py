"""`ptq`: a spec with dynamic scales, and one for each cell of the grid, each with its sensitive matmuls left out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from compression_core.options import DYNAMIC
from compression_core.quantization.calibration import dynamic_scales, feature_ranges, static_scales
from compression_core.quantization.quantizable import Factors, Quantizable
from compression_core.quantization.rounding import quantize_weights
from compression_core.quantization.sensitivity import fall_back
from compression_core.quantization.smoothing import smoothing_factors
from compression_core.quantization.spec import QuantizationSpec, Scales
from compression_core.terminal import warn
from slimline.data.task_data import PROBE_EXAMPLES, TaskData
from slimline.evaluation.logits import relative_error
from slimline.export.exporter import Exporter

ERROR_FOR_ONE_POINT = 0.05
"""The relative error of the logits that is tolerated when one point of score may be lost."""
ROUNDING_TOKENS = 8000  # for AdaRound and bias correction; a cell of the grid has far too few


@dataclass(frozen=True)
class Quantized:
    """A named spec, with the relative error that it leaves in the logits on a sample of training text."""

    name: str
    spec: QuantizationSpec
    error: float


def ptq(exporter: Exporter, data: TaskData, *, with_grid: bool = True) -> Iterator[Quantized]:
    """Yield the spec with dynamic scales, then the grid's."""
    model, options = exporter.quantizable, data.options
    weights = rounded_weights(model, data, smoothing_for(model, data))
    choices = {DYNAMIC: dynamic_scales(model, data.probe_batches(), weights.factors)}

    @functools.cache
    def calibrated(size: int, count: int) -> dict[str, Scales]:
        return static_scales(model, lambda: data.calibration_batches(size, count), options.algo_list, weights.factors)

    for name, (algorithm, size, count) in options.grid.items() if with_grid else ():
        dynamic = options.activation_quantize_type == "abs_max"
        choices[name] = choices[DYNAMIC] if dynamic else calibrated(size, count)[algorithm]
    yield from with_fallbacks(exporter, data, weights, choices)


def smoothing_for(model: Quantizable, data: TaskData) -> Factors:
    return smoothing_factors(model, feature_ranges(model, data.probe_batches())) if data.options.smooth_outliers else {}


def rounded_weights(model: Quantizable, data: TaskData, factors: Factors) -> QuantizationSpec:
    """Return the weights, quantised as the options ask."""
    options, use_adaround = data.options, data.options.round_type == "adaround"
    sample = []
    if use_adaround or options.bias_correction:
        sample = data.training_sample("rounding", tokens=ROUNDING_TOKENS, least=PROBE_EXAMPLES)
    return quantize_weights(
        model,
        factors,
        data.fitting_batches(sample, 16),
        per_channel=options.weight_quantize_type == "channel_wise_abs_max",
        use_adaround=use_adaround,
        bias_correction=options.bias_correction,
    )


def tolerated_error(data: TaskData) -> float:
    """Return the relative error of the logits beyond which matmuls fall back.

    Noise flips predictions in proportion to its size, but flips help nearly as often as they hurt, so the
    score falls with its square. Below half a point, rounding the weights alone would use up the allowance.
    """
    options, tolerance = data.options, min(output.kind.error_tolerance for output in data.task.outputs)
    if options.max_logit_error is not None:
        return options.max_logit_error
    return tolerance * ERROR_FOR_ONE_POINT * math.sqrt(max(options.max_metric_drop, 0.5))


def logit_error_meter(exporter: Exporter, data: TaskData) -> Callable[[QuantizationSpec], float]:
    """Return a function that gives the relative error that a spec leaves in the logits, as it is served."""
    run = functools.partial(data.signature.run, features=data.probe_features(), size=data.options.serve_batch_size)
    expected = run(exporter.runner(QuantizationSpec()))
    return lambda spec: relative_error(run(exporter.runner(spec)), expected, data.signature.outputs)


def with_fallbacks(
    exporter: Exporter,
    data: TaskData,
    weights: QuantizationSpec,
    choices: Mapping[str, Scales],
    static_error: Callable[[float], float] | None = None,
) -> Iterator[Quantized]:
    """Yield a spec for each of `choices`, in which the most sensitive matmuls fall back to dynamic scales or to float.

    `static_error` gives the error that static scales may leave, from that which dynamic ones do.
    """
    linears, measure = exporter.quantizable.matmuls, logit_error_meter(exporter, data)
    sensitivities = functools.cache(lambda: exporter.sensitivities(weights, choices))
    measured = functools.cache(lambda pairs: measure(weights.restricted_to(dict(pairs), linears)))

    def error_of(scales: Scales) -> float:
        return measured(frozenset(scales.items()))

    def within(limit: float, wanted: Scales, fallback: Scales) -> Scales:
        return fall_back(wanted, fallback, sensitivities, lambda scales: error_of(scales) <= limit)

    # What even dynamic scales hurt stays float everywhere. A float matmul takes as long as several in INT8,
    # so there is none where static scales are as close as they would be allowed to be after it.
    tolerated = tolerated_error(data)
    is_close = static_error and max(map(error_of, choices.values())) <= static_error(tolerated)
    safe = choices[DYNAMIC] if is_close else within(tolerated, choices[DYNAMIC], {})
    if 2 * len(safe) < len(linears):
        warn(
            f"INT8 moves this model's logits so much that {len(linears) - len(safe)} of its {len(linears)} "
            "matmuls stay float; a higher --max_logit_error quantises more of them"
        )
    # What only a static scale hurts takes a dynamic one. That costs far less than a float matmul,
    # so the aim here is half the error, or failing that nearly as little as dynamic scales can give.
    aim = static_error(error_of(safe)) if static_error else min(tolerated, max(tolerated / 2, 1.25 * error_of(safe)))
    for name, choice in choices.items():
        scales = within(aim, {matmul: choice[matmul] for matmul in safe}, safe)
        yield Quantized(name, weights.restricted_to(scales, linears), error_of(scales))
