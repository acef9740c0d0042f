"""Programs in fewer kinds of node, for the backends and layouts that have no use for the others."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from actkit.ir import ops
from actkit.ir.node import Axes, Node, Op, Precision, constant, input_node, make, walk
from actkit.ir.ops import ARG_REDUCTIONS, REDUCTIONS
from actkit.ir.program import Program, Shape, extract, length_at
from actkit.ir.ranges import Range
from actkit.ir.rewrite import Nodes, expand, rewrite
from actkit.ir.types import DType


class Rewritten(NamedTuple):
    program: Program
    reads: list[int]  # for each of its inputs, an index into the original's inputs, followed by the `offsets`
    offsets: list[tuple[Node, int]]  # each new input, as a reduction of the original and one of its axes

    def inputs(
        self, given: Sequence[Any], shapes: dict[Node, Shape], new: Callable[[Shape, int, DType], Any]
    ) -> list[Any]:
        """`new(shape, step, type)` makes the multiples of `step` from 0 on, along the first axis of that shape."""
        made = []
        for node, axis in self.offsets:
            lengths = [length_at(shapes[node.args[0]], each) for each in node.axes if each >= axis]
            made.append(new((lengths[0], *[1] * (-1 - axis)), math.prod(lengths[1:]), node.type))
        known = [*given, *made]
        return [known[index] for index in self.reads]


def portable_form(node: Node) -> Node | None:
    """The same value by other operations, if its own operation's definition has such a form."""
    if not isinstance(node.op, ops.Traced) or not callable(node.op.portable):
        return None
    return node.op.portable(*node.args, node.axes) if node.op in REDUCTIONS else node.op.portable(*node.args)


def without_differentials(roots: Iterable[Node]) -> Nodes:
    """The same values, without the derivatives that built-ins have stated."""
    return rewrite(
        roots,
        lambda _, node: node.args[0] if node.op is ops.with_differential else None,
        args=lambda node: node.args[:1] if node.op is ops.with_differential else node.args,
    )


def folded(node: Node) -> Node | None:
    """The same value and shape without an operation that a constant makes idle, such as x * 1."""
    match node.op, node.args:
        case ops.flush, (x,):
            return x
        case (ops.multiply, (x, one)) | (ops.fma, (x, one, _)) if _is(one, 1):
            return x if node.op is ops.multiply else x + node.args[2]
        case ops.subtract, (x, zero) if _is(zero, 0):
            return x
        case ops.where, (condition, a, b) if (truth := _truth(condition)) is not None:
            taken = a if truth else b
            return taken if _shaped_by(taken) == _shaped_by(node) else None
    return None


def _is(node: Node, value: float) -> bool:
    return node.type.is_float and node is constant(value, node.type)


def _truth(condition: Node) -> bool | None:
    if condition.op is ops.logical_and and any(arg.op is ops.constant and not arg.value for arg in condition.args):
        return False
    return bool(condition.value) if condition.op is ops.constant else None


def _shaped_by(node: Node) -> set[Node]:
    """The inputs and the reductions that are broadcast together to give a node its shape."""
    nodes = walk([node], args=lambda each: () if each.op in REDUCTIONS else each.args)
    return {each for each in nodes if each.op is ops.input or each.op in REDUCTIONS}


def simplified(program: Program, removed: Collection[Op], arg_reductions: Collection[Node] = ()) -> Rewritten:
    """With portable forms for the operations in `removed`, and each of `arg_reductions` as two other reductions."""
    if not arg_reductions and program.ops.isdisjoint(removed):
        return Rewritten(program, list(range(len(program.inputs))), [])
    if (key := ("simplified", *removed, *arg_reductions)) not in program.cache:
        offsets = [(node, axis) for node in arg_reductions for axis in node.axes]
        inputs = {each: input_node(at, each[0].type) for at, each in enumerate(offsets, len(program.inputs))}

        def rule(node: Node) -> Node | None:
            if node not in arg_reductions:
                return portable_form(node) if node.op in removed else None
            first, *others = (inputs[node, axis] for axis in node.axes)
            return first_extreme(node.op, node.args[0], sum(others, first), node.axes)

        outputs = expand(program.outputs, rule)
        program.cache[key] = Rewritten(*extract(outputs, [*program.inputs, *inputs.values()]), offsets)
    found: Rewritten = program.cache[key]
    return found


def has_short_form(node: Node) -> bool:
    """Some functions have a shorter form for operands that are known to be small, with other bits."""
    return node.op in (ops.expm1, ops.log1p) or (node.op, node.precision) == (ops.exp, Precision.FAST)


def with_ranges_stated(program: Program) -> Program:
    """A stage that is given a maximum as an input no longer sees that x - max is at most 0, and so would not take a
    short form. So the range is stated before the program is cut into stages."""

    def depends_on_range(node: Node) -> bool:
        return has_short_form(node) and node.args[0].high <= 1

    def rule(old: Node, new: Node) -> Node | None:
        if not depends_on_range(old):
            return None
        return new.with_args([make(ops.bounded, old.type, *new.args, attr=Range(old.args[0].low, old.args[0].high))])

    is_needed = any(map(depends_on_range, program.nodes))
    return program.part(rewrite(program.outputs, rule)) if is_needed else program


def first_extreme(op: Op, x: Node, position: Node, axes: Axes) -> Node:
    """The least position at which x is at its extreme, or is NaN."""
    found = ops.equal(x, ARG_REDUCTIONS[op](x, attr=axes))
    found = found | ops.isnan(x) if x.type.is_float else found
    return make(ops.min, position.type, ops.where(found, position, position.high), attr=axes)
