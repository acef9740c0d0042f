"""Errors and warnings that point at a line of the user's formula."""

import linecache
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

ONLY_ACTKIT = ("actkit",)
NOT_THE_USER = ("actkit", "numpy", "scipy", "array_api_compat")
_LIBRARIES = frozenset({*NOT_THE_USER, "torch", "jax", *sys.stdlib_module_names})
_raised: ContextVar[list["TraceError"]] = ContextVar("raised")  # since the running formula started

_REMEDIES = {
    name: remedy
    for names, remedy in {
        "copyto putmask place piecewise choose": "write x = np.where(condition, new, x)",
        "reshape ravel flatten transpose T mT swapaxes moveaxis squeeze broadcast_to": (
            "change the shape or the order of axes before the call, which takes any view without a copy"
        ),
        "stack concatenate concat": "return the parts as a tuple, and pass views of one array as out=",
        "zeros ones full empty": "use a number, or np.zeros_like(x), np.ones_like(x) or np.full_like(x, value)",
    }.items()
    for name in names.split()
}
_INSTEAD_OF_SCIPY = {name: f"write actkit.{name}(x, axis=...)" for name in ("softmax", "log_softmax", "logsumexp")}
_INSTEAD_OF_SCIPY["zscore"] = "write actkit.standardize(x, axis=...)"
FUSE_CAN = "Or decorate the function with @actkit.fuse instead, which takes any NumPy code"
_GENERAL_REMEDY = (
    "do it outside the kernel, which takes NumPy's element-wise functions, and reductions such as "
    "sum, mean, var, std, min and max"
)


class TraceError(TypeError):
    """A kernel's formula does something that cannot be fused."""

    __module__ = "actkit"

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        _raised.get([]).append(self)


class TraceWarning(UserWarning):
    """A kernel's formula reads state that cannot be checked, so it must run again on every call."""

    __module__ = "actkit"


class Place(NamedTuple):
    file: str
    line: int
    function: str
    globals: dict[str, Any]


class UnknownAttribute(TraceError, AttributeError):
    """The real argument would raise too, so a formula may catch it. As an AttributeError it makes `hasattr` false."""


@contextmanager
def reraising_caught_errors() -> Iterator[None]:
    """The plain function would not have run the handler of `try: len(x)`, so a trace that has done so is wrong."""
    token = _raised.set(raised := list[TraceError]())
    try:
        yield
        for error in raised:
            # A traceback starts at the frame that caught the error. NumPy's own probes and fallbacks do no harm.
            if type(error) is TraceError and error.__traceback__ and is_users(error.__traceback__.tb_frame):
                raise error
    finally:
        _raised.reset(token)
        raised.clear()  # their tracebacks lead back to this list


def unknown_function(name: str, kind: type[TraceError] = TraceError) -> TraceError:
    return untraceable(f"{name} cannot be fused", _REMEDIES.get(name.lstrip("."), _GENERAL_REMEDY), kind)


def wrong_arguments(name: object) -> TraceError:
    remedy = "pass the arrays by position and the options by keyword, and leave out the others"
    return untraceable(f"{name} was given arguments that cannot be fused", remedy)


def untraceable(what: str, remedy: str, kind: type[TraceError] = TraceError) -> TraceError:
    """The error for code that plain NumPy would run. It offers `fuse`, unless that could not fuse the code either."""
    other_way = "" if remedy is _GENERAL_REMEDY else f". {FUSE_CAN}"
    if name := _scipy_function():  # the user cannot change what that does inside
        what, remedy = f"SciPy's {name} cannot be fused", _INSTEAD_OF_SCIPY.get(name, "call it outside the kernel")
        other_way = ""
    return kind(f"{what}: {remedy}{other_way}{users_line()}")


def misuse(what: str, remedy: str, place: Place | None = None) -> TraceError:
    """The error for code that `fuse` would not help with. By default it quotes the user's line that is running."""
    return TraceError(f"{what}: {remedy}{users_line(place)}")


def broadcast_remedy(shapes: list[tuple[int, ...]], takes_axis: bool) -> str:
    """It never says to reshape: a CHW image that is reshaped to fit three means has its channels scrambled."""
    lengths = {shape[0] for shape in shapes if len(shape) == 1} - {1}
    largest = max(shapes, key=len)
    axes = [f"axis={at}" for at, length in enumerate(largest) if {length} == lengths]
    if takes_axis and axes:
        return f"to lay a 1-D parameter along the axis of its length, pass {' or '.join(axes)}"
    return "add axes of length 1, as in w[:, None], so that the last axes agree"


def _library_frames(packages: tuple[str, ...] = NOT_THE_USER) -> list[FrameType]:
    """The running frames, from the innermost to the last before the user's."""
    frames = [sys._getframe(1)]  # with this very frame, the list would refer to itself and keep them all alive
    while (caller := frames[-1].f_back) and package_of(caller) in packages:
        frames.append(caller)
    return frames


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_users(frame: FrameType) -> bool:
    return package_of(frame) not in _LIBRARIES


def _scipy_function() -> str | None:
    """The name of the SciPy function that the user's line has called, if any, past the decorators that wrap it."""
    names = [frame.f_code.co_name for frame in _library_frames()[::-1] if package_of(frame) == "scipy"]
    return next((name for name in names if "wrap" not in name and not name.startswith("_")), None)


def users_place(packages: tuple[str, ...] = NOT_THE_USER) -> Place | None:
    """The innermost line that is running, outside actkit and the libraries that pass traced values on to it."""
    frame = _library_frames(packages)[-1].f_back
    return frame and Place(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, frame.f_globals)


def users_line(place: Place | None = None) -> str:
    if (place := place or users_place()) is None:
        return ""
    source = linecache.getline(place.file, place.line).strip()
    return f'\n  File "{place.file}", line {place.line}, in {place.function}\n    {source}'.rstrip()


def warn(message: str, place: Place) -> None:
    module, shown = place.globals.get("__name__", "<string>"), place.globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, TraceWarning, place.file, place.line, module, shown)
