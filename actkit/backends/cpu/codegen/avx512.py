"""AVX-512's own instructions. Those for the parts of a float take subnormals and special values at full speed."""

import math
from collections.abc import Callable

import numpy as np

from actkit.backends.cpu.codegen.builder import Type, Value, Writer, i32, integers, poison
from actkit.ir import ops, types
from actkit.ir.node import Node, Op, Precision
from actkit.ir.ops import equal, fma, minimum, where
from actkit.lower.math.tools import over_smallest, with_sign_of

_CURRENT_ROUNDING, _SUBNORMAL_CLASS = i32(4), i32(32)
_ROOT_MANTISSA = Op("root_mantissa", "f->f")  # x over an even power of two, from 1/2 to 2
_INVERSE_ROOT = Op("inverse_root", "f->f")  # good to 14 bits
PLAIN_SQRT = Op("plain_sqrt", "f->f")  # the instruction, where `ops.sqrt` would be replaced by `sqrt_for`

# op: (intrinsic, arguments after the operands, arguments after the mask)
_PARTS = {
    ops.scale: ("mask.scalef", [], [_CURRENT_ROUNDING]),
    ops.exponent: ("mask.getexp", [], [_CURRENT_ROUNDING]),
    ops.mantissa: ("mask.getmant", [i32(15)], [_CURRENT_ROUNDING]),
    _ROOT_MANTISSA: ("mask.getmant", [i32(13)], [_CURRENT_ROUNDING]),
    ops.mantissa_from_one: ("mask.getmant", [i32(4)], [_CURRENT_ROUNDING]),
    _INVERSE_ROOT: ("rsqrt14", [], []),
}
OPERATIONS = (*_PARTS, ops.is_subnormal, ops.permute, ops.normal_to_bfloat16)


def instruction(writer: Writer, node: Node, *args: Value) -> Value:
    """Each takes exactly one register, and the float64 ops of a float32 loop fill two."""
    total, lanes, pieces = args[0].type.lanes, 64 // args[0].type.element_bytes, []
    for start in range(0, total, lanes):
        wanted = [lane if lane < total else None for lane in range(start, start + lanes)]
        pieces.append(_on_one_register(writer, node, *(writer.shuffle(arg, wanted) for arg in args)))
    return writer.shuffle(writer.join(pieces), range(total))


def _on_one_register(writer: Writer, node: Node, *args: Value) -> Value:
    type = args[0].type
    match node.op:
        case ops.is_subnormal:
            return writer.call(Type("i1", type.lanes), "llvm.x86.avx512.fpclass.ps.512", *args, _SUBNORMAL_CLASS)
        case ops.permute:
            words = np.array(node.attr, np.float32).view(np.int32).reshape(2, -1).tolist()
            low, high = (writer.cast("bitcast", integers("i32", half), Type("float", type.lanes)) for half in words)
            return writer.call(low.type, "llvm.x86.avx512.vpermi2var.ps.512", low, *args, high)
        case ops.normal_to_bfloat16:
            halves = writer.call(Type("bfloat", type.lanes), "llvm.x86.avx512bf16.cvtneps2bf16.512", *args)
            return writer.cast("bitcast", halves, Type("i16", type.lanes))
    (stem, before, after), kind = _PARTS[node.op], "ps" if type.element == "float" else "pd"
    operands = [*args, *before, poison(type), Value(Type(f"i{type.lanes}"), "-1"), *after]
    return writer.call(type, f"llvm.x86.avx512.{stem}.{kind}.512", *operands)


def sqrt_for(node: Node) -> Callable[[Node], Node]:
    """A faster way to a square root, with the same bits as the plain instruction."""
    (x,) = node.args
    if node.precision is Precision.REDUCED and x.op is ops.convert and x.args[0].type is types.float16:
        return _sqrt_of_float16
    return _sqrt_by_divider if node.type is types.float32 else _sqrt_by_iteration


def _sqrt_by_iteration(x: Node) -> Node:
    """Goldschmidt's iteration brings the root g and h = 1/(2g) to full precision, and the exact residual rounds g."""
    m = _ROOT_MANTISSA(x)
    g, h = _roots(m, _INVERSE_ROOT(m), 2)
    exponent = minimum(ops.exponent(x), 4096)  # scaling by infinity would turn the NaN of -inf into a number
    return with_sign_of(x, ops.scale(fma(fma(-g, g, m), h, g), fma(exponent, 0.5, 0.5)))  # it floors the power


def _sqrt_by_divider(x: Node) -> Node:
    """The instruction, kept from the subnormals that would stall it."""
    subnormal = ops.is_subnormal(x)
    root = PLAIN_SQRT(ops.unlikely(subnormal, over_smallest(x), x))
    return ops.unlikely(subnormal, root * x.type.finfo.smallest**0.5, root)


def _sqrt_of_float16(x: Node) -> Node:
    """Rounds to the same float16 as the true root, for every float16 x."""
    return where(equal(x, math.inf), x, _roots(x, _INVERSE_ROOT(x + 2.0**-100), 1)[0])


def _roots(x: Node, estimate: Node, iterations: int) -> tuple[Node, Node]:
    g, h = x * estimate, estimate * 0.5
    for _ in range(iterations):
        error = fma(-g, h, 0.5)
        g, h = fma(g, error, g), fma(h, error, h)
    return g, h
