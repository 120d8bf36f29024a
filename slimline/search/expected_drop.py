"""What the models tried so far say about new data.

A dev score has luck in it, and the luckiest of many models would break the floor on other text. Their divergence
from the original has far less. So one line through all of them turns a divergence into an expected drop.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from slimline.evaluation.scorer import Evaluation, Scorer

CAUTION = 0.5
"""How many standard errors are added to each measured drop."""

FAR = 3  # times the drop that is allowed; a line no longer holds so far out
_EXACT = 1e-14  # a divergence that is only the noise of float arithmetic


@dataclass(frozen=True)
class Observation:
    """How far one model is from the original on dev."""

    divergence: float
    drop: float
    doubt: float  # the standard error of the drop


def sight(
    scorer: Scorer, original: Evaluation, found: Evaluation, divergence: float, rows: int, seed: int
) -> Observation:
    drop, one_row = original.score - found.score, 100 / rows
    if interval := scorer.resampled_drops(original, found, seed):
        doubt = (interval[1] - interval[0]) / 3.92
    else:  # the user's own score has no rows to resample; about three answers change for each that is lost
        doubt = math.sqrt(3 * abs(drop) * one_row)
    return Observation(divergence if divergence > _EXACT else 0.0, drop, max(doubt, one_row))


def points_per_divergence(observations: Sequence[Observation], allowed: float = math.inf) -> float:
    """Return the line's slope. A model that loses far more than is `allowed` may steepen it, but not flatten it."""
    return max(_slope(observations), _slope([s for s in observations if s.drop <= FAR * max(allowed, 1)]))


def _slope(observations: Sequence[Observation]) -> float:
    """The models' luck is much the same, so their doubts do not average out."""
    weighed = [
        (math.sqrt(observation.divergence), observation) for observation in observations if observation.divergence
    ]
    if not weighed:
        return 0.0
    drop, doubt = (sum(weight * getattr(s, name) for weight, s in weighed) for name in ("drop", "doubt"))
    return (max(drop, 0) + CAUTION * doubt) / sum(weight * s.divergence for weight, s in weighed)
