"""The forms of float32 functions under `precision="fast"`.

Each is within 1e-5 + 1.3e-6|y| of the true value y for any x, and keeps NaN, the limits at infinity and the function's
range. They need FMA. An operation that has no form here takes its reduced-precision one, which meets the same bound.
"""

from collections.abc import Callable

from actkit.ir import ops
from actkit.ir.node import Node, Op
from actkit.ir.ops import fma, maximum, minimum, where
from actkit.lower.math import hardware
from actkit.lower.math.coefficients import COEFFICIENTS
from actkit.lower.math.exponential import LN2, exp_reduced, power_and_rest
from actkit.lower.math.tools import clip, polynomial, power_of_two, rational_parts
from actkit.lower.target import Target

# Where the "_fast" fits in ci/fit.py end. From there on each function is within 9e-6 of its limit. For Φ that holds
# even once it is multiplied by x, as in gelu.
_FIT_ENDS = {"tanh": 6.2, "erf": 3.15, "ndtr": 4.65}
# Built from bits, 2**n is 0 for n = -127 and infinite for n = 128. These clamps give those two, however n is rounded.
_LOWEST, _HIGHEST = -126.75 * LN2, 128.25 * LN2


def _exp(target: Target, x: Node) -> Node:
    """A result that would be subnormal may be 0. Any other is also within a relative 1e-5."""
    if x.high <= 0 and ops.ex2 in target.native:
        return hardware.FORMS[ops.exp](x)
    x = clip(x, _LOWEST, _HIGHEST)
    if x.high <= 0:  # the result is at most 1, where the bound's absolute term allows a shorter polynomial
        power, r = power_and_rest(target, x)
        return exp_reduced(target, r) * power
    # Rounding n down lets one factor reach both the least normal result and the greatest.
    n = ops.floor(x * (1 / LN2))
    return polynomial(fma(n, -LN2, x), (1, *COEFFICIENTS["exp_fast", x.type])) * power_of_two(n)


def _expm1(target: Target, x: Node) -> Node | None:
    if x.high > 0:
        return None
    power, r = power_and_rest(target, maximum(x, _LOWEST))
    return fma(power, r * polynomial(r, COEFFICIENTS["exp_reduced", x.type]), power - 1)


def _expit(target: Target, x: Node) -> Node:
    """exp(r) is about rising/falling (Padé's approximant), so the sigmoid's own division serves the exponential too."""
    if ops.ex2 in target.native:
        below = 1 + hardware.FORMS[ops.exp](-x)
        return where(below <= 1, 1, ops.rcp(below))  # the approximate reciprocal need not be exact even at 1
    power, r = power_and_rest(target, clip(x, -_HIGHEST, -_LOWEST), -1)
    even = fma(r, r, 12)
    rising, falling = fma(r, 6, even), fma(r, -6, even)
    return rising / fma(power, falling, rising)


def _odd_ratio(target: Target, x: Node, name: str) -> Node:
    """f(x)/x for an odd f. It stays constant past the fit's end, so that x times it soon passes the limit of f."""
    above, below = rational_parts(minimum(x * x, _FIT_ENDS[name] ** 2), f"{name}_fast")
    return above * ops.rcp(below) if ops.rcp in target.native else above / below


FORMS: dict[Op, Callable[[Target, Node], Node | None]] = {
    ops.flush: lambda target, x: x,
    ops.exp: _exp,
    ops.expm1: _expm1,
    ops.expit: _expit,
    ops.tanh: lambda target, x: clip(x * _odd_ratio(target, x, "tanh"), -1, 1),
    ops.erf: lambda target, x: clip(x * _odd_ratio(target, x, "erf"), -1, 1),
    ops.ndtr: lambda target, x: clip(fma(x, _odd_ratio(target, x, "ndtr"), 0.5), 0, 1),
}
