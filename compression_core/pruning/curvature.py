"""What each sublayer's units share with each other, and how much its output matters, from unlabelled text."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import paddle
from paddle import Tensor
from scipy.special import softmax

from compression_core import team
from compression_core.batches import Batch
from compression_core.machine import release_memory
from compression_core.models.model import Model, evaluation_mode
from compression_core.models.packing import MASKED
from compression_core.pruning.algebra import Gram, with_ones
from compression_core.pruning.lesson import Page, read_page
from compression_core.pruning.sublayers import Sublayer, sublayers
from compression_core.task import Output

TEMPERATURE = 2.0
"""Softens the model's answers. A confident model would otherwise care about only a few doubtful examples."""


class Curvature:
    """A change δ to a sublayer's output moves the answers by about δ·`slopes`·δ, averaged over weighed tokens."""

    def __init__(self, units: int, hidden: int) -> None:
        self._moments = Gram(units + 1)  # of the units, with a constant 1 as the last
        self._slopes = Gram(hidden)

    def add(self, units: np.ndarray, slopes: np.ndarray, weights: np.ndarray) -> None:
        self._moments.add(with_ones(units), weights)
        self._slopes.add(slopes, np.ones(len(slopes)))

    @property
    def slopes(self) -> np.ndarray:
        return self._slopes.total()

    @property
    def covariance(self) -> np.ndarray:
        moments = self._moments.total()
        moments /= moments[-1, -1]
        return moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1])


def worth(slopes: np.ndarray) -> np.ndarray:
    """Return the weights of one batch's tokens, from the sizes of their gradients.

    A token's due weight is its squared slope, but then a handful would outweigh all the others.
    """
    return slopes + 0.05 * slopes.mean() + 1e-20


def measure_curvature(
    model: Model, outputs: Sequence[Output], batches: Iterable[Batch]
) -> tuple[dict[Sublayer, Curvature], list[Page]]:
    """Return the curvature of each sublayer that has units, and the pages, from one backward pass a batch."""
    model, shape = model.frozen(), model.shape
    model.encoder.first_only = model.head.reads == "first"
    units: dict[Sublayer, Tensor] = {}
    found: dict[Sublayer, Curvature] = {}

    def note(place: Sublayer, _: object, given: tuple[Tensor], __: Tensor) -> None:
        units[place] = given[0]

    for place in sublayers(shape):
        if size := place.count(shape) * place.unit_size(shape):
            found[place] = Curvature(size, shape.hidden_size)
            # These hooks are on our own copy, and go with it.
            place.projection(model.encoder.layers[place.layer]).register_forward_post_hook(
                functools.partial(note, place)
            )
    pages = []
    with evaluation_mode(model.network):
        for number, batch in team.my_share(enumerate(batches)):
            random = np.random.default_rng(number)
            page, logits, sums = read_page(model, batch)
            for total in sums.values():
                total.retain_grads()
            probes = (_probe(*pair, batch, random) for pair in zip(outputs, page.logits, strict=True))
            paddle.autograd.backward(list(logits), [*map(paddle.to_tensor, probes)])
            for place, total in sums.items():
                slopes = total.grad.numpy()
                page.taught[place].slopes = sizes = np.linalg.norm(slopes, axis=1)
                if place in found:
                    found[place].add(units.pop(place).numpy(), slopes, worth(sizes))
            pages.append(page)
            del logits, sums  # before the next batch's are made
            release_memory()
    return found, pages


def chances_of(output: Output, logits: np.ndarray, batch: Batch) -> np.ndarray:
    """Return the softened answers of an output that chooses between labels or positions."""
    return softmax((np.where(batch.read, logits, MASKED) if output.kind == "position" else logits) / TEMPERATURE, -1)


def _probe(output: Output, logits: np.ndarray, batch: Batch, random: np.random.Generator) -> np.ndarray:
    """Return a random direction whose covariance is the Fisher information of the softened answers."""
    signs = random.choice(np.array([-1, 1], np.float32), logits.shape)
    if output.kind == "regression":
        return signs
    if output.kind == "multi_label":
        return signs / (2 * np.cosh(np.clip(logits / TEMPERATURE, -60, 60) / 2))
    chances = chances_of(output, logits, batch)
    spread = np.sqrt(chances) * signs
    direction = spread - chances * spread.sum(axis=-1, keepdims=True)
    return (direction * batch.read[..., None] if output.kind == "token" else direction).astype(np.float32)
