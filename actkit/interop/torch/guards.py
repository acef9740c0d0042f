"""Make `torch.compile` check the state that a kernel captures. It is imported only once that is tracing a call.

A compiled graph holds the captured numbers and arrays as constants, so it must be compiled again when they change.
The kernel's own guards become one of Dynamo's. torch has no public way to add one; where its private names differ, or
the formula is open, the call is a graph break and runs as it does without torch.compile.
"""

import weakref
from collections.abc import Callable
from typing import Any

from actkit.interop.torch import internals
from actkit.trace.captured.bytecode import UNKNOWN
from actkit.trace.captured.guards import fetch_all
from actkit.trace.captured.reads import reads_of


def outline(value: Any) -> Any:
    """An argument that may choose a branch of the formula, and on which Dynamo guards; `...` for any other."""
    return value if value is None or isinstance(value, (bool, str)) else ...  # an older Dynamo cannot read a union


def add_guards(kernel: Any, owners: list[Any], args: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...]) -> bool:
    """False if the call must be a graph break. `owners` has a method's object; `outline` gives the other arguments."""
    arguments = [*((None, each) for each in (*owners, *args)), *keywords]
    read = reads_of(kernel, [(name, UNKNOWN if value is ... else value) for name, value in arguments])
    read.arrays_in_place(None)
    if read.cause or (known := fetch_all(read.guards, owners)) is None:
        return False
    guards, references = tuple(read.guards), [_reference(each) for each in owners]

    def holds(_: Any) -> bool:
        return fetch_all(guards, [reference() for reference in references]) is not None

    try:
        if internals.may_have_changed([*known, *(each.constant for each in guards)], [each.key for each in guards]):
            return False
        internals.add_dynamo_guard(holds, f"the state that {kernel.__name__} captures is unchanged")
    except (ImportError, AttributeError, TypeError):
        return False
    return True


def _reference(value: Any) -> Callable[[], Any]:
    return weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value
