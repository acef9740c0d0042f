"""The text of a traced value, which a formula may show but not read, since it is not that of the real value.

A string cannot be followed once it is made. So one is given only for an error that ends the call, or where the analysis
in captured/ has found that it can only be written out. An open formula could read back whatever it writes.
"""

import sys
from itertools import takewhile
from traceback import walk_stack

from actkit.trace.context import active_context
from actkit.trace.errors import is_users, misuse, package_of
from actkit.trace.frames import can_only_raise, site_of

_DEBUGGERS = ("bdb", "_pydevd_bundle")
TEXT_REMEDY = (
    "only raise it, or give it straight to print or a logger in a formula that uses no file, random generator or other "
    "state that cannot be checked; or name a number in @actkit.kernel(static=[...])"
)


def require_only_shown(what: str, remedy: str) -> None:
    """A tracer is about to describe itself. As a key or in a comparison that would take the wrong branch."""
    stack = (frame for frame, _ in walk_stack(sys._getframe(2)))
    callers = [*takewhile(lambda frame: package_of(frame) != "actkit", stack)]
    # A logger's handlers are no part of the formula.
    users = [*filter(is_users, takewhile(lambda frame: package_of(frame) != "logging", callers[::-1]))]
    if not users or not (active := active_context.get(None)) or any(package_of(x) in _DEBUGGERS for x in callers):
        return
    site, error = site_of(users[-1]), misuse(what, remedy)
    if site in active.captured.showing:
        active.captured.error_if_open = error
    elif any(map(can_only_raise, callers)):
        active.postponed[site] = error
    else:
        raise error
