"""AVX-512's instructions for the parts of a float. They take subnormals and special values at full speed."""

import math
from collections.abc import Callable

from actkit.approx.tools import at_most, equal, fma, over_smallest, where, with_sign_of
from actkit.backends.cpu.ir import Type, Value, Writer, i32, poison
from actkit.graph.node import Node, apply, make
from actkit.graph.operations import COARSE
from actkit.graph.types import FORMATS

_CURRENT_ROUNDING = i32(4)
# op: (intrinsic, arguments after the operands, arguments after the mask)
INSTRUCTIONS = {
    "scale": ("mask.scalef", [], [_CURRENT_ROUNDING]),
    "exponent": ("mask.getexp", [], [_CURRENT_ROUNDING]),
    "mantissa": ("mask.getmant", [i32(15)], [_CURRENT_ROUNDING]),
    "root_mantissa": ("mask.getmant", [i32(13)], [_CURRENT_ROUNDING]),  # over an even power of two, from 1/2 to 2
    "inverse_root": ("rsqrt14", [], []),  # good to 14 bits
}


def instruction(writer: Writer, op: str, *args: Value) -> Value:
    """Each takes exactly one register, and the float64 steps of a float32 loop fill two."""
    (element, total), (stem, before, after) = args[0].type, INSTRUCTIONS[op]
    lanes, kind = (16, "ps") if element == "float" else (8, "pd")
    type, every_lane, pieces = Type(element, lanes), Value(Type(f"i{lanes}"), "-1"), []
    for start in range(0, total, lanes):
        wanted = [lane if lane < total else None for lane in range(start, start + lanes)]
        operands = [*(writer.shuffle(arg, wanted) for arg in args), *before, poison(type), every_lane, *after]
        pieces.append(writer.call(type, f"llvm.x86.avx512.{stem}.{kind}.512", *operands))
    return writer.shuffle(writer.join(pieces), range(total))


def is_subnormal(writer: Writer, single: Value) -> Value:
    lanes = single.type.lanes
    return writer.call(Type("i1", lanes), f"llvm.x86.avx512.fpclass.ps.{lanes * 32}", single, i32(32))


def sqrt_for(node: Node) -> Callable[[Node], Node]:
    """The fastest way to a square root. Each gives the result the same bits as the plain instruction."""
    (x,) = node.args
    if node.attr == COARSE and x.op == "convert" and x.args[0].type == "float16":
        return _sqrt_of_float16
    return _sqrt_by_divider if node.type == "float32" else _sqrt_by_iteration


def _sqrt_by_iteration(x: Node) -> Node:
    """Goldschmidt's iteration brings the root g and h = 1/(2g) to full precision, and the exact residual rounds g."""
    m = apply("root_mantissa", x)
    g, h = _roots(m, apply("inverse_root", m), 2)
    exponent = at_most(apply("exponent", x), 4096)  # scaling by infinity would turn the NaN of -inf into a number
    return with_sign_of(x, apply("scale", fma(fma(-g, g, m), h, g), fma(exponent, 0.5, 0.5)))  # it floors the power


def _sqrt_by_divider(x: Node) -> Node:
    """The instruction, kept from the subnormals that would stall it."""
    subnormal = make("subnormal", "bool", x)
    root = apply("plain_sqrt", apply("rarely", subnormal, over_smallest(x), x))
    return apply("rarely", subnormal, root * FORMATS[x.type].smallest ** 0.5, root)


def _sqrt_of_float16(x: Node) -> Node:
    """Rounds to the same float16 as the true root, for every float16 x."""
    return where(equal(x, math.inf), x, _roots(x, apply("inverse_root", x + 2.0**-100), 1)[0])


def _roots(x: Node, estimate: Node, steps: int) -> tuple[Node, Node]:
    g, h = x * estimate, estimate * 0.5
    for _ in range(steps):
        error = fma(-g, h, 0.5)
        g, h = fma(g, error, g), fma(h, error, h)
    return g, h
