"""Calibrating the early stages on dev, and what letting rows leave should cost at each threshold.

Only a few rows change their answer by leaving early, and whether those few were right before is mostly luck. So each
counts by the odds that it was: labels are drawn from a blend of the models' probabilities, fitted to all of dev.
Where the real labels show more harm than that, they count for half, since the blend may be wrong.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

from compression_core.batches import read_positions
from compression_core.task import IGNORED
from slimline.candidates.route import by_exit, exits, row_confidences
from slimline.evaluation.scorer import Evaluation, Scorer

STEPS = 50
DOUBTS = 1.28  # the standard errors that are added to a risk: a one-sided 90% bound
_TEMPERATURES = 0.25, 20.0  # on a dev set that a stage gets all right, the best would be 0
_DRAWN_ROWS = 60_000


@dataclass(frozen=True)
class Point:
    """One threshold."""

    threshold: float
    places: np.ndarray  # the stage at which each dev feature leaves
    risk: float  # a cautious estimate of the points that the early answers lose on new data, beside the original's


def log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(-log_softmax(logits.astype(np.float64), axis=1)[np.arange(len(labels)), labels].mean())


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the divisor that makes the logits' probabilities fit how often they are right."""
    found = minimize_scalar(lambda log: log_loss(logits / math.exp(log), labels), bounds=np.log(_TEMPERATURES))
    return round(math.exp(found.x), 4)


class Sweep:
    """`points` runs from the threshold 1, at which no row leaves early, down to one at which all leave at once.

    A *choice* is a classifier's row, or a position of a tagger's that its answer depends on.
    """

    def __init__(
        self, scorer: Scorer, original: Evaluation, early: Sequence[Evaluation], seed: int, unread: tuple[int, ...] = ()
    ) -> None:
        self.scorer, self.early, self.last_place, self.unread = scorer, early, len(early), unread
        features, output = scorer.features, scorer.signature.outputs[0]
        self._read = [read_positions(f) if output.per_position else np.ones(1, bool) for f in features]
        if labelled := all(output.name in feature.targets for feature in features):
            targets = [np.atleast_1d(feature.targets[output.name]) for feature in features]
            self._read = [read & (target != IGNORED) for read, target in zip(self._read, targets, strict=True)]
        self.owners = np.repeat(np.arange(len(features)), [read.sum() for read in self._read])  # of the choices
        _, self._firsts = np.unique([feature.example for feature in features], return_index=True)  # of each row
        logits = [*map(self.choices, (*early, original))]
        self.labels = np.concatenate(targets)[np.concatenate(self._read)] if labelled else logits[-1].argmax(axis=1)
        self.temperatures = (*(fit_temperature(part, self.labels) for part in logits[:-1]), 1.0)
        ids = [feature.inputs["input_ids"] for feature in features]
        self.confidences = [
            row_confidences([row for (row,) in evaluation.logits], ids, temperature, unread)
            for evaluation, temperature in zip(early, self.temperatures, strict=False)
        ]
        differing = (part.argmax(axis=1) != logits[-1].argmax(axis=1) for part in logits)
        self._changes = [np.bincount(self.owners, part, len(features)) > 0 for part in differing]
        self._worth = 100 / len(features)  # of one changed answer, in points
        if output.per_position and self._changes[0].any():  # the fewer the entities, the more each counts
            self._worth = (100 - scorer.agreement(early[0].answers, original.answers)) / self._changes[0].sum()
        truths = self._drawn_truths(original, logits, seed) if labelled else [original.answers]
        truths = [scorer.references or original.answers, *truths]
        self._tallies = [[scorer.evaluator.tally(v.answers, truth) for v in (*early, original)] for truth in truths]
        self.points: list[Point] = []
        for threshold in self._thresholds():
            self.points.append(self.at(threshold))

    def choices(self, evaluation: Evaluation) -> np.ndarray:
        """Return the logits of every choice, as a matrix."""
        return np.vstack([row for (row,) in evaluation.logits])[np.concatenate(self._read)]

    def at(self, threshold: float) -> Point:
        """The risk never falls with the threshold, so that a run of lucky rows cannot carry the choice further."""
        places = exits(self.confidences, threshold)
        rows = self._by_row(places)
        measured, *drawn = (self._score(parts[-1]) - self._score(by_exit(parts, rows)) for parts in self._tallies)
        smooth = max(sum(drawn) / len(drawn), 0)
        drop, changed = max(smooth, (smooth + measured) / 2), by_exit(self._changes, places)
        rows_in_doubt = max(math.sqrt(changed.sum()) / 2, (places < self.last_place).mean())
        doubt = math.hypot(drop / math.sqrt(max(changed.sum(), 1)), self._worth * rows_in_doubt)
        risk = drop + DOUBTS * doubt
        return Point(threshold, places, max([risk, *(p.risk for p in self.points if p.threshold > threshold)]))

    def tallies(self, point: Point, last: Evaluation) -> np.ndarray:
        """Return the tallies on dev when `last` takes the rows that are left."""
        return by_exit(
            [np.asarray(evaluation.tallies) for evaluation in (*self.early, last)], self._by_row(point.places)
        )

    def score(self, point: Point, last: Evaluation) -> float:
        return self._score(self.tallies(point, last))

    def _by_row(self, places: np.ndarray) -> np.ndarray:
        """A long row has several features, and counts as leaving with its first. A short tail is often far surer."""
        return places[self._firsts]

    def _score(self, tallies: np.ndarray) -> float:
        return float(self.scorer.evaluator.scores(tallies)[self.scorer.metric])

    def _thresholds(self) -> list[float]:
        """Return thresholds that let about equal numbers of rows go, each halfway between two rows' confidences."""
        values = np.sort(np.concatenate(self.confidences)).astype(np.float64)
        edges = np.r_[values[0] - 1e-3, (values[1:] + values[:-1]) / 2]
        chosen = edges[np.linspace(0, len(edges), STEPS, endpoint=False).astype(int)]
        return sorted({1.0, *(round(max(edge, 0), 6) for edge in chosen.tolist())}, reverse=True)

    def _drawn_truths(self, original: Evaluation, logits: Sequence[np.ndarray], seed: int) -> list[list[dict]]:
        scorer, stacked = self.scorer, np.stack(logits, axis=-1).astype(np.float64)
        stacked /= np.maximum(stacked.std(axis=(0, 1)), 1e-9)
        start = np.full(len(logits), 0.5)
        fitted = minimize(
            lambda weights: log_loss(stacked @ weights, self.labels), start, bounds=[(0, 50)] * len(start)
        )
        blend, random = stacked @ fitted.x, np.random.default_rng(seed)
        flat, read = np.vstack([row for (row,) in original.logits]).astype(np.float64), np.concatenate(self._read)
        parts = np.split(flat, np.cumsum([*map(len, self._read)])[:-1])
        views = [(part.reshape(row.shape),) for part, (row,) in zip(parts, original.logits, strict=True)]
        truths = []
        for _ in range(np.clip(_DRAWN_ROWS // len(views), 8, 64)):
            flat[read] = blend + random.gumbel(size=blend.shape)
            truths.append(scorer.evaluator.decode(scorer.rows, scorer.features, views))
        return truths
