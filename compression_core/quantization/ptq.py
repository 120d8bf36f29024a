"""Post-training quantisation: a plan for each cell of the grid, and one whose scales are taken at run time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from compression_core.batches import Runner, relative_error
from compression_core.job import Job
from compression_core.models.model import Model
from compression_core.options import RUN_TIME, Options
from compression_core.quantization.calibration import calibrate, run_time_scalings
from compression_core.quantization.plan import Integers, Plan, Scaling, products, to_integers
from compression_core.quantization.sensitivity import estimate_harms, spare_sensitive
from compression_core.terminal import warn

ERROR_FOR_ONE_POINT = 0.05
"""The relative error of the logits that is tolerated when one point of score may be lost."""

PROBE_TOKENS, PROBE_EXAMPLES = 3000, 24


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


def integer_weights(model: Model, options: Options) -> dict[str, Integers]:
    """Return the rounded weights of every linear layer of the stack."""
    layers = dict(model.encoder.named_sublayers())
    axis = 0 if options.weight_quantize_type == "channel_wise_abs_max" else None
    return {
        name: to_integers(layers[name].weight.numpy(), options.weight_limit, axis)
        for linears in products(model.shape).values()
        for name in linears
    }


def quantise(
    model: Model, job: Job, runner_of: Callable[[Plan], Runner], *, with_grid: bool = True
) -> Iterator[Quantised]:
    """Yield the run-time plan, then the grid's. `runner_of` gives the model under a plan, as it is served."""
    options, signature = job.options, job.signature
    linears, weights = products(model.shape), integer_weights(model, options)
    probe = job.training_sample("probe", tokens=PROBE_TOKENS, least=PROBE_EXAMPLES)
    probe_batches = [batch for _, batch in signature.sorted_batches(probe, 8)]
    choices = {RUN_TIME: run_time_scalings(model, probe_batches)}
    if with_grid:
        choices |= _calibrated(model, job)
    harms = estimate_harms(model, signature.outputs, probe_batches, weights, choices.values())
    expected = signature.run(runner_of(Plan()), probe, options.serve_batch_size)

    def plan_of(inputs: Mapping[str, Scaling]) -> Plan:
        return Plan(inputs, {name: weights[name] for product in inputs for name in linears[product]})

    @functools.cache
    def error_of(inputs: frozenset[tuple[str, Scaling]]) -> float:
        runner = runner_of(plan_of(dict(inputs)))
        return relative_error(signature.run(runner, probe, options.serve_batch_size), expected, signature.outputs)

    def within(limit: float) -> Callable[[Mapping[str, Scaling]], bool]:
        return lambda inputs: error_of(frozenset(inputs.items())) <= limit

    # What even run-time scales hurt stays float everywhere.
    tolerated = tolerated_error(options)
    safe = spare_sensitive(choices[RUN_TIME], {}, harms, within(tolerated))
    if 2 * len(safe) < len(linears):
        warn(
            f"INT8 moves this model's logits so much that {len(linears) - len(safe)} of its {len(linears)} "
            "products stay float; a higher --max_logit_error quantises more of them"
        )
    # What only a stored threshold hurts takes run-time scales. They cost far less than a float product,
    # so the aim here is half the error, or failing that nearly as little as they can give.
    aim = within(min(tolerated, max(tolerated / 2, 1.25 * error_of(frozenset(safe.items())))))
    for name, choice in choices.items():
        inputs = spare_sensitive({product: choice[product] for product in safe}, safe, harms, aim)
        yield Quantised(name, plan_of(inputs), error_of(frozenset(inputs.items())))


def _calibrated(model: Model, job: Job) -> dict[str, dict[str, Scaling]]:
    @functools.cache
    def scalings(size: int, count: int) -> dict[str, dict[str, Scaling]]:
        return calibrate(model, lambda: job.calibration_batches(size, count), job.options.algo_list)

    return {name: scalings(size, count)[algo] for name, (algo, size, count) in job.options.grid.items()}
