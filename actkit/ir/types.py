"""Element types. Each is equal to its NumPy name, so no array library is needed to speak of one."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from enum import StrEnum, auto
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from actkit.support.lock import LOCK


class Format(NamedTuple):
    """A binary float format: a sign bit, a biased exponent and a fraction."""

    fraction: int  # bits after the binary point
    bias: int  # also the exponent of the largest finite number, if there is an infinity
    has_infinity: bool = True  # without one, the top exponent is for numbers too, and only all ones are NaN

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
        if not self.has_infinity:
            return (2 - 2.0 ** (1 - self.fraction)) * 2.0 ** (self.bias + 1)
        return (2 - 2.0**-self.fraction) * 2.0**self.bias

    @property
    def magic(self) -> float:
        """Adding this rounds a small number to a whole one, and leaves it in the lowest bits of the sum."""
        return 1.5 * 2.0**self.fraction

    @property
    def infinity_bits(self) -> int:
        """Those of NaN, if there is no infinity."""
        return (2 * self.bias + 1) << self.fraction | (0 if self.has_infinity else (1 << self.fraction) - 1)

    @property
    def nan_bits(self) -> int:
        """The bits of the positive quiet NaN."""
        return self.infinity_bits | 1 << (self.fraction - 1)


_FORMATS = {
    "float8_e4m3fn": Format(fraction=3, bias=7, has_infinity=False),
    "float8_e5m2": Format(fraction=2, bias=15),
    "float16": Format(fraction=10, bias=15),
    "bfloat16": Format(fraction=7, bias=127),
    "float32": Format(fraction=23, bias=127),
    "float64": Format(fraction=52, bias=1023),
}


class DType(StrEnum):
    float16 = auto()
    bfloat16 = auto()
    float32 = auto()
    float64 = auto()
    int8 = auto()
    int16 = auto()
    int32 = auto()
    int64 = auto()
    uint8 = auto()
    uint16 = auto()
    uint32 = auto()
    uint64 = auto()
    bool = auto()
    float8_e4m3fn = auto()
    float8_e5m2 = auto()
    int4 = auto()
    uint4 = auto()

    def __init__(self, name: str) -> None:
        kind, digits = re.findall(r"([a-z]+)(\d*)", name)[0]
        width = int(digits or 8)
        self.bits = max(width, 8)  # in memory, where a 4-bit integer is the low half of a byte
        self.is_float, self.is_integer, self.is_unsigned = "float" in kind, "int" in kind, kind == "uint"
        self.is_half = self.is_float and width == 16
        self.is_small = width < (16 if self.is_float else 8)
        self.is_storage = self.is_half or self.is_small  # nothing computes in it: it is only stored and converted
        if self.is_float:
            self.finfo = _FORMATS[name]
        else:
            count = 1 << width if self.is_integer else 2
            self.range = (-count // 2, count // 2 - 1) if kind == "int" else (0, count - 1)

    def __repr__(self) -> str:
        return repr(str(self))


float16, bfloat16, float32, float64 = DType.float16, DType.bfloat16, DType.float32, DType.float64
int8, int16, int32, int64 = DType.int8, DType.int16, DType.int32, DType.int64
uint8, uint16, uint32, uint64 = DType.uint8, DType.uint16, DType.uint32, DType.uint64
bool_ = DType.bool

BY_NAME: dict[str, DType] = {str(type): type for type in DType}
SMALL_TYPES = tuple(type for type in DType if type.is_small)
FLOATS = tuple(type for type in DType if type.is_float and not type.is_small)
HALVES = tuple(type for type in DType if type.is_half)
INTEGERS = tuple(type for type in DType if type.is_integer and not type.is_small)
OF_ML_DTYPES = (bfloat16, *SMALL_TYPES)
PARTS_OF_COMPLEX = {"complex64": float32, "complex128": float64}
EVERY_BYTE = np.arange(256, dtype=np.uint8)  # a formula of 8-bit data becomes a table of its values at these


def signed(bits: int) -> DType:
    return BY_NAME[f"int{bits}"]


def unsigned(bits: int) -> DType:
    return BY_NAME[f"uint{bits}"]


def at_most(type: DType, bits: int) -> DType:
    """The type of the same kind that has no more than this many bits."""
    return type if type.bits <= bits else BY_NAME[type.replace(str(type.bits), str(bits))]


def widened(type: DType) -> DType:
    """The narrowest type that holds this one's values and can be computed in."""
    return type if not type.is_storage else float32 if type.is_float else uint8 if type.is_unsigned else int8


def largest_in_all(types: Iterable[DType | None]) -> float:
    """The largest finite value that each float type among them holds."""
    formats = [type.finfo for type in types if type and type.is_float]
    # float16 has the shorter range and bfloat16 the shorter fraction, so neither holds the other's largest value.
    least = min(format.largest for format in formats)
    return least - least % math.ldexp(1, math.frexp(least)[1] - 1 - min(format.fraction for format in formats))


def holds(type: DType, low: float, high: float) -> bool:
    """Whether an integer or bool type has every whole number from `low` to `high`."""
    return type.range[0] <= low and high <= type.range[1]


def holder_of(array: Any, widest_integer: DType) -> DType:
    """The type in which a NumPy array's values can reach a library that may lack 64-bit integers, without wrapping."""
    type = of(array.dtype)
    if not type.is_integer or type.bits <= widest_integer.bits:
        return type
    return widest_integer if holds(widest_integer, int(array.min(initial=0)), int(array.max(initial=0))) else float64


def of(dtype: Any) -> DType:
    """The type of any library's dtype that is known to be one of ours."""
    return BY_NAME[name_of(dtype)]


def name_of(dtype: Any) -> str:
    """The name of any library's dtype, which may not be one of ours."""
    if isinstance(dtype, np.dtype):
        return _numpy_name(dtype)
    if isinstance(dtype, str) and dtype in BY_NAME:
        return dtype
    if isinstance(dtype, str | type):
        try:
            return _numpy_name(np.dtype(dtype))
        except TypeError:
            return str(dtype)
    return str(dtype).rpartition(".")[2]  # as in "torch.float32"


def hint(dtype: Any) -> str:
    """For an error about a type that is not one of ours, but may be taken for one."""
    is_small = re.match(r"(float[468]|u?int[12])(?!\d)", name_of(dtype))
    return f". The only small types are {', '.join(SMALL_TYPES)}" if is_small else ""


@cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in OF_ML_DTYPES:
        return np.dtype(name)
    try:
        with LOCK:
            import ml_dtypes
    except ImportError:
        raise TypeError(f"a NumPy array of {name} needs the ml_dtypes package; install it") from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype
