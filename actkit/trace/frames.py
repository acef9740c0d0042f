"""What a running frame is doing, as far as its bytecode shows. A tracer answers some questions by who is asking."""

import dis
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise, takewhile
from types import CodeType, FrameType
from typing import Any

from actkit.trace.errors import is_users

_LOGGING = ("debug", "info", "warn", "warning", "error", "exception", "critical", "pprint")
_KEYWORD_NAMES = ("KW_NAMES", "LOAD_CONST")  # the second from Python 3.13


@lru_cache(64)
def instructions(code: CodeType) -> list[dis.Instruction]:
    return [*dis.get_instructions(code)]


def running(frame: FrameType) -> int:
    """The index of its present instruction."""
    return sum(each.offset <= frame.f_lasti for each in instructions(frame.f_code)) - 1


def is_calling(frame: FrameType, function: Callable[..., Any]) -> bool:
    """Whether it waits for this function. Python 3.11 has two instructions for a call, which share their position."""
    code = instructions(frame.f_code)
    now = code[running(frame)].positions
    return any(code[end].positions == now for _, end in calls(frame, function))


def is_in_operator(frame: FrameType) -> bool:
    return instructions(frame.f_code)[running(frame)].opname in ("BINARY_OP", "COMPARE_OP")


def is_keyword_argument(frame: FrameType, keyword: str) -> bool:
    """Whether the value that it reads goes straight into a call that has this keyword."""
    code, at = instructions(frame.f_code), running(frame)
    for before, use in pairwise(code[at:]):
        if is_within(code[at], use) and use.opname not in _KEYWORD_NAMES:
            has_names = "CALL" in use.opname and before.opname in _KEYWORD_NAMES
            return has_names and type(names := frame.f_code.co_consts[before.arg or 0]) is tuple and keyword in names
    return False


def is_in_try(frame: FrameType) -> bool:
    return any(each.start <= frame.f_lasti < each.end for each in dis.Bytecode(frame.f_code).exception_entries)  # type: ignore[attr-defined]


def is_for_display(frame: FrameType) -> bool:
    """Whether the value that it computes is only for `print`, an error, or a statement that logs it.

    It may go there through a variable, as in `message = f"{x}"`.
    """
    code, at = instructions(frame.f_code), running(frame)
    since_raise = takewhile(lambda each: each.opname != "RAISE_VARARGS", code[at::-1])
    if any("ASSERTION" in each.opname or each.argrepr == "AssertionError" for each in since_raise):
        return True
    ends = [code[end] for _, end in calls(frame, print)] + [each for each in code if each.opname == "RAISE_VARARGS"]
    dropped = [call for call, after in pairwise(code) if call.opname.startswith("CALL") and after.opname == "POP_TOP"]
    logging = [each for each in code if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in _LOGGING]
    # Any other statement of the user's may keep the text, as `keys.append` does. A debugger's only shows it.
    ends += [call for call in dropped if not is_users(frame) or any(is_within(each, call) for each in logging)]
    # Of the later stores, only that of the running statement starts before the expression.
    store = next((each for each in code[at:] if "STORE" in each.opname and start_of(each) < start_of(code[at])), None)
    names = {(True, name) for is_load, name in (variable_accesses(store) if store else ()) if not is_load}
    uses = [each for each in code if names.intersection(variable_accesses(each))]
    return any(all(any(is_within(use, end) for end in ends) for use in way) for way in ([code[at]], uses) if way)


def calls(frame: FrameType, function: Callable[..., Any]) -> Iterator[tuple[int, int]]:
    """Where a function is loaded, under any name, and called: by the first call whose text starts no later."""
    code, loads = instructions(frame.f_code), list[int]()
    for at, each in enumerate(code):
        is_of_module = each.argval == function.__name__ and code[at - 1].argval == function.__module__
        if is_of_module or any(value is function for _, value in loaded(frame, each)):
            loads.append(at)
        elif each.opname.startswith("CALL") and loads and start_of(each) <= start_of(code[loads[-1]]):
            yield loads.pop(), at


def loaded(frame: FrameType, instruction: dis.Instruction) -> list[tuple[str, Any]]:
    """The variables that an instruction loads, with their present values."""
    if instruction.opname == "LOAD_GLOBAL":
        return [(name := instruction.argval, frame.f_globals.get(name, frame.f_builtins.get(name)))]
    return [(name, frame.f_locals.get(name)) for is_load, name in variable_accesses(instruction) if is_load]


def variable_accesses(instruction: dis.Instruction) -> list[tuple[bool, str]]:
    """For each local variable that it uses, whether it is a load, and the name. From Python 3.13 there may be two."""
    if "FAST" not in instruction.opname and "DEREF" not in instruction.opname:
        return []
    are_loads = [word == "LOAD" for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
    return [*zip(are_loads, instruction.argval if type(instruction.argval) is tuple else [instruction.argval])]


def start_of(instruction: dis.Instruction) -> tuple[int, int]:
    """The line and the column where the text of its expression starts."""
    line, _, column, _ = instruction.positions or dis.Positions()
    return line or 0, column or 0


def is_within(inner: dis.Instruction, outer: dis.Instruction) -> bool:
    _, end_line, _, end_column = outer.positions or dis.Positions()
    return start_of(outer) <= start_of(inner) <= (end_line or 0, end_column or 0)
