"""The text of a traced value, which a formula may show but not read, since it is not that of the real value.

A string cannot be followed once it is made. So one is given only to code that can do nothing but raise, or whose
bytecode takes it to a function that writes it out. Such a function is known by its value, and never by its name.
"""

import sys
from dis import Instruction
from functools import partial
from inspect import getargs
from itertools import pairwise, takewhile
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from actkit.trace.context import active_context
from actkit.trace.errors import is_users, misuse, package_of
from actkit.trace.frames import control_flow, instructions, is_within, running, start_of, variable_accesses

# A function of these packages can only have written out its arguments, if its result is dropped.
_WRITERS = ("logging", "_warnings", "pprint", "absl", "click", "loguru", "rich", "structlog", "tqdm")
_DEBUGGERS = ("bdb", "_pydevd_bundle")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


def for_display(text: str) -> str:
    """The result of a tracer's `__repr__`. As a key or in a comparison it would take the wrong branch."""
    stack = (frame for frame, _ in walk_stack(sys._getframe(2)))
    callers = [*takewhile(lambda frame: package_of(frame) != "actkit", stack)]
    users = [frame for frame in callers if is_users(frame) and package_of(frame) not in _WRITERS]
    is_checked = active_context.get(None) and users and not any(package_of(each) in _DEBUGGERS for each in callers)
    if is_checked and not any(is_shown(frame, running(frame)) for frame in users):
        remedy = "only print, log or raise it; or name a number in @actkit.kernel(static=[...])"
        raise misuse("the text of a traced value is not known while tracing", remedy)
    return text


def is_shown(frame: FrameType, at: int) -> bool:
    """Whether the result of this instruction is only for output, or for an error."""
    known = {**frame.f_builtins, **frame.f_globals, **frame.f_locals}
    return package_of(frame) in _WRITERS or _shows_result(frame.f_code, at, known, set())


def _shows_result(code: CodeType, at: int, known: dict[str, Any], seen: set[Any]) -> bool:
    """It looks at the expressions around the instruction, from the innermost. `known` has the variables' values."""
    if at not in control_flow(code).returning:
        return True
    inner, *rest = instructions(code)[at:]
    for outer, after in (pair for pair in pairwise([inner, *rest]) if is_within(inner, pair[0])):
        if outer.opname == "FOR_ITER" or (outer.opname == "COPY" and "STORE" in after.opname):  # a loop over it, or :=
            return False
        callee = _callee(code, outer, known) if outer.opname.startswith("CALL") else None
        if callee is print or (after.opname == "POP_TOP" and _is_writer(callee)):
            return True
        if outer.positions != inner.positions and _shows_arguments(callee, seen):
            return True
    # Of the later stores, only those of its own statement start no later. One to an item or an attribute has no name.
    stores = [variable_accesses(each) for each in rest if "STORE" in each.opname and start_of(each) <= start_of(inner)]
    names = [name for store in stores for is_load, name in store if not is_load] if all(stores) else []
    return bool(names) and all(_shows_variable(code, name, known, seen, if_unused=False) for name in names)


def _shows_variable(code: CodeType, name: Any, known: dict[str, Any], seen: set[Any], *, if_unused: bool) -> bool:
    """Whether every load of it is shown, apart from those `seen` on the way here. A nested function may load a cell."""
    loads = {(code, at) for at, each in enumerate(instructions(code)) if (True, name) in variable_accesses(each)}
    are_shown = all(_shows_result(*each, known, seen | loads) for each in loads - seen) if loads else if_unused
    return are_shown and name not in code.co_cellvars


def _shows_arguments(callee: Any, seen: set[Any]) -> bool:
    """Whether it is a Python function or method that only shows what it is given, as a wrapper of `print` does."""
    function, bound = (callee.__func__, [callee.__self__]) if type(callee) is MethodType else (callee, [])
    if type(function) is not FunctionType:
        return False
    names, *starred = getargs(code := function.__code__)
    known = function.__builtins__ | function.__globals__ | dict(zip(names, bound))
    return all(_shows_variable(code, name, known, seen, if_unused=True) for name in (*names[len(bound) :], *starred))


def _is_writer(callee: Any) -> bool:
    is_of_stream = any(getattr(callee, "__self__", ()) is stream for stream in (sys.stdout, sys.stderr))
    return is_of_stream or str(getattr(callee, "__module__", "")).partition(".")[0] in _WRITERS


def _callee(code: CodeType, call: Instruction, known: dict[str, Any]) -> Any:
    """What a call calls, if that is a dotted name. What is taken from a writer's result counts as that writer."""
    value, start, before = None, start_of(call), [each for each in instructions(code) if each.offset < call.offset]
    for owner, each in pairwise(before):  # the call of a method on a later line starts at the method's name
        start = start_of(owner) if start_of(each) == start != start_of(owner) and each.opname in _ATTRIBUTES else start
    for each in (x for x in before if start_of(x) in (start, start_of(call)) and x.positions != call.positions):
        if each.opname.startswith(("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")):
            value = known.get(each.argval)
        elif each.opname in _ATTRIBUTES:
            value = getattr(value, each.argval, None)
        elif each.opname not in ("PUSH_NULL", "EXTENDED_ARG"):  # as in `logging.getLogger(name).info(...)`
            return value if _is_writer(value) else None
    return value.func if type(value) is partial else value
