"""Temperature scaling of the early stages on dev, and what a cascade of them would predict at each threshold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from compression_core.batches import read_positions
from compression_core.task import IGNORED
from slimline.candidates.route import by_exit, exit_stages, row_confidences
from slimline.candidates.store import CandidateStore
from slimline.evaluation.scorer import Evaluation, Scorer

THRESHOLDS = 50
_TEMPERATURES = 0.25, 20.0  # on a dev set that a stage gets all right, the best would be 0


def log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(-log_softmax(logits.astype(np.float64), axis=1)[np.arange(len(labels)), labels].mean())


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the divisor that makes the logits' probabilities fit how often they are right."""
    found = minimize_scalar(lambda log: log_loss(logits / math.exp(log), labels), bounds=np.log(_TEMPERATURES))
    return round(math.exp(found.x), 4)


def thresholds_between(confidences: Sequence[np.ndarray]) -> list[float]:
    """Return thresholds from 1 down that let about equal numbers of rows go, each halfway between two confidences."""
    values = np.sort(np.concatenate(confidences)).astype(np.float64)
    edges = np.r_[values[0] - 1e-3, (values[1:] + values[:-1]) / 2]
    chosen = edges[np.linspace(0, len(edges), THRESHOLDS, endpoint=False).astype(int)]
    return sorted({1.0, *(round(max(edge, 0), 6) for edge in chosen.tolist())}, reverse=True)


class Calibration:
    """Dev's labels, or else the original's predictions: one for each feature, or for each position that is read."""

    def __init__(self, scorer: Scorer, original: Evaluation) -> None:
        features, output = scorer.features, scorer.signature.outputs[0]
        self.read = np.concatenate([read_positions(f) if output.per_position else [True] for f in features])
        if all(output.name in feature.targets for feature in features):
            self._labels = np.concatenate([np.atleast_1d(feature.targets[output.name]) for feature in features])
        else:
            self._labels = np.vstack([row for (row,) in original.logits]).argmax(axis=1)

    def predictions(self, evaluation: Evaluation) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits of every prediction that has a label, as a matrix, and those labels."""
        counted = self.read & (self._labels != IGNORED)
        return np.vstack([row for (row,) in evaluation.logits])[counted], self._labels[counted]

    def temperature(self, evaluation: Evaluation) -> float:
        return fit_temperature(*self.predictions(evaluation))


@dataclass(frozen=True)
class Sweep:
    """Early stages with their temperatures. Any model may follow them as the last."""

    store: CandidateStore
    calibration: Calibration
    early: Sequence[Evaluation]
    temperatures: tuple[float, ...]  # the last stage's too, which is 1
    ignored_ids: tuple[int, ...] = ()

    @classmethod
    def of(cls, store: CandidateStore, early: Sequence[Evaluation]) -> Sweep:
        calibration = Calibration(store.scorer, store.original.evaluation)
        return cls(store, calibration, early, (*map(calibration.temperature, early), 1.0))

    @cached_property
    def confidences(self) -> list[np.ndarray]:
        return self._confidences(self.store.scorer, self.early)

    @cached_property
    def thresholds(self) -> list[float]:
        return thresholds_between(self.confidences)

    def exits(self, threshold: float) -> np.ndarray:
        """Return the stage at which each dev feature exits."""
        return exit_stages(self.confidences, threshold)

    def score(self, threshold: float, last: Evaluation) -> float:
        return routed(self.store.scorer, [*self.early, last], self.exits(threshold)).score

    def is_within_floor(self, threshold: float, last: Evaluation) -> bool:
        """Judge the cascade by the store's rule, without building it."""
        store, stages = self.store, [*self.early, last]
        found, allowed = routed(store.scorer, stages, self.exits(threshold)), store.options.max_metric_drop + 1e-9
        if store.estimator.original.score - found.score > allowed:
            return False
        if store.unlabelled and all(others := [stage.unlabelled for stage in stages if stage.unlabelled]):
            exits = exit_stages(self._confidences(store.unlabelled.scorer, others[:-1]), threshold)
            found = replace(found, unlabelled=routed(store.unlabelled.scorer, others, exits))
        return store.drop_of(found).bound <= allowed and not store.lost_classes(found.tallies)

    def _confidences(self, scorer: Scorer, stages: Sequence[Evaluation]) -> list[np.ndarray]:
        ids = [feature.inputs["input_ids"] for feature in scorer.features]
        return [
            row_confidences([row for (row,) in stage.logits], ids, temperature, self.ignored_ids)
            for stage, temperature in zip(stages, self.temperatures, strict=False)
        ]


def routed(scorer: Scorer, stages: Sequence[Evaluation], exits: np.ndarray) -> Evaluation:
    """A long row has several features, and counts as exiting with its first, since a short tail is overconfident."""
    by_row = exits[np.unique([feature.example for feature in scorer.features], return_index=True)[1]]
    tallies = by_exit([np.asarray(stage.tallies) for stage in stages], by_row)
    logits = [stages[stage].logits[index] for index, stage in enumerate(exits)]
    answers = [stages[stage].answers[index] for index, stage in enumerate(by_row)]
    return Evaluation(float(scorer.evaluator.scores(tallies)[scorer.metric]), {}, logits, answers, tallies)
