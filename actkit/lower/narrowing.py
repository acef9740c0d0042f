"""Integer formulas in the narrowest lanes that hold their values.

A graph computes exact integers in 32 bits or more, which every backend has. On uint8 data, `x + y` lies from 0 to 510,
so 16 bits do, and a vector then holds twice as many.
"""

import operator
from collections.abc import Callable

from actkit.ir import types
from actkit.ir.node import Node, constant, make, rewrite, wrapped
from actkit.ir.operations import POSITIONS
from actkit.ir.program import Program

_Range = tuple[int, int]
_LANE_TYPES = ("uint8", "int16", "int32")
_COMPARISONS = ("less", "less_equal", "equal", "not_equal")
# Over two ranges, each of these has its extremes at their ends.
_MONOTONE: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": min,
    "maximum": max,
}


def narrowed(program: Program) -> Program:
    """A program with the same inputs and results."""
    if not any(node.type in types.INTEGERS for node in program.nodes):
        return program
    if "narrowed" not in program.cache:
        found = program.part(rewrite(_in_narrow_lanes(program), {}, _divided_by_constant))
        program.cache["narrowed"] = None if found is program else found  # a cycle would delay freeing its code
    return program.cache["narrowed"] or program


def _in_narrow_lanes(program: Program) -> tuple[Node, ...]:
    ranges: dict[Node, _Range] = {}
    for node in program.nodes:
        if _is_search_in_bytes(node, program):
            continue  # the position keeps its own type
        if (found := _range(node, ranges)) is None:
            return program.outputs
        ranges[node] = found
    low, high = min(low for low, _ in ranges.values()), max(high for _, high in ranges.values())
    lanes = next((type for type in _LANE_TYPES if _holds(type, (low, high))), "int64")

    def in_lanes(type: str) -> str:
        return lanes if types.BITS[type] > types.BITS[lanes] else type

    done: dict[Node, Node] = {}
    for node in program.nodes:
        args, type = [done[arg] for arg in node.args], in_lanes(node.type) if node in ranges else node.type
        if node.op == "constant":
            done[node] = constant(node.attr, type)
        elif node.op in ("convert", "astype") and (type != node.type or args[0].type == type):
            done[node] = wrapped(args[0], type)  # the value fits, so it neither wraps nor saturates
        else:
            done[node] = make(node.op, type, *args, attr=node.attr)
    return tuple(wrapped(done[node], node.type) for node in program.outputs)


def _is_search_in_bytes(node: Node, program: Program) -> bool:
    """Other searches are slower in narrow lanes, as their 32-bit positions then no longer fit in the registers."""
    if node.op not in POSITIONS or node.attr != (-1,) or any(node in step.args for step in program.nodes):
        return False
    return all(types.BITS[each.type] == 8 for each in program.inputs)


def _range(node: Node, known: dict[Node, _Range]) -> _Range | None:
    """A node's least and greatest value; or None for a step that is not understood here, or that may wrap."""
    if node.type in types.FLOATS:
        return None
    whole = types.integer_range(node.type)
    ranges, number = [known[arg] for arg in node.args], _constant_operand(node)
    if node.op == "input" or node.op in _COMPARISONS:
        return whole
    if node.op in ("convert", "astype") and types.BITS[node.type] <= types.BITS[node.args[0].type]:
        ends = ranges[0] if _holds(node.type, ranges[0]) else whole
    elif node.op in ("convert", "astype", "min", "max"):
        ends = ranges[0]
    elif node.op == "constant":
        ends = node.attr, node.attr
    elif node.op in _MONOTONE:
        corners = [_MONOTONE[node.op](a, b) for a in ranges[0] for b in ranges[1]]
        ends = min(corners), max(corners)
    elif node.op == "where":
        ends = min(ranges[1][0], ranges[2][0]), max(ranges[1][1], ranges[2][1])
    elif node.op in ("and", "or", "xor") and min(low for low, _ in ranges) >= 0:
        ends = 0, (1 << max(high for _, high in ranges).bit_length()) - 1
    elif node.op == "shift_right" and 0 < number < 8:  # a longer shift would be undefined on the narrowest lanes
        ends = ranges[0][0] >> number, ranges[0][1] >> number
    elif node.op == "floor_divide" and number > 0:
        ends = ranges[0][0] // number, ranges[0][1] // number
    else:
        return None
    return ends if _holds(node.type, ends) else None


def _holds(type: str, ends: _Range) -> bool:
    low, high = types.integer_range(type)
    return low <= ends[0] and ends[1] <= high


def _constant_operand(node: Node) -> int:
    """The second operand if it is a constant, and else 0."""
    return int(node.args[1].attr) if len(node.args) == 2 and node.args[1].op == "constant" else 0


def _divided_by_constant(node: Node) -> Node | None:
    """LLVM turns an unsigned division by a constant into a multiplication. For a negative x, x // n is ~(~x // n)."""
    if node.op != "floor_divide" or node.type not in _LANE_TYPES or _constant_operand(node) <= 0:
        return None
    x, divisor = node.args
    if node.type == "uint8":
        return make("unsigned_divide", node.type, x, divisor)
    sign = x >> (types.BITS[node.type] - 1)
    return make("unsigned_divide", node.type, x ^ sign, divisor) ^ sign
