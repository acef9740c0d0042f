"""What a call has done. It is recorded only while a site is on trial (see capture/sites.py), or for `explain`."""

import linecache
from collections import Counter
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from actkit.fusion.lazy.values import LazyValue, walk
from actkit.ir.program import Shape
from actkit.trace.errors import ONLY_ACTKIT, users_place

Note = tuple[Any, str, str, Shape]  # a pass or None; what it gives, or why not; the user's lines; the pass's shape
SITES = ".sites"  # the further keyword of a function with hooks; it is no identifier, so no variable has this name
_MOST_NOTES = 1024


class Profile:
    def __init__(self, is_explaining: bool = False) -> None:
        self.is_explaining = is_explaining
        self.ops = self.pins = 0  # how many were recorded; how many of them the plain code could not stand in for
        self.notes: list[Note] = []
        self._functions = WeakSet[LazyValue]()  # the pins that are due only to an element-wise function's bits

    def op(self, value: LazyValue, is_exact: bool) -> None:
        self.ops, self.pins = self.ops + 1, self.pins + (not is_exact)
        if self.is_explaining:
            value.line = _users_line()
        if value.op and value.op.function and value.op.is_elementwise:
            self._functions.add(value)

    def unpin(self, value: LazyValue) -> None:
        """The library is to compute it, just as in the plain code."""
        self.pins -= value in self._functions
        self._functions.discard(value)

    def pass_(self, which: Any, roots: Sequence[LazyValue], outs: Sequence[Any]) -> None:
        if self.is_explaining:
            ops, results = [value for value in walk(roots) if value.op], ", ".join(out.dtype.name for out in outs)
            lines = "".join(dict.fromkeys(getattr(value, "line", "") for value in ops))
            self.notes.append((which, f"{len(ops)} op{'s' * (len(ops) != 1)}, giving {results}", lines, outs[0].shape))

    def unfused(self, reason: str) -> None:
        if self.is_explaining or len(self.notes) < _MOST_NOTES:
            self.notes.append(note(reason))

    def text(self) -> str:
        """Each pass and each reason is listed once, where it first came."""
        counts, shapes = Counter(each[:3] for each in self.notes), {each[:3]: each[3] for each in self.notes[::-1]}
        entries, number = [], 0
        for (which, what, lines), count in counts.items():
            number += bool(which)
            shape = f"of shape {shapes[which, what, lines]}" + f", run {count} times" * (count > 1)
            entries.append(f"pass {number}: {what} {shape}{lines}" if which else f"unfused, because {what}:{lines}")
        return "\n".join(entries) or "no pass: it had no ops on large NumPy or CuPy arrays"


def note(reason: str) -> Note:
    return None, reason, _users_line(), ()


def _users_line() -> str:
    at = users_place(ONLY_ACTKIT)
    return f'\n  File "{at.file}", line {at.line}: {linecache.getline(at.file, at.line).strip()}' if at else ""
