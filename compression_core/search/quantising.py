"""The search's one INT8 plan for each model.

Its scales are stored wherever they can be. Run-time scales take four more passes over a product's input and output,
and in a pruned model those cost far more than the error that they save would buy in pruning.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from compression_core.export.exporter import Exporter
from compression_core.job import Job
from compression_core.models.model import Model
from compression_core.options import RUN_TIME
from compression_core.quantization import ptq
from compression_core.quantization.calibration import feature_ranges, run_time_scalings
from compression_core.quantization.plan import Plan, products
from compression_core.quantization.smoothing import capping_factors, smoothing_factors

RANGE_TOKENS, RANGE_EXAMPLES = 2500, 12
STORED_ERROR = 1.6
"""How many times the error of run-time scales stored ones may leave, if that is more than is otherwise tolerated."""


def first_plan(exporter: Exporter, job: Job, logit_error: float, *, stores: bool) -> ptq.Quantised:
    """Return a plan whose most sensitive products are spared. Unless it `stores`, all its scales are run-time ones."""
    model, asked = exporter.model, job.options.max_logit_error
    job = replace(job, options=replace(job.options, max_logit_error=logit_error))
    if not stores:
        return next(ptq.quantise(model, job, exporter.runner, with_grid=False))
    rounded = _stored(model, job, capped=True)
    choices = {RUN_TIME: run_time_scalings(model, ptq.probe_batches(job), rounded.factors), "stored": rounded.inputs}

    def stored_error(least: float) -> float:
        return max(logit_error, STORED_ERROR * least) if asked is None else logit_error

    harms = functools.partial(ptq.harms_of, model, job, rounded, choices)
    *_, stored = ptq.spared_plans(job, products(model.shape), rounded, choices, harms, exporter.runner, stored_error)
    return stored


def plan_like(exporter: Exporter, job: Job, like: Plan) -> ptq.Quantised:
    """Return a plan that spares the products that `like`, the plan of a related model, does."""
    rounded = _stored(exporter.model, job, capped=like.stores_scales)
    inputs = {
        name: like.inputs[name] if like.inputs[name].threshold is None else scaling
        for name, scaling in rounded.inputs.items()
        if name in like.inputs
    }
    plan = ptq.plan_with(inputs, products(exporter.model.shape), rounded)
    return ptq.Quantised("stored", plan, ptq.error_meter(job, exporter.runner)(plan))


def _stored(model: Model, job: Job, *, capped: bool) -> Plan:
    """Return a plan with a stored scale for every product, from one pass over some training text."""
    sample = job.training_sample("ranges", tokens=RANGE_TOKENS, least=RANGE_EXAMPLES)
    ranges, factors = feature_ranges(model, job.fitting_batches(sample, 16)), {}
    if job.options.smooth_outliers:
        factors = smoothing_factors(model, ranges) | (capping_factors(ranges) if capped else {})
    inputs = {name: found.scaling(factors.get(name, 1.0)) for name, found in ranges.items()}
    return replace(ptq.rounded_weights(model, job, factors), inputs=inputs)
