"""Ranking metrics, with judgements and without."""

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st

from compression_core.retrieval.metrics import RankingEvaluator, ranked

IDS = [f"d{number}" for number in range(30)]
THEIR_NAMES = {"ndcg@10": "ndcg_cut_10", "precision@1": "P_1", "recall@10": "recall_10", "recall@5": "recall_5"}


def answer(ids):
    return {"ranking": ranked(ids, range(len(ids), 0, -1))}


def against_a_ranking(ours, theirs):
    evaluator = RankingEvaluator({})
    return evaluator.scores(evaluator.tally([answer(ours)], [answer(theirs)]))


@given(
    run=st.dictionaries(st.sampled_from(IDS), st.integers(0, 8).map(float), min_size=1),  # with ties
    judgements=st.dictionaries(st.sampled_from([*IDS, "absent"]), st.integers(0, 3), min_size=1),
)
def test_scores_equal_pytrec_evals(run, judgements):
    evaluator, ranking = RankingEvaluator({"metric": "recall@5"}), ranked([*run], run.values())
    ours = evaluator.scores(evaluator.tally([{"ranking": ranking}], evaluator.references([{"judgements": judgements}])))
    reference = pytrec_eval.RelevanceEvaluator({"q": judgements}, {"ndcg_cut.10", "P.1", "recall.5,10", "recip_rank"})
    theirs = reference.evaluate({"q": run})["q"]
    assert {name: ours[name] for name in THEIR_NAMES} == pytest.approx(
        {n: 100 * theirs[t] for n, t in THEIR_NAMES.items()}
    )
    assert ours["mrr@10"] == pytest.approx(100 * theirs["recip_rank"] * (theirs["recip_rank"] >= 0.1))


def test_without_judgements_the_originals_top_ten_and_their_order_count():
    assert set(against_a_ranking(IDS, IDS).values()) == set(against_a_ranking(IDS[:3], IDS[:3]).values()) == {100}
    swapped = against_a_ranking([IDS[1], IDS[0], *IDS[2:]], IDS)
    assert (swapped["recall@10"], swapped["precision@1"], swapped["mrr@10"]) == (100, 0, 50)
    assert against_a_ranking([*IDS[:8], *IDS[10:]], IDS)["recall@10"] == 80
    assert 100 > against_a_ranking([*IDS[:8], IDS[9], IDS[8]], IDS)["ndcg@10"] > swapped["ndcg@10"]


def test_sampled_judgements_move_only_among_the_ranked_and_follow_the_scores():
    evaluator, answers = RankingEvaluator({}), [answer(IDS)] * 200
    references = evaluator.references([{"judgements": {"d20": 1, "d25": 2, "absent": 1}}] * 200)

    def sampled(scale):
        return evaluator.sample_references(answers, references, scale, np.random.default_rng(0))

    assert sampled(0)[0]["judgements"] == {"d0": 2, "d1": 1, "absent": 1}
    scores = [evaluator.scores(evaluator.tally(answers, sampled(scale)))["ndcg@10"] for scale in (0, 0.3, 3)]
    assert scores[0] > scores[1] + 10 > scores[2] + 20
