"""What the expansions share: the target, the registry, and short ways to build nodes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from actkit.ir import types
from actkit.ir.node import Node, apply, constant, make
from actkit.ir.types import FORMATS
from actkit.lower.math.coefficients import COEFFICIENTS


class Target(NamedTuple):
    """What a backend prints itself, beyond the primitives.

    `native` may hold:

    - "fma", and the roundings "floor", "ceil", "trunc" and "round".
    - "float16" and "bfloat16": `convert` between that type and float32.
    - "scale": p * 2**n, rounded once, for any whole float n.
    - "exponent": floor(log2|x|) as a float.
    - "mantissa": x divided by the power of two that brings it between 3/4 and 3/2. It is 1 for 0 and infinity, and NaN
      for a negative x.
    - "pick": of the 32 float32 numbers in `attr`, the one that an int32's lowest five bits choose. It comes with
      the three above, and with "mantissa_from_one", which lies from 1 to 2.
    - "normal_to_bfloat16": the int16 bits of a float32 rounded to bfloat16, unless the test "subnormal" is true of it.
    - "flush": float32 arithmetic takes and gives 0 in place of a subnormal number.
    - "fast_subnormals": they take no longer than other numbers.
    - "costly_branches": a `rarely` that is taken costs far more than its slow side, so it must really be rare.
    - "ex2", "lg2" and "rcp": a GPU's approximate 2**x, log2(x) and 1/x, in float32.
    - the name of any other operation that has an expansion, which `expand` then leaves as it is.
    """

    native: frozenset[str]
    coarse: bool = False  # the value being expanded needs only the precision of a 16-bit result
    digits: int | None = None  # the magnitudes in the integer division being expanded have at most this many bits

    def flushes(self, x: Node) -> bool:
        return "flush" in self.native and x.type == "float32"


OFTEN = "often"  # as the `attr` of a `rarely`: its slow side is worth registers, as some calls always take it
_NUDGE_MARGIN = 8  # a nudge's square is 64 times the smallest normal number, so a 64th of it is still normal

_Expansion = TypeVar("_Expansion", bound=Callable[..., Node | None])
EXPANSIONS: dict[str, Callable[..., Node | None]] = {}


def expansion(function: _Expansion) -> _Expansion:
    """Register the expansion of the operation of the same name. One that returns None leaves its node as it is."""
    EXPANSIONS[function.__name__.rstrip("_")] = function
    return function


def where(condition: Node, a: Node | float, b: Node | float) -> Node:
    return apply("where", condition, a, b)


def skippable(target: Target, condition: Node, a: Node, b: Node, often: bool = False) -> Node:
    """`where`, for an `a` that many calls never need, although others need it throughout."""
    if "costly_branches" in target.native:
        return where(condition, a, b)
    return make("rarely", a.type, condition, a, b, attr=OFTEN if often else None)


def fma(a: Node | float, b: Node | float, c: Node | float) -> Node:
    return apply("fma", a, b, c)


def equal(a: Node, b: Node | float) -> Node:
    return apply("equal", a, b)


def at_most(x: Node, limit: float) -> Node:
    return apply("minimum", x, limit)


def at_least(x: Node, limit: float) -> Node:
    return apply("maximum", x, limit)


def bounded(x: Node, low: float, high: float) -> Node:
    """x itself, with a range that the caller knows and its steps do not show."""
    return make("bounded", x.type, x, attr=(low, high))


def convert(x: Node, type: str) -> Node:
    return x if x.type == type else make("convert", type, x)


def bits(x: Node) -> Node:
    return make("bitcast", f"int{types.BITS[x.type]}", x)


def from_bits(x: Node, type: str | None = None) -> Node:
    return make("bitcast", type or f"float{types.BITS[x.type]}", x)


def bits_of(value: float, like: Node) -> Node:
    return bits(constant(value, like.type))


def with_sign_of(x: Node, magnitude: Node) -> Node:
    """`magnitude`, negated where x has its sign bit set."""
    return from_bits(bits(magnitude) ^ (bits(x) & bits_of(-0.0, x)))


def power_of_two(n: Node, shift: int = 0) -> Node:
    """2**(n + shift) for a whole float n. The result must be a normal number."""
    format = FORMATS[n.type]
    return from_bits(bits(n + (format.magic + format.bias + shift)) << format.fraction)


def may_be_subnormal(x: Node) -> bool:
    """False if x was flushed, or converted from float16 or an integer, perhaps with a sign change or clamp since."""
    while x.op in ("abs", "negative", "bounded") or (x.op in ("minimum", "maximum") and x.args[1].op == "constant"):
        x = x.args[0]
    return x.op != "flush" and (x.op != "astype" or x.args[0].type in ("bfloat16", "float32", "float64"))


def nudged(target: Target, x: Node, direction: int = 1) -> Node:
    """x plus a tiny offset, so that a polynomial in a tiny x does not multiply subnormal numbers.

    Some CPUs take a hundred times longer to multiply those, but add them at full speed. Rounding absorbs the offset
    unless x is so small that its square is negligible beside it.
    """
    offset = _NUDGE_MARGIN * math.sqrt(FORMATS[x.type].smallest)
    return x + direction * offset if may_be_subnormal(x) and "fast_subnormals" not in target.native else x


def with_nudge_undone(target: Target, x: Node, result: Node, bound: str) -> Node:
    """`result`, of a function that is x for a tiny x, and has x as a "lower" or "upper" bound. 0 keeps its sign."""
    lesser, greater = (result, x) if bound == "lower" else (x, result)
    return where(lesser <= greater if "fast_subnormals" in target.native else lesser < greater, x, result)


def library(name: str, *args: Node) -> Node:
    return make("library", args[0].type, *args, attr=name)


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """By Horner's rule. The constant term comes first."""
    value = constant(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        value = fma(value, x, coefficient)
    return value


def pick(index: Node, table: str) -> Node:
    """The entry of one of ci/fit.py's tables that the lowest five bits choose."""
    return make("pick", "float32", index, attr=COEFFICIENTS[table, "float32"])


def over_smallest(x: Node) -> Node:
    """A positive subnormal x divided by the smallest normal number, without a slow subnormal multiplication.

    Giving x the exponent bits of 1.0 makes the float 1 + x/smallest.
    """
    return from_bits(bits(x) | bits_of(1, x)) - 1


def halves(x: Node) -> tuple[Node, Node]:
    """x as the sum of a high and a low part, each with half its digits (Veltkamp's split). Their products are exact."""
    scaled = x * (2.0 ** (FORMATS[x.type].fraction // 2 + 1) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def rational(x: Node, fit: str) -> Node:
    """The ratio of the two polynomials that ci/fit.py made for `fit`."""
    return apply("divide_in_range", *rational_parts(x, fit))


def rational_parts(x: Node, fit: str) -> tuple[Node, Node]:
    return polynomial(x, COEFFICIENTS[f"{fit}_above", x.type]), polynomial(x, COEFFICIENTS[f"{fit}_below", x.type])
