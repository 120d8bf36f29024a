"""The exit rule, the costs, calibration, routing and the regulariser, against known answers."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from compression_core import Feature
from compression_core.models.encoder_config import EncoderConfig
from compression_core.pruning.flops import FlopCounter
from slimline.candidates.cost import CostModel
from slimline.candidates.route import Route, confidence, exit_stages, expected_acceleration
from slimline.cascade.assembly import stage_costs
from slimline.cascade.difficulty import regularizer
from slimline.cascade.sweep import fit_temperature, routed
from slimline.evaluation.scorer import Evaluation


@pytest.mark.parametrize(
    ("counts", "acceleration", "saving"),
    [((377, 31), 4.1212, 0.75735), ((284, 124), 2.125, 0.52941), ((9, 0), 6, 0.83333), ((0, 9), 0.85714, -0.16667)],
)
def test_a_late_exit_has_paid_for_every_stage(counts, acceleration, saving):
    found = expected_acceleration([2, 14], counts, 12)
    assert (found, 1 - 1 / found) == pytest.approx((acceleration, saving), abs=1e-4)


def test_costs_are_layers_until_the_widths_differ():
    def stage(layers, hidden=64, noise=None):
        config = EncoderConfig(hidden, 16, (hidden // 16,) * layers, (4 * hidden,) * layers)
        return SimpleNamespace(config=config, candidate=SimpleNamespace(details={}, rounding_noise=noise))

    costs = CostModel(FlopCounter(20, 24, True), 32, 0.25)
    assert stage_costs([stage(2), stage(12)], costs) == ([2, 12], "layers")
    (narrow, in_int8, in_float), unit = stage_costs([stage(2, 32, 0.1), stage(2, noise=0.1), stage(2)], costs)
    assert unit == "operations"
    assert narrow < in_int8 < in_float
    # Units, calls and norms for a row of 20 tokens, whose last layer sees only [CLS].
    assert in_float == (1_870_080 + 4_950_000 + 376_960) / 20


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


def test_a_long_row_does_not_count_as_exiting_because_its_tail_does():
    features = [Feature(row, {"input_ids": [0]}) for row in (0, 0, 1, 1)]
    evaluator = SimpleNamespace(scores=lambda tallies: {"accuracy": 100 * tallies.mean()})
    scorer = SimpleNamespace(features=features, evaluator=evaluator, metric="accuracy")
    stages = [Evaluation(0, {}, [()] * 4, [right] * 2, np.full(2, right)) for right in (0, 1)]
    assert [routed(scorer, stages, np.array(exits)).score for exits in ([1, 0, 1, 0], [0, 1, 1, 1])] == [100, 50]


def test_a_dropped_stage_takes_no_row():
    route, confidences = Route((Path(),) * 3, (1, 1, 1), 0.5), [np.array([0.9, 0.1, 0.1]), np.array([0.9, 0.9, 0.1])]
    exits = [replace(route, dropped=dropped).exits(confidences).tolist() for dropped in ((), (1,), (2,), (1, 2))]
    assert exits == [[0, 1, 2], [0, 2, 2], [0, 1, 1], [0, 0, 0]]
