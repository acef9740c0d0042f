"""The `dtype` that a formula sees on a traced value, which must suit both NumPy and the array's own library."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from actkit.ir import types
from actkit.trace import array_classes
from actkit.trace.errors import TraceError, is_users, misuse
from actkit.trace.frames import calls, instructions, is_within, running


def shown_dtype(name: str, kind: type, ndim: int, frame: FrameType) -> Any:
    """The `dtype` that this frame sees on an array of this class. It is the library's own where no other would do."""
    is_in_numpy = name not in types.OF_ML_DTYPES or "ml_dtypes" in sys.modules
    if not is_users(frame) or (own := _own_dtype(kind, ndim, name)) is None:
        return types.numpy_dtype(name) if is_in_numpy else str(name)
    code, at = instructions(frame.f_code), running(frame)
    is_whole = code[at + 1].opname not in ("LOAD_ATTR", "LOAD_METHOD")  # and not as in `x.dtype.type is np.float32`
    needs_identity = is_whole and any(each.opname == "IS_OP" and is_within(code[at], each) for each in code)
    if array_classes.is_from(kind, "torch"):  # whose compiled code takes nothing in place of its own class
        spans = [call for each in ("finfo", "iinfo") for call in calls(frame, getattr(sys.modules["torch"], each))]
        needs_identity |= is_whole and any(start < at < end for start, end in spans)
    return _EitherDType(types.numpy_dtype(name), own) if is_in_numpy and not needs_identity else own


def _own_dtype(kind: type, ndim: int, name: str) -> Any:
    """The type of this name in a library whose types do not equal NumPy's; or None."""
    if array_classes.is_from(kind, "torch"):
        return getattr(sys.modules["torch"], name, None)
    if ndim == 1 and array_classes.is_from(kind, "polars"):
        return getattr(sys.modules["polars"], name.title().replace("Uint", "UInt").replace("Bool", "Boolean"), None)
    return None


@contextmanager
def explaining_dtype() -> Iterator[None]:
    """Say what to write if compiled code refuses a traced value's `dtype`. Its own message names only the class."""
    try:
        yield
    except TypeError as error:
        if isinstance(error, TraceError) or _EitherDType.__name__ not in str(error):
            raise
        remedy = "write torch.finfo(x.dtype) in one expression; np.finfo and .astype take it from a variable too"
        raise misuse("this function does not take the .dtype of a traced value", remedy) from error


class _EitherDType:
    """NumPy's dtype, which also equals that of the array's own library, so `x.dtype == torch.float16` can be true."""

    def __init__(self, dtype: Any, own: Any) -> None:
        self.dtype, self._own = dtype, own  # NumPy takes any object that has a `dtype` for that type

    __class__ = property(lambda self: type(self.dtype))

    def __getattr__(self, name: str) -> Any:
        is_numpys = name.startswith("_") or hasattr(self.dtype, name)
        return getattr(self.dtype if is_numpys else self._own, name)

    def __eq__(self, other: object) -> bool:
        is_own = array_classes.is_from(type(other), "torch", "polars")
        return bool(self._own == other if is_own else self.dtype == other)

    def __hash__(self) -> int:
        return hash(self._own)

    def __repr__(self) -> str:
        return str(self._own)
