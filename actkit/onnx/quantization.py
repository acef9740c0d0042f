"""The formulas of ONNX's linear quantisation, to and from 8-bit floats and integers of up to 16 bits."""

import math

from actkit.functions import preprocessing
from actkit.functions.blocks import refuse_blocks
from actkit.functions.define import Array, xp
from actkit.ir import types
from actkit.ir.node import astype
from actkit.ir.types import DType
from actkit.onnx.tensor_types import FLOAT_CODES, QUANTIZED_CODES, float_result, type_named_by, type_of
from actkit.trace.tracer import lift

_UINT8_MAX = 255
_E4M3_OVERFLOW = 464  # halfway from the largest value, 448, to where the next would be


def _along(axis: int, block_size: int | None, x: Array, **parameters: Array | None) -> list[Array]:
    """The scale and the zero point, laid out to broadcast. Below two dimensions, x has no axis to choose."""
    refuse_blocks(block_size)
    values = {name: lift(0 if value is None else value) for name, value in parameters.items()}
    for name, value in values.items():
        if value.ndim > 1 and block_size == 0:  # it is None once the blocks have an axis of their own
            raise ValueError(f"{name} has {value.ndim} dimensions; pass at most 1, or set block_size")
    return [xp.along(value, x, axis) if x.ndim > 1 else value for value in values.values()]


def _quantized_type(zero_point: Array | None, output_dtype: int) -> DType:
    asked = type_named_by("output_dtype", output_dtype, QUANTIZED_CODES) if output_dtype else None
    if zero_point is None:
        return asked or types.uint8
    if (own := type_of(zero_point)) is None:
        if asked is None and zero_point.scalar and not zero_point.is_python_number:
            raise TypeError("a NumPy scalar in a formula has no type; make zero_point a 0-d array, or set output_dtype")
        return asked or types.uint8
    if own not in QUANTIZED_CODES.values():
        choices = ", ".join(QUANTIZED_CODES.values())
        raise TypeError(f"zero_point is {own}, and the result takes its type; pass one of {choices}")
    if asked not in (None, own):
        raise TypeError(f"output_dtype is {output_dtype} ({asked}), but zero_point is {own}; make the two agree")
    return own


def quantize_linear(
    x: Array,
    /,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    _precision: int = 0,
) -> Array:
    """An integer `precision` is ONNX's attribute, and a type's name is the call keyword. Integers always saturate."""
    type = _quantized_type(zero_point, output_dtype)
    precision = type_named_by("precision", _precision, FLOAT_CODES) if _precision else type_of(scale)
    scale, zero_point = _along(axis, block_size, x, scale=scale, zero_point=zero_point)
    if precision in types.FLOATS:
        quotient = (x.astype(precision) / scale.astype(precision)).astype(precision)
    else:  # an int32 scale calls for more digits than float32 has
        quotient = (x if precision is None else x.astype(types.float64)) / scale
    if type.is_float and not saturate:
        return _overflowing(quotient - (0.0 - zero_point), type)
    return preprocessing.quantize(quotient, 1, zero_point, dtype=type)


def _overflowing(y: Array, type: DType) -> Array:
    """y as a float8. What rounds to more than its largest value becomes infinite, or NaN if it has no infinity."""
    if not type.finfo.has_infinity:  # torch's own conversion would saturate
        y = xp.where(abs(y) > _E4M3_OVERFLOW, math.nan, y)
    return y.like(astype(y.as_number(), type), y.data_width, typed=True)


def dequantize_linear(
    x: Array,
    /,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    type = type_named_by("output_dtype", output_dtype, FLOAT_CODES) if output_dtype else type_of(scale)
    scale, zero_point = _along(axis, block_size, x, scale=scale, zero_point=zero_point)
    y = preprocessing.dequantize(x, scale.astype(type) if type == types.float64 else scale, zero_point)
    return float_result(y, type if type in types.FLOATS else types.float32)


def dynamic_quantize_linear(x: Array, /) -> tuple[Array, Array, Array]:
    """It gives (y, y_scale, y_zero_point)."""
    low, high = xp.min(x, initial=0.0), xp.max(x, initial=0.0)
    span = high - low
    scale = xp.where(xp.isinf(span), (high / 2 - low / 2) / (_UINT8_MAX / 2), span / _UINT8_MAX).astype(types.float32)
    scale = xp.where(scale == 0, 1, scale).astype(types.float32)
    zero_point = preprocessing.quantize(-low, scale, dtype=types.uint8)
    return preprocessing.quantize(x, scale, zero_point, dtype=types.uint8), scale, zero_point
