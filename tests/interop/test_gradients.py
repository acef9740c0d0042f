"""torch's and JAX's gradients of every built-in, against the derivatives of the true function."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actkit
from reference.catalog import FUNCTIONS
from tests.interop.common import softmax

pytestmark = pytest.mark.slow  # the libraries take seconds to load

SIZES = (0, 1e-30, 1e-8, 0.25, 0.5, 1, 2, 3, 4, 6, 10, 20, 50, 100, 800, 1e4, 1e18, 1e30, 3e38, np.inf)
LENGTH = 96  # one for every function, so that JAX compiles each operation once


def by_torch(function, *operands):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(operand, requires_grad=True) for operand in operands]
    return [derivative.numpy() for derivative in torch.autograd.grad(function(*tensors).sum(), tensors)]


def by_jax(function, *operands):
    jax = pytest.importorskip("jax")
    with jax.enable_x64(operands[0].dtype == np.float64):
        derivatives = jax.grad(lambda arrays: function(*arrays).sum())([*map(jax.numpy.asarray, operands)])
    return [*map(np.asarray, derivatives)]


each_library = pytest.mark.parametrize("gradient", [by_torch, by_jax])


@each_library
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [f for f in FUNCTIONS if not f.boolean], ids=lambda f: f.name)
@np.errstate(all="ignore")
def test_at_seams_tails_and_zeros(gradient, function, dtype):
    points = np.resize(np.array([*SIZES, *np.negative(SIZES), *function.landmarks], dtype), LENGTH)
    operands = [points, np.full(LENGTH, 2, dtype)][: function.arity]
    derivatives = gradient(lambda *arrays: function.kernel(*arrays, **function.keywords), *operands)
    for which, derivative in enumerate(derivatives):
        wide = [np.clip(operand.astype(float), -1e100, 1e100) for operand in operands]
        x, value = wide[which], function.reference(*wide)
        step = 1e-7 * (np.abs(x) if function.domain[0] >= 0 else np.clip(np.abs(x) / 1e3, 1, None))
        sides = [
            (function.reference(*wide[:which], x + h, *wide[which + 1 :]) - value) / ((x + h) - x)
            for h in (-step, step)
        ]
        # At a kink, anything between the two sides' derivatives is right.
        low, high = np.minimum(*sides), np.maximum(*sides)
        margin = 1e-4 * np.minimum(abs(low), abs(high)) + 1e-6 + 1e-15 * abs(value) / step
        defined = (np.maximum(abs(low), abs(high)) < 1e36) & (abs(wide[0]) <= function.reach)
        defined &= (wide[0] != 0) | (function.name != "sign")  # a jump has no derivative
        if function.arity == 2:
            defined &= abs(wide[0]) < 1e36  # the product must not overflow
        wrong = defined & ~((low - margin <= derivative) & (derivative <= high + margin))
        assert defined.sum() > 5
        assert dict(zip(points[wrong], derivative[wrong])) == {}


def _norm(x, centre, eps):
    x = x - centre * x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


ROWS = {
    actkit.softmax: softmax,
    actkit.log_softmax: lambda x: x - np.log(np.exp(x).sum(-1, keepdims=True)),
    actkit.layer_norm: lambda x: _norm(x, 1, 1e-5),
    actkit.rms_norm: lambda x: _norm(x, 0, 1e-6),
    actkit.l2_normalize: lambda x: x / np.maximum(np.sqrt((x * x).sum(-1, keepdims=True)), 1e-12),
    actkit.nan_to_num: lambda x: x,
}


@each_library
@pytest.mark.parametrize("kernel", ROWS, ids=lambda kernel: kernel.__name__)
def test_rows_with_ties_zeros_and_masks(gradient, kernel):
    x = np.array([[1, 2, -3], [2, 2, 1], [5, 5, 5], [0, 0, 0], [1, 0, -1e4]], float)
    weight = np.array([1.0, -2, 4])
    (derivative,) = gradient(lambda a: actkit.kernel(lambda y: y * weight)(kernel(a)), x)
    step = np.where(x.any(-1), 1e-6, 1e-14)[:, None]
    wanted = [(ROWS[kernel](x + step * e) - ROWS[kernel](x - step * e)) @ weight for e in np.eye(3)]
    wanted = np.transpose(wanted) / (2 * step)
    if kernel in (actkit.softmax, actkit.log_softmax):  # the zero row is the row of fives, shifted
        wanted[3] = wanted[2]
    assert_allclose(derivative, wanted, rtol=1e-5, atol=1e-5)


@each_library
def test_a_row_masked_with_infinity(gradient):
    (derivative,) = gradient(lambda x: actkit.softmax(x)[0], np.float32([0, 0, -np.inf]))
    assert derivative.tolist() == [0.25, -0.25, 0]


@each_library
def test_parameters(gradient):
    x, one = np.array([-2.0, 0, 3]), np.array(1.0)
    cases = [
        (actkit.prelu, 0 * one, -2),
        (actkit.elu, one, np.expm1(-2)),
        (actkit.celu, one, np.expm1(-2) + 2 * np.exp(-2)),
        (actkit.softshrink, one, 0),
        (actkit.clamp_max, one, 1),
        (actkit.softplus, one, (x / (1 + np.exp(-x)) - np.log1p(np.exp(x))).sum()),
        (lambda x, std: actkit.normalize(x, mean=1, std=std), one, 2),
        (lambda x, alpha: actkit.hardsigmoid(x, alpha=alpha), 0 * one, 1),
    ]
    assert_allclose([gradient(kernel, x, value)[1] for kernel, value, _ in cases], [case[2] for case in cases])
