"""Keep each greenlet's fused calls apart from the other greenlets of its thread, such as gevent's tasks.

A call's state is its thread's, because a wrapper may run without the GIL and so cannot read a context variable. When a
greenlet is suspended in a call, a trace function puts that state aside, and it brings the state back when the greenlet
resumes. It removes itself once none of its thread's greenlets is in a call.

A thread may end with a greenlet suspended, and nothing reports that. So no global refers to a suspended call.
"""

import sys
from typing import Any

from actkit.fusion.lazy.choices import in_calls
from actkit.fusion.lazy.deferred import Pending, pending

# A greenlet's attributes. Each is popped when it is used, so a second tracer in a chain of them changes nothing.
_RUNNING, _SUSPENDED = "_actkit_running", "_actkit_suspended"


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
        main = module.getcurrent()
        while main.parent is not None:
            main = main.parent
        self.suspended: set[int] = vars(main).setdefault("_actkit_all_suspended", set())  # shared by a thread's tracers

    def __call__(self, event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        if (state := vars(origin).pop(_RUNNING, None)) and state["calls"]:
            vars(origin)[_SUSPENDED] = state.copy(), state["choices"].saved()
            self.suspended.add(id(origin))
            in_calls.pop(state["choices"], None)
            Pending.__init__(pending)
        if found := vars(target).pop(_SUSPENDED, None):
            state, choices = found
            vars(pending).update(state)
            pending.choices.restore(choices)
            vars(target)[_RUNNING] = vars(pending)
            self.suspended.discard(id(target))
        elif not self.suspended and self.module.gettrace() is self:
            self.module.settrace(self.previous)
        if self.previous:
            self.previous(event, greenlets)
