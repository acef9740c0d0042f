"""Find the type tests in running code, so that a tracer can answer them, or they can be refused.

`isinstance` and `match` read `__class__`, and `hasattr` reads an attribute, so a tracer can answer those. `type`,
`is`, a sequence pattern and array-api-compat's `is_numpy_array` cannot be overridden, so a hook looks at the bytecode
and the variables of each function that runs.
"""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise, takewhile
from numbers import Number
from traceback import walk_stack
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from actkit.support.lock import LOCK
from actkit.trace import array_classes
from actkit.trace.context import active_context
from actkit.trace.errors import Place, TraceError, is_users, misuse, package_of
from actkit.trace.frames import (
    calls,
    can_only_raise,
    control_flow,
    instructions,
    is_calling,
    is_in_operator,
    is_within,
    loaded,
    opname,
    running,
    site_of,
    start_of,
    variable_accesses,
)

_DEEPEST = 4  # how many references may lie between a variable and a tracer that an expression takes out of it
_READING = ("LOAD_ATTR", "LOAD_METHOD")
_OF_PANDAS = ("is_scalar", "is_integer", "is_float")  # they are compiled, and read a number's real type
_watched = 0  # how many traces are in `watching`, on all threads


def is_testing_a_type(frame: FrameType) -> bool:
    """Whether this frame reads `__class__` itself, or through `isinstance` or `match`, and not through other C code.

    C code must not be told another class than the true one. torch's would go on to read the object as a tensor.
    """
    if frame.f_code.co_name == "__instancecheck__":
        return True
    now = instructions(frame.f_code)[running(frame)]
    return now.opname == "MATCH_CLASS" or now.argval == "__class__" or is_calling(frame, isinstance)


def postpone_hidden_test(frame: FrameType) -> None:
    """Compiled code asks about a tracer, and gets a wrong answer. It may be a type test under another name."""
    if is_users(frame) and not is_in_operator(frame) and (active := active_context.get(None)):
        remedy = "call isinstance, hasattr or getattr by its own name"
        active.postponed[site_of(frame)] = misuse("this test would see the class of a stand-in", remedy)


def withdraw_hidden_test() -> None:
    """The code that asked has now called the tracer, so it was only finding a method, or which operand goes first."""
    if (active := active_context.get(None)) and active.postponed:
        frame = next(each for each, _ in walk_stack(sys._getframe(1)) if package_of(each) != "actkit")
        active.postponed.pop(site_of(frame), None)


def refuse_abstract_test(frame: FrameType, tracer_class: type, kind: type) -> None:
    """An abstract class asks about the tracer's own class too, which has `__len__` and the like."""
    is_abstract = frame.f_code.co_name == "__instancecheck__" and package_of(frame) in ("abc", "typing")
    if not is_abstract or not (abstract := frame.f_locals.get("cls")):
        return
    try:
        is_misled = issubclass(tracer_class, abstract) and not issubclass(kind, abstract)
    except TypeError:  # It is a protocol with data members. From Python 3.12 on, it finds them without asking.
        members = {*getattr(abstract, "__protocol_attrs__", ())}
        is_misled = members.issubset(dir(tracer_class)) != members.issubset(dir(kind))
    if is_misled:
        raise misuse(f"a test for {abstract.__name__} cannot be traced", "write np.ndim(x) > 0, or name a class")


def is_testing_an_attribute(frame: FrameType) -> bool:
    """Whether the user's code, or a test for a `Protocol`, allows for the attribute that it reads to be missing."""
    if not is_users(frame) and package_of(frame) != "typing":
        return False
    now = instructions(frame.f_code)[at := running(frame)]
    has_handler = "AttributeError" in frame.f_code.co_names and at in control_flow(frame.f_code).handlers
    if now.opname in _READING:
        return has_handler
    return is_calling(frame, hasattr) or (is_calling(frame, getattr) and (has_handler or now.arg == 3))


def _attribute_of_true_class(x: Any, name: str) -> Any:
    """A tracer's `__getattribute__`. To a test, it has an attribute only if what it stands for has."""
    if package_of(frame := sys._getframe(1)) != "actkit":
        is_test, is_read = is_testing_an_attribute(frame), opname(frame) in _READING or is_calling(frame, getattr)
        is_hidden = not is_read and is_users(frame) and hasattr(type(x), name)
        if (is_test or is_hidden) and not hasattr(array_classes.as_tested(x.true_class()), name):
            if is_test:
                raise AttributeError(name)
            postpone_hidden_test(frame)
    return object.__getattribute__(x, name)


def reading_frame() -> FrameType:
    """The frame that reads the tracer's property which calls this."""
    frame = sys._getframe(2)
    return sys._getframe(3) if frame.f_code is _attribute_of_true_class.__code__ else frame


def may_see_stand_in(name: str) -> bool:
    """Whether a formula that uses the library function or class of this name needs `watching`."""
    is_of_compat = name.startswith("is_") and name.endswith("_array")
    return is_of_compat or name in ("type", "is", "hasattr", "getattr", "AttributeError")


@contextmanager
def watching(tracer_class: Any) -> Iterator[None]:
    """In this block a tracer answers tests of its attributes, and a test that it cannot answer is an error.

    Both slow tracing down, which is why they are not always in force.
    """
    global _watched

    def watch(frame: FrameType, event: str, _: Any) -> Any:
        if event in ("call", "return") and package_of(frame) != "actkit":
            _refuse_wrong_answers(frame, event, tracer_class)
        return watch  # the trace hook reports a return only to the function that its call event gave

    # Debuggers and coverage use the trace hook, so that is borrowed only from under a profiler, whose own hook could
    # not be put back if it is written in C.
    install: Callable[[Any], None] = sys.settrace if sys.getprofile() else sys.setprofile
    previous = sys.gettrace() if sys.getprofile() else None
    with LOCK:
        _watched += 1
        tracer_class.__getattribute__ = _attribute_of_true_class
    try:
        install(watch)
        yield
    finally:
        install(previous)
        with LOCK:
            _watched -= 1
            if not _watched:
                del tracer_class.__getattribute__


def _refuse_wrong_answers(frame: FrameType, event: str, tracer_class: Any) -> None:
    if package_of(frame) == "array_api_compat" and may_see_stand_in(name := frame.f_code.co_name):
        caller, library = frame.f_back, name.split("_")[-2]
        x: Any = frame.f_locals.get("x")
        is_traced = issubclass(type(x), tracer_class)
        if caller and is_users(caller) and is_traced and array_classes.is_from(x.true_class(), library):
            raise _error(f"{name} would not recognise a stand-in", "x", caller, caller.f_lineno)
    if not is_users(frame):
        return
    code, flow, active = instructions(frame.f_code), control_flow(frame.f_code), active_context.get(None)
    for start, end in calls(frame, type):
        if not active or any(end == other for _, other in calls(frame, isinstance)):  # as in isinstance(x, type)
            continue
        is_called = start_of(code[start]) == start_of(code[end])  # and not passed on, as in map(type, arrays)
        inside = range(start + 1, end) if is_called else [at for at in range(end) if is_within(code[at], code[end])]
        is_for_error = end not in flow.returning and end not in flow.in_try
        if (frame.f_code, end) in active.captured.showing or (is_for_error and not can_only_raise(frame)):
            continue
        for name in _tracers_in(frame, ["call", event] if is_for_error else [event], inside, tracer_class):
            error = _error("type() would give the class of a stand-in", name, frame, start_of(code[start])[0])
            if not is_for_error:
                raise error
            active.postponed[frame.f_code, end] = error
    for at in (at for at, each in enumerate(code) if each.opname == "IS_OP"):
        kinds = [*map(type, _named_operands(frame, at))]
        if len(kinds) == 2 and tracer_class in kinds and any(issubclass(each, float | np.ndarray) for each in kinds):
            place = Place(frame.f_code.co_filename, start_of(code[at])[0], frame.f_code.co_name, frame.f_globals)
            raise misuse("`is` would not recognise a stand-in", "write np.isnan(x), or use None as the default", place)
    if pandas := sys.modules.get("pandas.api.types"):
        for at in (at for at, each in enumerate(code) if each.opname == "CALL" and each.arg == 1):
            match _named_operands(frame, at):
                case [test, x] if type(x) is tracer_class and issubclass(x.true_class(), Number | np.bool_):
                    for name in (name for name in _OF_PANDAS if getattr(pandas, name) is test):
                        raise _error(f"{name} would not recognise a stand-in", "x", frame, start_of(code[at])[0])
    if any(each.opname == "MATCH_SEQUENCE" for each in code):
        for subject in [each for each, after in pairwise(code) if after.opname in ("COPY", "MATCH_SEQUENCE")]:
            for name, x in loaded(frame, subject):
                if issubclass(type(x), tracer_class) and issubclass(x.true_class(), Sequence):
                    raise _error("a sequence pattern would not match a stand-in", name, frame, start_of(subject)[0])


def _named_operands(frame: FrameType, at: int) -> list[Any]:
    """The values of the dotted names in an instruction's expression."""
    code, values = instructions(frame.f_code), list[Any]()
    for each in [*takewhile(lambda each: is_within(each, code[at]), reversed(code[:at]))][::-1]:
        if each.opname in _READING and values:
            values[-1] = inspect.getattr_static(values[-1], each.argval, None)
        values += [value for _, value in loaded(frame, each)]
    return values


def _tracers_in(frame: FrameType, events: list[str], indices: Sequence[int], tracer_class: Any) -> Iterator[str]:
    """The names of the tracers that the expression with these instructions may give or compute with.

    The hook sees a function only as it starts and as it returns. A name that it assigns first is read as it returns.
    """
    code = instructions(frame.f_code)
    expression = [code[at] for at in indices if code[at].opname not in ("PRECALL", "PUSH_NULL")]
    if not expression or (expression[-1].opname == "LOAD_ATTR" and expression[-1].argval in ("dtype", "ndim", "shape")):
        return
    stores = [each for each in code[: indices[0]] if each.opname.startswith("STORE")]
    assigned = {name for each in stores for name in [name for _, name in variable_accesses(each)] or [each.argval]}
    for at, each in enumerate(expression):
        attributes = [x.argval for x in takewhile(lambda x: x.opname == "LOAD_ATTR", expression[at + 1 :])]
        for name, value in loaded(frame, each):
            event = "call" if assigned.isdisjoint([name, *attributes]) else "return"
            if event not in events or {"dtype", "ndim"} & {*attributes}:
                continue
            is_result = len(expression) == 1 + len(attributes)
            for attribute in attributes if type(value) is not tracer_class else ():
                found = inspect.getattr_static(value, attribute, property())
                if hasattr(type(found), "__get__"):  # it is computed, so it may be any part of the object
                    is_result = False
                    break
                value = found
            if _holds_tracer(value, tracer_class, 0 if is_result else _DEEPEST):
                yield ".".join([name, *attributes])


def _holds_tracer(value: Any, tracer_class: Any, depth: int) -> bool:
    kind = type(value)
    if issubclass(kind, tracer_class):
        return True
    if not depth or issubclass(kind, type | ModuleType) or (kind is dict and "__builtins__" in value):
        return False
    return any(_holds_tracer(part, tracer_class, depth - 1) for part in filter(gc.is_tracked, gc.get_referents(value)))


def _error(what: str, variable: str, frame: FrameType, line: int) -> TraceError:
    place = Place(frame.f_code.co_filename, line, frame.f_code.co_name, frame.f_globals)
    return misuse(what, f"write isinstance({variable}, ...), or np.ndim({variable}) > 0", place)
