"""Errors that point at the line of the user's formula which cannot be traced."""

import linecache
import sys
from types import FrameType

_NOT_THE_USER = ("actkit", "numpy", "scipy", "array_api_compat")


class TraceError(TypeError):
    """A kernel's formula does something that cannot be fused."""

    __module__ = "actkit"


def untraceable(what: str, remedy: str) -> TraceError:
    return TraceError(f"{what}: {remedy}{users_line()}")


def users_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame = frame.f_back
    if frame is None:
        return ""
    file, number = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, number).strip()
    return f'\n  File "{file}", line {number}, in {frame.f_code.co_name}\n    {source}'.rstrip()
