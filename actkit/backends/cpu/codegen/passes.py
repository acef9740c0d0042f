"""Write the passes of a program that reduces one axis, in the order that `schedule.row_passes` gives.

All the passes over a row run before the next row's, so one that fits in cache is read from memory once. A costly value
that a later pass needs is saved: in the output that is about to replace it if it can be, and else in scratch memory.
A program of many passes saves some cheap values too, and they take turns in a few slots of that memory.

The loops that a pass runs in are a subclass's: see rows.py.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from actkit.backends.cpu.codegen.access import Span
from actkit.backends.cpu.codegen.accumulator import Accumulator, Arrangement, accumulator_for
from actkit.backends.cpu.codegen.builder import Operand, Value, Variable
from actkit.backends.cpu.codegen.machine import Machine
from actkit.backends.cpu.codegen.tile import Loop, Row, Tile
from actkit.backends.cpu.codegen.vector import Parts, Values, assign, never_hoisted, scope, spread, values_of
from actkit.ir import types
from actkit.ir.node import Either, Node, walk
from actkit.ir.program import Program, varying
from actkit.schedule.row_passes import (
    MOST_RECOMPUTATIONS,
    RowBranch,
    RowPass,
    carried_values,
    count_passes,
    frontier,
    in_order,
    reads_after_saving,
)

Ends = tuple[Operand, Operand]  # where a block starts and stops along the reduced axis


class Iteration(NamedTuple):
    """The elements that one iteration of a pass works on."""

    pointers: Row  # the tile's current one
    span: Span
    position: Operand  # of its first element along the reduced axis
    place: Operand  # how many elements come before these in scratch memory


class _Saving(NamedTuple):
    """Which values are saved between passes, and where."""

    outputs: Sequence[Node]  # of the graph that those values belong to
    slots: dict[Node, int]
    starts: list[int]  # of each slot among an element's bytes in scratch memory; the last is the end of them all


class RowTile(Tile):
    length: Value  # of the reduced axis

    def __init__(self, program: Program, loop: Loop, machine: Machine) -> None:
        super().__init__(program, loop, machine)
        self.has_many_passes = len(program.reductions) > MOST_RECOMPUTATIONS < count_passes(program.outputs)
        if self.has_many_passes:
            if (key := ("saving", loop, machine)) not in program.cache:
                program.cache[key] = self._saving_in_turns()
            self._saving: _Saving = program.cache[key]
        else:
            self._saving = _in_slots(program.outputs, dict.fromkeys(self._worth_saving(), range(MOST_RECOMPUTATIONS)))
        self.saved_in = self._saving_output()  # if None, they are saved in scratch memory
        self._stored: dict[Node, int] = {}  # the values that the passes so far have left in their slots
        self._occupants: dict[int, Node] = {}  # the reverse

    def _worth_saving(self) -> list[Node]:
        """The costly values that a later pass needs. Gathering an input counts as costly."""
        gathered = {node for node, access in zip(self.program.inputs, self.loop.accesses) if access.is_gathered}
        costly = {node for node in varying(self.program.nodes) if node.op.cost > 1 or node in gathered}
        carried = carried_values(self.program.outputs, costly) if self.loop.saves else {}
        return [node for node in carried if node.type is not types.bool_]

    def _saving_in_turns(self) -> _Saving:
        """Only the lowered graph tells how long a value is needed, since a decomposition may go past an operand."""
        count = len(self.program.outputs)
        lowered = self.lowered([*self.program.outputs, *self._worth_saving()])
        outputs, changing = lowered[:count], never_hoisted(lowered, self.invariant)
        costly = changing.intersection(lowered[count:])
        return _in_slots(outputs, carried_values(outputs, costly, costly | {node for node in changing if node.args}))

    def _saving_output(self) -> int | None:
        """The array, if any, that holds the one saved value. It may be an input too, so none may be read after it."""
        if len(self._saving.slots) != 1 or self.loop.channels > 1 or self.has_many_passes:
            return None
        (saved,) = self._saving.slots
        for at, is_reduced in enumerate(self.loop.reduced, self.first_output):
            if self.types[at] is saved.type and self.loop.accesses[at].step == 1 and not is_reduced:
                return None if reads_after_saving(self.program.outputs, saved, self.invariant) else at
        return None

    def scratch_bytes(self, rows: int, columns: int) -> int:
        each = self._saving.starts[-1] * self.loop.channels if self.saved_in is None else 0
        return super().scratch_bytes(rows, columns) + each * self.scratch_places(rows, columns)

    def source(self) -> str:
        outputs, slots, starts = self._saving
        if not self.has_many_passes:
            lowered, count = self.lowered([*outputs, *slots]), len(outputs)
            outputs, slots = lowered[:count], dict(zip(lowered[count:], slots.values()))
            # A decomposition may contain the saved value, which is then saved sooner, or go past it to an input, as
            # that of flush(exp(x)) does. No scratch memory was planned for the value, so each pass then computes it.
            if self.saved_in is not None and reads_after_saving(outputs, lowered[count], self.invariant):
                slots, self.saved_in = {}, None
            self._saving = _Saving(outputs, slots, starts)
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
        return self.arrangement().block_length(self.lanes, self.program.ops)

    def write_passes(self, known: Values, destination: list[Value], span: Span) -> None:
        """`known` has the values that are constant in a row. The reduced outputs go to `span`."""
        self._stored, self._occupants = {}, {}
        self._reduce(self.order, known, iter(range(self.storing_pass)))
        if outputs := [*self.full_outputs.values()]:
            self.vectors.hoist(outputs, known, self._stored)
            for at in self.iterations(self.storing_pass, 0, self.length):
                with scope(known):
                    self._reload(outputs, known, at)
                    self.store(self.full_outputs, known, at.pointers, at.span)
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
        self.vectors.hoist(work.terms, known, self._stored)
        slots = {} if number is None else self._saving.slots  # a branch may be skipped
        needed = walk(work.terms, Either(known, self._stored))
        saving = sorted((node for node in needed if node in slots), key=slots.__getitem__)
        accumulators = self.accumulators(work)
        totals = [total for accumulator in accumulators for total in accumulator.totals]
        if any(accumulator.needs_blocks for accumulator in accumulators):
            with self.writer.range(0, self.length, self.block_length(), *totals) as start:
                stop = self.writer.minimum(self.writer.binary("add", start, self.block_length()), self.length)
                self.write_block(number, (start, stop), accumulators, known, saving)
        else:
            for accumulator in accumulators:
                accumulator.has_one_block = True
            self.write_block(number, (0, self.length), accumulators, known, saving)
        for node in saving:
            if slots[node] in self._occupants:
                del self._stored[self._occupants[slots[node]]]
            self._stored[node], self._occupants[slots[node]] = slots[node], node
        return [accumulator.result() for accumulator in accumulators]

    def accumulators(self, work: RowPass | RowBranch) -> list[Accumulator]:
        return [accumulator_for(self.vectors, node, self.arrangement()) for node in work.results]

    def write_block(
        self, number: int | None, ends: Ends, accumulators: list[Accumulator], known: Values, saving: list[Node]
    ) -> None:
        terms = [accumulator.reduction.args[0] for accumulator in accumulators]
        changed = [variable for accumulator in accumulators for variable in accumulator.begin_block()]
        for at in self.iterations(number, *ends, *changed):
            with scope(known):
                self._reload(terms, known, at)
                self.compute([*terms, *saving], known, at.pointers, at.span)
                for node in saving:
                    self._save(node, known[node], at)
                for accumulator, term in zip(accumulators, terms):
                    accumulator.add(known[term], at.span, at.position)
        for accumulator in accumulators:
            accumulator.end_block()

    def _write_branch(self, branch: RowBranch, known: Values) -> list[Parts]:
        """A row for which the condition holds takes the fast sides, whatever the rows beside it need."""
        writer, vectors, count = self.writer, self.vectors, self.arrangement().result_parts
        vectors.evaluate([branch.ok, *branch.fast], known, known.__getitem__)  # they need no input that varies
        results = [writer.variables(spread(known[node], count)) for node in branch.fast]
        some_fail = writer.binary("xor", vectors.across("and", known[branch.ok]), 1)
        with writer.if_(some_fail, *(part for parts in results for part in parts), unlikely=True), scope(known):
            self._reduce(in_order(branch.general, Either(known, self._stored)), known, numbers=iter(()))
            vectors.evaluate(branch.general, known, known.__getitem__)
            for parts, node in zip(results, branch.general):
                assign(parts, vectors.select(known[branch.ok], values_of(parts), known[node]))
        return [*map(values_of, results)]

    # Saved values

    def _save(self, node: Node, parts: Parts, at: Iteration) -> None:
        if self.saved_in is not None:
            return self.arrays[self.saved_in].store(at.pointers[self.saved_in], at.span, parts)
        if node.type is types.bool_:
            parts = [self.writer.cast("zext", part, self.vectors.type(types.uint8)) for part in parts]
        pointers = self._in_scratch(node, at)
        for part, pointer in zip(spread(parts, len(pointers)), pointers):
            self.writer.store(part, pointer)

    def _reload(self, roots: Sequence[Node], known: Values, at: Iteration) -> None:
        """Add to `known` those of the stored values that the roots need."""
        read = frontier(roots, Either(known, self._stored))
        for node in sorted((node for node in read if node not in known), key=self._stored.__getitem__):
            if self.saved_in is not None:
                known[node] = self.arrays[self.saved_in].load(at.pointers[self.saved_in], at.span)
                continue
            stored = self.vectors.type(types.uint8 if node.type is types.bool_ else node.type)
            parts = [self.writer.load(stored, pointer) for pointer in self._in_scratch(node, at)]
            known[node] = [self.writer.cast("trunc", part, self.vectors.type(node.type)) for part in parts]

    def _in_scratch(self, node: Node, at: Iteration) -> list[Value]:
        """A pointer for each vector. The saved values of a vector lie together, so no address depends on a length."""
        (_, slots, starts), channels = self._saving, self.loop.channels
        first = self.writer.offset(self.scratch, at.place, starts[-1] * channels)
        parts = range(at.span.groups * channels)
        return [self.writer.offset(first, (part * starts[-1] + starts[slots[node]]) * self.lanes) for part in parts]


def _in_slots(outputs: Sequence[Node], carried: Mapping[Node, range]) -> _Saving:
    """Values of one size take turns in a slot. A pass may fill one that it reads, as it loads before it stores."""
    slots, sizes = dict[Node, int](), list[int]()
    free, ending, now = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list), 0
    for node, passes in carried.items():
        while now < passes.start:
            now += 1
            for slot in ending.pop(now, ()):
                free[sizes[slot]].append(slot)
        if not free[size := node.type.bits // 8]:
            free[size].append(len(sizes))
            sizes.append(size)
        slots[node] = free[size].pop()
        ending[passes.stop].append(slots[node])
    return _Saving(outputs, slots, [0, *accumulate(sizes)])
