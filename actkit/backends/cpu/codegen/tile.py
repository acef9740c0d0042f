"""The compiled function of a program, which computes one tile of rows and columns:

    void tile(char **pointers, int64 strides[3][arrays], int64 rows, int64 columns, char *scratch)

The arrays are the program's inputs and then its outputs. `pointers` has each one's first element in the tile. The
strides are in bytes: first every array's from channel to channel, then from column to column, then from row to row.

Vectors always run along the columns. The planner decides which axis of the arrays that is.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from actkit.backends.cpu.codegen import transpose
from actkit.backends.cpu.codegen.access import Access, Memory, Span
from actkit.backends.cpu.codegen.builder import I64, POINTER, Operand, Value, Variable, Writer
from actkit.backends.cpu.codegen.machine import Machine
from actkit.backends.cpu.codegen.vector import Values, Vectors
from actkit.ir import ops, types
from actkit.ir.node import Node, walk
from actkit.ir.program import Program
from actkit.ir.types import DType
from actkit.lower import exponential_branch as exponentials
from actkit.lower import pipeline
from actkit.lower.division import Reciprocals
from actkit.schedule.row_passes import costs_per_element

POINTERS, STRIDES, SCRATCH = (Value(POINTER, name) for name in ("%pointers", "%strides", "%scratch"))
ROWS, COLUMNS = Value(I64, "%rows"), Value(I64, "%columns")

# Unrolling hides each instruction's latency behind independent work. These factors were the fastest of those timed.
UNROLL, _LIGHT_UNROLL = 4, 8
# A costlier formula has independent work of its own, and would compile slowly: it is unrolled twice, or not at all.
_MOST_COST_FOR_FULL_UNROLL, _MOST_COST_FOR_ANY_UNROLL = 128, 512
# How many simple instructions fit in the time of a load and a store from the second-level cache, or of a division.
_MOST_LIGHT_STEPS, _MOST_LIGHT_STEPS_WITH_DIVISION = 4, 7
_LIGHT_REGISTER_BYTES = 32
_PREFETCH_BYTES = 1024  # 16 cache lines, about as many misses as a core can have under way
_NEAR_PREFETCH_BYTES = 256  # four lines, for a processor that prefetches well; further ahead was slower on Zen 4
_FEWEST_VECTORS_TO_ALIGN = 32  # in a shorter row, the extra masked step costs more than split stores do


class Loop(NamedTuple):
    """All that a tile function is compiled for, beside its program. It holds no count of rows or columns."""

    strategy: type["Tile"]
    accesses: tuple[Access, ...]  # of the inputs, then of the outputs
    channels: int = 1  # the length of a short innermost axis, which stays interleaved in the vectors
    saves: bool = True  # whether a row's costly values go to scratch memory between passes, or are computed again
    few_rows: bool = False  # chooses the shape of the buffers of transposed arrays
    reduced: tuple[bool, ...] = ()  # in a row loop, for each output, whether it has one value for each slice
    light: bool = False  # a light program on long contiguous rows, which does best with more and narrower registers
    most_lanes: int = 64  # elements that are transposed, or moved one by one, do better with fewer
    stored_together: tuple[int, ...] = ()  # if the outputs are one array's channels, their numbers in memory order

    def source(self, program: Program, machine: Machine) -> str:
        """The LLVM IR of the tile function."""
        return self.strategy(program, self, machine).source()


def is_light(program: Program, machine: Machine) -> bool:
    """Whether the cache or the divider sets the pace. Wider registers help neither, and may lower the clock."""
    if program.reductions or any(node.type.bits < 32 for node in (*program.inputs, *program.outputs)):
        return False
    steps = [node for node in program.nodes if any(arg.op is not ops.constant for arg in node.args)]
    dividing = [node for node in steps if node.op is ops.divide or (node.op, node.type) == (ops.sqrt, types.float32)]
    if dividing and machine.divides_quickly:
        return False
    most = _MOST_LIGHT_STEPS_WITH_DIVISION if dividing else _MOST_LIGHT_STEPS
    return all(node in dividing or node.op.cost == 1 for node in steps) and len(steps) <= most


def lanes_for(program: Program, machine: Machine, *, light: bool = False) -> int:
    """A register's worth of the type that most of the arithmetic is in. Wider values take several registers."""
    costs = Counter[int]()
    for node in program.nodes:
        if node.args and node.op not in (ops.astype, ops.convert) and (type := node.args[-1].type) != types.bool_:
            costs[type.bits] += node.op.cost
    register = min(machine.register_bytes, _LIGHT_REGISTER_BYTES) if light else machine.register_bytes
    return register * 8 // max(sorted(costs), key=costs.__getitem__, default=32)


def unroll_for(program: Program, loop: Loop) -> int:
    """How many groups of columns one iteration of the inner loop works on."""
    if loop.light:
        return _LIGHT_UNROLL
    invariant = {node for node, access in zip(program.inputs, loop.accesses) if loop.strategy.is_invariant(access)}
    costs = costs_per_element(program, invariant)
    if (total := sum(costs.values())) > _MOST_COST_FOR_ANY_UNROLL:
        return 1
    halved = total > _MOST_COST_FOR_FULL_UNROLL or any(access.is_gathered for access in loop.accesses)
    # Four copies of a power with two varying operands do not fit in the registers beside its tables.
    halved |= any(
        (node.op, node.type) == (ops.pow, types.float32)
        and all(arg.op is not ops.constant and arg not in invariant for arg in node.args)
        for node in costs
    )
    return max(1, (UNROLL // 2 if halved else UNROLL) // (len(loop.stored_together) or loop.channels))


class Tile(ABC):
    """Writes a tile function. A subclass is one strategy: it says in what order the tile is visited."""

    description: ClassVar[str]

    def __init__(self, program: Program, loop: Loop, machine: Machine) -> None:
        self.program, self.loop, self.writer = program, loop, Writer()
        self.lanes = min(lanes_for(program, machine, light=loop.light), loop.most_lanes)
        self.unroll = unroll_for(program, loop)
        self.vectors = Vectors(self.writer, machine, self.lanes)
        self.rows_at_once = 1  # if more, the unrolled groups lie on that many rows instead of end to end
        self.scratch = SCRATCH  # what is left of it after the transposition buffers
        self.origins: list[Value] = []
        self.memories: list[Memory] = []
        self._buffers: dict[int, transpose.Buffer] = {}
        for at, node in enumerate((*program.inputs, *program.outputs)):
            self._add_array(at, node.type)

    @classmethod
    def scratch_bytes(cls, program: Program, loop: Loop, machine: Machine, rows: int, columns: int) -> int:
        """The scratch memory that one thread needs for a tile of this size."""
        arrays = zip((*program.inputs, *program.outputs), loop.accesses)
        return sum(transpose.buffer_bytes(node.type, loop.few_rows) for node, access in arrays if access.transposed)

    @abstractmethod
    def write_loops(self) -> None:
        """Write the code that visits the whole tile."""

    def source(self) -> str:
        first_output = len(self.program.inputs)
        for at, buffer in self._buffers.items():
            if at < first_output:
                buffer.fill(ROWS, COLUMNS)
        self.write_loops()
        for at, buffer in self._buffers.items():
            if at >= first_output:
                buffer.drain(ROWS, COLUMNS)
        if any(access.streams for access in self.loop.accesses):
            self.writer.do("fence seq_cst")  # other threads need not see streamed stores without it
        return self.writer.module(self.writer.function("tile", [POINTERS, STRIDES, ROWS, COLUMNS, SCRATCH]))

    def _add_array(self, at: int, type: DType) -> None:
        writer, loop = self.writer, self.loop
        strides = [writer.load_word(STRIDES, axis * len(loop.accesses) + at) for axis in range(3)]
        origin = writer.load_word(POINTERS, at, POINTER)
        memory = Memory(self.vectors, type, loop.accesses[at], loop.channels, *strides)
        if memory.access.transposed:  # the loops then see only the buffer
            self._buffers[at] = transpose.Buffer(memory, origin, self.scratch, loop.few_rows)
            origin, memory = self.scratch, self._buffers[at].memory
            self.scratch = writer.offset(self.scratch, transpose.buffer_bytes(type, loop.few_rows))
        self.origins.append(origin)
        self.memories.append(memory)

    def lowered(self, roots: Sequence[Node], branching_on_size: bool = False) -> tuple[Node, ...]:
        """The same values in primitives."""
        target = self.vectors.target_for(self.program)
        invariant = [node for node, access in zip(self.program.inputs, self.loop.accesses) if self.is_invariant(access)]
        reciprocals = Reciprocals.IF_UNTESTED if self.vectors.machine.divides_quickly else Reciprocals.ALWAYS
        if ops.fma not in target.native or self.unroll * self.loop.channels == 1:
            reciprocals = Reciprocals.NEVER
        return pipeline.for_loop(roots, target, invariant, reciprocals, branching_on_size)

    @staticmethod
    def is_invariant(access: Access) -> bool:
        """Whether an input stays the same through the innermost loop."""
        return access.step == 0

    def row(self, index: Operand) -> list[Value]:
        """Where each array's row begins."""
        return [self.writer.offset(at, index, memory.row_stride) for at, memory in zip(self.origins, self.memories)]

    def invariant_inputs(self, row: list[Value], span: Span = Span(0, 1)) -> Values:  # noqa: B008
        inputs = zip(self.program.inputs, self.memories, row)
        return {node: memory.load(at, span) for node, memory, at in inputs if self.is_invariant(memory.access)}

    def compute(self, roots: Sequence[Node], values: Values, row: list[Value], span: Span) -> Values:
        """A copy of `values`, with the roots added."""
        values = dict(values)
        self.vectors.evaluate(roots, values, lambda node: self.memories[node.index].load(row[node.index], span))
        return values

    def store(self, outputs: Mapping[int, Node], values: Values, row: list[Value], span: Span) -> None:
        """Every input is read before any output is written, which makes writing in place safe.

        The outputs come by their positions among the arrays.
        """
        values = self.compute([*outputs.values()], values, row, span)
        for at, node in outputs.items():
            self.memories[at].store(row[at], span, values[node])

    def prefetch(self, arrays: Iterable[int], row: list[Value], span: Span, ahead: int = 0) -> None:
        if self.vectors.machine.prefetches_well:
            arrays, ahead = () if self.loop.light else arrays, min(ahead, _NEAR_PREFETCH_BYTES)
        if span.limit is None:
            for at in arrays:
                self.memories[at].prefetch(row[at], span, ahead)

    def spans(self, start: Operand, stop: Operand, *changed: Variable, head: Value | None = None) -> Iterator[Span]:
        """Write the loops over some columns. It yields twice, for the caller to write each loop's body.

        The first loop takes whole unrolled iterations. The second takes the remaining columns one masked group at a
        time, and also the first `head` columns, if that is given.
        """
        writer, width = self.writer, self.lanes * self.unroll // self.rows_at_once
        overreads = any(access.has_gaps(self.loop.channels) for access in self.loop.accesses)
        unrolled_stop = writer.binary("sub", stop, width - 1 + overreads)
        column = writer.variable(start)

        def both_loops(unrolled_stop: Operand, stop: Operand) -> Iterator[Span]:
            with writer.range(column, unrolled_stop, width, *changed):
                yield Span(column.value, self.unroll)
            with writer.while_(lambda: writer.compare("icmp slt", column.value, stop), column, *changed):
                count = writer.minimum(writer.binary("sub", stop, column.value), self.lanes)
                yield Span(column.value, self.rows_at_once, count)
                column.set(writer.binary("add", column.value, count))

        if head is None:
            yield from both_loops(unrolled_stop, stop)
            return
        # The pair runs twice, first on the head alone, so that the masked body need not be compiled a second time.
        with writer.while_(lambda: writer.compare("icmp slt", column.value, stop), column, *changed):
            in_head = writer.compare("icmp slt", column.value, head)
            masked_stop = writer.select(in_head, head, stop)
            yield from both_loops(writer.select(in_head, 0, unrolled_stop), masked_stop)

    def columns_until_aligned(self, row: list[Value], at: int) -> Value | None:
        """How many columns to do first, so that no later store to this array straddles two cache lines."""
        writer, memory = self.writer, self.memories[at]
        if memory.access.step != (channels := self.loop.channels):
            return None
        # Solve address + head * (bytes of a column) = 0, modulo a vector. Of those bytes, only 3 is not a power of two.
        address, odd = writer.cast("ptrtoint", row[at], I64), 3 if channels == 3 else 1
        index = writer.binary("lshr", address, (memory.size * channels // odd).bit_length() - 1)
        head = writer.binary("and", writer.binary("mul", index, -pow(odd, -1, self.lanes)), self.lanes - 1)
        if memory.access.streams:  # such a store faults unless it is aligned, which an unaligned array never is
            never = writer.compare("icmp ne", writer.binary("and", address, memory.size - 1), 0)
            return writer.select(never, COLUMNS, writer.minimum(head, COLUMNS))
        return writer.select(writer.compare("icmp sgt", COLUMNS, _FEWEST_VECTORS_TO_ALIGN * self.lanes), head, 0)


class ElementwiseTile(Tile):
    """For a program with no reduction: one pass over each row."""

    description = "element-wise"

    def write_loops(self) -> None:
        first_output, masked = len(self.program.inputs), self.lowered(self.program.outputs)
        # Branches add code, so only the unrolled loop of a short formula has them. The bits are the same either way.
        unrolled = self.lowered(self.program.outputs, self.program.cost <= _MOST_COST_FOR_FULL_UNROLL)
        mode: Values = {}
        self.vectors.hoist([node for node in walk(unrolled) if node is exponentials.IS_FLUSHING], mode)
        with self.writer.range(0, ROWS, 1) as index:
            row = self.row(index)
            values = {**mode, **self.invariant_inputs(row)}
            self.vectors.hoist([*masked, *unrolled], values)
            for span in self.spans(0, COLUMNS, head=self.columns_until_aligned(row, first_output)):
                outputs = unrolled if span.limit is None else masked
                if self.loop.stored_together:  # the outputs share their cache lines, so one is prefetched for all
                    self.prefetch(range(first_output + 1), row, span, _PREFETCH_BYTES)
                    self._store_together(outputs, values, row, span)
                else:
                    self.prefetch(range(len(row)), row, span, _PREFETCH_BYTES)
                    self.store(dict(enumerate(outputs, first_output)), values, row, span)

    def _store_together(self, outputs: Sequence[Node], values: Values, row: list[Value], span: Span) -> None:
        """Each output alone has gaps, but together they fill whole vectors."""
        order, values = self.loop.stored_together, self.compute(outputs, values, row, span)
        first = len(self.program.inputs) + order[0]
        access = self.loop.accesses[first]._replace(channel_step=1)
        whole = Memory(self.vectors, self.memories[first].type, access, channels=len(order))
        whole.store_channels(row[first], span, [values[outputs[number]] for number in order])
