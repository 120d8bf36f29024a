"""How many dev and test rows `auto` has time to score. It scores every model on all that it takes."""

from __future__ import annotations

from dataclasses import replace

from compression_core.batches import length
from compression_core.models.encoder_config import EncoderConfig
from compression_core.terminal import say
from slimline.data.task_data import TaskData

# For scoring the original once. Rows of many features are so few that more of them gain more than training does.
BUDGET_SHARE, MANY_FEATURES_SHARE = 0.1, 0.17
LEAST_FEATURES, LEAST_ROWS = 300, 50
_SAMPLED_ROWS = 200


def within_the_budget(data: TaskData, config: EncoderConfig) -> TaskData:
    """Return the data with a sample of dev and of test, where they are too large and the user has named no size."""
    options, splits = data.options, data.task.splits
    if options.max_eval_samples or not (options.compresses and "auto" in options.stages):
        return data
    scored = {}
    for name, split in ("dev", splits.dev), ("test", splits.test):
        if split is None or len(split) <= LEAST_ROWS:
            continue
        rows = split.sample(_SAMPLED_ROWS, options.seed).take()
        features = data.task.evaluator.encode(rows)
        each = len(features) // len(rows)
        tokens = options.tokens_within(MANY_FEATURES_SHARE if each > 1 else BUDGET_SHARE, config.weights)
        size, least = int(tokens * len(rows) / sum(map(length, features))), max(LEAST_FEATURES // each, LEAST_ROWS)
        size = max(size - size % (100 if size > LEAST_FEATURES else 10), least)
        if size < len(split):
            say(
                f"--time_budget {options.time_budget} has time to score {size:,} of the {len(split):,} {name} rows, "
                "so a random sample is taken; --max_eval_samples sets another size."
            )
            scored[name] = split.sample(size, options.seed)
    return replace(data, task=replace(data.task, splits=replace(splits, **scored)))
