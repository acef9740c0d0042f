"""The compiled function of a program, which computes one tile of rows and columns.

void tile(char **pointers, int64 strides[3][arrays], int64 rows, int64 columns, char *scratch)

The arrays are the inputs and then the outputs. The strides are those of channels, columns and rows, in bytes.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from actkit.approx import Target, expand
from actkit.backends.cpu.access import Access, Memory, Span
from actkit.backends.cpu.division import by_reciprocals
from actkit.backends.cpu.ir import Value, Writer
from actkit.backends.cpu.machine import Machine
from actkit.backends.cpu.transpose import BUFFER_ELEMENTS, turn
from actkit.backends.cpu.vector import Values, Vectors
from actkit.graph import types
from actkit.graph.node import Node
from actkit.graph.operations import ELEMENTWISE, cost
from actkit.graph.program import Program

ROWS, COLUMNS, SCRATCH = "i64 %rows", "i64 %columns", "ptr %scratch"
_PREFETCH_DISTANCE = 1024  # bytes
_COSTLY = {op for op in ELEMENTWISE if cost(op) > 1} - {"divide", "sqrt"}


class Loop(NamedTuple):
    """All that a tile function is compiled for, beside its program. No length or run-time stride is here."""

    kind: str  # "elementwise"; or, reducing, "along", "abreast" or "across", which rows.py explains
    accesses: tuple[Access, ...]
    channels: int = 1
    keep: bool = True  # store costly values between a reduction's passes
    few_rows: bool = False  # chooses the shape of the buffers of turned arrays
    light: bool = False  # a light program on long contiguous rows, which does best with more and narrower registers


def is_light(program: Program) -> bool:
    """Whether the cache or the divider sets the pace. Wider registers help neither, and may lower the clock."""
    if program.reductions or any(types.BITS[node.type] < 32 for node in (*program.inputs, *program.outputs)):
        return False
    steps = [node for node in program.nodes if any(arg.op != "constant" for arg in node.args)]
    dividing = [node for node in steps if node.op == "divide" or (node.op, node.type) == ("sqrt", "float32")]
    return all(node in dividing or cost(node.op) == 1 for node in steps) and len(steps) <= (7 if dividing else 4)


def lanes_for(program: Program, machine: Machine, *, light: bool = False) -> int:
    """A register's worth of the type that the arithmetic is in."""
    computed = [node for node in program.nodes if node.op not in ("input", "astype", "constant") and node.args]
    arithmetic = {node.args[-1].type for node in computed} - {"bool"} or {"float32"}
    register = min(machine.register_bytes, 32) if light else machine.register_bytes
    return register * 8 // max(types.BITS[type] for type in arithmetic)


def groups_for(program: Program, loop: Loop) -> int:
    """How many groups a turn works on. Long formulas have parallel work enough, and would compile slowly."""
    if loop.light:
        return 8
    gathers = any(access.step is None and not access.turned for access in loop.accesses)
    return max(1, (1 if program.cost > 512 else 2 if program.cost > 128 or gathers else 4) // loop.channels)


def buffer_bytes(loop: Loop, itemsize: int) -> int:
    return math.prod(BUFFER_ELEMENTS[loop.few_rows]) * itemsize


class Tile:
    def __init__(self, program: Program, loop: Loop, machine: Machine) -> None:
        self.writer = writer = Writer()
        self.lanes, self.groups = lanes_for(program, machine, light=loop.light), groups_for(program, loop)
        self.abreast = self.groups if loop.kind == "abreast" else 1
        self.vectors = Vectors(writer, machine, self.lanes)
        # LLVM's time grows faster than a block's length, so a very long formula calls its costly operations.
        self.target = Target(machine.target.native | (_COSTLY if program.cost > 1024 else set()))
        self.inputs, self.scratch = program.inputs, SCRATCH
        self.gaps = any(access.has_gaps(loop.channels) for access in loop.accesses)
        self.origins: list[str] = []
        self.memories: list[Memory] = []
        self._last_steps: list[Callable[[], None]] = []

        def word(type: str, table: str, index: int) -> str:
            return writer.load(type, writer.offset(f"ptr %{table}", index * 8))

        arrays = [*program.inputs, *program.outputs]
        for at, (node, access) in enumerate(zip(arrays, loop.accesses, strict=True)):
            strides = [word("i64", "strides", axis * len(arrays) + at) for axis in range(3)]
            origin = word("ptr", "pointers", at)
            memory = Memory(self.vectors, node.type, access, loop.channels, strides)
            if access.turned:
                pitch = BUFFER_ELEMENTS[loop.few_rows][0] * memory.size
                step = partial(turn, memory, origin, self.scratch, pitch, ROWS, COLUMNS)
                if at < len(program.inputs):
                    step(back=False)
                else:
                    self._last_steps.append(partial(step, back=True))
                memory = Memory(self.vectors, node.type, Access(1, swapped=access.swapped), 1, ["", "", f"i64 {pitch}"])
                origin, self.scratch = self.scratch, writer.offset(self.scratch, buffer_bytes(loop, memory.size))
            elif access.streams:
                self._last_steps.append(partial(writer.do, "fence seq_cst"))
            self.origins.append(origin)
            self.memories.append(memory)

    def lowered(self, roots: Sequence[Node]) -> tuple[Node, ...]:
        if "fma" in self.target.native and self.groups * self.memories[0].channels > 1:
            steady = [node for node, memory in zip(self.inputs, self.memories) if memory.access.step == 0]
            roots = by_reciprocals(roots, steady)
        return expand(roots, self.target)

    def text(self) -> str:
        for step in self._last_steps:
            step()
        return self.writer.module(f"void @tile(ptr %pointers, ptr %strides, {ROWS}, {COLUMNS}, {SCRATCH})")

    def prefetch(
        self, row: list[str], span: Span, *, inputs: bool = True, outputs: bool = True, ahead: int = 0
    ) -> None:
        for at, memory in enumerate(self.memories if span.limit is None else []):
            if inputs if at < len(self.inputs) else outputs:
                memory.prefetch(row[at], span, ahead)

    def row(self, index: Value) -> list[str]:
        """Where each array's row begins."""
        return [
            self.writer.offset(origin, index, memory.row_stride) for origin, memory in zip(self.origins, self.memories)
        ]

    def uniform(self, row: list[str]) -> Values:
        """The inputs that do not change along a row."""
        inputs = zip(self.inputs, self.memories, row)
        return {node: memory.load(at, Span(0, 1)) for node, memory, at in inputs if memory.access.step == 0}

    def compute(self, roots: Sequence[Node], values: Values, row: list[str], span: Span) -> Values:
        """`values`, with the roots added."""
        values = dict(values)
        self.vectors.evaluate(roots, values, lambda node: self.memories[node.attr].load(row[node.attr], span))
        return values

    def store(self, outputs: Sequence[Node], values: Values, row: list[str], span: Span) -> list[str]:
        """Every input is read before any output is written, which makes writing in place safe."""
        values = self.compute(outputs, values, row, span)
        for at, node in enumerate(outputs, len(self.inputs)):
            self.memories[at].store(row[at], span, values[node])
        return []

    def sweep(
        self,
        start: Value,
        stop: Value,
        carried: list[str],
        visit: Callable[[Span, list[str]], list[str]],
        head: str | None = None,
    ) -> list[str]:
        """Visit whole turns of columns, and the first `head` and the last few a masked group at a time."""
        writer, stride = self.writer, self.lanes * self.groups // self.abreast
        last_whole = writer.binary("sub", stop, stride - 1 + self.gaps)

        def whole(start: Value, stop: Value, carried: list[str]) -> list[str]:
            return writer.count(start, stop, stride, carried, lambda column, now: visit(Span(column, self.groups), now))

        def masked(state: list[str], limit: Value) -> list[str]:
            def group(state: list[str]) -> list[str]:
                count = writer.least(writer.binary("sub", limit, state[0]), self.lanes)
                following = visit(Span(state[0], self.abreast, count), state[1:])
                return [writer.binary("add", state[0], count), *following]

            return writer.loop(state, lambda state: writer.compare("icmp slt", state[0], limit), group)

        def unfinished(state: list[str]) -> str:
            return writer.compare("icmp slt", state[0], stop)

        def both(state: list[str]) -> list[str]:
            """With a head, a second round runs the whole turns, so that neither body is written twice."""
            column, *carried = state
            early = writer.compare("icmp slt", column, head or 0)
            limit = writer.select(early, head or 0, stop)
            return masked(whole(column, writer.select(early, 0, last_whole), carried), limit)

        if head:
            return writer.loop([start, *carried], unfinished, both)[1:]
        return masked(whole(start, last_whole, carried), stop)[1:]


def elementwise(program: Program, loop: Loop, machine: Machine) -> str:
    tile = Tile(program, loop, machine)
    writer, outputs = tile.writer, tile.lowered(program.outputs)

    def each_row(index: str, _: list[str]) -> list[str]:
        row = tile.row(index)
        values = tile.uniform(row)
        tile.vectors.hoist(outputs, values)
        head = _until_aligned(tile, row[len(program.inputs)]) if loop.channels == 1 else None

        def visit(span: Span, _: list[str]) -> list[str]:
            tile.prefetch(row, span, ahead=_PREFETCH_DISTANCE)
            return tile.store(outputs, values, row, span)

        return tile.sweep(0, COLUMNS, [], visit, head)

    writer.count(0, ROWS, 1, [], each_row)
    return tile.text()


def _until_aligned(tile: Tile, out: str) -> str | None:
    """How many columns to do first, so that no later store straddles two cache lines."""
    writer, memory = tile.writer, tile.memories[len(tile.inputs)]
    if memory.access.step != 1:
        return None
    address = writer.cast("ptrtoint", out, "i64")
    index = writer.binary("lshr", address, memory.size.bit_length() - 1)
    head = writer.binary("and", writer.binary("sub", 0, index), tile.lanes - 1)
    if memory.access.streams:  # such a store faults unless it is aligned, which an unaligned array never is
        never = writer.compare("icmp ne", writer.binary("and", address, memory.size - 1), 0)
        return writer.select(never, COLUMNS, writer.least(head, COLUMNS))
    return writer.select(writer.compare("icmp sgt", COLUMNS, 32 * tile.lanes), head, 0)
