"""The state of one run of a formula, and the facts about its arguments on which that run has come to depend."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np

from actkit.ir import ops, types
from actkit.ir.node import Node, View, make
from actkit.ir.program import last_axes
from actkit.ir.rewrite import substitute
from actkit.ir.types import DType
from actkit.trace.captured.values import Captured, identity
from actkit.trace.errors import misuse, users_line

MAX_OPERATIONS = 10_000
MAX_ARRAYS = 64

# Most integer arguments lie here. Their sums with 16-bit data, and products with 8-bit data, then fit an int32.
SMALL = -(1 << 23), (1 << 23) - 1
MOST_ELEMENTS_MEASURED = 64  # each call reads them in Python, which is worth it for a mean for each channel

Fact = Literal["class", "range", "negative", "value", "unit axes"]


class Width(IntEnum):
    """What a value's data asks of the float type of an operation. The greatest among the operands decides."""

    ANY = 0  # numbers and bools go with either
    WIDE = 1  # float64 and integers of 32 bits or more, which float32 would round
    NARROW = 2  # all other data is computed in the working type
    FLOAT64 = 3  # an explicit float64 in the formula

    @staticmethod
    def of(type: DType) -> "Width":
        is_wide = type == types.float64 or (type.is_integer and type.bits >= 32)
        return Width.ANY if type == types.bool_ else Width.WIDE if is_wide else Width.NARROW


class Slot(NamedTuple):
    """What tracing knows of an argument without asking."""

    kind: str  # "array", "number" or "static"
    operand: bool
    type: DType = types.float64  # of an array or a number
    ndim: int = 0
    # Of an array: "list", "number", or "parameter" for one of NumPy's that is no operand. Of a number: "captured".
    origin: str = ""
    array_class: Any = np.ndarray  # what a user's kernel was given, which its type tests and methods go by


class CallTypes(NamedTuple):
    """The types that a call has settled on."""

    work: DType
    natural: DType  # that of a numeric result, if neither `dtype` nor `outs` says otherwise
    dtype: DType | None
    outs: tuple[DType, ...]
    precision: DType | None
    reduced_precision: bool = False  # a built-in of one 16-bit operand, whose result is rounded to 16 bits again
    widest_integer: DType = types.int64  # that the arrays' library has
    widest_float: DType = types.float64
    is_users: bool = False  # a user's kernel returns ids and totals as integers, and may ask for an array's class


class SpecializationGuard(NamedTuple):
    """A fact about an argument that a trace has depended on. The trace serves only the calls for which it is the same.

    `x * a` on floats needs none, so it serves any number. On integers it depends on the range of a. A gradient depends
    on which axes of each array have a length of 1.
    """

    position: int
    fact: Fact

    def evaluate(self, values: Sequence[Any], call_types: CallTypes) -> Any:
        value = values[self.position]
        if self.fact == "unit axes":
            return unit_axes(value)
        if self.fact == "range":
            return range_of(value, call_types.widest_integer)
        if self.fact == "negative":
            return bool(value < 0)
        if self.fact == "value" and isinstance(value, np.ndarray):  # of a tuple of axes
            return tuple(value.tolist())
        return type(value) if self.fact == "class" else value


def unit_axes(array: Any) -> tuple[bool, ...]:
    return tuple([bool(length == 1) for length in array.shape])


def range_of(value: Any, widest: DType) -> tuple[int, int] | None:
    """The first of a few ranges that holds an integer, or all of a small integer array; else None."""
    if isinstance(value, np.ndarray):
        items = value.ravel().tolist() if value.size <= MOST_ELEMENTS_MEASURED else None
        return SMALL if items and SMALL[0] <= min(items) and max(items) <= SMALL[1] else None
    ranges = SMALL, widest.range, types.unsigned(widest.bits).range
    is_integer = isinstance(value, int | np.integer)
    return next((each for each in ranges if is_integer and each[0] <= int(value) <= each[1]), None)


@dataclass(eq=False, repr=False)
class TraceContext:
    """An `input` node's `attr` is (index into `arrays`, the positions of its axes). A `number`'s indexes `slots`,
    where the captured numbers that change follow the arguments.
    """

    types: CallTypes
    slots: Sequence[Slot]
    values: Sequence[Any]
    stored: tuple[DType | None, ...]  # the types that the result passes through
    arrays: list[Any] = field(default_factory=list)  # an argument's position, or a captured array
    originals: dict[int, tuple[Any, Any, Node]] = field(default_factory=dict)
    specializations: dict[SpecializationGuard, Any] = field(default_factory=dict)
    operations: int = 0
    requested: DType | None = None  # the type that the call of the innermost kernel has asked its result to be
    needing_elements: dict[Node, str] = field(default_factory=dict)  # counts, and the reductions that need them
    matched: list[Node] = field(default_factory=list)  # nodes that are not computed, but whose arguments must broadcast
    captured: Captured = field(default_factory=Captured)
    in_place: dict[Any, Node] = field(default_factory=dict)  # by their identities

    def array(self, source: Any, type: DType, ndim: int) -> Node:
        if len(self.arrays) == MAX_ARRAYS:
            raise ValueError(f"a kernel takes at most {MAX_ARRAYS} arrays; split it{users_line()}")
        self.arrays.append(source)
        return make(ops.argument, type, attr=View(len(self.arrays) - 1, last_axes(ndim)))

    def array_in_place(self, array: Any, type: DType) -> Node | None:
        """The input for a captured array that need not be copied; else None."""
        if (key := identity(array)) in self.captured.in_place and key not in self.in_place:
            self.in_place[key] = self.array(array, type, array.ndim)
            self.captured.arrays.add(key)
        return self.in_place.get(key)

    def changing_number(self, number: Any) -> Node | None:
        """The run-time number for a captured one that has changed since an earlier trace; else None."""
        if not self.captured.is_changing(number):
            return None
        self.slots, self.values = (
            [*self.slots, Slot("number", False, types.float64, 0, "captured")],
            [*self.values, number],
        )
        return make(ops.number, types.float64, attr=len(self.slots) - 1)

    def position_of(self, node: Node) -> int | None:
        """That of the argument which a node stands for, if it does."""
        source = (
            node.index if node.op is ops.number else self.arrays[node.view.array] if node.op is ops.argument else None
        )
        return source if isinstance(source, int) and self.slots[source].origin != "captured" else None

    def origin_of(self, node: Node) -> str:
        position = self.position_of(node)
        return "" if position is None else "number" if node.op is ops.number else self.slots[position].origin

    def specialize(self, node: Node, fact: Fact) -> Any:
        position = self.position_of(node)
        if position is None:  # a captured number, whose guard covers the answer
            return SpecializationGuard(node.index, fact).evaluate(self.values, self.types)
        guard = SpecializationGuard(position, fact)
        return self.specializations.setdefault(guard, guard.evaluate(self.values, self.types))

    def bounds_of(self, array: Node) -> tuple[int, int] | None:
        """Of an integer input whose values are at hand, and whose type alone would call for a 64-bit word."""
        source = self.arrays[array.view.array]
        if array.type.bits < 32:
            return None
        if isinstance(source, np.ndarray) and self.captured.note(source, "range"):
            return range_of(source, self.types.widest_integer)
        if isinstance(source, np.ndarray) and source.size:
            return int(source.min()), int(source.max())
        return self.specialize(array, "range") if self.origin_of(array) in ("list", "parameter") else None

    def long_axes(self, array: Node) -> frozenset[int]:
        """The positions of an input's axes whose length is not 1."""
        if not array.view.axes:
            return frozenset()
        source = self.arrays[array.view.array]
        self.captured.note(source, "unit axes")
        units = self.specialize(array, "unit axes") if isinstance(source, int) else unit_axes(source)
        return frozenset(position for position, is_unit in zip(array.view.axes, units) if not is_unit)

    def replace(self, swaps: dict[Node, Node]) -> None:
        """In the nodes that it keeps, as `rewrite` does."""
        self.needing_elements = dict(zip(substitute(self.needing_elements, swaps), self.needing_elements.values()))
        self.matched = list(substitute(self.matched, swaps))

    def count_operation(self) -> None:
        self.captured.check()
        self.operations += 1
        if self.operations > MAX_OPERATIONS:
            raise ValueError(f"a kernel holds at most {MAX_OPERATIONS} operations; split it{users_line()}")


active_context: ContextVar[TraceContext] = ContextVar("active_context")


def current() -> TraceContext:
    if (active := active_context.get(None)) is None:
        raise misuse("a traced value was used outside its kernel", "return it from the kernel instead")
    return active
