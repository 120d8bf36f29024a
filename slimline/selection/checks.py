"""The checks that only the selected model gets: parity on whole dev rows, and its score on the test file."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from compression_core.batches import Runner, length
from compression_core.errors import CheckError
from compression_core.terminal import warn
from slimline.candidates.candidate import Candidate
from slimline.data.task_data import TaskData
from slimline.evaluation.logits import read_rows
from slimline.evaluation.rescaling import Rescalings, rescaled
from slimline.evaluation.scorer import Scorer
from slimline.export.parity import FLOAT_NOISE, Parity
from slimline.runtime.session import OnnxRunner
from slimline.storage.layout import BEST

SAMPLE_TOKENS, CHECKED_FEATURES = 3000, 8


def check_selected(
    data: TaskData, scorer: Scorer, parity: Parity, folder: Path, selected: Candidate, reference: Runner
) -> dict[str, Any]:
    """Return what the checks found, for the report, or raise if one fails.

    `reference` is its Paddle graph, which has been checked against the eager model and stands in for that.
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
    if selected.evaluation.tallies is None:  # the user's own score gives no predictions to compare
        return found
    predictions = [scorer.predictions(sample.take(), features, logits) for logits in (together, in_paddle)]
    return found | {"runtime_agreement": scorer.agreement(*predictions)}


def check_endings(data: TaskData, scorer: Scorer, served: Path, source: Path, rescalings: Rescalings) -> None:
    """Check that the graph in `best/` gives the logits that were scored: those of its `source`, rescaled."""
    features, outputs = scorer.features[:: math.ceil(len(scorer.features) / CHECKED_FEATURES)], data.task.outputs
    found, raw = (data.signature.run(OnnxRunner(p, data.options.thread_count), features, 8) for p in (served, source))
    expected = [rescaled(row, rescalings or (None,) * len(outputs)) for row in raw]
    for index, output in enumerate(outputs):
        ours, theirs = (np.concatenate(read_rows(logits, features, index, output)) for logits in (found, expected))
        if not np.allclose(ours, theirs, rtol=1e-2, atol=1e-2):
            raise CheckError(f"the last nodes of {BEST}/model.onnx change its {output.name}, so it was not written")


def score_test_file(
    folder: Path, original: Candidate, original_data: TaskData, best_data: TaskData | None
) -> dict[str, Any]:
    """Return the report's `test`: the scores of the original and, given its `best_data`, of the model in `best/`."""
    options, split = original_data.options, original_data.task.splits.test
    assert split is not None
    scorer = Scorer(original_data.task.evaluator, original_data.signature, split, original_data.metric)
    scorer.index = original.evaluation.index if split.corpus == original_data.task.splits.dev.corpus else None
    before = scorer(OnnxRunner(folder / original.path, options.thread_count), scorer.batch_size)
    result = {"rows": len(split), "labelled": split.labelled, "original": before.score}
    if best_data is None:
        return result
    if best_data is not original_data:  # the two have different tokenizers
        first, scorer = scorer, Scorer(best_data.task.evaluator, best_data.signature, split, best_data.metric)
        scorer.follow(first)
    after = scorer(OnnxRunner(folder / BEST / "model.onnx", options.thread_count), scorer.batch_size)
    drop, interval = before.score - after.score, scorer.drop_interval(before, after, options.seed)
    if (worst := scorer.worst_drop(before, after)) > options.max_metric_drop + 1e-9 and options.speed_target is None:
        warn(
            f"on {split.source} the selected model loses {worst:.2f} points, more than --max_metric_drop allows on dev"
        )
    return result | {"best": after.score, "drop": drop, "drop_interval": interval}
