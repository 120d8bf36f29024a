"""Sensitivity analysis: finding the matmuls that INT8 hurts, so that they can fall back to dynamic scales or float.

One backward pass ranks the matmuls by the error that quantising each would leave in the logits. The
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
from compression_core.quantization.spec import ActivationScale, QuantizationSpec, Scales, matmuls
from compression_core.task import Output

Sensitivities = Mapping[tuple[str, ActivationScale], float]
"""By matmul and scale: the squared error that quantising it alone leaves in the logits."""


def estimate_sensitivities(
    model: Model, outputs: Sequence[Output], batches: Iterable[Batch], spec: QuantizationSpec, options: Iterable[Scales]
) -> Sensitivities:
    """Return, to first order, the sensitivity of each matmul with the spec's weights and each of its `options`."""
    pairs = {pair for scales in options for pair in scales.items()}
    model = model.frozen()
    layers = dict(model.encoder.named_sublayers())
    seen: dict[str, tuple[paddle.Tensor, paddle.Tensor]] = {}
    counts: dict[str, np.ndarray] = {}  # of each sequence's rows

    def keep(name: str, tokens: paddle.Tensor, result: paddle.Tensor) -> None:
        result.retain_grads()
        seen[name], counts[name] = (tokens, result), trace.packings[-1].row_counts(tokens)

    def input_gradient(linears: Sequence[str], weight_of: Callable[[str], paddle.Tensor]) -> np.ndarray:
        return np.asarray(sum(paddle.matmul(seen[n][1].grad, weight_of(n), transpose_y=True) for n in linears))

    hooks = {name: functools.partial(keep, name) for name in spec.weights}
    random = np.random.default_rng(0)
    errors: dict[tuple[str, ActivationScale], float] = defaultdict(float)
    with evaluation_mode(model.network), hooked(model.encoder, hooks), model.tracing() as trace:
        for batch in batches:
            # The squared change of a sum with random signs is, on average, the sum of squared changes.
            total = paddle.zeros([])
            for output, logits in zip(outputs, model.forward(batch.inputs), strict=True):
                signs = random.choice(np.array([-1, 1], np.float32), logits.shape)
                if output.per_position:
                    signs[~batch.real] = 0
                total = total + (logits * paddle.to_tensor(signs)).sum()
            total.backward()
            for matmul, linears in matmuls(model.config).items():
                factors = spec.factors.get(matmul, np.float32(1))
                tokens = seen[linears[0]][0].numpy() * factors
                gradient = input_gradient(linears, lambda name: layers[name].weight) / factors
                rounded = input_gradient(linears, lambda name: paddle.to_tensor(spec.weights[name].dequantize()))
                sequences = np.repeat(np.arange(len(batch.lengths)), counts[linears[0]])  # of each row
                from_weights = np.einsum("ti,ti->t", rounded - gradient, tokens)
                for scale in (scale for name, scale in pairs if name == matmul):
                    from_inputs = np.einsum("ti,ti->t", gradient, scale.fake_quantize(tokens) - tokens)
                    changes = np.bincount(sequences, from_weights + from_inputs)
                    errors[matmul, scale] += float(changes @ changes)
    return errors


def fall_back(
    wanted: Scales, fallback: Scales, estimate: Callable[[], Sensitivities], good_enough: Callable[[Scales], bool]
) -> Scales:
    """Return `wanted` with as few matmuls as will do moved to their `fallback`, or to float if they have none.

    The matmuls that gain the most go first. With all of them moved, the result is `fallback` itself.
    """
    if good_enough(wanted):  # the estimate is slow, and is often not needed
        return wanted
    errors = estimate()

    def gain(name: str) -> float:
        return errors[name, wanted[name]] - (errors[name, fallback[name]] if name in fallback else 0.0)

    ranking = sorted(wanted, key=gain, reverse=True)

    def moving(count: int) -> Scales:
        moved = set(ranking[:count])
        return {
            name: fallback[name] if name in moved else scale
            for name, scale in wanted.items()
            if name not in moved or name in fallback
        }

    return moving(bisect.bisect_left(range(len(ranking)), True, lo=1, key=lambda n: good_enough(moving(n))))
