"""Where the selected model differs from the original on dev: by class, and example by example."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from compression_core.task import Answer, Row
from slimline.evaluation.scorer import Evaluation, Scorer

MOST_EXAMPLES, MOST_CHARACTERS = 50, 1000
_UNSHOWN = ("score", "scores", "start", "end", "answers", "judgements", "ranking", "reindexed_ranking")
_NOT_INPUT = ("id", "label", "intent", "prompt")


def describe_changes(scorer: Scorer, original: Evaluation, selected: Evaluation) -> dict[str, Any] | None:
    """Return the report's `changes`, or None where the user's own score gives no predictions."""
    if original.tallies is None or selected.tallies is None or scorer.references is None:
        return None
    evaluator = scorer.evaluator
    same, found = (
        evaluator.tally(evaluation.answers, original.answers).astype(float) for evaluation in (original, selected)
    )
    distances = np.abs(found - same).reshape(len(found), -1).sum(axis=1)
    pairs = zip(original.answers, selected.answers, strict=True)
    differs = [_brief(ours) != _brief(theirs) for ours, theirs in pairs]  # a tally may move with a probability alone
    changed = [index for index in np.argsort(-distances, kind="stable") if distances[index] > 0 and differs[index]]
    return {
        "classes": scorer.class_changes(original, selected),
        "count": len(changed),
        "examples": [
            {
                "text": _texts(scorer.rows[index]),
                "reference": _brief(scorer.references[index]),
                "original": _brief(original.answers[index]),
                "best": _brief(selected.answers[index]),
            }
            for index in changed[:MOST_EXAMPLES]
        ],
    }


def _texts(row: Row) -> list[str]:
    texts = [value for name, value in row.items() if isinstance(value, str) and name not in _NOT_INPUT]
    return [text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]}…" for text in texts]


def _brief(prediction: Answer | Any, separator: str = "; ") -> str:
    """Return a prediction in words, without its probabilities and offsets."""
    if isinstance(prediction, Mapping):
        return separator.join(_brief(value) for name, value in prediction.items() if name not in _UNSHOWN)
    if isinstance(prediction, list):
        return ", ".join(_brief(entry, ": ") for entry in prediction) or "(none)"
    return f"{prediction:.4g}" if isinstance(prediction, float) else str(prediction) or "(none)"
