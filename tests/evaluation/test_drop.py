"""The bound on a model's drop, on simulated classifiers whose true drop is known."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from jobs import ROOT

from compression_core import Feature, Output, Split
from slimline.evaluation.drop import DropEstimator, drop_between
from slimline.evaluation.scorer import Evaluation, Scorer

EVALUATOR = SimpleNamespace(
    encode=lambda rows: [Feature(index, {"input_ids": [0]}, {"y": label}) for index, label in enumerate(rows)],
    references=list,
    decode=lambda _, __, logits: np.argmax([part for (part,) in logits], axis=1).tolist(),
    tally=lambda answers, truth: np.equal(answers, truth)[:, None],
    scores=lambda tallies: {"accuracy": 100 * tallies.mean()},
)


def simulated(rows, noises, seed=0, labelled=True):
    """Return a scorer, an overconfident original, and for each of the `noises` a copy with so much in its logits."""
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=rows)
    evidence = 2 * np.eye(2)[labels] + random.normal(size=(rows, 2))
    signature = SimpleNamespace(outputs=[Output("y", "class")], run=lambda logits, *_: [(row,) for row in logits])
    scorer = Scorer(EVALUATOR, signature, Split("pool", labels.tolist(), labelled), "accuracy")
    models = (4 * np.tanh((evidence + noise * random.normal(size=(rows, 2)) - 1) / 2) for noise in (0, *noises))
    return scorer, *(scorer(logits, 1) for logits in models)


def test_the_floor_holds_nine_times_in_ten_where_the_dev_score_alone_does_not():
    scorer, original, *models = simulated(8000, np.linspace(0.05, 0.6, 12))
    results = runpy.run_path(ROOT / "benchmarks/floor.py")["simulate"](scorer, original, models, 40)
    for found in results.values():
        assert found["holds"] >= 0.9 > found["holds_by_dev_alone"]
    assert 0.1 < results[300]["mean_drop"] < results[1000]["mean_drop"] < 1


def test_unlabelled_rows_narrow_the_doubt_and_more_dev_rows_are_asked_for():
    scorer, original, model = simulated(300, [0.25])
    estimator = DropEstimator(scorer, original, 0)
    alone = estimator(model, 0.01)
    others, *found = simulated(2000, [0.25], seed=1, labelled=False)
    narrowed = alone.with_unlabelled(DropEstimator(others, found[0], 0, estimator.scale)(found[1], 0.01))
    assert 0 < narrowed.bound - narrowed.expected < 0.7 * (alone.bound - alone.expected)

    halfway = (alone.expected + alone.bound) / 2
    assert 2 < alone.growth_needed(halfway) < 50
    assert alone.growth_needed(alone.expected) is None


def test_the_original_loses_nothing_and_without_labels_every_change_counts():
    scorer, original, model = simulated(500, [0.3], labelled=False)
    estimator = DropEstimator(scorer, original, 0)
    assert estimator(original, 0.0).bound == 0
    assert estimator(model, 0.01).bound > estimator(model, 0.01).expected == pytest.approx(100 - model.score)


def test_a_users_own_score_is_doubted_by_its_divergence():
    scorer, (original, same) = SimpleNamespace(features=[None] * 200), [Evaluation(90, {}, [], [], None)] * 2
    near, far = (DropEstimator(scorer, original, 0)(same, divergence).bound for divergence in (1e-4, 0.05))
    assert 0 < near < 0.2 and far > 1


def test_a_ranker_that_the_labels_show_to_be_better_is_within_the_floor_however_much_it_differs():
    def bound(gain):
        noise = np.random.default_rng(0).normal(0, 0.17, 32)  # a standard error of about a point
        scores = np.c_[np.r_[60, 60 + noise] + gain, np.full(33, 70), np.full(33, 55)]
        return drop_between(np.tile([60, 100, 60], (33, 1)), scores, 800, 0.2, may_gain=True).bound

    assert bound(2.5) == 0 and bound(0.5) > 1 and bound(-3) > 4
