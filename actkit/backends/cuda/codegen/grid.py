"""What a planner gives: a loop, which is compiled once, and the integers that it is launched with."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from actkit.backends.cuda.codegen.operands import Geometry
from actkit.ir.program import Program
from actkit.ir.types import DType


class Source(NamedTuple):
    parameters: dict[str, DType]  # each one's type: the operands, and then the geometry
    preamble: str
    body: Sequence[str]
    resident_blocks: int = 0  # that must fit on a multiprocessor at once; 0 leaves the registers to the compiler
    phases: int = 1  # the launches that it takes; if several, its last parameters are `phase` and `partials_address`
    partial_bytes: int = 0  # that each of a grid's `partials` takes


class Loop(Protocol):
    """All that the generated code depends on, as a hashable value."""

    @property
    def block_size(self) -> int | None:
        """None for a loop whose threads are independent, which `cupy.ElementwiseKernel` lays out."""

    def source(self, program: Program, geometry: Iterable[str]) -> Source: ...

    def summary(self) -> str: ...


class Grid(NamedTuple):
    loop: Loop
    starts: Sequence[int]  # for each operand that is an array, the address of the loop's first element
    geometry: Geometry
    size: int  # in blocks; in threads if the loop has no block size
    partials: int = 0  # how many results its blocks pass on from one phase to the next
    last_size: int = 0  # the blocks of the last of several phases
