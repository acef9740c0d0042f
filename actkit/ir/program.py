"""A graph with numbered inputs: the unit that backends compile and cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from actkit.ir import ops, verify
from actkit.ir.node import Axes, Node, Op, input_node, make, spelled, walk
from actkit.ir.ops import PER_ROW, REDUCTIONS
from actkit.ir.rewrite import substitute
from actkit.ir.types import DType
from actkit.support.caches import InternTable

Shape = tuple[int, ...]


class Program:
    """Make one with `Program.of`, so that equal graphs share `cache`, where backends keep what they compile."""

    def __init__(self, outputs: tuple[Node, ...]) -> None:
        self.outputs = verify.after("making a program", outputs)
        self.nodes = walk(outputs)
        self.inputs = sorted((node for node in self.nodes if node.op is ops.input), key=lambda node: node.index)
        self.reductions = [node for node in self.nodes if node.op in REDUCTIONS]
        self.ops = frozenset(node.op for node in self.nodes)
        self.cost = sum(node.op.cost for node in self.nodes)
        self.cache: dict[Any, Any] = {}

    @staticmethod
    def of(outputs: Iterable[Node]) -> Program:
        return _programs.get(key := tuple(outputs), key)

    def part(self, outputs: Iterable[Node]) -> Program:
        """Another program, which lives, with what is compiled for it, as long as this one."""
        part = Program.of(outputs)
        if part is not self:
            self.cache["part", part] = None
        return part

    def shapes(self, inputs: Sequence[Shape]) -> dict[Node, Shape]:
        """Every node's shape, as NumPy would have it with `keepdims`."""
        shapes: dict[Node, Shape] = {}
        for node in self.nodes:
            shape = inputs[node.index] if node.op is ops.input else broadcast(shapes[arg] for arg in node.args)
            if node.op in REDUCTIONS:
                shape = reduced_shape(shape, node.axes)
            shapes[node] = shape
        return shapes

    def __str__(self) -> str:
        names = {node: f"v{number}" for number, node in enumerate(self.nodes)}
        lines = []
        for node, name in names.items():
            operands = [names[arg] for arg in node.args] + [spelled(node.attr)] * (node.attr is not None)
            lines.append(f"{name}: {node.type} = {node.op}({', '.join(operands)})")
        return "\n".join([*lines, "return " + ", ".join(names[node] for node in self.outputs)])

    def __reduce__(self) -> tuple[Any, ...]:
        numbers = {node: number for number, node in enumerate(self.nodes)}
        rows = [(node.op, node.type, [numbers[arg] for arg in node.args], node.attr) for node in self.nodes]
        return _unpickle, (rows, [numbers[node] for node in self.outputs])


_programs = InternTable(Program)


def _unpickle(rows: list[tuple[Op, DType, list[int], Any]], outputs: list[int]) -> Program:
    nodes: list[Node] = []
    for op, type, args, attr in rows:
        nodes.append(make(op, type, *(nodes[arg] for arg in args), attr=attr))
    return Program.of(nodes[output] for output in outputs)


def extract(outputs: Sequence[Node], leaves: Sequence[Node]) -> tuple[Program, list[int]]:
    """The part of a graph above `leaves`, and for each of its inputs, which of the leaves it is."""
    reached = {*outputs, *(arg for node in walk(outputs, set(leaves)) for arg in node.args)}
    used = [index for index, leaf in enumerate(leaves) if leaf in reached]
    inputs = {leaves[index]: input_node(slot, leaves[index].type) for slot, index in enumerate(used)}
    return Program.of(substitute(outputs, inputs)), used


def varying(nodes: Iterable[Node], input_varies: Callable[[Node], bool] = lambda node: True) -> set[Node]:
    """Those of the nodes, which are in the order of `walk`, whose values differ from element to element of a row.

    A reduction or a fast path has one value for a whole row. In a loop without those, the row is the innermost axis.
    """
    found = set[Node]()
    for node in nodes:
        if input_varies(node) if node.op is ops.input else node.op not in PER_ROW and not found.isdisjoint(node.args):
            found.add(node)
    return found


def last_axes(count: int) -> Axes:
    return tuple(range(-count, 0))


def length_at(shape: Shape, axis: int) -> int:
    """Along an axis that is counted from the end, and that the shape may lack."""
    return shape[axis] if -axis <= len(shape) else 1


def reduced_shape(shape: Shape, axes: Axes) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape, -len(shape)))


def laid_out(array: Any, axes: Axes, rank: int = 0) -> Any:
    """A view of any library's array with its axes at these positions, and at least `rank` axes."""
    index = layout_index(axes, rank)
    return array if index is None else array[index]


def layout_index(axes: Axes, rank: int = 0) -> tuple[Any, ...] | None:
    """None if the array needs no new axes."""
    positions = range(min((*axes, -rank)), 0)
    return None if len(positions) == len(axes) else tuple(slice(None) if at in axes else None for at in positions)


def broadcast(shapes: Iterable[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        short, long = (shape, result) if len(shape) <= len(result) else (result, shape)
        extra = len(long) - len(short)
        result = (*long[:extra], *map(_broadcast_length, short, long[extra:])) if short and short is not long else long
    return result


def _broadcast_length(a: int, b: int) -> int:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if a < b or a > b:  # neither holds for a lazy array's unknown length, which is NaN
        raise ValueError(f"the lengths {a} and {b} do not broadcast")
    return a
