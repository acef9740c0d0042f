"""float64 arithmetic at twice its precision, on unevaluated sums of a high and a low part. It is slow."""

import math
from fractions import Fraction

from actkit.ir import ops, types
from actkit.ir.node import Node, constant
from actkit.ir.ops import equal, fma, maximum, where
from actkit.lower.math.coefficients import COEFFICIENTS
from actkit.lower.math.exponential import LN2, nearest_whole, scale
from actkit.lower.math.tools import polynomial, veltkamp_split
from actkit.lower.target import Target

Pair = tuple[Node, Node]

# Terms of exp's Taylor series, for |r| up to (ln 2)/2. Term 15 is under 2**-63, so from there on a single float64 is
# right to 2**-116. Term 24, the first one left out, is about that size too. A pair holds 106 bits.
_PAIRED_TERMS, _TERMS = 14, 24
_EXP_IS_ZERO = -750  # a round number below -1075 ln 2 = -745.1, where exp rounds to zero
_LOWEST_N = math.floor(_EXP_IS_ZERO / LN2) - 1  # a bound on n for such an x, with room to spare


def two_sum(a: Node, b: Node) -> Pair:
    """The rounded a + b, and its rounding error, by Knuth's method."""
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


def add(a: Pair, b: Pair) -> Pair:
    high, low = two_sum(a[0], b[0])
    return two_sum(high, low + (a[1] + b[1]))


def _multiply(target: Target, a: Pair, b: Pair) -> Pair:
    high = a[0] * b[0]
    if ops.fma in target.native:
        lost = fma(a[0], b[0], -high)
    else:
        (a1, a2), (b1, b2) = veltkamp_split(a[0]), veltkamp_split(b[0])
        lost = a1 * b1 - high + a1 * b2 + a2 * b1 + a2 * b2
    return high, fma(a[0], b[1], fma(a[1], b[0], lost))


def _pair(value: Fraction) -> Pair:
    return constant(float(value), types.float64), constant(float(value - Fraction(float(value))), types.float64)


def exp(target: Target, x: Node, *, minus_one: bool = False) -> Pair:
    """exp(x), or exp(x) - 1, for x at most 0."""
    x = maximum(x, _EXP_IS_ZERO)
    n = nearest_whole(x, 1 / LN2)
    first, second, third = COEFFICIENTS["ln2_long", x.type]
    high, low = two_sum(x - n * first, n * -second)
    r = two_sum(high, low - n * third)
    p = polynomial(r[0], [1 / math.factorial(k) for k in range(_PAIRED_TERMS + 1, _TERMS)]), constant(0, x.type)
    for k in range(_PAIRED_TERMS, 0, -1):
        p = add(_multiply(target, p, r), _pair(Fraction(1, math.factorial(k))))
    p = _multiply(target, p, r)
    high, low = (scale(target, part, n, _LOWEST_N, 0) for part in add(p, _pair(Fraction(1))))
    if not minus_one:
        return high, low
    high, low = add((high, low), _pair(Fraction(-1)))
    return where(equal(n, 0), p[0], high), where(equal(n, 0), p[1], low)
