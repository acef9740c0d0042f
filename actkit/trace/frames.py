"""What a running frame is doing, as far as its bytecode shows. A tracer answers some questions by who is asking."""

import dis
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
FORMATTING = ("FORMAT_", "CONVERT_VALUE", "BUILD_STRING")  # how the instructions of an f-string begin

Site = tuple[CodeType, int]  # an instruction, by its index


class ControlFlow(NamedTuple):
    """The control flow graph of a code object. Instructions are referred to by their indices."""

    instructions: list[dis.Instruction]
    targets: dict[int, int]  # of the jumps
    assigned: frozenset[str]  # the cell variables that it or a nested function assigns
    handlers: dict[int, int]  # where each instruction's errors go
    in_try: set[int]  # the instructions whose errors an `except` or a `finally` would handle
    returning: set[int]  # the instructions from which it may return; from the others it can only raise


@lru_cache(maxsize=256)
def control_flow(code: CodeType) -> ControlFlow:
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    names, indices = [each.opname for each in instructions], {each.offset: at for at, each in enumerate(instructions)}
    targets = {at: indices[each.argval] for at, each in enumerate(instructions) if each.opcode in dis.hasjrel}
    own = frozenset(each.argval for each in instructions if each.opname in ("STORE_DEREF", "DELETE_DEREF"))
    nested = (control_flow(each).assigned for each in code.co_consts if isinstance(each, CodeType))
    in_try, returning = set[int](), {at for at, name in enumerate(names) if name.startswith(("RETURN_", "YIELD_"))}
    handlers: dict[int, int] = {}
    for entry in bytecode.exception_entries:
        covered = [at for offset, at in indices.items() if entry.start <= offset < entry.end]
        handlers |= dict.fromkeys(covered, indices[entry.target])
        if names[handler := indices[entry.target]] == "PUSH_EXC_INFO":
            returning.add(indices[entry.start])  # a `try` or a `with` must be reached, even if its body only raises
            if names[handler + 1] != "WITH_EXCEPT_START":
                in_try.update(covered)
    count = -1
    while count < (count := len(returning)):
        for at, name in reversed([*enumerate(names)]):
            if targets.get(at) in returning or (at + 1 in returning and name not in ENDS | ALWAYS_JUMPS):
                returning.add(at)
    return ControlFlow(instructions, targets, own.union(*nested), handlers, in_try, returning)


def instructions(code: CodeType) -> list[dis.Instruction]:
    return control_flow(code).instructions


def running(frame: FrameType) -> int:
    """The index of its present instruction. In Python 3.11 a PRECALL may do the work of the CALL that follows."""
    code = instructions(frame.f_code)
    at = sum(each.offset <= frame.f_lasti for each in code) - 1
    return at + (code[at].opname == "PRECALL")


def site_of(frame: FrameType) -> Site:
    return frame.f_code, running(frame)


def can_only_raise(frame: FrameType) -> bool:
    return running(frame) not in control_flow(frame.f_code).returning


def is_calling(frame: FrameType, function: Callable[..., Any]) -> bool:
    """Whether it waits for this function."""
    code = instructions(frame.f_code)
    now, spans = code[running(frame)], [(code[start], code[end]) for start, end in calls(frame, function)]
    passing = [call for load, call in spans if start_of(load) != start_of(call)]  # as in `all(map(isinstance, ...))`
    return any(call is now for _, call in spans) or any(is_within(call, now) for call in passing)


def opname(frame: FrameType) -> str:
    return instructions(frame.f_code)[running(frame)].opname


def is_in_operator(frame: FrameType) -> bool:
    return opname(frame) in ("BINARY_OP", "COMPARE_OP")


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
