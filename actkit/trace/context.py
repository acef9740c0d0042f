"""The state of one run of a formula, and the facts about its arguments on which that run has come to depend."""

import sys
from collections.abc import Callable, Sequence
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
from actkit.support.libraries import NUMPY, library_of
from actkit.trace.captured.values import Captured, identity
from actkit.trace.errors import TraceError, misuse, users_line
from actkit.trace.frames import Site

MAX_OPERATIONS = 10_000
MAX_ARRAYS = 64

# Most integer arguments lie here. Their sums with 16-bit data, and products with 8-bit data, then fit an int32.
SMALL = -(1 << 23), (1 << 23) - 1
MOST_ELEMENTS_MEASURED = 64  # each call reads them in Python, which is worth it for a mean for each channel

Fact = Literal["class", "range", "negative", "value", "unit axes", "device"]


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
    """What every trace is specialized on, for one argument."""

    kind: str  # "array", "number" or "static"
    operand: bool
    type: DType = types.float64  # of an array or a number
    ndim: int = 0
    # Of an array: "list", "number", or "parameter" for one of NumPy's that is no operand. Of a number: "captured".
    origin: str = ""
    array_class: Any = np.ndarray  # what a user's kernel was given, which its type tests and methods go by
    complex_name: str = ""  # the argument's name, if it is a complex array; `type` is then that of its parts


class CallTypes(NamedTuple):
    """The types that a call computes in and returns."""

    work: DType  # the working type
    natural: DType  # that of a numeric result, if neither `dtype` nor `outs` says otherwise
    dtype: DType | None
    outs: tuple[DType, ...]
    precision: DType | None
    reduced_precision: bool = False  # a built-in of one 16-bit operand, whose result is rounded to 16 bits again
    widest_integer: DType = types.int64  # that the arrays' library has
    widest_float: DType = types.float64
    is_users: bool = False  # a user's kernel returns ids and totals as integers, and may ask for an array's class
    is_fast: bool = False  # the call or the kernel has `precision="fast"`


class SpecializationGuard(NamedTuple):
    """A fact about an argument that a trace has depended on. The trace serves only the calls for which it is the same.

    `x * a` on floats needs none, so it serves any number. On integers it depends on the range of a. A gradient depends
    on which axes of each array have a length of 1.
    """

    position: int
    fact: Fact

    def evaluate(self, values: Sequence[Any], call_types: CallTypes) -> Any:
        return FACTS[self.fact](values[self.position], call_types.widest_integer)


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


# How each fact is found, from a value and the widest integer type.
FACTS: dict[Fact, Callable[[Any, DType], Any]] = {
    "class": lambda value, _: type(value),
    "range": range_of,
    "negative": lambda value, _: bool(value < 0),
    "value": lambda value, _: tuple(value.tolist()) if isinstance(value, np.ndarray) else value,  # a tuple of axes
    "unit axes": lambda array, _: unit_axes(array),
    "device": lambda array, _: repr(getattr(array, "device", None)),  # not every library's can be hashed
}


def torch_grad_mode() -> bool:
    return bool(getattr(sys.modules.get("torch"), "is_grad_enabled", lambda: True)())


def standard_streams() -> tuple[Any, Any]:
    return sys.stdout, sys.stderr


def _raises_float_errors() -> bool:
    return "raise" in np.geterr().values()


@dataclass(eq=False, repr=False)
class TraceContext:
    """An `argument` node indexes `arrays`. A `number` indexes `slots`, where captured numbers follow the arguments."""

    types: CallTypes
    slots: Sequence[Slot]
    values: Sequence[Any]
    stored: tuple[DType | None, ...]  # the types that the result passes through
    arrays: list[Any] = field(default_factory=list)  # an argument's position, or a captured array
    parts: list[str] = field(default_factory=list)  # for each of `arrays`, "real" or "imag" if that is complex
    copies: dict[int, tuple[Any, Any, Node]] = field(default_factory=dict)  # by id: an array, its copy and its input
    specializations: dict[SpecializationGuard, Any] = field(default_factory=dict)
    operations: int = 0
    grad_mode: bool = field(default_factory=torch_grad_mode)
    raises_float_errors: bool = field(default_factory=_raises_float_errors)
    streams: tuple[Any, Any] = field(default_factory=standard_streams)
    requested: DType | None = None  # the type that the call of the innermost kernel has asked its result to be
    needing_elements: dict[Node, str] = field(default_factory=dict)  # counts, and the reductions that need them
    matched: list[Node] = field(default_factory=list)  # nodes that are not computed, but whose arguments must broadcast
    captured: Captured = field(default_factory=Captured)
    # The errors for where a tracer may have given a wrong answer. They count only if the formula goes on to return.
    postponed: dict[Site, TraceError] = field(default_factory=dict)

    def array(self, source: Any, type: DType, ndim: int, part: str = "") -> Node:
        if len(self.arrays) == MAX_ARRAYS:
            raise ValueError(f"a kernel takes at most {MAX_ARRAYS} arrays; split it{users_line()}")
        self.parts.append(part)
        self.arrays.append(source)
        return make(ops.argument, type, attr=View(len(self.arrays) - 1, last_axes(ndim)))

    def captured_array(self, array: Any, type: DType) -> Node:
        """The input for a captured array. It is read in place if a guard fetches it, and is otherwise copied."""
        if (key := identity(array)) in self.captured.in_place:
            inputs = self.captured.arrays
            return inputs.get(key) or inputs.setdefault(key, self.array(array, type, array.ndim))
        if (library := library_of(array)) is None:
            raise misuse(f"a kernel cannot compute with {array.__class__.__name__}", "use np.asarray(x) of it")
        is_numpy = library is NUMPY
        if (seen := self.copies.get(id(array))) and (not is_numpy or array.tobytes() == seen[1].tobytes()):
            return seen[2]
        copy = library.xp.asarray(array, copy=True)
        type = types.holder_of(copy, self.types.widest_integer) if is_numpy else type
        node = self.array(copy if types.name_of(copy.dtype) == type else copy.astype(type), type, copy.ndim)
        self.copies[id(array)] = array, copy, node  # holding the original keeps its id from being reused
        return node

    def changing_number(self, number: Any) -> Node | None:
        """The run-time number for a captured one that has changed since an earlier trace; else None."""
        if not self.captured.is_changing(number):
            return None
        self.slots = [*self.slots, Slot("number", False, origin="captured")]
        self.values = [*self.values, number]
        return make(ops.number, types.float64, attr=len(self.slots) - 1)

    def _source(self, node: Node) -> Any:
        """The index of its slot, a captured array, or None for a node that is computed."""
        if node.op is ops.argument:
            return self.arrays[node.view.array]
        return node.index if node.op is ops.number else None

    def position_of(self, node: Node) -> int | None:
        """The position of the argument that a node stands for, if it stands for one."""
        source = self._source(node)
        return source if isinstance(source, int) and self.slots[source].origin != "captured" else None

    def origin_of(self, node: Node) -> str:
        position = self.position_of(node)
        return "" if position is None else "number" if node.op is ops.number else self.slots[position].origin

    def specialize(self, node: Node, fact: Fact) -> Any:
        """Find a fact about an input or a number. From now on the trace serves only calls for which it is the same."""
        source = self._source(node)
        found = FACTS[fact](self.values[source] if isinstance(source, int) else source, self.types.widest_integer)
        if (position := self.position_of(node)) is not None:
            return self.specializations.setdefault(SpecializationGuard(position, fact), found)
        if identity(source) in self.captured.in_place:  # the guard of any other captured value covers all facts
            self.captured.guard_fact(identity(source), fact)
        return found

    def device(self) -> Any:
        """That of the call's arrays, which all lie on one. Dask's have none, nor have those that JAX is tracing."""
        at = next((at for at, slot in enumerate(self.slots) if slot.kind == "array" and not slot.origin), 0)
        guard = SpecializationGuard(at, "device")
        self.specializations[guard] = guard.evaluate(self.values, self.types)
        return getattr(self.values[at], "device", None)

    def bounds_of(self, array: Node) -> tuple[int, int] | None:
        """The range of an integer input whose values are at hand, and whose type alone would call for 64 bits."""
        source = self._source(array)
        if array.type.bits < 32:
            return None
        if isinstance(source, np.ndarray) and source.size and identity(source) not in self.captured.in_place:
            return int(source.min()), int(source.max())
        is_at_hand = isinstance(source, np.ndarray) or self.origin_of(array) in ("list", "parameter")
        return self.specialize(array, "range") if is_at_hand else None

    def long_axes(self, array: Node) -> frozenset[int]:
        """The positions of an input's axes whose length is not 1."""
        units = self.specialize(array, "unit axes") if array.view.axes else ()
        return frozenset(position for position, is_unit in zip(array.view.axes, units) if not is_unit)

    def replace(self, swaps: dict[Node, Node]) -> None:
        """Substitute in the nodes that the context holds."""
        self.needing_elements = dict(zip(substitute(self.needing_elements, swaps), self.needing_elements.values()))
        self.matched = list(substitute(self.matched, swaps))

    def count_operation(self) -> None:
        self.captured.check()
        if _raises_float_errors() > self.raises_float_errors:
            raise misuse("a kernel raises no floating-point errors", "test the result with np.isfinite, after the call")
        self.operations += 1
        if self.operations > MAX_OPERATIONS:
            raise ValueError(f"a kernel holds at most {MAX_OPERATIONS} operations; split it{users_line()}")


active_context: ContextVar[TraceContext] = ContextVar("active_context")


def current() -> TraceContext:
    if (active := active_context.get(None)) is None:
        raise misuse("a traced value was used outside its kernel", "return it from the kernel instead")
    return active
