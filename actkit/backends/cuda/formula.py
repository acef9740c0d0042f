"""Print a program as a CUDA C function of one element."""

import math
from collections import ChainMap
from collections.abc import Iterator, Sequence

import numpy as np

from actkit.approx import Target, expand
from actkit.graph import types
from actkit.graph.node import Node, walk
from actkit.graph.program import Program

_NATIVE = frozenset({"fma", "floor", "ceil", "trunc", "round", "quotient", *types.HALVES})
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
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "where": "{0} ? {1} : {2}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
    "look_up": "((const {T}*){0})[{1}]",
    "convert": "({T}){0}",
    "bitcast": "bit_cast<{T}>({0})",
}
_WRAPPING = {"add", "subtract", "multiply", "negative", "shift_left"}  # C defines these for unsigned types only
_HALF_CONVERSIONS = {
    ("float16", "float32"): "__half2float(__ushort_as_half({0}))",
    ("float32", "float16"): "__half_as_ushort(__float2half_rn({0}))",
    ("bfloat16", "float32"): "bit_cast<float>((unsigned){0} << 16)",
    ("float32", "bfloat16"): "__bfloat16_as_ushort(__float2bfloat16_rn({0}))",
}
_HEADERS = {"float16": "cuda_fp16.h", "bfloat16": "cuda_bf16.h"}

_BIT_CAST = """\
template <class To, class From> __device__ __forceinline__ To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}"""


def function(program: Program) -> str:
    """Defines `formula(inputs..., outputs...)`, which takes its outputs by reference."""
    flushed = all(node.type != "float64" for node in program.nodes)  # CuPy has the hardware flush float32 subnormals
    outputs = expand(program.outputs, Target(_NATIVE | {"flush"} if flushed else _NATIVE))
    names = ChainMap({node: f"x{node.attr}" for node in program.inputs})
    parameters = [f"{C_TYPES[node.type]} {names[node]}" for node in program.inputs]
    parameters += [f"{C_TYPES[node.type]}& y{number}" for number, node in enumerate(outputs)]
    numbers = {node: number for number, node in enumerate(walk(outputs))}
    body = [*_statements(outputs, names, numbers), *(f"y{at} = {names[node]};" for at, node in enumerate(outputs))]
    used = {node.type for node in numbers}
    includes = [f"#include <{header}>" for type, header in _HEADERS.items() if type in used]
    opening = f"__device__ __forceinline__ void formula({', '.join(parameters)})"
    return "\n".join([*includes, _BIT_CAST, *block(opening, body), ""])


def block(opening: str, lines: Sequence[str]) -> list[str]:
    return [f"{opening} {{", *(f"  {line}" for line in lines), "}"]


def parameter_type(type: str) -> str:
    """The name by which CuPy knows the C type of `type`."""
    return "uint16" if type in types.HALVES else type


def _statements(roots: Sequence[Node], names: ChainMap[Node, str], numbers: dict[Node, int]) -> Iterator[str]:
    for node in walk(roots, names, lambda node: node.args[::2] if node.op == "rarely" else node.args):
        name = names[node] = _literal(node) if node.op == "constant" else f"v{numbers[node]}"
        if node.op == "rarely":
            condition, slow, fast = node.args
            inside = names.new_child()
            lines = [*_statements([slow], inside, numbers), f"{name} = {inside[slow]};"]
            yield f"{C_TYPES[node.type]} {name} = {names[fast]};"
            yield from block(f"if ({names[condition]})", lines)
        elif node.op != "constant":
            yield f"const {C_TYPES[node.type]} {name} = {_expression(node, [names[arg] for arg in node.args])};"


def _expression(node: Node, args: list[str]) -> str:
    suffix = "f" * (node.type == "float32")
    if node.op == "library":
        return f"{node.attr}{suffix}({', '.join(args)})"
    if node.op in _WRAPPING and node.type in types.INTEGERS:
        args = [f"({C_TYPES['uint64' if types.BITS[node.type] == 64 else 'uint32']}){arg}" for arg in args]
    conversion = node.op == "convert" and _HALF_CONVERSIONS.get((node.args[0].type, node.type))
    return (conversion or _PRIMITIVES[node.op]).format(*args, T=C_TYPES[node.type], f=suffix)


def _literal(node: Node) -> str:
    value, type = node.attr, node.type
    if type not in types.FLOATS:
        return f"({C_TYPES[type]}){value % 2**64}ull" if abs(value) >= 2**31 else f"({C_TYPES[type]}){value}"
    if type in types.HALVES or not math.isfinite(value):  # NVRTC has no INFINITY or NAN
        bits = f"uint{types.BITS[type]}"
        word = int(np.array(value, types.numpy_dtype(type)).view(bits))
        return f"bit_cast<{C_TYPES[type]}>(({C_TYPES[bits]}){word:#x})"
    text = f"{value:.8e}f" if type == "float32" else repr(value)
    return f"({text})" if text.startswith("-") else text
