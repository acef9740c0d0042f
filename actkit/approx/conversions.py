"""`astype`: conversions that round once and saturate, with the 16-bit floats in integer operations."""

import math

from actkit.approx.tools import FORMATS, Target, at_least, at_most, bits, convert, from_bits, where
from actkit.graph import types
from actkit.graph.node import Node, apply, constant, make
from actkit.graph.node import astype as to


def astype(target: Target, x: Node, type: str) -> Node:
    if x.type in types.HALVES:
        return to(convert(x, "float32") if x.type in target.native else _widen(x), type)
    if type in types.HALVES:
        single = _round_to_odd(x) if x.type == "float64" else to(x, "float32")
        return (
            convert(single, type) if type in target.native else from_bits(convert(_narrow(single, type), "int16"), type)
        )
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
    low, high = types.integer_range(type)
    # Past the float's precision, the greatest integer has no float; stop at the last float below it.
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
    """float64 to float32, marking lost digits in the last bit, so that a second rounding is as good as one."""
    single = convert(x, "float32")
    back = convert(single, "float64")
    toward_zero = where(abs(back) > abs(x), bits(single) - 1, bits(single))
    return from_bits(where(apply("not_equal", back, x), toward_zero | 1, toward_zero))


def _widen(x: Node) -> Node:
    word = convert(make("bitcast", "uint16", x), "int32")
    if x.type == "bfloat16":
        return from_bits(word << 16)
    magnitude = word & 0x7FFF
    normal = (magnitude << 13) + where(magnitude < 0x7C00, constant((127 - 15) << 23, "int32"), (255 - 31) << 23)
    subnormal = bits(convert(magnitude, "float32") * 2.0**-24)
    return from_bits(where(magnitude < 0x400, subnormal, normal) | ((word ^ magnitude) << 16))


def _narrow(x: Node, type: str) -> Node:
    """The bits of x rounded to nearest even, in the low half of an int32."""
    if type == "bfloat16":
        word = bits(x)
        return where(apply("isnan", x), 0x7FC0, (word + 0x7FFF + ((word >> 16) & 1)) >> 16)
    a = abs(x)
    word = bits(a)
    normal = (word + (0xFFF - ((127 - 15) << 23)) + ((word >> 13) & 1)) >> 13
    subnormal = bits(a + 0.5) & 0x7FF  # floats beside 0.5 are spaced as float16's subnormals are
    huge = where(a <= math.inf, constant(0x7C00, "int32"), 0x7E00)
    return where(a < 2.0**-14, subnormal, where(a < 65520, normal, huge)) | ((bits(x) >> 16) & 0x8000)
