"""Tile functions for programs that reduce one axis. Here a *slice* is all the elements that give one result.

The reductions are sorted into passes. All the passes over a slice run before the next, so one that fits in cache is
read from memory once. Softmax has three:

    pass 1    m = max(x)
    pass 2    e = exp(x - m), which is saved;  s = sum(e)
    last      e is reloaded, and e / s is stored

A value is saved in the output that is about to replace it if it can be, and otherwise in scratch memory.
`RowTile` writes those passes. Its subclasses differ in which axis the vectors run along:

| strategy                     | a vector's lanes hold      | for                                             |
| ---------------------------- | -------------------------- | ----------------------------------------------- |
| `ReducedAxisTile`            | neighbours in one slice    | long slices: contiguous, or 2 to 4 interleaved  |
| `LongReducedAxisTile`        | the same                   | slices that leave the cache, or need one pass   |
| `InterleavedReducedAxisTile` | the same, several at once  | contiguous slices of dozens; off Zen, hundreds  |
| `BatchAxisTile`              | one element each of slices | very short slices, and those that are strided   |
| `SweepingBatchAxisTile`      | the same                   | strided slices that need only one pass          |
"""

from abc import abstractmethod
from collections import ChainMap
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from actkit.backends.cpu.codegen.access import Access, Span
from actkit.backends.cpu.codegen.accumulator import MOST_BYTES_A_LANE, Accumulator, Lanes, accumulator_for
from actkit.backends.cpu.codegen.builder import I1, Operand, Value, Variable
from actkit.backends.cpu.codegen.machine import Machine
from actkit.backends.cpu.codegen.tile import COLUMNS, ROWS, Loop, Tile, lanes_for, unroll_for
from actkit.backends.cpu.codegen.vector import Parts, Values
from actkit.ir.node import Node, walk
from actkit.ir.program import Program
from actkit.schedule import row_passes as passes

_IN_A_BRANCH = -1  # as the number of a pass
_LONG_PREFETCH_BYTES = 4096  # a page, where the processor's own prefetcher stops; 1,024 and 16,384 were slower
_SWEPT_PREFETCH_BYTES = 512  # two iterations on; 256 and 1,024 were slower, and with one input none helped


def saved_values(program: Program, loop: Loop) -> list[Node]:
    gathered = {node for node, access in zip(program.inputs, loop.accesses) if access.is_gathered}
    return passes.saved_values(program, gathered) if loop.saves else []


class Iteration(NamedTuple):
    """The elements that one iteration of a pass works on."""

    pointers: list[Value]  # for each array, where the tile's current row begins
    span: Span
    position: Operand  # of its first element in the slice
    place: Operand  # how many elements come before these in scratch memory


class RowTile(Tile):
    def __init__(self, program: Program, loop: Loop, machine: Machine) -> None:
        super().__init__(program, loop, machine)
        lowered = self.lowered([*program.outputs, *saved_values(program, loop)])
        self.outputs, self.saved = lowered[: len(program.outputs)], list(lowered[len(program.outputs) :])
        placed = [*zip(enumerate(self.outputs, len(program.inputs)), loop.reduced)]
        self.reduced_outputs = dict(output for output, is_reduced in placed if is_reduced)
        self.full_outputs = dict(output for output, is_reduced in placed if not is_reduced)
        self.saved_in = self.saving_output(program, loop)
        # An expansion may hold the saved value, which is then saved sooner, or go past it to an input, as flush(exp(x))
        # does. No scratch memory was planned for the value, so each pass then computes it.
        constant = self._constant_inputs(program, loop)
        if self.saved_in is not None and passes.reads_after_saving(self.outputs, self.saved[0], constant):
            self.saved, self.saved_in = [], None
        self.order = [*passes.in_order(self.outputs)]
        self.reducing_passes = sum(isinstance(each, passes.Pass) for each in self.order)

    @classmethod
    def _constant_inputs(cls, program: Program, loop: Loop) -> set[Node]:
        return {node for node, access in zip(program.inputs, loop.accesses) if cls.is_invariant(access)}

    @classmethod
    def saving_output(cls, program: Program, loop: Loop) -> int | None:
        """The array, if any, that holds the one saved value. It may be an input too, so none may be read after it."""
        saved, count = saved_values(program, loop), len(program.inputs)
        constant = cls._constant_inputs(program, loop)
        if len(saved) != 1 or loop.channels > 1 or passes.reads_after_saving(program.outputs, saved[0], constant):
            return None
        for at, (node, access, is_reduced) in enumerate(
            zip(program.outputs, loop.accesses[count:], loop.reduced), count
        ):
            if node.type == saved[0].type and access.step == 1 and not is_reduced:
                return at
        return None

    @classmethod
    def scratch_bytes(cls, program: Program, loop: Loop, machine: Machine, rows: int, columns: int) -> int:
        saved = saved_values(program, loop) if cls.saving_output(program, loop) is None else []
        each = sum(node.type.bits // 8 for node in saved) * loop.channels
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
    def arrangement(self) -> Lanes:
        """That of the slices which are being reduced together."""

    # The passes

    def block_length(self) -> int:
        return self.arrangement().block_length(self.lanes, self.program.reductions)

    def write_passes(self, known: Values, destination: list[Value], span: Span) -> None:
        """`known` has the values that are constant in a slice. The reduced outputs go to `span`."""
        stored: list[Node] = []  # those of the saved values that an earlier pass has stored
        numbers = iter(range(self.reducing_passes))
        for each in self.order:
            if isinstance(each, passes.Pass):
                self._write_reducing_pass(next(numbers), each.reductions, known, stored)
            else:
                self._write_branch(each, known, stored)
        if outputs := [*self.full_outputs.values()]:
            self.vectors.hoist(outputs, known)
            for at in self.iterations(self.reducing_passes, 0, self.length):
                self.store(self.full_outputs, self._reload(outputs, stored, known, at), at.pointers, at.span)
        self.store(self.reduced_outputs, known, destination, span)

    def _write_reducing_pass(self, number: int, reductions: Sequence[Node], known: Values, stored: list[Node]) -> None:
        """Adds the results to `known`, and what it saves to `stored`."""
        writer, operands = self.writer, [node.args[0] for node in reductions]
        self.vectors.hoist(operands, known)
        needed = set(walk(operands, {*known, *stored}))
        saving = [node for node in self.saved if node in needed and number != _IN_A_BRANCH]
        accumulators = {node: accumulator_for(self.vectors, node, self.arrangement()) for node in reductions}
        block = self.block_length()
        with writer.range(0, self.length, block, *(v for one in accumulators.values() for v in one.totals)) as start:
            self.write_block(number, start, accumulators, known, stored, saving)
        stored += saving
        known.update({node: accumulator.result() for node, accumulator in accumulators.items()})

    def write_block(
        self,
        number: int,
        start: Value,
        accumulators: dict[Node, Accumulator],
        known: Values,
        stored: Sequence[Node] = (),
        saving: Sequence[Node] = (),
    ) -> None:
        writer, operands = self.writer, [node.args[0] for node in accumulators]
        stop = writer.minimum(writer.binary("add", start, self.block_length()), self.length)
        for at in self.iterations(
            number, start, stop, *(v for one in accumulators.values() for v in one.begin_block())
        ):
            values = self.compute([*operands, *saving], self._reload(operands, stored, known, at), at.pointers, at.span)
            for node in saving:
                self._save(node, values[node], at)
            for accumulator, operand in zip(accumulators.values(), operands):
                accumulator.add(values[operand], at.span, at.position)
        for accumulator in accumulators.values():
            accumulator.end_block()

    def _write_branch(self, branch: passes.Branch, known: Values, stored: list[Node]) -> None:
        """A slice for which the shortcuts hold takes their fast sides, whatever the slices beside it need."""
        writer, (ok, shortcuts) = self.writer, branch
        fast, general = ([node.args[side] for node in shortcuts] for side in (1, 2))
        self._evaluate_once([ok, *fast], known)
        count = self.arrangement().results * self.arrangement().channels
        results = [[writer.variable(known[node][at % len(known[node])]) for at in range(count)] for node in fast]
        flags = reduce(partial(writer.binary, "and"), known[ok])
        all_ok = writer.call(I1, f"llvm.vector.reduce.and.{flags.type.suffix}", flags)
        with writer.if_(writer.binary("xor", all_ok, 1), *(part for parts in results for part in parts), rarely=True):
            inside = ChainMap({}, known)  # what is computed in the branch does not exist after it
            for each in [*passes.in_order(general, inside)]:
                if isinstance(each, passes.Pass):
                    self._write_reducing_pass(_IN_A_BRANCH, each.reductions, inside, stored)
                else:
                    self._write_branch(each, inside, stored)
            self._evaluate_once(general, inside)
            for parts, node in zip(results, general):
                for at, part in enumerate(parts):
                    part.set(
                        writer.select(known[ok][at % len(known[ok])], part.value, inside[node][at % len(inside[node])])
                    )
        known.update({node: [part.value for part in parts] for node, parts in zip(shortcuts, results)})

    def _evaluate_once(self, roots: Sequence[Node], known: Values) -> None:
        """Values that are constant in a slice. The inputs that they need are known already."""
        self.vectors.evaluate(roots, known, known.__getitem__)

    def _save(self, node: Node, parts: Parts, at: Iteration) -> None:
        if self.saved_in is not None:
            return self.memories[self.saved_in].store(at.pointers[self.saved_in], at.span, parts)
        for part, pointer in enumerate(self._in_scratch(node, at)):
            self.writer.store(parts[part % len(parts)], pointer)

    def _saved_value(self, node: Node, at: Iteration) -> Parts:
        if self.saved_in is not None:
            return self.memories[self.saved_in].load(at.pointers[self.saved_in], at.span)
        return [self.writer.load(self.vectors.type(node.type), part) for part in self._in_scratch(node, at)]

    def _in_scratch(self, node: Node, at: Iteration) -> list[Value]:
        """A pointer for each vector. The saved values of a vector lie together, so no address depends on a length."""
        sizes, channels = [saved.type.bits // 8 for saved in self.saved], self.loop.channels
        first = self.writer.offset(self.scratch, at.place, sum(sizes) * channels)
        before, parts = sum(sizes[: self.saved.index(node)]), range(at.span.groups * channels)
        return [self.writer.offset(first, (part * sum(sizes) + before) * self.lanes) for part in parts]

    def _reload(self, roots: Sequence[Node], stored: Sequence[Node], known: Values, at: Iteration) -> Values:
        """A copy of `known`, with those of the stored values that the roots need."""
        read = {*roots, *(arg for node in walk(roots, {*known, *stored}) for arg in node.args)}
        values = dict(known)
        for node in filter(read.__contains__, stored):
            values[node] = self._saved_value(node, at)
        return values


class ReducedAxisTile(RowTile):
    """Each row of the tile is a slice. Each lane reduces a share of it, and then the lanes are combined."""

    description = "vectors along the reduced axis"
    length = COLUMNS

    @staticmethod
    def scratch_places(lanes: int, unroll: int, rows: int, columns: int) -> int:
        return columns + lanes  # the last, masked, vector is saved whole

    def write_loops(self) -> None:
        band = self.writer.binary("udiv", self.writer.binary("add", ROWS, self.rows_at_once - 1), self.rows_at_once)
        with self.writer.range(0, band, 1) as index:
            self._row, self._next_row = self.row(index), self.row(self.writer.binary("add", index, 1))
            self.begin_rows(index, band)
            one_element = Span(0, self.rows_at_once, limit=1)
            self.write_passes(self.invariant_inputs(self._row), self._row, one_element)

    def begin_rows(self, index: Value, band: Value) -> None:
        """Called before the passes over row `index` of each band of that many rows."""

    def iterations(self, number: int, start: Operand, stop: Operand, *changed: Variable) -> Iterator[Iteration]:
        head = None
        if number == self.reducing_passes and self.saved_in is not None and self.rows_at_once == 1:
            head = self.columns_until_aligned(self._row, self.saved_in)  # a sum's order must not depend on addresses
        for span in self.spans(start, stop, *changed, head=head):
            self.prefetch_in_pass(number, span)
            yield Iteration(self._row, span, span.column, self.writer.binary("mul", span.column, self.rows_at_once))

    def prefetch_in_pass(self, number: int, span: Span) -> None:
        """Only the first pass waits for memory, so a later one asks for the next row's inputs, and for the outputs."""
        if number == (self.reducing_passes > 1 or bool(self.full_outputs)):
            self.prefetch(range(len(self.program.inputs)), self._next_row, span)
        if number == self.reducing_passes - 1:
            for at in self.full_outputs:
                self.prefetch([at], self._next_row if at == self.saved_in else self._row, span)

    def arrangement(self) -> Lanes:
        return Lanes(self.unroll, self.rows_at_once, share_a_slice=True, channels=self.loop.channels)


class LongReducedAxisTile(ReducedAxisTile):
    """Each pass prefetches within its own slice, as the next would be gone from the cache before its turn.

    It also takes the slices that gain nothing from such help: those of one pass, and on Zen those of some hundreds.
    """

    description = "vectors along the reduced axis, which is long"

    def prefetch_in_pass(self, number: int, span: Span) -> None:
        is_last, saves = number == self.reducing_passes, self.saved_in is not None
        inputs = () if is_last and saves else range(len(self.program.inputs))
        outputs = self.full_outputs if is_last or (saves and number == self.reducing_passes - 1) else ()
        self.prefetch([*inputs, *outputs], self._row, span, _LONG_PREFETCH_BYTES)


class InterleavedReducedAxisTile(ReducedAxisTile):
    """Each unrolled group takes a row of its own. The waits for their reductions, long beside a short row, overlap.

    The tile is cut into a band of rows for each group. So each group reads a stream that runs on in order, which a
    processor's prefetcher can follow.
    """

    description = "vectors along the reduced axis, several rows at once"

    def __init__(self, program: Program, loop: Loop, machine: Machine) -> None:
        super().__init__(program, loop, machine)
        self.rows_at_once = self.unroll

    @staticmethod
    def scratch_places(lanes: int, unroll: int, rows: int, columns: int) -> int:
        return (columns + lanes) * unroll

    def begin_rows(self, index: Value, band: Value) -> None:
        if self.rows_at_once > 1:
            # Where the last bands have too few rows, the first band's row is computed in place of each that is missing.
            writer, left = self.writer, self.writer.binary("sub", ROWS, index)
            distances = [writer.binary("mul", band, at) for at in range(1, self.rows_at_once)]
            further = [writer.select(writer.compare("icmp slt", each, left), each, 0) for each in distances]
            for memory in self.memories:
                memory.interleave_rows(further)


class BatchAxisTile(RowTile):
    """Each column of the tile is a slice, so each lane has a whole reduction to itself."""

    description = "vectors along a batch axis"
    length = ROWS

    @staticmethod
    def scratch_places(lanes: int, unroll: int, rows: int, columns: int) -> int:
        return rows * lanes * unroll

    @staticmethod
    def is_invariant(access: Access) -> bool:
        return access.one_row

    def each_span(self) -> Iterator[None]:
        """Write the loops over the columns. Within them, `_span` is the slices that are being reduced."""
        for span in self.spans(0, COLUMNS):
            self._span = span
            yield

    def write_loops(self) -> None:
        for _ in self.each_span():
            self.write_passes(self.invariant_inputs(self.origins, self._span), self.origins, self._span)

    def iterations(self, number: int, start: Operand, stop: Operand, *changed: Variable) -> Iterator[Iteration]:
        with self.writer.range(start, stop, 1, *changed) as index:
            place = self.writer.binary("mul", index, self.lanes * self.unroll)
            yield Iteration(self.row(index), self._span, index, place)

    def arrangement(self) -> Lanes:
        return Lanes(self._span.groups, self._span.groups, share_a_slice=False)


class SweepingBatchAxisTile(BatchAxisTile):
    """Takes a block of rows across all the columns before the next block, while the totals wait in scratch memory.

    A block's rows are spread evenly over the tile: of 176 rows, the first block has rows 0, 11, 22 and so on. Memory is
    then read as a few streams that each run on in order, which is all that a processor's prefetcher can follow.
    """

    description = "vectors along a batch axis, a block of rows at a time"

    @classmethod
    def scratch_bytes(cls, program: Program, loop: Loop, machine: Machine, rows: int, columns: int) -> int:
        return (columns + lanes_for(program, machine)) * (MOST_BYTES_A_LANE * len(program.reductions))

    def write_loops(self) -> None:
        for _ in self.each_span():
            self._store_totals(self._accumulators(resumed=False))
        block = self.block_length()
        fewest = self.writer.binary("udiv", self.writer.binary("add", ROWS, block - 1), block)
        self._blocks = self.writer.binary("or", fewest, 1)  # rows that lie 2**n bytes apart share a set of the cache
        with self.writer.range(0, self._blocks, 1) as start:
            for _ in self.each_span():
                accumulators, known = self._accumulators(resumed=True), self.invariant_inputs(self.origins, self._span)
                self.vectors.hoist([node.args[0] for node in accumulators], known)
                self.write_block(0, start, accumulators, known)
                self._store_totals(accumulators)
        for _ in self.each_span():
            known = {node: accumulator.result() for node, accumulator in self._accumulators(resumed=True).items()}
            self.store(self.reduced_outputs, known, self.origins, self._span)

    def iterations(self, number: int, start: Operand, stop: Operand, *changed: Variable) -> Iterator[Iteration]:
        with self.writer.range(start, ROWS, self._blocks, *changed) as index:
            row = self.row(index)
            if len(self._swept) > 1:
                self.prefetch(self._swept, row, self._span, _SWEPT_PREFETCH_BYTES)
            yield Iteration(row, self._span, index, 0)

    @property
    def _swept(self) -> list[int]:
        """The inputs that move with both the rows and the columns."""
        accesses = self.loop.accesses[: len(self.program.inputs)]
        return [at for at, access in enumerate(accesses) if access.step != 0 and not access.one_row]

    def block_length(self) -> int:
        """Each row of each input is a stream, so with several inputs a block has half as many rows."""
        return max(1, super().block_length() // (2 if len(self._swept) > 1 else 1))

    def _accumulators(self, resumed: bool) -> dict[Node, Accumulator]:
        (only_pass,) = self.order
        assert isinstance(only_pass, passes.Pass)
        accumulators = {node: accumulator_for(self.vectors, node, self.arrangement()) for node in only_pass.reductions}
        for total, pointer in self._homes(accumulators) if resumed else ():
            total.set(self.writer.load(total.value.type, pointer))
        return accumulators

    def _store_totals(self, accumulators: dict[Node, Accumulator]) -> None:
        for total, pointer in self._homes(accumulators):
            self.writer.store(total.value, pointer)

    def _homes(self, accumulators: dict[Node, Accumulator]) -> Iterator[tuple[Variable, Value]]:
        """Each total, with its place in scratch memory. Those of one group of columns lie together."""
        groups = self._span.groups
        totals = [total for accumulator in accumulators.values() for total in accumulator.totals]
        sizes = [total.value.type.element_bytes for total in totals[::groups]]
        first = self.writer.offset(self.scratch, self._span.column, sum(sizes))
        for at, total in enumerate(totals):
            yield total, self.writer.offset(first, (at % groups * sum(sizes) + sum(sizes[: at // groups])) * self.lanes)
