"""Operations that need no fitted polynomial: comparisons, signs, rounding, remainders and hypot."""

import math

from actkit.ir import ops, types
from actkit.ir.node import Node, Op, constant, make
from actkit.ir.ops import equal, fma, where
from actkit.ir.types import DType
from actkit.lower.math.tools import (
    DECOMPOSITIONS,
    bits,
    convert,
    decomposition,
    from_bits,
    libm,
    skippable,
    with_sign_of,
)
from actkit.lower.target import Target

# Added to this, a whole number under 2**51 in size is in the sum's low bits. AVX2 converts no 64-bit integers.
_SHIFTER = constant(1.5 * 2**52, types.float64)


def _never_nan(x: Node) -> bool:
    return not x.type.is_float or (x.op is ops.constant and not math.isnan(x.value))


def _extreme(op: Op, a: Node, b: Node) -> Node:
    """NaN if either is NaN."""
    if _never_nan(a):
        a, b = b, a
    # A compare and select in this order becomes one x86 instruction. It propagates a NaN in a, but not one in b.
    chosen = where(a < b if op is ops.maximum else b < a, b, a)
    return chosen if _never_nan(b) else where(ops.isnan(b), b, chosen)


# Each of these is exact for any values of its types.
DECOMPOSITIONS.update(
    {
        ops.maximum: lambda target, a, b: _extreme(ops.maximum, a, b),
        ops.minimum: lambda target, a, b: _extreme(ops.minimum, a, b),
        ops.signbit: lambda target, x: bits(x) < 0,
        ops.copysign: lambda target, a, b: with_sign_of(b, abs(a)),
        ops.isnan: lambda target, x: ops.not_equal(x, x),
        ops.isinf: lambda target, x: equal(abs(x), math.inf),
        ops.isfinite: lambda target, x: abs(x) < math.inf,
        ops.logical_not: lambda target, a: a ^ True,
        ops.logical_or: lambda target, a, b: a | b,
        ops.logical_xor: lambda target, a, b: a ^ b,
        ops.ceil: lambda target, x: -ops.floor(-x),
        ops.trunc: lambda target, x: with_sign_of(x, ops.floor(abs(x))),
    }
)


@decomposition
def abs_(target: Target, x: Node) -> Node | None:
    """Integers, any x; on floats it is a primitive. Exact, except that a signed type's lowest value wraps to itself."""
    return None if x.type.is_float else where(x < 0, -x, x)


@decomposition
def divide(target: Target, a: Node, b: Node) -> Node | None:
    """Integers, any values; on floats it is a primitive. The exact quotient, truncated; it wraps, and a/0 is 0."""
    if a.type.is_float:
        return None
    # Dividing by 0, or the lowest integer by -1, would stop the process.
    zero = equal(b, 0)
    minus_one = equal(b, -1) if b.low < 0 else zero
    return where(zero, 0, where(minus_one, -a, ops.quotient(a, where(zero | minus_one, 1, b))))


@decomposition
def divide_in_range(target: Target, a: Node, b: Node) -> Node:
    """Floats: both NaN or from 2**-60 to 2**60, or a smaller a over 1. Correctly rounded.

    This is a GPU's own division, without its test and branch for operands outside that range.
    """
    if ops.rcp not in target.native or a.type != types.float32:
        return a / b
    rough = ops.rcp(b)
    inverse = fma(rough, fma(-b, rough, 1), rough)
    return fma(fma(-b, a * inverse, a), inverse, a * inverse)


@decomposition
def quotient(target: Target, a: Node, b: Node) -> Node:
    """Integers, where b is not 0 and the result fits. Exact and truncated. No processor has it on vectors.

    It multiplies by a reciprocal, which a loop computes only once if b does not change. That is a little large, so a
    whole quotient is reached, and any other is too far below the next whole number to reach it.
    """

    def by_floats(x: Node, y: Node) -> Node:
        return _as_integer(ops.trunc, x * ((1 + 2.0 ** (2 - x.type.finfo.fraction)) / y), a.type)

    if real := _float_for_quotients(target, a):
        return by_floats(convert(a, real), convert(b, real))
    if a.type == types.uint64:
        general, sizes = _unsigned_quotient(a, b), a | b
    else:
        magnitude = convert(_unsigned_quotient(convert(abs(a), types.uint64), convert(abs(b), types.uint64)), a.type)
        general, sizes = where((a ^ b) < 0, -magnitude, magnitude), (a + (1 << 48)) | (b + (1 << 48))
    # Most 64-bit integers are small enough for floats too.
    is_large = ops.not_equal(convert(sizes, types.int64) & -(1 << 49), 0)
    small = (from_bits(convert(x, types.int64) + bits(_SHIFTER)) - _SHIFTER for x in (a, b))
    return skippable(target, is_large, general, by_floats(*small), often=True)


def _float_for_quotients(target: Target, a: Node) -> DType | None:
    """The narrowest that holds the operands with four bits to spare, which cover the error of a reciprocal."""
    digits = target.digits or a.type.bits
    return next((real for real in (types.float32, types.float64) if digits + 4 <= real.finfo.fraction + 1), None)


def _as_integer(rounding: Op, x: Node, type: DType) -> Node:
    """x is under 2**51 in size."""
    if x.type == types.float32 or type == types.int32:
        return convert(convert(x if rounding is ops.trunc else rounding(x), types.int32), type)
    return convert(bits(rounding(x) + _SHIFTER) - bits(_SHIFTER), type)


def _unsigned_quotient(a: Node, b: Node) -> Node:
    """Two estimates, each a little low, give the upper and the lower 32 bits. Then at most 1 is missing."""
    reciprocal = (1 - 2.0**-50) / convert(b, types.float64)  # the margin covers the four roundings in an estimate
    first = _as_integer(ops.trunc, convert(a, types.float64) * (reciprocal * 2.0**-32), types.uint64) << 32
    rest = a - first * b
    second = _as_integer(ops.trunc, convert(rest, types.float64) * reciprocal, types.uint64)
    return where(rest - second * b < b, first + second, first + second + 1)


@decomposition
def sign(target: Target, x: Node) -> Node:
    """Floats and integers, any x. Exact."""
    positive = where(x > 0, 1, x)
    return positive if x.type.is_unsigned else where(x < 0, -1, positive)


@decomposition
def logical_and(target: Target, a: Node, b: Node) -> Node:
    """Bools. Exact. A flag and a test of a magnitude, as in `leaky_relu`, become one comparison."""
    if a.op is ops.input and b.op is equal and b.args[0].op is ops.abs and b.args[0].type.is_float:
        size, other = b.args  # a flag is seldom an array, so the selection is made outside the loop
        return equal(size, where(a, other, -1)) if other.op is ops.constant else a & b
    return a & b


@decomposition
def round_(target: Target, x: Node) -> Node:
    """Floats, any x. Exact, with ties to even."""
    whole = 2.0**x.type.finfo.fraction  # from here on, every float is whole
    return where(abs(x) < whole, with_sign_of(x, abs(x) + whole - whole), x)


@decomposition
def floor(target: Target, x: Node) -> Node:
    """Floats, any x. Exact."""
    nearest = ops.round(x)
    return where(nearest > x, nearest - 1, nearest)


@decomposition
def nextafter(target: Target, a: Node, b: Node) -> Node:
    """Floats, any values. Exact."""
    one = constant(1, types.signed(a.type.bits))
    stepped = from_bits(bits(a) + where((a < b) ^ (a < 0), one, -1))
    stepped = where(equal(a, 0), with_sign_of(b, from_bits(one)), stepped)
    return where((a < b) | (a > b), stepped, where(ops.isnan(a), a, b))


def _fmod(target: Target, a: Node, b: Node) -> Node:
    """C's remainder, which is exact and has the sign of a."""
    x, y = abs(a), abs(b)
    quotient = ops.trunc(x / y)
    if ops.fma in target.native:
        rest = fma(-quotient, y, x)
    elif a.type == types.float32:
        wide_x, wide_y, wide_quotient = (convert(value, types.float64) for value in (x, y, quotient))
        rest = convert(wide_x - wide_quotient * wide_y, types.float32)
    else:
        return libm("fmod", a, b)
    rest = where(rest < 0, rest + y, rest)  # the division rounded up to a whole number
    # The fast path needs a finite divisor, and a quotient small enough to be off by 1 at most.
    hard = (quotient >= 2.0**a.type.finfo.fraction) | equal(y, math.inf)
    return ops.unlikely(hard, libm("fmod", a, b), with_sign_of(a, rest))


def _opposite_signs(rest: Node, b: Node) -> Node:
    return ops.not_equal(rest, 0) & ((rest < 0) ^ (b < 0))


@decomposition
def remainder(target: Target, a: Node, b: Node) -> Node:
    """Floats, any values. Correctly rounded, with the sign of b: the exact `_fmod`, and at most one addition."""
    rest = _fmod(target, a, b)
    return ops.copysign(where(_opposite_signs(rest, b), rest + b, rest), b)


@decomposition
def floor_divide(target: Target, a: Node, b: Node) -> Node:
    """Floats, any values, within 4 ULP; and exactly, the signed integers that `quotient` takes.

    As in Python and NumPy, it agrees with `remainder`, where floor(a / b) may not.
    """
    if a.type.is_integer and ops.quotient not in target.native and (real := _float_for_quotients(target, a)):
        # Half of 1/|b| more is as far as can be from both whole numbers, so the reciprocal's error cannot pass either.
        reciprocal = 1 / convert(b, real)
        return _as_integer(ops.floor, fma(convert(a, real), reciprocal, abs(reciprocal) * 0.5), a.type)
    if a.type.is_integer:
        truncated = make(ops.quotient, a.type, a, b, attr=target.digits)
        return where(_opposite_signs(a - truncated * b, b), truncated - 1, truncated)
    rest = _fmod(target, a, b)
    quotient = (a - rest) / b
    quotient = where(_opposite_signs(rest, b), quotient - 1, quotient)
    below = ops.floor(quotient)
    whole = where(quotient - below > 0.5, below + 1, below)  # the division may have rounded to just off a whole number
    return where(equal(b, 0) | ops.isinf(a), a / b, ops.copysign(whole, a / b))


@decomposition
def hypot(target: Target, a: Node, b: Node) -> Node:
    """Floats, any values. Within 4 ULP, with no overflow or underflow in the squares."""
    x, y = abs(a), abs(b)
    # Very large or very small operands are scaled by `step` first. With 3/4 of the largest exponent, the square of the
    # greater operand is a normal number in each of the three cases, from the least subnormal to the largest float.
    step = 2.0 ** (a.type.finfo.bias * 3 // 4)
    large, small = (x > step**0.5) | (y > step**0.5), (x < step**-0.5) & (y < step**-0.5)
    one = constant(1, a.type)
    into, back = (where(large, 1 / s, where(small, s, one)) for s in (step, 1 / step))
    squares, scaled = fma(a, a, b * b), fma(x * into, x * into, (y * into) * (y * into))
    may_scale = ~((squares > 4 / step) & (squares < step))
    root = ops.sqrt(skippable(target, may_scale, scaled, squares, often=True))
    general = where(equal(x, math.inf) | equal(y, math.inf), math.inf, root * back)
    return skippable(target, may_scale, general, root, often=True)
