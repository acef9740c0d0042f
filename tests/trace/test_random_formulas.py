"""Seeded random formulas, shapes and layouts, against NumPy running the same function."""

import numpy as np
import pytest

import actkit
from tests.arrays import assert_same, assert_same_bits, compiled_only

# In each step a and b are earlier arrays, and n is a number.
ARITHMETIC = ["a + b", "a - b", "a * b", "a / b", "n + a", "n - a", "a * n", "a / n", "n / a", "-a", "np.sqrt(abs(a))"]
SELECTING = [
    *["np.maximum(a, b)", "np.minimum(a, n)", "np.maximum(a * a, n)", "np.clip(a, n, b)", "a.clip(-1, 1)"],
    *["np.where(a < b, a, n)", "np.where((a >= n) | np.isnan(b), b, a)", "a * (b != n)", "np.nan_to_num(a)"],
    *["np.floor(a)", "np.ceil(a)", "np.rint(a)", "np.trunc(a)", "np.sign(a)", "abs(a)", "a**2", "a % b"],
    *["a + b", "a - n", "a * b", "a * n", "-a"],
]
# These keep values moderate and errors from growing much, so that one tolerance serves every formula.
SMOOTH = [
    *["np.tanh(a + b)", "np.sin(a - b)", "np.cos(a) * b", "np.exp(-a * a)", "np.log1p(abs(a))", "np.arctan(a * b)"],
    *["np.hypot(a, b) / 2", "np.logaddexp(a, b) / 2", "np.arcsinh(a)", "(1 + abs(a)) ** -0.7", "np.cbrt(2 + a * a)"],
]
REDUCING = [
    *["a - b.max(axis, keepdims=True)", "a * np.tanh(b.min(axis, keepdims=True))", "a - b.mean(axis, keepdims=True)"],
    *["a / (1 + abs(b).sum(axis, keepdims=True))", "a / (1 + np.std(b, axis, keepdims=True))"],
    "a + np.tanh(np.var(b))",
    *["a - b.max()", "a + np.sin(b.max(axis, keepdims=True).mean())", "np.tanh(a + b)", "np.exp(-a * a)"],
]
NUMBERS = ["0", "1", "-1", "2", "3", "0.1", "0.25", "-7.3", "1e-30", "1e30", "p", "q", "(p * q)", "(1 / p - q)"]
SPECIAL = [0.0, -0.0, 1.0, np.inf, -np.inf, np.nan, 1e30]
PARAMETERS = {"p": 1.7, "q": -3}


def seeds(count):
    """The first runs on CuPy too, and the first eight belong to the daily subset."""
    marks = [[pytest.mark.no_cupy] * (seed > 0) + [pytest.mark.slow] * (seed >= 8) for seed in range(count)]
    return pytest.mark.parametrize("seed", [pytest.param(seed, marks=marks[seed]) for seed in range(count)])


def random_formula(rng, steps, most, axes=(0,)):
    """A function of x, y and z in which each step builds on the one before."""
    names, lines = ["z", "y", "x"], ["def formula(x, y, z, /, p, q):"]
    for index in range(rng.integers(2, most)):
        lines.append(f"a, b, n, axis = {names[-1]}, {rng.choice(names)}, {rng.choice(NUMBERS)}, {rng.choice(axes)}")
        names.append(f"v{index}")
        lines.append(f"{names[-1]} = {rng.choice(steps)}")
    source, scope = "\n    ".join([*lines, f"return {names[-1]}"]), {"np": np}
    exec(source, scope)
    print(source)  # shown when a test fails
    return scope["formula"]


def random_shapes(rng, least_axes=0):
    """A shape, and two that broadcast to it."""
    shape = [int(rng.choice([1, 2, 3, 4, 5, 9, 17])) for _ in range(rng.integers(least_axes, 5))]
    if shape:
        shape[rng.integers(len(shape))] = int(rng.integers(1, 140))
    others = [[length if rng.random() < 0.6 else 1 for length in shape] for _ in range(2)]
    return shape, *(other[rng.integers(len(shape) + 1) * (rng.random() < 0.5) * (not least_axes) :] for other in others)


def random_values(rng, shape, dtype, special=False):
    values = rng.uniform(-3, 3, shape)
    if np.dtype(dtype).kind != "f":
        return np.asarray(values * 40).astype(np.int64).astype(dtype)
    return np.where(special & (rng.random(shape) < 0.1), rng.choice(SPECIAL, shape), values).astype(dtype)


def in_random_layout(rng, backend, values):
    """The same values with the axes in any order, some reversed, and with gaps."""
    order = rng.permutation(values.ndim) if rng.random() < 0.5 else np.arange(values.ndim)
    steps = [int(rng.choice([1, 1, 1, 1, -1, 2, -3, 5])) for _ in order]
    room = np.zeros(
        [values.shape[axis] * abs(step) + rng.integers(2) for axis, step in zip(order, steps)], values.dtype
    )
    view = room[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view = view[(*map(slice, values.shape), ...)]
    view[...] = values
    memory = backend.array(room.reshape(-1).view(np.uint8))
    return backend.view(memory, view.shape, view.dtype, view.ctypes.data - room.ctypes.data, view.strides)


def both_results(rng, backend, formula, arrays, reference_type):
    """The kernel's, into a new array, any `out` or its first argument; and NumPy's."""
    with np.errstate(all="ignore"):
        expected = formula(*(array.astype(reference_type) for array in arrays), **PARAMETERS)
    placed = [in_random_layout(rng, backend, array) for array in arrays]
    keywords = rng.choice([{}, {"order": "F"}, {"inplace": True}, {"out": in_random_layout(rng, backend, arrays[0])}])
    result = actkit.kernel(formula)(*placed, **PARAMETERS, **keywords)
    return backend.numpy(result), np.broadcast_to(expected, arrays[0].shape)


@seeds(60)
@compiled_only
def test_arithmetic_chains_match_bit_for_bit(backend, seed):
    rng = np.random.default_rng([1, seed])
    dtype = rng.choice(["float32", "float64"])
    arrays = [random_values(rng, shape, dtype, special=True) for shape in random_shapes(rng)]
    results = both_results(rng, backend, random_formula(rng, ARITHMETIC, 14), arrays, dtype)
    assert_same_bits(*(np.where(np.isnan(result), np.nan, result) for result in results))


@seeds(60)
def test_selection_and_rounding_on_mixed_types_match_exactly(backend, seed):
    rng = np.random.default_rng([2, seed])
    work = rng.choice(["float32", "float64"])
    dtypes = [work, *rng.choice([work, "float32", "bool", "uint8", "int16", "uint32", "int64"], 2)]
    arrays = [random_values(rng, shape, dtype, special=True) for shape, dtype in zip(random_shapes(rng), dtypes)]
    assert_same(*both_results(rng, backend, random_formula(rng, SELECTING, 9), arrays, work))


@seeds(16)
def test_smooth_formulas_are_close_to_float64(backend, seed):
    rng = np.random.default_rng([3, seed])
    arrays = [random_values(rng, shape, "float32") for shape in random_shapes(rng)]
    result, expected = both_results(rng, backend, random_formula(rng, SMOOTH, 5), arrays, "float64")
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)


@seeds(30)
def test_reductions_over_any_axes_are_close_to_float64(backend, seed):
    rng = np.random.default_rng([4, seed])
    arrays = [random_values(rng, shape, "float32") for shape in random_shapes(rng, least_axes=2)]
    axes = rng.integers(-arrays[0].ndim, arrays[0].ndim, rng.integers(1, 3))
    result, expected = both_results(rng, backend, random_formula(rng, REDUCING, 5, axes), arrays, "float64")
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
