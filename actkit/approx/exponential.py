"""exp and the functions built on it. Each splits x into n ln 2 + r, with n whole and |r| at most (ln 2)/2."""

import math

from actkit.approx.coefficients import COEFFICIENTS
from actkit.approx.tools import (
    Target,
    at_least,
    at_most,
    bits,
    bits_of,
    equal,
    expansion,
    fma,
    may_be_subnormal,
    nudged,
    polynomial,
    power_of_two,
    rational,
    where,
    with_sign_of,
)
from actkit.graph.node import Node, apply
from actkit.graph.operations import COARSE
from actkit.graph.types import FORMATS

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


def exp_reduced(target: Target, r: Node, rate: float = 1) -> Node:
    """exp(rate * r), where the rate is a power of two or minus one."""
    fit = COEFFICIENTS["exp_coarse", r.type] if target.coarse else (1, *COEFFICIENTS["exp", r.type])
    return polynomial(r, [value * rate**power for power, value in enumerate((1, *fit))])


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


def _exp(target: Target, x: Node, *, base_two: bool = False, shift: int = 0, flushed: bool = False) -> Node:
    unit = 1 if base_two else LN2
    low, high = lowest_exponent(x.type) * unit, (FORMATS[x.type].bias + 2 - shift) * unit
    low = math.log(FORMATS[x.type].smallest) if flushed else low
    y = at_most(x, high)
    if "scale" not in target.native:
        y = at_least(y, low)
    exponents = max(y.low, low) / unit - 1 + shift, y.high / unit + 1
    y = nudged(y)
    n = nearest_whole(y, 1 / unit)
    if base_two:
        r = (y - n) * LN2
    elif target.coarse and "fma" in target.native:
        r = fma(n, -LN2, y)
    else:
        ln2_high, ln2_low = ln2_parts(x.type)
        r = fma(n, -ln2_low, fma(n, -ln2_high, y))
    p = exp_reduced(target, r)
    if x.low < low:
        # Scaling a zero is quick, where underflowing to one stalls.
        p = where((y if "scale" in target.native else x) < low, 0, p)
    return scale(target, p, n + shift if shift else n, *exponents)


@expansion
def exp(target: Target, x: Node) -> Node:
    return _exp(target, x)


@expansion
def flush(target: Target, x: Node) -> Node:
    if x.op == "exp":  # a subnormal that is never made cannot stall
        return _exp(target._replace(coarse=x.attr == COARSE), x.args[0], flushed=True)
    return where(equal(bits(x) & bits_of(math.inf, x), 0), 0, x) if may_be_subnormal(x) else x


@expansion
def expit(target: Target, x: Node) -> Node:
    e = _exp(target, at_most(x, 40))  # from there on the result is 1
    return e / (1 + e)


@expansion
def exp2(target: Target, x: Node) -> Node:
    return _exp(target, x, base_two=True)


def _expm1(target: Target, x: Node, rate: float = 1, *, levels_off: bool, overflows: bool = False) -> Node:
    """(exp(rate * x) - 1)/rate, for a rate of 1 or 2 and an exponent from -40 to where exp overflows.

    Where the final result `levels_off` as n grows, the error of a one-part ln 2 does not show.
    """
    n = nearest_whole(x, rate / LN2)
    fit = COEFFICIENTS["expm1_coarse" if target.coarse else "expm1", x.type]
    rest = [value * rate ** (power + 1) for power, value in enumerate(fit)]
    if levels_off and "fma" in target.native:
        r = fma(n, -LN2 / rate, x)
        p = fma(r, r * polynomial(r, rest), r)
    else:
        ln2_high, ln2_low = ln2_parts(x.type)
        head, tail = fma(n, -ln2_high / rate, x), n * (-ln2_low / rate)
        p = head + fma(head + tail, (head + tail) * polynomial(head + tail, rest), tail)
    if overflows:
        half = power_of_two(n, -1)
        return fma(half, p, half - 0.5) * 2
    power = apply("scale", 1, n) if "scale" in target.native else power_of_two(n)
    return fma(power, p, power - 1 if rate == 1 else fma(power, 0.5, -0.5))


@expansion
def expm1(target: Target, x: Node) -> Node:
    high = (FORMATS[x.type].bias + 1.25) * LN2
    y = nudged(at_most(at_least(x, -40), high), -1)
    result = _expm1(target, y, levels_off=x.high <= 0, overflows=x.high > high - 1)
    return where(result < x, x, result)  # exp(x) - 1 is never below x, so this undoes the nudge


def _saturation(type: str) -> float:
    """From here on, exp(-2x) is lost beside 1."""
    return (FORMATS[type].fraction + 4) * LN2 / 2


@expansion
def tanh(target: Target, x: Node) -> Node:
    if target.coarse:
        held = at_most(at_least(x, -4.7), 4.7)
        return held * rational(held * held, "tanh_coarse")
    a = at_most(abs(x), _saturation(x.type))
    q = _expm1(target, nudged(a), 2, levels_off=True)
    result = q / (q + 1)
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
