"""The loops of a program that reduces one axis. They differ in which axis the vectors run along.

| strategy                     | a vector's lanes hold    | for                                           |
| ---------------------------- | ------------------------ | --------------------------------------------- |
| `ReducedAxisTile`            | neighbours in one row    | long rows: contiguous, or 2 to 4 interleaved  |
| `LongReducedAxisTile`        | the same                 | rows that leave the cache, or need one pass   |
| `InterleavedReducedAxisTile` | the same, four at once   | contiguous rows of up to 768                  |
| `LongInterleavedTile`        | the same                 | extremes of long rows that come from memory   |
| `BatchAxisTile`              | one element each of rows | rows of up to 16, and those that are strided  |
| `SweepingBatchAxisTile`      | the same                 | strided rows that need only one pass          |

A *row* of a reduction is all the elements that give one result. In the first four it is also a row of the tile. In
the last two it is a column of the tile, since vectors always run along the columns.
"""

from collections.abc import Iterator
from functools import cached_property

from actkit.backends.cpu.codegen.access import Span, VectorAccess
from actkit.backends.cpu.codegen.accumulator import MOST_BYTES_A_LANE, Accumulator, Arrangement
from actkit.backends.cpu.codegen.builder import Operand, Value, Variable
from actkit.backends.cpu.codegen.machine import Machine, Prefetch
from actkit.backends.cpu.codegen.passes import Iteration, RowTile
from actkit.backends.cpu.codegen.tile import COLUMNS, ROWS, Loop
from actkit.ir.program import Program
from actkit.schedule.row_passes import costs_per_element

MOST_CHEAP_COST = 10  # for each element; a norm costs less, and its gradient or a softmax more
_SWEPT_PREFETCH_BYTES = 512  # on Zen 3, 256 and 1,024 were slower, and with one input none helped


class ReducedAxisTile(RowTile):
    """Each lane reduces a share of a row, and then the lanes are combined."""

    description = "vectors along the reduced axis"
    length = COLUMNS

    def scratch_places(self, rows: int, columns: int) -> int:
        return (columns + self.lanes) * self.rows_at_once  # the last, masked, vector is saved whole

    def arrangement(self) -> Arrangement:
        return Arrangement(self.unroll, self.rows_at_once, share_a_row=True, channels=self.loop.channels)

    def write_loops(self) -> None:
        writer = self.writer
        band = writer.ceil_divide(ROWS, self.rows_at_once)
        with writer.range(0, band, 1) as index:
            self._row, self._next_row = self.row(index), self.row(writer.binary("add", index, 1))
            if self.rows_at_once > 1:
                # Where the last bands have too few rows, the first band's row is computed in place of each missing one.
                left = writer.binary("sub", ROWS, index)
                distances = [writer.binary("mul", band, at) for at in range(1, self.rows_at_once)]
                further = [writer.select(writer.compare("icmp slt", each, left), each, 0) for each in distances]
                for array in self.arrays:
                    array.interleave_rows(further)
            self.write_passes(self.load_invariants(self._row), self._row, Span(0, self.rows_at_once, limit=1))

    def iterations(self, number: int | None, start: Operand, stop: Operand, *changed: Variable) -> Iterator[Iteration]:
        head = None
        # A sum's order must not depend on addresses, and scratch memory is read as it was written.
        may_align = self.saved_in is not None or (self.rows_at_once > 1 and not self._saving.slots)
        if number == self.storing_pass and may_align:
            head = self.columns_until_aligned(self._row, self.saved_in or min(self.full_outputs))
        for span in self.spans(start, stop, *changed, head=head):
            self.prefetch_in_pass(number, span)
            yield Iteration(self._row, span, span.column, self.writer.binary("mul", span.column, self.rows_at_once))

    @cached_property
    def _is_cheap(self) -> bool:
        return sum(costs_per_element(self.program, self.invariant).values()) <= MOST_CHEAP_COST

    def prefetch_in_pass(self, number: int | None, span: Span) -> None:
        """The first pass waits for memory, so the second, if there is one, asks for the next row's inputs."""
        if self.machine.prefetch is Prefetch.SPARING and self._is_cheap:
            # No pass has time to spare, and on Zen 3 the next row would only push this one out of the cache.
            # Its own prefetcher keeps up with one row's loads, but not with those of several.
            if self.rows_at_once > 1 and number == 0:
                self.prefetch(range(self.first_output), self._row, span, self.machine.prefetch.value)
            elif self.rows_at_once == 1 and number == self.storing_pass:
                self.prefetch(self.full_outputs, self._row, span, self.machine.prefetch.value)
            return
        last = self.storing_pass if self.full_outputs else self.storing_pass - 1
        if number == min(1, last):
            self.prefetch(range(self.first_output), self._next_row, span)
        if number == self.storing_pass - 1:
            for at in self.full_outputs:  # one that holds a saved value is being written already
                self.prefetch([at], self._next_row if at == self.saved_in else self._row, span)


class LongReducedAxisTile(ReducedAxisTile):
    """Each pass prefetches within its own row. The next would leave the cache before its turn, or needs no help."""

    description = "vectors along the reduced axis, which is long"

    def prefetch_in_pass(self, number: int | None, span: Span) -> None:
        stores, saves = number == self.storing_pass, self.saved_in is not None
        inputs = () if stores and saves else range(self.first_output)
        outputs = self.full_outputs if stores or (saves and number == self.storing_pass - 1) else ()
        self.prefetch([*inputs, *outputs], self._row, span, self.machine.prefetch.value)


class InterleavedReducedAxisTile(ReducedAxisTile):
    """Each unrolled group takes a row of its own. The waits for their reductions, long beside a short row, overlap.

    The tile is cut into a band of rows for each group. So each group reads a stream that runs on in order, which a
    processor's prefetcher can follow.
    """

    description = "vectors along the reduced axis, several rows at once"

    def __init__(self, program: Program, loop: Loop, machine: Machine) -> None:
        super().__init__(program, loop, machine)
        self.rows_at_once = self.unroll


class LongInterleavedTile(InterleavedReducedAxisTile, LongReducedAxisTile):
    """Memory delivers four streams about a third faster than one."""

    description = "vectors along the reduced axis, several long rows at once"


class BatchAxisTile(RowTile):
    """Each lane has a whole reduction to itself."""

    description = "vectors along a batch axis"
    length = ROWS

    @staticmethod
    def is_invariant(access: VectorAccess) -> bool:
        return access.one_row

    def scratch_places(self, rows: int, columns: int) -> int:
        return rows * self.lanes * self.unroll

    def arrangement(self) -> Arrangement:
        return Arrangement(self._span.groups, self._span.groups, share_a_row=False)

    def each_span(self) -> Iterator[Span]:
        """Write the loops over the columns. Within them, `_span` is the columns that are being reduced."""
        for span in self.spans(0, COLUMNS):
            self._span = span
            yield span

    def write_loops(self) -> None:
        for span in self.each_span():
            self.write_passes(self.load_invariants(self.origins, span), self.origins, span)

    def iterations(self, number: int | None, start: Operand, stop: Operand, *changed: Variable) -> Iterator[Iteration]:
        with self.writer.range(start, stop, 1, *changed) as index:
            place = self.writer.binary("mul", index, self.lanes * self.unroll)
            row = _LazyRow(self, index) if self.has_many_passes else self.row(index)
            self.prefetch_masked(range(self.first_output) if number == 0 else (), row, self._span)
            self.prefetch_masked(self.full_outputs if number == self.storing_pass else (), row, self._span)
            yield Iteration(row, self._span, index, place)


class _LazyRow(dict[int, Value]):
    """A long chain may have a number among its inputs for each pass, so a pass finds the rows of only those it uses."""

    def __init__(self, tile: BatchAxisTile, index: Value) -> None:
        self._tile, self._index = tile, index

    def __missing__(self, at: int) -> Value:
        return self._tile.writer.offset(self._tile.origins[at], self._index, self._tile.arrays[at].row_stride)


class SweepingBatchAxisTile(BatchAxisTile):
    """Takes a block of the tile's rows across all its columns before the next, while the totals wait in scratch memory.

    A block's rows are spread evenly over the tile: of 88 rows, the first block has rows 0, 11, 22 and so on. Memory is
    then read as a few streams that each run on in order, which is all that a processor's prefetcher can follow.
    """

    description = "vectors along a batch axis, a block of rows at a time"

    def scratch_bytes(self, rows: int, columns: int) -> int:
        return (columns + self.lanes) * (MOST_BYTES_A_LANE * len(self.program.reductions))

    def write_loops(self) -> None:
        (work,) = self.order
        for _ in self.each_span():
            self._store_totals(self.accumulators(work))
        fewest = self.writer.ceil_divide(ROWS, self.block_length())
        self._blocks = self.writer.binary("or", fewest, 1)  # rows that lie 2**n bytes apart share a set of the cache
        with self.writer.range(0, self._blocks, 1) as start:
            for span in self.each_span():
                accumulators = self._resumed(self.accumulators(work))
                known = self.load_invariants(self.origins, span)
                self.vectors.hoist([node.args[0] for node in work.results], known)
                self.write_block(0, (start, ROWS), accumulators, known, saving=[])
                self._store_totals(accumulators)
        for span in self.each_span():
            known = {each.reduction: each.result() for each in self._resumed(self.accumulators(work))}
            self.store(self.reduced_outputs, known, self.origins, span)

    def iterations(self, number: int | None, start: Operand, stop: Operand, *changed: Variable) -> Iterator[Iteration]:
        with self.writer.range(start, stop, self._blocks, *changed) as index:
            row = self.row(index)
            if self.machine.is_zen4_or_later:  # Zen 5 loses the streams unless every load, masked too, asks further on
                for at in self._swept:
                    self.arrays[at].prefetch(row[at], self._span, 2 * _SWEPT_PREFETCH_BYTES)
            elif len(self._swept) > 1:
                self.prefetch(self._swept, row, self._span, _SWEPT_PREFETCH_BYTES)
            yield Iteration(row, self._span, index, 0)

    @property
    def _swept(self) -> list[int]:
        """The inputs that move with both the rows and the columns."""
        accesses = self.loop.accesses[: self.first_output]
        return [at for at, access in enumerate(accesses) if access.step != 0 and not access.one_row]

    def block_length(self) -> int:
        """Each row is a stream, and a set of the first-level cache may hold only eight lines."""
        return max(1, super().block_length() // 2)

    def _resumed(self, accumulators: list[Accumulator]) -> list[Accumulator]:
        for total, pointer in self._totals_in_scratch(accumulators):
            total.set(self.writer.load(total.value.type, pointer))
        return accumulators

    def _store_totals(self, accumulators: list[Accumulator]) -> None:
        for total, pointer in self._totals_in_scratch(accumulators):
            self.writer.store(total.value, pointer)

    def _totals_in_scratch(self, accumulators: list[Accumulator]) -> Iterator[tuple[Variable, Value]]:
        """Each total, with its place. Those of one group of columns lie together."""
        groups, totals = self._span.groups, [total for accumulator in accumulators for total in accumulator.totals]
        sizes = [total.value.type.element_bytes for total in totals[::groups]]
        first = self.writer.offset(self.scratch, self._span.column, sum(sizes))
        for at, total in enumerate(totals):
            yield total, self.writer.offset(first, (at % groups * sum(sizes) + sum(sizes[: at // groups])) * self.lanes)
