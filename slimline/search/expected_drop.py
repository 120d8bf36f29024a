"""Estimating a model's drop in score on new data, from its divergence from the original.

A dev score is noisy, and the luckiest of many models would break the floor on other text. Divergence is far less
noisy. So a line through the origin is fitted to all the models so far, and turns divergence into an expected drop.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from slimline.evaluation.scorer import Evaluation, Scorer

MARGIN = 0.5
"""How many standard errors are added to each measured drop."""

OUTLIER = 3  # times the allowed drop; the line no longer holds so far out
_FLOAT_NOISE = 1e-14  # a divergence below this counts as none


@dataclass(frozen=True)
class Observation:
    """How far one model is from the original on dev."""

    divergence: float
    drop: float
    standard_error: float  # of the drop


def observe(
    scorer: Scorer, original: Evaluation, found: Evaluation, divergence: float, rows: int, seed: int
) -> Observation:
    """Return a model's drop with its bootstrap standard error, which is at least the worth of one row."""
    drop, one_row = original.score - found.score, 100 / rows
    if interval := scorer.resampled_drops(original, found, seed):
        standard_error = (interval[1] - interval[0]) / 3.92  # the width of a 95% interval
    else:  # the user's own score has no rows to resample; about three predictions change for each that is lost
        standard_error = math.sqrt(3 * abs(drop) * one_row)
    return Observation(divergence if divergence > _FLOAT_NOISE else 0.0, drop, max(standard_error, one_row))


def points_per_divergence(observations: Sequence[Observation], allowed: float = math.inf) -> float:
    """Return the line's slope. A model that loses far more than is `allowed` may steepen it, but not flatten it."""
    inliers = [each for each in observations if each.drop <= OUTLIER * max(allowed, 1)]
    return max(_slope(observations), _slope(inliers))


def _slope(observations: Sequence[Observation]) -> float:
    """All models are scored on the same rows, so their errors are correlated, and are added up and not averaged out."""
    drop = error = divergence = 0.0
    for each in observations:
        weight = math.sqrt(each.divergence)
        drop += weight * each.drop
        error += weight * each.standard_error
        divergence += weight * each.divergence
    return (max(drop, 0) + MARGIN * error) / divergence if divergence else 0.0
