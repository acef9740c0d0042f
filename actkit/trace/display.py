"""The text of a traced value, which a formula may show but not read, since it is not that of the real value.

A string cannot be followed once it is made. So one is given only for an error that ends the call, or where the analysis
in captured/ has found that it can only be written out. An open formula has no such analysis, and could read back
whatever it writes. So it may give the text only straight to `print`, for the streams that its caller has set.
"""

import sys
from dis import Instruction
from itertools import pairwise, takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any

from actkit.trace.context import active_context, standard_streams
from actkit.trace.errors import is_users, misuse, package_of
from actkit.trace.frames import FORMATTING, calls, can_only_raise, instructions, is_within, running, site_of, start_of

_DEBUGGERS = ("bdb", "_pydevd_bundle")
TEXT_REMEDY = "only raise it, or give it straight to print; or name a number in @actkit.kernel(static=[...])"


def require_only_shown(what: str, remedy: str) -> None:
    """A tracer is about to describe itself. As a key or in a comparison that would take the wrong branch."""
    stack = (frame for frame, _ in walk_stack(sys._getframe(2)))
    callers = [*takewhile(lambda frame: package_of(frame) != "actkit", stack)]
    # A logger's handlers are no part of the formula.
    users = [*filter(is_users, takewhile(lambda frame: package_of(frame) != "logging", callers[::-1]))]
    if not users or not (active := active_context.get(None)) or any(package_of(x) in _DEBUGGERS for x in callers):
        return
    if _is_printing(users[-1]) and standard_streams() == active.streams:
        return
    site, error = site_of(users[-1]), misuse(what, remedy)
    if site in active.captured.showing:
        active.captured.error_if_open = error
    elif any(map(can_only_raise, callers)):
        active.postponed[site] = error
    else:
        raise error


def _is_printing(frame: FrameType) -> bool:
    """Whether it is in `print`, or in an f-string that is an argument of that, and writes to a standard stream."""
    code, at = instructions(frame.f_code), running(frame)
    for start, end in calls(frame, print):
        if start < at <= end and start_of(code[start]) == start_of(code[end]):
            around = [x for x in code[at:end] if is_within(code[at], x) and x.positions != code[end].positions]
            is_direct = all(each.opname.startswith((*FORMATTING, "LOAD_CONST")) for each in around)
            return is_direct and _has_standard_file(code[start:end], frame.f_code.co_consts)
    return False


def _has_standard_file(call: list[Instruction], constants: tuple[Any, ...]) -> bool:
    """A keyword's name is among the function's constants, unless the call unpacks a dict."""
    names = [name for each in constants for name in (each if type(each) is tuple else [each])]
    may_have_file = "file" in names or any(each.opname == "DICT_MERGE" for each in call)
    return not may_have_file or any(a.argval == "sys" and b.argval in ("stdout", "stderr") for a, b in pairwise(call))
