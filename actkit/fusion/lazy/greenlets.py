"""Keep each greenlet's fused calls apart from the other greenlets of its thread, such as gevent's tasks.

A call's state is its thread's, because a wrapper may run without the GIL and so cannot read a context variable. When a
greenlet is suspended in a call, a trace function puts that state aside, and it brings the state back when the greenlet
resumes. It removes itself once no greenlet is in a call.
"""

import sys
from typing import Any

from actkit.fusion.lazy.deferred import Pending, pending

# A greenlet's attributes. Each is popped when it is used, so a second tracer in a chain of them changes nothing.
_RUNNING, _SUSPENDED = "_actkit_running", "_actkit_suspended"
_suspended = set[int]()


def follow() -> None:
    """Call this when a fused call starts, and when it may have imported greenlet."""
    if (greenlet := sys.modules.get("greenlet")) and hasattr(greenlet, "settrace"):  # a thread may be importing it
        # The tracer runs in the next greenlet, which has other attributes here if gevent has patched `threading.local`.
        vars(greenlet.getcurrent())[_RUNNING] = vars(pending)
        if type(previous := greenlet.gettrace()) is not _Tracer:
            greenlet.settrace(_Tracer(greenlet, previous))


class _Tracer:
    def __init__(self, module: Any, previous: Any) -> None:
        self.module, self.previous = module, previous

    def __call__(self, event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        if (state := vars(origin).pop(_RUNNING, None)) and state["calls"]:
            vars(origin)[_SUSPENDED] = state.copy(), state["choices"].saved()
            _suspended.add(id(origin))
            Pending.__init__(pending)
        if found := vars(target).pop(_SUSPENDED, None):
            state, choices = found
            vars(pending).update(state)
            pending.choices.restore(choices)
            vars(target)[_RUNNING] = vars(pending)
            _suspended.discard(id(target))
        elif not _suspended and self.module.gettrace() is self:
            self.module.settrace(self.previous)
        if self.previous:
            self.previous(event, greenlets)
