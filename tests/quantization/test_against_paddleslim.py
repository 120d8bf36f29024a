"""Our thresholds beside PaddleSlim's observers: equal where the definitions agree, and each known difference.

PaddleSlim has no observer for `min_max`.
"""

import numpy as np
import paddle
import pytest
from paddleslim.quant import observers

from compression_core.quantization.spec import quantize_tensor
from compression_core.quantization.thresholds import HIST_SHARE, KL_BINS, THRESHOLDS, Extremes, Histogram

OBSERVERS = {
    "abs_max": observers.AbsmaxObserver(),
    "avg": observers.AVGObserver(),
    "mse": observers.MSEObserver(),
    "emd": observers.EMDObserver(),
    "hist": observers.HistObserver(percent=HIST_SHARE),  # its default is 0.999
    "KL": observers.KLObserver(),
}
DRAWS = {
    "laplace": lambda random, shape: random.laplace(size=shape),
    "student": lambda random, shape: random.standard_t(8, shape),
    "lopsided": lambda random, shape: random.gamma(2, size=shape) - 1,
}


def ours(algorithm, *batches):
    extremes = Extremes()
    extremes.add(example for batch in batches for example in batch)
    seen = Histogram(extremes)
    for batch in batches:
        seen.add(batch)
    return THRESHOLDS[algorithm](seen)


def theirs(algorithm, *batches):
    observer = OBSERVERS[algorithm]._instance(None)
    for batch in batches:
        observer(paddle.to_tensor(batch))
    return float(observer.scales())  # what it calls a scale is the threshold


def draw(kind):
    """Return a batch of 8 examples."""
    return DRAWS[kind](np.random.default_rng(0), (8, 25_000)).astype(np.float32)


def magnitudes(kind):
    """Return a batch that runs from exactly 0 upwards, on which signed and unsigned definitions coincide."""
    batch = np.abs(draw(kind))
    return batch - batch.min()


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize("algorithm", ["abs_max", "avg"])
def test_maxima_agree_over_batches_of_one_size(algorithm, kind):
    batches = np.split(draw(kind), 4)
    assert ours(algorithm, *batches) == pytest.approx(theirs(algorithm, *batches), rel=1e-6)


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize("algorithm", ["mse", "KL"])
def test_searches_agree_on_one_batch_of_magnitudes(algorithm, kind):
    batch = magnitudes(kind)
    assert ours(algorithm, batch) == pytest.approx(theirs(algorithm, batch), rel=1e-6)


@pytest.mark.parametrize("kind", DRAWS)
def test_emd_is_near_paddleslims_and_no_worse_by_the_exact_definition(kind):
    """Rounding hardly moves the mean or the spread, so neighbouring thresholds all but tie."""
    batch = magnitudes(kind)
    values = batch.astype(np.float64)

    def moved(threshold):
        rounded = np.minimum(np.rint(values / threshold * 127), 127) * threshold / 127
        return abs(rounded.mean() - values.mean()) + abs(rounded.std() - values.std())

    found, expected = ours("emd", batch), theirs("emd", batch)
    assert found == pytest.approx(expected, abs=0.05 * batch.max())
    assert moved(found) <= moved(expected) * (1 + 1e-3)


@pytest.mark.parametrize("kind", DRAWS)
def test_hist_finds_the_same_bin_of_which_paddleslim_takes_the_one_below(kind):
    batch = magnitudes(kind)
    assert ours("hist", batch) == pytest.approx(theirs("hist", batch) + batch.max() / KL_BINS, rel=1e-6)


def test_weight_thresholds_agree_for_each_channel():
    weights = draw("laplace")[:, :5]
    observer = observers.AbsMaxChannelWiseWeightObserver()._instance(paddle.nn.Linear(8, 5))
    observer(paddle.to_tensor(weights))
    np.testing.assert_allclose(
        127 * quantize_tensor(weights, 127, axis=0).scales[0], observer.scales().numpy(), rtol=1e-6
    )


def test_paddleslim_averages_over_batches_and_we_over_examples():
    batches = np.float32([[1], [1], [1]]), np.float32([[5]])
    assert (ours("avg", *batches), theirs("avg", *batches)) == (2, 3)


def test_paddleslim_never_tries_the_whole_range():
    even = np.linspace(-1, 1, 10_001, dtype=np.float32)[None]
    for algorithm in ("mse", "emd"):
        assert (ours(algorithm, even), theirs(algorithm, even)) == (1, pytest.approx(0.98))


@pytest.mark.parametrize("algorithm", ["mse", "emd"])
def test_paddleslim_takes_a_searched_threshold_from_the_last_batch_alone(algorithm):
    large = magnitudes("laplace")
    small = large / 100
    assert theirs(algorithm, large, small) <= small.max()
    assert ours(algorithm, large, small) == ours(algorithm, small, large) > large.max() / 2


@pytest.mark.parametrize("algorithm", ["emd", "hist", pytest.param("KL", marks=pytest.mark.slow)])
def test_paddleslim_reads_signed_values_and_we_their_magnitudes(algorithm):
    """Its `emd` searches below max x, not max |x|, and its histogram runs from min x to max x."""
    batch = draw("lopsided")
    assert ours(algorithm, -batch) == ours(algorithm, batch)
    assert theirs(algorithm, -batch) != pytest.approx(theirs(algorithm, batch), rel=0.005)
