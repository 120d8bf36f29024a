import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from compression_core.quantization.spec import ActivationScale, quantize_tensor
from compression_core.quantization.thresholds import THRESHOLDS, Extremes, Histogram, choose_scale

EVEN = np.linspace(-1, 1, 100_001)
INDEX = np.arange(200_000)
HEAVY_TAIL = (-1.0) ** INDEX * -np.log(1 - (INDEX + 0.5) / 200_000)
MATRICES = arrays(np.float32, (5, 6), elements=st.floats(-50, 50, width=32))


def scale_of(algorithm, *examples):
    extremes = Extremes()
    extremes.add(map(np.asarray, examples))
    seen = Histogram(extremes)
    for example in examples:
        seen.add(np.asarray(example))
    return choose_scale(algorithm, seen)


def threshold(algorithm, *examples):
    return scale_of(algorithm, *examples).threshold


@pytest.mark.parametrize(
    ("algorithm", "outlier", "heavy"),
    [
        ("abs_max", 8, 12.89922),
        ("mse", 5.44, 9.80341),
        ("emd", 7.2, 10.57736),
        ("hist", 0.998047, 9.18629),
        ("KL", 1.001953, 10.33890),
    ],
)
def test_known_thresholds(algorithm, outlier, heavy):
    assert threshold(algorithm, EVEN, [8]) == pytest.approx(outlier, abs=1e-6)
    assert threshold(algorithm, HEAVY_TAIL) == pytest.approx(heavy, abs=1e-5)


def test_simple_thresholds():
    assert threshold("abs_max", [1, -2], [0.5, 4]) == 4
    assert threshold("avg", [1, -2], [0.5, 4]) == 3
    assert threshold("mse", EVEN) == threshold("emd", EVEN) == 1


def test_min_max_is_asymmetric():
    found = scale_of("min_max", [-1, 0.5], [3])
    assert (found.value, found.zero_point - 128) == (pytest.approx(4 / 255), -64)
    codes = found.fake_quantize(np.float32([[-1, 0, 1, 3]])) / found.value + found.zero_point - 128
    assert codes[0] == pytest.approx([-128, -64, 0, 127], abs=1e-3)
    assert scale_of("min_max", [2, 3]).zero_point == 0


@pytest.mark.parametrize("seed", range(4))
def test_emd_matches_its_definition_on_lopsided_data(seed):
    data = np.random.default_rng(seed).gamma(2, size=50_000) - 0.3

    def distance(limit):
        rounded = np.clip(np.rint(data / limit * 127), -127, 127) * limit / 127
        return abs(data.mean() - rounded.mean()) + abs(data.std() - rounded.std())

    least = min(distance(data.max() * share / 50) for share in range(15, 51))
    assert distance(threshold("emd", data)) <= least + 2e-5


@pytest.mark.parametrize("algorithm", THRESHOLDS)
def test_thresholds_ignore_sign_and_batching_and_follow_the_scale(algorithm):
    data = np.random.default_rng(0).standard_t(5, 20_000)
    expected = threshold(algorithm, data)
    assert threshold(algorithm, -data) == expected
    assert (threshold(algorithm, *np.array_split(data, 7)) == expected) == (algorithm != "avg")  # other examples
    assert threshold(algorithm, 2 * data) == pytest.approx(2 * expected)


@pytest.mark.parametrize("algorithm", THRESHOLDS)
def test_nothing_but_zeros_or_one_value_is_harmless(algorithm):
    assert not ActivationScale(threshold(algorithm, np.zeros(9))).fake_quantize(np.zeros((1, 3), np.float32)).any()
    assert threshold(algorithm, np.full(9, 3.0)) == pytest.approx(3, rel=0.001)


def test_weights_by_channel_and_by_tensor():
    weights = np.float32([[0.4, -1, 0.25], [0.02, 0.005, -0.012]]).T
    assert quantize_tensor(weights, 127, axis=0).codes.T.tolist() == [[51, -127, 32], [127, 32, -76]]
    assert quantize_tensor(weights, 127, axis=None).codes.T[1].tolist() == [3, 1, -2]
    assert np.abs(quantize_tensor(weights, 63, axis=0).codes).max(axis=0).tolist() == [63, 63]


def test_embedding_rows():
    stored = quantize_tensor(np.float32([[0.5, -0.3, 0.1, 0], [0, 0, 0, 0]]), 127, axis=1)
    assert stored.codes.tolist() == [[127, -76, 25, 0], [0, 0, 0, 0]]
    assert not stored.dequantize()[1].any()
    large = quantize_tensor(np.ones((40_000, 312), np.float32), 127, axis=1)
    assert large.codes.nbytes + large.scales.nbytes == 12_640_000


@given(MATRICES)
def test_rounding_is_within_half_the_scale_and_happens_once(values):
    rounded = ActivationScale(50.0).fake_quantize(values)
    assert np.abs(rounded - values).max() <= 50 / 254 + 1e-5
    assert np.array_equal(ActivationScale(50.0).fake_quantize(rounded), rounded)


@given(MATRICES, st.integers(1, 254))
def test_dynamic_scales_clip_nothing_and_ignore_other_rows(values, zero_point):
    scale = ActivationScale(None, zero_point)
    rounded = scale.fake_quantize(values)
    scales = np.maximum(-values.min(axis=1) / zero_point, values.max(axis=1) / (255 - zero_point))
    assert (np.abs(rounded - values).max(axis=1) <= 0.501 * scales + 1e-8).all()
    assert np.array_equal(scale.fake_quantize(values[:1]), rounded[:1])
