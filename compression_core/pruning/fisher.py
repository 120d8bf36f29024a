"""The Kronecker-factored Fisher information of each output projection, from unlabelled text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import paddle
from paddle import Tensor

from compression_core.batches import Batch
from compression_core.models.model import Model, evaluation_mode
from compression_core.pruning.activations import CachedBatch, cache_batch
from compression_core.pruning.gram import Gram, with_intercept
from compression_core.pruning.sublayers import Sublayer, sublayers
from compression_core.task import Output


class Fisher:
    """The two factors: the moments of a projection's `inputs`, and those of the `gradients` at its output."""

    def __init__(self, features: int, hidden: int) -> None:
        self.inputs, self.gradients = Gram(features + 1), Gram(hidden)

    def add(self, inputs: np.ndarray, gradients: np.ndarray, weights: np.ndarray) -> None:
        self.inputs.add(with_intercept(inputs), weights)
        self.gradients.add(gradients, np.ones(len(gradients)))

    def input_covariance(self) -> np.ndarray:
        moments = self.inputs.total()
        moments /= moments[-1, -1]
        return moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1])


def token_weights(gradient_norms: np.ndarray) -> np.ndarray:
    """Return the weights of one batch's tokens. With the squared norms, a handful would outweigh all the others."""
    return gradient_norms + 0.05 * gradient_norms.mean() + 1e-20


def measure_fisher(
    model: Model, outputs: Sequence[Output], batches: Iterable[Batch]
) -> tuple[dict[Sublayer, Fisher], list[CachedBatch]]:
    """Return the factors of each sublayer that has units, and the activation cache, by one backward pass a batch."""
    model, config = model.frozen(), model.config
    model.encoder.cls_only = model.head_reads_cls
    inputs: dict[Sublayer, Tensor] = {}
    factors: dict[Sublayer, Fisher] = {}
    for sublayer in sublayers(config):
        if features := sublayer.count(config) * sublayer.unit_size(config):
            factors[sublayer] = Fisher(features, config.hidden_size)
            # These hooks are on our own copy, and go with it.
            projection = sublayer.projection(model.encoder.layers[sublayer.layer])
            projection.register_forward_pre_hook(lambda _, given, key=sublayer: inputs.update({key: given[0]}))

    cache = []
    with evaluation_mode(model.network):
        for number, batch in enumerate(batches):
            random = np.random.default_rng(number)
            cached, logits, sums = cache_batch(model, batch)
            for total in sums.values():
                total.retain_grads()
            probes = [probe(*pair, batch, random) for pair in zip(outputs, cached.logits, strict=True)]
            paddle.autograd.backward(list(logits), probes)
            for sublayer, total in sums.items():
                gradients = total.grad.numpy()
                cached.residuals[sublayer].gradient_norms = norms = np.linalg.norm(gradients, axis=1)
                if sublayer in factors:
                    factors[sublayer].add(inputs.pop(sublayer).numpy(), gradients, token_weights(norms))
            cache.append(cached)
            del logits, sums  # before the next batch's are made
    return factors, cache


def probe(output: Output, logits: np.ndarray, batch: Batch, random: np.random.Generator) -> Tensor:
    """Return a random direction whose covariance is the Fisher information of the logits."""
    signs = random.choice(np.array([-1, 1], np.float32), logits.shape)
    direction = output.kind.fisher_probe(logits, batch.read, signs).astype(np.float32)
    if output.per_position:
        direction[~batch.read] = 0
    return paddle.to_tensor(direction)
