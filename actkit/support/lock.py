"""The lock around tracing, compiling and late imports; and one around LLVM, which may outlast an interrupted call.

`fork` waits for both, so a child never inherits a compiler, or an import, that another thread left half way.
"""

import os
import threading

LOCK, LLVM_LOCK = threading.RLock(), threading.RLock()

if hasattr(os, "register_at_fork"):
    for lock in (LLVM_LOCK, LOCK):  # `fork` takes the last first, and the holder of that may be waiting for the other
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
