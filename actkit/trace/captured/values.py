"""How the numbers and arrays that a formula captures enter its graph.

By default a number is a constant and an array is copied. Neither would do for a value that changes between calls, so
a number that differs from an earlier trace's becomes a run-time number, and an array that a guard fetches is an input.
"""

import sys
import time
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy as np

from actkit.ir.node import Node
from actkit.trace.frames import Site

# A GPU kernel's parameters must fit in 4 KB. Past this count a number is a constant again, which is only slower.
MOST_CHANGING = 256

# For each site where a number enters the graph, what it was there in the last trace, or None once it has changed.
History = dict[int, str | None]


@dataclass(eq=False, repr=False)
class Captured:
    """What one trace may take at run time, and what it then took."""

    in_place: Container[Hashable] = ()  # the `identity` of each array that guards can fetch
    history: History | None = None
    guard_fact: Callable[[Hashable, str], None] = lambda *_: None  # of an array of `in_place`
    showing: Container[Site] = ()  # where the text of a traced value can only be written out
    error_if_open: Exception | None = None  # set once such text has been written
    guards_hold: Callable[[], bool] | None = None
    is_disturbed: bool = False  # a guard failed at some moment of the trace
    outermost: CodeType | None = None  # the code that calls the formula
    constants: list[Any] = field(default_factory=list)
    changing: list[Any] = field(default_factory=list)  # the run-time numbers, which follow the arguments'
    arrays: dict[Hashable, Node] = field(default_factory=dict)  # those of `in_place` that the formula used
    _visits: dict[int, int] = field(default_factory=dict)
    _next_check: float = 0

    def check(self) -> None:
        """Called at each operation, as another thread may change a value and have changed it back when the trace ends.

        Guards that compare large arrays are slow, so the checks are spaced to take at most half of the time.
        """
        if self.guards_hold and not self.is_disturbed and (start := time.perf_counter()) >= self._next_check:
            self.is_disturbed = not self.guards_hold()
            self._next_check = 2 * time.perf_counter() - start

    def is_changing(self, number: Any) -> bool:
        """Note a number that enters the graph, and tell whether an earlier trace had another at this site."""
        if self.history is None:
            return False
        site, text = self._site(), f"{number:x}" if isinstance(number, int | np.integer) else float(number).hex()
        if self.history.setdefault(site, text) == text or len(self.changing) == MOST_CHANGING:
            self.constants.append(number)
            return False
        self.history[site] = None
        self.changing.append(number)
        return True

    def _site(self) -> int:
        """A hash of the running instructions, and of how often a loop has reached them.

        With the whole stack in it, a literal has a site of its own whichever branches are taken, and stays a constant.
        """
        frame: FrameType | None = sys._getframe(2)
        stack = []
        while frame and frame.f_code is not self.outermost:
            stack.append((frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti))
            frame = frame.f_back
        key = hash(tuple(stack))
        self._visits[key] = visit = self._visits.get(key, 0) + 1
        return hash((key, visit))


def identity(array: Any) -> Hashable:
    """Equal views of one NumPy array count as the same, since `w[:, None]` gives a new object each time."""
    if type(array) in (np.ndarray, np.memmap):
        return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype
    return id(array)
