"""Tile functions for programs that reduce one axis. Here a *slice* is all the elements that give one result.

The reductions are sorted into passes. All the passes over a slice run before the next, so one that fits in cache is
read from memory once. Softmax has three:

    pass 1    m = max(x)
    pass 2    e = exp(x - m), which is saved in scratch memory;  s = sum(e)
    last      e is reloaded, and e / s is stored

`RowTile` writes those passes. Its three subclasses differ in which axis the vectors run along:

| strategy                     | a vector's lanes hold      | for                                             |
| ---------------------------- | -------------------------- | ----------------------------------------------- |
| `ReducedAxisTile`            | neighbours in one slice    | long contiguous slices                          |
| `InterleavedReducedAxisTile` | the same, several at once  | contiguous slices of some dozens or hundreds    |
| `BatchAxisTile`              | one element each of slices | very short slices, and those that are strided   |
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from actkit.backends.cpu.access import Span
from actkit.backends.cpu.accumulator import Accumulator
from actkit.backends.cpu.ir import Operand, Value, Variable
from actkit.backends.cpu.machine import Machine
from actkit.backends.cpu.tile import COLUMNS, ROWS, Loop, Tile, lanes_for, unroll_for
from actkit.backends.cpu.vector import Values
from actkit.graph import types
from actkit.graph.node import Node, walk
from actkit.graph.operations import REDUCTIONS, cost
from actkit.graph.program import Program


def passes(program: Program) -> list[list[Node]]:
    """The reductions, in passes that each need only earlier ones."""
    depth: dict[Node, int] = {}
    for node in program.nodes:
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS)
    levels = sorted({depth[node] for node in program.reductions})
    return [[node for node in program.reductions if depth[node] == level] for level in levels]


def saved_values(program: Program, loop: Loop) -> list[Node]:
    """The topmost costly values that one pass computes and a later one needs. Gathering an input counts as costly."""
    if not loop.saves:
        return []
    gathered = {node for node, access in zip(program.inputs, loop.accesses) if access.is_gathered}
    varying = set[Node]()  # within a slice
    for node in program.nodes:
        if node.op == "input" or (node.op not in REDUCTIONS and any(arg in varying for arg in node.args)):
            varying.add(node)
    computed, saved = set[Node](), dict[Node, None]()
    for roots in [*([node.args[0] for node in reductions] for reductions in passes(program)), program.outputs]:
        nodes = walk(roots, {*program.reductions, *computed})
        saved |= {node: None for node in (*roots, *(arg for n in nodes for arg in n.args)) if node in computed}
        computed |= {node for node in nodes if node in varying and (cost(node.op) > 1 or node in gathered)}
    return [node for node in saved if node.type != "bool"]


class Iteration(NamedTuple):
    """The elements that one iteration of a pass works on."""

    pointers: list[Value]  # for each array, where the tile's current row begins
    span: Span
    place: Operand  # how many elements come before these in scratch memory


class RowTile(Tile):
    def __init__(self, program: Program, loop: Loop, machine: Machine) -> None:
        super().__init__(program, loop, machine)
        groups = [*passes(program), list(program.outputs), saved_values(program, loop)]
        lowered = iter(self.lowered([node for group in groups for node in group]))
        *self.passes, self.outputs, self.saved = ([next(lowered) for _ in group] for group in groups)
        # True in a stage whose outputs have one value for each slice.
        self.gives_reductions = not any(node.op == "input" for node in walk(program.outputs, set(program.reductions)))

    @classmethod
    def scratch_bytes(cls, program: Program, loop: Loop, machine: Machine, rows: int, columns: int) -> int:
        each = sum(types.BITS[node.type] // 8 for node in saved_values(program, loop))
        places = cls.scratch_places(lanes_for(program, machine), unroll_for(program, loop), rows, columns)
        return super().scratch_bytes(program, loop, machine, rows, columns) + each * places

    # What a strategy supplies

    length: Value  # of the reduced axis

    @staticmethod
    @abstractmethod
    def scratch_places(lanes: int, unroll: int, rows: int, columns: int) -> int:
        """How many elements of each saved value there must be room for."""

    @abstractmethod
    def iterations(self, number: int, start: Operand, stop: Operand, *changed: Variable) -> Iterator[Iteration]:
        """Write the loops of the pass of this number over a range of the reduced axis. Yields for each one's body."""

    @abstractmethod
    def accumulator(self, reduction: Node) -> Accumulator:
        """A new one, sized for the slices that are being reduced together."""

    # The passes

    def write_passes(self, known: Values, destination: list[Value], span: Span) -> None:
        """`known` has the values that are constant in a slice. If the outputs are reductions, they go to `span`."""
        stored: list[Node] = []  # those of the saved values that an earlier pass has put in scratch memory
        for number, reductions in enumerate(self.passes):
            self._write_reducing_pass(number, reductions, known, stored)
        if self.gives_reductions:
            self.store(self.outputs, known, destination, span)
            return
        self.vectors.hoist(self.outputs, known)
        for each in self.iterations(len(self.passes), 0, self.length):
            self.store(self.outputs, self._reload(self.outputs, stored, known, each), each.pointers, each.span)

    def _write_reducing_pass(self, number: int, reductions: Sequence[Node], known: Values, stored: list[Node]) -> None:
        """Adds the results to `known`, and what it saves to `stored`."""
        writer, operands = self.writer, [node.args[0] for node in reductions]
        self.vectors.hoist(operands, known)
        needed = set(walk(operands, {*known, *stored}))
        saving = [node for node in self.saved if node in needed]
        accumulators = [self.accumulator(node) for node in reductions]
        block = accumulators[0].block_length
        with writer.range(0, self.length, block, *(v for one in accumulators for v in one.totals)) as start:
            stop = writer.minimum(writer.binary("add", start, block), self.length)
            for each in self.iterations(number, start, stop, *(v for one in accumulators for v in one.begin_block())):
                values = self._reload(operands, stored, known, each)
                values = self.compute([*operands, *saving], values, each.pointers, each.span)
                for node in saving:
                    for at, pointer in enumerate(self._in_scratch(node, each)):
                        writer.store(values[node][at % len(values[node])], pointer)
                for accumulator, operand in zip(accumulators, operands):
                    accumulator.add(values[operand], each.span)
            for accumulator in accumulators:
                accumulator.end_block()
        stored += saving
        known.update({node: accumulator.result() for node, accumulator in zip(reductions, accumulators)})

    def _in_scratch(self, node: Node, each: Iteration) -> list[Value]:
        """A pointer for each group. The saved values of a group lie together, so no address depends on a length."""
        sizes = [types.BITS[saved.type] // 8 for saved in self.saved]
        before = sum(sizes[: self.saved.index(node)])
        first = self.writer.offset(self.scratch, each.place, sum(sizes))
        return [self.writer.offset(first, (at * sum(sizes) + before) * self.lanes) for at in range(each.span.groups)]

    def _reload(self, roots: Sequence[Node], stored: list[Node], known: Values, each: Iteration) -> Values:
        """A copy of `known`, with those of the stored values that the roots need."""
        read = {*roots, *(arg for node in walk(roots, {*known, *stored}) for arg in node.args)}
        values = dict(known)
        for node in filter(read.__contains__, stored):
            values[node] = [self.writer.load(self.vectors.type(node.type), at) for at in self._in_scratch(node, each)]
        return values


class ReducedAxisTile(RowTile):
    """Each row of the tile is a slice. Each lane reduces a share of it, and then the lanes are combined."""

    description = "vectors along the reduced axis"
    length = COLUMNS

    @staticmethod
    def scratch_places(lanes: int, unroll: int, rows: int, columns: int) -> int:
        return columns + lanes  # the last, masked, vector is saved whole

    def write_loops(self) -> None:
        with self.writer.range(0, ROWS, self.rows_at_once) as index:
            self._row, self._next_row = self.row(index), self.row(self.writer.binary("add", index, self.rows_at_once))
            self.begin_rows(index)
            one_element = Span(0, self.rows_at_once, limit=1)
            self.write_passes(self.invariant_inputs(self._row), self._row, one_element)

    def begin_rows(self, index: Value) -> None:
        """Called before the passes over the rows from `index` on."""

    def iterations(self, number: int, start: Operand, stop: Operand, *changed: Variable) -> Iterator[Iteration]:
        first_output = len(self.program.inputs)
        for span in self.spans(start, stop, *changed):
            # Only the first pass waits for memory. So the second prefetches the next row's inputs, and the last
            # reducing one this row's outputs.
            if number == 1:
                self.prefetch(slice(first_output), self._next_row, span)
            if number == len(self.passes) - 1:
                self.prefetch(slice(first_output, None), self._row, span)
            yield Iteration(self._row, span, self.writer.binary("mul", span.column, self.rows_at_once))

    def accumulator(self, reduction: Node) -> Accumulator:
        return Accumulator(self.vectors, reduction, self.unroll, self.rows_at_once, lanes_share_a_slice=True)


class InterleavedReducedAxisTile(ReducedAxisTile):
    """Each unrolled group takes a row of its own. The waits for their reductions, long beside a short row, overlap."""

    description = "vectors along the reduced axis, several rows at once"

    def __init__(self, program: Program, loop: Loop, machine: Machine) -> None:
        super().__init__(program, loop, machine)
        self.rows_at_once = self.unroll

    @staticmethod
    def scratch_places(lanes: int, unroll: int, rows: int, columns: int) -> int:
        return (columns + lanes) * unroll

    def begin_rows(self, index: Value) -> None:
        if self.rows_at_once > 1:
            # Where the tile has too few rows left, its last row is computed in place of each that is missing.
            last = self.writer.binary("sub", self.writer.binary("sub", ROWS, index), 1)
            further = [self.writer.minimum(at, last) for at in range(1, self.rows_at_once)]
            for memory in self.memories:
                memory.interleave_rows(further)


class BatchAxisTile(RowTile):
    """Each column of the tile is a slice, so each lane has a whole reduction to itself."""

    description = "vectors along a batch axis"
    length = ROWS

    @staticmethod
    def scratch_places(lanes: int, unroll: int, rows: int, columns: int) -> int:
        return rows * lanes * unroll

    def write_loops(self) -> None:
        for span in self.spans(0, COLUMNS):
            self._span = span
            self.write_passes({}, self.origins, span)

    def iterations(self, number: int, start: Operand, stop: Operand, *changed: Variable) -> Iterator[Iteration]:
        with self.writer.range(start, stop, 1, *changed) as index:
            yield Iteration(self.row(index), self._span, self.writer.binary("mul", index, self.lanes * self.unroll))

    def accumulator(self, reduction: Node) -> Accumulator:
        return Accumulator(self.vectors, reduction, self._span.groups, self._span.groups, lanes_share_a_slice=False)
