"""Call llvmlite on a thread of its own, where nothing can interrupt it.

Python raises a signal's exception, such as KeyboardInterrupt, at any line of the main thread. Inside llvmlite that
could free a context before its module, or leave its lock held. So the caller only waits. If it is interrupted it
returns at once, and the work finishes unseen. No object of llvmlite's may reach the caller: freeing one calls LLVM too.
"""

import _thread
import atexit
import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from actkit.support.lock import LLVM_LOCK, LOCK

P = ParamSpec("P")
R = TypeVar("R")

_STACK_BYTES = 8 << 20  # LLVM recurses deeply, and is made for the stack that a main thread has on Linux


def shielded(function: Callable[P, R]) -> Callable[P, R]:
    """One such function runs at a time, so none may call another, or take `LOCK`, which its caller may hold."""

    @wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> R:
        results, errors, done = list[R](), list[BaseException](), _thread.allocate_lock()

        def work() -> None:
            with LLVM_LOCK:
                # A collection here would run the program's finalizers, which might wait for the waiting caller.
                was_collecting = gc.isenabled()
                gc.disable()
                try:
                    results.append(function(*args, **keywords))
                except BaseException as error:
                    errors.append(error)
                if was_collecting:
                    gc.enable()
            done.release()

        done.acquire()
        if not _start(work):
            work()
        done.acquire()
        if errors:
            raise errors.pop()
        return results[0]

    return call


def _start(work: Callable[[], Any]) -> bool:
    """False if no thread can start. `threading.Thread` has locks of its own, which an interrupt could leave held."""
    with LOCK, suppress(RuntimeError):
        size = _thread.stack_size(_STACK_BYTES)
        try:
            return not sys.is_finalizing() and bool(_thread.start_new_thread(work, ()))
        finally:
            _thread.stack_size(size)
    return False


@atexit.register
def _wait_for_abandoned_work() -> None:
    """LLVM destroys its tables as the process exits, and would crash if it were still using them."""
    with LLVM_LOCK:
        pass
