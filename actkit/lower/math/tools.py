"""What the decompositions share: their registry, and short ways to build nodes."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from actkit.ir import ops, types
from actkit.ir.node import OPS, Node, Op, constant, make
from actkit.ir.ops import fma, where
from actkit.ir.ranges import Range
from actkit.ir.types import DType
from actkit.lower.math.coefficients import COEFFICIENTS
from actkit.lower.target import Target

_NUDGE_MARGIN = 8  # a nudge's square is 64 times the smallest normal number, so a 64th of it is still normal

_Decomposition = TypeVar("_Decomposition", bound=Callable[..., Node | None])
DECOMPOSITIONS: dict[Op, Callable[..., Node | None]] = {}


def decomposition(function: _Decomposition) -> _Decomposition:
    """Register the decomposition of the operation of the same name. One that returns None leaves its node as it is."""
    DECOMPOSITIONS[OPS[function.__name__.rstrip("_")]] = function
    return function


def skippable(target: Target, condition: Node, a: Node, b: Node, often: bool = False) -> Node:
    """`where`, for an `a` that many calls never need, although others need it throughout."""
    if target.costly_branches:
        return where(condition, a, b)
    return make(ops.unlikely, a.type, condition, a, b, attr=often or None)


def clip(x: Node, low: float, high: float) -> Node:
    return ops.minimum(ops.maximum(x, low), high)


def bounded(x: Node, low: float, high: float) -> Node:
    """x itself, with a range that the caller knows and its operations do not show."""
    return make(ops.bounded, x.type, x, attr=Range(low, high))


def convert(x: Node, type: DType) -> Node:
    return x if x.type == type else make(ops.convert, type, x)


def bits(x: Node) -> Node:
    return make(ops.bitcast, types.signed(x.type.bits), x)


def from_bits(x: Node, type: DType | None = None) -> Node:
    return make(ops.bitcast, type or types.BY_NAME[f"float{x.type.bits}"], x)


def bits_of(value: float, like: Node) -> Node:
    return bits(constant(value, like.type))


def with_sign_of(x: Node, magnitude: Node) -> Node:
    """`magnitude`, negated where x has its sign bit set."""
    return from_bits(bits(magnitude) ^ (bits(x) & bits_of(-0.0, x)))


def power_of_two(n: Node, shift: int = 0) -> Node:
    """2**(n + shift) for a whole float n. The result must be a normal number."""
    format = n.type.finfo
    if not shift and n.op is ops.subtract and n.args[1] is constant(format.magic + format.bias, n.type):
        return from_bits(bits(n.args[0]) << format.fraction)  # `nearest_exponent` has made this sum already
    return from_bits(bits(n + (format.magic + format.bias + shift)) << format.fraction)


def may_be_subnormal(x: Node) -> bool:
    """False if x was flushed, or converted from float16 or an integer, perhaps with a sign change or clamp since."""
    while x.op in (ops.abs, ops.negative, ops.bounded) or (
        x.op in (ops.minimum, ops.maximum) and x.args[1].op is ops.constant
    ):
        x = x.args[0]
    return x.op is not ops.flush and (
        x.op is not ops.astype or x.args[0].type in (types.bfloat16, types.float32, types.float64)
    )


def nudged(target: Target, x: Node, direction: int = 1) -> Node:
    """x plus a tiny offset, so that a polynomial in a tiny x does not multiply subnormal numbers.

    Some CPUs take a hundred times longer to multiply those, but add them at full speed. Rounding absorbs the offset
    unless x is so small that its square is negligible beside it.
    """
    offset = _NUDGE_MARGIN * math.sqrt(x.type.finfo.smallest)
    return x + direction * offset if may_be_subnormal(x) and not target.fast_subnormals else x


def with_nudge_undone(x: Node, result: Node, bound: str) -> Node:
    """`result`, of a function that is x for a tiny x, and has x as a "lower" or "upper" bound. 0 keeps its sign."""
    lesser, greater = (result, x) if bound == "lower" else (x, result)
    return where(greater < lesser, result, x)


def libm(name: str, *args: Node) -> Node:
    return make(ops.libm, args[0].type, *args, attr=name)


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """By Horner's rule. The constant term comes first."""
    value = constant(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        value = fma(value, x, coefficient)
    return value


def permute(index: Node, table: str) -> Node:
    """The entry of one of ci/fit.py's tables that the lowest five bits choose."""
    return make(ops.permute, types.float32, index, attr=COEFFICIENTS[table, types.float32])


def over_smallest(x: Node) -> Node:
    """A positive subnormal x divided by the smallest normal number, without a slow subnormal multiplication.

    Giving x the exponent bits of 1.0 makes the float 1 + x/smallest.
    """
    return from_bits(bits(x) | bits_of(1, x)) - 1


def veltkamp_split(x: Node) -> tuple[Node, Node]:
    """x as the sum of a high and a low part, each with half its digits. Their products are exact."""
    scaled = x * (2.0 ** (x.type.finfo.fraction // 2 + 1) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def rational(x: Node, fit: str) -> Node:
    """The ratio of the two polynomials that ci/fit.py made for `fit`."""
    return ops.divide_in_range(*rational_parts(x, fit))


def rational_parts(x: Node, fit: str) -> tuple[Node, Node]:
    return polynomial(x, COEFFICIENTS[f"{fit}_above", x.type]), polynomial(x, COEFFICIENTS[f"{fit}_below", x.type])
