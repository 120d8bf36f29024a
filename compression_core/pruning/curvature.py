"""What each sublayer's units share with each other, and how much its output matters, from unlabelled text."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import paddle
from paddle import Tensor

from compression_core.batches import Batch
from compression_core.models.model import Model, evaluation_mode
from compression_core.pruning.sublayers import Sublayer, sublayers
from compression_core.task import Output

TEMPERATURE = 2.0
"""Softens the model's answers. A confident model would otherwise care about only a few doubtful examples."""


@dataclass
class Curvature:
    """A change δ to a sublayer's output moves the answers by about δ·`slopes`·δ, averaged over weighed tokens."""

    moments: np.ndarray  # weighed sums of outer products of the units, with a constant 1 as the last
    slopes: np.ndarray  # the sum of outer products of the gradient at the output
    worth: list[np.ndarray] = field(default_factory=list)  # for each batch, the weight of each real token

    def add(self, units: np.ndarray, slopes: np.ndarray) -> None:
        # A token's due weight is its squared slope, but then a handful would outweigh all the others.
        worth = np.linalg.norm(slopes, axis=1)
        worth += 0.05 * worth.mean() + 1e-20
        rows = np.hstack([units, np.ones((len(units), 1), np.float32)]) * np.sqrt(worth)[:, None]
        self.moments += rows.T @ rows
        self.slopes += slopes.T @ slopes
        self.worth.append(worth)

    @property
    def covariance(self) -> np.ndarray:
        moments = self.moments.astype(np.float64) / self.moments[-1, -1]
        return moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1])


def measure_curvature(model: Model, outputs: Sequence[Output], batches: Iterable[Batch]) -> dict[Sublayer, Curvature]:
    """Return the curvature of each sublayer that has units, from one backward pass a batch."""
    model, hidden = model.frozen(), model.shape.hidden_size
    seen: dict[Sublayer, tuple[Tensor, Tensor]] = {}
    found: dict[Sublayer, Curvature] = {}

    def note(place: Sublayer, _: object, given: tuple[Tensor], result: Tensor) -> None:
        result.retain_grads()
        seen[place] = given[0], result

    for place in sublayers(model.shape):
        if size := place.count(model.shape) * place.unit_size(model.shape):
            found[place] = Curvature(np.zeros((size + 1, size + 1), np.float32), np.zeros((hidden, hidden), np.float32))
            # These hooks are on our own copy, and go with it.
            place.projection(model.encoder.layers[place.layer]).register_forward_post_hook(
                functools.partial(note, place)
            )
    random = np.random.default_rng(0)
    with evaluation_mode(model.network):
        for batch in batches if found else ():
            real = batch.inputs["attention_mask"] > 0
            total = paddle.zeros([])
            for output, logits in zip(outputs, model.forward(batch.inputs), strict=True):
                total = total + (logits * paddle.to_tensor(_probe(output, logits.numpy(), real, random))).sum()
            total.backward()
            for place, (units, result) in seen.items():
                found[place].add(units.numpy(), result.grad.numpy())
    return found


def _probe(output: Output, logits: np.ndarray, real: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return a random direction whose covariance is the Fisher information of the softened answers."""
    signs = random.choice(np.array([-1, 1], np.float32), logits.shape)
    if output.kind == "regression":
        return signs
    if output.kind == "multi_label":
        return signs / (2 * np.cosh(np.clip(logits / TEMPERATURE, -60, 60) / 2))
    if output.kind == "position":
        logits = np.where(real, logits, -np.inf)
    odds = np.exp((logits - logits.max(axis=-1, keepdims=True)) / TEMPERATURE)
    chances = odds / odds.sum(axis=-1, keepdims=True)
    spread = np.sqrt(chances) * signs
    direction = spread - chances * spread.sum(axis=-1, keepdims=True)
    return (direction * real[..., None] if output.kind == "token" else direction).astype(np.float32)
