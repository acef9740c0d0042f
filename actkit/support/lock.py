"""The lock around tracing, compiling and late imports; and one around LLVM, which may outlast an interrupted call.

`fork` waits for both, so a child never inherits a compiler, or an import, that another thread left half way.
"""

import os
import sys
import threading
from _thread import RLock
from typing import Any


class _SignalSafeLock(RLock):  # type: ignore[misc]
    """Python 3.14 handles signals when a built-in `__enter__` returns, before the `with` block protects the lock.

    Ctrl-C there would leave it held. No signal is handled after reading a property, nor on returning to Python code.
    """

    _acquired = property(RLock.acquire)

    def __enter__(self) -> Any:  # type: ignore[override]
        return self._acquired


_Lock = _SignalSafeLock if sys.version_info >= (3, 14) else threading.RLock
LOCK, LLVM_LOCK = _Lock(), _Lock()

if hasattr(os, "register_at_fork"):
    for lock in (LLVM_LOCK, LOCK):  # `fork` takes the last first, and the holder of that may be waiting for the other
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
