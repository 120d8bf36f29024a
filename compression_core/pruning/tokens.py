"""Which tokens the later layers need, and the linear gates that tell them from the rest."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from math import ceil

import numpy as np
import paddle

from compression_core.batches import Signature, length
from compression_core.models.model import Model, hooked
from compression_core.models.packing import Packing
from compression_core.pruning.algebra import Gram, with_ones
from compression_core.pruning.curvature import chances_of
from compression_core.pruning.lesson import Page
from compression_core.pruning.sublayers import Sublayer
from compression_core.task import Feature, Output

SHARES = np.geomspace(1, 0.1, 25)
"""The shares of the tokens that a gate may keep."""

MOST_GATES = 5
COUNTED_TOKENS = 1500
STAKE_WEIGHT = 0.5  # of a token's own answer, beside what it gives to the others
MARKER_NEED = 10.0
RIDGE = 300.0
NEWTON_STEPS = 5
LOSS_OF_A_TOKEN, LOSS_OF_A_STAKE = 2.0, 8.0
EVEN_MASS = 0.05  # the share of an FFN's harm that is taken to fall on all tokens alike, whatever their slopes


class Needs:
    """How much a model needs each token of some pages, in two ways.

    A token's *stake* is the error in its own answer if the filler stood in its place: for a tag, the chance that it is
    not the commonest; for a position, the chance that it is the one. Its *slope* is the gradient at its state.
    """

    def __init__(self, model: Model, outputs: Sequence[Output], pages: Sequence[Page]) -> None:
        self.model, self.pages = model, pages
        self.stakes = [np.zeros(len(page.embedded)) for page in pages]
        for index, output in enumerate(outputs):
            for stakes, found in zip(self.stakes, _stakes(output, index, pages), strict=False):
                stakes += found
        self._mean_stake = np.concatenate(self.stakes).mean() + 1e-12
        # Idle heads rest their attention on markers such as [SEP]. No gradient shows what losing one would do.
        ids = [page.batch.inputs["input_ids"][page.batch.real] for page in pages]
        markers = ids[0][[0, pages[0].batch.lengths[0] - 1]]
        self._markers = [np.isin(part, markers) for part in ids]

    def layers(self) -> list[int]:
        """Return the layers that may have a gate. After one layer, too little of a token has reached the others."""
        end = self.model.shape.first_only_from(self.model.head.reads == "first")
        spaced = {round(end * n / (MOST_GATES + 1)) for n in range(1, MOST_GATES + 1)}
        return sorted((spaced - {0, 1, end}) | {*self.model.shape.gates})

    def at(self, layer: int) -> list[np.ndarray]:
        """Return, for each page, the need of each real token on its way into `layer`. The mean is about 1."""
        slopes = self._slopes(layer)
        for values, page in zip(slopes, self.pages, strict=True):  # or a few doubtful sequences would decide it all
            lengths = page.batch.lengths
            values /= np.repeat(np.add.reduceat(values, page.batch.starts) / lengths, lengths) ** 0.5 + 1e-20
        mean = np.concatenate(slopes).mean() + 1e-20
        return [
            np.where(marks, MARKER_NEED, slope / mean + STAKE_WEIGHT * stakes / self._mean_stake)
            for slope, stakes, marks in zip(slopes, self.stakes, self._markers, strict=True)
        ]

    def harms(self, layer: int) -> np.ndarray:
        """Return the harm, in a ladder's units, of a gate before `layer` that keeps each of `SHARES`."""
        place, slopes = Sublayer(layer - 1, attends=False), self._slopes(layer)
        stakes = np.concatenate(self.stakes)
        if stakes.any():  # the filler's own answer is not certain either
            stakes = np.maximum(stakes - min(np.median(stakes[stakes > 0]), 0.1), 0)
        spread = np.vstack([page.taught[place].sums for page in self.pages[::4]]).astype(np.float32).var(axis=0)
        each = LOSS_OF_A_TOKEN * np.median(spread) * np.concatenate(slopes) ** 2 + LOSS_OF_A_STAKE * stakes**2
        each[np.concatenate(self._markers)] += each.sum() / len(each) * MARKER_NEED
        return self._passed_over(place, each)

    def masses(self, layer: int) -> np.ndarray:
        """Return how much of the harm of cutting a layer's FFN falls on the tokens that a fork picks, for `SHARES`."""
        each = np.concatenate(self._slopes(layer + 1)) ** 2 + 1e-30
        borne = 1 - self._passed_over(Sublayer(layer, attends=True), each) / each.sum()
        return (1 - EVEN_MASS) * borne + EVEN_MASS * SHARES

    def _passed_over(self, place: Sublayer, each: np.ndarray) -> np.ndarray:
        """Return the sum of `each` over the tokens that a gate after `place` leaves, when it picks each of `SHARES`.

        Each half of the pages is judged by a gate that was fitted to the other.
        """
        needs, states = self.at(place.layer + 1), self._states(place)
        origins = [page.taught[place].origins for page in self.pages]
        scores = [np.full(len(page.embedded), -np.inf) for page in self.pages]
        halves = [range(start, len(states), 2) for start in (0, 1)] if len(states) > 1 else [range(1)] * 2
        for fitted, judged in (halves, halves[::-1]):
            gate = fit_gate(
                np.vstack([states[i] for i in fitted]), np.concatenate([needs[i][origins[i]] for i in fitted])
            )
            for i in judged:
                scores[i][origins[i]] = states[i] @ gate[:-1] + gate[-1]
        lost = np.r_[0, np.cumsum(each[np.argsort(np.concatenate(scores))])]
        return lost[np.round((1 - SHARES) * len(each)).astype(int)]

    def filler(self, survivors: Sequence[np.ndarray]) -> np.ndarray | None:
        """Return the output that best stands for the tokens that are read but do not survive, if there are any."""
        place, rows, weights = Sublayer(len(self.model.shape.heads) - 1, attends=False), [], []
        for page, states, stakes, alive in zip(self.pages, self._states(place), self.stakes, survivors, strict=True):
            origins = page.taught[place].origins
            gone = ~np.isin(origins, alive) & (stakes[origins] > 0)
            rows.append(states[gone])
            weights.append(np.sqrt(stakes[origins][gone]))  # tilted so that its chance is about the mean of theirs
        if not len(tilt := np.concatenate(weights)):
            return None
        return np.average(np.vstack(rows), 0, np.minimum(tilt, np.quantile(tilt, 0.9))).astype(np.float32)

    def _slopes(self, layer: int) -> list[np.ndarray]:
        found = [np.zeros(len(page.embedded)) for page in self.pages]
        for values, page in zip(found, self.pages, strict=True):
            taught = page.taught[Sublayer(layer - 1, attends=False)]
            values[taught.origins] = taught.slopes
        return found

    def _states(self, place: Sublayer) -> list[np.ndarray]:
        """Return what leaves a sublayer, for each page."""
        encoder = self.model.encoder
        last = encoder.norm if place == Sublayer(len(encoder.layers) - 1, attends=False) else None
        with paddle.no_grad():
            sums = (paddle.to_tensor(page.taught[place].sums).astype("float32") for page in self.pages)
            states = (place.finish(encoder.layers[place.layer], total) for total in sums)
            return [(last(state) if last else state).numpy() for state in states]


def token_shares(model: Model, signature: Signature, features: Sequence[Feature]) -> list[list[float]]:
    """Return the shares of the tokens that each layer gets, and that each wide branch does, on some of `features`."""
    layers = range(len(model.shape.heads))
    packings, counts, wide = list[Packing](), np.zeros(len(layers) + 1), np.zeros(len(layers))

    def count(layer: int, _: paddle.Tensor, picked: paddle.Tensor) -> None:
        wide[layer] += picked.numpy().sum()

    hooks = {f"layers.{layer}.fork": functools.partial(count, layer) for layer in layers if model.shape.fork_at(layer)}
    sample = features[:: ceil(sum(map(length, features)) / COUNTED_TOKENS)]
    with hooked(model.encoder, hooks), model.stack_arguments(packings=packings):
        for _, batch in signature.sorted_batches(sample, 16):
            model(batch.inputs)
            counts += [len(packing.rows) for packing in packings]
    return (np.stack([counts[1:], wide]) / counts[0]).round(2).tolist()


def _stakes(output: Output, index: int, pages: Sequence[Page]) -> list[np.ndarray]:
    if not output.per_position:
        return []
    chances = [chances_of(output, page.logits[index], page.batch) for page in pages]
    if output.kind == "token":
        usual = np.vstack([part[page.batch.read] for part, page in zip(chances, pages, strict=True)]).sum(0).argmax()
        chances = [1 - part[..., usual] for part in chances]
    return [(part * page.batch.read)[page.batch.real] for part, page in zip(chances, pages, strict=True)]


def fit_gate(states: np.ndarray, needs: np.ndarray) -> np.ndarray:
    """Return the weights, then the bias, of a score whose exponential predicts each state's need.

    This is logistic regression between the tokens weighed by their needs and the tokens as they are.
    """
    centre, spread = states.mean(axis=0), states.std(axis=0) + 1e-6
    rows = with_ones((states - centre) / spread)
    ridge, weights = np.r_[np.full(len(centre), RIDGE), 1e-3], np.zeros(rows.shape[1])
    for _ in range(NEWTON_STEPS):
        chances = (1 + np.tanh(rows @ weights.astype(np.float32) / 2)) / 2
        gram = Gram(rows.shape[1])
        gram.add(rows, (needs + 1) * chances * (1 - chances))
        slope = (needs - (needs + 1) * chances).astype(np.float32) @ rows - ridge * weights
        weights += np.linalg.solve(gram.total() + np.diag(ridge), slope)
    scaled = weights[:-1] / spread
    return np.r_[scaled, weights[-1] - scaled @ centre].astype(np.float32)
