"""Launches, and the cache that keeps them.

A launch is a function of a call's numbers, arrays and outs. It is prepared for one call, and serves any other of the
same formula, types and ranks whose layouts pass its guards. For the rest it gives NotImplemented, having written
nothing. So it also declines every call that the argument checks would refuse.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from actkit.support.lock import LOCK

Launch = Callable[..., Any]

MOST_LAUNCHES = 64  # They are tried in turn, and a program seldom meets more than a few classes of layout.


class LaunchCache:
    """The launches of one formula, for one backend and one set of types and ranks."""

    def __init__(self) -> None:
        # Those for small arrays come first, as only a small call feels the time that others take to decline it.
        self.launches: tuple[Launch, ...] = ()
        self._by_age: list[tuple[int, Launch]] = []

    def add(self, launch: Launch, size: int) -> None:
        """`size` is the number of elements in the call that it was prepared for. The oldest launch may be dropped."""
        with LOCK:
            self._by_age = [*self._by_age[1 - MOST_LAUNCHES :], (size, launch)]
            self.launches = tuple(launch for _, launch in sorted(self._by_age, key=itemgetter(0)))

    def run(self, operands: Sequence[Any]) -> Any:
        """The result of the first launch that takes these operands, or else NotImplemented."""
        for launch in self.launches:
            if (result := launch(*operands)) is not NotImplemented:
                return result
        return NotImplemented
