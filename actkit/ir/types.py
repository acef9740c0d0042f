"""Element types. They go by name, so that no array library is needed to speak of one."""

from collections.abc import Iterable
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from actkit.support.lock import LOCK


class Format(NamedTuple):
    """A binary float format: a sign bit, a biased exponent and a fraction."""

    fraction: int  # bits after the binary point
    bias: int  # also the exponent of the largest finite number
    integer: str  # the signed type of the same width

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal number."""
        return 1 - self.bias

    @property
    def smallest(self) -> float:
        """The smallest normal number."""
        return 2.0**self.min_exponent

    @property
    def largest(self) -> float:
        """The largest finite number."""
        return (2 - 2.0**-self.fraction) * 2.0**self.bias

    @property
    def magic(self) -> float:
        """Adding this rounds a small number to a whole one, and leaves it in the lowest bits of the sum."""
        return 1.5 * 2.0**self.fraction

    @property
    def infinity_bits(self) -> int:
        return (2 * self.bias + 1) << self.fraction

    @property
    def nan_bits(self) -> int:
        """The bits of the positive quiet NaN."""
        return self.infinity_bits | 1 << (self.fraction - 1)


FORMATS = {
    "float16": Format(fraction=10, bias=15, integer="int16"),
    "bfloat16": Format(fraction=7, bias=127, integer="int16"),
    "float32": Format(fraction=23, bias=127, integer="int32"),
    "float64": Format(fraction=52, bias=1023, integer="int64"),
}
FLOATS = tuple(FORMATS)
HALVES = tuple(name for name, format in FORMATS.items() if format.integer == "int16")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
BITS = {"bool": 8} | {name: int(name.lstrip("bfloatuin")) for name in FLOATS + INTEGERS}


class Width(IntEnum):
    """What a value's data asks of the float type of an operation. The greatest among the operands decides."""

    ANY = 0  # numbers and bools go with either
    WIDE = 1  # float64 and integers of 32 bits or more, which float32 would round
    NARROW = 2  # all other data is computed in the working type
    FLOAT64 = 3  # an explicit float64 in the formula

    @staticmethod
    def of(type: str) -> "Width":
        is_wide = type == "float64" or (type in INTEGERS and BITS[type] >= 32)
        return Width.ANY if type == "bool" else Width.WIDE if is_wide else Width.NARROW


def integer_range(name: str) -> tuple[int, int]:
    if name == "bool":
        return 0, 1
    count = 1 << BITS[name]
    return (0, count - 1) if name.startswith("u") else (-count // 2, count // 2 - 1)


def largest_in_all(names: Iterable[str | None]) -> float:
    """The largest finite value that each float type among them holds."""
    formats = [FORMATS[name] for name in names if name in FORMATS]
    # float16 has the shorter range and bfloat16 the shorter fraction, so neither holds the other's largest value.
    fraction, bias = min(format.fraction for format in formats), min(format.bias for format in formats)
    return formats[0]._replace(fraction=fraction, bias=bias).largest


def holds(wide: str, narrow: str) -> bool:
    """Whether every value of the integer or bool type `narrow` is one of `wide`."""
    (low, high), (narrow_low, narrow_high) = integer_range(wide), integer_range(narrow)
    return low <= narrow_low and narrow_high <= high


def holder_of(array: Any, widest_integer: str) -> str:
    """The type in which a NumPy array's values can reach a library that may lack 64-bit integers, without wrapping."""
    type = name_of(array.dtype)
    if type not in INTEGERS or BITS[type] <= BITS[widest_integer]:
        return type
    low, high = integer_range(widest_integer)
    return widest_integer if low <= int(array.min(initial=0)) and int(array.max(initial=0)) <= high else "float64"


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


def refuse_palette(name: str, value: Any) -> None:
    """NumPy reads such an image as its indices, which would pass for grey levels."""
    if hasattr(type(value), "getpalette") and value.mode in ("P", "PA"):
        raise TypeError(f'{name} is a palette image; pass x.convert("RGB"), or np.asarray(x) for the indices')


def foreign_item(nested: Any) -> str | None:
    """The type of an array in a nested list that may have a mask, labels or a gradient, which `np.asarray` drops."""
    for _ in range(64):  # no array has more axes
        kinds = set(map(type, nested))
        for kind in kinds - {np.ndarray, np.memmap}:
            if hasattr(kind, "shape") and not issubclass(kind, np.generic):
                return kind.__name__
            if hasattr(kind, "null_count") and any(getattr(item, "null_count", 0) for item in nested):
                return kind.__name__  # one of Arrow's
            for item in nested if hasattr(kind, "getpalette") else ():
                refuse_palette("an item of a list", item)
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
