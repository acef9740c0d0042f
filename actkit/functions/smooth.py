"""Smooth rectifiers, and the gated units made of them."""

import math
from typing import Literal, Unpack

from actkit.functions.define import NONZERO, Array, CallKeywords, Requirement, built_in, with_derivative, xp

Approximation = Literal["none", "tanh"] | bool
APPROXIMATION = Requirement(lambda value: value in ("none", "tanh", True, False), "pass 'none' or 'tanh'")

# Every gate here is 0 below minus this, and 1 above it. The slowest to vanish is silu's: x exp(x) rounds to zero in
# float64 from x = -751.8 down. This is a round number past that.
_GATES_SATURATE = 800
# tanh(softplus(x)) is about 1 - 2 exp(-2x), which rounds to 1 in float64 from 27.5 ln 2 = 19.1 on. The clamp keeps
# exp(x)² finite; in float32 that overflows from 44.4.
_MISH_SATURATES = 20
# sigmoid(t) rounds to 1 in float64 from 37.4 on. Its decomposition clamps here too, so a gradient shares its exp.
_SIGMOID_SATURATES = 40


def _finite_below(x: Array) -> Array:
    """x, clamped from below where its gate is already 0, so that x times the gate is 0 at -inf and not NaN."""
    return xp.maximum(xp.flush(x), -_GATES_SATURATE)


def _gated(x: Array, t: Array, x_dt: Array) -> Array:
    """x * sigmoid(t), where x is `_finite_below`, and `x_dt` is x times the derivative of t."""
    e = xp.exp(xp.minimum(t, _SIGMOID_SATURATES))
    rest = 1 / (1 + e)  # 1 - sigmoid(t), which as a difference would cancel
    derivative = xp.where(t > _SIGMOID_SATURATES, 1, e * rest * xp.fma(x_dt, rest, 1))
    return with_derivative(x * xp.expit(t), x, derivative)


def _softplus_minus_relu(x: Array) -> Array:
    """This is log(1 + exp(-|x|))."""
    return xp.log1p(xp.flush(xp.exp(-xp.abs(x))))


@built_in()
def elu(x: Array, /, alpha: Array = 1, **call: Unpack[CallKeywords]) -> Array:
    """x where it is positive, else alpha * (exp(x) - 1). Within 4 ULP.

    >>> actkit.elu(np.float32([-2, 0, 1]))
    array([-0.86466473,  0.        ,  1.        ], dtype=float32)
    """
    return xp.where(x >= 0, x, alpha * xp.expm1(xp.minimum(x, 0)))


@built_in(alpha=NONZERO)
def celu(x: Array, /, alpha: Array = 1, **call: Unpack[CallKeywords]) -> Array:
    """x where it is positive, else alpha * (exp(x/alpha) - 1). Within 4 ULP.

    >>> actkit.celu(np.float32([-2, 0, 1]), 0.5)
    array([-0.4908422,  0.       ,  1.       ], dtype=float32)
    """
    return xp.where(x >= 0, x, alpha * xp.expm1(xp.minimum(x, 0) / alpha))


@built_in()
def selu(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """scale * elu(x, alpha), with scale = 1.0507... and alpha = 1.6732... Within 4 ULP.

    >>> actkit.selu(np.float32([-2, 0, 1]))
    array([-1.5201665,  0.       ,  1.050701 ], dtype=float32)
    """
    return xp.where(x >= 0, x * 1.0507009873554805, xp.expm1(xp.minimum(x, 0)) * 1.7580993408473768)


@built_in()
def silu(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """x * sigmoid(x), within 4 ULP.

    >>> actkit.silu(np.float32([-2, 0, 1]))
    array([-0.23840584,  0.        ,  0.7310586 ], dtype=float32)
    """
    x = _finite_below(x)
    return _gated(x, x, x)


@built_in(beta=NONZERO)
def softplus(x: Array, /, beta: Array = 1, **call: Unpack[CallKeywords]) -> Array:
    """log(1 + exp(beta * x))/beta, with no threshold. Within 4 ULP.

    >>> actkit.softplus(np.float32([-2, 0, 1]))
    array([0.12692802, 0.6931472 , 1.3132617 ], dtype=float32)
    """
    t = x * beta
    return xp.where(t >= 0, x, 0) + _softplus_minus_relu(t) / beta


@built_in()
def log_sigmoid(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """log(sigmoid(x)), within 4 ULP.

    >>> actkit.log_sigmoid(np.float32([-2, 0, 1]))
    array([-2.126928 , -0.6931472, -0.3132617], dtype=float32)
    """
    return xp.minimum(x, 0) - _softplus_minus_relu(x)


@built_in()
def mish(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """x * tanh(softplus(x)), within 5 ULP.

    >>> actkit.mish(np.float32([-2, 0, 1]))
    array([-0.2525015 ,  0.        ,  0.86509836], dtype=float32)
    """
    x = _finite_below(x)
    clamped = xp.minimum(x, _MISH_SATURATES)
    e = xp.exp(clamped)
    n = xp.fma(e, e, e + e)
    inverse = 1 / (n + 2)
    derivative = xp.where(x > _MISH_SATURATES, 1, inverse * xp.fma(4 * clamped, xp.fma(e, e, e) * inverse, n))
    return with_derivative(x * (n / (n + 2)), x, derivative)


@built_in(static=("approximate",), approximate=APPROXIMATION)
def gelu(x: Array, /, *, approximate: Approximation = "none", **call: Unpack[CallKeywords]) -> Array:
    """x * Φ(x), within 8 ULP, in the negative tail too.

    `approximate="tanh"` or `True` gives x * sigmoid(t) with t = 2√(2/π)(x + 0.044715x³),
    within 4 + 3 max(0, -t) ULP.

    >>> actkit.gelu(np.float32([-6, 0, 1]))
    array([-5.9195253e-09,  0.0000000e+00,  8.4134477e-01], dtype=float32)
    """
    x = _finite_below(x)
    clamped = xp.minimum(x, _GATES_SATURATE)  # keeps the cube finite, and the product with a density of 0
    if approximate in ("none", False):
        gate = xp.ndtr(x)
        return with_derivative(x * gate, x, xp.fma(clamped * (1 / math.sqrt(2 * math.pi)), xp.bell(x), gate))
    scale = 2 * math.sqrt(2 / math.pi)
    t, x_dt = (clamped * xp.fma(clamped * clamped, power * scale * 0.044715, scale) for power in (1, 3))
    return _gated(x, t, x_dt)


@built_in()
def quick_gelu(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """x * sigmoid(t) with t = 1.702x, within 4 + 3 max(0, -t) ULP.

    >>> actkit.quick_gelu(np.float32([-2, 0, 1]))
    array([-0.06434137,  0.        ,  0.84579575], dtype=float32)
    """
    x = _finite_below(x)
    return _gated(x, x * 1.702, x * 1.702)


@built_in()
def swiglu(gate: Array, up: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """silu(gate) * up, as one IEEE product of the two.

    >>> actkit.swiglu(np.float32([-2, 0, 1]), 2)
    array([-0.47681168,  0.        ,  1.4621172 ], dtype=float32)
    """
    return silu(gate) * up


@built_in(static=("approximate",), approximate=APPROXIMATION)
def geglu(gate: Array, up: Array, /, *, approximate: Approximation = "none", **call: Unpack[CallKeywords]) -> Array:
    """gelu(gate) * up, as one IEEE product of the two.

    >>> actkit.geglu(np.float32([-2, 0, 1]), 2)
    array([-0.09100053,  0.        ,  1.6826895 ], dtype=float32)
    """
    return gelu(gate, approximate=approximate) * up
