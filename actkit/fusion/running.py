"""One call of a fused function, and the account that `explain` gives of it."""

import linecache
from collections.abc import Callable, Sequence
from typing import Any

from actkit.fusion.capture import callees, hooks, trials
from actkit.fusion.lazy.deferred import pending, real
from actkit.fusion.lazy.values import Value, walk
from actkit.fusion.numpy_ops.table import add_loaded_libraries
from actkit.support import dynamo
from actkit.trace.errors import ONLY_ACTKIT, Place, users_place


@dynamo.opaque
def call(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Nothing is pending when it ends, even by an exception: the writes before that have happened."""
    add_loaded_libraries()
    is_outermost = not pending.trials
    try:
        if (hooked := callees.hooked(function, args, keywords, True, hooks)) is None:
            if pending.on_unfused:
                pending.on_unfused("it is no Python function with its source at hand, or it had no steps before")
            return function(*args, **keywords)
        pending.new_passes = 0
        result = hooked()
        if pending.trials and is_outermost:  # a call that is cut short by an exception proves nothing
            trials.end()
    finally:
        pending.kept = []
        if is_outermost:
            pending.trials.clear()
        try:
            pending.finish()
        except BaseException:  # such as MemoryError or KeyboardInterrupt
            pending.abandon()
            raise
    return real(result)


def explain(name: str, call: Callable[[], Any]) -> str:
    lines, unfused, passes = [f"fused: {name}"], set[str](), 0

    def on_pass(roots: Sequence[Value], outs: Sequence[Any]) -> None:
        nonlocal passes
        passes += 1
        steps = [value for value in walk(roots) if value.step]
        results = ", ".join(f"{out.dtype} of shape {out.shape}" for out in outs)
        lines.append(f"pass {passes}: {len(steps)} step{'s' * (len(steps) != 1)}, giving {results}")
        places = (getattr(value, "place", None) for value in steps)
        lines.extend(dict.fromkeys(_line(place) for place in places if place))

    def on_unfused(reason: str) -> None:
        if (text := f"unfused, because {reason}:\n{_line(users_place(ONLY_ACTKIT))}") not in unfused:
            unfused.add(text)
            lines.append(text)

    outer = pending.on_pass, pending.on_unfused
    pending.on_pass, pending.on_unfused = on_pass, on_unfused
    pending.forget_checks()
    try:
        call()
    finally:
        pending.on_pass, pending.on_unfused = outer
    return "\n".join(lines if len(lines) > 1 else [*lines, "no pass: it had no steps on large NumPy or CuPy arrays"])


def _line(place: Place | None) -> str:
    if place is None:
        return ""
    return f'  File "{place.file}", line {place.line}: {linecache.getline(place.file, place.line).strip()}'
