"""Finding, by measurement, the products that INT8 hurts.

One backward pass ranks the products by the error that rounding each would leave in the logits. The
real integer graph then says how far down that ranking to go.
"""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import paddle

from compression_core.batches import Batch
from compression_core.models.model import Model, evaluation_mode, hooked
from compression_core.models.packing import Packing
from compression_core.quantization.plan import Integers, Scaling, products
from compression_core.task import Output

Harms = Mapping[tuple[str, Scaling], float]
"""By product and scaling: the squared error that rounding it alone leaves in the logits, to first order."""


def estimate_harms(
    model: Model,
    outputs: Sequence[Output],
    batches: Iterable[Batch],
    weights: Mapping[str, Integers],
    choices: Iterable[Mapping[str, Scaling]],
    factors: Mapping[str, np.ndarray] | None = None,
) -> Harms:
    """Return the harm of every scaling that any of `choices` gives a product."""
    pairs = {pair for choice in choices for pair in choice.items()}
    model = model.frozen()
    layers = dict(model.encoder.named_sublayers())
    seen: dict[str, tuple[paddle.Tensor, paddle.Tensor]] = {}
    counts: dict[str, np.ndarray] = {}  # of each sequence's rows
    packings: list[Packing] = []

    def keep(name: str, tokens: paddle.Tensor, result: paddle.Tensor) -> None:
        result.retain_grads()
        seen[name], counts[name] = (tokens, result), packings[-1].counts_of(tokens)

    hooks = {name: functools.partial(keep, name) for name in weights}
    random = np.random.default_rng(0)
    harms: dict[tuple[str, Scaling], float] = defaultdict(float)
    with evaluation_mode(model.network), hooked(model.encoder, hooks), model.stack_arguments(packings=packings):
        for batch in batches:
            # The squared change of a sum with random signs is, on average, the sum of squared changes.
            total = paddle.zeros([])
            for output, logits in zip(outputs, model.forward(batch.inputs), strict=True):
                signs = random.choice(np.array([-1, 1], np.float32), logits.shape)
                if output.per_position:
                    signs[batch.inputs["attention_mask"] == 0] = 0
                total = total + (logits * paddle.to_tensor(signs)).sum()
            total.backward()
            slopes = {name: result.grad for name, (_, result) in seen.items()}
            for product, linears in products(model.shape).items():
                tokens = seen[linears[0]][0].detach()
                back = sum(paddle.matmul(slopes[n], layers[n].weight, transpose_y=True) for n in linears)
                rounded_back = sum(
                    paddle.matmul(slopes[n], paddle.to_tensor(weights[n].decode()), transpose_y=True) for n in linears
                )
                factor = (factors or {}).get(product, np.float32(1))
                values, slope = tokens.numpy() * factor, np.asarray(back) / factor
                sequences = np.repeat(np.arange(len(batch.lengths)), counts[linears[0]])  # of each row
                from_weights = np.einsum("ti,ti->t", np.asarray(rounded_back) - slope, values)
                for scaling in (scaling for name, scaling in pairs if name == product):
                    from_inputs = np.einsum("ti,ti->t", slope, scaling.rounded(values) - values)
                    changes = np.bincount(sequences, from_weights + from_inputs)
                    harms[product, scaling] += float(changes @ changes)
    return harms


def spare_sensitive(
    wanted: Mapping[str, Scaling],
    fallback: Mapping[str, Scaling],
    estimate: Callable[[], Harms],
    good_enough: Callable[[Mapping[str, Scaling]], bool],
) -> dict[str, Scaling]:
    """Return `wanted` with as few products as will do moved to `fallback`, or to float if it lacks them.

    The products that gain the most go first. With all of them moved, the result is `fallback` itself.
    """
    if good_enough(wanted):  # the estimate is slow, and is often not needed
        return dict(wanted)
    harms = estimate()

    def gain(name: str) -> float:
        return harms[name, wanted[name]] - (harms[name, fallback[name]] if name in fallback else 0.0)

    ranking = sorted(wanted, key=gain, reverse=True)

    def moving(count: int) -> dict[str, Scaling]:
        moved = set(ranking[:count])
        return {
            name: fallback[name] if name in moved else scaling
            for name, scaling in wanted.items()
            if name not in moved or name in fallback
        }

    return moving(bisect.bisect_left(range(len(ranking)), True, lo=1, key=lambda n: good_enough(moving(n))))
