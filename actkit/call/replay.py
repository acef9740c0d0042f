"""A call like an earlier one skips binding, promotion and planning, and goes straight to the backend's launch."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from actkit.backends.libraries import NUMPY, library_of
from actkit.call.arguments import Definition, bind
from actkit.call.options import Options
from actkit.call.prepare import Prepared, with_new_axes

# Arrays of these types are told apart by shape, strides and dtype. A backend's type joins with its first replay.
ARRAYS: set[type] = {np.ndarray, np.memmap}
_PLAIN = frozenset({int, bool, str, bytes, type(None), type})
_LONGEST_LIST = 64


class _Mark(int):
    """An array's position among a call's arrays."""


def value_key(value: Any) -> Any:
    """What identifies an argument that is not an array. A new object, which nothing equals, if that is unclear."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, np.dtype):
        return kind, value
    if kind is float:
        return value or repr(value)  # 0.0 equals -0.0
    if isinstance(value, np.number):
        return kind, value.tobytes()
    if kind in (list, tuple) and len(value) <= _LONGEST_LIST:
        keys = [value_key(item) for item in value]
        return (kind, *keys) if all(type(key) is not object for key in keys) else object()
    return object()


def shortcut(
    definition: Definition, prepared: Prepared, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Callable[..., Any] | None:
    """The task's replay as a function of the call's arrays, in the order in which they were passed."""
    task, run, passed = prepared.task, prepared.task.replay, [*args, *keywords.values()]
    if run is None or prepared.all_scalars:
        return None
    if task.library is not NUMPY:
        ARRAYS.update(type(value) for value in passed if library_of(value) is task.library)
    if any(type(value) not in ARRAYS and type(value_key(value)) is object for value in passed):
        return None

    # Binding the arrays' positions in their stead shows where each goes, even one that was passed twice.
    count = itertools.count()
    marks = [_Mark(next(count)) if type(value) in ARRAYS else None for value in passed]
    named = dict(zip(keywords, marks[len(args) :]))
    marked = bind(definition, tuple(marks[: len(args)]), {n: m for n, m in named.items() if n not in Options._fields})
    if any(isinstance(argument.given, list) or hasattr(argument.given, "shape") for argument in marked):
        return None  # a default that may change

    # Each of the replay's arguments is (which of the arrays, new axes for it), or (None, a fixed value).
    sources: list[tuple[int | None, Any]] = [(None, scalar) for scalar in task.scalars]
    for (source, new_axes), array in zip(prepared.traced.arrays, task.arrays):
        mark = marked[source].given if isinstance(source, int) else None
        sources.append((mark, new_axes) if isinstance(mark, _Mark) else (None, array))
    sources = [sources[index] for index in task.formula.operands]
    if task.outs:
        sources.append((marked[0].given if keywords.get("inplace") else named["out"], 0))

    fixed = len(sources) - next(count)
    if fixed >= 0 and all(index is None for index, _ in sources[:fixed]):
        rest = sources[fixed:]
        if all(index == at and new_axes == 0 for at, (index, new_axes) in enumerate(rest)):
            return partial(run, *(value for _, value in sources[:fixed]))
    return lambda *now: run(*[v if at is None else with_new_axes(now[at], v) if v else now[at] for at, v in sources])
