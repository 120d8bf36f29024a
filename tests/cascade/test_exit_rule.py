"""The exit rule, the costs, calibration, the sweep's estimate and the regulariser, against known answers."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from compression_core import Feature, Output
from compression_core.models.encoder_config import EncoderConfig
from slimline.candidates.route import confidence, exit_stages, expected_acceleration
from slimline.cascade.assembly import ELEMENTWISE_COST, stage_costs
from slimline.cascade.difficulty import regularizer
from slimline.cascade.sweep import OperatingPoint, Sweep, fit_temperature
from slimline.evaluation.scorer import Evaluation


@pytest.mark.parametrize(
    ("counts", "acceleration", "saving"),
    [((377, 31), 4.1212, 0.75735), ((284, 124), 2.125, 0.52941), ((9, 0), 6, 0.83333), ((0, 9), 0.85714, -0.16667)],
)
def test_a_late_exit_has_paid_for_every_stage(counts, acceleration, saving):
    found = expected_acceleration([2, 14], counts, 12)
    assert (found, 1 - 1 / found) == pytest.approx((acceleration, saving), abs=1e-4)


def test_costs_are_layers_until_the_widths_differ():
    def stage(layers, hidden=64):
        config = EncoderConfig(hidden, 16, (hidden // 16,) * layers, (4 * hidden,) * layers)
        return SimpleNamespace(config=config, candidate=SimpleNamespace(details={"flops": 5000}, rounding_noise=None))

    assert stage_costs([stage(2), stage(12)]) == ([2, 12], "layers")
    # The embeddings and the first layer's two sublayers see every token, and the last layer only [CLS].
    expected = [2500 + 3 * hidden * ELEMENTWISE_COST[False] for hidden in (32, 64)]
    assert stage_costs([stage(2, hidden=32), stage(2)]) == (expected, "operations")


def test_a_row_exits_only_strictly_above_the_threshold():
    first, second = np.float32([0.9, 0.75, 0.5, 1.0]), np.float32([0.5, 0.8, 0.75, 1.0])
    assert exit_stages([first, second], 0.75).tolist() == [0, 1, 2, 0]
    assert exit_stages([first, second], 1).tolist() == [2] * 4
    assert exit_stages([first, second], 0).tolist() == [0] * 4


@given(st.integers(0, 999), st.floats(0, 1), st.floats(0, 1))
def test_a_higher_threshold_lets_no_row_exit_sooner(seed, one, other):
    stages = [confidence(part, 1.3) for part in np.random.default_rng(seed).normal(0, 3, (2, 40, 3))]
    assert (exit_stages(stages, max(one, other)) >= exit_stages(stages, min(one, other))).all()


def test_the_regularizer_pushes_easy_and_hard_rows_apart():
    random, sure = np.random.default_rng(0), paddle.to_tensor([0.9, 0.6, 0.7], stop_gradient=False)
    loss = regularizer(sure, np.array([False, False, True]), 0.3, random)
    loss.backward()
    assert float(loss) == pytest.approx(0.25)
    assert sure.grad.tolist() == [-0.5, -0.5, 1]
    assert regularizer(sure, np.zeros(3, bool), 0.3, random) == regularizer(sure, np.ones(3, bool), 0.3, random) == 0


def test_calibration_undoes_a_known_overconfidence():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (5000, 3))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    temperature = fit_temperature(3 * logits, labels)
    assert temperature == pytest.approx(3, rel=0.07)
    assert confidence(3 * logits, temperature) == pytest.approx(softmax(logits, 1).max(axis=1), abs=0.03)


def simulated(rows, seed):
    """A scorer, a model that sees all the evidence there is, and an overconfident one that sees part of it."""
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=rows)
    seen, more = (gap * (np.eye(2)[labels] * gap + random.normal(size=(rows, 2))) for gap in (1.3, 1.4))
    evaluator = SimpleNamespace(
        decode=lambda _, __, logits: [part.argmax() for (part,) in logits],
        tally=lambda answers, truth: np.equal(answers, truth),
        scores=lambda tallies: {"accuracy": 100 * tallies.mean()},
    )
    features = [Feature(row, {"input_ids": [0]}, {"y": y}) for row, y in enumerate(labels)]
    signature = SimpleNamespace(outputs=[Output("y", "class")])
    scorer = SimpleNamespace(evaluator=evaluator, metric="accuracy", rows=None, features=features, signature=signature)

    scorer.references = labels.tolist()

    def evaluation(logits):
        right = logits.argmax(axis=1) == labels
        return Evaluation(100 * right.mean(), {}, [(row,) for row in logits], logits.argmax(axis=1), right)

    return scorer, evaluation(seen + more), evaluation(2 * seen)


def test_a_threshold_chosen_by_its_expected_drop_holds_on_new_rows_better_than_one_chosen_by_its_score():
    _, big, small = simulated(100_000, 99)
    logits, lost = np.stack([row for (row,) in small.logits]), {"expected": [], "score": []}
    for seed in range(12):
        scorer, original, early = simulated(600, seed)
        sweep = Sweep(scorer, original, [early], 0)
        assert (sweep.points[0].exits.min(), sweep.points[0].expected_drop, sweep.points[-1].exits.max()) == (1, 0, 0)
        by_score = [point for point in sweep.points if sweep.score(point, original) >= original.score - 1]
        by_expected_drop = [point for point in by_score if point.expected_drop <= 1]
        for rule, points in (("expected", by_expected_drop), ("score", by_score)):
            leaves = confidence(logits, sweep.temperatures[0]) > points[-1].threshold
            lost[rule].append(big.score - 100 * np.where(leaves, small.tallies, big.tallies).mean())
    assert 0.5 < np.mean(lost["expected"]) < 1 < np.mean(lost["score"])
    assert max(lost["expected"]) < min(1.5, max(lost["score"]))


def test_a_long_row_does_not_count_as_exiting_because_its_tail_does():
    scorer, original, early = simulated(4, 0)
    scorer.features = [replace(f, example=row) for f, row in zip(scorer.features, (0, 0, 1, 1), strict=True)]
    scorer.references = [1, 1]
    scorer.evaluator.decode = lambda *_: scorer.references
    right, wrong = (replace(v, answers=[a, a], tallies=np.full(2, a)) for v, a in ((original, 1), (early, 0)))
    sweep = Sweep(scorer, right, [wrong], 0)
    tails, heads = (OperatingPoint(0.5, np.array(exits), 0) for exits in ([1, 0, 1, 0], [0, 1, 1, 1]))
    assert (sweep.score(tails, right), sweep.score(heads, right)) == (100, 50)
