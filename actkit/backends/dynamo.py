"""Keep `torch.compile` out of a running call. It would rewrite the NumPy calls that hand addresses to compiled code.

It takes over any Python function that starts while a compiled function is running. So each function that compiled
code calls back is marked, with all that it calls in turn, as one to leave alone. `torch.compiler.disable` does the
same, but takes a second to import and slows every call.

What a call becomes in a compiled graph is up to call/torch_compile.py.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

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
    """True only to Dynamo, as it reads the caller's code rather than running it."""
    return "torch._dynamo" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def torch_is_compiling() -> bool:
    """Whether `torch.compile` or `torch.export` is at work."""
    return _ask("torch.compiler", "is_compiling")


def torch_is_tracing() -> bool:
    """The same, or `torch.jit.trace`."""
    return torch_is_compiling() or _ask("torch.jit", "is_tracing")


def _ask(module: str, function: str) -> bool:
    """False if torch has not been imported, or another thread is still importing it."""
    found = getattr(sys.modules.get(module), function, None)
    return found is not None and bool(found())


def mark() -> bool:
    """Mark the functions that are waiting, if torch is loaded now. True if there were any."""
    if not _unmarked or (frames := sys.modules.get("torch._C._dynamo.eval_frame")) is None:
        return False
    with suppress(IndexError):  # the list has been emptied, perhaps with another thread's help
        while code := _unmarked.pop():
            with suppress(AttributeError):  # a version of torch with other private names
                skip = frames._FrameAction.SKIP
                frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    return True
