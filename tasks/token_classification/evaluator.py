"""Sentences to features, logits to entities, and entities to chunk F1."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from compression_core.data.chunks import TagSet, entities
from compression_core.data.label_metrics import LABEL_METRICS, label_metric
from compression_core.data.store import column_values
from compression_core.data.words import WordAligner, best_per_word
from compression_core.task import IGNORED, Answer, Feature, Row, Split


def tag_set(settings: Mapping[str, Any]) -> TagSet:
    """Return the model's tags, from `Task.settings` or `best/config.json`."""
    by_id = {int(index): label for index, label in settings["id2label"].items()}
    return TagSet([by_id[index] for index in sorted(by_id)], settings["tag_scheme"])


def _counts(tallies: np.ndarray) -> np.ndarray:
    """Return how often each type was found, was wanted, and was both."""
    return tallies.sum(axis=0).reshape(3, -1)[[1, 2, 0]]


class Evaluator:
    """Made from the settings in `best/config.json` and the model's tokenizer."""

    def __init__(self, settings: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self._tags = tag_set(settings)
        self._of_type = label_metric(settings.get("metric"), list(self._tags.types))
        others = [self._of_type.name] if self._of_type else LABEL_METRICS
        self.metrics = ("f1", "precision", "recall", "macro_f1", *others)
        self._aligner = WordAligner(tokenizer, settings["max_seq_length"], settings.get("whole_texts", False))

    def encode(self, rows: Sequence[Row]) -> list[Feature]:
        labels = [self._tags.label_ids(self._aligner.gold_tags(row)) if "tags" in row else None for row in rows]
        return [
            window.feature({} if (ids := labels[window.example]) is None else {"logits": window.spread(ids)})
            for window in self._aligner.windows(rows)
        ]

    def decode(
        self, rows: Sequence[Row], features: Sequence[Feature], logits: Sequence[Sequence[np.ndarray]]
    ) -> list[Answer]:
        labels = best_per_word(features, [outputs[0] for outputs in logits], len(rows))
        return [{"entities": self._tags.entities(row, ids)} for row, ids in zip(rows, labels, strict=True)]

    def references(self, rows: Sequence[Row]) -> list[Answer]:
        return [{"entities": entities(row, self._aligner.gold_tags(row))} for row in rows]

    def tally(self, answers: Sequence[Answer], references: Sequence[Answer]) -> np.ndarray:
        return self._tags.count(*([answer["entities"] for answer in side] for side in (answers, references)))

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        of_type = {self._of_type.name: self._of_type.score(*_counts(tallies))} if self._of_type else {}
        return self._tags.scores(tallies) | of_type

    def support(self, tallies: np.ndarray) -> int:
        """Return how many cases the chosen metric rests on."""
        return min(self._of_type.support(*_counts(tallies)), len(tallies)) if self._of_type else len(tallies)

    def class_scores(self, tallies: np.ndarray) -> dict[str, float]:
        return self._tags.class_scores(tallies)

    def label_counts(self, split: Split) -> dict[str, int]:
        """Return how many words have each of the model's labels."""
        sentences = column_values(split.rows, "tags") if split.labelled else ()
        counts = Counter(index for tags in sentences for index in self._tags.label_ids(tags))
        return {self._tags.labels[index]: counts[index] for index in sorted(counts) if index != IGNORED}
