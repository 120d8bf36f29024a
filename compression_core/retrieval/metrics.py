"""Ranking metrics as `trec_eval` defines them, against judgements or against another model's rankings.

An answer has a `ranking`: each passage's score by its id, the best first. A reference has `judgements`, or a ranking.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from compression_core.task import Answer, Row

METRICS = ("ndcg@10", "mrr@10", "precision@1", "recall@10", "recall@100")
TOP = 10  # of another model's ranking, that count as relevant: the first by 10, and the last by 1


def ranked(ids: Sequence[str], scores: Iterable[float]) -> dict[str, float]:
    """Return the scores by id, the best first. As in `trec_eval`, the later id wins a tie."""
    return {id_: score for score, id_ in sorted(zip(scores, ids, strict=True), reverse=True)}


class RankingEvaluator:
    """The scoring half of an `Evaluator`. Its tallies are each query's own scores, so intervals are over queries."""

    rankings: Mapping[str, str] = {"": "ranking"}  # the keys of an answer's rankings, by the prefix of their metrics

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.metric = settings.get("metric") or METRICS[0]
        is_known = re.fullmatch(r"(ndcg|mrr|precision|recall)@[1-9]\d{0,3}", self.metric)
        self.metrics = tuple(dict.fromkeys((*METRICS, *[self.metric] * bool(is_known))))
        self._measures = [(kind, int(cutoff)) for kind, cutoff in (name.split("@") for name in self.metrics)]
        self.depth = max(cutoff for _, cutoff in self._measures)

    def references(self, rows: Sequence[Row]) -> list[Answer]:
        return [_reference(row["judgements"]) for row in rows]

    def tally(self, answers: Sequence[Answer], references: Sequence[Answer]) -> np.ndarray:
        rows = [
            [value for key in self.rankings.values() for value in self._of_query(answer[key], reference)]
            for answer, reference in zip(answers, references, strict=True)
        ]
        return np.array(rows).reshape(len(rows), len(self.rankings) * len(self.metrics))

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        names = [prefix + metric for prefix in self.rankings for metric in self.metrics]
        return dict(zip(names, (100 * tallies.mean(axis=0)).tolist(), strict=True))

    def support(self, tallies: np.ndarray) -> int:
        """Return how many right-or-wrong cases the queries are worth. From first to third costs one half its nDCG."""
        return len(tallies) * (2 if self.metric.startswith("ndcg") else 1)

    def sample_references(
        self, answers: Sequence[Answer], references: Sequence[Answer], scale: float, random: np.random.Generator
    ) -> list[Answer]:
        """Return judgements that move those of each query's ranked passages to others, drawn by their scores."""
        spread, sampled = np.std([score for answer in answers for score in answer["ranking"].values()]), []
        for answer, reference in zip(answers, references, strict=True):
            ranking, judgements = answer["ranking"], reference["judgements"]
            noisy = np.fromiter(ranking.values(), float) + scale * spread * random.gumbel(size=len(ranking))
            ids, gains = (
                list(ranking),
                sorted((gain for id_, gain in judgements.items() if id_ in ranking), reverse=True),
            )
            drawn = {ids[place]: gain for place, gain in zip(np.argsort(-noisy, kind="stable"), gains, strict=False)}
            sampled.append(_reference({id_: gain for id_, gain in judgements.items() if id_ not in ranking} | drawn))
        return sampled

    def notes(self, original: Any, found: Any, agreement: Mapping[str, float]) -> list[str]:
        """Both models come with their `scores` and their `answers`."""
        others = [name for name in ("mrr@10", "recall@10") if name != self.metric]
        compared = [f"{name} is {found.scores[name]:.2f} against {original.scores[name]:.2f}" for name in others]
        ours, theirs = (np.mean([max(a["ranking"].values()) for a in model.answers]) for model in (found, original))
        return [
            f"Its {' and its '.join(compared)}.",
            f"It keeps {agreement['recall@10']:.0f}% of the original's top ten, and its first result is another for "
            f"{100 - agreement['precision@1']:.0f}% of the queries.",
            f"For any threshold of yours: its first result scores {ours:.3g} on average, against {theirs:.3g}.",
        ]

    def _of_query(self, ranking: Mapping[str, float], reference: Answer) -> list[float]:
        is_judged = "judgements" in reference
        gains = (
            reference["judgements"] if is_judged else dict(zip(reference["ranking"], range(TOP, 0, -1), strict=False))
        )
        found = [(rank, gains[id_]) for rank, id_ in enumerate(ranking, 1) if id_ in gains and gains[id_] > 0]
        ideal, values = sorted((gain for gain in gains.values() if gain > 0), reverse=True), []
        for kind, cutoff in self._measures:
            # Another model's first k are what there is to recall, and its very first is the one to find.
            least = 1 if is_judged or kind == "ndcg" else TOP + 1 - (1 if kind == "mrr" else min(cutoff, TOP))
            hits = [(rank, gain) for rank, gain in found if rank <= cutoff and gain >= least]
            if not hits:
                values.append(0.0)
            elif kind == "ndcg":
                values.append(_dcg(hits) / _dcg(enumerate(ideal[:cutoff], 1)))
            elif kind == "mrr":
                values.append(1 / hits[0][0])
            else:
                wanted = sum(gain >= least for gain in ideal)
                values.append(len(hits) / (cutoff if is_judged and kind == "precision" else wanted))
        return values


def _dcg(hits: Iterable[tuple[int, int]]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in hits)


def _reference(judgements: Mapping[str, int]) -> Answer:
    return {"relevant": [id_ for id_, gain in judgements.items() if gain > 0], "judgements": judgements}
