"""A model's drop in score on new data: an estimate, and an upper confidence bound that the floor is tested against.

On labels alone the test is weak, since only the rows whose prediction changed count, and whether those few were right
before is mostly luck. So, as in prediction-powered inference, the drop is first taken against imputed labels, which are
sampled from the original's calibrated logits. The real labels then correct it, by as much as their noise allows.
That takes a model to be no better than its original. One that ranks may be far better, and if the labels
alone show it clearly, their own bound counts.
"""

from __future__ import annotations

import bisect
import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from compression_core.outputs import Rows
from compression_core.task import Answer
from slimline.evaluation.scorer import Evaluation, Scorer

Z = 1.28  # a one-sided 90% bound
LABELS_Z = 1.96  # 97.5%, for the test on labels alone, so that having two tests costs the bound little
# The prior on the true drop, set by simulation on four pools (docs/results.md). Both are shares of the disagreement.
PRIOR_SHIFT = 0.1  # of its mean, from the imputed drop towards the worst case, in which every change is for the worse
PRIOR_SPREAD = 0.15  # its standard deviation
UNSEEN_CHANGE_COST = 0.8  # of a row, that each change of a kind which the rows did not show would cost
NOISE_SCALES = (0.0, *np.geomspace(0.002, 4, 63))  # of the noise that samples labels, as a share of the logits' spread
SAMPLED_ROWS, LEAST_SAMPLES, MOST_SAMPLES = 30_000, 12, 48  # sets of imputed labels: enough to average their noise out
GROUPS = 32  # of rows, which the jackknife leaves out in turn
MOST_ROWS = 50_000


@dataclass(frozen=True)
class Drop:
    """What a model loses, in points of the score. The defaults are those of the original itself."""

    rows: int = 1  # with the unlabelled ones
    divergence: float = 0.0
    disagreement: float = 0.0  # the drop if the original's predictions were the labels
    imputed: float = 0.0
    imputed_variance: float = 0.0
    correction: float = 0.0  # the drop on the real labels, less the imputed one on the same rows
    correction_variance: float = 0.0
    label_variance: float = math.inf  # of the drop on the real labels
    on_labels: float = 0.0

    @property
    def expected(self) -> float:
        return min(self._posterior(1)[0], self.bound)

    @property
    def bound(self) -> float:
        on_labels = self.on_labels + _margin(LABELS_Z, self.label_variance, 100 / self.rows)
        return min(self._posterior(1)[1], max(on_labels, 0))

    def growth_needed(self, allowed: float) -> float | None:
        """Return how many times as many rows should bring the bound within `allowed`, or None if too many."""
        factors = (factor for factor in np.geomspace(1.25, 1000, 40) if factor * self.rows <= MOST_ROWS)
        return next((float(f) for f in factors if self._posterior(f, self.expected)[1] <= allowed), None)

    def _posterior(self, growth: float, mean: float | None = None) -> tuple[float, float]:
        """Return the mean and the upper bound, with `growth` times the rows."""
        one_row = 100 * min(1 / (growth * self.rows), self.divergence)  # a model this close changes few, seen or not
        shift = PRIOR_SHIFT * max(self.disagreement - self.imputed, 0)
        prior, noise = (PRIOR_SPREAD * (self.disagreement + one_row)) ** 2, self.correction_variance / growth
        weight = prior / (prior + noise) if noise else 1.0
        if mean is None:
            mean = max(self.imputed + shift + weight * (self.correction - shift), 0)
        return mean, mean + _margin(Z, self.imputed_variance / growth + weight * noise, one_row)

    def with_unlabelled(self, other: Drop) -> Drop:
        """Return the drop, narrowed by the `other` on unlabelled rows. A lower divergence there is made up for."""
        rows = self.rows + other.rows
        ours, theirs = self.rows / rows, other.rows / rows * max(self.divergence / max(other.divergence, 1e-14), 1)
        return replace(
            self,
            rows=rows,
            disagreement=ours * self.disagreement + theirs * other.disagreement,
            imputed=ours * self.imputed + theirs * other.imputed,
            imputed_variance=ours**2 * self.imputed_variance + theirs**2 * other.imputed_variance,
        )


def _margin(z: float, variance: float, one_row: float) -> float:
    """Return Wilson's margin, which allows for rare events. One row is worth `one_row` points."""
    unseen = z * UNSEEN_CHANGE_COST * one_row / 2
    return z * (unseen + math.sqrt(variance + unseen**2))


def drop_between(
    original: np.ndarray, found: np.ndarray, rows: int, divergence: float, *, may_gain: bool = False
) -> Drop:
    """Return the drop between two models' scores, as `DropEstimator.jackknife` gives them.

    For a model that `may_gain` on its original, the bound from the labels alone counts too.
    """
    real, disagreement, imputed = np.nan_to_num(original - found).T

    def variance(values: np.ndarray) -> float:
        return float(values[1:].var() * (len(values) - 2)) if len(values) > 1 else 0.0

    return Drop(
        rows,
        divergence,
        disagreement=float(disagreement[0]),
        imputed=float(imputed[0]),
        imputed_variance=variance(imputed),
        correction=float(real[0] - imputed[0]),
        correction_variance=variance(real - imputed),
        label_variance=variance(real) if may_gain else math.inf,
        on_labels=float(real[0]),
    )


class DropEstimator:
    """Compares models with one original, on a scorer's rows."""

    def __init__(self, scorer: Scorer, original: Evaluation, seed: int, scale: float | None = None) -> None:
        """Rows without labels may take the `scale` of the noise from labelled ones of the same source."""
        self.scorer, self.original, self.seed, self._given_scale = scorer, original, seed, scale
        self._references: dict[tuple[float, int], tuple[list[Answer], np.ndarray]] = {}

    def __call__(self, found: Evaluation, divergence: float) -> Drop:
        """Return the drop of a model whose outputs have that `divergence` from the original's."""
        if found.tallies is None:  # the user's own score; about three predictions change for each that is lost
            drop, rows = self.original.score - found.score, len(self.scorer.features)
            variance = max(3 * abs(drop), 100 * divergence) * 100 / rows
            return Drop(rows, divergence, max(drop, 0), drop, variance)
        rows, tallies = max(self.scorer.support(self.original), 1), self.tallies(found)
        drops = (
            drop_between(own, self.jackknife(tallies, name), rows, divergence, may_gain=self._is_ranking)
            for name, own in self._own.items()
        )
        return max(drops, key=lambda drop: drop.bound)

    def tallies(self, found: Evaluation, scale: float | None = None) -> np.ndarray:
        """Return a model's tallies [rows, sets of labels, ...]: real, the original's predictions, then imputed."""
        assert found.tallies is not None
        scale = self.scale if scale is None else scale
        sets = [self._imputed(0.0, 0), *(self._imputed(scale, sample) for sample in range(self._samples))]
        tallies = np.stack([found.tallies, *(own for _, own in sets)], axis=1)
        changed = list(range(len(tallies))) if self._is_ranking else self._changed_rows(found)
        for index, (references, _) in enumerate(sets if changed else (), 1):
            pairs = ([side[row] for row in changed] for side in (found.answers, references))
            tallies[changed, index] = self.scorer.evaluator.tally(*pairs)
        return tallies

    def _changed_rows(self, found: Evaluation) -> list[int]:
        differs = self.scorer.evaluator.tally(found.answers, self.original.answers) != self._imputed(0.0, 0)[1]
        return np.flatnonzero(differs.reshape(len(differs), -1).any(axis=1)).tolist()

    def jackknife(self, tallies: np.ndarray, metric: str | None = None) -> np.ndarray:
        """Return the scores on those three kinds of labels: on all the rows, and then without each group of them."""
        groups = np.arange(len(tallies)) % GROUPS
        parts = (tallies[groups != group] for group in range(-1, min(GROUPS, len(tallies)) * (len(tallies) > 1)))
        kinds = ((part[:, 0], part[:, 1], part[:, 2:].reshape(-1, *part.shape[2:])) for part in parts)
        return np.array([[self._score(kind, metric) for kind in each] for each in kinds])

    def calibrate(self, rows: np.ndarray | slice = slice(None)) -> float:
        """Return the scale of noise at which the original scores on imputed labels as it does on the real ones."""
        real = self._score(np.asarray(self.original.tallies)[rows])

        def is_too_noisy(scale: float) -> bool:
            samples = [self._imputed(scale, sample)[1][rows] for sample in range(self._samples // 4)]
            return self._score(np.concatenate(samples)) < real

        return NOISE_SCALES[bisect.bisect_left(NOISE_SCALES, True, 1, key=is_too_noisy) - 1]

    @functools.cached_property
    def scale(self) -> float:
        """Without labels the score is agreement with the original, whose own predictions are then the truth."""
        return self.calibrate() if self.scorer.labelled else self._given_scale or 0.0

    @functools.cached_property
    def _own(self) -> dict[str, np.ndarray]:
        return {metric: self.jackknife(self.tallies(self.original), metric) for metric in self.scorer.floors}

    @property
    def _is_ranking(self) -> bool:
        """Judgements are not shaped as rankings are, so such an evaluator samples them itself."""
        return self.scorer.labelled and hasattr(self.scorer.evaluator, "sample_references")

    @functools.cached_property
    def _calibrated(self) -> list[Rows]:
        by_output = zip(self.scorer.signature.outputs, zip(*self.original.logits, strict=True), strict=True)
        return [output.kind.calibrated(rows) for output, rows in by_output]

    @property
    def _samples(self) -> int:
        wanted = int(np.clip(SAMPLED_ROWS // len(self.scorer.rows), LEAST_SAMPLES, MOST_SAMPLES))
        return wanted if self.scorer.labelled or self._given_scale else 1

    def _imputed(self, scale: float, sample: int) -> tuple[list[Answer], np.ndarray]:
        """Return one set of references, and the original's own tallies on it."""
        if (scale, sample) not in self._references:
            scorer, answers, random = self.scorer, self.original.answers, np.random.default_rng([self.seed, sample])
            if self._is_ranking:
                references = scorer.evaluator.sample_references(answers, scorer.references, scale, random)
            else:
                references = self._decoded(scale, random) if scale else answers
            self._references[scale, sample] = references, scorer.evaluator.tally(answers, references)
        return self._references[scale, sample]

    def _decoded(self, scale: float, random: np.random.Generator) -> list[Answer]:
        """Return the answers for the original's logits with logistic noise."""
        columns = []
        for parts in self._calibrated:
            flat = np.concatenate([part.ravel() for part in parts])
            flat += scale * flat.std() * random.logistic(size=len(flat))
            pieces = np.split(flat, np.cumsum([part.size for part in parts[:-1]], dtype=int))
            columns.append([piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)])
        return self.scorer.predictions(self.scorer.rows, self.scorer.features, [*zip(*columns, strict=True)])

    def _score(self, tallies: np.ndarray, metric: str | None = None) -> float:
        return float(self.scorer.evaluator.scores(tallies)[metric or self.scorer.metric])
