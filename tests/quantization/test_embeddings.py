import tracemalloc

import numpy as np
import pytest

from compression_core.errors import InputError
from compression_core.quantization.embeddings import quantize_embedding
from compression_core.quantization.spec import quantize_tensor

ROW = np.array([[0.5, -0.3, 0.1, 0]], np.float32)


def random_matrix(rows=700, size=312):
    matrix = np.random.default_rng(0).standard_normal((rows, size), np.float32)
    matrix[1] = 0
    return matrix


def test_the_log_codes_of_a_known_row():
    stored = quantize_embedding(ROW, "log")
    assert stored.codes.tolist() == [[3, -126, 1, 0]]
    np.testing.assert_allclose(stored.dequantize(), [[0.5, -0.297302, 0.096388, 0]], atol=5e-7)


def test_the_per_row_codes_of_a_known_row():
    assert quantize_embedding(ROW).codes.tolist() == [[127, -76, 25, 0]]


def test_the_book_holds_zero_and_the_127_largest_levels_and_each_value_takes_the_nearest():
    matrix = random_matrix()
    stored, values = quantize_embedding(matrix, "log"), matrix[matrix != 0]
    exponents = np.rint(8 * np.log2(np.abs(values)))
    kept = np.unique(exponents)[-127:]
    np.testing.assert_allclose(stored.book, [0, *2 ** (kept / 8)], rtol=1e-6)
    nearest = np.abs(exponents[:, None] - kept).argmin(axis=1) + 1
    assert (stored.codes[matrix != 0] == np.where(values < 0, nearest - 128, nearest)).all()
    within = exponents >= kept[0]
    assert not within.all()
    errors = np.abs(stored.dequantize()[matrix != 0] / values - 1)[within]
    assert 0.044 < errors.max() <= 2 ** (1 / 16) - 1 + 1e-6


def test_a_matrix_stored_in_blocks_equals_one_stored_at_once():
    matrix = random_matrix()
    stored, whole = quantize_embedding(matrix), quantize_tensor(matrix, 127, axis=1)
    assert (stored.codes == whole.codes).all()
    assert (stored.scales == whole.scales).all()


@pytest.mark.parametrize("kind", ["log", "per_row"])
def test_zeros_stay_zero(kind):
    assert not quantize_embedding(random_matrix(), kind).dequantize()[1].any()
    assert not quantize_embedding(np.zeros((3, 4), np.float32), kind).dequantize().any()


def test_rare_tokens_take_four_bits_and_frequent_ones_keep_eight():
    matrix = 3 + random_matrix(30_000, 256) * np.geomspace(0.1, 10, 256, dtype=np.float32)
    frequent = np.arange(20_000, 22_000)
    stored = quantize_embedding(matrix, ids=frequent)
    assert sum(array.nbytes for array in vars(stored).values()) < 0.61 * matrix.size
    np.testing.assert_array_equal(stored.dequantize()[frequent], quantize_embedding(matrix).dequantize()[frequent])
    assert ((stored.dequantize() - matrix)[100:20_000].std(axis=0) < 0.12 * matrix.std(axis=0)).all()
    assert quantize_embedding(matrix, "per_row", ids=frequent).codes.shape == matrix.shape
    assert quantize_embedding(matrix[:500], ids=np.arange(9)).codes.shape == (500, 256)


def test_the_extremes_of_float32_have_levels():
    matrix = np.array([[1e-44, -1e-38, 3e38]], np.float32)
    np.testing.assert_allclose(quantize_embedding(matrix, "log").dequantize(), matrix, rtol=0.045)


@pytest.mark.parametrize(("kind", "size"), [("log", 12_480_512), ("per_row", 12_640_000)])
def test_a_matrix_falls_to_a_byte_a_value_and_takes_little_more_to_make(kind, size):
    matrix = np.tile(random_matrix(400), (100, 1))
    assert matrix.nbytes == 49_920_000
    tracemalloc.start()
    try:
        stored = quantize_embedding(matrix, kind)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(array.nbytes for array in vars(stored).values()) == size
    assert peak < 1.25 * size


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_matrix_that_is_not_finite_is_refused(value):
    with pytest.raises(InputError, match="words holds NaN or infinity"):
        quantize_embedding(np.array([[1, value]], np.float32), "log", "words")
