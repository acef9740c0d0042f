"""The graph of recorded ops. A value is the data of an array at one moment, so a write makes a new value."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from actkit.fusion.lazy.metadata import LIBRARIES, address_of
from actkit.ir import ops, types
from actkit.ir.node import Node, astype, input_node, make, wrapped
from actkit.ir.program import Program, Shape, broadcast
from actkit.ir.types import DType

# A function that gives a view of an array. It only selects and arranges elements, so it commutes with element-wise ops.
ViewFunction = Callable[[Any], Any]
# Storing a value and loading it again takes about as long as one exp. Costlier work is not done twice, or else a
# loop that tests for convergence would repeat all its earlier rounds for each test.
WORTH_STORING = 20


class LazyOp:
    """A program with one output, whose inputs are a value's arguments. choices.py explains the other attributes."""

    function: Any = None  # names the function and its type, if its bits may differ from the library's
    by_library: Callable[..., Any]  # for such an op, gives the library's result for a value's arguments
    expand: Callable[[LazyValue, Any], None] | None = None  # for a matrix product, whose program is only a stand-in
    rounds = False  # whether it may turn an operand's last bit into a whole step

    def __init__(self, output: Node) -> None:
        self.program, self.type = Program.of([output]), output.type
        self.is_elementwise = not self.program.reductions
        # Inputs count too, which keeps a pass's arrays few. It is capped, as most of a norm's graph is seldom run.
        self.cost = min(self.program.cost, 64)


class LazyValue:
    """An op applied to earlier values, or a leaf, which has an array instead. Materializing a value makes it a leaf."""

    __slots__ = ("__weakref__", "args", "array", "line", "op", "shape", "weight")

    line: str  # the user's, which is set only while a call is being explained

    def __init__(self, op: LazyOp | None, args: Sequence[LazyValue], shape: Shape, array: Any, weight: int) -> None:
        self.op, self.args, self.shape, self.array = op, args, shape, array
        self.weight = weight  # an upper bound on the cost of all its ops: one that is reached twice may count twice

    @property
    def type(self) -> DType:
        return self.op.type if self.op else types.of(self.array.dtype)

    def become_leaf(self, array: Any) -> None:
        self.op, self.args, self.array, self.weight = None, (), array, 0


def leaf(array: Any) -> LazyValue:
    return LazyValue(None, (), array.shape, array, 0)


def applied(op: LazyOp, args: Sequence[LazyValue], shape: Shape) -> LazyValue:
    return LazyValue(op, args, shape, None, op.cost + sum([arg.weight for arg in args]))


def total_cost(values: Iterable[LazyValue]) -> int:
    return sum([value.op.cost for value in values if value.op])


def walk(roots: Iterable[LazyValue], stop: Container[LazyValue] = (), found: Any = None) -> dict[LazyValue, int]:
    """The values under the roots, numbered, each after its arguments. Their weight bounds this recursion's depth."""
    values: dict[LazyValue, int] = {} if found is None else found
    for value in roots:
        if value not in values and value not in stop:
            if value.args:
                walk(value.args, stop, values)
            values[value] = len(values)
    return values


def leaves(values: Iterable[LazyValue | None], stop: Container[LazyValue] = ()) -> list[Any]:
    return [value.array for value in walk(filter(None, values), stop) if value.op is None]


def expanded(value: LazyValue, shape: Shape) -> LazyValue:
    """Broadcast to this shape. A program takes its shape from its inputs, so this adds an input that is never read."""
    if value.shape == shape:
        return value
    like = np.ndarray(shape, bool, b"\1", strides=(0,) * len(shape))
    return applied(_broadcast_op(value.type), (value, leaf(like)), shape)


@cache
def _broadcast_op(type: DType) -> LazyOp:
    return LazyOp(ops.broadcast(input_node(0, type), input_node(1, types.bool_)))


def viewed(root: LazyValue, view: ViewFunction) -> LazyValue:
    """A view of a value whose ops are all element-wise is the same ops on views of its leaves."""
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
            done[value] = applied(value.op, args, broadcast({arg.shape for arg in args}))
            done[value].line = getattr(value, "line", "")
    return done[root]


def are_equal(a: LazyValue, b: LazyValue) -> bool:
    """Whether they are the same ops on the same arrays and numbers, as when `x > 0` is written twice."""
    return a is b or _structure(walk([a])) == _structure(walk([b]))


def _structure(numbers: dict[LazyValue, int]) -> list[Any]:
    return [(each.op.program, *map(numbers.get, each.args)) if each.op else _identity(each.array) for each in numbers]


def _identity(array: Any) -> Any:
    is_number = type(array) is np.ndarray and not array.ndim
    return array.dtype, array.shape, array.strides, array.tobytes() if is_number else address_of(array)


# Tables. The inputs of a look-up are the address of a copy of the table with an entry for every index, and the index.


def table_address(table: Any, index: DType) -> Any:
    """A 0-d array, which keeps the copy alive."""
    (low, high), wide = index.range, np.dtype(_entry_type(types.of(table.dtype)))
    memory = LIBRARIES[type(table)].zeros(high - low + 1 + 8 // wide.itemsize, wide)
    entries, positive, negative = memory[8 // wide.itemsize :], min(len(table), high + 1), min(len(table), -low)
    entries[:positive], entries[len(entries) - negative :] = table[:positive], table[len(table) - negative :]
    address = memory.view(np.uint64)[0:1].reshape(())
    address[...] = address_of(entries)
    return address


@cache
def look_up_op(type: DType, index: DType) -> LazyOp:
    unsigned = wrapped(wrapped(input_node(1, index), types.unsigned(index.bits)), types.int32)
    entry = make(ops.look_up, _entry_type(type), input_node(0, types.uint64), unsigned)
    narrowed = astype if type.is_float else wrapped
    return LazyOp(ops.not_equal(entry, 0) if type == types.bool_ else narrowed(entry, type))


def _entry_type(type: DType) -> DType:
    """Vector units gather only 32 and 64 bits at a time."""
    return type if type.bits >= 32 else types.float32 if type == types.float16 else types.int32
