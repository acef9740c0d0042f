"""How a kernel reaches its inputs and outputs. Arrays arrive as addresses, and each kernel does its own indexing.

So one kernel serves every shape that comes down to the same loop. Lengths and strides are its *geometry*: integer
parameters, which a planner gives by name.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from actkit.backends.cuda.codegen.printer import C_TYPES, unrolled
from actkit.ir import types
from actkit.ir.program import Program
from actkit.ir.types import DType
from actkit.schedule.layout import Axis, Layout
from actkit.schedule.symbolic import ceil_divide, maximum

WARP = 32  # threads
WIDE_BYTES = 16  # the most that one instruction moves for a thread
MOST_SHARED_BYTES = 48 << 10  # that a kernel may declare
MOST_UNROLLED = 600  # operations; a costlier formula is not bound by memory, so copies would only slow the compiler
_INDEX_MARGIN = 1 << 20  # a thread's position may run past the last element by up to a block's share

Geometry = dict[str, int]


class Access(Enum):
    VALUE = "a number, passed by value"
    DENSE = "wide, in the loop's own order"
    ROWS = "wide, along the innermost axis"
    PIXELS = "wide, in whole pixels"
    CYCLIC = "one element for each channel"
    REPEATED = "one element for all lanes"
    TRANSPOSED = "through a tile in shared memory"
    STAGED = "whole rows, through shared memory"
    STRIDED = "element by element"
    UNALIGNED = "byte by byte"

    @property
    def is_wide(self) -> bool:
        return self in (Access.DENSE, Access.ROWS, Access.PIXELS)


class Operand(NamedTuple):
    number: int  # among the inputs and then the outputs
    name: str  # of the parameter that holds its value or its address
    type: DType
    access: Access

    @property
    def c_type(self) -> str:
        return C_TYPES[self.type]

    def lanes_type(self, lanes: int) -> str:
        return f"Lanes<{self.c_type}, {lanes}>"

    def load(self, address: str) -> str:
        if self.access is Access.VALUE:
            return self.name
        return f"{'load_bytes' if self.access is Access.UNALIGNED else 'global'}<{self.c_type}>({address})"

    def store(self, address: str, value: str) -> str:
        if self.access is Access.UNALIGNED:
            return f"store_bytes({address}, {value});"
        return f"global<{self.c_type}>({address}) = {value};"

    def load_lanes(self, variable: str, lanes: int, address: str, lane_address: str) -> list[str]:
        """Wide from `address` if it can, else from `lane_address` for each `lane`."""
        if self.access.is_wide:
            return [f"load_wide({variable}, {address});"]
        return unrolled("lane", lanes, [f"{variable}.at[lane] = {self.load(lane_address)};"])

    def store_lanes(self, variable: str, lanes: int, address: str, lane_address: str) -> list[str]:
        if self.access.is_wide:
            return [f"store_wide({address}, {variable});"]
        return unrolled("lane", lanes, [self.store(lane_address, f"{variable}.at[lane]")])


def operands_of(program: Program, accesses: Sequence[Access]) -> tuple[list[Operand], list[Operand]]:
    """The inputs, and the outputs."""
    inputs = [Operand(at, f"in{at}", node.type, accesses[at]) for at, node in enumerate(program.inputs)]
    numbers = enumerate(program.outputs, len(inputs))
    return inputs, [Operand(at, f"out{at - len(inputs)}", node.type, accesses[at]) for at, node in numbers]


def hides_a_division(moving: Iterable[Operand]) -> bool:
    """Whether an element of each of these takes so long to move that there is time for the hardware's division."""
    return sum(each.type.bits for each in moving) >= 64


def inverse_of(length: int) -> int:
    """What `quotient` in common.cuh multiplies by, to divide by this length."""
    return ceil_divide(1 << 62, length)


class FlatAxes(NamedTuple):
    """Axes that a loop numbers as one, the fastest first. Their name is the prefix of their parameters."""

    name: str
    ndim: int

    def geometry(self, axes: Sequence[Axis], strided: Iterable[int]) -> Geometry:
        """For the operands of these numbers."""
        found = {self.stride(number, at): axis.strides[number] for number in strided for at, axis in enumerate(axes)}
        for at, axis in enumerate(axes[:-1] if found else ()):
            found[f"{self.name}_length{at}"] = axis.length
            found[f"{self.name}_inverse{at}"] = inverse_of(axis.length)
        return found

    def stride(self, operand: int, axis: int) -> str:
        return f"{self.name}_stride{axis}_of{operand}"

    def offset(self, operand: int, position: str) -> str:
        """In bytes; see `offset` in common.cuh."""
        inner = (
            f"{self.stride(operand, at)}, {self.name}_length{at}, {self.name}_inverse{at}"
            for at in range(self.ndim - 1)
        )
        return f"offset({', '.join([position, *inner, self.stride(operand, self.ndim - 1)])})"


def parameter_types(operands: Iterable[Operand], geometry: Iterable[str], index_type: DType) -> dict[str, DType]:
    """A kernel's parameters in order, each with its type."""
    given = {each.name: each.type if each.access is Access.VALUE else types.int64 for each in operands}
    return given | {name: types.int64 if "inverse" in name or "address" in name else index_type for name in geometry}


def with_values(arrays: Mapping[int, Layout], count: int) -> list[Layout]:
    """All of a kernel's operands, where one that is passed by value has no axes."""
    return [arrays.get(number, Layout((), (), 1, 0)) for number in range(count)]


def is_aligned(alignment: int, address: int, strides: Iterable[int]) -> bool:
    return all(step % alignment == 0 for step in (address, *strides))


def index_type_for(axes: Sequence[Axis]) -> DType:
    """The type of counts and offsets. Arithmetic on 64-bit ones is several times slower."""
    furthest = math.prod(axis.length for axis in axes)
    for strides in zip(*(axis.strides for axis in axes)):
        furthest = maximum(furthest, sum(abs(stride) * axis.length for stride, axis in zip(strides, axes)))
    return types.int32 if furthest < 2**31 - _INDEX_MARGIN else types.int64
