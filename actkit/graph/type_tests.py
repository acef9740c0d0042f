"""Find the type tests in a function's bytecode, so that a traced value can answer them, or they can be refused."""

import dis
from collections.abc import Collection, Iterator
from types import CodeType, FrameType

from actkit.graph.errors import TraceError

Span = tuple[tuple[int, int], tuple[int, int]]  # the line and column of an expression's start, and those of its end


def is_testing_a_type(frame: FrameType) -> bool:
    """Whether this frame reads `__class__` itself, or through `isinstance` or `match`, and not through other C code.

    C code must not be told another class than the true one. torch's would go on to read the object as a tensor.
    """
    code = frame.f_code
    if code.co_name == "__instancecheck__":
        return True
    running = dis.Positions(*[*code.co_positions()][frame.f_lasti // 2])
    return _span(running) in _tests(code)


def refuse_calls_of_type(code: CodeType, traced: Collection[str]) -> None:
    """`type(x)` cannot be overridden, so it is refused for these variables, unless it is only for a message."""
    if "type" not in code.co_names:
        return
    instructions = [*dis.get_instructions(code)]
    messages = [
        *_calls(code, "print"),
        *(_span(each.positions) for each in instructions if each.opname == "RAISE_VARARGS"),
    ]
    for function, argument, then in zip(instructions, instructions[1:], instructions[2:]):
        is_call = (function.opname, function.argval) == ("LOAD_GLOBAL", "type") and then.opname in ("PRECALL", "CALL")
        if is_call and argument.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and argument.argval in traced:
            (start, _), name = _span(function.positions), argument.argval
            if not any(first <= start <= last for first, last in messages):
                raise TraceError(
                    f"type({name}) would give the class of a stand-in: write isinstance({name}, ...)"
                    f'\n  File "{code.co_filename}", line {start[0]}, in {code.co_name}'
                )


def _tests(code: CodeType) -> frozenset[Span]:
    direct = (each for each in dis.get_instructions(code) if each.opname == "MATCH_CLASS" or each.argval == "__class__")
    return frozenset([*_calls(code, "isinstance"), *(_span(each.positions) for each in direct)])


def _calls(code: CodeType, function: str) -> Iterator[Span]:
    """Those of a function of this name. A call of it is the first whose text starts no later than the name."""
    names = []
    for each in dis.get_instructions(code):
        if each.opname.startswith("LOAD") and each.argval == function:
            names.append(_span(each.positions)[0])
        elif each.opname.startswith("CALL") and names and _span(each.positions)[0] <= names[-1]:
            names.pop()
            yield _span(each.positions)


def _span(positions: dis.Positions | None) -> Span:
    line, end_line, column, end_column = (each or 0 for each in positions or dis.Positions())
    return (line, column), (end_line, end_column)
