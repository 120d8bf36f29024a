"""What a model did with some text, kept so that any number of its cuts can be refitted without running it again."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from compression_core.batches import Batch
from compression_core.models.model import Model, evaluation_mode, hooked
from compression_core.models.packing import Packing
from compression_core.models.shape import StackShape
from compression_core.pruning.sublayers import Sublayer, sublayers

_LARGEST = np.finfo(np.float16).max


@dataclass
class Taught:
    """One sublayer on one batch. Each array has a row for each token that it updated."""

    origins: np.ndarray  # which of the batch's real tokens those are, in rising order
    sums: np.ndarray  # its residual sum, in half precision
    slopes: np.ndarray | None = None  # the size of the gradient at that sum, if it has been measured


@dataclass(frozen=True)
class Page:
    """One batch."""

    batch: Batch
    embedded: np.ndarray
    taught: dict[Sublayer, Taught]
    logits: list[np.ndarray]


def most_tokens(shape: StackShape, size_bytes: float) -> int:
    """Return how many tokens' pages fit in so much memory."""
    return int(size_bytes / (4 * shape.hidden_size * (len(shape.heads) + 1)))


def tokens_in(pages: Iterable[Page], layer: int) -> int:
    return sum(len(page.taught[Sublayer(layer, attends=True)].origins) for page in pages)


def read_page(model: Model, batch: Batch) -> tuple[Page, tuple[Tensor, ...], dict[Sublayer, Tensor]]:
    """Run a batch. Return its page, and the logits and the residual sums with their gradients' graph."""
    sums: dict[Sublayer, Tensor] = {}
    states: list[Tensor] = []
    packings: list[Packing] = []

    def note(place: Sublayer, total: Tensor, _: Tensor) -> None:
        sums[place] = total

    hooks = {place.sum_name: functools.partial(note, place) for place in sublayers(model.shape)}
    with hooked(model.encoder, hooks), model.stack_arguments(record=states, packings=packings):
        logits = model.forward(batch.inputs)
    taught = {
        place: Taught(packings[place.layer + 1].origins_of(total), _halved(total)) for place, total in sums.items()
    }
    return Page(batch, states[0].numpy(), taught, [part.numpy() for part in logits]), logits, sums


def read_pages(model: Model, batches: Iterable[Batch]) -> list[Page]:
    with paddle.no_grad(), evaluation_mode(model.network):
        return [read_page(model, batch)[0] for batch in batches]


def _halved(values: Tensor) -> np.ndarray:
    return values.detach().clip(-_LARGEST, _LARGEST).astype("float16").numpy()
