"""The call keywords, the kinds of argument, and the five families of core functions."""

import numpy as np
import pytest

import actkit
import actkit.onnx
from reference.catalog import BY_NAME, ulp_error
from tests import memory
from tests.arrays import BFLOAT16, FLOATS, assert_same, compiled_only, noise, rounded, sample

nan, inf = np.nan, np.inf


def assert_accurate(backend, name, result, *operands):
    function = BY_NAME[name]
    true = function.reference(*operands)
    if not backend.compiled and result.itemsize == 2:
        assert ulp_error(result, true, floor=2.0**-118).max(initial=0) <= 1
    elif not backend.compiled:
        assert ulp_error(result, true, floor=2.0**-118, relative=True).max(initial=0) <= 3e-5
    else:
        bound = 0.51 if result.itemsize == 2 else function.bound.ulp + 1  # the accuracy tests know when FMA saves the 1
        assert ulp_error(result, true, floor=2.0**-118).max(initial=0) <= bound


@pytest.mark.also_on("cuda-tensors")
@pytest.mark.writes
class TestOut:
    def test_is_written_and_returned(self, backend):
        x = sample((5, 7))
        given, out = backend.array(x), backend.array(np.full_like(x, nan))
        assert actkit.relu(given, out=out) is out
        assert_same(backend.numpy(out), np.maximum(x, 0))
        assert_same(backend.numpy(given), x)

    def test_none_means_a_new_array(self, backend):
        given = backend.array(np.float32([-1, 2]))
        result = actkit.relu(given, out=None, inplace=False, dtype=None, order="K", precision=None)
        assert_same(backend.numpy(result), np.float32([0, 2]))
        assert_same(backend.numpy(given), np.float32([-1, 2]))

    @pytest.mark.parametrize("dtype", FLOATS)
    def test_may_be_any_float(self, backend, dtype):
        x = noise(40)
        out = actkit.negative(backend.array(x), out=backend.array(np.zeros(40, dtype)))
        assert_same(backend.numpy(out), rounded(-x, dtype))

    def test_has_the_broadcast_shape(self, backend):
        a, b = sample((4, 1)), sample(6, seed=1)
        out = actkit.add(backend.array(a), backend.array(b), out=backend.array(np.zeros((4, 6), np.float32)))
        assert_same(backend.numpy(out), a + b)

    def test_may_safely_hold_an_integer_or_bool_result(self, backend):
        out = actkit.relu(backend.array(np.int8([-3, 100])), out=backend.array(np.zeros(2, np.int32)))
        assert_same(backend.numpy(out), np.int32([0, 100]))
        out = actkit.isnan(backend.array(np.float32([nan, 1])), out=backend.array(np.full(2, 7, np.uint8)))
        assert_same(backend.numpy(out), np.uint8([1, 0]))

    def test_may_be_an_integer_with_the_same_dtype(self, backend):
        out = backend.array(np.zeros(3, np.uint8))
        actkit.relu(backend.array(np.float32([-1, 2.5, 300])), out=out, dtype="uint8")
        assert_same(backend.numpy(out), np.uint8([0, 2, 255]))

    def test_repeated_calls_use_each_calls_own_arguments(self, backend):
        for seed, low in enumerate([-1.0, 0.5, -0.0, 3, 0.5]):
            x, out = sample(33, seed=seed), backend.array(np.zeros(33, np.float32))
            actkit.clamp_min(backend.array(x), low, out=out)
            assert_same(backend.numpy(out), np.maximum(x, np.float32(low)))

    def test_new_results_are_distinct_arrays(self, backend):
        results = [actkit.relu(backend.array(np.float32([value]))) for value in range(4)]
        assert [backend.numpy(result)[0] for result in results] == [0, 1, 2, 3]


@pytest.mark.also_on("cuda-tensors")
@pytest.mark.writes
class TestInPlace:
    @pytest.mark.parametrize("name", ["relu", "sigmoid", "exp", "sqrt"])
    def test_any_length(self, backend, name):
        for length in [*range(70), 127, 128, 129, 1023, 1024, 1025, 4099]:
            x = noise(length, seed=length)
            given = backend.array(x)
            assert getattr(actkit, name)(given, inplace=True) is given
            assert_accurate(backend, name, backend.numpy(given), x)

    @pytest.mark.skip_on(
        "torch", "cuda-tensors", reason="torch has no negative steps", when=lambda index, **_: index[0].step == -1
    )
    @pytest.mark.parametrize("name", ["relu", "sigmoid", "exp", "sqrt"])
    @pytest.mark.parametrize("index", [np.s_[:, ::2], np.s_[::-1, ::-1], np.s_[1:-1, 5:], np.s_[:, 3]], ids=str)
    def test_a_view_changes_nothing_around_it(self, backend, name, index):
        x = noise((9, 85))
        given = backend.array(x)
        getattr(actkit, name)(given[index], inplace=True)
        after = backend.numpy(given).copy()
        assert_accurate(backend, name, after[index], x[index])
        after[index] = x[index]
        assert_same(after, x)

    def test_a_binary_function_writes_its_first_operand(self, backend):
        a, b = sample((20, 10)), sample(10, seed=1)
        first, second = backend.array(a), backend.array(b)
        assert actkit.subtract(first, second, inplace=True) is first
        assert_same(backend.numpy(first), a - b)
        assert_same(backend.numpy(second), b)

    def test_integers_with_an_integer_result(self, backend):
        given = backend.array(np.int16([-5, 0, 7]))
        assert actkit.relu(given, inplace=True) is given
        assert_same(backend.numpy(given), np.int16([0, 0, 7]))

    @pytest.mark.parametrize("index", [np.s_[:, :], np.s_[::-1, ::2]], ids=str)
    def test_allocates_no_array(self, index):
        x = noise((1024, 1024))[index]
        actkit.sigmoid(x, inplace=True)
        with memory.tracing():
            actkit.sigmoid(x, inplace=True)
            peak = memory.peak()
        assert peak < x.nbytes / 16


@pytest.mark.also_on("cuda-tensors")
class TestOrder:
    @compiled_only
    @pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 2, 0), (2, 0, 1)], ids=str)
    @pytest.mark.parametrize("order", "KCF")
    def test_layout_of_a_new_result(self, backend, axes, order):
        x = sample((4, 5, 6))
        result = actkit.relu(backend.array(x).transpose(axes), order=order)
        assert result.strides == np.empty_like(x.transpose(axes), order=order).strides
        assert_same(backend.numpy(result), np.maximum(x, 0).transpose(axes))

    @compiled_only
    def test_the_default_is_dense_and_follows_the_large_operand(self, backend):
        x, bias = sample((8, 12)), sample(8, seed=1)
        result = actkit.add(backend.array(x)[:, ::2].T, backend.array(bias))
        assert result.flags.f_contiguous
        assert_same(backend.numpy(result), x[:, ::2].T + bias)

    @pytest.mark.parametrize("order", "KCF")
    def test_values_never_depend_on_it(self, backend, order):
        x = sample((3, 4))
        assert_same(backend.numpy(actkit.abs(backend.array(x), order=order)), np.abs(x))


@pytest.mark.also_on("cuda-tensors")
class TestArguments:
    @pytest.mark.writes
    def test_a_0d_array_gives_a_0d_array(self, backend):
        given = backend.array(np.float32(-2))
        result = actkit.abs(given)
        assert type(result) is type(given)
        assert_same(backend.numpy(result), np.float32(2))
        assert actkit.negative(given, inplace=True) is given
        assert_same(backend.numpy(given), np.float32(2))

    @pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0, 4)], ids=str)
    def test_empty(self, backend, shape):
        x = np.zeros(shape, np.float32)
        assert_same(backend.numpy(actkit.sigmoid(backend.array(x))), x)
        assert_same(backend.numpy(actkit.add(backend.array(x), backend.array(np.ones(1, np.float32)))), x)

    @pytest.mark.parametrize(
        ("value", "expected"),
        [
            (-2.0, np.float64(2)),
            (np.float32(-2), np.float32(2)),
            (np.float16(-2), np.float16(2)),
            (np.int8(-2), np.int8(2)),
        ],
    )
    def test_a_scalar_gives_a_numpy_scalar(self, value, expected):
        result = actkit.abs(value)
        assert type(result) is type(expected)
        assert result == expected

    def test_lists_and_tuples(self):
        assert_same(actkit.relu([[-1.0, 2.0], [3.0, -4.0]]), [[0.0, 2.0], [3.0, 0.0]])
        assert_same(actkit.sqrt((4, 9)), [2.0, 3.0])
        assert_same(actkit.relu([]), np.zeros(0))

    def test_numbers_and_lists_go_with_any_library(self, backend):
        x = sample((5, 3))
        assert_same(backend.numpy(actkit.subtract(2, backend.array(x))), 2 - x)
        assert_same(backend.numpy(actkit.multiply(backend.array(x), [1, -2, 0.5])), x * np.float32([1, -2, 0.5]))

    @pytest.mark.parametrize("kind", ["list", "numpy", "own"])
    def test_parameters_may_be_arrays(self, backend, kind):
        x, low = sample((5, 3)), np.float32([-1, 0, 2])
        given = {"list": low.tolist(), "numpy": low, "own": backend.array(low)}[kind]
        assert_same(backend.numpy(actkit.clip(backend.array(x), given, max=4)), np.clip(x, low, 4))

    def test_a_changed_parameter_array_is_read_again(self, backend):
        x, low = sample((5, 3)), np.float32([-1, 0, 2])
        for _ in range(3):
            assert_same(backend.numpy(actkit.clamp_min(backend.array(x), low)), np.maximum(x, low))
            low += 1

    def test_a_parameter_may_enlarge_the_result(self, backend):
        x, high = sample(3), sample((4, 1), seed=1)
        assert_same(backend.numpy(actkit.clamp_max(backend.array(x), high)), np.minimum(x, high))

    def test_the_operands_choose_the_backend(self, backend):
        assert actkit.backend_for(backend.array(np.zeros(1))).name == backend.runs_on

    def test_no_floating_point_warnings(self, backend):
        x = backend.array(np.float32([-100, -1, 0, 1e38, inf, nan]))
        with np.errstate(all="raise"):
            roots, powers = actkit.sqrt(x), actkit.exp(x)
        assert np.isnan(backend.numpy(roots)[[0, 1, 5]]).all()
        assert_same(backend.numpy(powers)[2:], np.float32([1, inf, inf, nan]))


HALF_OPERATORS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}


class TestHalfPrecision:
    @pytest.mark.parametrize("operator", HALF_OPERATORS)
    @pytest.mark.parametrize("shapes", [((3, 40), (3, 40)), ((3, 40), (40,)), ((3, 1), (1, 40))], ids=str)
    def test_arithmetic_on_float16_arrays(self, backend, operator, shapes):
        a, b = noise(shapes[0], "float16"), noise(shapes[1], "float16", seed=1)
        result = actkit.onnx.lookup(operator)(backend.array(a), backend.array(b))
        assert_same(backend.numpy(result), rounded(HALF_OPERATORS[operator](a.astype(float), b), "float16"))

    @pytest.mark.parametrize("operator", HALF_OPERATORS)
    @pytest.mark.parametrize("precision", ["float16", "bfloat16"])
    def test_arithmetic_in_float32_storage(self, backend, operator, precision):
        a, b = noise((3, 40)), noise(40, seed=1)
        result = actkit.onnx.lookup(operator)(backend.array(a), backend.array(b), precision=precision)
        true = HALF_OPERATORS[operator](rounded(a, precision).astype(float), rounded(b, precision).astype(float))
        assert_same(backend.numpy(result), rounded(true, precision).astype(np.float32))

    @compiled_only
    @pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh", "negative", "abs"])
    def test_unary_functions_in_both_storages(self, backend, name):
        x = noise(300)
        halves = x.astype(np.float16)
        assert_accurate(backend, name, backend.numpy(getattr(actkit, name)(backend.array(halves))), halves)
        wide = backend.numpy(getattr(actkit, name)(backend.array(x), precision="float16"))
        assert_same(wide, wide.astype(np.float16).astype(np.float32))
        assert_accurate(backend, name, wide.astype(np.float16), halves)

    def test_precision_overflows_and_underflows_as_the_half_type_does(self, backend):
        x = np.float32([65519, 65520, -1e9, 2**-24, 2**-25, 1.5 * 2**-24, nan])
        result = actkit.negative(backend.array(x), precision="float16")
        assert_same(backend.numpy(result), np.float32([-65504, -inf, inf, -(2**-24), 0, -(2**-23), nan]))

    def test_precision_leaves_parameters_alone(self, backend):
        slope = 1 + 0.45 * 2**-10  # as a float16 it would be 1
        result = actkit.leaky_relu(backend.array(np.float32([-2047])), slope, precision="float16")
        assert_same(backend.numpy(result), np.float32([-2048]))

    @pytest.mark.parametrize(("precision", "step"), [("float16", 2**-10), ("bfloat16", 2**-7)])
    def test_precision_rounds_float64_once(self, backend, precision, step):
        result = actkit.abs(backend.array([1 + step / 2 + 2**-40, 1 + step / 2]), precision=precision)
        assert_same(backend.numpy(result), [1 + step, 1])

    def test_an_unknown_operator_is_none(self):
        assert actkit.onnx.lookup("Conv") is None


class TestFastTanh:
    def test_saturates(self, backend):
        x = np.float32([3, 3.0001, 10, 1e30, inf])
        for sign in (1, -1):
            assert_same(backend.numpy(actkit.fast_tanh(backend.array(sign * x))), sign * np.ones_like(x))

    def test_stays_near_tanh_and_in_range(self, backend):
        x = np.concatenate([np.linspace(-6, 6, 2001), np.linspace(2.9, 3, 2001)]).astype(np.float32)
        result = backend.numpy(actkit.fast_tanh(backend.array(x)))
        assert np.abs(result - np.tanh(x.astype(float))).max() <= 0.024
        assert np.abs(result).max() <= 1

    def test_bare_formula_does_not_saturate(self, backend):
        x = np.float32([0, 1, -3, 10, nan])
        result = actkit.fast_tanh(backend.array(x), saturate=False)
        assert_same(backend.numpy(result), np.float32([0, 28 / 36, -1, 1270 / 927, nan]))


SPECIAL = [-inf, -2.5, -0.0, 0.0, 0.5, 3, inf, nan]


class TestExactFunctions:
    @pytest.mark.parametrize(
        ("name", "keywords", "expected"),
        [
            ("neg", {}, [inf, 2.5, 0, 0, -0.5, -3, -inf, nan]),
            ("sign", {}, [-1, -1, 0, 0, 1, 1, 1, nan]),
            ("relu", {}, [0, 0, 0, 0, 0.5, 3, inf, nan]),
            ("clamp", {"min": -1, "max": 2}, [-1, -1, 0, 0, 0.5, 2, 2, nan]),
            ("clamp", {"min": 2, "max": -1}, [-1] * 7 + [nan]),
            ("clamp", {"min": -1, "max": nan}, [nan] * 8),
            ("clamp", {"min": nan, "max": 2}, [nan] * 8),
            ("clamp", {}, SPECIAL),
            ("clamp_min", {"min": 0.25}, [0.25] * 4 + [0.5, 3, inf, nan]),
            ("clamp_max", {"max": -1}, [-inf, -2.5] + [-1] * 5 + [nan]),
        ],
        ids=str,
    )
    @pytest.mark.parametrize("dtype", ["float16", "float32"])
    def test_special_values(self, backend, name, keywords, expected, dtype):
        result = getattr(actkit, name)(backend.array(np.array(SPECIAL, dtype)), **keywords)
        assert_same(backend.numpy(result), np.array(expected, dtype))

    @pytest.mark.parametrize("name", ["negative", "sqrt", "tanh"])
    def test_the_sign_of_zero(self, backend, name):
        result = backend.numpy(getattr(actkit, name)(backend.array(np.float32([0.0, -0.0]))))
        assert np.signbit(result).tolist() == [name == "negative", name != "negative"]

    @pytest.mark.parametrize("dtype", [None, "bool", "uint8", "int32", "int64", "float32"])
    def test_isnan_and_isinf_with_a_chosen_type(self, backend, dtype):
        x = np.float32(SPECIAL)
        for name in ("isnan", "isinf"):
            result = getattr(actkit, name)(backend.array(x), dtype=dtype)
            assert_same(backend.numpy(result), getattr(np, name)(x).astype(dtype or bool))

    @pytest.mark.parametrize("positive", [True, False])
    @pytest.mark.parametrize("negative", [True, False])
    def test_isinf_by_sign(self, backend, positive, negative):
        result = actkit.isinf(backend.array(np.float32([inf, -inf, nan, 1])), positive=positive, negative=negative)
        assert_same(backend.numpy(result), [positive, negative, False, False])

    @pytest.mark.parametrize(
        ("alias", "name"), [("neg", "negative"), ("sub", "subtract"), ("mul", "multiply"), ("clamp", "clip")]
    )
    def test_aliases(self, alias, name):
        assert getattr(actkit, alias) is getattr(actkit, name)


class TestHardswish:
    @pytest.mark.parametrize("dtype", ["float16", "float32"])
    def test_across_both_kinks(self, backend, dtype):
        x = np.linspace(-5, 5, 641).astype(dtype)
        assert_accurate(backend, "hardswish", backend.numpy(actkit.hardswish(backend.array(x))), x)

    @pytest.mark.parametrize(("dtype", "large"), [(np.float16, 11648), (BFLOAT16, 1e38), (np.float32, 1e38)], ids=str)
    def test_limits_and_no_overflow_on_the_way(self, backend, dtype, large):
        result = actkit.hardswish(backend.array(np.array([-inf, -3, 3, large, inf, nan], dtype)))
        assert_same(backend.numpy(result), np.array([0, 0, 3, large, inf, nan], dtype))
