"""Sample data and exact comparisons for the tests of the call."""

import ml_dtypes
import numpy as np
import pytest

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]

compiled_only = pytest.mark.parametrize("backend", ["numpy", "cupy"], indirect=True)


def sample(shape, dtype="float32", seed=0):
    """Multiples of 1/8 between -8 and 8: exact in every float type, and their sums and products exact in float32."""
    return np.asarray(np.random.default_rng(seed).integers(-64, 65, shape) / 8).astype(dtype)


def noise(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng(seed).uniform(-8, 8, shape)).astype(dtype)


@np.errstate(all="ignore")
def rounded(values, dtype):
    """float64 values rounded once to `dtype`, which a cast to bfloat16 does not do."""
    values, info = np.asarray(values, np.float64), ml_dtypes.finfo(dtype)
    unit = np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant
    return np.ldexp(np.rint(np.ldexp(values, -unit)), unit).astype(dtype)


def assert_same(actual, expected):
    """The same type, shape and values. NaN equals NaN, and the sign of a zero is free."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.type.__module__ == "ml_dtypes":
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))
