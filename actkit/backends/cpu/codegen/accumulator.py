"""The running state of one reduction in a row loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from actkit.backends.cpu.codegen.access import Span
from actkit.backends.cpu.codegen.builder import I32, Operand, Value, Variable, as_value, integers
from actkit.backends.cpu.codegen.vector import Parts, Vectors
from actkit.ir import ops, types
from actkit.ir.node import Node, make
from actkit.ir.ops import ARG_REDUCTIONS, REDUCTIONS, identity_of
from actkit.ir.types import DType
from actkit.lower.math.tools import bits, from_bits

_PLAIN_ADDITIONS = 16  # in each lane of a block; NumPy's pairwise sum does as many in sequence
MOST_BYTES_A_LANE = 16  # in the `totals` of any accumulator


class Lanes(NamedTuple):
    """How the terms of one iteration lie in its vectors."""

    groups: int
    results: int  # how many of the groups have slices of their own
    share_a_slice: bool  # whether a vector's lanes do; they are then combined at the end
    channels: int = 1  # a group has a vector for each, and that many slices take turns in its lanes

    def block_length(self, lanes: int, reductions: Iterable[Node]) -> int:
        additions = 1 if any(node.op is ops.sum_of_sums for node in reductions) else _PLAIN_ADDITIONS
        return additions * (lanes * self.groups // self.results if self.share_a_slice else 1)


def accumulator_for(vectors: Vectors, reduction: Node, lanes: Lanes) -> "Accumulator":
    if reduction.op not in ARG_REDUCTIONS:
        return _Value(vectors, reduction, lanes)
    is_narrow = lanes.share_a_slice and reduction.args[0].type.bits < 32
    return (_NarrowPosition if is_narrow else _Position)(vectors, reduction, lanes)


class Accumulator(ABC):
    """A slice is taken in blocks, and a block in iterations."""

    totals: list[Variable]  # what is carried from block to block

    def __init__(self, vectors: Vectors, reduction: Node, lanes: Lanes) -> None:
        self._vectors, self._writer, self._lanes, self._reduction = vectors, vectors.writer, lanes, reduction
        self._type, self._step = reduction.args[0].type, REDUCTIONS[reduction.op].combine
        of_values = make(
            ARG_REDUCTIONS.get(reduction.op, reduction.op), self._type, *reduction.args, attr=reduction.axes
        )
        self._identity = vectors.constant(identity_of(of_values), self._type)

    @abstractmethod
    def begin_block(self) -> list[Variable]:
        """Gives the variables that the loop within the block changes."""

    @abstractmethod
    def add(self, terms: Parts, span: Span, index: Operand) -> None:
        """`index` is the position of the iteration's first term in its slice."""

    def end_block(self) -> None:  # noqa: B027
        """Called after the loop within the block."""

    @abstractmethod
    def result(self) -> Parts:
        """Each lane holds the reduction of its slice."""

    def _columns(self, part: int) -> list[int]:
        """For each lane of one of a group's vectors, how far into the group its term lies."""
        lanes, channels = self._vectors.lanes, self._lanes.channels
        return [(part % channels * lanes + lane) // channels for lane in range(lanes)]

    def _existing(self, terms: Parts, span: Span) -> Parts:
        """A part for each of the span's vectors, with the identity in the lanes past the slice's end."""
        terms = [terms[at % len(terms)] for at in range(span.groups * self._lanes.channels)]
        if not self._lanes.share_a_slice or span.limit is None:
            return terms
        masks = [self._vectors.mask(self._columns(part), span.limit) for part in range(self._lanes.channels)]
        return [self._writer.select(masks[at % len(masks)], part, self._identity) for at, part in enumerate(terms)]

    def _folded(self, parts: Parts, combine: Callable[[Parts, Parts], Parts]) -> Parts:
        """With the groups that share their slices combined."""
        while len(parts) > self._lanes.results * self._lanes.channels:
            parts = combine(parts[: len(parts) // 2], parts[len(parts) // 2 :])
        return parts

    def _across_lanes(self, parts: Parts, combine: Callable[[Parts, Parts], Parts]) -> Parts:
        """With the lanes that share their slices combined."""
        writer, lanes, channels = self._writer, self._vectors.lanes, self._lanes.channels
        if not self._lanes.share_a_slice:
            return parts
        if channels > 1:
            parts = [
                writer.shuffle(writer.join(parts), range(at, channels * lanes, channels)) for at in range(channels)
            ]
        for bit in reversed(range(lanes.bit_length() - 1)):
            parts = combine(
                parts, [writer.shuffle(part, [lane ^ (1 << bit) for lane in range(lanes)]) for part in parts]
            )
        if channels > 1:
            order = [at % channels * lanes for at in range(channels * lanes)]
            parts = [writer.shuffle(writer.join(parts), order[at * lanes :][:lanes]) for at in range(channels)]
        return parts


class _Value(Accumulator):
    """A block's terms are combined plainly, and its result then joins the total.

    For a sum of floats that last step is Kahan's compensated addition, so the error does not grow with the length.
    """

    def __init__(self, vectors: Vectors, reduction: Node, lanes: Lanes) -> None:
        super().__init__(vectors, reduction, lanes)
        count, is_sum = lanes.results * lanes.channels, REDUCTIONS[reduction.op].combine is ops.add
        self._total = [self._writer.variable(self._identity) for _ in range(count)]
        self._lost = [self._writer.variable(self._identity) for _ in range(count * (is_sum and self._type.is_float))]
        self.totals = self._total + self._lost
        self._take_in: Callable[..., Node] = self._step
        if reduction.op is ops.sum_of_squares:
            self._take_in = lambda total, x: ops.fma(x, x, total)
        elif reduction.op is ops.max_of_numbers:
            self._take_in = self._step = lambda total, x: ops.where(total < x, x, total)  # type: ignore[assignment]
        elif (reduction.op, reduction.args[0].op) == (ops.max, ops.abs) and self._type.is_float:
            self._take_in = _greater_magnitude

    def begin_block(self) -> list[Variable]:
        self._block = [self._writer.variable(self._identity) for _ in range(self._lanes.groups * self._lanes.channels)]
        return self._block

    def add(self, terms: Parts, span: Span, index: Operand) -> None:
        terms = self._existing(terms, span)
        used = self._block[: len(terms)]
        _assign(used, self._vectors.call(self._take_in, self._type, _values(used), terms))

    def end_block(self) -> None:
        new, total = self._folded(_values(self._block), self._combine), _values(self._total)
        if self._lost:
            new = self._combine(new, _values(self._lost))
            _assign(self._lost, self._vectors.call(_lost_in_adding, self._type, total, new))
        _assign(self._total, self._combine(total, new))

    def result(self) -> Parts:
        return self._across_lanes(_values(self._total), self._combine)

    def _combine(self, a: Parts, b: Parts) -> Parts:
        return self._vectors.call(self._step, self._type, a, b)


class _Position(Accumulator):
    """Each lane keeps its first extreme, and the index of the iteration that brought it, which fits 32 bits.

    The terms of a block come in order, but the blocks need not.
    """

    def __init__(self, vectors: Vectors, reduction: Node, lanes: Lanes) -> None:
        super().__init__(vectors, reduction, lanes)
        self._never = vectors.constant(types.int32.range[1], types.int32)
        self._best, self._index = self._variables(vectors.constant(0, types.int32))
        self.totals = self._best + self._index

    def begin_block(self) -> list[Variable]:
        self._block_best, self._block_index = self._variables(self._never)
        return self._block_best + self._block_index

    def add(self, terms: Parts, span: Span, index: Operand) -> None:
        writer, terms = self._writer, self._existing(terms, span)
        here = writer.splat(writer.cast("trunc", as_value(index), I32), self._vectors.lanes)
        wins = self._vectors.call(self._beats, self._type, terms, _values(self._block_best[: len(terms)]))
        self._take(wins, self._block_best, terms)
        self._take(wins, self._block_index, [here] * len(terms))

    def end_block(self) -> None:
        writer, new, best = self._writer, _values(self._block_best), _values(self._best)
        wins, losses = (self._vectors.call(self._beats, self._type, *pair) for pair in ((new, best), (best, new)))
        for at, (found, index) in enumerate(zip(self._block_index, self._index)):
            is_sooner = writer.compare("icmp slt", found.value, index.value)
            wins[at] = writer.binary("or", wins[at], writer.compare("icmp ugt", is_sooner, losses[at]))  # or ties
        self._take(wins, self._best, new)
        self._take(wins, self._index, _values(self._block_index))

    def _variables(self, index: Value) -> tuple[list[Variable], list[Variable]]:
        parts = range(self._lanes.groups * self._lanes.channels)
        return [self._writer.variable(self._identity) for _ in parts], [self._writer.variable(index) for _ in parts]

    def _take(self, conditions: Parts, variables: list[Variable], values: Parts) -> None:
        for condition, variable, value in zip(conditions, variables, values):
            variable.set(self._writer.select(condition, value, variable.value))

    def result(self) -> Parts:
        writer, vectors, lanes = self._writer, self._vectors, self._lanes
        best, positions = _values(self._best), _values(self._index)
        if lanes.share_a_slice:
            starts = [at // lanes.channels // lanes.results * vectors.lanes for at in range(len(best))]
            offsets = [integers("i32", [start + n for n in self._columns(at)]) for at, start in enumerate(starts)]
            positions = [writer.binary("add", *pair) for pair in zip(positions, offsets)]
            extreme = self._all_combined(best, self._step, self._type)
            beaten = vectors.call(self._beats, self._type, extreme, best)
            positions = [writer.select(loses, self._never, position) for loses, position in zip(beaten, positions)]
            positions = self._all_combined(positions, ops.minimum, types.int32)
        return [writer.cast("zext", position, vectors.type(self._reduction.type)) for position in positions]

    def _all_combined(self, parts: Parts, step: Callable[..., Node], type: DType) -> Parts:
        combine = partial(self._vectors.call, step, type)
        return self._across_lanes(self._folded(parts, combine), combine)

    def _beats(self, x: Node, best: Node) -> Node:
        """A NaN beats any number, and nothing beats a NaN."""
        is_no_better = x <= best if self._reduction.op is ops.argmax else x >= best
        return ~is_no_better & ops.equal(best, best) if self._type.is_float else ~is_no_better


class _NarrowPosition(_Position):
    """For terms of 8 or 16 bits, whose indices fill more registers than they do, and so are updated only when need be.

    Lanes that share a slice take its blocks in order, so the totals can serve for the block too.
    """

    def begin_block(self) -> list[Variable]:
        return self.totals

    def add(self, terms: Parts, span: Span, index: Operand) -> None:
        writer, terms = self._writer, self._existing(terms, span)
        wins = self._vectors.call(self._beats, self._type, terms, _values(self._best[: len(terms)]))
        with writer.if_(self._vectors.any(wins), *self.totals):
            here = writer.splat(writer.cast("trunc", as_value(index), I32), self._vectors.lanes)
            self._take(wins, self._best, terms)
            self._take(wins, self._index, [here] * len(terms))

    def end_block(self) -> None:
        pass


def _greater_magnitude(total: Node, x: Node) -> Node:
    """Floats with no sign sort as their bits do, with NaN last. So one instruction does what takes floats three."""
    return from_bits(ops.maximum(bits(total), bits(x)))


def _lost_in_adding(total: Node, new: Node) -> Node:
    lost = new - ((total + new) - total)
    return ops.where(ops.isfinite(lost), lost, 0)


def _values(variables: list[Variable]) -> Parts:
    return [variable.value for variable in variables]


def _assign(variables: list[Variable], values: Parts) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)
