"""Temperature scaling of the early stages on dev, and the expected drop from early exits at each threshold.

Only a few rows change their prediction by exiting early, and whether those few were right before is mostly luck. So
they are scored against labels sampled from an ensemble of the models, which is fitted to all of dev. Where the real
labels show a larger drop than that, they count for half, since the ensemble may be wrong.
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
from slimline.candidates.route import by_exit, exit_stages, row_confidences
from slimline.evaluation.scorer import Evaluation, Scorer

THRESHOLDS = 50
MARGIN = 1.28  # the standard errors that are added to a drop: a one-sided 90% bound
_TEMPERATURES = 0.25, 20.0  # on a dev set that a stage gets all right, the best would be 0
_SAMPLED_ROWS = 60_000


@dataclass(frozen=True)
class OperatingPoint:
    """What one confidence threshold does on dev."""

    threshold: float
    exits: np.ndarray  # the stage at which each dev feature exits
    expected_drop: float  # a cautious estimate of the points that the early exits lose on new data


def log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(-log_softmax(logits.astype(np.float64), axis=1)[np.arange(len(labels)), labels].mean())


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the divisor that makes the logits' probabilities fit how often they are right."""
    found = minimize_scalar(lambda log: log_loss(logits / math.exp(log), labels), bounds=np.log(_TEMPERATURES))
    return round(math.exp(found.x), 4)


class Sweep:
    """`points` runs from the threshold 1, at which no row exits early, down to one at which all exit at once.

    A classifier makes one *prediction* for each feature, and a tagger one for each position that is read.
    """

    def __init__(
        self,
        scorer: Scorer,
        original: Evaluation,
        early: Sequence[Evaluation],
        seed: int,
        ignored_ids: tuple[int, ...] = (),
    ) -> None:
        self.scorer, self.early, self.ignored_ids = scorer, early, ignored_ids
        features, output = scorer.features, scorer.signature.outputs[0]
        # For each feature, the positions that have a prediction and, if dev has labels, a label.
        self._read = [read_positions(f) if output.per_position else np.ones(1, bool) for f in features]
        if labelled := all(output.name in feature.targets for feature in features):
            targets = [np.atleast_1d(feature.targets[output.name]) for feature in features]
            self._read = [read & (target != IGNORED) for read, target in zip(self._read, targets, strict=True)]
        self.feature_of = np.repeat(np.arange(len(features)), [read.sum() for read in self._read])  # by prediction
        _, self._first_features = np.unique([feature.example for feature in features], return_index=True)  # of each row
        logits = [*map(self.logits_of, (*early, original))]
        self.labels = np.concatenate(targets)[np.concatenate(self._read)] if labelled else logits[-1].argmax(axis=1)

        self.temperatures = (*(fit_temperature(part, self.labels) for part in logits[:-1]), 1.0)
        ids = [feature.inputs["input_ids"] for feature in features]
        self.confidences = [
            row_confidences([row for (row,) in evaluation.logits], ids, temperature, ignored_ids)
            for evaluation, temperature in zip(early, self.temperatures, strict=False)
        ]

        # For each model, the features on which it disagrees with the original.
        differing = (part.argmax(axis=1) != logits[-1].argmax(axis=1) for part in logits)
        self._changes = [np.bincount(self.feature_of, part, len(features)) > 0 for part in differing]
        self._points_per_change = 100 / len(features)  # of the score
        if output.per_position and self._changes[0].any():  # the fewer the entities, the more each counts
            disagreement = 100 - scorer.agreement(early[0].answers, original.answers)
            self._points_per_change = disagreement / self._changes[0].sum()

        # For the real labels and then for each sample of them, every model's tallies.
        references = self._sampled_references(original, logits, seed) if labelled else [original.answers]
        references = [scorer.references or original.answers, *references]
        self._tallies = [
            [scorer.evaluator.tally(v.answers, expected) for v in (*early, original)] for expected in references
        ]
        self.points: list[OperatingPoint] = []
        for threshold in self._thresholds():
            self.points.append(self.at(threshold))

    def logits_of(self, evaluation: Evaluation) -> np.ndarray:
        """Return the logits of every prediction, as a matrix."""
        return np.vstack([row for (row,) in evaluation.logits])[np.concatenate(self._read)]

    def at(self, threshold: float) -> OperatingPoint:
        """A lower threshold never has a lower expected drop, so that a run of lucky rows cannot favour it."""
        exits = exit_stages(self.confidences, threshold)
        rows = self._by_row(exits)
        measured, *sampled = (self._score(parts[-1]) - self._score(by_exit(parts, rows)) for parts in self._tallies)
        smoothed = max(sum(sampled) / len(sampled), 0)
        drop, changed = max(smoothed, (smoothed + measured) / 2), by_exit(self._changes, exits).sum()
        uncertain_rows = max(math.sqrt(changed) / 2, (exits < len(self.early)).mean())
        standard_error = math.hypot(drop / math.sqrt(max(changed, 1)), self._points_per_change * uncertain_rows)
        at_higher = (point.expected_drop for point in self.points if point.threshold > threshold)
        return OperatingPoint(threshold, exits, max([drop + MARGIN * standard_error, *at_higher]))

    def tallies(self, point: OperatingPoint, last: Evaluation) -> np.ndarray:
        """Return the tallies on dev when `last` takes the rows that are left."""
        return by_exit(
            [np.asarray(evaluation.tallies) for evaluation in (*self.early, last)], self._by_row(point.exits)
        )

    def score(self, point: OperatingPoint, last: Evaluation) -> float:
        return self._score(self.tallies(point, last))

    def _by_row(self, exits: np.ndarray) -> np.ndarray:
        """A long row has several features, and counts as exiting with its first. A short tail is overconfident."""
        return exits[self._first_features]

    def _score(self, tallies: np.ndarray) -> float:
        return float(self.scorer.evaluator.scores(tallies)[self.scorer.metric])

    def _thresholds(self) -> list[float]:
        """Return thresholds that let about equal numbers of rows go, each halfway between two rows' confidences."""
        values = np.sort(np.concatenate(self.confidences)).astype(np.float64)
        edges = np.r_[values[0] - 1e-3, (values[1:] + values[:-1]) / 2]
        chosen = edges[np.linspace(0, len(edges), THRESHOLDS, endpoint=False).astype(int)]
        return sorted({1.0, *(round(max(edge, 0), 6) for edge in chosen.tolist())}, reverse=True)

    def _sampled_references(self, original: Evaluation, logits: Sequence[np.ndarray], seed: int) -> list[list[dict]]:
        """Return several sets of references, sampled by the Gumbel-max trick from a weighted sum of the `logits`."""
        scorer, stacked = self.scorer, np.stack(logits, axis=-1).astype(np.float64)
        stacked /= np.maximum(stacked.std(axis=(0, 1)), 1e-9)
        start = np.full(len(logits), 0.5)
        fitted = minimize(
            lambda weights: log_loss(stacked @ weights, self.labels), start, bounds=[(0, 50)] * len(start)
        )
        ensemble, random = stacked @ fitted.x, np.random.default_rng(seed)
        flat, read = np.vstack([row for (row,) in original.logits]).astype(np.float64), np.concatenate(self._read)
        parts = np.split(flat, np.cumsum([*map(len, self._read)])[:-1])
        views = [(part.reshape(row.shape),) for part, (row,) in zip(parts, original.logits, strict=True)]
        references = []
        for _ in range(np.clip(_SAMPLED_ROWS // len(views), 8, 64)):
            flat[read] = ensemble + random.gumbel(size=ensemble.shape)
            references.append(scorer.evaluator.decode(scorer.rows, scorer.features, views))
        return references
