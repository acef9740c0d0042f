"""erf, erfc and the normal distribution function.

A tail is exp(-a*a*c) times a rational function of a = |x|. Forming 1 + erf(x), or x/sqrt(2), would lose its digits.
The forms that take `bell` hold only operations of the standard, so the array API backend uses them too.
"""

import math
from collections.abc import Callable
from functools import partial

from actkit.approx.coefficients import COEFFICIENTS
from actkit.approx.exponential import LN2, exp_reduced, ln2_parts, lowest_exponent, nearest_whole, scale
from actkit.approx.tools import Target, at_least, at_most, expansion, fma, halves, polynomial, rational, where
from actkit.graph.node import Node, apply

Bell = Callable[[Node, float, Node], Node]  # (a, c, factor) -> exp(-a*a*c) * factor


def _tail(bell: Bell, x: Node, fit: str, c: float) -> Node:
    a = at_most(abs(x), _end(x.type, c))
    return bell(a, c, rational(a, fit))


def _end(type: str, c: float) -> float:
    """Where the tail has vanished."""
    return math.ceil(math.sqrt(-lowest_exponent(type) * LN2 / c) * 8) / 8


def _bell(target: Target, a: Node, c: float, factor: Node) -> Node:
    # An error in a*a grows a hundredfold in the result, so carry what its rounding lost.
    n = nearest_whole(a * a, -c / LN2)
    ln2_high, ln2_low = ln2_parts(a.type)
    if "fma" not in target.native:
        high, low = halves(a)
        r = high * high + n * (ln2_high / c) + (low * (a + high) + n * (ln2_low / c))
    elif target.coarse:  # the square of a 16-bit float is exact
        r = fma(n, LN2 / c, a * a)
    else:
        r = fma(n, ln2_low / c, fma(a, a, n * (ln2_high / c)))
    p = where(a >= _end(a.type, c), 0, exp_reduced(target, r, -c) * factor)
    return scale(target, p, n, lowest_exponent(a.type) - 8, 0)


def ndtr_from(bell: Bell, x: Node, fit: str = "ndtr") -> Node:
    tail = _tail(bell, x, fit, 0.5)
    return where(x < 0, tail, 1 - tail)


def erfc_from(bell: Bell, x: Node) -> Node:
    tail = _tail(bell, x, "erfc", 1)
    return where(x < 0, 2 - tail, tail)


def erf_from(bell: Bell, x: Node) -> Node:
    if x.type == "float32":
        a = at_most(abs(x), 4)
        value = -apply("expm1", -at_least(fma(a, polynomial(a, COEFFICIENTS["erf", x.type]), a), 0))
    else:
        a = at_most(abs(x), 1)
        value = where(a < 1, fma(a, polynomial(a * a, COEFFICIENTS["erf", x.type]), a), 1 - _tail(bell, x, "erfc", 1))
    return where(x < 0, -value, value)


@expansion
def ndtr(target: Target, x: Node) -> Node:
    return ndtr_from(partial(_bell, target), x, "ndtr_coarse" if target.coarse else "ndtr")


@expansion
def erfc(target: Target, x: Node) -> Node:
    return erfc_from(partial(_bell, target), x)


@expansion
def erf(target: Target, x: Node) -> Node:
    return erf_from(partial(_bell, target), x)
