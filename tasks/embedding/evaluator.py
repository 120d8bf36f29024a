"""Texts to features, and the vectors of queries and passages to rankings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from tokenizers import Tokenizer

from compression_core.retrieval.metrics import RankingEvaluator, ranked
from compression_core.task import Answer, Feature, Row

Logits = Sequence[Sequence[np.ndarray]]

REINDEXED = "reindexed_"  # before a metric, where the passages have the model's own vectors too
LEAST_OVERLAP = 90  # per cent of its top ten; a model that keeps fewer owes its score to this corpus
_AT_ONCE = 500


class Evaluator(RankingEvaluator):
    """A row, whether a query or a passage, has a `text` and its `prompt`."""

    def __init__(self, settings: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(settings)
        self._similarity, self.encodes_corpus = settings["similarity_fn_name"], settings["encode"] == "both"
        if self.encodes_corpus:
            self.rankings = {"": "ranking", REINDEXED: f"{REINDEXED}ranking"}
            self.floor_metrics = (REINDEXED + self.metric,)
        self._tokenizer = tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.enable_truncation(settings["max_seq_length"], direction=settings["truncation_side"])

    def encode(self, rows: Sequence[Row]) -> list[Feature]:
        features: list[Feature] = []
        for start in range(0, len(rows), _AT_ONCE):  # encodings are far larger than the ids that are kept
            some = rows[start : start + _AT_ONCE]
            for row, encoding in zip(
                some, self._tokenizer.encode_batch([r["prompt"] + r["text"] for r in some]), strict=True
            ):
                features.append(Feature(len(features), {"input_ids": encoding.ids}, row.get("targets", {})))
        return features

    def decode(self, rows: Sequence[Row], features: Sequence[Feature], logits: Logits) -> list[Answer]:
        return [{"embedding": outputs[0].tolist()} for outputs in logits]

    def search(self, queries: Logits, corpus: Sequence[Row], index: Logits, own_index: Logits) -> list[Answer]:
        """Return each query's best passages in the original's `index` and, if there is one, in the model's own."""
        ids, answers = [row["id"] for row in corpus], [dict[str, Any]() for _ in queries]
        order = sorted(range(len(ids)), key=ids.__getitem__, reverse=True)  # in which ties are broken
        for key, vectors in zip(self.rankings.values(), (index, own_index or index), strict=False):
            passages = self._matrix(vectors)[order]
            for start in range(0, len(queries), _AT_ONCE):
                scores = self._similarities(self._matrix(queries[start : start + _AT_ONCE]), passages)
                for answer, row in zip(answers[start:], scores, strict=False):
                    best = np.argsort(-row, kind="stable")[: self.depth]
                    answer[key] = ranked([ids[order[place]] for place in best], row[best].tolist())
        return [{"top": next(iter(answer["ranking"]))} | answer for answer in answers]

    def notes(self, original: Any, found: Any, agreement: Mapping[str, float]) -> list[str]:
        index = "These scores are for its queries against the original's index"
        if self.encodes_corpus:
            own = found.scores[REINDEXED + self.metric]
            index += f". With its own vectors for the passages too, its {self.metric} is {own:.2f}."
        else:
            index += "; it is not for encoding passages."
        remedy = "encode those with this model" if self.encodes_corpus else "check it again as the corpus grows"
        warning = f"It may find later passages far less well by the original's vectors, so {remedy}."
        later = [warning] * (agreement["recall@10"] < LEAST_OVERLAP)
        return [*super().notes(original, found, agreement), index, *later]

    def _matrix(self, logits: Logits) -> np.ndarray:
        vectors = np.array([outputs[0] for outputs in logits], np.float32)
        return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12 if self._similarity == "cosine" else 1)

    def _similarities(self, queries: np.ndarray, passages: np.ndarray) -> np.ndarray:
        if self._similarity in ("cosine", "dot"):
            return queries @ passages.T
        return -cdist(queries, passages, self._similarity.replace("manhattan", "cityblock"))
