"""Logits on the original's scale."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from scipy.special import expit, softmax

from compression_core import Feature, Output
from slimline.evaluation.rescaling import describe_probabilities, fit_rescalings
from slimline.export.onnx_builder import Builder, make_model
from slimline.export.onnx_endings import write_rescaling
from slimline.runtime.session import OnnxRunner

SHAPES = {"class": (3,), "token": (6, 3), "multi_label": (4,), "regression": (1,), "position": (6,)}


def compared(found, expected, kind):
    features = [Feature(0, {"input_ids": [1] * 6})] * len(found)
    return [(row,) for row in found], [(row,) for row in expected], features, [Output("logits", kind)]


def in_onnx(rescaling, logits):
    graph = Builder("test")
    graph.copy(write_rescaling(rescaling, graph, "raw"), "logits")
    given, result = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in ("raw", "logits"))
    model = make_model(graph.nodes, given, result, graph.constants)
    return OnnxRunner(model.SerializeToString(), 1)({"raw": logits})[0]


@pytest.mark.parametrize("kind", SHAPES)
def test_shrunken_logits_get_their_scale_back_on_new_rows_and_in_the_graph(kind):
    fitted, unseen = np.random.default_rng(0).normal(0, 4, (2, 300, *SHAPES[kind])).astype(np.float32)
    offset = np.float32(kind == "regression")
    (rescaling,) = fit_rescalings(*compared(fitted / 3 + offset, fitted, kind))
    for found in rescaling(unseen / 3 + offset), in_onnx(rescaling, unseen / 3 + offset):
        np.testing.assert_allclose(found, unseen, atol=1e-3)
    assert fit_rescalings(*compared(fitted * 1.005, fitted, kind)) == (None,)


@pytest.mark.parametrize("kind", ["class", "multi_label"])
def test_the_share_above_a_threshold_is_the_originals_where_no_one_factor_would_do(kind):
    """The original saturates, and the other model is a noisy, linear view of the same evidence."""
    random = np.random.default_rng(0)
    evidence = random.normal(size=(4000, 1))
    original, ours = 8 * np.tanh(3 * evidence), evidence + random.normal(0, 0.1, evidence.shape)
    if kind == "class":
        original, ours = (np.hstack([side, -side]) / 2 for side in (original, ours))
    original, ours = original.astype(np.float32), ours.astype(np.float32)
    (rescaling,) = fit_rescalings(*compared(ours[:2000], original[:2000], kind))
    found = in_onnx(rescaling, ours[2000:])
    np.testing.assert_allclose(found, rescaling(ours[2000:]), atol=1e-4)
    assert ((found > 0) == (ours[2000:] > 0)).all()
    before, after = (softmax(z, 1).max(1) if kind == "class" else expit(abs(z)) for z in (original[2000:], found))
    for threshold in 0.9, 0.99, 0.999:
        assert (after > threshold).mean() == pytest.approx((before > threshold).mean(), abs=0.03)


def test_equal_logits_stay_finite():
    logits = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    (rescaling,) = fit_rescalings(*compared(logits, 2 * logits, "class"))
    np.testing.assert_allclose(in_onnx(rescaling, np.ones((2, 3), np.float32)), 2, rtol=1e-3)


def test_the_report_says_how_far_the_probability_of_the_originals_prediction_moved():
    original, ours = np.log([[0.995, 0.005], [0.05, 0.95]]), np.log([[0.895, 0.105], [0.35, 0.65]])
    found = describe_probabilities(*compared(ours, original, "class"))
    assert found["mean_change"] == pytest.approx(0.2)
    assert found["above"][1] == {"threshold": 0.99, "original": 0.5, "share": 0}
    assert describe_probabilities(*compared(ours[:, :1], original[:, :1], "regression")) is None
