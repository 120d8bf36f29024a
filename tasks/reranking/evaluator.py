"""A query and its candidates to pairs, and their logits to a ranking."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from compression_core.errors import InputError
from compression_core.retrieval.metrics import RankingEvaluator, ranked
from compression_core.task import Answer, Feature, Row

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Sigmoid": lambda logits: 0.5 + 0.5 * np.tanh(logits / 2),
    "Identity": np.asarray,
    "Tanh": np.tanh,
}


class Evaluator(RankingEvaluator):
    """A row has a `query` and its `candidates`, which are texts by id. A training list names its `positive`."""

    def __init__(self, settings: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(settings)
        self._activation, length = ACTIVATIONS[settings["score_activation"]], settings["max_seq_length"]
        if length < (least := tokenizer.num_special_tokens_to_add(True) + 2):
            raise InputError(f"--max_seq_length {length} leaves no room for the texts; give at least {least}")
        self._tokenizer = tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.enable_truncation(length, strategy="longest_first", direction=settings["truncation_side"])

    def encode(self, rows: Sequence[Row]) -> list[Feature]:
        """Return a feature for each candidate."""
        features = []
        for index, row in enumerate(rows):
            encodings = self._tokenizer.encode_batch([(row["query"], text) for text in row["candidates"].values()])
            for id_, encoding in zip(row["candidates"], encodings, strict=True):
                targets = {"is_relevant": id_ == row["positive"]} if "positive" in row else {}
                features.append(
                    Feature(index, {"input_ids": encoding.ids, "token_type_ids": encoding.type_ids}, targets)
                )
        return features

    def decode(
        self, rows: Sequence[Row], features: Sequence[Feature], logits: Sequence[Sequence[np.ndarray]]
    ) -> list[Answer]:
        """Return the best candidate and its score, every score in the given order, and the logits in ranked order."""
        values, start, answers = np.array([outputs[0] for outputs in logits], np.float64).ravel(), 0, []
        for row in rows:
            own, start = values[start : start + len(row["candidates"])], start + len(row["candidates"])
            ranking, scores = ranked([*row["candidates"]], own.tolist()), self._activation(own).tolist()
            answers.append({"top": next(iter(ranking)), "score": max(scores), "scores": scores, "ranking": ranking})
        return answers
