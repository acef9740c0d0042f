"""`astype`: conversions that round once and saturate, with the storage types in integer operations."""

import math
from collections.abc import Callable
from operator import add, mul, sub, truediv

from actkit.ir import node, ops, types
from actkit.ir.node import Node, Op, constant, make
from actkit.ir.ops import maximum, minimum, where
from actkit.ir.types import DType
from actkit.lower.math.tools import bits, convert, from_bits
from actkit.lower.target import Target

_HALF, _BFLOAT, _SINGLE = types.float16.finfo, types.bfloat16.finfo, types.float32.finfo
_HALF_SHIFT = _SINGLE.fraction - _HALF.fraction  # the bits of a float32's fraction that a float16 lacks
_BFLOAT_SHIFT = _SINGLE.fraction - _BFLOAT.fraction  # a bfloat16 is the upper half of a float32
_REBIAS = (_SINGLE.bias - _HALF.bias) << _SINGLE.fraction  # added to a float16's shifted bits, it gives a float32's
_SIGN_SHIFT = types.float32.bits - types.float16.bits
_HALF_SIGN = 1 << (types.float16.bits - 1)
_HALF_TINIEST = 2.0 ** (_HALF.min_exponent - _HALF.fraction)  # the spacing of float16's subnormals
_RISING: dict[Op, Callable[[float, float], float]] = {ops.add: add, ops.subtract: sub, ops.multiply: mul}
_RISING |= {ops.divide: truediv, ops.maximum: max, ops.minimum: min}
_MOST_STEPS = 8  # after a clamp; each clamp is followed through them all, so a long chain would compile slowly


def astype(target: Target, x: Node, type: DType) -> Node:
    """Any types and values. Correctly rounded to a float type. To an integer, truncated and saturated; NaN is 0."""
    if x.type.is_small:
        return _widen_float8(x) if x.type.is_float else _widen_4_bits(x)
    if type.is_small and type.is_integer:
        return make(ops.bitcast, type, _saturate(x, type) & 15)
    if x.type.is_half:
        return node.astype(convert(x, types.float32) if x.type in target.halves else _widen(x), type)
    if type.is_storage:
        x = _double_rounded_to_odd(x) if type == types.bfloat16 and x.type.is_integer and x.high > 1 << 24 else x
        single = _round_to_odd(x) if x.type == types.float64 else node.astype(x, types.float32)
        if type in target.halves:
            return convert(single, type)
        pattern = convert(_narrow(single, type), types.signed(type.bits))
        if type == types.bfloat16 and ops.normal_to_bfloat16 in target.native:
            pattern = ops.unlikely(
                make(ops.is_subnormal, types.bool_, single), pattern, make(ops.normal_to_bfloat16, types.int16, single)
            )
        return from_bits(pattern, type)
    if x.type == types.bool_:
        return where(x, constant(1, type), 0)
    if type.is_float:
        return convert(x, type)
    if rounds_to_byte(target, x, type):
        return make(ops.round_to_byte, type, for_round_to_byte(x.args[0], type))
    if x.type.is_float:
        return _truncate(x, type)
    return convert(_saturate(x, type), type)


def _saturate(x: Node, type: DType) -> Node:
    """An integer, clamped to the range of another integer type."""
    low, high = type.range
    x = maximum(x, low) if x.low < low else x
    return minimum(x, high) if x.high > high else x


def rounds_to_byte(target: Target, x: Node, type: DType) -> bool:
    """Whether converting x to this type is the target's `round_to_byte`."""
    is_byte = type.is_integer and type.bits == 8
    return is_byte and x.op is ops.round and x.type == types.float32 and ops.round_to_byte in target.native


def for_round_to_byte(x: Node, type: DType) -> Node:
    """x with the two things done that `round_to_byte` does not do: NaN is to give 0, and a huge x must saturate."""
    x = x if type.is_unsigned else where(ops.isnan(x), 0, x)
    return x if x.high < 2**31 else minimum(x, type.range[1])


def without_idle_clamps(target: Target, root: Node) -> Node:
    """Rounding to a byte saturates, so it does the work of a `clip` whose bounds are then scaled to the byte's own."""
    if root.op is not ops.astype or not rounds_to_byte(target, root.args[0], root.type):
        return root
    (x,), (low, high) = root.args[0].args, root.type.range
    steps: list[tuple[Op, float]] = []  # from the last one back; none of them ever falls as its operand rises
    while x.op in _RISING and x.args[1].op is ops.constant and math.isfinite(x.args[1].value):
        end = number = x.args[1].value
        if len(steps) > _MOST_STEPS or (number <= 0 and x.op in (ops.multiply, ops.divide)):
            break
        for op, operand in reversed(steps if x.op in (ops.maximum, ops.minimum) else []):
            end = node.rounded(_RISING[op](end, operand), x.type)
        if not (end <= low if x.op is ops.maximum else end >= high and x.op is ops.minimum):
            steps.append((x.op, number))
        x = x.args[0]
    for op, operand in reversed(steps):
        x = op(x, operand)
    return root.with_args([root.args[0].with_args([x])])


def _truncate(x: Node, type: DType) -> Node:
    """A float as an integer: truncated toward zero and saturated, with NaN to 0."""
    low, high = type.range
    # The float type may have too few digits to hold `high`, so clamp to `last`, the greatest whole float up to it.
    spacing = 1 << max(0, high.bit_length() - 1 - x.type.finfo.fraction)
    last = high + 1 - spacing
    rounds = x.op is ops.round and type.bits < 32
    x = x.args[0] if rounds else x
    inside = minimum(where(x > 0, x, 0) if low == 0 else maximum(where(ops.isnan(x), 0, x), low), last)
    if rounds:  # one addition both rounds and converts
        return convert(bits(inside + x.type.finfo.magic), type)
    whole = convert(convert(inside, types.int32) if type.bits < 32 else inside, type)
    return whole if last == high else where(x > last, high, whole)


def _round_to_odd(x: Node) -> Node:
    """float64 to float32, truncated, with the last bit set if inexact. Rounding that to fewer bits is then correct."""
    single = convert(x, types.float32)
    back = convert(single, types.float64)
    toward_zero = where(abs(back) > abs(x), bits(single) - 1, bits(single))
    return from_bits(where(ops.not_equal(back, x), toward_zero | 1, toward_zero))


def _double_rounded_to_odd(x: Node) -> Node:
    """An integer as a float64. If it has too many digits, the lowest eleven only set the last one that is kept."""
    if x.type.bits < 64:
        return convert(x, types.float64)
    low = (1 << (x.type.bits - types.float64.finfo.fraction - 1)) - 1
    sticky = ((x | ((x & low) + low)) | low) ^ low
    double = convert(x, types.float64)
    return where(abs(double) < 2.0 ** (types.float64.finfo.fraction + 1), double, convert(sticky, types.float64))


def _widen(x: Node) -> Node:
    """A 16-bit float as a float32."""
    pattern = convert(make(ops.bitcast, types.uint16, x), types.int32)
    if x.type == types.bfloat16:
        return from_bits(pattern << _BFLOAT_SHIFT)
    magnitude = pattern & (_HALF_SIGN - 1)
    to_all_ones = _SINGLE.infinity_bits - (_HALF.infinity_bits << _HALF_SHIFT)  # the exponent of infinity and NaN
    rebias = where(magnitude < _HALF.infinity_bits, constant(_REBIAS, types.int32), to_all_ones)
    subnormal = bits(convert(magnitude, types.float32) * _HALF_TINIEST)
    unsigned = where(magnitude < (1 << _HALF.fraction), subnormal, (magnitude << _HALF_SHIFT) + rebias)
    return from_bits(unsigned | ((pattern ^ magnitude) << _SIGN_SHIFT))


def _widen_float8(x: Node) -> Node:
    """An 8-bit float as a float32, by way of a float16 with the same fraction and the same biased exponent."""
    format = x.type.finfo
    pattern = convert(bits(x), types.int16) << (_HALF.fraction - format.fraction)
    if not format.has_infinity:
        # The sign has also filled the exponent's spare top bit. That is to be set only for NaN, which carries into it.
        top = _HALF_SIGN >> 1
        pattern &= ~top
        pattern |= (pattern + (1 << (_HALF.fraction - format.fraction))) & top
    return node.astype(from_bits(pattern), types.float32) * 2.0 ** (_HALF.bias - format.bias)


def _widen_4_bits(x: Node) -> Node:
    """A 4-bit integer as a byte. The upper half of its own byte may hold anything."""
    low = make(ops.bitcast, types.widened(x.type), x) & 15
    return low if x.type.is_unsigned else (low ^ 8) - 8


def _shift_rounding(pattern: Node, shift: int, offset: int = 0) -> Node:
    """(pattern + offset) >> shift, rounded to even: add just under a half, and 1 more if the kept part is odd."""
    return (pattern + ((1 << (shift - 1)) - 1 + offset) + ((pattern >> shift) & 1)) >> shift


def _narrow(x: Node, type: DType) -> Node:
    """The bits of x rounded to nearest even, in the low bits of an int32."""
    if type == types.bfloat16:
        return where(ops.isnan(x), _BFLOAT.nan_bits, _shift_rounding(bits(x), _BFLOAT_SHIFT))
    a, format = abs(x), type.finfo
    shift = _SINGLE.fraction - format.fraction
    normal = _shift_rounding(bits(a), shift, (format.bias - _SINGLE.bias) << _SINGLE.fraction)
    # From `anchor` up, float32s are spaced as the type's subnormals are, so the sum's low bits are the rounded result.
    anchor = format.smallest * 2.0**shift
    subnormal = bits(a + anchor) & ((2 << format.fraction) - 1)
    huge = where(a <= math.inf, constant(format.infinity_bits, types.int32), format.nan_bits)
    # This is the least number that rounds up to the first power of two beyond the range.
    overflow = math.ldexp(1 - 2.0 ** -(format.fraction + 2), math.frexp(format.largest)[1])
    unsigned = where(a < format.smallest, subnormal, where(a < overflow, normal, huge))
    return unsigned | ((bits(x) >> (types.float32.bits - type.bits)) & (1 << (type.bits - 1)))
