"""Recorded steps. A value is the data of an array at one moment; a later write makes another value."""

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

# A function of an array that only chooses and arranges elements, so it can go before any element's step.
View = Callable[[Any], Any]

_MOST_COST = 64  # that one step counts for; most of a norm's graph is for rare rows, and runs only on those
_TRUE = np.ones((), bool)


class Step:
    """A program of one output, whose inputs are a value's arguments."""

    def __init__(self, program: Program, is_conversion: bool = False) -> None:
        self.program, self.type = program, program.outputs[0].type
        self.cost = min(program.cost, _MOST_COST)  # it counts the inputs too, which keeps a pass's arrays few
        self.is_conversion = is_conversion
        self.plain_ufunc: Any = None  # NumPy's ufunc, if that is as fast as a pass of just this step


class Value:
    """A step applied to earlier values; or a *leaf*, which has an array instead. Computing a value makes it a leaf."""

    __slots__ = ("args", "array", "place", "shape", "step", "weight")

    place: Place | None  # set only while a call is being explained

    def __init__(self, step: Step | None, args: tuple[Value, ...], shape: Shape, array: Any, weight: int) -> None:
        self.step, self.args, self.shape, self.array = step, args, shape, array
        self.weight = weight  # at least the cost of all its steps; one that is reached twice may count twice

    def become_leaf(self, array: Any) -> None:
        self.step, self.args, self.array, self.weight = None, (), array, 0


def leaf(array: Any) -> Value:
    return Value(None, (), array.shape, array, 0)


def applied(step: Step, args: Iterable[Value], shape: Shape) -> Value:
    args, weight = tuple(args), step.cost
    for arg in args:
        weight += arg.weight
    return Value(step, args, shape, None, weight)


def walk(roots: Iterable[Value], stop: Container[Value] = ()) -> dict[Value, None]:
    """The values under the roots, each after its arguments. Their weight bounds the depth of this recursion."""
    return _visit(roots, stop, {})


def _visit(values: Iterable[Value], stop: Container[Value], found: dict[Value, None]) -> dict[Value, None]:
    for value in values:
        if value not in found and value not in stop:
            if value.args:
                _visit(value.args, stop, found)
            found[value] = None
    return found


def cost_of(values: Iterable[Value]) -> int:
    return sum(value.step.cost for value in values if value.step)


def type_of(value: Value) -> DType:
    return value.step.type if value.step else types.of(value.array.dtype)


def expanded(value: Value, shape: Shape) -> Value:
    """Broadcast to this shape. A program takes its shape from its inputs, so this adds one that is never read."""
    if value.shape == shape:
        return value
    return applied(_expansion(type_of(value)), (value, leaf(_shaping(shape))), shape)


def _shaping(shape: Shape) -> Any:
    return np.ndarray(shape, bool, _TRUE, strides=(0,) * len(shape))


@cache
def _expansion(type: DType) -> Step:
    x = input_node(0, type)
    return Step(Program.of([ops.broadcast(x, input_node(1, types.bool_))]))


def viewed(root: Value, view: View) -> Value:
    """A view of a value that holds no reduction: the same steps, on views of its leaves."""
    done: dict[Value, Value] = {}
    for value in walk([root]):
        if not value.shape:
            done[value] = value
        elif value.step is None:
            array = value.array
            if array.shape != root.shape:
                array = LIBRARIES[type(array)].broadcast_to(array, root.shape)
            done[value] = leaf(view(array))
        else:
            args = [done[arg] for arg in value.args]
            done[value] = applied(value.step, args, broadcast(arg.shape for arg in args))
            done[value].place = getattr(value, "place", None)
    return done[root]


def are_equal(a: Value, b: Value) -> bool:
    """Whether they are the same steps on the same arrays and numbers, as when `x > 0` is written twice."""
    return a is b or _structure(a) == _structure(b)


def _structure(root: Value) -> list[Any]:
    numbers = {value: number for number, value in enumerate(walk([root]))}
    return [
        (value.step.program, *map(numbers.get, value.args)) if value.step else _identity(value.array)
        for value in numbers
    ]


def _identity(array: Any) -> Any:
    is_number = type(array) is np.ndarray and not array.ndim
    return array.dtype, array.shape, array.strides, array.tobytes() if is_number else address_of(array)
