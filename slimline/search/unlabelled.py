"""Training rows that are held out, so that they can narrow the doubt about each model's drop."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.stats import ks_2samp, mannwhitneyu

from compression_core.batches import length
from compression_core.outputs import margins
from compression_core.terminal import say
from slimline.candidates.store import CandidateStore
from slimline.data.task_data import TaskData
from slimline.evaluation.drop import DropEstimator
from slimline.evaluation.logits import read_rows
from slimline.evaluation.scorer import Evaluation, Scorer
from slimline.runtime.session import OnnxRunner

ENOUGH_ROWS = 1000  # with dev's; more would narrow the doubt little
TRAIN_SHARE, LEAST_ROWS = 1 / 3, 50
SIGNIFICANCE = 0.1


def hold_out(store: CandidateStore, most_rows: int) -> TaskData:
    """Give the store some training rows to judge on, and return the data without them.

    They must pass for dev's, in their lengths and in the original's confidence. Rows that it has learnt seldom do.
    """
    data, dev, original = store.data, store.scorer, store.original.evaluation
    train, seed = data.task.splits.train, data.options.seed
    count = min(ENOUGH_ROWS - len(data.task.splits.dev), int(TRAIN_SHARE * len(train)), most_rows)
    if count < LEAST_ROWS or original.tallies is None or store.uncut or not len(_margins(dev, original)):
        return data
    held, rest = (
        np.sort(part).tolist() for part in np.split(np.random.default_rng(seed).permutation(len(train)), [count])
    )
    scorer = Scorer(dev.evaluator, dev.signature, replace(train.subset(held), labelled=False), dev.metric)
    if ks_2samp(*([*map(length, each.features)] for each in (scorer, dev)), method="asymp").pvalue <= SIGNIFICANCE / 2:
        return data
    with store.stopwatch("scoring"):
        runner = OnnxRunner(store.folder.path / store.original.path, data.options.thread_count)
        found = scorer(runner, scorer.batch_size)
    if not mannwhitneyu(_margins(scorer, found), _margins(dev, original), alternative="greater").pvalue > SIGNIFICANCE:
        return data
    say(f"{count:,} training rows look like dev's to the original, and are held out to help judge each model")
    store.unlabelled = DropEstimator(scorer, found, seed, store.estimator.scale)
    return data.with_splits(train=train.subset(rest))


def _margins(scorer: Scorer, evaluation: Evaluation) -> np.ndarray:
    """Return the margin of each softmax in the first output."""
    output = scorer.signature.outputs[0]
    rows = read_rows(evaluation.logits, scorer.features, 0, output)
    return np.array([margins(row) for row in output.kind.choices(rows, rows)[0]])
