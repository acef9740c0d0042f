"""Cleaning and scaling of data."""

from typing import Unpack

from actkit.functions.define import Array, CallKeywords, built_in, xp


@built_in(static=("axis",))
def normalize(
    x: Array, /, *, mean: Array, std: Array, divisor: Array = 1, axis: int = -1, **call: Unpack[CallKeywords]
) -> Array:
    """(x/divisor - mean)/std, step by step. A 1-D mean or std lies along `axis`; any other broadcasts.

    >>> actkit.normalize(np.uint8([[0, 255], [51, 102]]), mean=[0.5, 0.4], std=0.25, divisor=255)
    array([[-2. ,  2.4],
           [-1.2,  0. ]], dtype=float32)
    """
    return (x / divisor - xp.along(mean, x, axis)) / xp.along(std, x, axis)


@built_in()
def nan_to_num(
    x: Array,
    /,
    *,
    nan: Array = 0,
    posinf: Array | None = None,
    neginf: Array | None = None,
    **call: Unpack[CallKeywords],
) -> Array:
    """Replace NaN and the infinities; the latter, by default, with the result type's largest finite values.

    >>> actkit.nan_to_num(np.float16([np.nan, 1, np.inf]))
    array([0.00e+00, 1.00e+00, 6.55e+04], dtype=float16)
    """
    return xp.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)
