"""The graph of recorded ops. A value is the data of an array at one moment, so a write makes a new value."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from functools import cache
from typing import Any

import numpy as np

from actkit.fusion.lazy.metadata import LIBRARIES, address_of
from actkit.ir import ops, types
from actkit.ir.node import input_node
from actkit.ir.program import Program, Shape, broadcast
from actkit.ir.types import DType
from actkit.trace.errors import Place

# A function that gives a view of an array. It only selects and arranges elements, so it commutes with element-wise ops.
ViewFunction = Callable[[Any], Any]

_TRUE = np.ones((), bool)


class LazyValue:
    """An op applied to earlier values, or a leaf, which has an array instead. Materializing a value makes it a leaf.

    An op is a program with one output, whose inputs are the value's arguments.
    """

    __slots__ = ("args", "array", "op", "place", "shape", "weight")

    place: Place | None  # the user's line, which is set only while a call is being explained

    def __init__(self, op: Program | None, args: tuple[LazyValue, ...], shape: Shape, array: Any, weight: int) -> None:
        self.op, self.args, self.shape, self.array = op, args, shape, array
        self.weight = weight  # an upper bound on the cost of all its ops: one that is reached twice may count twice

    @property
    def type(self) -> DType:
        return self.op.outputs[0].type if self.op else types.of(self.array.dtype)


def leaf(array: Any) -> LazyValue:
    return LazyValue(None, (), array.shape, array, 0)


def applied(op: Program, args: Iterable[LazyValue], shape: Shape) -> LazyValue:
    args, weight = tuple(args), cost_of(op)
    for arg in args:
        weight += arg.weight
    return LazyValue(op, args, shape, None, weight)


def cost_of(op: Program) -> int:
    """Inputs count too, which keeps a pass's arrays few. It is capped, as most of a norm's graph is seldom run."""
    return min(op.cost, 64)


def total_cost(values: Iterable[LazyValue]) -> int:
    return sum(cost_of(value.op) for value in values if value.op)


def walk(roots: Iterable[LazyValue], stop: Container[LazyValue] = (), found: Any = None) -> dict[LazyValue, None]:
    """The values under the roots, each after its arguments. Their weight bounds the depth of this recursion."""
    values: dict[LazyValue, None] = {} if found is None else found
    for value in roots:
        if value not in values and value not in stop:
            if value.args:
                walk(value.args, stop, values)
            values[value] = None
    return values


def expanded(value: LazyValue, shape: Shape) -> LazyValue:
    """Broadcast to this shape. A program takes its shape from its inputs, so this adds an input that is never read."""
    if value.shape == shape:
        return value
    like = np.ndarray(shape, bool, _TRUE, strides=(0,) * len(shape))
    return applied(_broadcast_op(value.type), (value, leaf(like)), shape)


@cache
def _broadcast_op(type: DType) -> Program:
    return Program.of([ops.broadcast(input_node(0, type), input_node(1, types.bool_))])


def viewed(root: LazyValue, view: ViewFunction) -> LazyValue:
    """A view of a value that holds no reduction is the same ops on views of its leaves."""
    done: dict[LazyValue, LazyValue] = {}
    for value in walk([root]):
        if not value.shape:
            done[value] = value
        elif value.op is None:
            array = value.array
            if array.shape != root.shape:
                array = LIBRARIES[type(array)].broadcast_to(array, root.shape)
            done[value] = leaf(view(array))
        else:
            args = [done[arg] for arg in value.args]
            done[value] = applied(value.op, args, broadcast(arg.shape for arg in args))
            done[value].place = getattr(value, "place", None)
    return done[root]


def structure(values: Iterable[LazyValue], describe: Callable[[Any], Any]) -> list[Any]:
    """A key for the result of a walk: each op with the positions of its arguments, and each leaf's description."""
    numbers = {value: number for number, value in enumerate(values)}
    return [(value.op, *map(numbers.get, value.args)) if value.op else describe(value.array) for value in numbers]


def are_equal(a: LazyValue, b: LazyValue) -> bool:
    """Whether they are the same ops on the same arrays and numbers, as when `x > 0` is written twice."""
    return a is b or structure(walk([a]), _identity) == structure(walk([b]), _identity)


def _identity(array: Any) -> Any:
    is_number = type(array) is np.ndarray and not array.ndim
    return array.dtype, array.shape, array.strides, array.tobytes() if is_number else address_of(array)
