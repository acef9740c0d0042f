"""Backward kernels against true derivatives: mpmath for the built-ins and the table, differences for whole formulas."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import actkit
from reference import rows, samples, slopes
from reference.catalog import FUNCTIONS
from reference.ulp import mp
from tests.trace.test_random_formulas import PARAMETERS, REDUCING, SMOOTH, random_formula, random_shapes, random_values

on_two_backends = pytest.mark.parametrize("backend", ["numpy", "array-api"], indirect=True)  # the rest build slowly
DIFFERENTIABLE = [function for function in FUNCTIONS if not function.boolean]
TAILS = np.array([5.5, 9.1, 12.9, 17, 26, 37, 50, 86, 200, 700, 1e6, 1e18])


def points_for(function, dtype):
    """Ordinary ones, tiny ones and both tails, but no kink."""
    x = np.concatenate([samples.uniform(dtype, 24, function.domain), samples.logarithmic(dtype, 12), TAILS, -TAILS])
    x = x.astype(dtype)
    return x[(abs(x) < function.reach) & np.isfinite(function.reference(x, *[2.0] * (function.arity - 1)))]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", DIFFERENTIABLE, ids=lambda function: function.name)
def test_each_built_in_keeps_its_bound_in_the_tails_too(function, dtype):
    x = points_for(function, dtype)
    operands, wrt = [x, samples.uniform(dtype, len(x), (0.5, 3), seed=1)][: function.arity], (0, 1)[: function.arity]
    for which, slope in enumerate(actkit.vjp(function.kernel, wrt)(1, *operands, **function.keywords)):
        excess = slopes.excess(function, which, slope, *operands)
        assert slope.dtype == dtype and dict(zip(x[excess > 0], excess[excess > 0])) == {}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["tanh", "gelu", "silu"])
def test_a_16_bit_gradient_is_the_float32_one_rounded_once(name, dtype):
    x, backward = samples.every_half(dtype), actkit.vjp(getattr(actkit, name))
    with np.errstate(all="ignore"):
        wanted = backward(1, x.astype(np.float32)).astype(dtype)
    np.testing.assert_array_equal(backward(1, x).astype(np.float32), wanted.astype(np.float32))


ANY, POSITIVE, INSIDE = [-30, -2.3, -1e-9, 0.4, 7], [1e-20, 0.3, 2.2, 45, 1e15], [-0.999999, -0.3, 1e-9, 0.6, 0.99999]
OPERATIONS = {
    **{name: (getattr(np, name), getattr(mp, name), ANY) for name in ("sin", "cos", "tan", "sinh", "cosh")},
    **{name: (getattr(np, f"arc{name[1:]}"), getattr(mp, name), INSIDE) for name in ("asin", "acos", "atanh")},
    **{name: (getattr(np, f"arc{name[1:]}"), getattr(mp, name), [*ANY, 1e15]) for name in ("atan", "asinh")},
    "acosh": (np.arccosh, mp.acosh, [1.00001, 2, 1e30]),
    "cbrt": (np.cbrt, mp.cbrt, POSITIVE),
    "exp2": (np.exp2, lambda x: 2**x, ANY),
    "log2": (np.log2, lambda x: mp.log(x, 2), POSITIVE),
    "log10": (np.log10, mp.log10, POSITIVE),
    "erfc": (special.erfc, mp.erfc, [-9, -1, 0.1, 8.7]),
    "ndtr": (special.ndtr, mp.ncdf, [-12.5, -1, 0.1, 12]),
    "pow": (np.power, mp.power, [1e-3, 0.3, 2.2, 45], [1.5, -2, 0.75, 3]),
    "hypot": (np.hypot, mp.hypot, [3e30, -1, 1e-30], [4e30, 1e-8, -1e-30]),
    "atan2": (np.arctan2, mp.atan2, [3e30, -1, 1e-30], [4e30, 1e-8, -1e-30]),
    "logaddexp": (np.logaddexp, lambda a, b: mp.log(mp.exp(a) + mp.exp(b)), [-40, 1, 500], [0, 1, 498]),
    "remainder": (np.remainder, lambda a, b: a - b * mp.floor(a / b), [7.5, -7.5], [2, 2]),
    "copysign": (np.copysign, lambda a, b: abs(a) * mp.sign(b), [2, 2, -2, -2], [1, -1, 1, -1]),
}


@on_two_backends
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_other_operation(backend, name):
    function, exact, *operands = OPERATIONS[name]
    operands = [np.float32(each) for each in operands]
    backward = actkit.vjp(actkit.kernel(lambda *args: function(*args)), tuple(range(len(operands))))
    for which, slope in enumerate(backward(1, *map(backend.array, operands))):
        assert slopes.errors(backend.numpy(slope), slopes.derivative(exact, which, *operands)).max() <= (
            10 if backend.compiled else 256
        )


def check_against_differences(backend, rng, kernel, plain, arrays, **keywords):
    """Each gradient's product with a random direction is the change of the result along that direction."""

    def results(values):
        found = plain(*values, **keywords)
        return found if isinstance(found, tuple) else (found,)

    given = kernel(*arrays, **keywords)
    cotangents = [rng.uniform(-1, 1, np.shape(each)) for each in (given if isinstance(given, tuple) else [given])]
    packed = tuple(map(backend.array, cotangents))
    backward = actkit.vjp(kernel, tuple(range(len(arrays))))
    found = backward(packed if isinstance(given, tuple) else packed[0], *map(backend.array, arrays), **keywords)
    for at, gradient in enumerate(map(backend.numpy, found)):
        direction, step = rng.uniform(-1, 1, arrays[at].shape), 1e-7
        below, above = (results([*arrays[:at], arrays[at] + h * direction, *arrays[at + 1 :]]) for h in (-step, step))
        terms = [cotangent * (b - a) / (2 * step) for cotangent, a, b in zip(cotangents, below, above)]
        assert gradient.shape == arrays[at].shape
        size = sum(np.linalg.norm(np.ravel(each)) for each in terms)
        assert_allclose((gradient * direction).sum(), sum(each.sum() for each in terms), atol=1e-5 * (size + 1))


PIECEWISE = ["np.maximum(a, b + 0.5)", "np.where(a > 0, np.sqrt(a), b)", "np.clip(a, -1, abs(b) + 1)", "a * b", "a - b"]
DROPPING = ["a + b.sum(-1)[..., None] / 99", "a * np.tanh(b.max(-1).mean())", "a + np.tanh(b).prod(0)"]


@on_two_backends
@pytest.mark.parametrize("seed", range(12))
@np.errstate(all="ignore")
def test_random_formulas_agree_with_finite_differences(backend, seed):
    rng = np.random.default_rng([5, seed])
    arrays = [random_values(rng, shape, "float64") for shape in random_shapes(rng, least_axes=seed % 2 * 2)]
    steps = [*PIECEWISE, *([*REDUCING, *DROPPING] if seed % 2 else SMOOTH)]
    formula = random_formula(rng, steps, 6, rng.integers(-2, 2, 2))
    check_against_differences(backend, rng, actkit.kernel(formula), formula, arrays, **PARAMETERS)


def _layer_norm(x, weight, bias, eps):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


SHAPED = {
    "one array laid out in two ways": (lambda x, y: x[:, None] * x + y.sum(-1) * x, None, (5,), (5, 3)),
    "dropped axes": (lambda h, m: (h * m[..., None]).sum(1) / (9 + m.sum(1))[:, None], None, (3, 4, 5), (3, 4)),
    "reduced axes of two lengths": (lambda x, y: x.mean(0) * y.max(0), None, (3, 4), (6, 4)),
    "full results of two shapes": (lambda x, y: x * y.sum(0), None, (3, 4), (6, 4)),
    "several results": (lambda x, w: (x.sum(0), x * w, w * 2, x.std(ddof=1)), None, (3, 4), (4,)),
    "an operand that is ignored": (lambda x, y: x * 2, None, (4,), (3, 4)),
    "a result that is an operand": (lambda x, y: (x, y), None, (3, 1), (4,)),
    "an update in place": (lambda x, y: np.multiply(z := x + 0.0, y, out=z, where=y > 0), None, (3, 4), (3, 4)),
    "norms": (lambda x: np.linalg.norm(x, axis=0) + np.linalg.norm(x, 1, 0), None, (3, 4)),
    "no axes": (lambda x, y: np.exp(x) * y, None, (), ()),
    "a bias under many rows": (lambda x, b: np.tanh(x + b), None, (3, 20, 70), (70,)),
    "channel scales": (lambda x, s: np.tanh(x * s), None, (20, 6, 5, 7), (6, 1, 1)),
    "layer_norm": (
        lambda x, w, b: actkit.layer_norm(x, weight=w, bias=b),
        lambda x, w, b: _layer_norm(x, w, b, 1e-5),
        *[(3, 20, 70), (70,), (70,)],
    ),
    "eps": (
        lambda x, e: sum(f(x, eps=e * e) for f in (actkit.layer_norm, actkit.rms_norm, actkit.l2_normalize)),
        lambda x, e: sum(f(x, eps=e * e) for f in (rows.layer_norm, rows.rms_norm, rows.l2_normalize)),
        *[(9, 4), (9, 1)],
    ),
    "softmax": (
        lambda x, m: actkit.softmax(x + m, 0) + actkit.log_softmax(x * m) + actkit.logsumexp(x, None),
        lambda x, m: special.softmax(x + m, 0) + special.log_softmax(x * m, -1) + special.logsumexp(x),
        *[(5, 20), (20,)],
    ),
    "moments": (lambda x: actkit.moments(x, 0), lambda x: (x.mean(0), x.var(0)), (5, 3)),
    "prelu": (actkit.prelu, lambda x, w: np.where(x > 0, x, x * w[:, None]), (2, 3, 4), (3,)),
}


@on_two_backends
@pytest.mark.parametrize("name", SHAPED)
def test_broadcast_and_reduced_shapes(backend, name):
    formula, plain, *shapes = SHAPED[name]
    rng = np.random.default_rng(6)
    arrays = [random_values(rng, shape, "float64") for shape in shapes]
    check_against_differences(backend, rng, actkit.kernel(formula), plain or formula, arrays)


def true_row_gradient(name, g, x):
    """In longdouble, with the size that its error is judged beside."""
    g, x = g.astype(rows.WIDE), x.astype(rows.WIDE)

    def total(values):
        return values.sum(-1, keepdims=True)

    p, y, n = rows.softmax(x), rows.BY_NAME[name].formula(x), x.shape[-1]
    if name == "softmax":
        return p * (g - total(p * g)), p * (abs(g) + total(p * abs(g)))
    if name == "log_softmax":
        return g - p * total(g), abs(g) + p * total(abs(g))
    if name == "l2_normalize":
        return (g - y * total(g * y)) / np.sqrt(total(x * x)), (abs(g) + abs(y) * total(abs(g * y))) / np.sqrt(
            total(x * x)
        )
    centred = name == "layer_norm"
    inverse = (rows.variance(x) + 1e-5 if centred else total(x * x) / n + 1e-6) ** -0.5
    size = abs(g) + centred * total(abs(g)) / n + np.maximum(abs(y), centred) * total(abs(g * y)) / n
    return inverse * (g - centred * total(g) / n - y * total(g * y) / n), inverse * size


@pytest.mark.skipif(not rows.IS_WIDE_ENOUGH, reason="longdouble is no wider than float64 here")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm", "rms_norm", "l2_normalize"])
def test_a_row_gradient_keeps_its_bound_on_long_rows(name, dtype):
    g, x = np.random.default_rng(7).standard_normal((2, 6, 5000)).astype(dtype)
    if "softmax" not in name:
        x = (x + dtype([0, 0, 0, 1e3, 0, 0])[:, None]) * dtype([1, 1e-3, 1e3, 1, 1e25, 1])[:, None]
    true, size = true_row_gradient(name, g, x)
    assert (abs(actkit.vjp(getattr(actkit, name))(g, x) - true) / size).max() <= 16 * np.finfo(dtype).eps


@on_two_backends
@pytest.mark.parametrize("lead", [5, 20, 80])
def test_the_gradient_of_an_element_that_leads_its_row_does_not_cancel(backend, lead):
    x, g, small = np.float32([0, -lead, -np.inf]), np.float32([1, 0, 0]), 1 / (1 + np.exp(float(lead)))
    for kernel, true in ((actkit.log_softmax, small), (actkit.softmax, small * (1 - small))):
        found = backend.numpy(actkit.vjp(kernel)(backend.array(g), backend.array(x)))
        assert_allclose(found, [true, -true, 0], rtol=1e-6)
