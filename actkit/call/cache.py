"""What a kernel keeps between calls. Each fact is worked out at the rate at which it changes:

| what is new                       | what is made                     | where it is kept    | cost                    |
| --------------------------------- | -------------------------------- | ------------------- | ----------------------- |
| types, ranks or static values     | a trace                          | `Cache.traces`      | about a millisecond     |
| a captured value                  | a trace, and seldom a new graph  | `Cache.traces`      | the same                |
| the way that the call is spelled  | a dispatch cache entry           | `Cache.entries`     | the argument checks     |
| the class of layout               | a launch, and perhaps a loop     | the trace's formula | tens of ms with a loop  |
| lengths, strides, data or numbers | nothing                          |                     | under a microsecond     |

An entry has a copy of its formula's list of launches, so a call needs just one look-up. A call that none of them takes
is checked in full, which renews the entry.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from actkit.call.conversion import Steps
from actkit.ir.formula import Formula
from actkit.schedule.launches import Launch
from actkit.support.caches import BoundedDict
from actkit.support.lock import LOCK
from actkit.trace.captured.guards import Guard
from actkit.trace.captured.values import History
from actkit.trace.trace import Trace

MOST_TRACES = 256  # the docs promise this figure
MOST_ENTRIES = 4 * MOST_TRACES  # a few spellings of each
MOST_GRAPHS = 64  # that captured state alone selects among, as six random branches do


class Variant(NamedTuple):
    """A trace, with what it needs of the state that the formula captures."""

    traced: Trace
    guards: tuple[Guard, ...] | None  # None for an open formula, whose trace serves one call
    numbers: tuple[Any, ...] = ()  # the captured ones that it takes at run time, each as itself or as `Fetched`
    watchers: tuple[weakref.ref[Any], ...] = ()  # they drop it when an object dies whose data it may hold


class Source(NamedTuple):
    """Where one of a launch's operands comes from."""

    position: int | None  # among the call's values, or if negative the guards' (see guards.py); None for `constant`
    constant: Any = None
    steps: Steps = ()  # they convert it; if one raises, the call is checked in full


class Entry(NamedTuple):
    """How to run the calls that have one dispatch key. Compiled code reads these fields too."""

    sources: tuple[Source, ...]
    launches: tuple[Launch, ...]
    wrap: Callable[[Any], Any] | None  # is applied to a launch's result
    guards: tuple[Guard, ...]
    variant: Variant
    key: tuple[Any, ...] = ()


class State(NamedTuple):
    """What compiled code is given of a kernel."""

    get_entry: Callable[[Any], Any]  # a method, as indexing a subclass of dict would add a tenth to a small call
    latest: list[Entry | None]
    roles: dict[Any, str]
    on_miss: Callable[..., Any]


@dataclass(eq=False, repr=False)
class TraceHistory:
    """What is remembered of the traces that differ only in captured state."""

    numbers: History = field(default_factory=dict)
    formulas: deque[Formula] = field(default_factory=lambda: deque(maxlen=MOST_GRAPHS))
    was_open: bool = False  # the last trace could not be kept

    def keep(self, formula: Formula) -> None:
        """A formula's compiled code lives as long as it does."""
        with LOCK:
            if formula not in self.formulas:
                self.formulas.append(formula)


class Cache:
    """Reading takes no lock. Nothing in it is ever changed, only replaced.

    The garbage collector may drop a variant at any moment and on any thread, so that takes no lock either, and every
    loop here is over a copy. Losing a race only costs a trace, since each variant is checked before it is used.
    """

    def __init__(self) -> None:
        self.traces = BoundedDict[tuple[Any, ...], Variant](MOST_TRACES)
        self.entries = BoundedDict[tuple[Any, ...], Entry](MOST_ENTRIES)
        self.latest: list[Entry | None] = [None]  # the entry that compiled code last looked up
        self.histories = BoundedDict[Any, TraceHistory](MOST_TRACES)
        self.fused = BoundedDict[tuple[Any, ...], Any](MOST_ENTRIES)  # how `fuse` records each kind of call
        self.has_warned = False
        self.has_parts = False  # whether any entry is for a part of a container, so that others need not be cut up
        self.returns_reductions = False  # a call on a container's view has, so later ones do not try the view

    def add_entry(self, key: tuple[Any, ...], entry: Entry) -> None:
        self.entries.add(key, entry._replace(key=key))
        self.latest[0] = None

    def variants(self, key: Any) -> list[Variant]:
        """The newest first."""
        return [each for own, each in reversed(self.traces.copy().items()) if own[0] == key]

    def add_variant(self, key: Any, variant: Variant) -> Variant:
        """It replaces one with the same graph, which only an earlier value of the captured state can have had."""
        full_key = _full_key(key, variant.traced)
        self.traces.pop(full_key, None)
        self.traces.add(full_key, variant)
        self._drop_orphaned_entries()
        return variant

    def dropping(self, key: Any, traced: Trace) -> Callable[[Any], None]:
        """A callback for a weak reference, which keeps this cache no more alive than that does its object."""
        reference, full_key = weakref.ref(self), _full_key(key, traced)
        return lambda _: cache._drop(full_key) if (cache := reference()) else None

    def _drop(self, full_key: tuple[Any, ...]) -> None:
        if self.traces.pop(full_key, None):
            self._drop_orphaned_entries()

    def _drop_orphaned_entries(self) -> None:
        kept = set(map(id, self.traces.copy().values()))
        for key, entry in self.entries.copy().items():
            if id(entry.variant) not in kept:
                self.entries.pop(key, None)
                self.latest[0] = None


def _full_key(key: Any, traced: Trace) -> tuple[Any, ...]:
    return key, traced.formula, *traced.specializations.items()
