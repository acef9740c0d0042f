"""The running state of one reduction in a row loop."""

import math
from functools import partial

from actkit.backends.cpu.access import Span
from actkit.backends.cpu.ir import Variable
from actkit.backends.cpu.vector import Parts, Vectors
from actkit.graph import types
from actkit.graph.node import Node, apply

_OPERATION_AND_IDENTITY = {"sum": ("add", 0.0), "max": ("maximum", -math.inf), "min": ("minimum", math.inf)}
_PLAIN_ADDITIONS = 16  # in each lane of a block; NumPy's pairwise sum does as many in sequence


class Accumulator:
    """A slice is reduced in blocks. A block's terms are combined plainly, in `groups` vectors.

    Each block's result then joins a total of `results` vectors. For a sum of floats that step is Kahan's compensated
    addition, so the error does not grow with the length. If `lanes_share_a_slice`, the total's lanes are combined at
    the end.
    """

    def __init__(self, vectors: Vectors, reduction: Node, groups: int, results: int, lanes_share_a_slice: bool) -> None:
        self._vectors, self._writer, self._type = vectors, vectors.writer, reduction.type
        self._operation, identity = _OPERATION_AND_IDENTITY[reduction.op]
        if self._type in types.INTEGERS:
            identity = min(max(identity, reduction.low), reduction.high)
        self._identity, zero = vectors.constant(identity, self._type), vectors.constant(0, self._type)
        self._groups, self._lanes_share_a_slice = groups, lanes_share_a_slice
        self._total = [self._writer.variable(self._identity) for _ in range(results)]
        is_compensated = reduction.op == "sum" and self._type in types.FLOATS
        self._lost = [self._writer.variable(zero) for _ in range(results if is_compensated else 0)]
        self.totals = self._total + self._lost  # what the loop over blocks changes
        self.block_length = _PLAIN_ADDITIONS * (vectors.lanes * groups // results if lanes_share_a_slice else 1)

    def begin_block(self) -> list[Variable]:
        """Gives the variables that the loop within the block changes."""
        self._block = [self._writer.variable(self._identity) for _ in range(self._groups)]
        return self._block

    def add(self, terms: Parts, span: Span) -> None:
        if self._lanes_share_a_slice and span.limit is not None:
            exists = self._vectors.mask(list(range(self._vectors.lanes)), span.limit)
            terms = [self._writer.select(exists, part, self._identity) for part in terms]
        used = self._block[: span.groups]
        _assign(used, self._combine(_values(used), terms))

    def end_block(self) -> None:
        new, total = _values(self._block), _values(self._total)
        while len(new) > len(total):
            new = self._combine(new[::2], new[1::2])
        if self._lost:
            new = self._combine(new, _values(self._lost))
            _assign(self._lost, self._vectors.call(_lost_in_adding, self._type, total, new))
        _assign(self._total, self._combine(total, new))

    def result(self) -> Parts:
        """Each lane holds the reduction of its slice."""
        value, lanes = _values(self._total), self._vectors.lanes
        for bit in range(lanes.bit_length() - 1 if self._lanes_share_a_slice else 0):
            partners = [lane ^ (1 << bit) for lane in range(lanes)]
            value = self._combine(value, [self._writer.shuffle(part, partners) for part in value])
        return value

    def _combine(self, a: Parts, b: Parts) -> Parts:
        return self._vectors.call(partial(apply, self._operation), self._type, a, b)


def _lost_in_adding(total: Node, new: Node) -> Node:
    lost = new - ((total + new) - total)
    return apply("where", apply("isfinite", lost), lost, 0)


def _values(variables: list[Variable]) -> Parts:
    return [variable.value for variable in variables]


def _assign(variables: list[Variable], values: Parts) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)
