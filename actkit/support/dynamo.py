"""Keep `torch.compile` out of a running call. It would rewrite the NumPy calls that hand addresses to compiled code.

It takes over any Python function that starts while a compiled function is running. So each function that compiled
code calls back is marked, with all that it calls in turn, as one to leave alone. `torch.compiler.disable` does the
same, but takes a second to import and slows every call.

What a call becomes in a compiled graph is up to interop/torch/compile.py. This module holds only what the lower layers
need, and it never imports torch.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


_lacks_marks, _is_disabled = False, ContextVar("is_disabled", default=False)
_unmarked: list[CodeType] = []  # waiting for torch to be imported
_known: set[CodeType] = set()


def opaque(function: F) -> F:
    """Mark a function, now or once torch is loaded. A built-in one has no Python frame, and needs no mark."""
    if (code := getattr(function, "__code__", None)) is not None and code not in _known:
        _known.add(code)
        _unmarked.append(code)
    mark()
    return function


def is_reading() -> bool:
    """Whether Dynamo is reading the caller's code rather than running it.

    To read this function, Dynamo would go through all of `sys.modules`, which fails if that wakes a lazy module. The
    mark below, which `torch.compiler.assume_constant_result` would set, has Dynamo call it instead.
    """
    return "torch._dynamo" in sys.modules and bool(
        sys.modules["torch"].compiler.is_dynamo_compiling() or sys._getframe(1).f_globals["__name__"][:6] == "torch."
    )


is_reading._dynamo_marked_constant = True  # type: ignore[attr-defined]


def torch_is_compiling() -> bool:
    """Whether `torch.compile` or `torch.export` is at work. Before torch 2.12, `is_compiling` misses the first."""
    context = getattr(sys.modules.get("torch._guards"), "CompileContext", None)
    return _ask(sys.modules.get("torch.compiler"), "is_compiling") or _ask(context, "try_get")


def torch_is_tracing() -> bool:
    """The same, or `torch.jit.trace`."""
    return torch_is_compiling() or _ask(sys.modules.get("torch.jit"), "is_tracing")


def _ask(owner: Any, function: str) -> bool:
    """False if torch has not been imported, or another thread is still importing it."""
    found = getattr(owner, function, None)
    return found is not None and bool(found())


def _is_exposed() -> bool:
    """torch has no public way to tell whether a compiled function is running, so any call may be inside one."""
    return _lacks_marks and "torch._dynamo" in sys.modules and not _is_disabled.get()


def unseen(function: F) -> F:
    """The function; or if torch lacks the private names for marks, its public way to the same end."""
    if not _is_exposed():
        return function

    def call(*args: Any) -> Any:
        token = _is_disabled.set(True)
        try:
            return function(*args)
        finally:
            _is_disabled.reset(token)

    return sys.modules["torch"].compiler.disable(call)  # type: ignore[no-any-return]


def mark() -> bool:
    """Mark the functions that are waiting, if torch is loaded now. True if the caller must start again, by `unseen`."""
    global _lacks_marks
    if not _unmarked or (frames := sys.modules.get("torch._C._dynamo.eval_frame")) is None:
        return _lacks_marks and _is_exposed()
    with suppress(IndexError):  # the list has been emptied, perhaps with another thread's help
        while code := _unmarked.pop():
            try:
                skip = frames._FrameAction.SKIP
                frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
            except AttributeError:
                _lacks_marks = True
    # Until Dynamo is imported, which takes a second, no compiled function can be running.
    return "torch._dynamo" in sys.modules and (not _lacks_marks or _is_exposed())
