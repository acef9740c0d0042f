"""One call of a fused function, and the account that `explain` gives of it."""

import linecache
import os
from collections.abc import Callable, Sequence
from typing import Any

from actkit.fusion.capture import callees, hooks
from actkit.fusion.lazy.deferred import concrete, pending
from actkit.fusion.lazy.values import LazyValue, walk
from actkit.fusion.numpy_ops.table import add_loaded_libraries
from actkit.support import dynamo
from actkit.trace.errors import ONLY_ACTKIT, Place, users_place

_IS_OFF = os.environ.get("ACTKIT_FUSE") == "off"


@dynamo.opaque
def call(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Nothing is pending when the call ends, even by an exception: the writes before that have happened."""
    if _IS_OFF:
        return function(*args, **keywords)
    add_loaded_libraries()
    try:
        if (hooked := callees.hooked(function, args, keywords, True, hooks)) is None:
            if pending.on_unfused:
                pending.on_unfused("it is no Python function with its source at hand, or it had no ops before")
            return function(*args, **keywords)
        pending.new_passes = 0
        result = hooked()
    finally:
        try:
            pending.flush()
        except BaseException:  # such as MemoryError or KeyboardInterrupt
            pending.reset()  # a later call must not do the rest, as the arrays may have other uses by then
            raise
    return concrete(result)


def explain(name: str, call: Callable[[], Any]) -> str:
    if _IS_OFF:
        call()
        return f"fused: {name}\nno pass: ACTKIT_FUSE is off"
    lines, passes_before = [f"fused: {name}"], pending.passes_run

    def on_pass(roots: Sequence[LazyValue], outs: Sequence[Any]) -> None:
        ops = [value for value in walk(roots) if value.op]
        results = ", ".join(f"{out.dtype} of shape {out.shape}" for out in outs)
        number = pending.passes_run - passes_before
        lines.append(f"pass {number}: {len(ops)} op{'s' * (len(ops) != 1)}, giving {results}")
        lines.extend(dict.fromkeys(_line(place) for value in ops if (place := getattr(value, "place", None))))

    def on_unfused(reason: str) -> None:
        if (text := f"unfused, because {reason}:\n{_line(users_place(ONLY_ACTKIT))}") not in lines:
            lines.append(text)

    outer = pending.on_pass, pending.on_unfused
    pending.on_pass, pending.on_unfused = on_pass, on_unfused
    pending.forget_checks()
    try:
        call()
    finally:
        pending.on_pass, pending.on_unfused = outer
    return "\n".join(lines if len(lines) > 1 else [*lines, "no pass: it had no ops on large NumPy or CuPy arrays"])


def _line(at: Place | None) -> str:
    return f'  File "{at.file}", line {at.line}: {linecache.getline(at.file, at.line).strip()}' if at else ""
