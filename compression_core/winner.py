"""The checks that are too slow for every candidate, and that the winner gets before it is handed over."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compression_core.batches import Runner, length
from compression_core.candidates import Candidate
from compression_core.export.parity import FLOAT_NOISE, Parity
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.serving.runtime import OnnxRunner

SAMPLE_TOKENS = 3000


def check_winner(
    job: Job, judge: Judge, parity: Parity, folder: Path, winner: Candidate, reference: Runner
) -> dict[str, Any]:
    """Return what the checks found, for the report, or raise if one fails.

    `reference` is the winner's Paddle graph. That has been checked against the eager model, and stands in for it.
    """
    options, signature = job.options, job.signature
    served = OnnxRunner(folder / winner.path, options.thread_count)

    # Whole dev rows, which are longer and more varied than the three small batches.
    dev = job.task.splits.dev
    sample = dev.sample(max(4, SAMPLE_TOKENS * len(dev) // sum(map(length, judge.features))), options.seed)
    features = job.task.evaluator.encode(sample.take())
    in_paddle, together, alone = (signature.run(r, features, n) for r, n in ((reference, 8), (served, 8), (served, 1)))
    noise = winner.rounding_noise or FLOAT_NOISE
    parity.compare(f"{winner.name} on dev rows", together, in_paddle, noise)
    found = {"batch_effect": parity.compare(f"{winner.name} at batch 1", alone, together, noise)}
    if winner.verdict.tallies is None:  # the user's own score gives no answers to compare
        return found
    answers = [job.task.evaluator.decode(sample.take(), features, logits) for logits in (together, in_paddle)]
    return found | {"runtime_agreement": judge.agreement(*answers)}
