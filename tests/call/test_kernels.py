"""User kernels: NumPy and array API code, decorated as it stands, and the two preprocessing functions."""

import functools
import inspect
import math
import pickle

import numpy as np
import pytest
import scipy.special
from array_api_compat import array_namespace

import actkit
from tests.arrays import FLOATS, INTEGERS, assert_same, assert_same_bits, noise, rounded, sample

no_cupy = pytest.mark.no_cupy
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def run(backend, function, *arrays, **keywords):
    """`function` as a kernel on the backend, from NumPy arrays to NumPy arrays."""
    kernel = function if isinstance(function, actkit.Kernel) else actkit.kernel(function)
    result = kernel(*map(backend.array, arrays), **keywords)
    return tuple(map(backend.numpy, result)) if isinstance(result, tuple) else backend.numpy(result)


def window_in_numpy(ct, /, lo, hi):
    return (np.clip(ct - 1024, lo, hi) - lo) / (hi - lo)


def window_in_the_standard(ct, /, lo, hi):
    xp = array_namespace(ct, lo, hi)
    return xp.divide(xp.clip(ct - 1024, min=lo, max=hi) - lo, xp.subtract(hi, lo))


def window_in_place(ct, /, lo, hi):
    ct = ct.astype(np.float32)
    ct -= 1024
    np.clip(ct, lo, hi, out=ct)
    ct -= lo
    ct /= hi - lo
    return ct


def window_from_kernels(ct, /, lo, hi):
    return (actkit.clip(actkit.subtract(ct, 1024), lo, hi) - lo) / (hi - lo)


@pytest.mark.parametrize("window", [window_in_numpy, window_in_the_standard, window_in_place, window_from_kernels])
def test_every_style_gives_numpys_bits(backend, window):
    ct = np.arange(-2000, 3000, 7, dtype=np.int16)
    assert_same_bits(run(backend, window, ct, lo=-100, hi=300.5), window_in_numpy(np.float32(ct), -100, 300.5))


def through_an_alias(x):
    y = alias = x * 2
    y += 1
    y **= 2
    y //= 3
    y %= 5
    return alias


def beside_a_copy(x):
    y = x * 2
    copy = y.copy()
    y -= 1
    return copy * y


def into_a_buffer(x):
    y = np.empty_like(x)
    np.multiply(x, 3, out=y)
    np.sqrt(y, y, where=y > 0)
    return y


def comparing_into_floats(x):
    y = x * 1
    np.greater(x, 0, out=y)
    return y


def narrowing_a_mask(x):
    mask = x > -4
    mask &= x < 4
    mask ^= x == 0
    mask |= x == 8
    return mask


def counting_in_integers(x):
    y = x.astype(np.int32)
    y += 3
    return y


def changing_a_reduction(x):
    top = before = array_namespace(x).max(x)
    top += 1
    return x * top - before


def filling_with_a_reduction(x):
    y = x * 1
    np.add(x.max(), 1, out=y)
    return y / y.sum()


def cleaning_in_place(x):
    y = x / x
    np.nan_to_num(y, copy=False, nan=5)
    return y


# fmt: off
IDIOMS = {
    **{function.__name__: function for function in [
        through_an_alias, beside_a_copy, into_a_buffer, comparing_into_floats, narrowing_a_mask, counting_in_integers,
        changing_a_reduction, filling_with_a_reduction, cleaning_in_place,
    ]},
    "reflected": lambda x: (1 - x) * (3 / x) + 7 // x + 7 % x,
    "captured on the left": lambda x: np.where(STD.__lt__(x), MEAN - x, MEAN.clip(x, 5)),
    "unary": lambda x: abs(-x) * +x + x.real + x.imag,
    "methods": lambda x: x.clip(-2, 3) + x.clip(max=1) + x.clip(0) + (x / 3).round(1) + x.round(-1),
    "clip": lambda x: np.clip(x, None, 1) + np.clip(x, a_min=0, a_max=None) + np.clip(x, 2, 1, dtype=np.float32),
    "where": lambda x: np.where(x, 1 / x, 0) + np.where(True, x, 9) + np.where(False, 9, x),
    "bool where": lambda x: np.where(x > 0, x > 2, True) & ~(x == 1),
    "guarded division": lambda x: np.divide(1, x, out=np.zeros_like(x), where=x != 0),
    "select": lambda x: np.select([x < -1, x < 2], [0, x * x], default=-x),
    "mask as a number": lambda x: x * (x > 0) + (x < -3),
    "logic of numbers": lambda x: np.logical_xor(np.logical_and(x, x - 1), np.logical_not(x + 1)),
    "isclose": lambda x: np.isclose(1 / x, 1 / (x + 0.01), rtol=0.01),
    "divmod": lambda x: (*divmod(x, 3), *np.modf(x)),
    "powers": lambda x: x**2 + x**-1 + x**1 + abs(x) ** 0.5 + np.square(x),
    "ignoring NaN": lambda x: np.fmax(np.sqrt(x), 1) + np.fmin(2, np.sqrt(x)) + np.fmod(x, 3) + np.heaviside(x, 0.5),
    "filled": lambda x: np.full_like(x, 2.5) + np.ones_like(x, dtype=bool) + np.zeros_like(x > 0),
    "keywords": lambda x: np.multiply(x, 2, dtype=np.float16, casting="unsafe"),
    "python's sum": lambda x: sum(x * weight for weight in (1, 2, 4)),
    "shape": lambda x: x * x.ndim / x.shape[-1] + x.size + np.shape(x)[0] * np.size(x, 1) * np.ndim(x),
    "types": lambda x: x * x.dtype.type(0.1) + np.finfo(x.dtype).eps + np.result_type(x, 1.0).type(2),
    "questions": lambda x: -x if hasattr(x, "fillna") or np.iscomplexobj(x) else x,
    "identity": lambda x: x,
}
# fmt: on


@pytest.mark.skip_on(
    "torch",
    reason="torch's sqrt is inexact",
    when=lambda idiom, **_: idiom in ("into_a_buffer", "ignoring NaN", "powers"),
)
@no_cupy
@pytest.mark.parametrize("idiom", IDIOMS)
def test_numpy_idioms(backend, idiom):
    x = np.arange(-64, 65, dtype=np.float32).reshape(-1, 3) / 8
    with np.errstate(all="ignore"):
        expected = IDIOMS[idiom](x.copy())
    if idiom in ("through_an_alias", "changing_a_reduction"):  # what `+=` changes depends on the library
        expected = np.array(backend.numpy(IDIOMS[idiom](backend.array(x.copy()))))
    backend.array(expected)  # skips a type that the library lacks
    assert_same(np.array(run(backend, IDIOMS[idiom], x)), expected)


@no_cupy
def test_the_namespace_has_types_constants_and_asarray(backend):
    def formula(x):
        xp = array_namespace(x)
        assert xp.isdtype(x.dtype, "real floating") and not hasattr(xp, "fft")
        weights = xp.asarray([1, 2, 3], dtype=x.dtype, device=x.device)
        return xp.astype(xp.where(x > xp.pi, xp.inf, x * weights), xp.float64)

    x = sample((5, 3))
    assert_same(run(backend, formula, x), np.float64(np.where(x > np.pi, np.inf, x * [1, 2, 3])))


def test_scipy_functions_are_traced(backend):
    def formula(x):
        return scipy.special.expit(x) + scipy.special.erf(x) * scipy.special.erfc(x) + scipy.special.ndtr(x) + 4

    x = noise(100)
    np.testing.assert_allclose(run(backend, formula, x), formula(np.float64(x)), rtol=2e-6)


@no_cupy
def test_functions_spelled_out_from_others(backend):
    def formula(x):
        return np.logaddexp2(x, [1, 2, 3]), np.deg2rad(x), np.degrees(x), x**3, np.reciprocal(x)

    x = noise((30, 3))
    np.testing.assert_allclose(run(backend, formula, x), formula(np.float64(x)), rtol=5e-7)


def test_in_place_operators_leave_the_callers_array_alone(backend):
    @actkit.kernel
    def bump(x):
        x += 1
        return x

    x = backend.array(sample(9))
    assert_same(backend.numpy(bump(x)), sample(9) + 1)
    assert_same(backend.numpy(x), sample(9))
    assert_same(run(backend, lambda x: bump(x) * x, sample(9)), (sample(9) + 1) * sample(9))


@no_cupy
@pytest.mark.writes
def test_a_result_is_never_the_argument_itself(backend):
    x = backend.array(sample(9))
    first, second = actkit.kernel(lambda x: (x, x))(x)
    first[...] = 100
    assert_same(backend.numpy(x), sample(9))
    assert_same(backend.numpy(second), sample(9))


@no_cupy
def test_an_inner_kernel_takes_the_call_keywords(backend):
    halves = actkit.kernel(lambda x: (x / 2, x > 0))

    def outer(x):
        y, positive = halves(x)
        actkit.relu(y, inplace=True)
        z = actkit.negative(x, out=np.empty_like(x))
        return y * positive + z, actkit.multiply(x, 30, dtype="int8"), actkit.divide(x, 3, precision="float16")

    x = sample(50)
    y, narrow, half = run(backend, outer, x)
    assert_same(y, np.maximum(x / 2, 0) - x)
    assert_same(narrow, np.int8(np.clip(np.rint(x * 30), -128, 127)))
    assert_same(half, np.float32(np.float16(x / 3)))


def test_an_inner_kernel_checks_its_parameters():
    with pytest.raises(ValueError, match="celu: alpha"):
        actkit.kernel(lambda x: actkit.celu(x, alpha=0))(sample(3))


def test_a_kernel_of_captured_values_alone_runs_while_tracing():
    assert_same(actkit.kernel(lambda x: x * actkit.negative(MEAN))(sample(3)), sample(3) * -MEAN)


def three_results(x, y):
    return x * y, x > y, (x * 40).astype(np.uint8)


@pytest.mark.writes
def test_tuples_have_a_type_and_a_shape_each(backend):
    x, y = sample((4, 1)), sample(5, seed=1)
    expected = x * y, x > y, np.uint8(np.clip(x * 40, 0, 255))
    for result, true in zip(run(backend, three_results, x, y), expected, strict=True):
        assert_same(result, true)
    outs = tuple(backend.array(np.zeros_like(true, order="C")) for true in expected)
    returned = actkit.kernel(three_results)(backend.array(x), backend.array(y), out=outs)
    for result, out, true in zip(returned, outs, expected, strict=True):
        assert result is out
        assert_same(backend.numpy(out), true)


@pytest.mark.writes
def test_results_may_be_written_over_each_others_inputs(backend):
    x, y = backend.array(sample(99)), backend.array(sample(99, seed=1))
    actkit.kernel(lambda x, y: (y, x))(x, y, out=(x, y))
    assert_same(backend.numpy(x), sample(99, seed=1))
    assert_same(backend.numpy(y), sample(99))


def test_a_tuple_needs_one_out_for_each_result():
    x, kernel = sample(3), actkit.kernel(lambda x: (x, -x))
    out = np.zeros_like(x)
    for wrong in [{"out": out}, {"out": (out,)}, {"out": (out, out)}, {"inplace": True}]:
        with pytest.raises((TypeError, ValueError), match=r"out|inplace"):
            kernel(x, **wrong)
    assert not out.any()
    assert_same(actkit.kernel(lambda x: (-x,))(x)[0], -x)


def saturated(values, dtype, to_integer):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    exact = [0 if v != v else to_integer(min(max(v, low), high)) for v in values.tolist()]
    return np.array(exact, dtype)


EDGES = [0.5, 0.99, 1.5, 2.5, 127.5, 128, 255.5, 256, 32767.5, 65536, 2**31, 2**32, 2**63, 2**64, 1e30, np.inf, np.nan]


def only_on_cupy(values, *chosen):
    return [pytest.param(value, marks=() if value in chosen else no_cupy) for value in values]


@pytest.mark.parametrize("source", only_on_cupy(["float32", "float64"], "float32"))
@pytest.mark.parametrize("dtype", only_on_cupy(INTEGERS, "uint8", "int64"))
def test_astype_truncates_and_dtype_rounds_and_both_saturate(backend, source, dtype):
    x = np.array([*EDGES, *(-edge for edge in EDGES)], source)
    x = np.concatenate([x, np.nextafter(x, x.dtype.type(0))])
    assert_same(run(backend, lambda x: x.astype(dtype), x), saturated(x, dtype, math.trunc))
    assert_same(run(backend, lambda x: x, x, dtype=dtype), saturated(x, dtype, round))


@pytest.mark.also_on("jax")
@no_cupy
@pytest.mark.parametrize(("source", "dtype"), [("int64", "uint64"), ("uint64", "int64"), ("int32", "int8")])
def test_astype_between_integers_is_exact_or_saturates(backend, source, dtype):
    x = np.array([np.iinfo(source).min, 0, 100, np.iinfo(source).max // 2 - 1, np.iinfo(source).max], source)
    assert_same(run(backend, lambda x: x.astype(dtype), x), saturated(x, dtype, int))


@no_cupy
@pytest.mark.parametrize("dtype", FLOATS)
def test_astype_rounds_once_and_sets_the_type_only_when_returned(backend, dtype):
    x = np.append(noise(99, "float64"), [1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-8 + 2.0**-40, 1e300])
    assert_same(run(backend, lambda x: x.astype(dtype) * 2, x), np.float64(rounded(x, dtype)) * 2)
    backend.dtype(dtype)
    assert_same(run(backend, lambda x: x.astype(dtype), x), rounded(x, dtype))


@no_cupy
def test_astype_takes_python_types_and_the_inputs_own(backend):
    x = np.uint8([0, 100, 200])
    results = run(backend, lambda x: (x.astype(bool), x.astype(float), x.astype(int), (x * 1.5).astype(x.dtype)), x)
    for result, true in zip(results, [x != 0, np.float64(x), np.int64(x), np.uint8([0, 150, 255])], strict=True):
        assert_same(result, true)


@pytest.mark.parametrize("dtype", only_on_cupy(["bool", *INTEGERS], "bool", "uint64"))
def test_integers_are_converted_before_any_arithmetic(backend, dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = np.array([low, low + 1, 0, 1, high // 2, high - 1, high] * 11, dtype)
    wide = x.astype("float32" if x.itemsize <= 2 else "float64")
    assert_same(run(backend, lambda x: (x + x - 128) / 3, x), (wide + wide - 128) / 3)


@no_cupy
def test_parameters_and_captured_arrays_never_widen_the_result(backend):
    wide = np.float64([0.1, 0.2, 0.3])
    x, formula = sample((5, 3)), lambda x, /, p, q, r: x * p + q - r + wide
    result = run(backend, formula, x, wide, q=[1, 2, 3], r=np.float64(0.7))
    assert_same(result, x * np.float32(wide) + np.float32([1, 2, 3]) - np.float32(0.7) + np.float32(wide))
    assert run(backend, lambda x, p: x * p, x, wide).dtype == np.float64


def test_scalar_subexpressions_are_computed_in_float64(backend):
    def formula(x, /, a, b):
        return x * ((a + 1e-9) - a) + b * b / 1e60 + np.sqrt(a) / 3

    x = noise(50)
    expected = x * np.float32((3 + 1e-9) - 3) + np.float32(1e30 * 1e30 / 1e60) + np.float32(math.sqrt(3) / 3)
    assert_same_bits(run(backend, formula, x, a=3, b=1e30), expected)


@no_cupy
def test_numbers_can_be_compared_and_divided_by_zero(backend):
    kernel, x = actkit.kernel(lambda x, /, lo, hi: np.where(hi > lo, x * (1 / (hi - lo)), 0)), sample(9)
    assert_same(run(backend, kernel, x, lo=1, hi=1 + 2.0**-40), x * 2**40)
    assert_same(run(backend, kernel, x, lo=1, hi=1), x * 0)


@no_cupy
def test_constant_results_and_ignored_operands_have_the_full_shape(backend):
    assert_same(run(backend, lambda x: 3, sample((2, 3))), np.full((2, 3), 3, np.float32))
    assert_same(run(backend, lambda x, y: x, sample(3), sample((2, 1))), np.tile(sample(3), (2, 1)))


@no_cupy
def test_any_signature_works(backend):
    def formula(x, *others, scale=2.0, shift=MEAN, **named):
        return (x + sum(others)) * scale + shift - named["last"]

    x = sample((2, 3))
    result = actkit.kernel(formula)(*map(backend.array, [x, x, x]), shift=1, last=backend.array(x))
    assert_same(backend.numpy(result), 5 * x + 1)
    assert_same(run(backend, lambda x, /, shift=MEAN: x + shift, x), x + MEAN)


def test_partials_methods_ufuncs_and_callable_objects_can_be_kernels():
    class Scaler:
        factor = 4

        def __call__(self, x):
            return x * self.factor

    x = sample(5)
    for function in [Scaler(), Scaler().__call__, functools.partial(lambda factor, x: x * factor, 4)]:
        assert_same(actkit.kernel(function)(x), x * 4)
    assert_same(actkit.kernel(actkit.kernel(lambda x: x * 4))(x), x * 4)


def test_a_kernel_keeps_its_name_docstring_and_signature():
    def scale(x, /, factor=2.0, *, mode="a"):
        """Scale x."""

    kernel = actkit.kernel(static=["factor"])(scale)
    assert (kernel.__name__, kernel.__doc__) == ("scale", "Scale x.")
    assert inspect.signature(kernel) == inspect.signature(scale)


@pytest.mark.parametrize("name", ["out", "inplace", "dtype", "order", "precision"])
def test_an_argument_named_like_a_call_keyword_is_refused(name):
    with pytest.raises(TypeError, match=f"'{name}'.*rename"):
        actkit.kernel(eval(f"lambda x, {name}=None: x"))


def test_static_must_name_an_argument():
    with pytest.raises(ValueError, match="'degree'"):
        actkit.kernel(static=["degree"])(lambda x, n: x)


@pytest.mark.also_on("dask")
@pytest.mark.parametrize("axis", only_on_cupy([-1, 0, 1, 2, -3], -1, 1))
def test_normalize_lays_its_parameters_along_the_axis(backend, axis):
    x = np.random.default_rng(0).integers(0, 256, (3, 3, 3, 3), np.uint8)
    mean, std = (np.moveaxis(p.reshape(3, 1, 1, 1), 0, axis) for p in (MEAN, STD))
    result = run(backend, actkit.normalize, x, mean=MEAN.tolist(), std=STD, divisor=255, axis=axis)
    assert_same_bits(result, (np.float32(x) / 255 - mean) / std)


@no_cupy
def test_normalize_broadcasts_other_parameters_and_works_inside_a_kernel(backend):
    x, mean = sample((3, 4)), sample((1, 4), seed=1)
    assert_same_bits(run(backend, actkit.normalize, x, mean=backend.array(mean), std=3, axis=0), (x - mean) / 3)
    inside = run(backend, lambda x, /, m: actkit.normalize(x * 2, mean=m * 2, std=STD, axis=0) + 1, x, MEAN)
    assert_same_bits(inside, (x * 2 - MEAN[:, None] * 2) / STD[:, None] + 1)


def test_normalize_refuses_parameters_that_do_not_fit():
    with pytest.raises(ValueError, match=r"normalize.*mean"):
        actkit.normalize(sample((3, 4)), mean=MEAN, std=1)
    with pytest.raises(ValueError, match="normalize: axis 2"):
        actkit.normalize(sample((3, 4)), mean=MEAN, std=1, axis=2)
    assert actkit.normalize(6.0, mean=2, std=2) == 2


@pytest.mark.parametrize(
    ("source", "dtype"),
    [*(pytest.param(t, t, marks=no_cupy) for t in FLOATS), ("float32", "float16"), ("float64", "float32")],
)
def test_nan_to_num_gives_the_result_types_largest_values(backend, source, dtype):
    backend.dtype(dtype)
    largest = float(np.nextafter(*np.array([np.inf, 0], dtype)))
    result = run(backend, actkit.nan_to_num, np.array([np.nan, np.inf, -np.inf, 1.5], source), dtype=dtype)
    assert_same(result, np.array([0, largest, -largest, 1.5], dtype))


@no_cupy
def test_nan_to_num_takes_replacements(backend):
    x, keywords = np.float32([np.nan, np.inf, -np.inf, 1.5]), {"nan": np.inf, "posinf": -np.inf, "neginf": np.nan}
    expected = np.float32([np.inf, -np.inf, np.nan, 1.5])
    assert_same(run(backend, actkit.nan_to_num, x, **keywords), expected)
    assert_same(run(backend, lambda x: np.nan_to_num(x, **keywords), x), expected)
    assert_same(run(backend, lambda x: np.nan_to_num(x), x), np.nan_to_num(x))
    assert_same(run(backend, actkit.nan_to_num, x, nan=[1, 2, 3, 4], posinf=0, neginf=0), np.float32([1, 0, 0, 1.5]))


@pytest.mark.writes
def test_explain_describes_a_call_without_running_it(backend):
    x = backend.array(sample(40))
    text = actkit.kernel(window_in_numpy).explain(x, 0, 1, inplace=True)
    for part in ["window_in_numpy", f"backend: {backend.runs_on}", "float32", "(40,)", "maximum("]:
        assert part in text
    assert {"numpy": "x float>", "cupy": "float ", "array-api": "graph", "dask": "graph"}[backend.runs_on] in text
    assert_same(backend.numpy(x), sample(40))


@pytest.mark.parametrize("shape", [(0, 3), (), (5, 40)])
def test_explain_covers_empty_arrays_and_reductions(shape):
    assert "loop: " in actkit.kernel(lambda x: x - x.max()).explain(sample(shape))


def test_nan_to_num_stays_finite_through_every_rounding():
    assert actkit.nan_to_num(np.float16([np.inf]), precision="bfloat16") == 65280
    assert actkit.kernel(lambda x: actkit.nan_to_num(x, dtype="float16"))(np.float32([np.inf])) == 65504


class Amplifier:
    gain = 2.0

    @actkit.kernel(static=["stages"])
    def run(self, x, stages=1):
        """Amplify x."""
        for _ in range(stages):
            x = x * self.gain
        return x


def test_a_bound_kernel_compares_and_documents_itself_as_a_bound_method_does():
    a, b = Amplifier(), Amplifier()
    assert a.run == a.run != b.run and len({a.run, a.run, b.run}) == 2
    assert a.run.__doc__ == "Amplify x."


def test_a_kernel_of_a_bound_kernel_follows_its_object():
    amplifier, x = Amplifier(), np.float32([1, 2])
    fast = actkit.kernel(amplifier.run, precision="fast")
    for amplifier.gain in (2.0, 3.0, 4.0):
        assert fast(x, 2).tolist() == (x * amplifier.gain**2).tolist()
    assert pickle.loads(pickle.dumps(fast))(x).tolist() == [4, 8]


def test_a_wrapper_that_binds_lends_the_signature_of_its_function():
    def scaled(x, /, factor=2):
        return x * factor

    x = np.float32([1, 2])
    assert_same(actkit.kernel(actkit.fuse(scaled))(x), x * 2)
    assert_same(actkit.kernel(actkit.fuse(scaled))(x, np.float64([3, 3])), x * 3)  # a parameter widens nothing
    assert_same(actkit.kernel(functools.partial(Amplifier().run))(x), x * 2)
