"""`astype`: conversions that round once and saturate, with the 16-bit floats in integer operations."""

import math

from actkit.ir import types
from actkit.ir.node import Node, apply, constant, make
from actkit.ir.node import astype as to
from actkit.ir.types import FORMATS
from actkit.lower.math.tools import Target, at_least, at_most, bits, convert, from_bits, where

_HALF, _BFLOAT, _SINGLE = FORMATS["float16"], FORMATS["bfloat16"], FORMATS["float32"]
_HALF_SHIFT = _SINGLE.fraction - _HALF.fraction  # the bits of a float32's fraction that a float16 lacks
_BFLOAT_SHIFT = _SINGLE.fraction - _BFLOAT.fraction  # a bfloat16 is the upper half of a float32
_REBIAS = (_SINGLE.bias - _HALF.bias) << _SINGLE.fraction  # added to a float16's shifted bits, it gives a float32's
_SIGN_SHIFT = types.BITS["float32"] - types.BITS["float16"]
_HALF_SIGN = 1 << (types.BITS["float16"] - 1)
_HALF_TINIEST = 2.0 ** (_HALF.min_exponent - _HALF.fraction)  # the spacing of float16's subnormals
_HALF_OVERFLOW = (_HALF.largest + 2.0 ** (_HALF.bias + 1)) / 2  # the least number that rounds to infinity


def astype(target: Target, x: Node, type: str) -> Node:
    """Any types and values. Correctly rounded to a float type. To an integer, truncated and saturated; NaN is 0."""
    if x.type in types.HALVES:
        return to(convert(x, "float32") if x.type in target.native else _widen(x), type)
    if type in types.HALVES:
        x = _double_rounded_to_odd(x) if type == "bfloat16" and x.type in types.INTEGERS and x.high > 1 << 24 else x
        single = _round_to_odd(x) if x.type == "float64" else to(x, "float32")
        if type in target.native:
            return convert(single, type)
        word = convert(_narrow(single, type), "int16")
        if type == "bfloat16" and "normal_to_bfloat16" in target.native:
            word = apply("rarely", make("subnormal", "bool", single), word, make("normal_to_bfloat16", "int16", single))
        return from_bits(word, type)
    if x.type == "bool":
        return where(x, constant(1, type), 0)
    if type in types.FLOATS:
        return convert(x, type)
    if x.type in types.FLOATS:
        return _truncate(x, type)
    low, high = types.integer_range(type)
    x = at_least(x, low) if x.low < low else x
    return convert(at_most(x, high) if x.high > high else x, type)


def _truncate(x: Node, type: str) -> Node:
    """A float as an integer: truncated toward zero and saturated, with NaN to 0."""
    low, high = types.integer_range(type)
    # The float type may have too few digits to hold `high`, so clamp to `last`, the greatest whole float up to it.
    spacing = 1 << max(0, high.bit_length() - 1 - FORMATS[x.type].fraction)
    last = high + 1 - spacing
    rounds = x.op == "round" and types.BITS[type] < 32
    x = x.args[0] if rounds else x
    inside = at_most(where(x > 0, x, 0) if low == 0 else at_least(where(apply("isnan", x), 0, x), low), last)
    if rounds:  # one addition both rounds and converts
        return convert(bits(inside + FORMATS[x.type].magic), type)
    whole = convert(convert(inside, "int32") if types.BITS[type] < 32 else inside, type)
    return whole if last == high else where(x > last, high, whole)


def _round_to_odd(x: Node) -> Node:
    """float64 to float32, truncated, with the last bit set if inexact. Rounding that to 16 bits is then correct."""
    single = convert(x, "float32")
    back = convert(single, "float64")
    toward_zero = where(abs(back) > abs(x), bits(single) - 1, bits(single))
    return from_bits(where(apply("not_equal", back, x), toward_zero | 1, toward_zero))


def _double_rounded_to_odd(x: Node) -> Node:
    """An integer as a float64. If it has too many digits, the lowest eleven only set the last one that is kept."""
    if types.BITS[x.type] < 64:
        return convert(x, "float64")
    low = (1 << (types.BITS[x.type] - FORMATS["float64"].fraction - 1)) - 1
    sticky = ((x | ((x & low) + low)) | low) ^ low
    double = convert(x, "float64")
    return where(abs(double) < 2.0 ** (FORMATS["float64"].fraction + 1), double, convert(sticky, "float64"))


def _widen(x: Node) -> Node:
    """A 16-bit float as a float32."""
    word = convert(make("bitcast", "uint16", x), "int32")
    if x.type == "bfloat16":
        return from_bits(word << _BFLOAT_SHIFT)
    magnitude = word & (_HALF_SIGN - 1)
    to_all_ones = _SINGLE.infinity_bits - (_HALF.infinity_bits << _HALF_SHIFT)  # the exponent of infinity and NaN
    rebias = where(magnitude < _HALF.infinity_bits, constant(_REBIAS, "int32"), to_all_ones)
    subnormal = bits(convert(magnitude, "float32") * _HALF_TINIEST)
    unsigned = where(magnitude < (1 << _HALF.fraction), subnormal, (magnitude << _HALF_SHIFT) + rebias)
    return from_bits(unsigned | ((word ^ magnitude) << _SIGN_SHIFT))


def _shift_rounding(word: Node, shift: int, offset: int = 0) -> Node:
    """(word + offset) >> shift, rounded to nearest even: add just under a half, and 1 more if the kept part is odd."""
    return (word + ((1 << (shift - 1)) - 1 + offset) + ((word >> shift) & 1)) >> shift


def _narrow(x: Node, type: str) -> Node:
    """The bits of x rounded to nearest even, in the low half of an int32."""
    if type == "bfloat16":
        return where(apply("isnan", x), _BFLOAT.nan_bits, _shift_rounding(bits(x), _BFLOAT_SHIFT))
    a = abs(x)
    normal = _shift_rounding(bits(a), _HALF_SHIFT, -_REBIAS)
    # From `anchor` up, float32s are spaced as float16's subnormals are, so the sum's low bits are the rounded result.
    anchor = _HALF_TINIEST * 2.0**_SINGLE.fraction
    subnormal = bits(a + anchor) & ((2 << _HALF.fraction) - 1)
    huge = where(a <= math.inf, constant(_HALF.infinity_bits, "int32"), _HALF.nan_bits)
    unsigned = where(a < _HALF.smallest, subnormal, where(a < _HALF_OVERFLOW, normal, huge))
    return unsigned | ((bits(x) >> _SIGN_SHIFT) & _HALF_SIGN)
