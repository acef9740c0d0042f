"""Every built-in element-wise function against its true value, within its stated bound."""

import json
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.special import erf

import actkit
from reference import samples
from reference.catalog import BINARY, BY_NAME, FUNCTIONS, UNARY
from tests.machines import LOWER_LEVELS, assert_no_faults, cupy_only_if, machine_at, machine_of

FLOATS = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)))
FLOAT32_STRIDE = 32771  # a prime, so that the low bits vary too
SWEEP_RECORDS = Path(__file__).parents[2] / "docs" / "accuracy.json"

SAME_CODE_AS_ANOTHER = {"clamp_min", "clamp_max", "relu6", "hardtanh", "prelu", "celu", "subtract", "minimum", "geglu"}
ON_CUPY = {
    **dict.fromkeys(("float16", "bfloat16", "float32"), BY_NAME.keys() - SAME_CODE_AS_ANOTHER),
    "float64": {"exp", "tanh", "log", "erf", "softplus", "gelu"},
}


def grid(functions, dtypes=FLOATS):
    return [
        cupy_only_if(function.name in ON_CUPY[dtype.name], function, dtype, id=f"{function.name}-{dtype}")
        for function in functions
        for dtype in dtypes
    ]


def unary_inputs(function, dtype):
    if dtype.itemsize == 2:
        return samples.every_half(dtype)
    if dtype == np.float32:
        parts = [samples.every_nth_float32(FLOAT32_STRIDE), samples.uniform(dtype, 20_000, function.domain)]
        parts.append(samples.around(dtype, (0, *function.landmarks), neighbours=200, farther=400))
    else:
        parts = [samples.whole_range(dtype, 300), samples.logarithmic(dtype, 600, low=-56)]
        parts += [samples.uniform(dtype, 800, function.domain), samples.uniform(dtype, 200, (-40, 40))]
        parts.append(samples.around(dtype, (0, *function.landmarks)))
    return np.concatenate([samples.extremes(dtype), *parts])


def binary_inputs(function, dtype):
    count = 500 if dtype == np.float64 else 30_000
    parts = [samples.uniform(dtype, 2 * count, function.domain).reshape(2, -1)]
    if not function.gate:  # a product with a huge second operand would magnify the error that the floor forgives
        parts += [samples.pairs(samples.extremes(dtype)), samples.whole_range(dtype, 2 * count).reshape(2, -1)]
    return np.concatenate(parts, axis=1)


@np.errstate(invalid="ignore")
def inputs_of(function, dtype):
    if function.arity == 2:
        return tuple(binary_inputs(function, dtype))
    x = unary_inputs(function, dtype)
    return (x[~(np.abs(x.astype(np.float64)) > function.reach)],)


@cache
def exact_values(function):
    return function.exact(*inputs_of(function, np.dtype(np.float64)))


@np.errstate(invalid="ignore")
def faults_of(machine, function, dtype):
    operands = inputs_of(function, dtype)
    true = exact_values(function) if dtype == np.float64 else function.reference(*operands)
    result = machine.run(function.kernel, *operands, **function.keywords)
    assert result.dtype == (bool if function.boolean else dtype)

    low, high = np.array(function.range).astype(dtype)
    outside = operands[0][((result < low) | (result > high)) & machine.covers(*operands)]
    strays = [f"{dtype} {function.name}({float(x)!r}) is outside {function.range}" for x in outside[:1]]
    return strays + machine.faults(function.name, function.bound, operands, result, true)


@pytest.mark.also_on("jax")
@pytest.mark.skip_on(
    "torch", reason="torch's sqrt is not always correctly rounded", when=lambda function, **_: function.name == "sqrt"
)
@pytest.mark.parametrize(("function", "dtype"), grid(FUNCTIONS, FLOATS[2:3]))
def test_a_stride_through_float32(backend, function, dtype):
    assert_no_faults(faults_of(machine_of(backend), function, dtype))


@pytest.mark.slow
@pytest.mark.parametrize(("function", "dtype"), grid(UNARY, FLOATS[:2]))
def test_every_16_bit_input(backend, function, dtype):
    assert_no_faults(faults_of(machine_of(backend), function, dtype))


@pytest.mark.parametrize(("function", "dtype"), grid(BINARY, FLOATS[:2]))
def test_pairs_of_16_bit_inputs(backend, function, dtype):
    assert_no_faults(faults_of(machine_of(backend), function, dtype))


@pytest.mark.skip_on(
    "torch", reason="torch's sqrt is not always correctly rounded", when=lambda function, **_: function.name == "sqrt"
)
@pytest.mark.slow
@pytest.mark.parametrize(("function", "dtype"), grid(FUNCTIONS, FLOATS[3:]))
def test_float64_against_mpmath(backend, function, dtype):
    assert_no_faults(faults_of(machine_of(backend), function, dtype))


@pytest.mark.slow
@pytest.mark.parametrize(  # v2 lacks FMA as the level below it does, and rounds as the level above it does
    "level", [pytest.param(level, marks=[pytest.mark.exhaustive] * (level == "x86-64-v2")) for level in LOWER_LEVELS]
)
def test_lower_x86_levels(level):
    with machine_at(level) as machine:
        assert_no_faults([fault for case in product(FUNCTIONS, FLOATS) for fault in faults_of(machine, *case)])


@pytest.mark.skip_on(
    "torch", reason="torch's sqrt is not always correctly rounded", when=lambda function, **_: function.name == "sqrt"
)
@pytest.mark.parametrize(("function", "dtype"), grid(UNARY, FLOATS[2:3]))
def test_the_worst_input_that_the_sweep_found(backend, function, dtype):
    worst = json.loads(SWEEP_RECORDS.read_text())[function.name]["input"]
    machine, x = machine_of(backend), samples.around(dtype, [worst], neighbours=16, farther=0)
    result = machine.run(function.kernel, x, **function.keywords)
    assert_no_faults(machine.faults(function.name, function.bound, [x], result, function.exact(x)))


# The bounds are stated for default parameters. These are ones that add no rounding, or only one that fits in the bound.
OTHER_PARAMETERS = [
    ("clip", {"min": 2.0, "max": -1.0}),
    ("clip", {"min": -np.inf, "max": 0.0}),
    ("clip", {}),
    ("isinf", {"positive": False}),
    ("isinf", {"negative": False}),
    ("isinf", {"positive": False, "negative": False}),
    ("hardtanh", {"min_val": -0.25, "max_val": 3.0}),
    ("threshold", {"threshold": -1.0, "value": 20.0}),
    ("hardshrink", {"lambd": 2.0}),
    ("hardshrink", {"lambd": 0.0}),
    ("softshrink", {"lambd": 1.25}),
    ("softshrink", {"lambd": 0.0}),
    ("leaky_relu", {"negative_slope": 0.2}),
    ("leaky_relu", {"negative_slope": 3.0}),
    ("leaky_relu", {"negative_slope": -0.5}),
    ("prelu", {"weight": -1.5}),
    ("hardsigmoid", {"alpha": 0.2, "beta": 0.25}),
    ("hardsigmoid", {"alpha": -0.5}),
    ("elu", {"alpha": 1.5}),
    ("elu", {"alpha": -2.0}),
    ("celu", {"alpha": 0.25}),
    ("celu", {"alpha": 3.0}),
    ("celu", {"alpha": -2.0}),
    ("softplus", {"beta": 4.0}),
    ("softplus", {"beta": 0.5}),
]


@pytest.mark.parametrize(
    ("name", "keywords", "dtype"),
    [
        cupy_only_if(name in ("leaky_relu", "elu") and dtype == np.float32, name, kw, dtype, id=f"{name}-{kw}-{dtype}")
        for name, kw in OTHER_PARAMETERS
        for dtype in FLOATS[2:]
    ],
)
def test_other_parameters(backend, name, keywords, dtype):
    function, machine = replace(BY_NAME[name], keywords=keywords), machine_of(backend)
    x = np.concatenate([samples.uniform(dtype, 200, (-6, 6)), samples.logarithmic(dtype, 100, high=5)])
    x = np.concatenate([x, np.array([0, -1, 2, -2, 1.25, 1e30, -1e30, np.inf, -np.inf, np.nan], dtype)])
    result = machine.run(function.kernel, x, **keywords)
    assert_no_faults(machine.faults(name, function.bound, [x], result, function.exact(x)))


@pytest.mark.no_cupy
@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_parameters_do_not_spoil_limits_or_overflow_on_the_way(backend, dtype):
    run, largest = machine_of(backend).run, np.finfo(dtype).max
    x = np.array([-np.inf, -largest, largest, np.inf], dtype)
    assert_array_equal(run(actkit.leaky_relu, x, negative_slope=0.0), [0, 0, largest, np.inf])
    assert_array_equal(run(actkit.softplus, x, beta=4.0), [0, 0, largest, np.inf])
    assert_array_equal(run(actkit.celu, x, alpha=0.25), [-0.25, -0.25, largest, np.inf])


@pytest.mark.parametrize(
    ("name", "keyword", "value"),
    [
        ("celu", "alpha", 0),
        ("softplus", "beta", 0),
        ("hardshrink", "lambd", -0.5),
        ("softshrink", "lambd", -0.5),
        ("gelu", "approximate", "sigmoid"),
        ("geglu", "approximate", "fast"),
        ("relu", "precision", "float8"),
    ],
)
def test_meaningless_parameters_are_refused_before_any_write(backend, name, keyword, value):
    function = BY_NAME[name]
    operands = [backend.array(np.float32([-1, 2]))] * function.arity
    with pytest.raises(ValueError, match=rf"(?s){name}.*{keyword}"):
        function.kernel(*operands, inplace=True, **{keyword: value})
    assert_array_equal(backend.numpy(operands[0]), [-1, 2])


@pytest.mark.parametrize(("name", "keyword"), [("celu", "alpha"), ("softshrink", "lambd")])
def test_a_meaningless_parameter_is_refused_after_a_good_one(name, keyword):
    x, bad = np.float32([-1, 2]), {"alpha": 0.0, "lambd": -1.0}[keyword]
    BY_NAME[name].kernel(x, **{keyword: 1.0})
    with pytest.raises(ValueError, match=keyword):
        BY_NAME[name].kernel(x, **{keyword: bad})


@pytest.mark.no_cupy
@pytest.mark.parametrize(("flag", "word"), [(True, "tanh"), (False, "none")])
def test_approximate_takes_a_bool(backend, flag, word):
    run, x = machine_of(backend).run, samples.uniform(np.float32, 100, (-5, 5))
    assert_array_equal(run(actkit.gelu, x, approximate=flag), run(actkit.gelu, x, approximate=word))
    assert_array_equal(run(actkit.geglu, x, x, approximate=flag), run(actkit.geglu, x, x, approximate=word))


@pytest.mark.no_cupy
@pytest.mark.parametrize(
    ("shape", "keywords", "broadcast_shape"),
    [((3,), {}, (3, 1)), ((3,), {"axis": 0}, (3, 1, 1)), ((3,), {"axis": -1}, (3,)), ((3, 1, 3), {}, (3, 1, 3))],
)
def test_prelu_lays_a_vector_of_weights_along_the_axis(backend, shape, keywords, broadcast_shape):
    x = samples.uniform(np.float32, 27, (-4, 2)).reshape(3, 3, 3)
    weight = samples.uniform(np.float32, np.prod(shape), (-2, 2), seed=1).reshape(shape)
    result = machine_of(backend).run(actkit.prelu, x, weight, **keywords)
    assert_array_equal(result, np.where(x < 0, x * weight.reshape(broadcast_shape), x))


@pytest.mark.skip_on("jax", reason="JAX flushes subnormal numbers")
@pytest.mark.no_cupy
@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
@pytest.mark.parametrize(("name", "keywords"), [("swiglu", {}), ("geglu", {}), ("geglu", {"approximate": "tanh"})])
def test_gated_units_are_one_ieee_product(backend, name, keywords, dtype):
    run, function = machine_of(backend).run, BY_NAME[name]
    spread = samples.logarithmic(dtype, 4000), samples.whole_range(dtype, 4000)
    gate, up = np.concatenate([samples.pairs(samples.extremes(dtype)), spread], axis=1)
    with np.errstate(all="ignore"):
        expected = run(BY_NAME[function.gate].kernel, gate, **keywords) * up
    assert_array_equal(run(function.kernel, gate, up, **keywords), expected)


@pytest.mark.parametrize(("function", "dtype"), grid(BY_NAME[name] for name in ("negative", "sqrt", "tanh")))
def test_the_sign_of_zero_is_kept(backend, function, dtype):
    result = machine_of(backend).run(function.kernel, np.array([0.0, -0.0], dtype))
    assert np.signbit(result).tolist() == ([True, False] if function.name == "negative" else [False, True])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_function_that_is_x_near_zero_keeps_the_sign_of_zero(backend, dtype):
    functions = np.expm1, np.log1p, np.sin, np.tan, np.sinh, np.arcsin, np.arctan, np.arcsinh, np.arctanh, np.cbrt, erf
    for function in functions if backend.runs_on == "numpy" else (np.expm1, np.log1p, erf):
        result = machine_of(backend).run(
            actkit.kernel(lambda x, /, f=function: f(x), static=["f"]), np.array([0.0, -0.0] * 50, dtype)
        )
        assert not result.any() and np.signbit(result).tolist() == [False, True] * 50, function


@pytest.mark.parametrize(("function", "dtype"), grid([BY_NAME["fast_tanh"]]))
def test_fast_tanh_stays_near_tanh_and_is_held_from_three_on(backend, function, dtype):
    x = np.concatenate([np.linspace(-10, 10, 4001), [-3, 3]]).astype(dtype)
    result, x = machine_of(backend).run(function.kernel, x).astype(np.float64), x.astype(np.float64)
    assert np.abs(result - np.tanh(x)).max() <= 0.024 + float(ml_dtypes.finfo(dtype).eps) / 4
    assert_array_equal(result[np.abs(x) >= 3], np.sign(x[np.abs(x) >= 3]))


def test_bare_fast_tanh_overflows_as_its_formula_does(backend):
    x = np.float32([1e13, -1e13, 1e20, np.inf])
    assert_array_equal(machine_of(backend).run(actkit.fast_tanh, x, saturate=False), [np.inf, -np.inf, np.nan, np.nan])


HALF_PRECISION_FAMILY = (
    "add",
    "subtract",
    "multiply",
    "relu",
    "sigmoid",
    "tanh",
    "negative",
    "abs",
    "hardswish",
    "gelu",
)


@pytest.mark.parametrize(
    ("name", "half", "storage"),
    [
        cupy_only_if(name == "sigmoid" and storage == np.float32, name, half, storage, id=f"{name}-{half}-{storage}")
        for name in HALF_PRECISION_FAMILY
        for half in FLOATS[:2]
        for storage in (FLOATS[2:] if name in ("add", "sigmoid") else FLOATS[2:3])
    ],
)
@np.errstate(all="ignore")
def test_precision_rounds_operands_and_result(backend, name, half, storage):
    function, machine = BY_NAME[name], machine_of(backend)
    parts = samples.extremes(np.float32), samples.logarithmic(np.float32, 20_000, high=17)
    operands = [np.roll(np.concatenate(parts), 5 * shift) for shift in range(function.arity)]
    rounded = [operand.astype(half) for operand in operands]

    result = machine.run(function.kernel, *(operand.astype(storage) for operand in operands), precision=half.name)
    assert result.dtype == storage
    assert_array_equal(result.astype(half).astype(storage), result)
    assert_no_faults(machine.faults(name, function.bound, rounded, result.astype(half), function.reference(*rounded)))


@pytest.mark.no_cupy
def test_precision_leaves_parameters_unrounded(backend):
    x, slope = -np.arange(1, 1025, dtype=np.float32), 1 + 2.0**-11  # the slope would round to 1
    result = machine_of(backend).run(actkit.leaky_relu, x, negative_slope=slope, precision="float16")
    assert_array_equal(result, (x * slope).astype(np.float16))
