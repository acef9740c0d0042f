"""Which objects can be used without running code that might touch an array."""

from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from actkit.fusion.lazy.metadata import LIBRARIES, NUMPY_SCALARS

DTYPES = frozenset(type(np.dtype(code)) for code in np.typecodes["All"])
ATOMS = frozenset(
    {int, float, bool, complex, str, bytes, NoneType, EllipsisType, range, type, np.finfo, np.iinfo}
    | {getattr(np, "_CopyMode", int)}  # which array-api-compat passes for copy=None
    | NUMPY_SCALARS
    | DTYPES
)
CONTAINERS = frozenset({tuple, list, set, frozenset, dict})
_MOST_ITEMS = 64  # looking through a longer container would take longer than finishing what is pending


def is_constant(value: Any) -> bool:
    """An atom, or a short container of them."""
    return type(value) in ATOMS or arrays_in(value) == []


def arrays_in(value: Any) -> list[Any] | None:
    """Those of a value that holds nothing but atoms and plain numeric arrays; else None."""
    arrays, waiting = [], [value]
    for count, each in enumerate(waiting):
        kind = type(each)
        if kind in ATOMS:
            continue
        if kind in LIBRARIES and not each.dtype.hasobject:
            arrays.append(each)
        elif kind is slice:
            waiting += each.start, each.stop, each.step
        elif kind in CONTAINERS and count + len(each) <= _MOST_ITEMS:
            waiting += (*each, *each.values()) if kind is dict else each
        else:
            return None
    return arrays


def class_attribute(kind: type, name: str) -> Any:
    """As it is stored, so that no descriptor runs. None if there is none."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None
