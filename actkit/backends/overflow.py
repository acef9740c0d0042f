"""Refuse an integer result that has no value, such as a total beyond int64.

A loop cannot raise, so it stores one of the type's limits instead, and this module looks for those afterwards.
"""

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from actkit.backends.task import Task
from actkit.ir import types
from actkit.schedule.launches import Launch
from actkit.support import dynamo
from actkit.support.imports import late_import

# A library whose arrays may have no values yet registers its own check, under the name of its namespace. Like
# `check_values`, that takes the kernel's name and a result, and returns the result.
CHECKS: dict[str, Callable[[str, Any], Any]] = {}


class NoIntegerValue(ValueError):
    """Its message names the kernel already, as it may be raised outside the checks of a call."""


def checking(task: Task, launch: Launch) -> Launch:
    """The launch, followed by the check. If that fails, the outs get back the values that they had."""
    if not task.may_overflow:
        return launch
    # The launch must not hold the task, whose arrays are to be freed.
    check, places = partial(CHECKS.get(task.library.name, check_values), task.name), task.may_overflow
    xp, first_out = task.library.xp, len(task.numbers) + len(task.arrays)

    @dynamo.opaque
    def checked(*operands: Any) -> Any:
        saved = [(out, xp.astype(out, out.dtype, copy=True)) for out in operands[first_out:]]
        if (result := launch(*operands)) is NotImplemented:
            return result
        try:
            if not isinstance(result, tuple):
                return check(result)
            return tuple([check(y) if at in places else y for at, y in enumerate(result)])
        except Exception:
            for out, values in saved:
                out[...] = values
            raise

    return checked


def check_values(name: str, y: Any) -> Any:
    if type(y) is np.ndarray and not y.ndim:  # a small call would feel NumPy's comparisons
        found: Any = y.item() in _limits(y.dtype)
    elif (found := at_limit(y)).ndim:
        found = found.any() if hasattr(found, "any") else found.__array_namespace__().any(found)
    if found:
        raise NoIntegerValue(message(name, y))
    return y


def at_limit(y: Any) -> Any:
    low, high = _limits(y.dtype)
    return (y == high) | (y == low)


def message(name: str, y: Any) -> str:
    return (
        f"{name}: the result has no {types.name_of(y.dtype)} value, as a total reaches that type's limit or a "
        "position is asked of NaN alone; pass a float dtype=, which gives the total, or NaN"
    )


@lru_cache(None, typed=True)  # array-api-strict's types hash as NumPy's do, and warn if compared with them
def _limits(dtype: Any) -> tuple[int, int]:
    return types.of(dtype).range


def _check_cupy(name: str, y: Any) -> Any:
    if late_import("actkit.backends.cuda.runtime.uploads").is_capturing(sys.modules["cupy"].cuda.get_current_stream()):
        remedy = 'pass a float dtype=, or dtype="int64" to let it saturate'
        raise NoIntegerValue(f"{name}: a CUDA graph cannot check an integer total for overflow; {remedy}")
    return check_values(name, y)


CHECKS["cupy"] = _check_cupy
CHECKS["dask.array"] = lambda name, y: y.map_blocks(partial(check_values, name), dtype=y.dtype)
