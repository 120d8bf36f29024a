"""The checks that are too slow for every candidate, and that the selected model gets before it is handed over."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compression_core.batches import Runner, length
from slimline.candidates.candidate import Candidate
from slimline.data.task_data import TaskData
from slimline.evaluation.scorer import Scorer
from slimline.export.parity import FLOAT_NOISE, Parity
from slimline.runtime.session import OnnxRunner

SAMPLE_TOKENS = 3000


def check_selected(
    data: TaskData, scorer: Scorer, parity: Parity, folder: Path, selected: Candidate, reference: Runner
) -> dict[str, Any]:
    """Return what the checks found, for the report, or raise if one fails.

    `reference` is the selected model's Paddle graph. That has been checked against the eager model, and stands in for it.
    """
    options, signature = data.options, data.signature
    served = OnnxRunner(folder / selected.path, options.thread_count)

    # Whole dev rows, which are longer and more varied than the three small batches.
    dev = data.task.splits.dev
    sample = dev.sample(max(4, SAMPLE_TOKENS * len(dev) // sum(map(length, scorer.features))), options.seed)
    features = data.task.evaluator.encode(sample.take())
    in_paddle, together, alone = (signature.run(r, features, n) for r, n in ((reference, 8), (served, 8), (served, 1)))
    noise = selected.rounding_noise or FLOAT_NOISE
    parity.compare(f"{selected.name} on dev rows", together, in_paddle, noise)
    found = {"batch_effect": parity.compare(f"{selected.name} at batch 1", alone, together, noise)}
    if selected.evaluation.tallies is None:  # the user's own score gives no answers to compare
        return found
    answers = [data.task.evaluator.decode(sample.take(), features, logits) for logits in (together, in_paddle)]
    return found | {"runtime_agreement": scorer.agreement(*answers)}
