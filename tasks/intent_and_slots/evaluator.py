"""Utterances to features, logits to an intent and its slots, and those to scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from compression_core.data.chunks import TagSet, entities
from compression_core.data.words import WordAligner, best_per_word
from compression_core.task import IGNORED, Answer, Feature, Row


class Evaluator:
    """Made from the settings in `best/config.json` and the model's tokenizer."""

    metrics = ("mean_score", "intent_accuracy", "slot_f1", "sentence_accuracy")

    def __init__(self, settings: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self._intents = list(settings["intent_labels"])
        self._slots = TagSet(settings["slot_labels"])
        self._aligner = WordAligner(tokenizer, settings["max_seq_length"], settings.get("whole_texts", False))

    def encode(self, rows: Sequence[Row]) -> list[Feature]:
        features = []
        for window in self._aligner.windows(rows):
            row, targets = rows[window.example], dict[str, Any]()
            if "intent" in row:
                targets["intent_logits"] = IGNORED if row["intent"] is None else self._intents.index(row["intent"])
                targets["slot_logits"] = window.spread(self._slots.label_ids(self._aligner.gold_tags(row)))
            features.append(window.feature(targets))
        return features

    def decode(
        self, rows: Sequence[Row], features: Sequence[Feature], logits: Sequence[Sequence[np.ndarray]]
    ) -> list[Answer]:
        votes = np.zeros((len(rows), len(self._intents)))  # each window of a long utterance has a say
        for feature, (intent_logits, _) in zip(features, logits, strict=True):
            votes[feature.example] += intent_logits
        slots = best_per_word(features, [slot_logits for _, slot_logits in logits], len(rows))
        return [
            {"intent": self._intents[intent], "slots": self._slots.entities(row, ids)}
            for row, intent, ids in zip(rows, votes.argmax(axis=1), slots, strict=True)
        ]

    def references(self, rows: Sequence[Row]) -> list[Answer]:
        return [{"intent": row["intent"], "slots": entities(row, self._aligner.gold_tags(row))} for row in rows]

    def tally(self, answers: Sequence[Answer], references: Sequence[Answer]) -> np.ndarray:
        """Return for each utterance: whether its intent is right, whether all is, and its chunk counts."""
        pairs = list(zip(answers, references, strict=True))
        intent = np.array([ours["intent"] == theirs["intent"] for ours, theirs in pairs], dtype=bool)
        slots = np.array([ours["slots"] == theirs["slots"] for ours, theirs in pairs], dtype=bool)
        chunks = self._slots.count(*([answer["slots"] for answer in side] for side in (answers, references)))
        return np.column_stack([intent, intent & slots, chunks])

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        intent, sentence = (100 * tallies[:, :2].sum(axis=0) / max(len(tallies), 1)).tolist()
        slot_f1 = self._slots.scores(tallies[:, 2:])["f1"]
        return dict(zip(self.metrics, ((intent + slot_f1) / 2, intent, slot_f1, sentence), strict=True))

    def class_scores(self, tallies: np.ndarray) -> dict[str, float]:
        return self._slots.class_scores(tallies[:, 2:])
