"""The ops of a lowered graph as CUDA C: `ops.PRIMITIVES`, and those that `TARGET` has as native."""

import math
from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence
from functools import cache, reduce
from importlib.resources import files
from operator import or_

import numpy as np

from actkit.ir import ops, types
from actkit.ir.node import Node, Op, constant, walk
from actkit.ir.rewrite import rewrite
from actkit.ir.types import DType
from actkit.lower import pipeline
from actkit.lower.target import Reciprocals, Target

Outputs = tuple[Node, ...]
Names = ChainMap[Node, str]  # a variable or a literal for each node, in nested scopes

OPTIONS = ("--fmad=false",)  # only the graph's own fma may fuse, or the bits would not be the CPU's

# The storage types are only ever converted, so they travel as their bits.
C_TYPES = {
    types.bool_: "bool",
    types.int8: "signed char",
    types.int16: "short",
    types.int32: "int",
    types.int64: "long long",
    types.uint8: "unsigned char",
    types.uint16: "unsigned short",
    types.uint32: "unsigned",
    types.uint64: "unsigned long long",
    types.float16: "unsigned short",
    types.bfloat16: "unsigned short",
    **dict.fromkeys(types.SMALL_TYPES, "unsigned char"),
    types.float32: "float",
    types.float64: "double",
}

# {T} is the result's type, and {f} the math library's suffix for it.
_EXPRESSIONS: dict[Op, str] = {
    ops.add: "{0} + {1}",
    ops.subtract: "{0} - {1}",
    ops.multiply: "{0} * {1}",
    ops.divide: "{0} / {1}",
    ops.quotient: "{0} / {1}",
    ops.negative: "-{0}",
    ops.abs: "fabs{f}({0})",
    ops.fma: "fma{f}({0}, {1}, {2})",
    **{op: op.name + "{f}({0})" for op in (ops.sqrt, ops.floor, ops.ceil, ops.trunc)},
    ops.round: "rint{f}({0})",
    **{op: op.name + "({0})" for op in (ops.ex2, ops.lg2, ops.rcp)},  # of common.cuh
    **dict.fromkeys((ops.flush, ops.bounded, ops.broadcast), "{0}"),
    ops.less: "{0} < {1}",
    ops.less_equal: "{0} <= {1}",
    ops.equal: "{0} == {1}",
    ops.not_equal: "{0} != {1}",
    ops.where: "{0} ? {1} : {2}",
    ops.bitwise_and: "{0} & {1}",
    ops.bitwise_or: "{0} | {1}",
    ops.bitwise_xor: "{0} ^ {1}",
    ops.bitwise_left_shift: "{0} << {1}",
    ops.bitwise_right_shift: "{0} >> {1}",
    ops.look_up: "global<{T}>({0} + {1} * sizeof({T}))",
    ops.convert: "({T}){0}",
    ops.bitcast: "bit_cast<{T}>({0})",
}
# CuPy always compiles with -ftz=true, so `flush` is native.
TARGET = Target(
    frozenset(_EXPRESSIONS) - ops.PRIMITIVES, frozenset(types.HALVES), fast_subnormals=True, costly_branches=True
)
_WRAPPING = {ops.add, ops.subtract, ops.multiply, ops.negative, ops.bitwise_left_shift}
_HALF_CONVERSIONS = {
    (types.float16, types.float32): "__half2float(__ushort_as_half({0}))",
    (types.float32, types.float16): "__half_as_ushort(__float2half_rn({0}))",
    (types.bfloat16, types.float32): "from_bfloat16({0})",
    (types.float32, types.bfloat16): "bit_cast<unsigned short>(__float2bfloat16_rn({0}))",
}
_HEADERS = {types.float16: "cuda_fp16.h", types.bfloat16: "cuda_bf16.h"}


def lowered(
    outputs: Sequence[Node], invariant: Collection[Node] | None = None, hides_a_division: bool = True
) -> Outputs:
    """In the operations that are printed here. `invariant` has the inputs that are the same for a thread's elements."""
    if invariant is None:
        return pipeline.for_loop(outputs, TARGET)
    reciprocals = Reciprocals.IF_UNTESTED if hides_a_division else Reciprocals.ALWAYS
    return pipeline.for_loop(outputs, TARGET, invariant, reciprocals)


def preamble(outputs: Sequence[Node], index_type: DType, *helpers: str) -> str:
    """All that comes before a kernel. `helpers` name further files beside this one."""
    used = {node.type for node in walk(outputs)}
    includes = [f"#include <{header}>" for type, header in _HEADERS.items() if type in used]
    return "\n".join([*includes, f"typedef {C_TYPES[index_type]} Index;", *map(_text_of, ("common.cuh", *helpers))])


@cache
def _text_of(file: str) -> str:
    return files(__package__).joinpath(file).read_text("utf-8")


def function(inputs: Sequence[Node], outputs: Outputs) -> str:
    """Defines `formula(inputs..., outputs...)` of one element, which takes its outputs by reference."""
    return "\n".join(block(f"INLINE void formula({_parameters(inputs, outputs)})", _body(inputs, outputs)))


def unbranched_function(inputs: Sequence[Node], outputs: Outputs) -> str:
    """Defines `unbranched`, with the same parameters. It leaves out the slow sides, and returns whether it needed one.

    A thread can then take one branch for all its elements, where `formula` takes one for each unlikely case of each.
    """
    done: dict[Node, Node] = {}
    fast = rewrite(outputs, lambda _, node: node.args[2] if node.op is ops.unlikely else None, done)
    on_fast_sides = walk(outputs, args=outside_branches)
    conditions = dict.fromkeys(done[node.args[0]] for node in on_fast_sides if node.op is ops.unlikely)
    needs_slow = reduce(or_, conditions) if conditions else constant(False, types.bool_)
    lines = [f"bool y{len(outputs)};", *_body(inputs, (*fast, needs_slow)), f"return y{len(outputs)};"]
    return "\n".join(block(f"INLINE bool unbranched({_parameters(inputs, outputs)})", lines))


def _parameters(inputs: Sequence[Node], outputs: Outputs) -> str:
    given = [f"{C_TYPES[node.type]} x{node.index}" for node in inputs]
    return ", ".join([*given, *(f"{C_TYPES[node.type]}& y{number}" for number, node in enumerate(outputs))])


def _body(inputs: Sequence[Node], outputs: Outputs) -> list[str]:
    names, numbers = ChainMap({node: f"x{node.index}" for node in inputs}), numbered(outputs)
    return [*statements(outputs, names, numbers), *(f"y{at} = {names[node]};" for at, node in enumerate(outputs))]


def block(opening: str, lines: Iterable[str]) -> list[str]:
    return [f"{opening} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def unrolled(variable: str, count: int, lines: Iterable[str]) -> list[str]:
    return ["#pragma unroll", *block(f"for (int {variable} = 0; {variable} < {count}; ++{variable})", lines)]


def numbered(outputs: Outputs) -> dict[Node, int]:
    return {node: number for number, node in enumerate(walk(outputs))}


def statements(roots: Iterable[Node], names: Names, numbers: dict[Node, int]) -> list[str]:
    """Those that compute the roots from the nodes which have `names`. Each new value is added to those."""
    lines = []
    for node in walk(roots, names, outside_branches):
        name = names[node] = literal(node.value, node.type) if node.op is ops.constant else f"v{numbers[node]}"
        if node.op is ops.unlikely:
            condition, slow, fast = node.args
            inside = names.new_child()
            lines.append(f"{C_TYPES[node.type]} {name} = {names[fast]};")
            slow_side = [*statements([slow], inside, numbers), f"{name} = {inside[slow]};"]
            lines += block(f"if ({names[condition]})", slow_side)
        elif node.op is not ops.constant:
            lines.append(f"const {C_TYPES[node.type]} {name} = {_expression(node, [names[arg] for arg in node.args])};")
    return lines


def outside_branches(node: Node) -> Sequence[Node]:
    return node.args[::2] if node.op is ops.unlikely else node.args


def _expression(node: Node, args: list[str]) -> str:
    suffix = "f" * (node.type is types.float32)
    if node.op is ops.libm:
        return f"{node.attr}{suffix}({', '.join(args)})"
    if node.op is ops.where and (clamp := _as_clamp(*node.args)):
        return f"{clamp}({args[1]}, {args[2]})"
    if node.op in _WRAPPING and node.type.is_integer:
        args = [f"({C_TYPES[wrapping_type(node.type)]}){arg}" for arg in args]
    conversion = node.op is ops.convert and _HALF_CONVERSIONS.get((node.args[0].type, node.type))
    return (conversion or _EXPRESSIONS[node.op]).format(*args, T=C_TYPES[node.type], f=suffix)


def wrapping_type(type: DType) -> DType:
    """The one to compute an integer type's sums and products in. C lets only unsigned integers wrap."""
    return types.uint64 if type.bits == 64 else types.uint32


def _as_clamp(condition: Node, limit: Node, x: Node) -> str | None:
    """The one instruction that does this compare and select. A limit of 0 has none, as -0.0 would lose its sign."""
    if condition.op is ops.less and limit.op is ops.constant and limit.type is types.float32 and abs(limit.value) > 0:
        return {(x, limit): "greater_of", (limit, x): "lesser_of"}.get((condition.args[0], condition.args[1]))
    return None


def literal(value: float, type: DType) -> str:
    if not type.is_float:
        return f"({C_TYPES[type]}){value % 2**64}ull" if abs(value) >= 2**31 else f"({C_TYPES[type]}){value}"
    if type.is_half or not math.isfinite(value):  # NVRTC has no INFINITY or NAN
        bits = types.unsigned(type.bits)
        wide = types.float32 if type is types.bfloat16 else type  # NumPy has no bfloat16 without ml_dtypes
        word = int(np.array(value, wide).view(types.unsigned(wide.bits))) >> wide.bits - type.bits
        return f"bit_cast<{C_TYPES[type]}>(({C_TYPES[bits]}){word:#x})"
    text = f"{value:.8e}f" if type is types.float32 else repr(value)
    return f"({text})" if text.startswith("-") else text
