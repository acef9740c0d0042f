"""exp and the functions built on it. Each splits x into n ln 2 + r, with n whole and |r| at most (ln 2)/2."""

import math

from actkit.approx.coefficients import COEFFICIENTS
from actkit.approx.tools import (
    FORMATS,
    Target,
    at_least,
    at_most,
    expansion,
    fma,
    polynomial,
    power_of_two,
    where,
    with_sign_of,
)
from actkit.graph.node import Node, apply

LN2 = math.log(2)


def ln2_parts(type: str) -> tuple[float, ...]:
    """ln 2 as a sum. The first part is short, so that its product with any exponent is exact."""
    return COEFFICIENTS["ln2", type]


def nearest_whole(x: Node, factor: float) -> Node:
    magic = FORMATS[x.type].magic
    return fma(x, factor, magic) - magic


def lowest_exponent(type: str) -> int:
    """2 to this power, or a little more, rounds to zero."""
    return -(FORMATS[type].bias + FORMATS[type].fraction + 1)


def exp_reduced(r: Node) -> Node:
    return polynomial(r, (1, 1, *COEFFICIENTS["exp", r.type]))


def scale(target: Target, p: Node, n: Node, low: float, high: float) -> Node:
    """p * 2**n, rounded once, for p near 1 and a whole n from `low` to `high`."""
    if "scale" in target.native:
        return apply("scale", p, n)
    bias = FORMATS[p.type].bias
    if low > 1 - bias and high < bias - 1:
        return p * power_of_two(n)
    if high < bias - 66:
        return p * power_of_two(n, 64) * 2.0**-64
    half = nearest_whole(n, 0.5)
    return p * power_of_two(half) * power_of_two(n - half)


def _may_be_subnormal(x: Node) -> bool:
    while x.op in ("abs", "negative") or (x.op in ("minimum", "maximum") and x.args[1].op == "constant"):
        x = x.args[0]
    return x.op != "flush"


def _exp(target: Target, x: Node, *, base_two: bool = False, shift: int = 0) -> Node:
    unit = 1 if base_two else LN2
    low, high = lowest_exponent(x.type) * unit, (FORMATS[x.type].bias + 2 - shift) * unit
    y = at_most(x, high)
    if "scale" not in target.native:
        y = at_least(y, low)
    exponents = max(y.low, low) / unit - 1 + shift, y.high / unit + 1
    if _may_be_subnormal(x):
        y = y + FORMATS[x.type].nudge
    n = nearest_whole(y, 1 / unit)
    ln2_high, ln2_low = ln2_parts(x.type)
    p = exp_reduced((y - n) * LN2 if base_two else fma(n, -ln2_low, fma(n, -ln2_high, y)))
    if x.low < low:
        p = where(x < low, 0, p)  # scaling a zero is quick, where underflowing to one stalls
    return scale(target, p, n + shift if shift else n, *exponents)


@expansion
def exp(target: Target, x: Node) -> Node:
    return _exp(target, x)


@expansion
def exp2(target: Target, x: Node) -> Node:
    return _exp(target, x, base_two=True)


def expm1_within(target: Target, x: Node, *, overflows: bool = False) -> Node:
    """exp(x) - 1, for x from -40 to where exp overflows. If it may come near that, say so."""
    n = nearest_whole(x, 1 / LN2)
    ln2_high, ln2_low = ln2_parts(x.type)
    head, tail = fma(n, -ln2_high, x), n * -ln2_low
    r = head + tail
    p = head + fma(r, r * polynomial(r, COEFFICIENTS["expm1", x.type]), tail)
    if overflows:
        half = power_of_two(n, -1)
        return fma(half, p, half - 0.5) * 2
    power = apply("scale", 1, n) if "scale" in target.native else power_of_two(n)
    return fma(power, p, power - 1)


@expansion
def expm1(target: Target, x: Node) -> Node:
    format = FORMATS[x.type]
    high = (format.bias + 1.25) * LN2
    y = at_most(at_least(x, -40), high) - format.nudge
    result = expm1_within(target, y, overflows=x.high > high - 1)
    return where(result < x, x, result)  # exp(x) - 1 is never below x, so this undoes the nudge


def _saturation(type: str) -> float:
    """From here on, exp(-2x) is lost beside 1."""
    return (FORMATS[type].fraction + 4) * LN2 / 2


@expansion
def tanh(target: Target, x: Node) -> Node:
    a = at_most(abs(x), _saturation(x.type))
    q = expm1_within(target, a + (a + FORMATS[x.type].nudge))
    result = q / (q + 2)
    return with_sign_of(x, where(a < result, a, result))  # tanh(a) is never above a, so this undoes the nudge


@expansion
def sinh(target: Target, x: Node) -> Node:
    a = abs(x)
    q = apply("expm1", at_most(a, 80))
    return with_sign_of(x, apply("rarely", a > 80, _exp(target, a, shift=-1), (q + q / (q + 1)) * 0.5))


@expansion
def cosh(target: Target, x: Node) -> Node:
    half = _exp(target, abs(x), shift=-1)
    return half + 0.25 / half
