"""Exact tests of whether arrays share memory."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from actkit.schedule.layout import Layout

OUTS_OVERLAP = "two arrays in out overlap; give each result its own"
_MOST_CANDIDATES = 10_000  # that NumPy's search may try, which takes about a millisecond


def layout_of(array: Any) -> Layout:
    return Layout(array.shape, array.strides, array.itemsize, array.ctypes.data, not array.dtype.isnative)


class _Addresses(np.ndarray[Any, Any]):
    def __repr__(self) -> str:  # a debugger must not print the elements
        return f"<addresses of shape {self.shape}>"

    __str__ = __repr__


def addresses_of(array: Layout) -> Any:
    """A NumPy array at another library's addresses, for `may_overlap`. They may be a GPU's, so never read it."""
    layout = {"data": (array.address, True), "shape": array.shape, "strides": array.strides}
    interface = {**layout, "typestr": f"|V{array.itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(_Addresses)


def may_overlap(a: Any, b: Any) -> bool:
    """It is exact unless that would take long."""
    try:
        return bool(np.may_share_memory(a, b) and np.shares_memory(a, b, max_work=_MOST_CANDIDATES))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
