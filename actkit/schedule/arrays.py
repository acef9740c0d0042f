"""Arrays as a launch trace sees them, and what the recorder needs from each array library."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule import memory
from actkit.schedule.launch_trace import LaunchTrace
from actkit.schedule.layout import Layout

CHANGED_MEANWHILE = "another thread changed an array's shape or flags during the call"


class Array(NamedTuple):
    """Its integers may be symbols."""

    layout: Layout
    reference: int = 0  # the Python object, if there is one
    example: Any = None  # the example call's array, if the loops work on the caller's own memory
    # A GPU's planner guards on alignment, but a new array has no address when the guards are checked. So its layout
    # has the address 0, and the real one is here.
    base: int = 0
    by_value: bool = False  # whether `base` instead holds the bits of its one element, for a GPU kernel's argument


class Arrays(ABC):
    """Records how a launch reads one library's arrays and makes new ones."""

    trace: LaunchTrace

    @abstractmethod
    def read(self, reference: int, example: Any) -> Array:
        """An operand, whose rank and type are taken to be the example's."""

    @abstractmethod
    def begin_write(self, out: Array) -> None:
        """Guard on the array's being writable, and tell its library that it is about to change."""

    @abstractmethod
    def new_result(self, shape: Shape, axes: list[int], type: DType) -> Array:
        """An array of this library, whose axes lie in memory in the given order, from the slowest to the fastest."""

    @abstractmethod
    def new_temporary(self, shape: Shape, axes: list[int], itemsize: int) -> Array:
        """The same for an array that the caller never sees."""

    @staticmethod
    @abstractmethod
    def addresses(array: Any) -> Any:
        """A NumPy array at the same addresses as a concrete array of this library."""

    @classmethod
    def may_overlap(cls, a: Any, b: Any) -> bool:
        return memory.may_overlap(cls.addresses(a), cls.addresses(b))


def shapes_of(arrays: Iterable[Array]) -> list[Shape]:
    return [array.layout.shape for array in arrays]


def layouts_of(arrays: Sequence[Array]) -> list[Layout]:
    return [array.layout for array in arrays]


def require(condition: bool) -> None:
    """Repeat one of the argument checks on symbols, so that it becomes a guard.

    The example has passed those checks already. A later call that fails the guard goes back to them for its message.
    """
    if not condition:
        raise RuntimeError(CHANGED_MEANWHILE)
