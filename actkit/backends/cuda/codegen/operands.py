"""The ways in which a kernel reaches its inputs and outputs, and the loads and stores of each."""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from actkit.backends.cuda.codegen.printer import C_TYPES, unrolled
from actkit.ir.types import DType

WARP = 32  # threads
WIDE_BYTES = 16  # the most that one instruction moves for a thread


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
    is_input: bool

    @property
    def c_type(self) -> str:
        return C_TYPES[self.type]

    def lanes_type(self, lanes: int) -> str:
        return f"Lanes<{self.c_type}, {lanes}>"

    def load(self, address: str = "") -> str:
        if self.access is Access.VALUE:
            return f"bit_cast<{self.c_type}>({self.name})"
        return f"{'load_bytes' if self.access is Access.UNALIGNED else 'global'}<{self.c_type}>({address})"

    def store(self, address: str, value: str) -> str:
        if self.access is Access.UNALIGNED:
            return f"store_bytes({address}, {value});"
        return f"global<{self.c_type}>({address}) = {value};"

    def move_lanes(self, variable: str, lanes: int, address: str, lane_address: str) -> list[str]:
        """Load an input's lanes, or store an output's: wide at `address` if it can, else each at `lane_address`."""
        if self.access.is_wide:
            return [self.move_wide(variable, address)]
        lane = f"{variable}.at[lane]"
        line = f"{lane} = {self.load(lane_address)};" if self.is_input else self.store(lane_address, lane)
        return unrolled("lane", lanes, [line])

    def move_wide(self, variable: str, address: str) -> str:
        return f"load_wide({variable}, {address});" if self.is_input else f"store_wide({address}, {variable});"


def hides_a_division(moving: Iterable[Operand]) -> bool:
    """Whether an element of each of these takes so long to move that there is time for the hardware's division."""
    return sum(each.type.bits for each in moving) >= 64
