"""Exact tests of whether NumPy arrays share memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from actkit.schedule.layout import Layout, coincide

OUTS_OVERLAP = "two arrays in out overlap; give each result its own"
_MOST_CANDIDATES = 10_000  # that NumPy's search may try, which takes about a millisecond


def layout_of(array: Any) -> Layout:
    return Layout(array.shape, array.strides, array.itemsize, array.ctypes.data, not array.dtype.isnative)


def may_overlap(a: Any, b: Any) -> bool:
    """It is exact unless that would take long."""
    try:
        return bool(np.may_share_memory(a, b) and np.shares_memory(a, b, max_work=_MOST_CANDIDATES))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def clobbered(array: Any, out: Any) -> bool:
    """Whether writing to `out` could change an element of an input before that is read."""
    return may_overlap(array, out) and not coincide(layout_of(array), layout_of(out))


def unaliased(array: Any, outs: Sequence[Any]) -> Any:
    return array.copy(order="K") if any(clobbered(array, out) for out in outs) else array
