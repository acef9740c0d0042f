"""log and the functions built on it. Each splits x into 2**k (1 + f), with k whole and f from -1/4 to 1/2."""

import math
from collections.abc import Callable

from actkit.ir import ops, types
from actkit.ir.node import Node, constant
from actkit.ir.ops import equal, fma, maximum, minimum, where
from actkit.lower.math import pairs
from actkit.lower.math.coefficients import COEFFICIENTS
from actkit.lower.math.exponential import LN2, ln2_parts
from actkit.lower.math.tools import (
    bits,
    bits_of,
    convert,
    decomposition,
    from_bits,
    nudged,
    over_smallest,
    polynomial,
    skippable,
    with_nudge_undone,
    with_sign_of,
)
from actkit.lower.target import Target

_LOWEST_MANTISSA = 0.75  # 1 + f starts here, as it does for the native "mantissa" and the fits in ci/fit.py
# log(2x) stands for asinh and acosh from 2**(fraction + this) on. It is computed as log1p(x) + ln 2, which is too
# great by about 1/x: there, a sixteenth of an ULP of 1. Below that point x*x is far from overflow.
_LARGE_MARGIN = 4
# logaddexp's sum counts as cancelling when it is less than this share of `rise`. Until then, the relative error of
# `rise` grows by 4/3 at most.
_CANCELLATION = 0.75


def _log1p_reduced(target: Target, f: Node, fit: str = "log1p") -> Node:
    """log(1 + f), for f in the range of `fit`."""
    if f.type == types.float32:
        return fma(f, f * polynomial(f, COEFFICIENTS[fit + "_reduced" * target.reduced, f.type]), f)
    s = f / (f + 2)  # log(1 + f) is 2 atanh(s), whose series is short, and 2s is f - sf
    return fma(s, fma(s * s, polynomial(s * s, COEFFICIENTS[fit, f.type]), -f), f)


def _exponent(x: Node) -> tuple[Node, Node]:
    """k twice: as an integer shifted to a float's exponent field, and as a float. x must be normal."""
    fraction = x.type.finfo.fraction
    field = (bits(x) - bits_of(_LOWEST_MANTISSA, x)) & -(1 << fraction)
    if x.type == types.float32:
        return field, convert(field, x.type) * 2.0**-fraction
    # Of x86's vector units only AVX-512 converts 64-bit integers, so build the float `whole + offset + k` from bits.
    whole = 2.0**fraction  # from here on, a float's lowest bits count in ones
    offset = x.type.finfo.bias + 1  # makes k positive, so that it can be shifted as unsigned
    biased = from_bits(from_bits(field + (offset << fraction), types.uint64) >> fraction, types.int64)
    return field, from_bits(biased | bits_of(whole, x)) - (whole + offset)


def _natural(k: Node, p: Node) -> Node:
    """k ln 2 + p."""
    if k.type == types.float32:  # ln 2 happens to be within a thirtieth of an ULP of a float32, so one part is enough
        return fma(k, LN2, p)
    ln2_high, ln2_low = ln2_parts(k.type)
    return fma(k, ln2_high, fma(k, ln2_low, p))


def _split(x: Node) -> tuple[Node, Node]:
    """k and 1 + f by native operations. For 0, infinity, NaN and a negative x, k is already log(x)."""
    mantissa = ops.mantissa(x)
    return -(ops.exponent(mantissa) - ops.exponent(x)), mantissa


def reduced(target: Target, x: Node) -> tuple[Node, Node]:
    """k and f, for a positive and finite x."""
    if ops.mantissa in target.native:
        k, mantissa = _split(x)
        return k, mantissa - 1
    format = x.type.finfo
    if target.flushes(x):
        field, k = _exponent(x)
        return k, from_bits(bits(x) - field) - 1
    subnormal = x < format.smallest
    normal = where(subnormal, over_smallest(x), x)
    field, k = _exponent(normal)
    return where(subnormal, k + format.min_exponent, k), from_bits(bits(normal) - field) - 1


def _log(target: Target, x: Node, finish: Callable[[Node, Node], Node]) -> Node:
    """A logarithm in any base. `finish` makes it from k and the natural log of 1 + f."""
    if ops.mantissa in target.native or target.costly_branches:
        k, f = reduced(target, x)
        result = finish(k, _log1p_reduced(target, f))
        return result if ops.mantissa in target.native else _at_the_edges(x, 0, result)
    format = x.type.finfo
    if x.low >= format.smallest:  # as after a floor; only infinity and NaN are left, and each is its own logarithm
        field, k = _exponent(x)
        return ops.unlikely(~(x < math.inf), x, finish(k, _log1p_reduced(target, from_bits(bits(x) - field) - 1)))
    # The selections for subnormal and special values take as long as the polynomial, so they lie behind one test.
    is_unusual, subnormal = _is_unusual(x), x < format.smallest
    normal = skippable(target, is_unusual, where(subnormal, over_smallest(x), x), x, often=True)
    field, k = _exponent(normal)
    p = _log1p_reduced(target, from_bits(bits(normal) - field) - 1)
    general = _at_the_edges(x, 0, finish(where(subnormal, k + format.min_exponent, k), p))
    return skippable(target, is_unusual, general, finish(k, p), often=True)


def _is_unusual(x: Node) -> Node:
    """Whether x is no positive normal number. Adding to its bits makes infinity and NaN wrap around."""
    step = 1 << x.type.finfo.fraction
    return bits(x) + step < bits_of(x.type.finfo.smallest, x) + step


def _at_the_edges(x: Node, pole: float, result: Node) -> Node:
    """`result` with the special cases: -inf at the pole, NaN below it, and x itself for +inf and NaN."""
    result = where(x < math.inf, result, x)
    if x.low > pole:
        return result
    return where(x <= pole, where(x < pole, constant(math.nan, x.type), -math.inf), result)


@decomposition
def log(target: Target, x: Node) -> Node:
    """Floats, any x; NaN below 0. Within 2 ULP. Has a reduced-precision form."""
    return _log(target, x, _natural)


@decomposition
def log2(target: Target, x: Node) -> Node:
    """Floats, any x; NaN below 0. Within 4 ULP."""
    return _log(target, x, lambda k, p: fma(p, 1 / LN2, k))


@decomposition
def log10(target: Target, x: Node) -> Node:
    """Floats, any x; NaN below 0. Within 4 ULP."""
    high, low = COEFFICIENTS["log10_2", x.type]
    return _log(target, x, lambda k, p: fma(k, high, fma(k, low, p * math.log10(math.e))))


@decomposition
def log1p(target: Target, x: Node) -> Node:
    """Floats, any x; NaN below -1. Within 2 ULP. Has a reduced-precision form."""
    if x.low >= 0 and x.high <= 1:  # one fit covers this range, so x need not be split
        return _log1p_reduced(target, x, "log1p_unit")
    # f is y/2**k + (1/2**k - 1), with no rounding of 1 + y.
    y, native = nudged(target, x), ops.mantissa in target.native
    if native:
        k, _ = _split(y + 1)
        scaled, four = ops.scale(y, -k), ops.scale(4, -k)
    else:
        field, k = _exponent(y + 1)
        scaled, four = from_bits(bits(y) - field), from_bits(bits_of(4, x) - field)
    f = scaled + fma(four, 0.25, -1)  # 4/2**k is normal, where 1/2**k may not be
    result = _natural(k, _log1p_reduced(target, f))
    result = with_nudge_undone(x, result, "upper")
    if native:
        return where(ops.isnan(f), k, result)
    return skippable(target, _is_unusual(y + 1), _at_the_edges(x, -1, result), result, often=True)


def _log1p_or_log2x(x: Node, argument: Node) -> Node:
    """log1p(argument), or log(2x) for a large x, where the two agree and `argument` may overflow."""
    large = x > 2.0 ** (x.type.finfo.fraction + _LARGE_MARGIN)
    result = ops.log1p(where(large, x, argument))
    return where(large, result + LN2, result)


@decomposition
def asinh(target: Target, x: Node) -> Node:
    """Floats, any x. Within 4 ULP."""
    a = abs(x)
    return with_sign_of(x, _log1p_or_log2x(a, a + a * a / (1 + ops.sqrt(fma(a, a, 1)))))


@decomposition
def acosh(target: Target, x: Node) -> Node:
    """Floats, any x; NaN below 1. Within 4 ULP."""
    t = x - 1
    return where(x < 1, math.nan, _log1p_or_log2x(x, t + ops.sqrt(fma(t, t, t + t))))


@decomposition
def atanh(target: Target, x: Node) -> Node:
    """Floats, any x; NaN outside [-1, 1]. Within 4 ULP."""
    a = abs(x)
    return with_sign_of(x, ops.log1p((a + a) / (1 - a)) * 0.5)


@decomposition
def logaddexp(target: Target, a: Node, b: Node) -> Node:
    """Floats, any values. Within 4 ULP, also where the result is near 0."""
    if a.type == types.float32:  # high + rise can cancel, so it needs more digits
        return convert(ops.logaddexp(convert(a, types.float64), convert(b, types.float64)), a.type)
    high, low = maximum(a, b), minimum(a, b)
    gap, lost = pairs.two_sum(low, -high)
    e = ops.exp(minimum(where(equal(a, b), 0, gap), 0))
    # e * (1 + lost) makes up for the rounding of the gap. Where the gap is huge or infinite, e is 0 and `lost` may be
    # large or NaN. The clamps here and above tell exp and log1p their ranges, for shorter decompositions.
    rise = ops.log1p(minimum(abs(where(abs(lost) < 1, fma(e, lost, e), e)), 1))
    # Where the sum cancels, take log1p of exp(a) + exp(b) - 1, computed at twice the precision.
    excess, _ = pairs.add(pairs.exp(target, high, minus_one=True), pairs.exp(target, low))
    result = ops.unlikely(abs(high + rise) < rise * _CANCELLATION, ops.log1p(excess), high + rise)
    return skippable(target, equal(high, high), result, high, often=True)  # a run of missing values needs none of this
