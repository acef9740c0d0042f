"""The type of a result, the type that it is computed in, and the conversions on the way in and out."""

import itertools
import math

import numpy as np
import pytest

import actkit
from tests.arrays import BFLOAT16, FLOATS, INTEGERS, assert_same, noise, rounded, sample

nan, inf = np.nan, np.inf


def some_on_cupy(cases, chosen):
    """A grid in which only the chosen cases also run on CuPy."""
    return [pytest.param(case, marks=() if case in chosen else pytest.mark.no_cupy, id=str(case)) for case in cases]


def extremes(dtype):
    info = np.iinfo(dtype)
    return np.array([info.min, info.min + 1, info.min // 2, 0, 1, 7, info.max // 2 + 1, info.max - 1, info.max], dtype)


@pytest.mark.also_on("cuda-tensors")
class TestResultType:
    @pytest.mark.parametrize("dtype", FLOATS)
    def test_floats_stay_what_they_are(self, backend, dtype):
        x = sample(50, dtype)
        assert_same(backend.numpy(actkit.negative(backend.array(x))), -x)

    @pytest.mark.parametrize(
        "pair",
        some_on_cupy(itertools.permutations(FLOATS, 2), [("float16", "bfloat16"), ("float64", "float32")]),
    )
    def test_the_widest_float_wins(self, backend, pair):
        a, b = sample(20, pair[0]), sample(20, pair[1], seed=1)
        expected = (a.astype(float) + b.astype(float)).astype("float64" if "float64" in pair else "float32")
        assert_same(backend.numpy(actkit.add(backend.array(a), backend.array(b))), expected)

    @pytest.mark.parametrize("dtype", ["float16", "float32"])
    @pytest.mark.parametrize("other", [2, 2.0, np.float64(2), np.int64(2), [2.0], [2]], ids=repr)
    def test_scalars_and_lists_never_widen(self, backend, dtype, other):
        x = sample(20, dtype)
        assert_same(backend.numpy(actkit.multiply(backend.array(x), other)), x + x)

    @pytest.mark.parametrize("dtype", ["bool", "uint8", "int64"])
    def test_integer_and_bool_arrays_never_widen(self, backend, dtype):
        x, mask = sample(20), (np.arange(20) % 2).astype(dtype)
        result = actkit.multiply(backend.array(x), backend.array(mask))
        assert_same(backend.numpy(result), x * mask.astype(np.float32))

    def test_parameters_never_widen(self, backend):
        x = sample(20)
        assert_same(backend.numpy(actkit.clamp_min(backend.array(x), backend.array(np.zeros(20)))), np.maximum(x, 0))

    def test_a_0d_array_is_an_array_and_does_widen(self, backend):
        x = sample(20)
        assert_same(backend.numpy(actkit.add(backend.array(x), backend.array(np.float64(0.1)))), x.astype(float) + 0.1)

    @pytest.mark.parametrize("dtype", ["bool", *INTEGERS])
    def test_integers_become_the_float_that_fits_their_width(self, backend, dtype):
        x = np.array([False, True]) if dtype == "bool" else extremes(dtype)
        expected = x.astype(np.float32 if x.itemsize <= 2 else np.float64) / 4
        assert_same(backend.numpy(actkit.divide(backend.array(x), 4)), expected)

    @pytest.mark.parametrize(
        ("value", "dtype"),
        [(4, "float64"), (4.0, "float64"), (np.float32(4), "float32"), (BFLOAT16.type(4), "bfloat16")],
        ids=repr,
    )
    def test_a_scalar_alone(self, value, dtype):
        assert_same(np.asarray(actkit.sqrt(value)), np.array(2, dtype))


@pytest.mark.also_on("jax", "dask", "cuda-tensors")
class TestWorkingType:
    @pytest.mark.writes
    def test_integers_are_converted_before_any_arithmetic(self, backend):
        x = backend.array(np.uint8([1, 255]))
        assert_same(backend.numpy(actkit.subtract(x, 128, dtype="float32")), np.float32([-127, 127]))
        assert_same(backend.numpy(actkit.subtract(x, 128.0)), np.float32([-127, 127]))
        out = actkit.add(x, x, out=backend.array(np.zeros(2, np.float32)))
        assert_same(backend.numpy(out), np.float32([2, 510]))

    @pytest.mark.skip_on("torch", reason="torch's sqrt is not always correctly rounded")
    @pytest.mark.writes
    def test_float64_dtype_or_out_computes_in_float64(self, backend):
        x = np.abs(noise(30))
        true = np.sqrt(x.astype(float))
        assert_same(backend.numpy(actkit.sqrt(backend.array(x), dtype="float64")), true)
        assert_same(backend.numpy(actkit.sqrt(backend.array(x), out=backend.array(np.zeros(30)))), true)

    def test_a_narrow_dtype_does_not_narrow_the_arithmetic(self, backend):
        result = actkit.subtract(backend.array([1 + 2**-40]), 1, dtype="float32")
        assert_same(backend.numpy(result), np.float32([2**-40]))

    def test_halves_compute_in_float32(self, backend):
        x = backend.array(np.float16([60000, 1]))
        assert_same(backend.numpy(actkit.multiply(x, x, dtype="float32")), np.float32([3.6e9, 1]))
        assert_same(backend.numpy(actkit.divide(x, 120000)), np.float16([0.5, 1 / 120000]))

    @pytest.mark.parametrize(("dtype", "step"), [("float16", 2**-10), ("bfloat16", 2**-7)])
    def test_float64_is_rounded_to_a_half_once(self, backend, dtype, step):
        backend.dtype(dtype)
        ties = 1 + step * np.array([0.5, 1.5])
        x = np.concatenate([ties, ties + 2**-40, ties - 2**-40, -ties - 2**-40, [1e300, 1e-300, inf, nan], noise(99)])
        assert_same(backend.numpy(actkit.negative(backend.array(x), dtype=dtype)), rounded(-x, dtype))


class TestDtypeKeyword:
    def test_a_dtype_or_its_name(self, backend):
        x = sample(9)
        for dtype in ("float64", np.float64, np.dtype("float64"), backend.dtype("float64")):
            assert_same(backend.numpy(actkit.abs(backend.array(x), dtype=dtype)), np.abs(x).astype(float))

    @pytest.mark.parametrize(
        "pair",
        some_on_cupy(
            itertools.product(["float32", "float64"], INTEGERS),
            [*(("float32", integer) for integer in INTEGERS), ("float64", "int32"), ("float64", "uint64")],
        ),
    )
    def test_to_integers_rounds_to_even_and_saturates(self, backend, pair):
        source, target = pair
        info = np.iinfo(target)
        edges = np.array([info.min, info.max], source)
        ordinary = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 0.49999997, 126.6, 1e30, -1e30, inf, -inf, nan], source)
        x = np.concatenate([ordinary, edges, np.nextafter(edges, inf), np.nextafter(edges, -inf), edges - 1, edges + 1])
        expected = [0 if math.isnan(v) else round(min(max(v, info.min), info.max)) for v in x.tolist()]
        assert_same(backend.numpy(actkit.negative(backend.array(-x), dtype=target)), np.array(expected, target))


INT_FUNCTIONS = {
    "relu": lambda a: np.maximum(a, 0),
    "abs": np.abs,
    "negative": np.negative,
    "sign": np.sign,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "minimum": np.minimum,
    "maximum": np.maximum,
}


class TestIntFunctions:
    @pytest.mark.parametrize("name", INT_FUNCTIONS)
    @pytest.mark.parametrize("dtype", some_on_cupy(["int8", "uint16", "int32", "int64", "uint64"], ["uint16", "int64"]))
    def test_match_numpy_to_the_ends_of_the_type(self, backend, name, dtype):
        a, b = (grid.ravel() for grid in np.meshgrid(extremes(dtype), extremes(dtype)))
        operands = (a,) if name in ("relu", "abs", "negative", "sign") else (a, b)
        result = getattr(actkit, name)(*map(backend.array, operands))
        assert_same(backend.numpy(result), INT_FUNCTIONS[name](*operands))

    @pytest.mark.parametrize("pair", [("int8", "uint8"), ("uint16", "int64"), ("uint8", "uint32")], ids=str)
    def test_promote_as_numpy_does(self, backend, pair):
        a, b = map(extremes, pair)
        assert_same(backend.numpy(actkit.add(backend.array(a), backend.array(b))), a + b)

    def test_python_integers_take_the_arrays_type(self, backend):
        x = np.uint8([1, 200])
        assert_same(backend.numpy(actkit.add(backend.array(x), 100)), np.uint8([101, 44]))

    def test_clip_keeps_every_digit(self, backend):
        x = backend.array(np.int64([-(2**63), 2**60 + 1, 2**63 - 1]))
        assert_same(backend.numpy(actkit.clip(x, -5, 2**62 + 1)), np.int64([-5, 2**60 + 1, 2**62 + 1]))
        assert_same(backend.numpy(actkit.clamp_min(x, 2**60 + 3)), np.int64([2**60 + 3, 2**60 + 3, 2**63 - 1]))
        assert_same(backend.numpy(actkit.clip(x, 9, 3)), np.int64([3, 3, 3]))

    def test_clip_takes_bounds_beyond_the_type(self, backend):
        x = np.uint8([0, 9, 255])
        assert_same(backend.numpy(actkit.clip(backend.array(x), -1, 1000)), x)

    def test_a_float_bound_makes_the_result_float(self, backend):
        assert_same(backend.numpy(actkit.clip(backend.array(np.int16([0, 9])), 0.5, 3)), np.float32([0.5, 3]))

    def test_isnan_and_isinf_of_integers_are_false(self, backend):
        x = backend.array(extremes("int64"))
        assert_same(backend.numpy(actkit.isnan(x)), np.zeros(9, bool))
        assert_same(backend.numpy(actkit.isinf(x)), np.zeros(9, bool))


@pytest.mark.parametrize(
    ("source", "target"),
    [("uint8", "int8"), ("int16", "uint16"), ("uint32", "int32"), ("uint64", "int64"), ("int64", "uint64")],
)
def test_nothing_wraps_on_the_way_to_the_other_sign(source, target):
    a, b = np.array([3, np.iinfo(source).max], source), np.array([5, 1], source)
    for function, true in (actkit.subtract, a.astype(object) - b.tolist()), (actkit.add, a.astype(object) + b.tolist()):
        assert function(a, b, dtype=target).tolist() == true.clip(np.iinfo(target).min, np.iinfo(target).max).tolist()


def test_onnx_truncates_a_quotient_on_the_way_to_the_other_sign():
    a, b = np.uint64([7, 2**62 + 1]), np.uint64([2, 1])
    assert actkit.onnx.lookup("Div")(a, b, dtype="int64").tolist() == [3, 2**62 + 1]
