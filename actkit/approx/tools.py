"""What the expansions share: the target, the registry, and short ways to build nodes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from actkit.approx.coefficients import COEFFICIENTS
from actkit.graph import types
from actkit.graph.node import Node, apply, constant, make
from actkit.graph.types import FORMATS


class Target(NamedTuple):
    """What a backend prints itself, beyond the primitives.

    `native` may hold "fma"; "scale", which is p * 2**n rounded once for any whole float n; the roundings "floor",
    "ceil", "trunc" and "round"; "float16" and "bfloat16", for `convert` between that type and float32; "exponent",
    which is floor(log2|x|) as a float; and "mantissa", which is x over the power of two that brings it from 3/4 to
    3/2, with 1 for 0 and infinity, and NaN for a negative x.
    """

    native: frozenset[str]
    coarse: bool = False  # the value being expanded needs only the precision of a 16-bit result


_Expansion = TypeVar("_Expansion", bound=Callable[..., Node | None])
EXPANSIONS: dict[str, Callable[..., Node | None]] = {}


def expansion(function: _Expansion) -> _Expansion:
    """Register the expansion of the operation of the same name. One that returns None leaves its node as it is."""
    EXPANSIONS[function.__name__.rstrip("_")] = function
    return function


def where(condition: Node, a: Node | float, b: Node | float) -> Node:
    return apply("where", condition, a, b)


def fma(a: Node | float, b: Node | float, c: Node | float) -> Node:
    return apply("fma", a, b, c)


def equal(a: Node, b: Node | float) -> Node:
    return apply("equal", a, b)


def at_most(x: Node, limit: float) -> Node:
    return apply("minimum", x, limit)


def at_least(x: Node, limit: float) -> Node:
    return apply("maximum", x, limit)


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
    """2**(n + shift) for a whole float n, where that is normal."""
    format = FORMATS[n.type]
    return from_bits(bits(n + (format.magic + format.bias + shift)) << format.fraction)


def may_be_subnormal(x: Node) -> bool:
    while x.op in ("abs", "negative") or (x.op in ("minimum", "maximum") and x.args[1].op == "constant"):
        x = x.args[0]
    return x.op != "flush" and (x.op != "astype" or x.args[0].type in ("bfloat16", "float32", "float64"))


def nudged(x: Node, direction: int = 1) -> Node:
    """x, changed only where its square is negligible, so that this square is normal or zero.

    Some CPUs take a hundred times longer to multiply subnormal numbers, but add them at full speed.
    """
    return x + direction * 2.0 ** -(FORMATS[x.type].bias // 2 - 3) if may_be_subnormal(x) else x


def library(name: str, *args: Node) -> Node:
    return make("library", args[0].type, *args, attr=name)


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """By Horner's rule. The constant term comes first."""
    value = constant(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        value = fma(value, x, coefficient)
    return value


def over_smallest(x: Node) -> Node:
    """A positive subnormal over the smallest normal number, without the multiplication that would stall.

    Under the exponent of 1, its bits spell 1 plus that.
    """
    return from_bits(bits(x) | bits_of(1, x)) - 1


def halves(x: Node) -> tuple[Node, Node]:
    """x as the sum of its first and its last digits. The product of two such halves is exact."""
    scaled = x * (2.0 ** (FORMATS[x.type].fraction // 2 + 1) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def rational(x: Node, fit: str) -> Node:
    return polynomial(x, COEFFICIENTS[f"{fit}_above", x.type]) / polynomial(x, COEFFICIENTS[f"{fit}_below", x.type])
