"""Post-training quantisation: a plan for each cell of the grid, and one whose scales are taken at run time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from compression_core import team
from compression_core.batches import Batch, Runner, relative_error
from compression_core.job import Job
from compression_core.models.model import Model
from compression_core.options import RUN_TIME, Options
from compression_core.quantization.calibration import calibrate, feature_ranges, observe, run_time_scalings
from compression_core.quantization.plan import Plan, Scaling, products
from compression_core.quantization.rounding import Moments, needs_moments, round_weights
from compression_core.quantization.sensitivity import Harms, estimate_harms, spare_sensitive
from compression_core.quantization.smoothing import smoothing_factors
from compression_core.quantization.subject import Quantisable, subject_of, weight_of
from compression_core.task import Feature
from compression_core.terminal import progress, warn

ERROR_FOR_ONE_POINT = 0.05
"""The relative error of the logits that is tolerated when one point of score may be lost."""

PROBE_TOKENS, PROBE_EXAMPLES = 3000, 24
ROUNDING_TOKENS = 8000

Choice = Mapping[str, Scaling]
"""How each product that is quantised scales its input."""


@dataclass(frozen=True)
class Quantised:
    """A named plan, with the relative error that it leaves in the logits on a sample of training text."""

    name: str
    plan: Plan
    error: float


def tolerated_error(options: Options) -> float:
    """Return the relative error of the logits beyond which products are spared.

    Noise flips answers in proportion to its size, but flips help nearly as often as they hurt, so the
    score falls with its square. Below half a point, rounding the weights alone would use up the allowance.
    """
    if options.max_logit_error is not None:
        return options.max_logit_error
    return ERROR_FOR_ONE_POINT * math.sqrt(max(options.max_metric_drop, 0.5))


def rounded_weights(model: Quantisable, job: Job, factors: Mapping[str, np.ndarray] | None = None) -> Plan:
    """Return a plan with the integer weights and the bias of every linear layer, and no inputs.

    `factors` replace the usual smoothing factors.
    """
    options, subject = job.options, subject_of(model)
    factors = factors_for(model, job) if factors is None else factors
    moments = _moments(model, job, factors) if needs_moments(options) else {}
    weights, biases = {}, {}
    for product in progress(list(subject.products), "rounding") if moments else subject.products:
        seen = moments.pop(product, None)
        for name in subject.products[product]:
            weight, bias = subject.weight_and_bias(name)
            weight = weight / factors[product][:, None] if product in factors else weight
            weights[name], biases[name] = round_weights(weight, bias, seen, options)
    return Plan(weights=weights, biases=biases, factors=factors)


@team.shared
def _moments(model: Quantisable, job: Job, factors: Mapping[str, np.ndarray]) -> dict[str, Moments]:
    """A cell of the grid has far too few rows for these, so all cells share one larger sample."""
    subject, with_gram = subject_of(model), job.options.round_type == "adaround"
    moments = {name: Moments(len(weight_of(subject, name)), with_gram) for name in subject.products}
    sample = job.training_sample("rounding", tokens=ROUNDING_TOKENS, least=PROBE_EXAMPLES)
    batches = team.my_share(progress(job.fitting_batches(sample, 16), "calibration"))
    observe(model, batches, lambda name, tokens, _: moments[name].add(tokens), team.told(factors))
    for found in moments.values():
        found.pool()
    return moments


def factors_for(model: Quantisable, job: Job) -> dict[str, np.ndarray]:
    return smoothing_factors(model, feature_ranges(model, probe_batches(job))) if job.options.smooth_outliers else {}


def probe_features(job: Job) -> list[Feature]:
    """Return the sample of training text on which a plan's error is measured. The search is in a hurry."""
    share = 3 if "auto" in job.options.stages else 1
    return job.training_sample("probe", tokens=PROBE_TOKENS // share, least=PROBE_EXAMPLES // share)


def probe_batches(job: Job) -> list[Batch]:
    return job.fitting_batches(probe_features(job), 8)


def error_meter(job: Job, runner_of: Callable[[Plan], Runner]) -> Callable[[Plan], float]:
    """Return a function that gives the relative error that a plan leaves in the logits."""
    run = functools.partial(job.signature.run, features=probe_features(job), size=job.options.serve_batch_size)
    expected = run(runner_of(Plan()))
    return lambda plan: relative_error(run(runner_of(plan)), expected, job.signature.outputs)


def quantise(
    model: Model, job: Job, runner_of: Callable[[Plan], Runner], *, with_grid: bool = True
) -> Iterator[Quantised]:
    """Yield the run-time plan, then the grid's. `runner_of` gives the model under a plan, as it is served."""
    rounded = rounded_weights(model, job)
    choices = scaling_choices(model, job, rounded, with_grid=with_grid)
    harms = functools.partial(harms_of, model, job, rounded, choices)
    yield from spared_plans(job, products(model.shape), rounded, choices, harms, runner_of)


def scaling_choices(model: Quantisable, job: Job, rounded: Plan, *, with_grid: bool = True) -> dict[str, Choice]:
    """Return the run-time choice, then the grid's, before any product is spared."""
    choices: dict[str, Choice] = {RUN_TIME: run_time_scalings(model, probe_batches(job), rounded.factors)}
    if with_grid and job.options.activation_quantize_type == "abs_max":
        choices |= dict.fromkeys(job.options.grid, choices[RUN_TIME])
    elif with_grid:
        choices |= _calibrated(model, job, rounded.factors)
    return choices


def harms_of(model: Model, job: Job, rounded: Plan, choices: Mapping[str, Choice]) -> Harms:
    outputs = job.signature.outputs
    return estimate_harms(model, outputs, probe_batches(job), rounded.weights, choices.values(), rounded.factors)


def plan_with(inputs: Choice, linears: Mapping[str, Sequence[str]], rounded: Plan) -> Plan:
    names = [name for product in inputs for name in linears[product]]
    return Plan(
        inputs,
        {name: rounded.weights[name] for name in names},
        biases={name: rounded.biases[name] for name in names},
        factors={product: factors for product, factors in rounded.factors.items() if product in inputs},
    )


def spared_plans(
    job: Job,
    linears: Mapping[str, Sequence[str]],
    rounded: Plan,
    choices: Mapping[str, Choice],
    harms: Callable[[], Harms],
    runner_of: Callable[[Plan], Runner],
    stored_error: Callable[[float], float] | None = None,
) -> Iterator[Quantised]:
    """Yield a plan for each of `choices`, with its most sensitive products spared. `linears` lists each product's.

    `stored_error` gives the error that stored thresholds may leave, from that which run-time scales do.
    """
    measure, ranked = error_meter(job, runner_of), functools.cache(harms)
    plan_of = functools.partial(plan_with, linears=linears, rounded=rounded)
    measured = functools.cache(lambda pairs: measure(plan_of(dict(pairs))))

    def error_of(inputs: Choice) -> float:
        return measured(frozenset(inputs.items()))

    def spare(wanted: Choice, fallback: Choice, limit: float) -> Choice:
        return spare_sensitive(wanted, fallback, ranked, lambda inputs: error_of(inputs) <= limit)

    # What even run-time scales hurt stays float everywhere.
    tolerated = tolerated_error(job.options)
    safe = spare(choices[RUN_TIME], {}, tolerated)
    if 2 * len(safe) < len(linears):
        warn(
            f"INT8 moves this model's logits so much that {len(linears) - len(safe)} of its {len(linears)} "
            "products stay float; a higher --max_logit_error quantises more of them"
        )
    # What only a stored threshold hurts takes run-time scales. They cost far less than a float product,
    # so the aim here is half the error, or failing that nearly as little as they can give.
    aim = stored_error(error_of(safe)) if stored_error else min(tolerated, max(tolerated / 2, 1.25 * error_of(safe)))
    for name, choice in choices.items():
        inputs = spare({product: choice[product] for product in safe}, safe, aim)
        yield Quantised(name, plan_of(inputs), error_of(inputs))


@team.shared
def _calibrated(model: Quantisable, job: Job, factors: Mapping[str, np.ndarray]) -> dict[str, dict[str, Scaling]]:
    factors = team.told(factors)

    @functools.cache
    def scalings(size: int, count: int) -> dict[str, dict[str, Scaling]]:
        return calibrate(model, lambda: job.calibration_batches(size, count), job.options.algo_list, factors)

    return {name: scalings(size, count)[algo] for name, (algo, size, count) in job.options.grid.items()}
