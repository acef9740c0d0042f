"""A bounded cache, and a table of interned objects."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar
from weakref import ref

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


class _KeyedReference(ref[Any]):
    __slots__ = ("key",)
    key: Hashable


class InternTable(Generic[V]):
    """Has one object for each key, for as long as something else refers to that object.

    A `WeakValueDictionary` runs Python code whenever a value dies, and Python ignores a Ctrl-C that arrives there.
    This only lists the dead, and drops their keys when it next makes an object.
    """

    def __init__(self, make: Callable[..., V]) -> None:
        self._make, self._references, self._dead = make, dict[Hashable, _KeyedReference](), list[_KeyedReference]()

    def get(self, key: Hashable, *args: Any) -> V:
        """If the key has no object, one is made from the arguments."""
        with LOCK:
            value: V | None = reference() if (reference := self._references.get(key)) else None
            if value is None:
                while self._dead:
                    if self._references.get((dead := self._dead.pop()).key) is dead:
                        del self._references[dead.key]
                    del dead  # its key may be all that keeps other objects alive
                reference = _KeyedReference(value := self._make(*args), self._dead.append)
                reference.key, self._references[key] = key, reference
        return value
