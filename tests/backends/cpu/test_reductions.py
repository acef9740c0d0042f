"""The accumulators and row loops that only some types, sizes and addresses reach."""

import numpy as np
import pytest

import actkit
from actkit.backends.cpu import plan
from tests.arrays import assert_same_bits, noise


@pytest.fixture
def from_memory(monkeypatch):
    """Any array counts as too large for the cache."""
    monkeypatch.setattr(plan, "_LAST_CACHE_BYTES", 0)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_extremes_of_long_rows_taken_together(from_memory, dtype):
    def extremes(x):
        return np.argmax(x, -1), x.min(-1)

    x, kernel = noise((67, 1003), dtype).round(), actkit.kernel(extremes)  # with many ties
    x[3], x[5, -1], x[66, 1000] = x.min(), 9, -9
    if dtype == "float32":
        x[7, [500, 900]], x[8] = np.nan, -np.inf
    assert "several long rows" in kernel.explain(x)
    for actual, expected in zip(kernel(x), extremes(x)):
        np.testing.assert_array_equal(actual, expected)


def test_the_sum_of_a_row_does_not_depend_on_how_many_others_there_are(from_memory):
    x, total = noise((80, 1000)), actkit.kernel(lambda x: x.sum(-1))
    assert_same_bits(total(x)[:3], total(x[:3]))


@pytest.mark.parametrize("dtype", ["int16", "uint8"])
@pytest.mark.parametrize("shape", [(70_001,), (11, 100, 1001)])
def test_the_first_extreme_of_a_long_run_of_narrow_integers(dtype, shape):
    ends, first = np.iinfo(dtype), actkit.kernel(lambda x: np.argmax(x))
    x = np.full(shape, ends.min, dtype)
    assert first(x) == 0
    for at, value in [(x.size - 1, ends.min + 1), (66_000, ends.max), (65_535, ends.max), (17, ends.max)]:
        x.flat[at] = value
        assert first(x) == at


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("value", [np.uint16(65535), np.int16(-32768), np.True_])
def test_a_sum_of_narrow_integers_passes_32_bits(value, axis):
    x = np.full((70_001, 9), value)
    x[::11, 2] = 0
    assert np.array_equal(actkit.kernel(lambda x: x.sum(axis))(x), x.sum(axis, np.int64))


@pytest.mark.parametrize("length", [384, 389])
def test_interleaved_rows_have_the_same_bits_at_any_address(length):
    x = noise((7, length))
    expected = actkit.rms_norm(x)
    for offset in range(16):
        memory = np.full(x.size + 16, 77, np.float32)
        out = memory[offset : offset + x.size].reshape(x.shape)
        assert_same_bits(actkit.rms_norm(x, out=out), expected)
        out[...] = x
        assert_same_bits(actkit.rms_norm(out, inplace=True), expected)
        assert (memory == 77).sum() == 16
