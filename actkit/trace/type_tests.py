"""Find the type tests in running code, so that a traced value can answer them, or they can be refused."""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from actkit.trace import array_classes
from actkit.trace.errors import NOT_THE_USER, TraceError, package_of

Span = tuple[tuple[int, int], tuple[int, int]]  # the line and column of an expression's start, and those of its end

_LIBRARIES = frozenset({*NOT_THE_USER, "torch", "jax", *sys.stdlib_module_names})
_FORMATTING = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")
_METADATA = {"dtype", "ndim", "shape", "size"}


def is_users(frame: FrameType) -> bool:
    return package_of(frame) not in _LIBRARIES


def is_testing_a_type(frame: FrameType) -> bool:
    """Whether this frame reads `__class__` itself, or through `isinstance` or `match`, and not through other C code.

    C code must not be told another class than the true one. torch's would go on to read the object as a tensor.
    """
    if frame.f_code.co_name == "__instancecheck__":
        return True
    code = _instructions(frame.f_code)
    tests = [each for each in code if each.opname == "MATCH_CLASS" or each.argval == "__class__"]
    tests += [code[end] for _, end in _calls(frame, isinstance)]
    running = dis.Positions(*[*frame.f_code.co_positions()][frame.f_lasti // 2])
    return _span(running) in [_span(each.positions) for each in tests]


def may_see_stand_in(function: str) -> bool:
    """Whether the library function of this name is one that `refusing_wrong_answers` watches for."""
    return function in ("type", "hasattr") or (function.startswith("is_") and function.endswith("_array"))


@contextmanager
def refusing_wrong_answers(stand_in: Any) -> Iterator[None]:
    """Raise after the block if it ran a type test that a stand-in cannot intercept, such as `type(x)`.

    A profile function sees each call and its variables. It only notes the error, which the formula could catch.
    """
    if sys.getprofile():  # a profiler that is written in C could not be put back
        yield
        return
    errors: list[TraceError] = []

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event in ("call", "return") and not errors:
            errors.extend(_wrong_answers(frame, event, stand_in))

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
        if errors:  # it is also the cause of whatever the wrong branch has raised
            raise errors.pop(0)


def _wrong_answers(frame: FrameType, event: str, stand_in: Any) -> Iterator[TraceError]:
    if is_users(frame):
        yield from _wrong_built_ins(frame, event, stand_in)
    elif package_of(frame) == "array_api_compat" and may_see_stand_in(name := frame.f_code.co_name):
        caller, library = frame.f_back, name.split("_")[-2]
        x: Any = frame.f_locals.get("x")
        if caller and is_users(caller) and type(x) is stand_in and array_classes.is_from(x.true_class(), library):
            yield _error(f"{name} would not recognise a stand-in", "x", caller, caller.f_lineno)


def _wrong_built_ins(frame: FrameType, event: str, stand_in: Any) -> Iterator[TraceError]:
    code = _instructions(frame.f_code)

    def traced(start: int, end: int) -> Iterator[tuple[str, Any]]:
        """The stand-ins that a call's arguments name. A variable that was assigned before is read on return."""
        assigned = {name for each in code[:start] if each.opname.startswith("STORE") for name in _names(each)}
        for name in (name for each in code[start + 1 : end] for name in _names(each)):
            value: Any = frame.f_locals.get(name) if (name in assigned) == (event == "return") else None
            is_indexed = type(value) in (list, tuple) and any(x.opname.startswith("BINARY") for x in code[start:end])
            yield from ((name, x) for x in (value if is_indexed else [value]) if type(x) is stand_in)

    messages = [code[end] for _, end in _calls(frame, print)] + [x for x in code if x.opname == "RAISE_VARARGS"]
    for start, end in _calls(frame, type):
        at, use = _span(code[start].positions)[0], next(x for x in code[end + 1 :] if x.opname != "LOAD_ATTR")
        is_shown = use.opname in _FORMATTING or any(a <= at <= b for a, b in (_span(x.positions) for x in messages))
        if not is_shown and not any(x.opname == "LOAD_ATTR" and x.argval in _METADATA for x in code[start:end]):
            for name, _ in traced(start, end):
                yield _error("type() would give the class of a stand-in", name, frame, at[0])
    for start, end in _calls(frame, hasattr):
        arguments = [each for each in code[start + 1 : end] if each.opname not in ("PRECALL", "PUSH_NULL")]
        if len(arguments) == 2 and arguments[1].opname == "LOAD_CONST":
            attribute, line = arguments[1].argval, _span(code[start].positions)[0][0]
            for name, x in traced(start, end):
                if hasattr(x, attribute) != hasattr(array_classes.as_tested(x.true_class()), attribute):
                    yield _error(f"hasattr({name}, {attribute!r}) would answer for a stand-in", name, frame, line)


def _error(what: str, variable: str, frame: FrameType, line: int | None) -> TraceError:
    place = f'File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
    return TraceError(f"{what}: write isinstance({variable}, ...), or np.ndim({variable}) > 0\n  {place}")


def _calls(frame: FrameType, function: Callable[..., Any]) -> Iterator[tuple[int, int]]:
    """Where a built-in is loaded, under any name, and called: by the first call whose text starts no later."""
    code, loads = _instructions(frame.f_code), list[int]()
    scopes = frame.f_globals, frame.f_builtins
    for at, each in enumerate(code):
        if each.opname == "LOAD_GLOBAL":
            found = [scope[each.argval] for scope in scopes if each.argval in scope][:1]
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found = [vars(sys.modules["builtins"]).get(each.argval)] if code[at - 1].argval == "builtins" else []
        else:
            found = [frame.f_locals.get(name) for name in _names(each) if "LOAD" in each.opname]
        if any(value is function for value in found):
            loads.append(at)
        elif (
            each.opname.startswith("CALL") and loads and _span(each.positions)[0] <= _span(code[loads[-1]].positions)[0]
        ):
            yield loads.pop(), at


def variable_accesses(instruction: dis.Instruction) -> list[tuple[bool, str]]:
    """For each local variable that it uses, whether it is a load, and the name. From Python 3.13 there may be two."""
    if "FAST" not in instruction.opname and "DEREF" not in instruction.opname:
        return []
    are_loads = [word == "LOAD" for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
    return [*zip(are_loads, instruction.argval if type(instruction.argval) is tuple else [instruction.argval])]


def _names(instruction: dis.Instruction) -> list[str]:
    return [name for _, name in variable_accesses(instruction)]


@lru_cache(64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [*dis.get_instructions(code)]


def _span(positions: dis.Positions | None) -> Span:
    line, end_line, column, end_column = (each or 0 for each in positions or dis.Positions())
    return (line, column), (end_line, end_column)
