"""The five keywords that every kernel takes."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from actkit.ir import types
from actkit.ir.types import DType


class CallKeywords(TypedDict, total=False):
    out: Any
    inplace: bool
    dtype: Any
    order: Literal["K", "C", "F"]
    precision: Literal["float16", "bfloat16", "fast"] | None


class Options(NamedTuple):
    out: Any = None
    inplace: bool = False
    dtype: Any = None
    order: str = "K"
    precision: DType | Literal["fast"] | None = None

    @property
    def rounds_to(self) -> DType | None:
        """The 16-bit type that `precision` names."""
        return self.precision if isinstance(self.precision, DType) else None


OPTION_NAMES = frozenset(Options._fields)


def options_in(keywords: Mapping[str, Any]) -> Options:
    """Check them, and turn the types into `DType`s."""
    out, inplace, dtype, order, precision = Options(**{n: keywords[n] for n in Options._fields if n in keywords})
    if not isinstance(inplace, bool | np.bool_):
        raise TypeError(f"inplace is {inplace!r}; pass True or False")
    if inplace and out is not None:
        raise ValueError("inplace=True already sets out; pass only one of the two")
    if not isinstance(order, str) or order not in ("K", "C", "F"):
        raise ValueError(f"order is {order!r}; pass 'K', 'C' or 'F'")
    is_fast = isinstance(precision, str) and precision == "fast"
    if precision is not None and not is_fast and types.name_of(precision) not in types.HALVES:
        raise ValueError(f"precision is {precision!r}; pass 'fast', 'float16', 'bfloat16' or None")
    if dtype is not None and types.name_of(dtype) not in types.BY_NAME:
        error = ValueError if _unknown_name(dtype) else TypeError
        raise error(f"dtype is {dtype!r}; pass a float, integer or bool type, or its name{types.hint(dtype)}")
    dtype, half = (None if type is None else types.of(type) for type in (dtype, None if is_fast else precision))
    return Options(out, bool(inplace), dtype, order, "fast" if is_fast else half)


def is_fast_option(decorator: str, precision: Any) -> bool:
    """Check a decorator's `precision`."""
    if precision is not None and not (isinstance(precision, str) and precision == "fast"):
        raise ValueError(f"{decorator}: precision is {precision!r}; pass 'fast' or None")
    return precision is not None


def _unknown_name(dtype: Any) -> bool:
    try:
        np.dtype(dtype)
    except TypeError:
        return isinstance(dtype, str)
    return False
