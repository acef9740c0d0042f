"""Sine, cosine, tangent and their inverses."""

import math
from collections.abc import Callable, Sequence

from actkit.ir import ops, types
from actkit.ir.node import Node, Op, constant
from actkit.ir.ops import equal, fma, where
from actkit.lower.math.coefficients import COEFFICIENTS
from actkit.lower.math.exponential import nearest_whole
from actkit.lower.math.tools import bits, convert, decomposition, libm, polynomial, with_sign_of
from actkit.lower.target import Target

# Up to this, n has at most 20 bits, so its products with float64's 33-bit parts of pi/2 are exact. float32 relies on
# FMA for that.
_LARGE_ANGLE = 2.0**20
# Larger angles are reduced in float64 with FMA. Above this, n could be so far off that r leaves the range of the fits,
# and the C library takes over.
_HUGE_ANGLE = 2.0**40
_HALF_PI_PARTS = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)  # each the nearest to the rest
# Where the "asin" fit in ci/fit.py ends. Above it, acos(a) = 2 asin(sqrt((1 - a)/2)) brings the argument back under.
_ASIN_FIT_END = 0.5


def _odd(x: Node, square: Node, fit: str) -> Node:
    """An odd function of x: x + x**3 p(x*x), with p the polynomial of `fit`."""
    return fma(x * square, polynomial(square, COEFFICIENTS[fit, x.type]), x)


def _periodic(target: Target, op: Op, x: Node, choose: Callable[[Node, Node, Node], Node]) -> Node:
    """Split |x| into n pi/2 + r, and return choose(quadrant, sin r, cos r). The quadrant's low bits are those of n."""
    if x.type == types.float32 and ops.fma not in target.native:
        return convert(op(convert(x, types.float64)), x.type)
    a, limit = abs(x), _LARGE_ANGLE
    r, quadrant = _reduced(a, COEFFICIENTS["half_pi", x.type])
    if ops.fma in target.native:  # The first step is then exact, as its result is under 1 and a multiple of 2**-52.
        pairs = zip(_reduced(convert(a, types.float64), _HALF_PI_PARTS), (r, quadrant))
        r, quadrant = (ops.unlikely(a > _LARGE_ANGLE, convert(wide, own.type), own) for wide, own in pairs)
        limit = _HUGE_ANGLE
    cosine = polynomial(r * r, (1, *COEFFICIENTS["cos", x.type]))
    result = choose(quadrant, _odd(r, r * r, "sin"), cosine)
    return ops.unlikely(a > limit, libm(op.name, x), result)


def _reduced(a: Node, half_pi_parts: Sequence[float]) -> tuple[Node, Node]:
    """r and the quadrant."""
    r, n = a, nearest_whole(a, 2 / math.pi)
    for part in half_pi_parts:
        r = fma(n, -part, r)
    return r, bits(n + a.type.finfo.magic)


def _sine(n: Node, sine: Node, cosine: Node) -> Node:
    """sin(n pi/2 + r), from sin r and cos r."""
    value = where(equal(n & 1, 0), sine, cosine)
    return where(equal(n & 2, 0), value, -value)


@decomposition
def sin(target: Target, x: Node) -> Node:
    """Floats, any x. Within 4 ULP. Beyond `_HUGE_ANGLE` it calls the C library."""
    return _periodic(target, ops.sin, x, lambda n, s, c: with_sign_of(x, _sine(n, s, c)))


@decomposition
def cos(target: Target, x: Node) -> Node:
    """Floats, any x. Within 4 ULP. Beyond `_HUGE_ANGLE` it calls the C library."""
    return _periodic(target, ops.cos, x, lambda n, s, c: _sine(n + 1, s, c))


@decomposition
def tan(target: Target, x: Node) -> Node:
    """Floats, any x. Within 4 ULP. Beyond `_HUGE_ANGLE` it calls the C library."""

    def choose(n: Node, sine: Node, cosine: Node) -> Node:
        even = equal(n & 1, 0)
        return with_sign_of(x, where(even, sine, -cosine) / where(even, cosine, sine))

    return _periodic(target, ops.tan, x, choose)


@decomposition
def atan(target: Target, x: Node) -> Node:
    """Floats, any x. Within 4 ULP."""
    a = abs(x)
    t = where(a > 1, 1 / a, a)
    angle = _odd(t, t * t, "atan")
    return with_sign_of(x, where(a > 1, math.pi / 2 - angle, angle))


@decomposition
def atan2(target: Target, y: Node, x: Node) -> Node:
    """Floats, any values. Within 4 ULP."""
    a, b = abs(y), abs(x)
    steep = a > b
    t = where(steep, b, a) / where(steep, a, b)
    t = where(equal(a, b), where(a > 0, constant(1, x.type), 0), t)  # 0/0 and inf/inf
    angle = _odd(t, t * t, "atan")
    angle = where(steep, math.pi / 2 - angle, angle)
    return with_sign_of(y, where(ops.signbit(x), math.pi - angle, angle))


def _arcsine(x: Node) -> tuple[Node, Node]:
    """Whether |x| is below 1/2, and an angle: asin|x| if it is, else half of acos|x|."""
    a = abs(x)
    small = a < _ASIN_FIT_END
    square = where(small, a * a, fma(a, -0.5, 0.5))
    return small, _odd(where(small, a, ops.sqrt(square)), square, "asin")


@decomposition
def asin(target: Target, x: Node) -> Node:
    """Floats, any x; NaN outside [-1, 1]. Within 4 ULP."""
    small, angle = _arcsine(x)
    return with_sign_of(x, where(small, angle, fma(angle, -2, math.pi / 2)))


@decomposition
def acos(target: Target, x: Node) -> Node:
    """Floats, any x; NaN outside [-1, 1]. Within 4 ULP."""
    small, angle = _arcsine(x)
    return where(small, math.pi / 2 - with_sign_of(x, angle), where(x < 0, fma(angle, -2, math.pi), angle * 2))
