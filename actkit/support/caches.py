"""The one kind of bounded cache."""

from contextlib import suppress
from typing import TypeVar

from actkit.support.lock import LOCK

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(dict[K, V]):
    """A dictionary whose `add` gives up its oldest entry when it is full.

    Reading is a plain dictionary's, so it takes no lock and compiled code can do it. Entries may be removed at any
    time, even by the garbage collector in the middle of an `add`.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def add(self, key: K, value: V) -> V:
        with LOCK:
            while key not in self and len(self) >= self.limit:
                with suppress(RuntimeError, StopIteration):  # an entry was removed meanwhile
                    self.pop(next(iter(self)), None)
            self[key] = value
        return value
