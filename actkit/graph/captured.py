"""How the numbers and arrays that a formula captures enter its graph.

By default a number is a constant and an array is copied. Neither would do for a value that changes between calls, so
a number that differs from an earlier trace's becomes a run-time number, and an array that a guard fetches is an input.
"""

import sys
from collections.abc import Container, Hashable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy as np

# A GPU kernel's parameters must fit in 4 KB. Past this count a number is a constant again, which is only slower.
MOST_CHANGING = 256

# For each site where a number enters the graph, what it was there in the last trace, or None once it has changed.
History = dict[int, str | None]


@dataclass(eq=False, repr=False)
class Captured:
    """What one trace may take at run time, and what it then took."""

    in_place: Container[Hashable] = ()  # the `identity` of each array that guards can fetch
    history: History | None = None
    outermost: CodeType | None = None  # the code that calls the formula
    constants: list[Any] = field(default_factory=list)
    changing: list[Any] = field(default_factory=list)  # the run-time numbers, which follow the arguments'
    arrays: set[Hashable] = field(default_factory=set)  # those of `in_place` that the formula used
    facts: set[tuple[Hashable, str]] = field(default_factory=set)  # what the trace asked about those
    _visits: dict[int, int] = field(default_factory=dict)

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

    def note(self, array: Any, fact: str) -> bool:
        """Tell whether an array is read in place. If so, the trace depends on this fact about it from now on."""
        if is_in_place := (key := identity(array)) in self.in_place:
            self.facts.add((key, fact))
        return is_in_place


def identity(array: Any) -> Hashable:
    """Equal views of one NumPy array count as the same, since `w[:, None]` gives a new object each time."""
    if type(array) in (np.ndarray, np.memmap):
        return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype
    return id(array)
