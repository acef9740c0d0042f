"""log and the functions built on it. Each splits x into 2**k (1 + f), with k whole and f from -1/4 to 1/2."""

import math
from collections.abc import Callable

from actkit.approx import pairs
from actkit.approx.coefficients import COEFFICIENTS
from actkit.approx.exponential import LN2, ln2_parts
from actkit.approx.tools import (
    Target,
    at_most,
    bits,
    bits_of,
    convert,
    equal,
    expansion,
    fma,
    from_bits,
    library,
    nudged,
    over_smallest,
    polynomial,
    where,
    with_sign_of,
)
from actkit.graph.node import Node, apply, constant
from actkit.graph.types import FORMATS


def _log1p_reduced(target: Target, f: Node, fit: str = "log1p") -> Node:
    if f.type == "float32":
        return fma(f, f * polynomial(f, COEFFICIENTS[fit + "_coarse" * target.coarse, f.type]), f)
    s = f / (f + 2)  # log(1 + f) is 2 atanh(s), whose series is short, and 2s is f - sf
    return fma(s, fma(s * s, polynomial(s * s, COEFFICIENTS[fit, f.type]), -f), f)


def _exponent(x: Node) -> tuple[Node, Node]:
    """k in the place of a float's exponent bits, and k as a float."""
    fraction = FORMATS[x.type].fraction
    field = (bits(x) - bits_of(0.75, x)) & -(1 << fraction)
    if x.type == "float32":
        return field, convert(field, x.type) * 2.0**-fraction
    # Only AVX-512 converts 64-bit integers, so build the float 2**52 + 1024 + k from its bits.
    biased = from_bits(from_bits(field + (1024 << fraction), "uint64") >> fraction, "int64")
    return field, from_bits(biased | bits_of(2.0**52, x)) - (2.0**52 + 1024)


def _natural(k: Node, p: Node) -> Node:
    if k.type == "float32":  # ln 2 happens to be within a thirtieth of an ULP of a float32
        return fma(k, LN2, p)
    ln2_high, ln2_low = ln2_parts(k.type)
    return fma(k, ln2_high, fma(k, ln2_low, p))


def _split(x: Node) -> tuple[Node, Node]:
    """k and 1 + f by native operations. For 0, infinity and what has no logarithm, k is the logarithm."""
    mantissa = apply("mantissa", x)
    return -(apply("exponent", mantissa) - apply("exponent", x)), mantissa


def _log(target: Target, x: Node, finish: Callable[[Node, Node], Node]) -> Node:
    if "mantissa" in target.native:
        k, mantissa = _split(x)
        return finish(k, _log1p_reduced(target, mantissa - 1))
    format = FORMATS[x.type]
    subnormal = x < format.smallest
    normal = where(subnormal, over_smallest(x), x)
    field, k = _exponent(normal)
    p = _log1p_reduced(target, from_bits(bits(normal) - field) - 1)
    return _at_the_edges(x, 0, finish(where(subnormal, k + format.min_exponent, k), p))


def _at_the_edges(x: Node, pole: float, result: Node) -> Node:
    result = where(x < math.inf, result, x)
    if x.low > pole:
        return result
    return where(x <= pole, where(x < pole, constant(math.nan, x.type), -math.inf), result)


@expansion
def log(target: Target, x: Node) -> Node:
    return _log(target, x, _natural)


@expansion
def log2(target: Target, x: Node) -> Node:
    return _log(target, x, lambda k, p: fma(p, 1 / LN2, k))


@expansion
def log10(target: Target, x: Node) -> Node:
    high, low = COEFFICIENTS["log10_2", x.type]
    return _log(target, x, lambda k, p: fma(k, high, fma(k, low, p * math.log10(math.e))))


@expansion
def log1p(target: Target, x: Node) -> Node:
    if x.low >= 0 and x.high <= 1:
        return _log1p_reduced(target, x, "log1p_unit")
    # f is y/2**k + (1/2**k - 1), with no rounding of 1 + y.
    y, native = nudged(x), "mantissa" in target.native
    if native:
        k, _ = _split(y + 1)
        scaled, four = apply("scale", y, -k), apply("scale", 4, -k)
    else:
        field, k = _exponent(y + 1)
        scaled, four = from_bits(bits(y) - field), from_bits(bits_of(4, x) - field)
    f = scaled + fma(four, 0.25, -1)  # 4/2**k is normal, where 1/2**k may not be
    result = _natural(k, _log1p_reduced(target, f))
    result = where(x < result, x, result)  # log1p(x) is never above x, so this undoes the nudge
    return where(apply("isnan", f), k, result) if native else _at_the_edges(x, -1, result)


def _log1p_or_log2x(x: Node, argument: Node) -> Node:
    """log1p(argument), which is log(2x) once x is so large that `argument` may overflow."""
    large = x > 2.0 ** (FORMATS[x.type].fraction + 4)
    result = apply("log1p", where(large, x, argument))
    return where(large, result + LN2, result)


@expansion
def asinh(target: Target, x: Node) -> Node:
    a = abs(x)
    return with_sign_of(x, _log1p_or_log2x(a, a + a * a / (1 + apply("sqrt", fma(a, a, 1)))))


@expansion
def acosh(target: Target, x: Node) -> Node:
    t = x - 1
    return where(x < 1, math.nan, _log1p_or_log2x(x, t + apply("sqrt", fma(t, t, t + t))))


@expansion
def atanh(target: Target, x: Node) -> Node:
    a = abs(x)
    return with_sign_of(x, apply("log1p", (a + a) / (1 - a)) * 0.5)


@expansion
def logaddexp(target: Target, a: Node, b: Node) -> Node:
    if a.type == "float32":  # high + rise can cancel, so it needs more digits
        return convert(apply("logaddexp", convert(a, "float64"), convert(b, "float64")), a.type)
    high, low = apply("maximum", a, b), apply("minimum", a, b)
    gap, lost = pairs.exact_sum(low, -high)
    e = apply("exp", at_most(where(equal(a, b), 0, gap), 0))
    rise = apply("log1p", at_most(abs(where(abs(lost) < 1, fma(e, lost, e), e)), 1))
    excess, _ = pairs.add(pairs.exp(target, high, minus_one=True), pairs.exp(target, low))
    return apply("rarely", abs(high + rise) < rise * 0.75, apply("log1p", excess), high + rise)


@expansion
def cbrt(target: Target, x: Node) -> Node:
    a = abs(x)
    guess = apply("exp2", apply("log2", a) * (1 / 3))
    root = fma(a / (guess * guess) - guess, 1 / 3, guess)  # one step of Newton's method
    return where((a > 0) & (a <= FORMATS[x.type].largest), with_sign_of(x, root), x)


@expansion
def pow_(target: Target, x: Node, y: Node) -> Node:
    if x.type == "float64":
        return library("pow", x, y)
    # y log2|x| needs eight more bits than the result has.
    power = convert(apply("exp2", convert(y, "float64") * apply("log2", convert(abs(x), "float64"))), x.type)
    power = where(equal(y, 0) | equal(x, 1) | (equal(x, -1) & apply("isinf", y)), 1, power)
    if x.low > 0:
        return power
    whole = equal(apply("round", y), y)
    odd = whole & apply("not_equal", apply("round", y * 0.5) * 2, y)
    return where((x < 0) & (x > -math.inf) & ~whole, math.nan, where(odd, with_sign_of(x, power), power))
