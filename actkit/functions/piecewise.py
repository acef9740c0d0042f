"""Activations made of straight pieces."""

import math
from typing import Unpack

from actkit.functions.define import NOT_NEGATIVE, Array, CallKeywords, built_in, xp

_FINITE = 1e38  # stands in for infinity in a product with 0; any number that float32 holds (up to 3.4e38) would do


def times(x: Array, factor: Array) -> Array:
    """x * factor, with the limit 0 where x is infinite and the factor is 0."""
    return xp.where((factor == 0) & (xp.abs(x) == math.inf), 0, x) * factor


@built_in(integer=True)
def relu(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """max(x, 0). Exact; integers stay integers. The gradient at 0 is 0.

    >>> actkit.relu(np.float32([-2, 0, 1]))
    array([0., 0., 1.], dtype=float32)
    """
    return xp.maximum(0, x)


@built_in()
def relu6(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """clip(x, 0, 6). Exact.

    >>> actkit.relu6(np.float32([-2, 1, 9]))
    array([0., 1., 6.], dtype=float32)
    """
    return xp.minimum(relu(x), 6)


@built_in()
def hardtanh(x: Array, /, min_val: Array = -1, max_val: Array = 1, **call: Unpack[CallKeywords]) -> Array:
    """clip(x, min_val, max_val). Exact.

    >>> actkit.hardtanh(np.float32([-2, 0, 1]))
    array([-1.,  0.,  1.], dtype=float32)
    """
    return xp.clip(x, min_val, max_val)


@built_in()
def threshold(x: Array, /, threshold: Array, value: Array, **call: Unpack[CallKeywords]) -> Array:
    """x where it is above `threshold`, else `value`. Exact.

    >>> actkit.threshold(np.float32([-2, 0, 1]), 0.5, 7)
    array([7., 7., 1.], dtype=float32)
    """
    return xp.where(x <= threshold, value, xp.maximum(x, threshold))


@built_in(lambd=NOT_NEGATIVE)
def hardshrink(x: Array, /, lambd: Array = 0.5, **call: Unpack[CallKeywords]) -> Array:
    """x where |x| > lambd, else 0. Exact.

    >>> actkit.hardshrink(np.float32([-2, 0.3, 1]))
    array([-2.,  0.,  1.], dtype=float32)
    """
    is_small = xp.abs(x) <= lambd
    y = xp.where(is_small, 0, xp.where(xp.isnan(lambd), lambd, x))
    return xp.with_differential(y, lambda dx: xp.where(is_small & (lambd * 1.0 != 0), 0, dx), x)


@built_in(lambd=NOT_NEGATIVE)
def softshrink(x: Array, /, lambd: Array = 0.5, **call: Unpack[CallKeywords]) -> Array:
    """x moved toward 0 by lambd, and 0 where |x| <= lambd. Within 2 ULP.

    >>> actkit.softshrink(np.float32([-2, 0.3, 1]))
    array([-1.5,  0. ,  0.5], dtype=float32)
    """
    return x - xp.clip(x, -lambd, lambd)


@built_in()
def leaky_relu(x: Array, /, negative_slope: Array = 0.01, **call: Unpack[CallKeywords]) -> Array:
    """x where it is positive, else negative_slope * x. Within 2 ULP.

    >>> actkit.leaky_relu(np.float32([-2, 0, 1]))
    array([-0.02,  0.  ,  1.  ], dtype=float32)
    """
    return xp.where(x > 0, x, times(x, negative_slope))


@built_in(static=("axis",))
def prelu(x: Array, /, weight: Array, *, axis: int = 1, **call: Unpack[CallKeywords]) -> Array:
    """x where it is positive, else weight * x. Within 2 ULP.

    A 1-D weight lies along `axis`, or along the only axis of a 1-D x; any other broadcasts.

    >>> actkit.prelu(np.float32([[-2, -2], [1, -1]]), [0.5, 0.25])
    array([[-1.  , -0.5 ],
           [ 1.  , -0.25]], dtype=float32)
    """
    return leaky_relu(x, weight if x.ndim < 2 and axis == 1 else xp.along(weight, x, axis))


@built_in()
def hardsigmoid(x: Array, /, *, alpha: Array = 1 / 6, beta: Array = 0.5, **call: Unpack[CallKeywords]) -> Array:
    """clip(alpha * x + beta, 0, 1), within an absolute error of 1 ULP of 1.

    >>> actkit.hardsigmoid(np.float32([-2, 0, 1]))
    array([0.16666666, 0.5       , 0.6666667 ], dtype=float32)
    """
    x = xp.where(alpha == 0, xp.clip(x, -_FINITE, _FINITE), xp.flush(x))
    # Rounded twice, the line is exactly 0 at x = -3 in every type, which fixes the side of that kink. The product's
    # second use keeps `precision="fast"` from fusing it with the sum.
    line = x * alpha + beta
    is_flat = (x * alpha < beta * -1.0) | (line >= 1)
    return xp.with_differential(xp.clip(xp.fma(x, alpha, beta), 0, 1), lambda d: xp.where(is_flat, 0, d), line)


@built_in()
def hardswish(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """x * clip(x + 3, 0, 6)/6, within 3 ULP.

    >>> actkit.hardswish(np.float32([-2, 0, 1]))
    array([-0.33333334,  0.        ,  0.6666667 ], dtype=float32)
    """
    x = xp.maximum(xp.flush(x), -3)
    return x * (xp.minimum(x + 3, 6) * (1 / 6))
