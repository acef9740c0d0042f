"""The gradient of a result with respect to one node, with the elements at which it counts.

A plain 0 for the branch that `where` did not select is not enough: the next rule multiplies it by a derivative, which
may be NaN or infinite there. So a cotangent keeps its conditions, and applies them only when it is added to another,
summed or returned. For `where(x > 0, sqrt(x), 0)` that gives `where(x > 0, g / (2 sqrt(x)), 0)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from actkit.ir import ops, types
from actkit.ir.node import Node, Op, astype, constant, make
from actkit.ir.types import DType

LongAxes = frozenset[int]  # the positions of the axes whose length is not 1
_MOST_CONDITIONS = 32  # More are merged into one, or each step of a long chain would take longer than the last.


@dataclass(frozen=True, eq=False)
class Cotangent:
    """`value` stands for its own broadcast to the node's shape."""

    value: Node
    conditions: tuple[Node, ...] = ()  # it is 0 unless all of these hold
    pending: tuple[Node, ...] = ()  # those of them that `value` does not obey yet
    masks_factors: bool = False  # for a library that will transpose the graph, and so apply the conditions first

    def where(self, condition: Node) -> Cotangent:
        if condition in self.conditions:
            return self
        conditions, pending = self.conditions, self.pending
        if len(conditions) >= _MOST_CONDITIONS:
            conditions = (_all(conditions),)
            pending = conditions if pending else ()
        return replace(self, conditions=(*conditions, condition), pending=(*pending, condition))

    def unless(self, condition: Node) -> Cotangent:
        return self.where(_negated(condition))

    def astype(self, type: DType) -> Cotangent:
        return replace(self, value=astype(self.value, type))

    def __neg__(self) -> Cotangent:
        return replace(self, value=-self.value)

    def __mul__(self, factor: Node | float) -> Cotangent:
        return self._scaled(ops.multiply, factor)

    def __truediv__(self, divisor: Node | float) -> Cotangent:
        return self._scaled(ops.divide, divisor)

    def _scaled(self, op: Op, by: Node | float) -> Cotangent:
        by = astype(by, self.value.type) if isinstance(by, Node) else constant(by, self.value.type)
        if by.op is ops.constant and by.value and math.isfinite(by.value):
            return replace(self, value=op(self.value, by))
        if self.masks_factors and self.conditions:
            by = ops.where(_all(self.conditions), by, 1)
        return replace(self, value=op(self.value, by), pending=self.conditions)

    def __add__(self, other: Cotangent) -> Cotangent:
        type = max(self.value.type, other.value.type, key=lambda type: type.bits)
        a, b = self.astype(type), other.astype(type)
        shared = tuple(each for each in a.conditions if each in b.conditions)
        pending = tuple(each for each in shared if each in a.pending or each in b.pending)
        own_a, own_b = ([each for each in side.conditions if each not in shared] for side in (a, b))
        if len(own_a) == 1 and own_b == [_negated(own_a[0])]:  # the two branches of one choice
            return replace(a, value=_select(own_a[0], a.value, b.value), conditions=shared, pending=pending)
        either = (ops.logical_or(_all(own_a), _all(own_b)),) if own_a and own_b else ()
        return replace(a, value=a._masked_by(own_a) + b._masked_by(own_b), conditions=shared + either, pending=pending)

    def summed(self, axes: LongAxes, like: Node, long_axes: Callable[[Node], LongAxes]) -> Cotangent:
        """Over these axes of `like`. A sum counts wherever any of its terms does."""
        varying = [each for each in self.conditions if long_axes(each) & axes]
        value = self._masked_by(varying)
        conditions, pending = (
            tuple(each for each in some if each not in varying) for some in (self.conditions, self.pending)
        )
        if varying:
            flags = ops.where(_all(varying), constant(1, value.type), 0)
            conditions += (make(ops.max, value.type, flags, attr=tuple(sorted(long_axes(flags) & axes))) > 0,)
        if repeated := axes - long_axes(value):
            value = value * astype(make(ops.count, types.float64, like, attr=tuple(sorted(repeated))), value.type)
        if axes - repeated:
            value = make(ops.sum, value.type, value, attr=tuple(sorted(axes - repeated)))
        return replace(self, value=value, conditions=conditions, pending=pending)

    def masked(self) -> Node:
        return self._masked_by(self.pending)

    def _masked_by(self, conditions: Sequence[Node]) -> Node:
        needed = [each for each in conditions if each in self.pending]
        return _select(_all(needed), self.value, constant(0, self.value.type)) if needed else self.value


def _negated(condition: Node) -> Node:
    return condition.args[0] if condition.op is ops.logical_not else ~condition


def _all(conditions: Sequence[Node]) -> Node:
    return reduce(ops.logical_and, conditions)


def _select(condition: Node, a: Node, b: Node) -> Node:
    if condition.op is ops.logical_not:
        return _select(condition.args[0], b, a)
    return a if a is b else ops.where(condition, a, b)
