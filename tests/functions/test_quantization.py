"""`quantize` and `dequantize`, against exact arithmetic."""

from fractions import Fraction

import numpy as np
import pytest

import actkit
from tests.arrays import assert_same, sample

no_cupy = pytest.mark.no_cupy


def quantized(x, scale, zero_point, dtype="int8"):
    """Python rounds a fraction's ties to even."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    one = np.frompyfunc(lambda x, scale, zero: min(max(round(Fraction(x) / Fraction(scale)) + zero, low), high), 3, 1)
    return one(np.float64(x), scale, zero_point).astype(dtype)


@pytest.mark.parametrize("zero_point", [0, 3, -128])
@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(each, marks=no_cupy) for each in ("float16", "float64", "int16"))]
)
def test_ties_go_to_even_before_the_zero_point_is_added(backend, dtype, zero_point):
    x = np.arange(-1200, 1200).astype(dtype)
    for scale in (4, 6.0):
        assert_same(
            backend.numpy(actkit.quantize(backend.array(x), scale, zero_point)), quantized(x, scale, zero_point)
        )


@pytest.mark.writes
@no_cupy
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "int64"])
def test_it_saturates_in_the_type_of_dtype_or_out(backend, dtype):
    x = np.float32([-3e38, -1e10, -70000, -129, -1.25, 0, 0.75, 63, 200, 70000, 3e38])
    true, out = quantized(x, 0.5, 0, dtype), backend.array(np.ones(x.shape, dtype))
    assert_same(backend.numpy(actkit.quantize(backend.array(x), 0.5, dtype=dtype)), true)
    assert actkit.quantize(backend.array(x), 0.5, out=out) is out
    assert_same(backend.numpy(out), true)


def test_infinities_saturate_and_nan_gives_zero(backend):
    result = actkit.quantize(backend.array(np.float32([-np.inf, np.inf, np.nan])), 0.1, 5)
    assert_same(backend.numpy(result), np.int8([-128, 127, 0]))


@pytest.mark.writes
@no_cupy
def test_dtype_sets_the_range_when_out_is_wider(backend):
    out = backend.array(np.ones(3, np.int16))
    actkit.quantize(backend.array(np.float32([-5, 7, 300])), 1, dtype="uint8", out=out)
    assert_same(backend.numpy(out), np.int16([0, 7, 255]))


@pytest.mark.parametrize("axis", [pytest.param(0, marks=no_cupy), 1, pytest.param(-1, marks=no_cupy)])
def test_a_1d_parameter_lies_along_axis(backend, axis):
    x, scale, zero_point = sample((3, 3, 3)), np.float32([0.25, 0.0625, 2]), np.uint8([128, 3, 250])
    along = [np.moveaxis(each[:, None, None], 0, axis) for each in (np.float64(scale), np.int64(zero_point))]
    true = quantized(x, *along, "uint8")
    for parameters in [(scale, zero_point), (scale.tolist(), zero_point.tolist())]:
        q = actkit.quantize(backend.array(x), *parameters, axis=axis, dtype="uint8")
        assert_same(backend.numpy(q), true)
        assert_same(
            backend.numpy(actkit.dequantize(q, *parameters, axis=axis)), np.float32((true - along[1]) * along[0])
        )
    assert_same(backend.numpy(actkit.quantize(backend.array(x), np.float32(along[0]), 7)), quantized(x, along[0], 7))


@no_cupy
@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 255), ("int8", -128), ("int8", 127), ("uint16", 40000)])
def test_dequantize_does_not_wrap_and_rounds_once(backend, dtype, zero_point):
    q, scale = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype), np.float32(0.1)
    true = np.float32((np.int64(q) - zero_point) * np.float64(scale))
    for zero in (zero_point, np.array(zero_point, dtype)):
        assert_same(backend.numpy(actkit.dequantize(backend.array(q), scale, zero)), true)
    assert_same(actkit.quantize(true, scale, zero_point, dtype=dtype), q)


@no_cupy
def test_dequantize_subtracts_wide_integers_exactly(backend):
    q = backend.array(np.int32([2**30 + 1, 2**30 - 3]))
    assert_same(backend.numpy(actkit.dequantize(q, 0.5, 2**30, dtype="float32")), np.float32([0.5, -1.5]))


def test_dequantize_to_half_precision():
    q, out = np.int8([-128, 1, 127]), np.ones(3, np.float16)
    assert_same(actkit.dequantize(q, 0.25, dtype="float16"), np.float16([-32, 0.25, 31.75]))
    assert actkit.dequantize(q, 0.25, 1, out=out) is out and out.tolist() == [-32.25, 0, 31.5]
