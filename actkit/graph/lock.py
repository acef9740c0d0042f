"""The one lock around tracing, compiling and late imports.

`fork` waits for it, so a child never inherits a compiler, or an import, that another thread left half way.
"""

import os
import threading

LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK._at_fork_reinit)  # type: ignore[attr-defined]
