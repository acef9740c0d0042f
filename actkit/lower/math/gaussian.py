"""erf, erfc and the normal distribution function.

A tail is exp(-a*a*c) times a rational function of a = |x|. Forming 1 + erf(x), or x/sqrt(2), would lose its digits.
Only `_bell` needs more than the array API standard, so that backend shares the rest.
"""

import math

from actkit.ir import ops, types
from actkit.ir.node import Node, constant
from actkit.ir.ops import fma, maximum, minimum, where
from actkit.ir.types import DType
from actkit.lower.math.coefficients import COEFFICIENTS
from actkit.lower.math.exponential import LN2, exp_reduced, ln2_parts, lowest_exponent, nearest_exponent, scale
from actkit.lower.math.tools import (
    bits,
    decomposition,
    permute,
    polynomial,
    rational,
    veltkamp_split,
    with_sign_of,
)
from actkit.lower.target import Target

# Where the "erf" fits in ci/fit.py end. In float32, erf rounds to 1 from 3.92 on. In float64, 1 - erfc takes over at
# 1, where erfc is down to 0.16 and the subtraction loses no digits.
_ERF_FIT_END = {types.float32: 4, types.float64: 1}
_ERF_PIECES, _ERF_PIECE_TERMS = 32, 5
# `tail_end` rounds up, which takes n as much as 6 below `lowest_exponent` (for erfc in float64).
_EXPONENT_MARGIN = 8


def _tail(target: Target, x: Node, fit: str, c: float) -> Node:
    a = minimum(abs(x), tail_end(x.type, c))
    return _bell(target, a, c, rational(a, fit))


def tail_end(type: DType, c: float) -> float:
    """The a from which exp(-a*a*c) rounds to zero, rounded up to an eighth so that every float type holds it."""
    return math.ceil(math.sqrt(-lowest_exponent(type) * LN2 / c) * 8) / 8


def _bell(target: Target, a: Node, c: float, factor: Node) -> Node:
    """exp(-a*a*c) * factor."""
    if target.is_array_api:
        return ops.exp(a * a * -c) * factor
    # A relative error in a*a is multiplied by a*a*c in the result, which is up to 104 in float32 and 745 in float64.
    # So the reduced argument r is formed from the exact square.
    n = nearest_exponent(target, a * a, -c / LN2)
    ln2_high, ln2_low = ln2_parts(a.type)
    if ops.fma not in target.native:
        high, low = veltkamp_split(a)
        r = high * high + n * (ln2_high / c) + (low * (a + high) + n * (ln2_low / c))
    elif target.reduced:  # the square of a 16-bit float is exact
        r = fma(n, LN2 / c, a * a)
    else:
        r = fma(n, ln2_low / c, fma(a, a, n * (ln2_high / c)))
    p = exp_reduced(target, r, -c) * factor
    p = p if target.flushes(a) else where(a >= tail_end(a.type, c), 0, p)
    return scale(target, p, n, lowest_exponent(a.type) - _EXPONENT_MARGIN, 0)


def minus_log_erfc(x: Node) -> Node:
    """Of |x| in float32, up to where erf rounds to 1."""
    a = minimum(abs(x), _ERF_FIT_END[x.type])
    return fma(a, polynomial(a, COEFFICIENTS["erf", x.type]), a)


def _erf_in_pieces(x: Node) -> Node:
    """A short polynomial around the nearest of 32 points. Its coefficients come from tables that stay in registers."""
    (spacing,), magic = COEFFICIENTS["erf_spacing", x.type], x.type.finfo.magic
    a = minimum(abs(x), spacing * (_ERF_PIECES - 1))
    shifted = fma(a, 1 / spacing, magic)  # its lowest bits are the point's number
    distance = fma(shifted - magic, -spacing, a)
    value, *lower = (permute(bits(shifted), f"erf_power_{power}") for power in reversed(range(_ERF_PIECE_TERMS)))
    for coefficient in lower:
        value = fma(value, distance, coefficient)
    return with_sign_of(x, value)


@decomposition
def ndtr(target: Target, x: Node) -> Node:
    """Floats, any x. Within 8 ULP, in the lower tail too. Has a reduced-precision form."""
    tail = _tail(target, x, "ndtr_reduced" if target.reduced and not target.is_array_api else "ndtr", 0.5)
    return where(x < 0, tail, 1 - tail)


@decomposition
def bell(target: Target, x: Node) -> Node:
    """Floats, any x. Within 2 ULP. It repeats most of `ndtr`, so a gradient of `gelu` shares the work."""
    return _bell(target, minimum(abs(x), tail_end(x.type, 0.5)), 0.5, constant(1, x.type))


@decomposition
def erfc(target: Target, x: Node) -> Node:
    """Floats, any x. Within 8 ULP, in the upper tail too."""
    tail = _tail(target, x, "erfc", 1)
    return where(x < 0, 2 - tail, tail)


@decomposition
def erf(target: Target, x: Node) -> Node:
    """Floats, any x. Within 4 ULP."""
    if x.type == types.float32 and ops.permute in target.native:
        return _erf_in_pieces(x)
    if x.type == types.float32:  # the clamp tells expm1 the sign of its argument, for a shorter decomposition
        value = -ops.expm1(-maximum(minus_log_erfc(x), 0))
    else:
        end, fit = _ERF_FIT_END[x.type], COEFFICIENTS["erf", x.type]
        a = minimum(abs(x), end)
        value = where(a < end, fma(a, polynomial(a * a, fit), a), 1 - _tail(target, x, "erfc", 1))
    return ops.copysign(value, x)


def ndtr_from_erfc(x: Node) -> Node:
    """For a library that has `erfc`. Rounding its argument costs x² roundings: 1.3e-5 in float32, at 2**-118."""
    return ops.erfc(x * -math.sqrt(0.5)) * 0.5
