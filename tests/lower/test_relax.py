"""Chains under `precision="fast"`: what is folded, what stays right, and that no layout changes a bit."""

import copy
import pickle

import numpy as np
import pytest

import actkit
from actkit.call.arguments import bind
from actkit.call.options import options_in
from actkit.call.prepare import prepare
from actkit.ir import ops
from actkit.ir.node import walk
from actkit.ir.program import varying
from actkit.lower.relax import with_fast_arithmetic
from tests.machines import cpu_has_fma

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
with_fma = pytest.mark.skipif(not cpu_has_fma(), reason="a CPU without FMA has no fast functions")


def fast(function):
    return actkit.kernel(function, precision="fast")


def normalise(x, mean, std):
    return (x / 255 - mean) / std


def operations(function, *args):
    """Those that the usual path runs for each element of the first argument."""
    kernel = fast(function)
    arguments = bind(kernel._definition, args, {})
    formula = prepare(kernel._definition, kernel._dispatcher.cache, arguments, options_in({})).task.formula
    nodes = walk(with_fast_arithmetic(formula).outputs, args=lambda n: n.args[2:] if n.op is ops.unlikely else n.args)
    data = varying(nodes, lambda node: formula.program_inputs[node.index] == len(formula.scalars.outputs))
    return [node.op.name for node in nodes if node in data and node.op not in (ops.input, ops.unlikely)]


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (normalise, (MEAN, STD), ["multiply", "subtract", "multiply"]),
        (lambda x: x * 3 / 7 * 5 + 1, (), ["multiply", "add"]),
        (lambda x: x * 3 * 5 + 1, (), ["fma"]),
        (lambda x, y: x * x + y * y, (MEAN,), ["fma"]),
        (lambda x, a, b: 2 - a * x * b, (3.0, 7.0), ["fma"]),
        (lambda x, y: x / y, (MEAN,), ["divide"]),
        (lambda x: 3 / x, (), ["divide"]),
        (lambda x, a: x * a * x.max(), (3.0,), ["multiply", "multiply"]),
        (lambda x: x * 1e30 * 1e30, (), ["multiply", "multiply"]),
        (lambda x: (x * 3 + 1, x * 3), (), ["multiply", "add"]),
    ],
)
def test_what_a_chain_becomes(function, args, expected):
    assert operations(function, np.ones(3, np.float32), *args) == expected


def random_chain(rng):
    """Its source, and that of a bound on the size of its terms, which rounding errors are relative to."""
    chain = size = "x"
    for _ in range(rng.integers(2, 7)):
        op, other = rng.choice([*"+-*/"]), rng.choice(["a", "b", "row", "y", "3", "0.7", "255"])
        sides = slice(None, None, 1 if op == "/" else rng.choice([1, -1]))
        chain = f"({f' {op} '.join([chain, other][sides])})"
        size = f"(abs({size}) {op.replace('-', '+')} abs({other}))"
    return [eval(f"lambda x, y, row, a, b: {text}") for text in (chain, size)]


@pytest.mark.parametrize("backend", ["numpy", "cupy"], indirect=True)
@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(n, marks=pytest.mark.no_cupy) for n in range(2, 16))])
def test_a_random_chain_is_right_and_has_the_same_bits_in_every_layout(backend, seed):
    rng, dtype = np.random.default_rng(seed), [np.float32, np.float64][seed % 4 == 3]
    (chain, size), (x, y) = random_chain(rng), rng.uniform(-4, 4, (2, 70, 3)).astype(dtype)
    row, numbers, kernel = rng.uniform(0.5, 2, 3).astype(dtype), (1.3, -0.11), fast(chain)

    def run(*arrays):
        return backend.numpy(kernel(*map(backend.array, arrays), *numbers))

    whole, wide = run(x, y, row), [each.astype(np.longdouble) for each in (x, y, row)]
    assert (abs(whole - chain(*wide, *numbers)) <= 8 * np.finfo(dtype).eps * size(*wide, *numbers)).all()
    assert (run(np.asfortranarray(x), y, np.tile(row, (70, 1))) == whole).all()
    assert (run(x[5], y[5], row) == whole[5]).all()


@pytest.mark.parametrize(
    ("a", "b"), [(1e30, 1e-30), (1e-30, 1e30), (1, 1e-42), (1, 0), (0, 0), (np.inf, 2), (2, np.inf)]
)
@np.errstate(all="ignore")
def test_a_factor_that_leaves_the_range_takes_the_plain_steps(a, b):
    x, kernel = np.float32([0, 1e-35, -1e-25, 1, 1e8, np.inf, np.nan] * 9), fast(lambda x, a, b: x * a / b - 0)
    np.testing.assert_array_equal(kernel(x, a, b), x * np.float32(a) / np.float32(b))


def test_data_near_a_large_mean_keeps_its_digits():
    x = np.float32(1e7) + np.arange(50, dtype=np.float32)
    np.testing.assert_allclose(fast(lambda x, m, s: (x - m) / s)(x, 1e7, 3.0), np.arange(50) / 3, rtol=2e-7)


def test_a_scaled_softmax_still_subtracts_its_own_maximum():
    x = np.float32([1e10, 3e10, 2e10] * 20)
    np.testing.assert_allclose(fast(lambda x: actkit.softmax(x * 0.7))(x), (x == x.max()) / 20, rtol=1e-6)


def test_bytes_scale_to_the_unit_interval_and_integers_stay_exact():
    y = fast(lambda x: x / 255)(np.arange(256, dtype=np.uint8))
    assert (y[0], y.max()) == (0, 1)
    big = np.int64([2**53 + 1, 49, -49])
    assert fast(lambda x: x // 7 * 3 + x % 7)(big, dtype="int64").tolist() == (big // 7 * 3 + big % 7).tolist()


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sqrt(1 - x / 255),
        lambda x: x / 127.5 - 1,
        lambda x: x / 255 * 2 - 1,
        lambda x: 1 - x / x.max(),
        lambda x: actkit.normalize(x, mean=0.5, std=0.5, divisor=255),
    ],
)
def test_scaled_pixels_keep_the_ends_of_their_range(function, dtype):
    x = np.arange(256, dtype=dtype)
    assert fast(function)(x)[[0, 255]].tolist() == actkit.kernel(function)(x)[[0, 255]].tolist()


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (lambda x: 1 - x * (1 / 255), 0, 1),
        (lambda x: np.maximum(x * 1.0, 255) * (1 / 255) - 1, 0, np.inf),
        (lambda x: np.minimum(x * 1.0, 49) * (1 / 49) - 1, -1, 0),
        *((lambda x, a=a: x * 0.1 * a, 0, float(np.float32(25.5) * np.float32(a))) for a in (0.3, 0.7, 1.3, 2.3)),
    ],
)
def test_a_clip_holds_where_only_rounding_could_pass_it(function, low, high):
    y = fast(lambda x: np.clip(function(x), low, high))(np.arange(256, dtype=np.uint8))
    assert low <= y.min() and y.max() <= high


@with_fma
def test_a_fast_call_in_a_formula_leaves_the_rest_alone():
    x = np.linspace(-4, 4, 1000, dtype=np.float32)
    kernel = actkit.kernel(lambda x: (np.tanh(x), actkit.gelu(np.tanh(x), precision="fast"), fast_tanh(x)))
    expected = actkit.tanh(x), actkit.gelu(actkit.tanh(x), precision="fast"), actkit.tanh(x, precision="fast")
    np.testing.assert_array_equal(kernel(x), expected)
    assert (expected[0] != expected[2]).any()


def plain_tanh(x):
    return np.tanh(x)


fast_tanh = fast(plain_tanh)


class Layer:
    def apply(self, x):
        return np.tanh(x)


@with_fma
@pytest.mark.parametrize(
    "made",
    [
        lambda: actkit.kernel(precision="fast")(plain_tanh),
        lambda: actkit.kernel(fast_tanh),
        lambda: pickle.loads(pickle.dumps(fast_tanh)),
        lambda: copy.deepcopy(fast(Layer().apply)),
    ],
)
def test_the_decorators_option_stays_with_the_kernel(made):
    x = np.linspace(-4, 4, 1000, dtype=np.float32)
    assert (made()(x) == actkit.tanh(x, precision="fast")).all()
    assert (actkit.vjp(made())(1.0, x) == actkit.vjp(actkit.tanh)(1.0, x, precision="fast")).all()


@pytest.mark.parametrize("precision", ["float16", "Fast", True, np.float32])
def test_the_decorator_takes_no_other_precision(precision):
    with pytest.raises(ValueError, match="pass 'fast' or None"):
        actkit.kernel(precision=precision)
