"""Operands whose axes lie in memory in different orders."""

import numpy as np
import pytest

import actkit
from tests.arrays import assert_same

DIFFERENCE = actkit.kernel(lambda x, y: x - y)


def operands(shape, dtype):
    y, excess = np.random.default_rng(0).integers(0, 60, (2, *shape)).astype(dtype)
    return y + excess, np.asfortranarray(y), excess


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_tiles_with_any_number_of_rows(dtype):
    """The last tile may have fewer rows than a block of the transposition."""
    for shape in [(rows, 70) for rows in (8, 13, 16, 17, 65, 71, 79)] + [(70, 9), (70, 31)]:
        x, y, expected = operands(shape, dtype)
        for order in "CF":
            assert_same(DIFFERENCE(x, y, dtype=dtype, order=order), expected)
    assert "transposed" in DIFFERENCE.explain(x, y, dtype=dtype)


@pytest.mark.parametrize("shape", [(5,) * 6, (7, 6, 5, 4, 9), (3000, 5, 5)])
def test_short_axes(shape):
    x, y, expected = operands(shape, "uint8")
    assert_same(DIFFERENCE(x, y, dtype="uint8"), expected)
    assert_same(DIFFERENCE(x, y, out=y, dtype="uint8"), expected)


@pytest.mark.parametrize(("dtype", "matrix"), [("float32", (3, 8)), ("float64", (16, 3)), ("int16", (7, 7))])
def test_a_batch_of_small_matrices(dtype, matrix):
    """Their rows are too short to unroll, or the batch is cut into tiles that the first-level cache holds."""
    for count in (2, 700):
        x, y, expected = (each.transpose(0, 2, 1) for each in operands((count, *matrix), dtype))
        assert_same(DIFFERENCE(x, y.copy(), dtype=dtype, order="C"), expected)
