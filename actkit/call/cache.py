"""What a kernel keeps between calls. Each fact is worked out at the rate at which it changes:

| what is new                        | what is made                            | where it is kept   |
| ---------------------------------- | --------------------------------------- | ------------------ |
| types, ranks or static values      | a trace                                 | `Cache.traces`     |
| the way that the call is spelled   | a binding, from arguments to the trace  | `Cache.bindings`   |
| the class of layout                | a launch                                | the trace's formula |
| lengths, strides, data or numbers  | nothing, within a class of layout       |                    |

A binding has a copy of the list of its formula's launches, so a call needs just one look-up. A call that none of them
takes is checked in full, which renews the binding. Each table is bounded, and gives up its oldest entry when full.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from actkit.backends.task import Launch
from actkit.graph.lock import LOCK
from actkit.graph.recording import Question
from actkit.graph.trace import Trace

MOST_TRACES = 256  # the docs promise this figure
MOST_BINDINGS = 4 * MOST_TRACES  # a few spellings of each


class Source(NamedTuple):
    """Where one of a launch's operands comes from."""

    position: int | None  # among the call's values; None for `constant`
    constant: Any
    convert: Callable[[Any], Any] | None  # may raise, which sends the call to the checks for their message


class Binding(NamedTuple):
    """How to run the calls of one signature. Compiled code reads these fields too."""

    sources: tuple[Source, ...]
    launches: tuple[Launch, ...]
    finish: Callable[[Any], Any] | None  # of a launch's result
    traced: Trace


class Cache:
    """Reading takes no lock. No entry is ever changed, only replaced."""

    def __init__(self) -> None:
        self.traces: dict[Any, Trace] = {}
        self.bindings: dict[Any, Binding] = {}
        self._asked: dict[Any, set[tuple[Question, ...]]] = {}  # for each key, the questions of each of its traces

    def find_trace(self, key: Any, answer: Callable[[Question], Any]) -> Trace | None:
        """One of this key, that got the answers which this call would give."""
        for questions in self._asked.get(key, ()):
            if traced := self.traces.get((key, *((question, answer(question)) for question in questions))):
                return traced
        return None

    def add_trace(self, key: Any, traced: Trace) -> Trace:
        """Gives the one that is kept, which is another thread's if that came first."""
        key = key, *traced.answers.items()
        with LOCK:
            if key not in self.traces and len(self.traces) >= MOST_TRACES:
                oldest = self.traces.pop(next(iter(self.traces)))
                for signature in [each for each, binding in self.bindings.items() if binding.traced is oldest]:
                    del self.bindings[signature]
            traced = self.traces.setdefault(key, traced)
            asked: dict[Any, set[tuple[Question, ...]]] = {}
            for full_key, each in self.traces.items():
                asked.setdefault(full_key[0], set()).add(tuple(each.answers))
            self._asked = asked
        return traced

    def add_binding(self, signature: Any, binding: Binding) -> None:
        with LOCK:
            if signature not in self.bindings and len(self.bindings) >= MOST_BINDINGS:
                del self.bindings[next(iter(self.bindings))]
            self.bindings[signature] = binding
