"""The one table of derivatives. It is applied before the approximations are expanded.

A rule takes the cotangent g of a node y, then y and its arguments, and gives a cotangent for each argument, or None
where there is none. An operation that is not listed, such as `floor`, has no gradient. Each slope is in a form that
does not cancel in a tail, as 1 - tanh(x)² would.

At a tie, `abs`, `maximum` and `minimum` all act as if their first argument were slightly greater. Their kinks then
cancel wherever the whole formula is smooth.
"""

import math
from collections.abc import Callable, Sequence

from actkit.autodiff.cotangent import Cotangent
from actkit.ir.node import Node, apply, constant, make
from actkit.ir.types import FORMATS
from actkit.lower.products import stored_type

Rule = Callable[..., Sequence[Cotangent | None]]

_LN2, _LN10 = math.log(2), math.log(10)


def _logistic_slope(x: Node) -> Node:
    e = apply("exp", -abs(x))
    return e / ((1 + e) * (1 + e))


def _erf_slope(x: Node) -> Node:
    bell = apply("bell", x)
    return bell * (2 / math.sqrt(math.pi)) * bell


def _bell(g: Cotangent, y: Node, x: Node) -> Sequence[Cotangent]:
    return [-g.unless(apply("isinf", x)) * (x * y)]


def _ones_where(condition: Node, like: Node) -> Node:
    return apply("where", condition, constant(1, like.type), 0)


def _either(g: Cotangent, takes_b: Node, b: Node) -> Sequence[Cotangent]:
    if b.op != "constant" or math.isnan(b.attr):
        takes_b = apply("logical_or", takes_b, apply("isnan", b))
    return g.unless(takes_b), g.where(takes_b)


def _where(g: Cotangent, y: Node, condition: Node, a: Node, b: Node) -> Sequence[Cotangent | None]:
    return (None, g, None) if a is b else (None, g.where(condition), g.unless(condition))


def _pow(g: Cotangent, y: Node, a: Node, b: Node) -> Sequence[Cotangent]:
    """x**0 is constant in x, and 0**b in b, although the usual forms are 0 times infinity there."""
    is_one, is_zero = apply("equal", b, 0), apply("equal", a, 0)
    base = apply("where", apply("logical_and", is_one, is_zero), 1, a)
    return g * (b * apply("pow", base, b - 1)), g.unless(apply("logical_and", is_zero, b >= 0)) * (y * apply("log", a))


def _hypot(g: Cotangent, y: Node, a: Node, b: Node) -> Sequence[Cotangent]:
    g = g.unless(apply("equal", y, 0))
    return g * (a / y), g * (b / y)


def _atan2(g: Cotangent, y: Node, a: Node, b: Node) -> Sequence[Cotangent]:
    radius = apply("hypot", a, b)
    g = g.unless(apply("equal", radius, 0))
    return g * (b / radius / radius), -g * (a / radius / radius)


def _logaddexp(g: Cotangent, y: Node, a: Node, b: Node) -> Sequence[Cotangent]:
    lead = apply("where", apply("logical_and", apply("equal", a, b), apply("isinf", a)), 0, a - b)
    return g * apply("expit", lead), g * apply("expit", -lead)


def _copysign(g: Cotangent, y: Node, a: Node, b: Node) -> Sequence[Cotangent | None]:
    flips = apply("logical_xor", a < 0, apply("signbit", b))
    return -g.where(flips) + g.unless(flips), None


def _extreme(g: Cotangent, y: Node, x: Node) -> Sequence[Cotangent]:
    """Equal elements share it."""
    is_extreme = apply("equal", x, y)
    share = g / make("sum", y.type, _ones_where(is_extreme, y), attr=y.attr)
    return [share.where(apply("logical_or", is_extreme, apply("isnan", y)))]


def _prod(g: Cotangent, y: Node, x: Node) -> Sequence[Cotangent]:
    """The product of the other elements. The zeros' own sum stands for one of them, to keep a second derivative."""
    is_zero = apply("equal", x, 0)
    factors, zeros = apply("where", is_zero, 1, x), apply("where", is_zero, x, 0)
    count = make("sum", y.type, _ones_where(is_zero, y), attr=y.attr) - _ones_where(is_zero, y)
    other_zero = apply("where", count < 2, make("sum", y.type, zeros, attr=y.attr) - zeros, 0)
    product = make("prod", y.type, factors, attr=y.attr)
    others = product / factors
    if stored_type(x) == x.type:  # the product may be out of range where that of the others is not, but its root is not
        root = make("prod", y.type, apply("copysign", apply("sqrt", abs(factors)), factors), attr=y.attr)
        is_normal = (abs(product) >= FORMATS[y.type].smallest) & (abs(product) < math.inf)
        others = apply("where", is_normal, others, root / factors * abs(root))
    has_overflowed = apply("isinf", others) & apply("isfinite", y)  # another zero still makes it 0
    return [g * apply("where", count < 1, others, apply("where", has_overflowed, 0, others) * other_zero)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("astype", "flush", "sum", "tangent"), lambda g, y, x: [g]),
    "negative": lambda g, y, x: [-g],
    "abs": lambda g, y, x: [-g.where(x < 0) + g.unless(x < 0)],
    "sqrt": lambda g, y, x: [g / (y + y)],
    "cbrt": lambda g, y, x: [g / (3 * y * y)],
    "exp": lambda g, y, x: [g * y],
    "exp2": lambda g, y, x: [g * (y * _LN2)],
    "expm1": lambda g, y, x: [g * apply("exp", x)],
    "log": lambda g, y, x: [g / x],
    "log2": lambda g, y, x: [g / x * (1 / _LN2)],
    "log10": lambda g, y, x: [g / x * (1 / _LN10)],
    "log1p": lambda g, y, x: [g / (1 + x)],
    "expit": lambda g, y, x: [g * _logistic_slope(x)],
    "tanh": lambda g, y, x: [g * (4 * _logistic_slope(x + x))],
    "sinh": lambda g, y, x: [g * apply("cosh", x)],
    "cosh": lambda g, y, x: [g * apply("sinh", x)],
    "asinh": lambda g, y, x: [g / apply("hypot", x, 1)],
    "acosh": lambda g, y, x: [g / (apply("sqrt", x - 1) * apply("sqrt", x + 1))],
    "atanh": lambda g, y, x: [g / ((1 - x) * (1 + x))],
    "sin": lambda g, y, x: [g * apply("cos", x)],
    "cos": lambda g, y, x: [-g * apply("sin", x)],
    "tan": lambda g, y, x: [g * apply("fma", y, y, 1)],
    "asin": lambda g, y, x: [g / apply("sqrt", (1 - x) * (1 + x))],
    "acos": lambda g, y, x: [-g / apply("sqrt", (1 - x) * (1 + x))],
    "atan": lambda g, y, x: [g / apply("fma", x, x, 1)],
    "erf": lambda g, y, x: [g * _erf_slope(x)],
    "erfc": lambda g, y, x: [-g * _erf_slope(x)],
    "ndtr": lambda g, y, x: [g * (apply("bell", x) * (1 / math.sqrt(2 * math.pi)))],
    "bell": _bell,
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g / b) * y),
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    "remainder": lambda g, y, a, b: (g, -g * apply("floor_divide", a, b)),
    "nextafter": lambda g, y, a, b: (g, None),
    "maximum": lambda g, y, a, b: _either(g, a < b, b),
    "minimum": lambda g, y, a, b: _either(g, a >= b, b),
    "where": _where,
    "pow": _pow,
    "hypot": _hypot,
    "atan2": _atan2,
    "logaddexp": _logaddexp,
    "copysign": _copysign,
    **dict.fromkeys(("max", "min", "max_of_numbers"), _extreme),
    "prod": _prod,
    "sum_of_squares": lambda g, y, x: [g * (x + x)],
    "shortcut": lambda g, y, ok, fast, general: (None, None, g),
    "with_differential": lambda g, y, value, differential: (None, g),
}
