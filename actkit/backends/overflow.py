"""Refuse an integer result that has no value. A loop cannot raise, so it stores one of the type's limits instead."""

import sys
from functools import cache, partial
from typing import Any

import numpy as np

from actkit.backends.task import Task
from actkit.ir import types
from actkit.schedule.launches import Launch
from actkit.support import dynamo


class NoIntegerValue(ValueError):
    """Its message names the kernel already, as it may be raised outside the checks of a call."""


def checked(task: Task, result: Any) -> Any:
    return _checked(task.name, task.library.name, task.may_overflow, result) if task.may_overflow else result


def checking(task: Task, launch: Launch) -> Launch:
    """It does not hold the task, whose arrays must be freed."""
    check = partial(_checked, task.name, task.library.name, task.may_overflow)
    return dynamo.opaque(lambda *operands: check(launch(*operands))) if task.may_overflow else launch


def _checked(name: str, library: str, places: tuple[int, ...], result: Any) -> Any:
    if result is NotImplemented:
        return result
    results = [*result] if isinstance(result, tuple) else [result]
    for at in places:
        y = results[at]
        if library == "dask.array":
            results[at] = y.map_blocks(partial(_within_limits, name), dtype=y.dtype)
        elif library == "jax.numpy" and isinstance(y, (jax := sys.modules["jax"]).core.Tracer):
            refuse = partial(jax.debug.callback, partial(_within_limits, name), y)
            jax.lax.cond(_at_limit(y).any(), refuse, lambda: None)
        elif _can_be_read(library, y):
            _within_limits(name, y)
    return tuple(results) if isinstance(result, tuple) else results[0]


def _can_be_read(library: str, y: Any) -> bool:
    """An array has no values yet while a CUDA graph or one of torch's is being recorded."""
    if library == "cupy":
        from actkit.backends.cuda.runtime import uploads

        return not uploads.is_capturing(sys.modules["cupy"].cuda.get_current_stream())
    if library != "torch":
        return True
    from actkit.interop.torch import internals as torch_internals

    is_captured = y.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing()
    is_watched = torch_internals.has_func_transforms() or torch_internals.dispatch_modes()
    return not (y.is_meta or is_captured or is_watched or dynamo.torch_is_tracing())


def _at_limit(y: Any) -> Any:
    low, high = _limits(y.dtype)
    return (y == high) | (y == low)


@cache
def _limits(dtype: Any) -> tuple[int, int]:
    return types.of(dtype).range


def _within_limits(name: str, y: Any) -> Any:
    if type(y) is np.ndarray and not y.ndim:  # a small call would feel NumPy's comparisons
        found: Any = y.item() in _limits(y.dtype)
    elif (found := _at_limit(y)).ndim:
        found = found.any() if hasattr(found, "any") else found.__array_namespace__().any(found)
    if found:
        raise NoIntegerValue(
            f"{name}: the result has no {types.name_of(y.dtype)} value, as a total reaches that type's limit or a "
            "position is asked of NaN alone; pass a float dtype=, which gives the total, or NaN"
        )
    return y
