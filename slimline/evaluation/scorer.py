"""Scoring any runtime's model on one split, and the uncertainty of a difference in score."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from compression_core.batches import Logits, Runner, Signature, length
from compression_core.errors import InputError
from compression_core.options import Options
from compression_core.task import Answer, Evaluator, Feature, Row, Split
from slimline.data.joining import can_join, run_joined, runs_of
from slimline.data.task_data import TaskData
from slimline.evaluation.rescaling import Rescalings, rescaled

RESAMPLES = 1000
CLASS_RESAMPLES, CLEARLY = 200, 0.9  # a class's loss is clear if this share of the resamples shows one
UNSEEN_ROWS = 3  # the rule of three: what no row of n shows may still hold for 3 in n, at 95%
JOINED_TOKENS = 16_000
BATCH_TOKENS = 800  # a larger batch overflows the cache, and runs a quarter slower


@dataclass(frozen=True)
class Evaluation:
    """How one model did on one split."""

    score: float
    scores: dict[str, float]
    logits: Logits = field(repr=False)
    answers: list[Answer] = field(repr=False)  # the decoded predictions
    tallies: np.ndarray | None = field(repr=False)  # None where the user's own function gave the score
    unlabelled: Evaluation | None = field(default=None, repr=False)  # the same model, on held-out training text
    index: Logits | None = field(default=None, repr=False)  # of the split's corpus, if this model made it


class Scorer:
    """Scores against the labels or, without any, against the first model that it is shown.

    That model also makes the index of any corpus. Later ones encode the corpus only if the evaluator `encodes_corpus`.
    """

    evaluator: Any = None
    references: list[Answer] | None = None
    corpus: Sequence[Row] = ()
    index: Logits | None = None
    _passages: Sequence[Feature] = ()

    def __init__(self, evaluator: Evaluator, signature: Signature, split: Split, metric: str) -> None:
        self.evaluator, self.signature, self.metric = evaluator, signature, metric
        self.rows, self.labelled, self.source = split.take(), split.labelled, split.source
        self.features = evaluator.encode(self.rows)
        self.references = evaluator.references(self.rows) if split.labelled else None
        if split.corpus:
            self.corpus, first = split.corpus, len(self.rows)
            self._passages = [replace(f, example=first + f.example) for f in evaluator.encode(split.corpus)]
            self.features += self._passages if self.encodes_corpus else []

    @classmethod
    def of(cls, data: TaskData) -> Scorer:
        """Return the scorer of a task's dev rows."""
        return cls(data.task.evaluator, data.signature, data.task.splits.dev, data.metric)

    @property
    def compared(self) -> list[Feature]:
        """The features whose logits an evaluation holds."""
        return self.features

    @property
    def mean_length(self) -> float:
        return sum(map(length, self.features)) / len(self.features)

    @property
    def batch_size(self) -> int:
        """The one that scores the fastest, for a model whose results do not depend on it."""
        return max(round(BATCH_TOKENS / self.mean_length), 1)

    def __call__(self, runner: Runner, batch_size: int) -> Evaluation:
        logits = self.signature.run(runner, self.features, batch_size)
        if not self.corpus or self.index is not None:
            return self._evaluation(logits)
        size = max(BATCH_TOKENS * len(self._passages) // sum(map(length, self._passages)), 1)
        self.index = logits[len(self.rows) :] or self.signature.run(runner, self._passages, size)
        return replace(self._evaluation(logits), index=self.index)

    def follow(self, other: Scorer) -> None:
        """Score against the same first model as a scorer of the same split does."""
        self.references, self.index = other.references, other.index

    @property
    def floors(self) -> tuple[str, ...]:
        """The metrics that the floor holds for."""
        return self.metric, *getattr(self.evaluator, "floor_metrics", ())

    def worst_drop(self, original: Evaluation, found: Evaluation) -> float:
        others = (original.scores[metric] - found.scores[metric] for metric in self.floors[1:])
        return max([original.score - found.score, *others])

    def share_of_first_run(self, times: float) -> float:
        """Return the tokens that a later model reads for so many `times` the rows, over those that the first read."""
        own = sum(map(length, self.features[: -len(self._passages)] if self.encodes_corpus else self.features))
        passages = sum(map(length, self._passages))
        return (own * times + passages * self.encodes_corpus) / (own + passages)

    @property
    def encodes_corpus(self) -> bool:
        return bool(self.corpus and self.evaluator.encodes_corpus)

    def predictions(self, rows: Sequence[Row], features: Sequence[Feature], logits: Logits) -> list[Answer]:
        """Return the answers that are scored. A corpus's logits may follow those of the rows."""
        if self.corpus:
            return self.evaluator.search(logits[: len(rows)], self.corpus, self.index, logits[len(rows) :])
        return self.evaluator.decode(rows, features, logits)

    def rescaled(self, evaluation: Evaluation, rescalings: Rescalings, runner: Runner | None) -> Evaluation:
        """Return the evaluation once its logits are rescaled. A user's own function needs the model's `runner`."""
        return self._evaluation([rescaled(outputs, rescalings) for outputs in evaluation.logits])

    def on_joined_rows(self, max_length: int, seed: int) -> Scorer | None:
        """Return a scorer of a sample of the same rows that runs them joined, if they can be."""
        if not can_join(self.signature.outputs, self.features):
            return None
        windows = np.bincount([feature.example for feature in self.features])
        runs = [run for run in runs_of((f for f in self.features if windows[f.example] == 1), max_length) if run[1:]]
        order = np.random.default_rng(seed).permutation(len(runs))
        fits = np.cumsum([sum(map(length, runs[index])) for index in order]) <= max(JOINED_TOKENS, 2 * max_length)
        return _JoinedScorer(self, [runs[index] for index in order[fits]]) if runs else None

    def _evaluation(self, logits: Logits) -> Evaluation:
        predictions = self.predictions(self.rows, self.features, logits)
        if self.references is None:
            self.references = predictions
        tallies = self.evaluator.tally(predictions, self.references)
        scores = {name: float(value) for name, value in self.evaluator.scores(tallies).items()}
        return Evaluation(scores[self.metric], scores, logits, predictions, tallies)

    def support(self, evaluation: Evaluation) -> int:
        """Return how many rows the metric rests on."""
        return int(getattr(self.evaluator, "support", len)(np.asarray(evaluation.tallies)))

    def check_support(self, original: Evaluation) -> None:
        """Stop where the metric could show no loss."""
        if not self.support(original):
            raise InputError(
                f"no row of {self.source} counts towards {self.metric}; add some, or choose another --metric"
            )

    def agreement(self, predictions: list[Answer], others: list[Answer]) -> float:
        """Return the score of one model's predictions when another's count as right."""
        return float(self.evaluator.scores(self.evaluator.tally(predictions, others))[self.metric])

    def notes(self, original: Evaluation, found: Evaluation) -> list[str]:
        """Return what the evaluator has to say of a model, beyond its score."""
        if not hasattr(self.evaluator, "notes"):
            return []
        agreement = self.evaluator.scores(self.evaluator.tally(found.answers, original.answers))
        return self.evaluator.notes(original, found, agreement)

    def drop_interval(self, original: Evaluation, candidate: Evaluation, seed: int) -> tuple[float, float] | None:
        """Return a 95% interval for the points lost. A paired bootstrap alone is too narrow if few rows changed."""
        if original.tallies is None or candidate.tallies is None:
            return None
        scores, pairs = self.evaluator.scores, _resampled(original.tallies, candidate.tallies, RESAMPLES, seed)
        drops = [scores(a)[self.metric] - scores(b)[self.metric] for a, b in pairs]
        low, high = np.nanpercentile(drops, [2.5, 97.5]).tolist()
        drop, unseen = original.score - candidate.score, 100 * min(UNSEEN_ROWS / max(self.support(original), 1), 1)
        return max(min(low, drop - unseen), min(original.score - 100, drop)), max(high, drop + unseen)

    def class_changes(self, original: Evaluation, candidate: Evaluation) -> list[dict[str, Any]]:
        """Return both models' scores for each class, where the task has any."""
        by_class: Any = getattr(self.evaluator, "class_scores", lambda _: {})
        before, after = by_class(original.tallies), by_class(candidate.tallies)
        return [{"label": label, "original": score, "best": after[label]} for label, score in before.items()]

    def lost_classes(self, before: np.ndarray | None, after: np.ndarray | None, options: Options) -> tuple[str, ...]:
        """Return the classes that lose more than `max_class_drop` of their score between two tallies, and not by luck.

        Any class may lose as many points as the whole score may.
        """
        if before is None or after is None or not (by_class := getattr(self.evaluator, "class_scores", None)):
            return ()
        left, share, points = by_class(after), options.max_class_drop, options.max_metric_drop
        lost = [name for name, score in by_class(before).items() if score - left[name] > max(share * score, points)]
        pairs = [(by_class(a), by_class(b)) for a, b in _resampled(before, after, CLASS_RESAMPLES * bool(lost), 0)]
        return tuple(name for name in lost if np.mean([a.get(name, 0) > b.get(name, 0) for a, b in pairs]) >= CLEARLY)


class _JoinedScorer(Scorer):
    """Runs each run of features as one row, and scores its parts as the rows that they were."""

    def __init__(self, scorer: Scorer, runs: list[list[Feature]]) -> None:
        self.evaluator, self.signature, self.metric = scorer.evaluator, scorer.signature, scorer.metric
        self._runs = runs
        features = [feature for run in runs for feature in run]
        self.rows = [scorer.rows[feature.example] for feature in features]
        self.features = [replace(feature, example=index) for index, feature in enumerate(features)]
        self.references = self.evaluator.references(self.rows) if scorer.labelled else None

    def __call__(self, runner: Runner, batch_size: int) -> Evaluation:
        return self._evaluation(run_joined(self.signature, runner, self._runs))


def _resampled(first: np.ndarray, second: np.ndarray, count: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    random = np.random.default_rng(seed)
    for _ in range(count):
        rows = random.integers(len(first), size=len(first))
        yield first[rows], second[rows]
