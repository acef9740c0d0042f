"""pow and cbrt. Each splits x into a power of two and a number near 1."""

import math

from actkit.ir import ops, types
from actkit.ir.node import Node, constant
from actkit.ir.ops import equal, fma, maximum, minimum, where
from actkit.lower.math.coefficients import COEFFICIENTS
from actkit.lower.math.exponential import LN2, ln2_parts, lowest_exponent, nearest_whole, scale
from actkit.lower.math.logarithm import reduced
from actkit.lower.math.tools import (
    bits,
    convert,
    decomposition,
    from_bits,
    libm,
    permute,
    polynomial,
    skippable,
    with_sign_of,
)
from actkit.lower.target import Target

_TWO_THIRDS_LOW = 2.0**-53 / 3  # what rounding takes from 2/3
_TABLE_BITS = 5
_CUBE_ROOT_OF_2 = 2 ** (1 / 3)


@decomposition
def cbrt(target: Target, x: Node) -> Node:
    """Floats, any x. Within 4 ULP, and exact for a cube.

    With |x| = 2**(3q) z, it finds r near z**(-1/3), whose Newton steps need no division. The root of z is then z r².
    """
    k, f = reduced(target, abs(x))
    q = nearest_whole(k, 1 / 3)
    rest = fma(q, -3, k)  # -1, 0 or 1
    z = scale(target, f + 1, rest, -1, 1)
    below, above = _CUBE_ROOT_OF_2, 1 / _CUBE_ROOT_OF_2
    of_rest = polynomial(rest, [1, (above - below) / 2, (above + below) / 2 - 1])  # the parabola through 2**(-rest/3)
    r = polynomial(f, COEFFICIENTS["inverse_cbrt", x.type]) * of_rest
    if x.type == types.float64:
        r = fma(r * (1 / 3), fma(-(z * r), r * r, 1), r)
    root = z * (r * r)
    root = fma(fma(-(root * root), root, z), r * r * (1 / 3), root)
    limit = -lowest_exponent(x.type) / 3 + 1
    return where((abs(x) > 0) & (abs(x) < math.inf), with_sign_of(x, scale(target, root, q, -limit, limit)), x)


def _power_in_pairs(target: Target, x: Node, y: Node) -> Node:
    """exp(y log x) in float64, for x not below 0. That product reaches 745, so it needs ten more bits than a float has.

    log(1 + f) is 2 atanh(s) = 2s + 2s³/3 + 2s⁵/5 + ..., with s = f/(2 + f). The first two terms are kept as sums of a
    float and its error, each of which is named `..._low` here.
    """
    k, f = reduced(target, x)
    divisor = f + 2
    inverse = 1 / divisor
    s = f * inverse
    s_low = fma(-s, f - (divisor - 2), fma(-s, divisor, f)) * inverse
    square = s * s
    cube = square * s
    cube_low = fma(fma(s, s, -square), s, fma(square, s, -cube))
    second = cube * (2 / 3)
    second_low = fma(cube_low, 2 / 3, fma(cube, _TWO_THIRDS_LOW, fma(cube, 2 / 3, -second)))
    rest = polynomial(square, COEFFICIENTS["pow_atanh", x.type])
    slope = fma(fma(square, 2, 2), square, 2)  # of 2 atanh(s), which carries s_low through
    low = fma(cube * square, rest, fma(s_low, slope, second_low))

    ln2_high, ln2_low = ln2_parts(x.type)
    log, low = k * ln2_high, fma(k, ln2_low, low)
    for term in (s + s, second):  # each is smaller than the sum before it, unless that is 0
        total = log + term
        log, low = total, low + (term - (total - log))
    total = log + low
    log, low = total, low - (total - log)
    log = where(x < math.inf, where(equal(x, 0), -math.inf, log), x)
    product = y * log
    return _exp_of_pair(target, product, fma(y, low, fma(y, log, -product)))


def _exp_of_pair(target: Target, x: Node, x_low: Node) -> Node:
    """exp(x + x_low). Before its one rounding it is within a quarter of an ULP, so a result that fits is exact."""
    lowest, highest = lowest_exponent(x.type) - 1, x.type.finfo.bias + 2  # powers of two that are 0 and infinite
    x_low = where(abs(x) < -lowest * LN2, x_low, 0)  # beyond that it may be large or NaN
    x = maximum(minimum(x, highest * LN2), lowest * LN2)
    n, (ln2_high, ln2_low) = nearest_whole(x, 1 / LN2), ln2_parts(x.type)
    r_high, r_low = fma(n, -ln2_high, x), fma(n, -ln2_low, x_low)
    r, first = r_high + r_low, 1 + r_high
    rest = polynomial(r, COEFFICIENTS["expm1", x.type])
    return scale(target, first + fma(r * r, rest, (1 - first) + r_high + r_low), n, lowest, highest)


def _power_in_float64(target: Target, x: Node, y: Node) -> Node:
    """2**(y log2 x) in float32, for x not below 0. That product needs 8 bits before the point, and 27 after."""
    k, f = reduced(target, x)
    k = where(x < math.inf, where(equal(x, 0), -math.inf, k), x)
    k, f, y = (convert(each, types.float64) for each in (k, f, y))
    s = f / (f + 2)
    product = y * fma(s, polynomial(s * s, COEFFICIENTS["pow_log2", s.type]), k)
    lowest, highest = lowest_exponent(x.type) - 1, x.type.finfo.bias + 2
    product = maximum(minimum(product, highest), lowest)
    n = nearest_whole(product, 1)
    p = polynomial(product - n, (1, *COEFFICIENTS["pow_exp2", n.type]))
    return convert(scale(target, p, n, lowest, highest), x.type)


def _power_by_tables(x: Node, y: Node) -> Node:
    """2**(y log2 x) in float32, for x not below 0. Tables of 32 entries leave each function a short polynomial.

    x is 2**k m, with m near one of the points 1 + i/32. Times a short inverse of that point, m gives 1 + r exactly.
    """
    format = x.type.finfo
    shift = format.fraction - _TABLE_BITS
    m = ops.mantissa_from_one(x)
    nearest = bits(m) + (1 << (shift - 1))
    carry = ops.exponent(from_bits(nearest))  # 1 where the nearest point is 2, which counts as 1
    inverse, log, log_low = (permute(nearest >> shift, f"pow_{name}") for name in ("inverses", "logs", "logs_low"))
    r, start = fma(ops.scale(m, -carry), inverse, -1), ops.exponent(x) + carry + log
    factor, factor_low = COEFFICIENTS["log2_e", x.type]
    log = fma(r, factor, start)
    log_low = fma(r, polynomial(r, (factor_low, *COEFFICIENTS["pow_log2", x.type])), log_low)
    log_low = log_low + fma(r, factor, start - log)

    product = y * log
    in_range = abs(product) < -2 * lowest_exponent(x.type)  # beyond that, the low parts may be large or NaN
    product_low = where(in_range, fma(y, log_low, fma(y, log, -product)), 0)
    magic = format.magic / (1 << _TABLE_BITS)
    shifted = product + product_low + magic  # its lowest bits count in 32nds
    n = shifted - magic
    r = where(in_range, product - n + product_low, 0)
    power, power_low = (permute(bits(shifted), f"pow_{name}") for name in ("powers", "powers_low"))
    p = power + fma(power * r, polynomial(r, COEFFICIENTS["pow_exp2", x.type]), power_low)
    return ops.scale(p, n)  # it takes the floor of n


@decomposition
def pow_(target: Target, x: Node, y: Node) -> Node:
    """Floats, any values. Within 4 ULP, and exact if the type can hold the true power.

    Without FMA, float64 calls the C library.
    """
    if y.op is ops.constant or x.op is ops.constant:
        return _power(target, x, y)
    root = where(equal(x, -math.inf), math.inf, abs(ops.sqrt(x)))
    is_root, is_square = equal(y, 0.5), equal(y, 2)
    general = skippable(target, ~(is_root | is_square), _power(target, x, y), x, often=True)
    # A square is the cheapest, so it alone passes just one test. Any other power multiplies by 0 instead, since a
    # product that is subnormal is slow on some CPUs.
    square = x * from_bits(bits(x) & where(is_square, constant(-1, bits(x).type), 0))
    return skippable(target, ~is_square, skippable(target, is_root, root, general), square, often=True)


def _power(target: Target, x: Node, y: Node) -> Node:
    if x.type == types.float64 and ops.fma not in target.native:
        return libm("pow", x, y)
    if x.type == types.float32 and ops.permute in target.native:
        plain = _power_by_tables(abs(x), y)
    else:
        plain = (_power_in_pairs if x.type == types.float64 else _power_in_float64)(target, abs(x), y)
    power = where(equal(y, 0) | equal(x, 1) | (equal(x, -1) & ops.isinf(y)), 1, plain)
    whole = equal(ops.round(y), y)
    odd = whole & ops.not_equal(ops.round(y * 0.5) * 2, y)
    power = where((x < 0) & (x > -math.inf) & ~whole, math.nan, where(odd, with_sign_of(x, power), power))
    # Each special case has an x that is not positive, or else makes NaN of the plain power.
    return skippable(target, ~((x > 0) & equal(plain, plain)), power, plain)
