"""The compiled function of a program, which computes one tile of rows and columns:

    void tile(char **pointers, int64 strides[3][arrays], int64 rows, int64 columns, char *scratch)

The arrays are the program's inputs and then its outputs. `pointers` has each one's first element in the tile. The
strides are in bytes: first every array's from channel to channel, then from column to column, then from row to row.

Vectors always run along the columns. The planner decides which axis of the arrays that is.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from actkit.backends.cpu.codegen import transpose, unrolling
from actkit.backends.cpu.codegen.access import Accessor, Span, VectorAccess
from actkit.backends.cpu.codegen.builder import I64, POINTER, Operand, Value, Variable, Writer
from actkit.backends.cpu.codegen.machine import Machine, Prefetch
from actkit.backends.cpu.codegen.vector import Values, Vectors, scope
from actkit.ir import ops
from actkit.ir.node import Node, walk
from actkit.ir.program import Program
from actkit.lower.target import Reciprocals
from actkit.support.imports import late_import

POINTERS, STRIDES, SCRATCH = (Value(POINTER, name) for name in ("%pointers", "%strides", "%scratch"))
ROWS, COLUMNS = Value(I64, "%rows"), Value(I64, "%columns")
Row = list[Value] | dict[int, Value]  # for each array, where a row begins

_PREFETCH_BYTES = 1024  # 16 cache lines, about as many misses as a core can have under way
_FEWEST_VECTORS_TO_ALIGN = 32  # in a shorter row, the extra masked iteration costs more than split stores do
_MOST_NODES_WRITTEN_TWICE = 1000  # beside a longer formula a mask costs nothing, so the masked loop takes every column


class Loop(NamedTuple):
    """All that a tile function is compiled for, beside its program. It holds no count of rows or columns."""

    strategy: type["Tile"]
    accesses: tuple[VectorAccess, ...]  # of the inputs, then of the outputs
    channels: int = 1  # the length of a short innermost axis, which stays interleaved in the vectors
    saves: bool = True  # whether a row's costly values are saved between passes, or are computed again
    few_rows: bool = False  # chooses the shape of the buffers of transposed arrays
    reduced: tuple[bool, ...] = ()  # in a row loop, for each output, whether it has one value for each row
    light: bool = False  # a light program on long contiguous rows, which does best with more and narrower registers
    short_rows: bool = False  # too short for an unrolled iteration, which would leave them all to the masked loop
    most_lanes: int = 64  # elements that are transposed, or moved one by one, do better with fewer
    stored_together: tuple[int, ...] = ()  # if the outputs are one array's channels, their numbers in memory order

    def source(self, program: Program, machine: Machine) -> str:
        """The LLVM IR of the tile function."""
        return self.strategy(program, self, machine).source()


class Tile(ABC):
    """Writes a tile function. A subclass is one strategy: it says in what order the tile is visited."""

    description: ClassVar[str]

    def __init__(self, program: Program, loop: Loop, machine: Machine) -> None:
        """Nothing is lowered or written yet, as the planner makes a tile just to ask for its `scratch_bytes`."""
        self.program, self.loop, self.machine, self.writer = program, loop, machine, Writer()
        self.types = [node.type for node in (*program.inputs, *program.outputs)]
        self.first_output = len(program.inputs)
        self.invariant = {node: None for node, each in zip(program.inputs, loop.accesses) if self.is_invariant(each)}
        self.lanes = min(unrolling.lanes_for(program, machine, light=loop.light), loop.most_lanes)
        self.vectors = Vectors(self.writer, machine, self.lanes)
        count = unrolling.vectors_per_iteration(program, self.invariant, any(x.is_gathered for x in loop.accesses))
        channels = len(loop.stored_together) or loop.channels
        self.unroll = unrolling.LIGHT_UNROLL if loop.light else max(1, count // channels)  # groups in an iteration
        if channels == 3 and count == unrolling.UNROLL and machine.register_bytes == 32 and not program.reductions:
            self.unroll = 2  # three vectors hide too little latency, and six are faster although they spill
        if loop.short_rows:
            self.unroll = 1
        self.overreads = any(access.has_gaps(loop.channels) for access in loop.accesses)
        self.rows_at_once = 1  # if more, the unrolled groups lie on that many rows instead of end to end
        self.scratch = SCRATCH  # what is left of it after the transposition buffers
        self.origins: list[Value] = []
        self.arrays: list[Accessor] = []

    def scratch_bytes(self, rows: int, columns: int) -> int:
        """The scratch memory that one thread needs for a tile of this size."""
        transposed = (type for type, access in zip(self.types, self.loop.accesses) if access.transposed)
        return sum(transpose.buffer_bytes(type, self.loop.few_rows) for type in transposed)

    @abstractmethod
    def write_loops(self) -> None:
        """Write the code that visits the whole tile."""

    def source(self) -> str:
        buffers = [self._add_array(at) for at in range(len(self.types))]
        for buffer in filter(None, buffers[: self.first_output]):
            buffer.fill(ROWS, COLUMNS)
        self.write_loops()
        for buffer in filter(None, buffers[self.first_output :]):
            buffer.drain(ROWS, COLUMNS)
        if any(access.streams for access in self.loop.accesses):
            self.writer.do("fence seq_cst")  # other threads need not see streamed stores without it
        outlining = late_import("actkit.backends.cpu.codegen.outlining")
        return str(outlining.modules(self.writer, "tile", [POINTERS, STRIDES, ROWS, COLUMNS, SCRATCH]))

    def _add_array(self, at: int) -> transpose.Buffer | None:
        writer, loop, buffer = self.writer, self.loop, None
        strides = [writer.load_word(STRIDES, axis * len(loop.accesses) + at) for axis in range(3)]
        origin = writer.load_word(POINTERS, at, POINTER)
        array = Accessor(self.vectors, self.types[at], loop.accesses[at], loop.channels, *strides)
        if array.access.transposed:  # the loops then see only the buffer
            buffer = transpose.Buffer(array, origin, self.scratch, loop.few_rows)
            origin, array = self.scratch, buffer.accessor
            self.scratch = writer.offset(self.scratch, transpose.buffer_bytes(array.type, loop.few_rows))
        self.origins.append(origin)
        self.arrays.append(array)
        return buffer

    def lowered(self, roots: Sequence[Node], branches_on_size: bool = False) -> tuple[Node, ...]:
        """The same values in primitives."""
        target = self.vectors.target_for(self.program)
        reciprocals = Reciprocals.IF_SHORT if self.machine.divides_quickly else Reciprocals.ALWAYS
        if ops.fma not in target.native or self.unroll * self.loop.channels == 1:
            reciprocals = Reciprocals.NEVER
        pipeline = late_import("actkit.lower.pipeline")
        return tuple(pipeline.for_loop(roots, target, self.invariant, reciprocals, branches_on_size))

    @staticmethod
    def is_invariant(access: VectorAccess) -> bool:
        """Whether an input stays the same through the innermost loop."""
        return access.step == 0

    def row(self, index: Operand) -> list[Value]:
        """Where each array's row begins."""
        return [self.writer.offset(at, index, array.row_stride) for at, array in zip(self.origins, self.arrays)]

    def load_invariants(self, row: list[Value], span: Span = Span(0, 1)) -> Values:  # noqa: B008
        return {node: self.arrays[node.index].load(row[node.index], span) for node in self.invariant}

    def compute(self, roots: Iterable[Node], values: Values, row: Row, span: Span) -> None:
        """Add the roots to `values`."""
        self.vectors.evaluate(roots, values, lambda node: self.arrays[node.index].load(row[node.index], span))

    def store(self, outputs: Mapping[int, Node], values: Values, row: Row, span: Span) -> None:
        """`outputs` are by position among the arrays. All loads come before any store, so an output may be an input."""
        with scope(values):
            self.compute(outputs.values(), values, row, span)
            for at, node in outputs.items():
                self.arrays[at].store(row[at], span, values[node])

    def prefetch(self, arrays: Iterable[int], row: list[Value], span: Span, ahead: int = 0) -> None:
        if span.limit is None:
            for at in arrays:
                self.arrays[at].prefetch(row[at], span, min(ahead, self.machine.prefetch.value))

    def prefetch_masked(self, arrays: Iterable[int], row: Row, span: Span) -> None:
        """Zen 5's own prefetcher ignores masked moves. Short rows have no others, and would take four times as long."""
        if span.limit is not None and self.machine.is_zen4_or_later:
            for at in arrays:
                self.arrays[at].prefetch(row[at], span, self.machine.prefetch.value)

    def spans(self, start: Operand, stop: Operand, *changed: Variable, head: Value | None = None) -> Iterator[Span]:
        """Write the loops over some columns. It yields for the caller to write each loop's body.

        The first loop takes whole unrolled iterations. The second takes the remaining columns one masked group at a
        time, and also the first `head` columns, if that is given.
        """
        writer, width = self.writer, self.lanes * self.unroll // self.rows_at_once
        unrolled_stop = writer.binary("sub", stop, width - 1 + self.overreads)
        column = writer.variable(start)

        def both_loops(unrolled_stop: Operand, stop: Operand) -> Iterator[Span]:
            if self.program.reductions or self.unroll > 1 or len(self.program.nodes) <= _MOST_NODES_WRITTEN_TWICE:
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
        writer, array, channels = self.writer, self.arrays[at], self.loop.channels
        if array.access.step != channels or self.loop.short_rows:
            return None
        # Solve address + head * (bytes of a column) = 0, modulo a vector. Of those bytes, only 3 is not a power of two.
        address, odd = writer.cast("ptrtoint", row[at], I64), 3 if channels == 3 else 1
        index = writer.binary("lshr", address, (array.size * channels // odd).bit_length() - 1)
        head = writer.binary("and", writer.binary("mul", index, -pow(odd, -1, self.lanes)), self.lanes - 1)
        if array.access.streams:  # such a store faults unless it is aligned, which an unaligned array never is
            never = writer.compare("icmp ne", writer.binary("and", address, array.size - 1), 0)
            return writer.select(never, COLUMNS, writer.minimum(head, COLUMNS))
        return writer.select(writer.compare("icmp sgt", COLUMNS, _FEWEST_VECTORS_TO_ALIGN * self.lanes), head, 0)


class ElementwiseTile(Tile):
    """For a program with no reduction: one pass over each row."""

    description = "element-wise"

    def write_loops(self) -> None:
        masked = self.lowered(self.program.outputs)
        # Branches add code, so only the unrolled loop of a short formula has them. The bits are the same either way.
        is_short = self.program.cost <= unrolling.MOST_COST_FOR_FULL_UNROLL
        unrolled = self.lowered(self.program.outputs, branches_on_size=True) if is_short else masked
        mode: Values = {}
        self.vectors.hoist([node for node in walk(unrolled) if node.op is ops.is_flushing], mode)
        with self.writer.range(0, ROWS, 1) as index:
            row = self.row(index)
            values = {**mode, **self.load_invariants(row)}
            self.vectors.hoist([*masked, *unrolled], values)
            for span in self.spans(0, COLUMNS, head=self.columns_until_aligned(row, self.first_output)):
                outputs = unrolled if span.limit is None else masked
                self.prefetch(self._prefetched(), row, span, _PREFETCH_BYTES)
                self.prefetch_masked(self._prefetched(), row, span)
                if self.loop.stored_together:
                    self._store_together(outputs, values, row, span)
                else:
                    self.store(dict(enumerate(outputs, self.first_output)), values, row, span)

    def _prefetched(self) -> range:
        """Outputs that are stored together share their cache lines, so one of them stands for all."""
        skips_inputs = self.machine.prefetch is Prefetch.SPARING and unrolling.is_light(self.program, self.machine)
        stop = self.first_output + 1 if self.loop.stored_together else len(self.arrays)
        return range(self.first_output if skips_inputs else 0, stop)

    def _store_together(self, outputs: Sequence[Node], values: Values, row: list[Value], span: Span) -> None:
        """Each output alone has gaps, but together they fill whole vectors."""
        order, values = self.loop.stored_together, dict(values)
        self.compute(outputs, values, row, span)
        first = self.first_output + order[0]
        access = self.loop.accesses[first]._replace(channel_step=1)
        whole = Accessor(self.vectors, self.types[first], access, channels=len(order))
        whole.store_channels(row[first], span, [values[outputs[number]] for number in order])
