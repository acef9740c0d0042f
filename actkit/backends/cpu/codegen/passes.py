"""Write the passes of a program that reduces one axis, in the order that `schedule.row_passes` gives.

All the passes over a row run before the next row's, so one that fits in cache is read from memory once. A costly value
that a later pass needs is saved: in the output that is about to replace it if it can be, and else in scratch memory.
The loops that a pass runs in are a subclass's: see rows.py.
"""

from abc import abstractmethod
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from actkit.backends.cpu.codegen.access import Span
from actkit.backends.cpu.codegen.accumulator import Accumulator, Arrangement, accumulator_for
from actkit.backends.cpu.codegen.builder import Operand, Value, Variable
from actkit.backends.cpu.codegen.machine import Machine
from actkit.backends.cpu.codegen.tile import Loop, Tile
from actkit.backends.cpu.codegen.vector import Parts, Values, assign, spread, values_of
from actkit.ir import types
from actkit.ir.node import Node, walk
from actkit.ir.program import Program, varying
from actkit.schedule.row_passes import RowBranch, RowPass, carried_values, frontier, in_order, reads_after_saving


class Iteration(NamedTuple):
    """The elements that one iteration of a pass works on."""

    pointers: list[Value]  # for each array, where the tile's current row begins
    span: Span
    position: Operand  # of its first element along the reduced axis
    place: Operand  # how many elements come before these in scratch memory


class RowTile(Tile):
    length: Value  # of the reduced axis

    def __init__(self, program: Program, loop: Loop, machine: Machine) -> None:
        super().__init__(program, loop, machine)
        self.saved = self._worth_saving() if loop.saves else []
        self.saved_in = self._saving_output()  # if None, they are saved in scratch memory
        self._stored: list[Node] = []  # those that the passes so far have stored

    def _worth_saving(self) -> list[Node]:
        """The costly values that a later pass needs. Gathering an input counts as costly."""
        gathered = {node for node, access in zip(self.program.inputs, self.loop.accesses) if access.is_gathered}
        costly = {node for node in varying(self.program.nodes) if node.op.cost > 1 or node in gathered}
        carried = (node for nodes in carried_values(self.program.outputs, costly) for node in nodes)
        return [node for node in dict.fromkeys(carried) if node.type is not types.bool_]

    def _saving_output(self) -> int | None:
        """The array, if any, that holds the one saved value. It may be an input too, so none may be read after it."""
        if len(self.saved) != 1 or self.loop.channels > 1:
            return None
        for at, is_reduced in enumerate(self.loop.reduced, self.first_output):
            if self.types[at] is self.saved[0].type and self.loop.accesses[at].step == 1 and not is_reduced:
                return None if reads_after_saving(self.program.outputs, self.saved[0], self.invariant) else at
        return None

    def scratch_bytes(self, rows: int, columns: int) -> int:
        each = sum(node.type.bits // 8 for node in self.saved) * self.loop.channels if self.saved_in is None else 0
        return super().scratch_bytes(rows, columns) + each * self.scratch_places(rows, columns)

    def source(self) -> str:
        lowered, count = self.lowered([*self.program.outputs, *self.saved]), len(self.program.outputs)
        outputs, self.saved = lowered[:count], list(lowered[count:])
        # A decomposition may contain the saved value, which is then saved sooner, or go past it to an input, as that
        # of flush(exp(x)) does. No scratch memory was planned for the value, so each pass then computes it.
        if self.saved_in is not None and reads_after_saving(outputs, self.saved[0], self.invariant):
            self.saved, self.saved_in = [], None
        placed = [*zip(enumerate(outputs, self.first_output), self.loop.reduced)]
        self.reduced_outputs = dict(output for output, is_reduced in placed if is_reduced)
        self.full_outputs = dict(output for output, is_reduced in placed if not is_reduced)
        self.order = in_order(outputs)
        # The passes are numbered from 0, and one that stores the full outputs comes after all that reduce.
        self.storing_pass = sum(isinstance(each, RowPass) for each in self.order)
        return super().source()

    # What a strategy supplies

    @abstractmethod
    def scratch_places(self, rows: int, columns: int) -> int:
        """How many elements of each saved value there must be room for."""

    @abstractmethod
    def iterations(self, number: int | None, start: Operand, stop: Operand, *changed: Variable) -> Iterator[Iteration]:
        """Write a pass's loops over a range of the reduced axis, and yield for each body. A branch's has no number."""

    @abstractmethod
    def arrangement(self) -> Arrangement:
        """That of the rows which are being reduced together."""

    # The passes

    def block_length(self) -> int:
        return self.arrangement().block_length(self.lanes, self.program.reductions)

    def write_passes(self, known: Values, destination: list[Value], span: Span) -> None:
        """`known` has the values that are constant in a row. The reduced outputs go to `span`."""
        self._stored = []
        self._reduce(self.order, known, iter(range(self.storing_pass)))
        if outputs := [*self.full_outputs.values()]:
            self.vectors.hoist(outputs, known)
            for at in self.iterations(self.storing_pass, 0, self.length):
                self.store(self.full_outputs, self._reload(outputs, known, at), at.pointers, at.span)
        self.store(self.reduced_outputs, known, destination, span)

    def _reduce(self, order: list[RowPass | RowBranch], known: Values, numbers: Iterator[int]) -> None:
        """Adds the results to `known`."""
        for each in order:
            if isinstance(each, RowPass):
                results = self._write_pass(next(numbers, None), each, known)
            else:
                results = self._write_branch(each, known)
            known.update(zip(each.results, results))

    def _write_pass(self, number: int | None, work: RowPass, known: Values) -> list[Parts]:
        self.vectors.hoist(work.terms, known)
        needed = set(walk(work.terms, {*known, *self._stored}))
        saving = [node for node in self.saved if node in needed and number is not None]  # a branch may be skipped
        accumulators = self.accumulators(work)
        totals = [total for accumulator in accumulators for total in accumulator.totals]
        with self.writer.range(0, self.length, self.block_length(), *totals) as start:
            self.write_block(number, start, accumulators, known, saving)
        self._stored += saving
        return [accumulator.result() for accumulator in accumulators]

    def accumulators(self, work: RowPass | RowBranch) -> list[Accumulator]:
        return [accumulator_for(self.vectors, node, self.arrangement()) for node in work.results]

    def write_block(
        self, number: int | None, start: Value, accumulators: list[Accumulator], known: Values, saving: list[Node]
    ) -> None:
        terms = [accumulator.reduction.args[0] for accumulator in accumulators]
        stop = self.writer.minimum(self.writer.binary("add", start, self.block_length()), self.length)
        changed = [variable for accumulator in accumulators for variable in accumulator.begin_block()]
        for at in self.iterations(number, start, stop, *changed):
            values = self.compute([*terms, *saving], self._reload(terms, known, at), at.pointers, at.span)
            for node in saving:
                self._save(node, values[node], at)
            for accumulator, term in zip(accumulators, terms):
                accumulator.add(values[term], at.span, at.position)
        for accumulator in accumulators:
            accumulator.end_block()

    def _write_branch(self, branch: RowBranch, known: Values) -> list[Parts]:
        """A row for which the condition holds takes the fast sides, whatever the rows beside it need."""
        writer, vectors, count = self.writer, self.vectors, self.arrangement().result_parts
        vectors.evaluate([branch.ok, *branch.fast], known, known.__getitem__)  # they need no input that varies
        results = [writer.variables(spread(known[node], count)) for node in branch.fast]
        some_fail = writer.binary("xor", vectors.across("and", known[branch.ok]), 1)
        with writer.if_(some_fail, *(part for parts in results for part in parts), unlikely=True):
            inside = ChainMap({}, known)  # what is computed in the branch does not exist after it
            self._reduce(in_order(branch.general, inside), inside, numbers=iter(()))
            vectors.evaluate(branch.general, inside, inside.__getitem__)
            for parts, node in zip(results, branch.general):
                assign(parts, vectors.select(known[branch.ok], values_of(parts), inside[node]))
        return [*map(values_of, results)]

    # Saved values

    def _save(self, node: Node, parts: Parts, at: Iteration) -> None:
        if self.saved_in is not None:
            return self.arrays[self.saved_in].store(at.pointers[self.saved_in], at.span, parts)
        pointers = self._in_scratch(node, at)
        for part, pointer in zip(spread(parts, len(pointers)), pointers):
            self.writer.store(part, pointer)

    def _reload(self, roots: Sequence[Node], known: Values, at: Iteration) -> Values:
        """A copy of `known`, with those of the stored values that the roots need."""
        values, read = dict(known), frontier(roots, {*known, *self._stored})
        for node in filter(read.__contains__, self._stored):
            if self.saved_in is not None:
                values[node] = self.arrays[self.saved_in].load(at.pointers[self.saved_in], at.span)
            else:
                values[node] = [self.writer.load(self.vectors.type(node.type), x) for x in self._in_scratch(node, at)]
        return values

    def _in_scratch(self, node: Node, at: Iteration) -> list[Value]:
        """A pointer for each vector. The saved values of a vector lie together, so no address depends on a length."""
        sizes, channels = [saved.type.bits // 8 for saved in self.saved], self.loop.channels
        first = self.writer.offset(self.scratch, at.place, sum(sizes) * channels)
        before, parts = sum(sizes[: self.saved.index(node)]), range(at.span.groups * channels)
        return [self.writer.offset(first, (part * sum(sizes) + before) * self.lanes) for part in parts]
