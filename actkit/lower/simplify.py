"""Programs in fewer kinds of node, for the backends and layouts that have no use for the others."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from actkit.ir import types
from actkit.ir.node import Node, apply, make, rewrite, walk
from actkit.ir.program import Axes, Program, Shape, extract, length_at


class Rewritten(NamedTuple):
    program: Program
    reads: list[int]  # for each of its inputs, an index into the original's inputs, followed by the `offsets`
    offsets: list[tuple[Node, int]]  # each new input, as a reduction of the original and one of its axes

    def inputs(
        self, given: Sequence[Any], shapes: dict[Node, Shape], new: Callable[[Shape, int, str], Any]
    ) -> list[Any]:
        """`new(shape, step, type)` makes the multiples of `step` from 0 on, along the first axis of that shape."""
        made = []
        for node, axis in self.offsets:
            lengths = [length_at(shapes[node.args[0]], each) for each in node.attr if each >= axis]
            made.append(new((lengths[0], *[1] * (-1 - axis)), math.prod(lengths[1:]), node.type))
        known = [*given, *made]
        return [known[index] for index in self.reads]


def plain_node(node: Node) -> Node | None:
    """The same value without an operation that only the compiled backends gain from."""
    match node.op, node.args:
        case "shortcut", (_, _, general):
            return general
        case "bell", (x,):
            return apply("exp", x * x * -0.5)
        case "sum_of_squares", (x,):
            return make("sum", node.type, x * x, attr=node.attr)
        case "max_of_numbers", (x,):
            return make("max", node.type, x, attr=node.attr)
    return None


def without_differentials(roots: Iterable[Node]) -> tuple[Node, ...]:
    """The same values, without the derivatives that built-ins have stated."""
    roots, done = tuple(roots), dict[Node, Node]()
    for node in walk(roots, args=lambda node: node.args[:1] if node.op == "with_differential" else node.args):
        if node.op == "with_differential":
            done[node] = done[node.args[0]]
        else:
            args = tuple(done[arg] for arg in node.args)
            done[node] = node if args == node.args else make(node.op, node.type, *args, attr=node.attr)
    return tuple(done[root] for root in roots)


def simplified(program: Program, ops: Collection[str], searched: Collection[Node] = ()) -> Rewritten:
    """Without the hints in `ops`, and with each `argmax` or `argmin` in `searched` as two other reductions."""
    if not searched and not any(node.op in ops for node in program.nodes):
        return Rewritten(program, list(range(len(program.inputs))), [])
    if (key := ("simplified", *ops, *searched)) not in program.cache:
        offsets = [(node, axis) for node in searched for axis in node.attr]
        inputs = {each: make("input", each[0].type, attr=at) for at, each in enumerate(offsets, len(program.inputs))}

        def rule(node: Node) -> Node | None:
            if node not in searched:
                return plain_node(node) if node.op in ops else None
            first, *others = (inputs[node, axis] for axis in node.attr)
            return first_extreme(node.op, node.args[0], sum(others, first), node.attr)

        outputs = rewrite(program.outputs, {}, rule)
        program.cache[key] = Rewritten(*extract(outputs, [*program.inputs, *inputs.values()]), offsets)
    found: Rewritten = program.cache[key]
    return found


def first_extreme(op: str, x: Node, position: Node, axes: Axes) -> Node:
    """The least position at which x is at its extreme, or is NaN. `op` is "argmax" or "argmin"."""
    found = apply("equal", x, make(op.removeprefix("arg"), x.type, x, attr=axes))
    found = found | apply("isnan", x) if x.type in types.FLOATS else found
    return make("min", position.type, apply("where", found, position, position.high), attr=axes)
