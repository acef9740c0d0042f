"""Errors that point at the line of the user's formula which cannot be traced."""

import linecache
import sys
from types import FrameType

_NOT_THE_USER = ("actkit", "numpy", "scipy", "array_api_compat")

_REMEDIES = {
    name: remedy
    for names, remedy in {
        "copyto putmask place piecewise choose": "write x = np.where(condition, new, x)",
        "reshape ravel flatten transpose T mT swapaxes moveaxis squeeze expand_dims broadcast_to": (
            "change the shape or the order of axes before the call, which takes any view without a copy"
        ),
        "stack concatenate concat": "return the parts as a tuple, and pass views of one array as out=",
        "norm linalg": "write np.sqrt((x * x).sum(axis, keepdims=True))",
        "ptp": "write x.max(...) - x.min(...)",
        "any all count_nonzero": "write condition.sum(...), and compare it",
        "zeros ones full empty": "use a number, or np.zeros_like(x), np.ones_like(x) or np.full_like(x, value)",
    }.items()
    for name in names.split()
}
_GENERAL_REMEDY = (
    "do it outside the kernel, which takes NumPy's element-wise functions, and sum, mean, var, std, min and max "
    "over one axis with keepdims=True or over the whole array"
)


class TraceError(TypeError):
    """A kernel's formula does something that cannot be fused."""

    __module__ = "actkit"


class UnknownAttribute(TraceError, AttributeError):
    """Both, so that a formula which asks `hasattr` gets an answer."""


def unknown_function(name: str, kind: type[TraceError] = TraceError) -> TraceError:
    return kind(f"{name} cannot be fused: {_REMEDIES.get(name.lstrip('.'), _GENERAL_REMEDY)}{users_line()}")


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
