"""What a kernel keeps between calls. Each fact is worked out at the rate at which it changes:

| what is new                        | what is made                            | where it is kept   |
| ---------------------------------- | --------------------------------------- | ------------------ |
| types, ranks or static values      | a trace                                 | `Cache.traces`     |
| a captured value                   | a trace, and seldom a new graph         | `Cache.traces`     |
| the way that the call is spelled   | a binding, from arguments to the trace  | `Cache.bindings`   |
| the class of layout                | a launch                                | the trace's formula |
| lengths, strides, data or numbers  | nothing, within a class of layout       |                    |

A binding has a copy of the list of its formula's launches, so a call needs just one look-up. A call that none of them
takes is checked in full, which renews the binding. Each table is bounded, and gives up its oldest entry when full.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from actkit.ir.formula import Formula
from actkit.schedule.launches import Launch
from actkit.support.lock import LOCK
from actkit.trace.captured.guards import Guard
from actkit.trace.captured.values import History
from actkit.trace.trace import Trace

MOST_TRACES = 256  # the docs promise this figure
MOST_BINDINGS = 4 * MOST_TRACES  # a few spellings of each
MOST_GRAPHS = 64  # that captured state alone selects among, as six random branches do


class Variant(NamedTuple):
    """A trace, with what it needs of the state that the formula captures."""

    traced: Trace
    guards: tuple[Guard, ...] | None  # None for an open formula, whose trace serves one call
    numbers: tuple[Any, ...] = ()  # the captured ones that it takes at run time, each as itself or as `Fetched`
    watchers: tuple[weakref.ref[Any], ...] = ()  # they drop it when an object dies whose data it may hold

    @property
    def formula(self) -> Formula:
        return self.traced.formula


class Source(NamedTuple):
    """Where one of a launch's operands comes from."""

    position: int | None  # among the call's values, or if negative the guards' (see guards.py); None for `constant`
    constant: Any
    convert: Callable[[Any], Any] | None  # may raise, which sends the call to the checks for their message


class Binding(NamedTuple):
    """How to run the calls of one signature. Compiled code reads these fields too."""

    sources: tuple[Source, ...]
    launches: tuple[Launch, ...]
    finish: Callable[[Any], Any] | None  # of a launch's result
    guards: tuple[Guard, ...]
    variant: Variant


@dataclass(eq=False, repr=False)
class Past:
    """What the traces have left that differ only in captured state."""

    numbers: History = field(default_factory=dict)
    formulas: deque[Formula] = field(default_factory=lambda: deque(maxlen=MOST_GRAPHS))
    is_unsettled: bool = False  # the last one could not be kept

    def keep(self, formula: Formula) -> None:
        """A formula's compiled code lives as long as it does."""
        with LOCK:
            if formula not in self.formulas:
                self.formulas.append(formula)


class Cache:
    """Reading takes no lock. No entry is ever changed, only replaced.

    The garbage collector may drop a variant at any moment and on any thread, so that takes no lock either, and every
    loop here is over a copy. Losing a race only costs a trace, since each variant is checked before it is used.
    """

    def __init__(self) -> None:
        self.traces: dict[Any, Variant] = {}
        self.bindings: dict[Any, Binding] = {}
        self.has_warned = False
        self._by_key: dict[Any, tuple[Any, ...]] = {}  # for each key, the full ones under which `traces` has variants
        self._pasts: dict[Any, Past] = {}

    def variants(self, key: Any) -> list[Variant]:
        return [variant for full_key in self._by_key.get(key, ()) if (variant := self.traces.get(full_key))]

    def add_variant(self, key: Any, variant: Variant) -> Variant:
        """It replaces one with the same graph, which only an earlier value of the captured state can have had."""
        full_key = _full_key(key, variant.traced)
        with LOCK:
            self._drop(full_key)
            if len(self.traces) >= MOST_TRACES:
                self._drop(next(iter(self.traces.copy())))
            self.traces[full_key] = variant
            self._by_key[key] = (full_key, *self._by_key.get(key, ()))
        return variant

    def dropping(self, key: Any, traced: Trace) -> Callable[[Any], None]:
        """A callback for a weak reference, which keeps this cache no more alive than that does its object."""
        reference, full_key = weakref.ref(self), _full_key(key, traced)
        return lambda _: cache._drop(full_key) if (cache := reference()) else None

    def _drop(self, full_key: Any) -> None:
        if variant := self.traces.pop(full_key, None):
            if others := tuple(each for each in self._by_key.pop(full_key[0], ()) if each in self.traces):
                self._by_key[full_key[0]] = others
            for signature, binding in self.bindings.copy().items():
                if binding.variant is variant:
                    self.bindings.pop(signature, None)

    def past_of(self, key: Any) -> Past:
        with LOCK:
            if key not in self._pasts and len(self._pasts) >= MOST_TRACES:
                del self._pasts[next(iter(self._pasts))]
            return self._pasts.get(key) or self._pasts.setdefault(key, Past())

    def add_binding(self, signature: Any, binding: Binding) -> None:
        with LOCK:
            if signature not in self.bindings and len(self.bindings) >= MOST_BINDINGS:
                self.bindings.pop(next(iter(self.bindings.copy())), None)
            self.bindings[signature] = binding


def _full_key(key: Any, traced: Trace) -> tuple[Any, ...]:
    return key, traced.formula, *traced.answers.items()
