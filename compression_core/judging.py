"""Scoring any runtime's model on one split, and the uncertainty of a difference in score."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from compression_core.batches import Logits, Runner, Signature, length
from compression_core.task import Answer, Evaluator, Split

RESAMPLES = 1000


@dataclass(frozen=True)
class Verdict:
    """How one model did on one split."""

    score: float
    scores: dict[str, float]
    logits: Logits = field(repr=False)
    answers: list[Answer] = field(repr=False)
    tallies: np.ndarray | None = field(repr=False)  # None where the user's own function gave the score


class Judge:
    """Scores against the labels or, without any, against the first model that it is shown."""

    references: list[Answer] | None = None

    def __init__(self, evaluator: Evaluator, signature: Signature, split: Split, metric: str) -> None:
        self.evaluator, self.signature, self.metric = evaluator, signature, metric
        self.rows = split.take()
        self.features = evaluator.encode(self.rows)
        self.references = evaluator.references(self.rows) if split.labelled else None

    @property
    def mean_length(self) -> float:
        return sum(map(length, self.features)) / len(self.features)

    def __call__(self, runner: Runner, batch_size: int) -> Verdict:
        logits = self.signature.run(runner, self.features, batch_size)
        answers = self.evaluator.decode(self.rows, self.features, logits)
        if self.references is None:
            self.references = answers
        tallies = self.evaluator.tally(answers, self.references)
        scores = {name: float(value) for name, value in self.evaluator.scores(tallies).items()}
        return Verdict(scores[self.metric], scores, logits, answers, tallies)

    def agreement(self, answers: list[Answer], others: list[Answer]) -> float:
        """Return the score of one model's answers when another's count as right."""
        return float(self.evaluator.scores(self.evaluator.tally(answers, others))[self.metric])

    def drop_interval(self, original: Verdict, candidate: Verdict, seed: int) -> tuple[float, float] | None:
        """Return a 95% interval for the points lost, by resampling the same examples for both models."""
        if original.tallies is None or candidate.tallies is None:
            return None
        random, count = np.random.default_rng(seed), len(original.tallies)
        drops = []
        for _ in range(RESAMPLES):
            rows = random.integers(count, size=count)
            before, after = (self.evaluator.scores(t[rows]) for t in (original.tallies, candidate.tallies))
            drops.append(before[self.metric] - after[self.metric])
        low, high = np.nanpercentile(drops, [2.5, 97.5])
        return float(low), float(high)
