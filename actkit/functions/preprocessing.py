"""Cleaning and scaling of data."""

from typing import Unpack

from actkit.functions.blocks import refuse_blocks
from actkit.functions.define import Array, CallKeywords, built_in, xp
from actkit.ir import types


@built_in(static=("axis",))
def normalize(
    x: Array, /, *, mean: Array, std: Array, divisor: Array = 1, axis: int = -1, **call: Unpack[CallKeywords]
) -> Array:
    """(x/divisor - mean)/std, rounded at each operation. A 1-D mean or std lies along `axis`; any other broadcasts.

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


@built_in(static=("axis", "block_size"), takes_blocks=True)
def quantize(
    x: Array,
    /,
    scale: Array,
    zero_point: Array = 0,
    *,
    axis: int = -1,
    block_size: int | None = None,
    **call: Unpack[CallKeywords],
) -> Array:
    """round(x/scale) + zero_point, with ties to even, saturated. A 1-D parameter lies along `axis`.

    The result is int8, unless `dtype=` or `out` says otherwise. To a float8, the only rounding is that type's own.
    With `block_size`, a parameter has x's shape, but only one value for each block of that many elements along `axis`.

    >>> actkit.quantize(np.float32([-1, 0.25, 0.75, 100]), 0.5)
    array([ -2,   0,   2, 127], dtype=int8)
    """
    refuse_blocks(block_size)
    type = xp.requested_type() or types.int8
    quotient, zero_point = x / xp.along(scale, x, axis), xp.along(zero_point, x, axis)
    if type.is_float and type.is_small:
        return (quotient - (0.0 - zero_point)).astype(type)  # adding a zero point of 0 would turn -0.0 into 0.0
    return (xp.round(quotient) + zero_point).astype(type)


@built_in(static=("axis", "block_size"), takes_blocks=True)
def dequantize(
    q: Array,
    /,
    scale: Array,
    zero_point: Array = 0,
    *,
    axis: int = -1,
    block_size: int | None = None,
    **call: Unpack[CallKeywords],
) -> Array:
    """(q - zero_point) * scale. A 1-D parameter lies along `axis`, and `block_size` is as in `quantize`.

    >>> actkit.dequantize(np.uint8([0, 128, 255]), 0.5, 128)
    array([-64. ,   0. ,  63.5], dtype=float32)
    >>> actkit.dequantize(np.int8([1, 2, 3, 4, 5]), [1, 10, 100], block_size=2)
    array([  1.,   2.,  30.,  40., 500.], dtype=float32)
    """
    refuse_blocks(block_size)
    return (q - xp.along(zero_point, q, axis)) * 1.0 * xp.along(scale, q, axis)
