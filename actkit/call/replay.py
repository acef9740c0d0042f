"""A call like an earlier one skips binding, promotion and planning, and goes straight to the backend's launch."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.backends.libraries import LAYOUTS, NUMPY, library_of
from actkit.call.arguments import Definition, bind
from actkit.call.options import Options
from actkit.call.prepare import Prepared, with_new_axes

# Arrays of these types are told apart by shape, strides and dtype. A backend's type joins with its first replay.
ARRAYS: set[type] = {np.ndarray, np.memmap}
_PLAIN = frozenset({int, bool, str, bytes, type(None), type})
_LONGEST_LIST = 64
_MOST_REPLAYS = 256


class Replays:
    """One kernel's. `by_value` knows every call. `by_identity` knows fewer, but compiled code can search it."""

    def __init__(self) -> None:
        self.by_value: dict[Any, Callable[..., Any]] = {}
        self.by_identity: dict[bytes, tuple[Any, ...]] = {}
        self.recall: Callable[..., Any] = _no_recall

    def add(self, key: Any, replay: Callable[..., Any]) -> None:
        if len(self.by_value) >= _MOST_REPLAYS:
            self.by_value.clear()
        self.by_value[key] = replay

    def add_by_identity(self, key: bytes, replay: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        values = (*args, *keywords.values())
        if not key:
            self.recall = registry.recall or _no_recall
        elif all(type(value) is np.ndarray or _cannot_change(value) for value in values):
            if len(self.by_identity) >= _MOST_REPLAYS:
                self.by_identity.clear()
            # The key holds these objects' addresses, which no others may get while it is in use.
            held = [value.dtype if type(value) is np.ndarray else value for value in values]
            self.by_identity[key] = replay, registry.generation, *keywords, *held


def _no_recall(*_: Any) -> bytes:
    return b""


def _cannot_change(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_cannot_change, value))
    return type(value) in _PLAIN or isinstance(value, float | np.number | np.dtype)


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


def _passed(args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    """The call's values in their order, but with the arrays of a tuple `out` one by one, at the end."""
    if type(out := keywords.get("out")) is tuple:
        return [*args, *{**keywords, "out": len(out)}.values(), *out]
    return [*args, *keywords.values()]


def signature(args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """What a call has in common with those that can replay it, and its arrays."""
    key: list[Any] = [registry.generation, id(registry.forced.get()), *keywords]
    arrays = []
    for value in _passed(args, keywords):
        if type(value) in ARRAYS:
            key += type(value), value.shape, value.strides, value.dtype
            arrays.append(value)
        elif type(value) in LAYOUTS:
            key.append(LAYOUTS[type(value)](value))
            arrays.append(value)
        else:
            key.append(value_key(value))
    return tuple(key), arrays


def shortcut(
    definition: Definition, prepared: Prepared, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Callable[..., Any] | None:
    """The task's replay as a function of the call's arrays, in the order in which they were passed."""
    task, run, passed = prepared.task, prepared.task.replay, _passed(args, keywords)
    if run is None or prepared.all_scalars:
        return None
    if task.library is not NUMPY:
        ARRAYS.update(
            type(value) for value in passed if library_of(value) is task.library and type(value) not in LAYOUTS
        )
    keys = [LAYOUTS.get(type(value), value_key)(value) for value in passed if type(value) not in ARRAYS]
    if any(type(key) is object for key in keys):
        return None

    # Binding the arrays' positions in their stead shows where each goes, even one that was passed twice.
    count = itertools.count()
    marks = [_Mark(next(count)) if type(value) in ARRAYS or type(value) in LAYOUTS else None for value in passed]
    named = dict(zip(keywords, marks[len(args) :]))
    marked = bind(definition, tuple(marks[: len(args)]), {n: m for n, m in named.items() if n not in Options._fields})
    if any(isinstance(argument.given, list) or hasattr(argument.given, "shape") for argument in marked):
        return None  # a default that may change
    if any(argument.name in definition.requires and isinstance(argument.given, _Mark) for argument in marked):
        return None  # its values must be checked each time

    # Each of the replay's arguments is (which of the arrays, new axes for it), or (None, a fixed value).
    sources: list[tuple[int | None, Any]] = [(None, scalar) for scalar in task.scalars]
    for (source, new_axes), array in zip(prepared.traced.arrays, task.arrays):
        mark = marked[source].given if isinstance(source, int) else None
        sources.append((mark, new_axes) if isinstance(mark, _Mark) else (None, array))
    sources = [sources[index] for index in task.formula.operands]
    if type(keywords.get("out")) is tuple:
        sources += [(mark, 0) for mark in marks[-len(task.outs) :]]
    elif task.outs:
        sources.append((marked[0].given if keywords.get("inplace") else named["out"], 0))
    return _arranged(run, sources, next(count))


def _arranged(run: Callable[..., Any], sources: list[tuple[int | None, Any]], count: int) -> Callable[..., Any]:
    if any(at is not None and new_axes for at, new_axes in sources):
        return lambda *now: run(*[value if at is None else with_new_axes(now[at], value) for at, value in sources])
    fixed, following = tuple(value for at, value in sources if at is None), itertools.count()
    places = [next(following) if at is None else len(fixed) + at for at, _ in sources]
    if places == list(range(len(fixed) + count)):
        return partial(run, *fixed)
    return lambda *now: run(*map((fixed + now).__getitem__, places))
