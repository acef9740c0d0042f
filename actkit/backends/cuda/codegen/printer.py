"""Print the steps of a graph as CUDA C."""

import math
from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence
from functools import cache, reduce
from importlib.resources import files
from operator import or_

import numpy as np

from actkit.ir import types
from actkit.ir.node import Node, constant, rewrite, walk
from actkit.lower.division import by_reciprocals
from actkit.lower.math import Target, expand, hardware

Outputs = tuple[Node, ...]
Names = ChainMap[Node, str]  # a variable or a literal for each node, in nested scopes

_INSTRUCTIONS = ("fma", "floor", "ceil", "trunc", "round", "quotient", "ex2", "lg2", "rcp", *types.HALVES)
# CuPy always compiles with -ftz=true.
_TARGET = Target(frozenset({*_INSTRUCTIONS, "flush", "fast_subnormals", "costly_branches"}))
OPTIONS = ("--fmad=false",)  # only the graph's own fma may fuse, or the bits would not be the CPU's

# The 16-bit floats are only ever converted, so they travel as their bits.
C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float16": "unsigned short",
    "bfloat16": "unsigned short",
    "float32": "float",
    "float64": "double",
}

# {T} is the result's type, and {f} the math library's suffix for it.
_PRIMITIVES = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "quotient": "{0} / {1}",
    "negative": "-{0}",
    "abs": "fabs{f}({0})",
    "sqrt": "sqrt{f}({0})",
    "fma": "fma{f}({0}, {1}, {2})",
    "floor": "floor{f}({0})",
    "ceil": "ceil{f}({0})",
    "trunc": "trunc{f}({0})",
    "round": "rint{f}({0})",
    "flush": "{0}",
    "ex2": "ex2({0})",
    "lg2": "lg2({0})",
    "rcp": "rcp({0})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "where": "{0} ? {1} : {2}",
    "bounded": "{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
    "look_up": "global<{T}>({0} + {1} * sizeof({T}))",
    "convert": "({T}){0}",
    "bitcast": "bit_cast<{T}>({0})",
}
_WRAPPING = {"add", "subtract", "multiply", "negative", "shift_left"}
_HALF_CONVERSIONS = {
    ("float16", "float32"): "__half2float(__ushort_as_half({0}))",
    ("float32", "float16"): "__half_as_ushort(__float2half_rn({0}))",
    ("bfloat16", "float32"): "from_bfloat16({0})",
    ("float32", "bfloat16"): "bit_cast<unsigned short>(__float2bfloat16_rn({0}))",
}
_HEADERS = {"float16": "cuda_fp16.h", "bfloat16": "cuda_bf16.h"}


def lowered(
    outputs: Sequence[Node], invariant_inputs: Collection[Node] | None = None, only_untested: bool = True
) -> Outputs:
    """In the primitives that are printed here. With `invariant_inputs`, see `division.by_reciprocals`."""
    outputs = hardware.marked(outputs)
    if invariant_inputs is not None:
        outputs = by_reciprocals(outputs, invariant_inputs, only_untested)
    return expand(outputs, _TARGET)


def preamble(outputs: Sequence[Node], index_type: str, *helpers: str) -> str:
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

    A thread can then take one branch for all its elements, where `formula` takes one for each rare case of each.
    """
    done: dict[Node, Node] = {}
    fast = rewrite(outputs, done, lambda node: node.args[2] if node.op == "rarely" else None)
    on_fast_sides = walk(outputs, args=outside_branches)
    conditions = dict.fromkeys(done[node.args[0]] for node in on_fast_sides if node.op == "rarely")
    needs_slow = reduce(or_, conditions) if conditions else constant(False, "bool")
    lines = [f"bool y{len(outputs)};", *_body(inputs, (*fast, needs_slow)), f"return y{len(outputs)};"]
    return "\n".join(block(f"INLINE bool unbranched({_parameters(inputs, outputs)})", lines))


def _parameters(inputs: Sequence[Node], outputs: Outputs) -> str:
    given = [f"{C_TYPES[node.type]} x{node.attr}" for node in inputs]
    return ", ".join([*given, *(f"{C_TYPES[node.type]}& y{number}" for number, node in enumerate(outputs))])


def _body(inputs: Sequence[Node], outputs: Outputs) -> list[str]:
    names, numbers = ChainMap({node: f"x{node.attr}" for node in inputs}), numbered(outputs)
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
        name = names[node] = literal(node.attr, node.type) if node.op == "constant" else f"v{numbers[node]}"
        if node.op == "rarely":
            condition, slow, fast = node.args
            inside = names.new_child()
            lines.append(f"{C_TYPES[node.type]} {name} = {names[fast]};")
            lines += block(
                f"if ({names[condition]})", [*statements([slow], inside, numbers), f"{name} = {inside[slow]};"]
            )
        elif node.op != "constant":
            lines.append(f"const {C_TYPES[node.type]} {name} = {_expression(node, [names[arg] for arg in node.args])};")
    return lines


def outside_branches(node: Node) -> Sequence[Node]:
    return node.args[::2] if node.op == "rarely" else node.args


def _expression(node: Node, args: list[str]) -> str:
    suffix = "f" * (node.type == "float32")
    if node.op == "library":
        return f"{node.attr}{suffix}({', '.join(args)})"
    if node.op == "where" and (clamp := _as_clamp(*node.args)):
        return f"{clamp}({args[1]}, {args[2]})"
    if node.op in _WRAPPING and node.type in types.INTEGERS:
        args = [f"({C_TYPES[wrapping_type(node.type)]}){arg}" for arg in args]
    conversion = node.op == "convert" and _HALF_CONVERSIONS.get((node.args[0].type, node.type))
    return (conversion or _PRIMITIVES[node.op]).format(*args, T=C_TYPES[node.type], f=suffix)


def wrapping_type(type: str) -> str:
    """The one to compute an integer type's sums and products in. C lets only unsigned words wrap."""
    return "uint64" if types.BITS[type] == 64 else "uint32"


def _as_clamp(condition: Node, limit: Node, x: Node) -> str | None:
    """The one instruction that does this compare and select. A limit of 0 has none, as -0.0 would lose its sign."""
    if condition.op != "less" or limit.op != "constant" or limit.type != "float32" or not abs(limit.attr) > 0:
        return None
    return {(x, limit): "greater_of", (limit, x): "lesser_of"}.get((condition.args[0], condition.args[1]))


def literal(value: float, type: str) -> str:
    if type not in types.FLOATS:
        return f"({C_TYPES[type]}){value % 2**64}ull" if abs(value) >= 2**31 else f"({C_TYPES[type]}){value}"
    if type in types.HALVES or not math.isfinite(value):  # NVRTC has no INFINITY or NAN
        bits = f"uint{types.BITS[type]}"
        word = int(np.array(value, types.numpy_dtype(type)).view(bits))
        return f"bit_cast<{C_TYPES[type]}>(({C_TYPES[bits]}){word:#x})"
    text = f"{value:.8e}f" if type == "float32" else repr(value)
    return f"({text})" if text.startswith("-") else text
