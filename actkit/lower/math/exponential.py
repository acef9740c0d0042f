"""exp and the functions built on it. Each splits x into n ln 2 + r, with n whole and |r| at most (ln 2)/2."""

import math

from actkit.ir import ops
from actkit.ir.node import Node, Precision, make
from actkit.ir.ops import equal, fma, maximum, minimum, where
from actkit.ir.types import DType
from actkit.lower.math.coefficients import COEFFICIENTS
from actkit.lower.math.tools import (
    bits,
    bits_of,
    clip,
    decomposition,
    from_bits,
    may_be_subnormal,
    nudged,
    polynomial,
    power_of_two,
    rational,
    with_nudge_undone,
    with_sign_of,
)
from actkit.lower.target import Target

LN2 = math.log(2)

# From |x| = 54 ln 2 = 37.4 on, the lesser of 1 and exp(x) is under half a float64 ULP of the greater, so expit(x)
# rounds to 1 and expm1(-x) to -1. This is a round number past that, whose exp is still far inside float32's range.
_EXP_DWARFS_ONE = 40
# tanh rounds to 1 in float16 from atanh(1 - 2**-12) = 4.51 on, and sooner in bfloat16. Here it is 0.34 ULP short of 1,
# which leaves room for the error of the fit. The "tanh_reduced" fit in ci/fit.py ends at the same point.
_REDUCED_TANH_END = 4.7
# In float32, expm1 overflows at 88.7 but sinh only at 89.4, so large inputs take exp(x)/2. That is accurate from 18.7
# on, where exp(-2x) is 2**-54; a round number near the top of that interval keeps the branch rare.
_SINH_BY_EXP = 80
# `scale` multiplies by 2**(n + _LIFT) and then by 2**-_LIFT, so that the first factor is normal even where the result
# is not. The lowest n of any caller is -1084, which is 62 below float64's lowest normal exponent.
_LIFT = 64


def ln2_parts(type: DType) -> tuple[float, ...]:
    """ln 2 as a sum. The first part is short, so that its product with any exponent is exact."""
    return COEFFICIENTS["ln2", type]


def nearest_whole(x: Node, factor: float) -> Node:
    """x * factor, rounded to a whole float. The product must be under 2**(fraction - 1) in size."""
    magic = x.type.finfo.magic
    return fma(x, factor, magic) - magic


def nearest_exponent(target: Target, x: Node, factor: float) -> Node:
    """`nearest_whole`, by a sum whose lowest bits are those of 2**n's exponent, which spares `power_of_two` its own.

    The bias is odd, so a tie would go the other way. There is none if FMA multiplies by a factor of many digits.
    """
    if ops.fma not in target.native or factor == 1:
        return nearest_whole(x, factor)
    magic = x.type.finfo.magic + x.type.finfo.bias
    return fma(x, factor, magic) - magic


def power_and_rest(target: Target, x: Node, sign: int = 1) -> tuple[Node, Node]:
    """2**n and r, where sign * x is n ln 2 + sign * r, and |r| is at most (ln 2)/2. It takes ln 2 in one part."""
    n = nearest_exponent(target, x, sign / LN2)
    return power_of_two(n), fma(n, -sign * LN2, x)


def lowest_exponent(type: DType) -> int:
    """The greatest n for which 2**n rounds to zero: that is half the least subnormal."""
    return -(type.finfo.bias + type.finfo.fraction + 1)


def exp_reduced(target: Target, r: Node, rate: float = 1, factor: float = 1) -> Node:
    """factor * exp(rate * r) for |rate * r| up to (ln 2)/2. Both are ± powers of two, which scale the fit exactly."""
    fit = COEFFICIENTS["exp_reduced", r.type] if target.reduced else (1, *COEFFICIENTS["exp", r.type])
    return polynomial(r, [factor * value * rate**power for power, value in enumerate((1, *fit))])


def scale(target: Target, p: Node, n: Node, low: float, high: float) -> Node:
    """p * 2**n, rounded once, for p near 1 and a whole n from `low` to `high`."""
    if ops.scale in target.native:
        return ops.scale(p, n)
    bias = p.type.finfo.bias
    if target.flushes(p) and high < bias - 1:  # 2**-bias comes out as 0, and the product would be flushed anyway
        return p * power_of_two(maximum(n, -bias) if low < -bias else n)
    if low > 1 - bias and high < bias - 1:
        return p * power_of_two(n)
    if high + _LIFT < bias - 2:  # the lifted product stays clear of overflow
        return p * power_of_two(n, _LIFT) * 2.0**-_LIFT
    half = nearest_whole(n, 0.5)  # n may be too low or too high for one normal factor, so use two
    return p * power_of_two(half) * power_of_two(n - half)


def exp_in_parts(target: Target, x: Node, base_two: bool = False) -> tuple[Node, Node]:
    """p near 1 and a whole n, such that exp(x), or 2**x, is p * 2**n. x must not be far past underflow or overflow."""
    n = nearest_exponent(target, x, 1 if base_two else 1 / LN2)
    return exp_reduced(target, (x - n) * LN2 if base_two else _reduced_argument(target, x, n)), n


def _reduced_argument(target: Target, x: Node, n: Node) -> Node:
    """x - n ln 2."""
    if target.reduced and ops.fma in target.native:
        return fma(n, -LN2, x)
    ln2_high, ln2_low = ln2_parts(x.type)
    return fma(n, -ln2_low, fma(n, -ln2_high, x))


def _exp(target: Target, x: Node, *, base_two: bool = False, shift: int = 0, flushed: bool = False) -> Node:
    """exp(x), or 2**x with `base_two`, times 2**shift. With `flushed`, a result that would be subnormal is 0."""
    unit = 1 if base_two else LN2
    # The result is 0 below `low`. It overflows from 2**(bias + 1) on, and `high` is a factor of 2 past that.
    low, high = lowest_exponent(x.type) * unit, (x.type.finfo.bias + 2 - shift) * unit
    low = math.log(x.type.finfo.smallest) if flushed else low
    low = -x.type.finfo.bias * unit if target.flushes(x) else low
    # Where subnormals are flushed, 2p times 2**(n - 1) reaches overflow with one factor, and 0 at n = 1 - bias.
    doubles = target.flushes(x) and not shift and x.high > (x.type.finfo.bias - 2) * unit
    if doubles:
        low, high = low + unit, high - 0.75 * unit
    if x.high <= 0 and x.low < low and lacks_only_scale(target, x) and not (base_two or shift or flushed):
        return _exp_to_underflow(target, x, low)
    y = minimum(x, high)
    if ops.scale not in target.native:
        y = maximum(y, low)
    exponents = max(y.low, low) / unit - 1 + shift, y.high / unit + 1
    if target.flushes(x) and not shift:
        exponents = -x.type.finfo.bias, exponents[1]
    y = nudged(target, y)
    p, n = exp_in_parts(target, y, base_two)
    if doubles:
        return (p + p) * power_of_two(n, -1)
    if x.low < low and not target.flushes(x):
        # A multiplication that underflows is slow on some CPUs, so make p zero where the result will be.
        p = where((y if ops.scale in target.native else x) < low, 0, p)
    return scale(target, p, n + shift if shift else n, *exponents)


def lacks_only_scale(target: Target, x: Node) -> bool:
    """Whether the target has FMA and subnormal numbers, but must build 2**n from bits, as with AVX2."""
    return ops.fma in target.native and ops.scale not in target.native and not target.flushes(x)


def _exp_to_underflow(target: Target, x: Node, low: float) -> Node:
    """The bits of `_exp` for an x up to 0, in fewer multiplications: the polynomial's constants undo the lift."""
    format = x.type.finfo
    magic, y = format.magic + format.bias + _LIFT, where(x < low, 0, x)
    y = y if x.op is ops.subtract else nudged(target, y)  # x - max(x) is subnormal only in a row of such numbers
    shifted = fma(y, 1 / LN2, magic)
    r = _reduced_argument(target, y, shifted - magic)
    return exp_reduced(target, r, factor=2.0**-_LIFT) * where(x < low, 0, from_bits(bits(shifted) << format.fraction))


@decomposition
def exp(target: Target, x: Node) -> Node:
    """Floats, any x. Within 1 ULP. Has a reduced-precision form."""
    return _exp(target, x)


def softmax_exp(target: Target, x: Node) -> Node | None:
    """exp(x) for a float32 x up to 0, within 1 + |x|/20 ULP, or 0 where it is subnormal. None if `exp` is as cheap.

    It takes 12 operations for the 16 of `exp`, as it has only one part of ln 2 and takes no care of the tail.
    """
    if not lacks_only_scale(target, x):
        return None
    x = maximum(x, -x.type.finfo.bias * LN2)  # built from bits, 2**-bias comes out as 0
    power, r = power_and_rest(target, x)
    return fma(r * power, polynomial(r, (1, *COEFFICIENTS["exp", x.type])), power)


@decomposition
def flush(target: Target, x: Node) -> Node:
    """Floats, any x. It adds no error, except that a subnormal becomes 0."""
    if x.op is ops.exp:  # make exp itself return 0, which avoids the slow multiplication that gives a subnormal
        return _exp(target.for_node(x), x.args[0], flushed=True)
    if not may_be_subnormal(x):
        return x
    exponent, in_one_step = bits(x) & bits_of(math.inf, x), ops.unless_zero in target.native and x.type.bits == 32
    return from_bits(ops.unless_zero(bits(x), exponent)) if in_one_step else where(equal(exponent, 0), 0, x)


@decomposition
def expit(target: Target, x: Node) -> Node:
    """Floats, any x. Within 3 ULP, and never outside [0, 1]. Has a reduced-precision form."""
    e = make(ops.exp, x.type, minimum(x, _EXP_DWARFS_ONE), attr=Precision.REDUCED if target.reduced else None)
    return ops.divide_in_range(e, 1 + e)


@decomposition
def exp2(target: Target, x: Node) -> Node:
    """Floats, any x. Within 4 ULP."""
    return _exp(target, x, base_two=True)


def _expm1(target: Target, x: Node, rate: float = 1, *, levels_off: bool, overflows: bool = False) -> Node:
    """(exp(rate * x) - 1)/rate, for a rate of 1 or 2, and rate * x from -_EXP_DWARFS_ONE to where exp overflows.

    `levels_off` says that the caller's result tends to a constant as |n| grows. The error of n times a rounded ln 2
    then does not show, which saves an operation. `overflows` says that 2**n may be infinite; it needs a rate of 1.
    """
    n = nearest_exponent(target, x, rate / LN2)
    fit = COEFFICIENTS["expm1_reduced" if target.reduced else "expm1", x.type]
    rest = [value * rate ** (power + 1) for power, value in enumerate(fit)]
    if levels_off and ops.fma in target.native:
        r = fma(n, -LN2 / rate, x)
        p = fma(r, r * polynomial(r, rest), r)
    else:
        ln2_high, ln2_low = ln2_parts(x.type)
        head, tail = fma(n, -ln2_high / rate, x), n * (-ln2_low / rate)
        p = head + fma(head + tail, (head + tail) * polynomial(head + tail, rest), tail)
    if overflows:
        half = power_of_two(n, -1)
        return fma(half, p, half - 0.5) * 2
    power = ops.scale(1, n) if ops.scale in target.native else power_of_two(n)
    return fma(power, p, power - 1 if rate == 1 else fma(power, 0.5, -0.5))


@decomposition
def expm1(target: Target, x: Node) -> Node:
    """Floats, any x. Within 2 ULP. Has a reduced-precision form."""
    # `high` is past the overflow at (bias + 1) ln 2, but short of (bias + 1.5) ln 2, where n would round up again.
    high = (x.type.finfo.bias + 1.25) * LN2
    y = nudged(target, clip(x, -_EXP_DWARFS_ONE, high), -1)
    overflows = x.high > high - 1  # n reaches bias + 1 at 0.75 ln 2 below `high`
    result = _expm1(target, y, levels_off=x.high <= 0, overflows=overflows)
    return with_nudge_undone(x, result, "lower")


def _saturation(type: DType) -> float:
    """An x from which tanh rounds to 1.

    1 - tanh(x) is about 2 exp(-2x), which here is 2**-(fraction + 3): a quarter of the spacing of floats below 1.
    """
    return (type.finfo.fraction + 4) * LN2 / 2


@decomposition
def tanh(target: Target, x: Node) -> Node:
    """Floats, any x. Within 3 ULP, and never outside [-1, 1]. Has a reduced-precision form."""
    if target.reduced:
        held = clip(x, -_REDUCED_TANH_END, _REDUCED_TANH_END)
        return held * rational(held * held, "tanh_reduced")
    a = minimum(abs(x), _saturation(x.type))
    q = _expm1(target, nudged(target, a), 2, levels_off=True)
    result = ops.divide_in_range(q, q + 1)
    return with_sign_of(x, where(a < result, a, result))  # tanh(a) is never above a, so this undoes the nudge


@decomposition
def sinh(target: Target, x: Node) -> Node:
    """Floats, any x. Within 4 ULP."""
    a = abs(x)
    q = ops.expm1(minimum(a, _SINH_BY_EXP))
    return with_sign_of(x, ops.unlikely(a > _SINH_BY_EXP, _exp(target, a, shift=-1), (q + q / (q + 1)) * 0.5))


@decomposition
def cosh(target: Target, x: Node) -> Node:
    """Floats, any x. Within 4 ULP."""
    half = _exp(target, abs(x), shift=-1)
    return half + 0.25 / half
