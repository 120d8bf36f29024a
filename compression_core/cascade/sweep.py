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

from compression_core.cascade.routing import by_exit, confidence, exits
from compression_core.judging import Judge, Verdict

STEPS = 50
DOUBTS = 1.28  # the standard errors that are added to a risk: a one-sided 90% bound
_TEMPERATURES = 0.25, 20.0  # on a dev set that a stage gets all right, the best would be 0
_DRAWN_ROWS = 60_000


@dataclass(frozen=True)
class Point:
    """One threshold."""

    threshold: float
    places: np.ndarray  # the stage at which each dev row leaves
    risk: float  # a cautious estimate of the points that the early answers lose on new data, beside the original's


def matrix(verdict: Verdict) -> np.ndarray:
    return np.stack([outputs[0] for outputs in verdict.logits])


def log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(-log_softmax(logits.astype(np.float64), axis=1)[np.arange(len(labels)), labels].mean())


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the divisor that makes the logits' probabilities fit how often they are right."""
    found = minimize_scalar(lambda log: log_loss(logits / math.exp(log), labels), bounds=np.log(_TEMPERATURES))
    return round(math.exp(found.x), 4)


class Sweep:
    """`points` runs from the threshold 1, at which no row leaves early, down to one at which all leave at once."""

    def __init__(self, judge: Judge, original: Verdict, early: Sequence[Verdict], seed: int) -> None:
        self.judge, self.early, self.last_place = judge, early, len(early)
        logits, name = [*map(matrix, (*early, original))], judge.signature.outputs[0].name
        labelled = all(name in feature.targets for feature in judge.features)
        self.labels = np.array([f.targets[name] for f in judge.features]) if labelled else logits[-1].argmax(axis=1)
        self.temperatures = (*(fit_temperature(part, self.labels) for part in logits[:-1]), 1.0)
        self.confidences = [*map(confidence, logits[:-1], self.temperatures)]
        self._choices = [part.argmax(axis=1) for part in logits]
        truths = self._drawn_truths(logits, seed) if labelled else [original.answers]
        truths = [judge.references or original.answers, *truths]
        self._tallies = [[judge.evaluator.tally(v.answers, truth) for v in (*early, original)] for truth in truths]
        self.points: list[Point] = []
        for threshold in self._thresholds():
            self.points.append(self.at(threshold))

    def at(self, threshold: float) -> Point:
        """The risk never falls with the threshold, so that a run of lucky rows cannot carry the choice further."""
        places = exits(self.confidences, threshold)
        measured, *drawn = (self._score(parts[-1]) - self._score(by_exit(parts, places)) for parts in self._tallies)
        smooth = max(sum(drawn) / len(drawn), 0)
        drop, changed = max(smooth, (smooth + measured) / 2), by_exit(self._choices, places) != self._choices[-1]
        rows_in_doubt = max(math.sqrt(changed.sum()) / 2, (places < self.last_place).mean())
        doubt = math.hypot(drop / math.sqrt(max(changed.sum(), 1)), 100 * rows_in_doubt / len(places))
        risk = drop + DOUBTS * doubt
        return Point(threshold, places, max([risk, *(p.risk for p in self.points if p.threshold > threshold)]))

    def score(self, point: Point, last: Verdict) -> float:
        """Return the dev score when `last` takes the rows that are left."""
        tallies = [np.asarray(verdict.tallies) for verdict in (*self.early, last)]
        return self._score(by_exit(tallies, point.places))

    def _score(self, tallies: np.ndarray) -> float:
        return float(self.judge.evaluator.scores(tallies)[self.judge.metric])

    def _thresholds(self) -> list[float]:
        """Return thresholds that let about equal numbers of rows go, each halfway between two rows' confidences."""
        values = np.sort(np.concatenate(self.confidences)).astype(np.float64)
        edges = np.r_[values[0] - 1e-3, (values[1:] + values[:-1]) / 2]
        chosen = edges[np.linspace(0, len(edges), STEPS, endpoint=False).astype(int)]
        return sorted({1.0, *(round(max(edge, 0), 6) for edge in chosen.tolist())}, reverse=True)

    def _drawn_truths(self, logits: Sequence[np.ndarray], seed: int) -> list[list[dict]]:
        judge, stacked = self.judge, np.stack(logits, axis=-1).astype(np.float64)
        stacked /= np.maximum(stacked.std(axis=(0, 1)), 1e-9)
        start = np.full(len(logits), 0.5)
        fitted = minimize(
            lambda weights: log_loss(stacked @ weights, self.labels), start, bounds=[(0, 50)] * len(start)
        )
        blend, random = stacked @ fitted.x, np.random.default_rng(seed)
        draws = (blend + random.gumbel(size=blend.shape) for _ in range(np.clip(_DRAWN_ROWS // len(blend), 8, 64)))
        return [judge.evaluator.decode(judge.rows, judge.features, [(row,) for row in drawn]) for drawn in draws]
