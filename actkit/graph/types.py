"""Element types. They go by name, so that no array library is needed to speak of one."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from actkit.graph.lock import LOCK

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
BITS = {"bool": 8} | {name: int(name.lstrip("bfloatuin")) for name in FLOATS + INTEGERS}
LARGEST = {
    "float16": 65504.0,
    "bfloat16": (2 - 2.0**-7) * 2.0**127,
    "float32": (2 - 2.0**-23) * 2.0**127,
    "float64": sys.float_info.max,
}


def integer_range(name: str) -> tuple[int, int]:
    if name == "bool":
        return 0, 1
    count = 1 << BITS[name]
    return (0, count - 1) if name.startswith("u") else (-count // 2, count // 2 - 1)


def largest_in_all(names: Iterable[str | None]) -> float:
    """The largest finite value that each float type among them holds."""
    floats = set(names) & set(FLOATS)
    return 65280.0 if floats.issuperset(HALVES) else min(LARGEST[name] for name in floats if name)


def holds(wide: str, narrow: str) -> bool:
    """Whether every value of the integer or bool type `narrow` is one of `wide`."""
    (low, high), (narrow_low, narrow_high) = integer_range(wide), integer_range(narrow)
    return low <= narrow_low and narrow_high <= high


def name_of(dtype: Any) -> str:
    """The name of any library's dtype, which may not be one of ours."""
    if isinstance(dtype, np.dtype):
        return _numpy_name(dtype)
    if isinstance(dtype, str) and dtype in BITS:
        return dtype
    if isinstance(dtype, str | type):
        try:
            return _numpy_name(np.dtype(dtype))
        except TypeError:
            return str(dtype)
    return str(dtype).rpartition(".")[2]  # as in "torch.float32"


@cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name


def foreign_item(nested: Any) -> str | None:
    """The type of an array in a nested list that may have a mask, labels or a gradient, which `np.asarray` drops."""
    for _ in range(64):  # no array has more axes
        kinds = set(map(type, nested))
        for kind in kinds - {np.ndarray, np.memmap}:
            if hasattr(kind, "shape") and not issubclass(kind, np.generic):
                return kind.__name__
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        nested = [item for row in nested if isinstance(row, list | tuple) for item in row]
    return None


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        with LOCK:
            import ml_dtypes
    except ImportError:
        raise TypeError("a NumPy array of bfloat16 needs the ml_dtypes package; install it") from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype
