"""Arithmetic, clamps and tests of a value. All are exact or correctly rounded."""

import math
from typing import Unpack

from actkit.functions.define import FLAG, Array, CallKeywords, built_in, xp


@built_in(integer=True)
def abs(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """|x|. Exact; integers stay integers.

    >>> actkit.abs(np.float32([-2, 0, 1]))
    array([2., 0., 1.], dtype=float32)
    """
    return xp.abs(x)


@built_in(integer=True)
def negative(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """-x. Exact; integers stay integers.

    >>> actkit.negative(np.float32([-2, 0, 1]))
    array([ 2., -0., -1.], dtype=float32)
    """
    return -x


@built_in(integer=True)
def sign(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """-1, 0 or 1 as x is negative, zero or positive. Exact; integers stay integers.

    >>> actkit.sign(np.float32([-2, 0, 1]))
    array([-1.,  0.,  1.], dtype=float32)
    """
    return xp.sign(x)


@built_in(integer=True)
def add(x1: Array, x2: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """x1 + x2, within 0.5 ULP. Integers stay integers and wrap.

    >>> actkit.add(np.float32([1, 4]), 2)
    array([3., 6.], dtype=float32)
    """
    return x1 + x2


@built_in(integer=True)
def subtract(x1: Array, x2: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """x1 - x2, within 0.5 ULP. Integers stay integers and wrap.

    >>> actkit.subtract(np.float32([1, 4]), 2)
    array([-1.,  2.], dtype=float32)
    """
    return x1 - x2


@built_in(integer=True)
def multiply(x1: Array, x2: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """x1 * x2, within 0.5 ULP. Integers stay integers and wrap.

    >>> actkit.multiply(np.float32([1, 4]), 2)
    array([2., 8.], dtype=float32)
    """
    return x1 * x2


@built_in()
def divide(x1: Array, x2: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """x1 / x2, within 0.5 ULP.

    >>> actkit.divide(np.float32([1, 4]), 2)
    array([0.5, 2. ], dtype=float32)
    """
    return x1 / x2


@built_in(integer=True)
def minimum(x1: Array, x2: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """The lesser of x1 and x2, or NaN if either is. Integers stay integers.

    >>> actkit.minimum(np.float32([1, 4]), 2)
    array([1., 2.], dtype=float32)
    """
    return xp.minimum(x1, x2)


@built_in(integer=True)
def maximum(x1: Array, x2: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """The greater of x1 and x2, or NaN if either is. Integers stay integers.

    >>> actkit.maximum(np.float32([1, 4]), 2)
    array([2., 4.], dtype=float32)
    """
    return xp.maximum(x1, x2)


@built_in(integer=True)
def clip(x: Array, /, min: Array | None = None, max: Array | None = None, **call: Unpack[CallKeywords]) -> Array:
    """x held from min to max; crossed bounds give max. Exact; integers stay integers.

    >>> actkit.clip(np.float32([-2, 0, 1]), -1, 0.5)
    array([-1. ,  0. ,  0.5], dtype=float32)
    """
    return xp.clip(x, min, max)


@built_in(integer=True)
def clamp_min(x: Array, /, min: Array, **call: Unpack[CallKeywords]) -> Array:
    """x held at min or above. Exact; integers stay integers.

    >>> actkit.clamp_min(np.float32([-2, 0, 1]), -1)
    array([-1.,  0.,  1.], dtype=float32)
    """
    return xp.maximum(x, min)


@built_in(integer=True)
def clamp_max(x: Array, /, max: Array, **call: Unpack[CallKeywords]) -> Array:
    """x held at max or below. Exact; integers stay integers.

    >>> actkit.clamp_max(np.float32([-2, 0, 1]), 0.5)
    array([-2. ,  0. ,  0.5], dtype=float32)
    """
    return xp.minimum(x, max)


@built_in()
def isnan(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """Whether x is NaN. With an integer `dtype=`, 1 or 0.

    >>> actkit.isnan(np.float32([np.nan, 1]))
    array([ True, False])
    """
    return xp.isnan(x)


@built_in(static=("positive", "negative"), positive=FLAG, negative=FLAG)
def isinf(x: Array, /, *, positive: bool = True, negative: bool = True, **call: Unpack[CallKeywords]) -> Array:
    """Whether x is an infinity of a chosen sign. With an integer `dtype=`, 1 or 0.

    >>> actkit.isinf(np.float32([-np.inf, 1, np.inf]), negative=False)
    array([False, False,  True])
    """
    if positive and negative:
        return xp.isinf(x)
    return x == (math.inf if positive else -math.inf if negative else math.nan)


@built_in()
def sqrt(x: Array, /, **call: Unpack[CallKeywords]) -> Array:
    """The square root, within 0.5 ULP. NaN for a negative number.

    >>> actkit.sqrt(np.float32([0, 2, 4]))
    array([0.       , 1.4142135, 2.       ], dtype=float32)
    """
    return xp.sqrt(x)
