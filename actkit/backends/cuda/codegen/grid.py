"""What a planner gives: a loop, which is compiled once, and the integers that it is launched with.

Arrays arrive as addresses, and each kernel does its own indexing. So one kernel serves every shape that comes down to
the same loop. Lengths and strides are its *geometry*: integer parameters, which a planner gives by name.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from actkit.backends.cuda.codegen.operands import Access, Operand
from actkit.ir import types
from actkit.ir.program import Program
from actkit.ir.types import DType
from actkit.schedule.layout import Axis
from actkit.schedule.symbolic import ceil_divide, maximum

_INDEX_MARGIN = 1 << 20  # a thread's position may run past the last element by up to a block's share

Geometry = dict[str, int]
Parameters = dict[str, DType]  # a kernel's, in order: the operands, as addresses or bits, and then the geometry


class CudaC(NamedTuple):
    parameters: Parameters
    preamble: str
    body: Sequence[str]
    resident_blocks: int = 0  # that must fit on a multiprocessor at once; 0 leaves the registers to the compiler
    phases: int = 1  # the launches that it takes; if several, its last parameters are `phase` and `partials_address`
    partial_bytes: int = 0  # that each of a grid's `partials` takes


@dataclass(frozen=True)
class KernelLoop(ABC):
    """All that the generated code depends on, as a hashable value."""

    accesses: tuple[Access, ...]  # the inputs', then the outputs'
    index_type: DType
    block_size: int | None  # None for a loop whose threads are independent, which `cupy.ElementwiseKernel` lays out

    @abstractmethod
    def describe(self) -> str:
        """The kind of loop, for `explain`."""

    @abstractmethod
    def write(self, program: Program, inputs: list[Operand], outputs: list[Operand], parameters: Parameters) -> CudaC:
        """Print the kernel."""

    def summary(self) -> str:
        return f"{self.describe()} ({'; '.join(access.value for access in self.accesses)})"

    def source(self, program: Program, geometry: Iterable[str]) -> CudaC:
        first = len(program.inputs)
        operands = [
            Operand(at, f"in{at}" if at < first else f"out{at - first}", node.type, self.accesses[at], at < first)
            for at, node in enumerate((*program.inputs, *program.outputs))
        ]
        parameters = {each.name: types.int64 for each in operands}
        parameters |= {name: types.int64 if "inverse" in name else self.index_type for name in geometry}
        return self.write(program, operands[:first], operands[first:], parameters)


class Grid(NamedTuple):
    loop: KernelLoop
    starts: Sequence[int]  # for each operand that is an array, the address of the loop's first element
    geometry: Geometry
    size: int  # in blocks; in threads if the loop has no block size
    partials: int = 0  # how many results its blocks pass on from one phase to the next
    last_size: int = 0  # the blocks of the last of several phases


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


def index_type_for(axes: Sequence[Axis]) -> DType:
    """The type of counts and offsets. Arithmetic on 64-bit ones is several times slower."""
    furthest = math.prod(axis.length for axis in axes)
    for strides in zip(*(axis.strides for axis in axes)):
        furthest = maximum(furthest, sum(abs(stride) * axis.length for stride, axis in zip(strides, axes)))
    return types.int32 if furthest < 2**31 - _INDEX_MARGIN else types.int64
