"""Divergence, and the expected drop that follows from it."""

import numpy as np
import pytest

from compression_core import Feature, Output
from slimline.evaluation.divergence import divergence
from slimline.search.expected_drop import Observation, points_per_divergence

SHAPES = {"class": (3,), "multi_label": (3,), "regression": (1,), "token": (7, 3), "position": (7,)}


def diverged(found, expected, kind, read=None):
    features = [Feature(0, {"input_ids": [1] * 7}, read=read)] * len(found)
    return divergence([(row,) for row in found], [(row,) for row in expected], features, [Output("a", kind)])


@pytest.mark.parametrize("kind", SHAPES)
def test_divergence_is_zero_for_the_same_logits_and_grows_with_the_square_of_noise(kind):
    logits, noise = np.random.default_rng(0).standard_normal((2, 400, *SHAPES[kind]))

    def at(size):
        return diverged(logits + size * noise, logits, kind)

    assert at(0) == pytest.approx(0, abs=1e-12)
    assert at(0.2) / at(0.1) == pytest.approx(4, rel=0.1)


def test_logits_that_are_only_less_confident_do_not_diverge():
    logits = np.random.default_rng(0).standard_normal((50, 3))
    assert diverged(logits / 1.5, logits, "class") == pytest.approx(0, abs=1e-9)


def test_only_the_positions_that_are_read_count_and_each_is_bounded():
    sure = np.tile([60.0, 0], (1, 7, 1))
    flipped = np.concatenate([sure[:, :1, ::-1], sure[:, 1:]], axis=1)
    assert diverged(flipped, sure, "token", read=[1, 2]) == pytest.approx(0, abs=1e-9)
    assert diverged(flipped, sure, "token", read=[0, 1]) == pytest.approx(1)


def test_a_lucky_score_does_not_hide_a_large_divergence():
    others = [Observation(0.02, 1.0, 0.4), Observation(0.03, 1.5, 0.5), Observation(0.04, 2.0, 0.5)]
    lucky = Observation(0.04, 0.5, 0.5)
    assert points_per_divergence([*others, lucky]) * lucky.divergence > 1.5


def test_a_gain_on_dev_is_no_licence_and_the_standard_error_counts_against_a_model():
    assert points_per_divergence([Observation(0.02, -1.0, 0.4)]) > 0
    assert points_per_divergence([Observation(0.02, 0.5, 2.0)]) > points_per_divergence([Observation(0.02, 0.5, 0.1)])
    assert points_per_divergence([Observation(0, 0, 0.1)]) == 0


def test_a_ruined_model_does_not_make_the_others_look_safe():
    near = [Observation(0.002, 0.6, 0.3)]
    assert points_per_divergence([*near, Observation(0.7, 12, 1)], allowed=1) == points_per_divergence(near)
