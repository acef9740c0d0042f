"""Integer formulas in the narrowest lanes that hold their values.

A graph computes exact integers in 32 bits or more, which every backend has. On uint8 data, `x + y` lies from 0 to 510,
so 16 bits do, and a vector then holds twice as many.
"""

from actkit.ir import ops, types
from actkit.ir.node import Node, constant, extremes, make, wrapped
from actkit.ir.ops import ARG_REDUCTIONS
from actkit.ir.program import Program
from actkit.ir.ranges import Range
from actkit.ir.rewrite import Nodes, expand, rewrite

_LANE_TYPES = (types.uint8, types.int16, types.int32)


def narrowed(program: Program, has_long_rows: bool = False) -> Program:
    """A program with the same inputs and results."""
    if not any(node.type.is_integer for node in program.nodes):
        return program
    if (key := ("narrowed", has_long_rows)) not in program.cache:
        found = program.part(expand(_in_narrow_lanes(program, has_long_rows), _divided_by_constant))
        program.cache[key] = None if found is program else found  # a cycle would delay freeing its code
    return program.cache[key] or program


def _in_narrow_lanes(program: Program, has_long_rows: bool) -> Nodes:
    ranges: dict[Node, Range] = {}
    for node in program.nodes:
        if _is_narrow_arg_reduction(node, program, 16 if has_long_rows else 8):
            continue  # the index keeps its own type
        if (found := _range(node, ranges)) is None:
            return program.outputs
        ranges[node] = found
    low, high = min(low for low, _ in ranges.values()), max(high for _, high in ranges.values())
    lanes = next((type for type in _LANE_TYPES if types.holds(type, low, high)), types.int64)

    def rule(old: Node, new: Node) -> Node:
        type = lanes if old in ranges and old.type.bits > lanes.bits else old.type
        if old.op is ops.constant:
            return constant(old.value, type)
        if old.op in (ops.convert, ops.astype) and (type != old.type or new.args[0].type == type):
            return wrapped(new.args[0], type)  # the value fits, so it neither wraps nor saturates
        return make(new.op, type, *new.args, attr=new.attr)

    return tuple(wrapped(new, old.type) for new, old in zip(rewrite(program.outputs, rule), program.outputs))


def _is_narrow_arg_reduction(node: Node, program: Program, most_bits: int) -> bool:
    """Beside narrow lanes, the 32-bit indices no longer fit in the registers. But a long row seldom changes them."""
    if node.op not in ARG_REDUCTIONS or node.axes != (-1,) or any(node in user.args for user in program.nodes):
        return False
    return all(each.type.bits <= most_bits for each in program.inputs)


def _range(node: Node, known: dict[Node, Range]) -> Range | None:
    """A node's least and greatest value; or None for an operation that has no range rule, or that may wrap."""
    # A longer shift would be undefined on the narrowest lanes.
    if node.type.is_float or (node.op is ops.bitwise_right_shift and not 0 < _constant_operand(node) < 8):
        return None
    operands, whole = [known[arg] for arg in node.args], Range(*node.type.range)
    if node.op is ops.input or node.op in ops.COMPARISONS:
        return whole
    # An extreme is one of its terms, and the identity for no terms keeps its meaning in narrower lanes.
    ends = operands[0] if node.op in (ops.convert, ops.min, ops.max) else extremes(node, operands)
    if ends and types.holds(node.type, min(ends), max(ends)):
        return Range(min(ends), max(ends))
    return whole if node.op in (ops.convert, ops.astype) and node.type.bits <= node.args[0].type.bits else None


def _constant_operand(node: Node) -> int:
    """The second operand if it is a constant, and else 0."""
    return int(node.args[1].value) if len(node.args) == 2 and node.args[1].op is ops.constant else 0


def _divided_by_constant(node: Node) -> Node | None:
    """LLVM turns an unsigned division by a constant into a multiplication. For a negative x, x // n is ~(~x // n)."""
    if node.op is not ops.floor_divide or node.type not in _LANE_TYPES or _constant_operand(node) <= 0:
        return None
    x, divisor = node.args
    if node.type == types.uint8:
        return make(ops.unsigned_divide, node.type, x, divisor)
    sign = x >> (node.type.bits - 1)
    return make(ops.unsigned_divide, node.type, x ^ sign, divisor) ^ sign
