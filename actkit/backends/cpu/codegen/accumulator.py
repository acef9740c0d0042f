"""The running state of one reduction in a row loop. A row is taken in blocks, and a block in iterations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from actkit.backends.cpu.codegen.access import Span
from actkit.backends.cpu.codegen.builder import Operand, Variable, integers
from actkit.backends.cpu.codegen.unrolling import is_narrow_sum
from actkit.backends.cpu.codegen.vector import Parts, Vectors, assign, spread, values_of
from actkit.ir import ops, types
from actkit.ir.node import Node, Op
from actkit.ir.ops import ARG_REDUCTIONS, REDUCTIONS
from actkit.ir.types import DType
from actkit.lower.math.tools import bits, from_bits
from actkit.schedule.row_passes import identity_of_terms

_PLAIN_ADDITIONS = 16  # in each lane of a block; NumPy's pairwise sum does as many in sequence
MOST_BYTES_A_LANE = 16  # in the `totals` of any accumulator

Combine = Callable[[Node, Node], Node]


class Arrangement(NamedTuple):
    """How the terms of one iteration lie in its vectors."""

    groups: int
    results: int  # how many of the groups have rows of their own
    share_a_row: bool  # whether a vector's lanes do; they are then combined at the end
    channels: int = 1  # a group has a vector for each, and that many rows take turns in its lanes

    @property
    def result_parts(self) -> int:
        return self.results * self.channels

    def block_length(self, lanes: int, used: Container[Op]) -> int:
        additions = 1 if ops.sum_of_sums in used else _PLAIN_ADDITIONS
        return additions * (lanes * self.groups // self.results if self.share_a_row else 1)


def accumulator_for(vectors: Vectors, reduction: Node, arrangement: Arrangement) -> "Accumulator":
    if reduction.op in ARG_REDUCTIONS:
        return _ArgAccumulator(vectors, reduction, arrangement)
    return (_NarrowSumAccumulator if is_narrow_sum(reduction) else _PlainAccumulator)(vectors, reduction, arrangement)


class Accumulator(ABC):
    totals: list[Variable]  # what is carried from block to block
    needs_blocks = False
    has_one_block = False  # a pass sets this if none of its accumulators needs more

    def __init__(self, vectors: Vectors, reduction: Node, arrangement: Arrangement) -> None:
        self.reduction, self._vectors, self._writer, self._arrangement = reduction, vectors, vectors.writer, arrangement
        self._type, self._parts = reduction.args[0].type, arrangement.groups * arrangement.channels
        self._combine: Combine = REDUCTIONS[reduction.op].combine
        self._identity = vectors.constant(identity_of_terms(reduction), self._type)

    @abstractmethod
    def begin_block(self) -> list[Variable]:
        """Gives the variables that the loop within the block changes."""

    @abstractmethod
    def add(self, terms: Parts, span: Span, position: Operand) -> None:
        """`position` is that of the iteration's first term in its row."""

    @abstractmethod
    def end_block(self) -> None:
        """Takes the block's result into the totals."""

    @abstractmethod
    def result(self) -> Parts:
        """Each lane holds the reduction of its row."""

    def _better(self, total: Node, x: Node) -> Node:
        """For an extreme: that of the two, in one instruction. If either is NaN, it gives the total."""
        return ops.where(x < total if self.reduction.op in (ops.min, ops.argmin) else total < x, x, total)

    def _columns(self, part: int) -> list[int]:
        """For each lane of one of a group's vectors, how far into the group its term lies."""
        lanes, channels = self._vectors.lanes, self._arrangement.channels
        return [(part % channels * lanes + lane) // channels for lane in range(lanes)]

    def _existing(self, terms: Parts, span: Span) -> Parts:
        """A part for each of the span's vectors, with the identity in the lanes past the row's end."""
        terms = spread(terms, span.groups * self._arrangement.channels)
        if not self._arrangement.share_a_row or span.limit is None:
            return terms
        masks = [self._vectors.mask(self._columns(part), span.limit) for part in range(self._arrangement.channels)]
        return self._vectors.select(masks, terms, [self._identity])

    def _across_groups(self, parts: Parts, combine: Combine, type: DType) -> Parts:
        """With the groups that share their rows combined."""
        while len(parts) > self._arrangement.result_parts:
            parts = self._vectors.call(combine, type, parts[: len(parts) // 2], parts[len(parts) // 2 :])
        return parts

    def _of_whole_rows(self, parts: Parts, combine: Combine, type: DType) -> Parts:
        """With all the groups and lanes that share a row combined."""
        writer, lanes, channels = self._writer, self._vectors.lanes, self._arrangement.channels
        if not self._arrangement.share_a_row:
            return parts
        parts, width = self._across_groups(parts, combine, type), channels * lanes
        if channels > 1:
            parts = [writer.shuffle(writer.join(parts), range(at, width, channels)) for at in range(channels)]
        for bit in reversed(range(lanes.bit_length() - 1)):
            swapped = [writer.shuffle(part, [lane ^ (1 << bit) for lane in range(lanes)]) for part in parts]
            parts = self._vectors.call(combine, type, parts, swapped)
        if channels > 1:
            order = [at % channels * lanes for at in range(width)]
            parts = [writer.shuffle(writer.join(parts), order[at : at + lanes]) for at in range(0, width, lanes)]
        return parts


class _PlainAccumulator(Accumulator):
    """A block's terms are combined in sequence, and its result then joins the total.

    For a sum of floats, it joins by Kahan's compensated addition, so the error does not grow with the length.
    """

    def __init__(self, vectors: Vectors, reduction: Node, arrangement: Arrangement) -> None:
        super().__init__(vectors, reduction, arrangement)
        start, is_float = [self._identity] * arrangement.result_parts, self._type.is_float
        self._total = self._writer.variables(start)
        self._error = self._writer.variables(start if self._combine is ops.add and is_float else [])
        self.totals, self._take_in = self._total + self._error, self._combine
        self.needs_blocks = bool(self._error)
        if reduction.op is ops.sum_of_squares:
            self._take_in = lambda total, x: ops.fma(x, x, total)
        elif reduction.op is ops.max_of_numbers:
            self._take_in = self._combine = self._better
        elif reduction.op is ops.max and reduction.args[0].op is ops.abs and is_float:
            # Floats with no sign sort as their bits do, with NaN last. So one instruction does what takes floats three.
            self._take_in = lambda total, x: from_bits(ops.maximum(bits(total), bits(x)))

    def begin_block(self) -> list[Variable]:
        self._block = self._writer.variables([self._identity] * self._parts)
        return self._block

    def add(self, terms: Parts, span: Span, position: Operand) -> None:
        terms = self._existing(terms, span)
        used = self._block[: len(terms)]
        assign(used, self._vectors.call(self._take_in, self._type, values_of(used), terms))

    def end_block(self) -> None:
        call, total = self._vectors.call, values_of(self._total)
        new = self._across_groups(self._of_block(), self._combine, self._type)
        if self._error:
            new = call(ops.add, self._type, new, values_of(self._error))
            assign(self._error, call(_error_of_addition, self._type, total, new))
        assign(self._total, call(self._combine, self._type, total, new))

    def result(self) -> Parts:
        return self._of_whole_rows(values_of(self._total), self._combine, self._type)

    def _of_block(self) -> Parts:
        return values_of(self._block)


class _NarrowSumAccumulator(_PlainAccumulator):
    """A sum of bools or of narrow integers in 64 bits. That of a block fits in 32, which take half the registers."""

    def __init__(self, vectors: Vectors, reduction: Node, arrangement: Arrangement) -> None:
        super().__init__(vectors, reduction, arrangement)
        self.needs_blocks = True

    def begin_block(self) -> list[Variable]:
        self._block = self._writer.variables([self._vectors.constant(0, types.int32)] * self._parts)
        return self._block

    def add(self, terms: Parts, span: Span, position: Operand) -> None:
        for total, term in zip(self._block, self._existing(terms, span)):
            total.set(self._writer.binary("add", total.value, self._writer.cast("trunc", term, total.value.type)))

    def _of_block(self) -> Parts:
        return [self._writer.cast("sext", part, self._identity.type) for part in values_of(self._block)]


class _ArgAccumulator(Accumulator):
    """Each lane keeps its first extreme, and the position of the iteration that brought it, which fits 32 bits.

    A block's state, like the totals, is the extremes and then the positions. The terms of a block come in order, but
    the blocks need not.
    """

    def __init__(self, vectors: Vectors, reduction: Node, arrangement: Arrangement) -> None:
        super().__init__(vectors, reduction, arrangement)
        self._never, first = (vectors.constant(at, types.int32) for at in (types.int32.range[1], 0))
        self._state = self._writer.variables([self._identity] * self._parts + [first] * self._parts)
        # Few terms beat all that came before them in a long row, so an iteration that has none can skip the updates.
        # That pays in a row that is taken alone, or if the positions fill more registers than the terms do.
        skips = arrangement.share_a_row and (arrangement.results == 1 or self._type.bits < 32)
        self._to_beat = self._writer.variables([self._identity] * arrangement.result_parts * skips)
        self.totals = self._state + self._to_beat

    def begin_block(self) -> list[Variable]:
        """Lanes that share a row take its blocks in order, so the totals can then serve for the block too."""
        empty = [self._identity] * self._parts + [self._never] * self._parts
        self._block = self._state if self._to_beat or self.has_one_block else self._writer.variables(empty)
        return self._block + self._to_beat

    def add(self, terms: Parts, span: Span, position: Operand) -> None:
        vectors, terms = self._vectors, self._existing(terms, span)
        with self._if_any_leads(terms) if self._to_beat else nullcontext():
            wins = vectors.call(self._beats, self._type, terms, values_of(self._block[: len(terms)]))
            self._take(wins, self._block, terms, [vectors.int32s(position, vectors.lanes)])

    @contextmanager
    def _if_any_leads(self, terms: Parts) -> Iterator[None]:
        leads = self._vectors.call(self._beats, self._type, terms, values_of(self._to_beat))
        with self._writer.if_(self._vectors.across("or", leads), *self.totals):
            yield
            assign(self._to_beat, self._of_whole_rows(self._halves(self._state)[0], self._better, self._type))

    def end_block(self) -> None:
        if self._block is self._state:
            return
        writer, (new, found), (best, positions) = self._writer, self._halves(self._block), self._halves(self._state)
        wins, losses = (self._vectors.call(self._beats, self._type, *pair) for pair in ((new, best), (best, new)))
        for at, loses in enumerate(losses):
            is_sooner = writer.compare("icmp slt", found[at], positions[at])
            wins[at] = writer.binary("or", wins[at], writer.compare("icmp ugt", is_sooner, loses))  # a tie, but sooner
        self._take(wins, self._state, new, found)

    def result(self) -> Parts:
        writer, vectors, (best, positions) = self._writer, self._vectors, self._halves(self._state)
        if self._arrangement.share_a_row:
            for at in range(self._parts):
                start = at // self._arrangement.result_parts * vectors.lanes
                offsets = integers("i32", [start + column for column in self._columns(at)])
                positions[at] = writer.binary("add", positions[at], offsets)
            beaten = vectors.call(self._beats, self._type, self._of_whole_rows(best, self._combine, self._type), best)
            positions = self._of_whole_rows(vectors.select(beaten, [self._never], positions), ops.minimum, types.int32)
        return [writer.cast("zext", position, vectors.type(self.reduction.type)) for position in positions]

    def _halves(self, state: list[Variable]) -> tuple[Parts, Parts]:
        return values_of(state[: self._parts]), values_of(state[self._parts :])

    def _take(self, wins: Parts, state: list[Variable], extremes: Parts, positions: Parts) -> None:
        for start, new in ((0, extremes), (self._parts, positions)):
            used = state[start : start + len(wins)]
            assign(used, self._vectors.select(wins, new, values_of(used)))

    def _beats(self, x: Node, best: Node) -> Node:
        """A NaN beats any number, and nothing beats a NaN."""
        is_no_better = x <= best if self.reduction.op is ops.argmax else x >= best
        return ~is_no_better & ops.equal(best, best) if self._type.is_float else ~is_no_better


def _error_of_addition(total: Node, new: Node) -> Node:
    error = new - ((total + new) - total)
    return ops.where(ops.isfinite(error), error, 0)
