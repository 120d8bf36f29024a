"""Warnings for the cases in which a score, or the floor under it, says less than it seems to."""

from __future__ import annotations

from compression_core.job import Job
from compression_core.terminal import warn

FEW_ROWS = 100


def warn_of_a_doubtful_baseline(job: Job, score: float, just_trained: bool) -> None:
    """Warn if the original's dev score, or the dev set itself, is a poor guard of quality."""
    dev, options = job.task.splits.dev, job.options
    chance = job.task.chance(dev).get(job.metric) if job.task.chance and dev.labelled else None
    if chance is not None and chance >= 100:
        warn(f"{dev.source} has one answer throughout, so a model that always gives it scores 100; add other examples")
    # A tenth of the way from a trivial guess to a perfect score is about what luck gives on a small dev set.
    elif chance is not None and score <= chance + (100 - chance) / 10:
        cause = (
            "train for longer, or at another --learning_rate"
            if just_trained
            else f"the labels in {dev.source} are probably mismatched with the model's"
        )
        warn(f"the original's {job.metric} is {score:.2f}, and chance gives {chance:.2f}; {cause}")
    if not options.compresses:
        return
    if 0 <= score <= options.max_metric_drop < 100:
        warn(f"the original scores {score:.2f} on {dev.source}, so any model is within the floor; use other dev data")
    if len(dev) < FEW_ROWS:
        warn(f"{len(dev)} dev rows cannot show a drop of a point or so; give several hundred before relying on best/")
