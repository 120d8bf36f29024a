"""How many dev and test rows `auto` has time to score. It scores every model on all that it takes.

Where no cascade or label makes training pay, more rows gain more than it does, since they narrow the bound on each
model's drop. Such a dev sample is drawn larger, and cut to size once the model has been timed.
"""

from __future__ import annotations

import timeit

from compression_core.batches import Runner, length
from compression_core.models.encoder_config import EncoderConfig
from compression_core.task import Feature, Split
from compression_core.terminal import say
from slimline.data.task_data import TaskData

# For scoring the original once. Rows of many features are so few that more of them gain more than training does.
BUDGET_SHARE, MANY_FEATURES_SHARE = 0.1, 0.17
TIMED_SHARE = 0.25  # the same, where the model is timed
MOST_GROWTH, ENOUGH_ROWS = 5, 10_000  # the most rows that it may then get: times the usual sample's, and in all
LEAST_FEATURES, LEAST_ROWS = 300, 50
_SAMPLED_ROWS, _TIMED_TOKENS = 200, 800


def within_the_budget(data: TaskData, config: EncoderConfig, fine_tunes: bool) -> tuple[TaskData, bool]:
    """Return the data with a sample of dev and of test, if they are too large, and whether timing is to cut dev's."""
    task, options, scored, is_timed = data.task, data.options, {}, False
    if options.max_eval_samples or not (options.compresses and "auto" in options.stages):
        return data, False
    training_pays = task.can_route or task.students or task.splits.supervised
    may_time = not (training_pays or fine_tunes or options.prune_embeddings)  # those two score dev before the search
    for name, split in ("dev", task.splits.dev), ("test", task.splits.test):
        if split is None or len(split) <= LEAST_ROWS:
            continue
        features, rows = _sampled_features(data, split)
        each = len(features) // rows
        tokens = options.tokens_within(MANY_FEATURES_SHARE if each > 1 else BUDGET_SHARE, config.weights)
        size = max(_rounded(tokens * rows / sum(map(length, features))), LEAST_FEATURES // each, LEAST_ROWS)
        if timed := may_time and name == "dev" and each == 1 and size < min(len(split), ENOUGH_ROWS):
            size, is_timed = min(MOST_GROWTH * size, ENOUGH_ROWS), True
        if size < len(split):
            say(
                f"--time_budget {options.time_budget} has time to score {'at most ' * timed}{size:,} of the "
                f"{len(split):,} {name} rows, so a random sample is taken; --max_eval_samples sets another size."
            )
            scored[name] = split.sample(size, options.seed)
    return data.with_splits(**scored), is_timed


def affordable_rows(data: TaskData, model: Runner) -> int:
    """Time the model on a batch of dev, and return how many rows there is time for."""
    features, rows = _sampled_features(data, data.task.splits.dev)
    ordered, tokens = sorted(features, key=length), sum(map(length, features))
    batch = data.signature.collate(ordered[len(ordered) // 2 :][: max(_TIMED_TOKENS * rows // tokens, 1)])
    seconds = min(timeit.repeat(lambda: model(batch.inputs), number=1, repeat=3)) * tokens / batch.real.sum()
    return max(_rounded(TIMED_SHARE * data.options.budget_seconds * rows / seconds), LEAST_FEATURES)


def with_dev_rows(data: TaskData, size: int) -> TaskData:
    if size < len(dev := data.task.splits.dev):
        say(f"At this machine's pace there is time to score {size:,} of those {len(dev):,} dev rows.")
    return data.with_splits(dev=dev.sample(size, data.options.seed))


def _sampled_features(data: TaskData, split: Split) -> tuple[list[Feature], int]:
    rows = split.sample(_SAMPLED_ROWS, data.options.seed).take()
    return data.task.evaluator.encode(rows), len(rows)


def _rounded(rows: float) -> int:
    return int(rows) - int(rows) % (100 if rows > LEAST_FEATURES else 10)
