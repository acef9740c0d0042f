"""Exponentials, logarithms and the functions that saturate."""

from typing import Unpack

from actkit.functions.define import FLAG, Array, CallKeywords, built_in, with_derivative, xp

# logit corrects its logarithm where |2x - 1| is below this. Outside, the plain logarithm is within 2.3 ULP in float32;
# with half this width it would reach 4, the whole of the bound.
_LOGIT_NEAR_HALF = 0.25
# softsign clamps here to avoid inf/inf. From 2**54 on, 1 + |x| rounds to |x| even in float64, so the result is ±1;
# any larger number that float32 holds would do.
_SOFTSIGN_SATURATES = 2.0**60


@built_in()
def exp(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """e to the power x, within 1 ULP.

    >>> actkit.exp(np.float32([-2, 0, 1]))
    array([0.13533528, 1.        , 2.7182817 ], dtype=float32)
    """
    return xp.exp(x)


@built_in()
def expm1(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """exp(x) - 1, within 2 ULP.

    >>> actkit.expm1(np.float32([1e-10, 1]))
    array([1.0000000e-10, 1.7182819e+00], dtype=float32)
    """
    return xp.expm1(x)


@built_in()
def log(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """The natural logarithm, within 2 ULP.

    >>> actkit.log(np.float32([0, 1, 2]))
    array([     -inf, 0.       , 0.6931472], dtype=float32)
    """
    return xp.log(x)


@built_in()
def log1p(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """log(1 + x), within 2 ULP.

    >>> actkit.log1p(np.float32([1e-10, 1]))
    array([1.000000e-10, 6.931472e-01], dtype=float32)
    """
    return xp.log1p(x)


@built_in()
def erf(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """The error function, within 4 ULP.

    >>> actkit.erf(np.float32([-2, 0, 1]))
    array([-0.9953223,  0.       ,  0.8427008], dtype=float32)
    """
    return xp.erf(x)


@built_in()
def sigmoid(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """1/(1 + exp(-x)), within 3 ULP and never outside [0, 1].

    >>> actkit.sigmoid(np.float32([-2, 0, 1]))
    array([0.11920292, 0.5       , 0.7310586 ], dtype=float32)
    """
    return xp.expit(x)


@built_in()
def logit(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """log(x/(1 - x)), within 4 ULP.

    >>> actkit.logit(np.float32([0, 0.5, 0.75]))
    array([     -inf, 0.       , 1.0986123], dtype=float32)
    """
    odds, t = x / (1 - x), xp.fma(x, 2, -1)
    # Near x = 1/2 the logarithm is tiny, so the rounding error of the odds is large beside it. The exact odds are
    # (1 + t)/(1 - t), so the residual (1 + t) - odds (1 - t) is, for a small t, what that rounding took away.
    residual = xp.fma(t, odds, 1 - odds + t)
    y = xp.where(xp.abs(t) < _LOGIT_NEAR_HALF, xp.log(odds) + residual, xp.log(odds))
    return xp.with_differential(y, lambda dx: dx / (x * (1.0 - x)), x)


@built_in()
def tanh(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """The hyperbolic tangent, within 3 ULP and never outside [-1, 1].

    >>> actkit.tanh(np.float32([-2, 0, 1]))
    array([-0.9640276,  0.       ,  0.7615942], dtype=float32)
    """
    return xp.tanh(x)


@built_in(static=("saturate",), saturate=FLAG)
def fast_tanh(x: Array, /, *, saturate: bool = True, **call: Unpack[CallKeywords]) -> Array:
    """x(27 + x²)/(27 + 9x²), held at ±1 from |x| = 3 on. Within 4 ULP of that, and 0.024 of tanh.

    `saturate=False` gives the bare formula, which leaves [-1, 1].

    >>> actkit.fast_tanh(np.float32([-2, 0, 1]))
    array([-0.984127 ,  0.       ,  0.7777778], dtype=float32)
    """
    if saturate:
        x = xp.clip(xp.flush(x), -3, 3)
        y = xp.clip(x * xp.fma(x, x, 27) / xp.fma(x * x, 9, 27), -1, 1)
    else:
        y = x * (27 + x * x) / (27 + 9 * (x * x))
    root = (3.0 - x) * (3.0 + x) / xp.fma(x * 3.0, x, 9)
    return with_derivative(y, x, root * root)


@built_in()
def softsign(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """x/(1 + |x|), within 2 ULP.

    >>> actkit.softsign(np.float32([-2, 0, 1]))
    array([-0.6666667,  0.       ,  0.5      ], dtype=float32)
    """
    clamped, root = xp.clip(x, -_SOFTSIGN_SATURATES, _SOFTSIGN_SATURATES), 1 / (1.0 + xp.abs(x))
    return with_derivative(clamped / (1 + xp.abs(clamped)), x, root * root)
