"""An abstract interpreter of bytecode, which finds where the values that a function captures can go.

It runs none of the code. A variable or a stack entry is `TRACED`, `Known`, a `Text`, a tuple of such, or `UNKNOWN`.
Branches are merged, except where a known value decides them. A known object *escapes* when the interpreter loses
track of it, so every unknown value is made of escaped objects and of fresh ones. objects.py guards those that escape.

A path that can only raise matters only if some code catches the error. So a first run skips those paths, and gives up
if it meets a `try`; a second then follows them, and the exception handlers too.

An instruction that is not modelled lets the whole stack escape, or makes the formula open if it names a variable. A
new version of Python can therefore cost speed, but cannot hide a read.
"""

import dis
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import CellType, CodeType
from typing import Any

from actkit.trace.errors import Place
from actkit.trace.frames import ALWAYS_JUMPS, ENDS, FORMATTING, Site, control_flow, variable_accesses

MOST_INSTRUCTIONS = 20_000  # some tens of milliseconds

TRACED, UNKNOWN, _NULL = object(), object(), object()

_IGNORED = {"RESUME", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "PRECALL", "MAKE_CELL", "COPY_FREE_VARS", "DELETE_FAST"}
_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_ONE_RESULT = ("BUILD_", "UNARY_", "GET_ITER", "MAKE_FUNC", *FORMATTING)
_TESTS = {"IS_OP": "is", "CONTAINS_OP": "in"}


@dataclass(eq=False, repr=False)
class Known:
    value: Any
    position: int | None = None  # as in guards.py; None for a constant


@dataclass(frozen=True)
class Text:
    """A string that may describe a traced value, which the formula must not read. It has the sites that made it."""

    sites: frozenset[Site]


SHOWN = Known(None)  # the result of a call that only writes its arguments out


class Open(Exception):
    """The formula may depend on something that no guard can check. The message completes "this line ..."."""


class _Keywords(tuple[str, ...]):
    """Before Python 3.13, an instruction of their own gives the names of the next call's keywords."""


class Interpreter(ABC):
    """A subclass says what each operation does to the values."""

    follows_errors = False
    catches_errors = False  # it has given up at a `try`

    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self.only_shows: dict[Site, bool] = {}  # whether its result is always SHOWN, or a text that does not escape
        self._budget = MOST_INSTRUCTIONS

    @abstractmethod
    def constant(self, value: Any) -> Known: ...
    @abstractmethod
    def escape(self, *values: Any) -> object: ...  # it returns UNKNOWN
    @abstractmethod
    def global_(self, globals: dict[str, Any], name: str) -> Any: ...
    @abstractmethod
    def attribute(self, owner: Any, name: str) -> Any: ...
    @abstractmethod
    def item(self, owner: Any, key: Any) -> Any: ...
    @abstractmethod
    def call(self, callee: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any: ...
    @abstractmethod
    def operator(self, symbol: str, a: Any, b: Any) -> Any: ...
    @abstractmethod
    def truth(self, value: Any) -> bool | None: ...

    def run(self, code: CodeType, variables: Mapping[str, Any], globals: dict[str, Any]) -> Any:
        """What the code returns. `variables` has its parameters, and a known cell or a value for each free variable."""
        self.frames.append(frame := _Frame(self, code, variables, globals))
        result = reduce(self.merged, frame.results() or [UNKNOWN])
        self.frames.pop()  # an exception leaves the frames, which say where it arose
        return self.escape(result) if code.co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR) else result

    def text_of(self, *parts: Any) -> Text:
        self.escape(*(each for each in parts if type(each) is not Text))
        return Text(frozenset(site for each in parts if type(each) is Text for site in each.sites))

    def merged(self, a: Any, b: Any) -> Any:
        return a if a == b else self.escape(a, b)

    def count_step(self) -> None:
        self._budget -= 1
        if self._budget < 0:
            raise Open("reaches more code or objects than can be checked")


class _Frame:
    """One run of a code object, to a fixed point. Below the stack that it holds lie only unknown values."""

    def __init__(self, interpreter: Interpreter, code: CodeType, given: Mapping[str, Any], globals: dict[str, Any]):
        self._interpreter, self._code, self._globals, self._graph = interpreter, code, globals, control_flow(code)
        self._cells = {name: given.get(name, UNKNOWN) for name in (*code.co_cellvars, *code.co_freevars)}
        self._variables = {name: value for name, value in given.items() if name not in self._cells}
        self._stack: list[Any] = []
        self._states: dict[int, tuple[dict[str, Any], list[Any]]] = {}  # the variables and stack before an instruction
        self._waiting: set[int] = set()
        self._results: list[Any] = []
        self._line = code.co_firstlineno

    @property
    def place(self) -> Place:
        return Place(self._code.co_filename, self._line, self._code.co_name, self._globals)

    def results(self) -> list[Any]:
        """Run it, and give every value that it may return."""
        instructions, targets, assigned, handlers, in_try, _ = self._graph
        for name, value in self._cells.items():
            self._cells[name] = self._interpreter.escape(value) if name in assigned and not _is_cell(value) else value
        self._flow(0)
        while self._waiting:
            self._waiting.remove(at := min(self._waiting))
            self._interpreter.count_step()
            each, (variables, stack) = instructions[at], self._states[at]
            if self._interpreter.follows_errors and at in handlers:
                self._variables, self._stack = dict(variables), []
                self._flow(handlers[at])
            self._variables, self._stack = dict(variables), list(stack)
            self._line = (each.positions and each.positions.lineno) or self._line
            if at in in_try and not self._interpreter.follows_errors:
                self._interpreter.catches_errors = True
                raise Open("is in a `try` statement")
            if at not in targets:
                self._execute(each)
            self._note_result((self._code, at))
            jumps = at in targets and self._jumps(each.opname)
            if jumps is not False:
                self._flow(targets[at])
            if not jumps and each.opname not in ENDS:
                self._flow(at + 1)
        return self._results

    def _note_result(self, site: Site) -> None:
        result, only_shows = self._stack[-1] if self._stack else UNKNOWN, self._interpreter.only_shows
        only_shows[site] = only_shows.get(site, True) and (result is SHOWN or type(result) is Text)
        if type(result) is Text:
            self._stack[-1] = Text(result.sites | {site})

    def _flow(self, to: int) -> None:
        """Merge the present state into that of an instruction, and run that again if its state has changed."""
        if to not in self._graph.returning and not self._interpreter.follows_errors:
            return
        new = variables, stack = self._variables, self._stack
        if old := self._states.get(to):
            merged, count = self._interpreter.merged, min(len(stack), len(old[1]))
            self._interpreter.escape(*stack[: len(stack) - count], *old[1][: len(old[1]) - count])
            new = (
                old[0] | {name: merged(value, old[0].get(name, value)) for name, value in variables.items()},
                [*map(merged, stack[len(stack) - count :], old[1][len(old[1]) - count :])],
            )
        if new != old:
            self._states[to] = new
            self._waiting.add(to)

    def _jumps(self, op: str) -> bool | None:
        """None if it may go either way."""
        interpreter = self._interpreter
        if op in ALWAYS_JUMPS:
            return True
        if not op.startswith("POP_JUMP_"):
            self._forget_stack()
            return None
        (value,) = self._pop(1)
        if op.endswith("NONE"):
            value = interpreter.operator("is", value, interpreter.constant(None))
        truth = interpreter.truth(value)
        return None if truth is None else truth == op.endswith(("IF_TRUE", "IF_NONE"))

    def _execute(self, instruction: dis.Instruction) -> None:
        op, name, count = instruction.opname, instruction.argval, instruction.arg or 0
        interpreter, push = self._interpreter, self._stack.append
        match op:
            case _ if op in _IGNORED:
                pass
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                push(self._constant(name))
            case "RETURN_VALUE" | "RETURN_CONST":
                self._results += self._pop(1) if op == "RETURN_VALUE" else [self._constant(name)]
            case _ if op.startswith(("LOAD_FAST", "STORE_FAST")):
                for is_load, each in variable_accesses(instruction):
                    if is_load:
                        push(self._variables.get(each, UNKNOWN))
                    else:  # an inlined comprehension may make a cell of its variable
                        (value,) = self._pop(1)
                        self._variables[each] = interpreter.escape(value) if each in self._cells else value
            case "LOAD_DEREF":
                value = self._cells.get(name, UNKNOWN)
                push(interpreter.attribute(value, "cell_contents") if _is_cell(value) else value)
            case "STORE_DEREF" | "DELETE_DEREF" if not _is_cell(self._cells.get(name)):
                interpreter.escape(*self._pop(op == "STORE_DEREF"))
            case "LOAD_CLOSURE" | "PUSH_NULL":
                push(_NULL if op == "PUSH_NULL" else UNKNOWN)
            case "LOAD_GLOBAL":
                self._stack += [_NULL] * (count & 1) + [interpreter.global_(self._globals, name)]
            case "LOAD_ATTR" | "LOAD_METHOD" | "LOAD_SUPER_ATTR":
                owner, *args = self._pop(3 if op == "LOAD_SUPER_ATTR" else 1)
                owner = interpreter.call(owner, args, {}) if args else owner
                is_method = op == "LOAD_METHOD" or (sys.version_info >= (3, 12) and count & 1)
                self._stack += [_NULL] * is_method + [interpreter.attribute(owner, name)]
            case "IMPORT_NAME":
                level, names = self._pop(2)
                if interpreter.truth(level) is not False or name not in sys.modules:
                    raise Open(f"imports {name}")
                name = name if interpreter.truth(names) else name.partition(".")[0]
                push(interpreter.item(interpreter.constant(sys.modules), interpreter.constant(name)))
            case "IMPORT_FROM":
                (module,) = self._pop(1)
                self._stack += module, interpreter.attribute(module, name)
            case "STORE_ATTR" | "DELETE_ATTR" | "STORE_SUBSCR" | "DELETE_SUBSCR" | "STORE_SLICE":
                values = self._pop(-dis.stack_effect(instruction.opcode, instruction.arg))
                if isinstance(values[op.startswith("STORE")], Known):
                    raise Open("changes an object that outlives the call")
                interpreter.escape(*values)
            case "STORE_GLOBAL" | "DELETE_GLOBAL" | "STORE_DEREF" | "DELETE_DEREF":
                raise Open(f"assigns to {name}")
            case "POP_TOP":
                self._pop(1)
            case "COPY":
                values = self._pop(count)
                self._stack += *values, values[0]
            case "SWAP":
                first, *middle, last = self._pop(count)
                self._stack += last, *middle, first
            case "BUILD_TUPLE":
                push(tuple(self._pop(count)))
            case "BUILD_SLICE":
                push(self._slice(self._pop(count)))
            case "UNPACK_SEQUENCE":
                (whole,) = self._pop(1)
                is_known = type(whole) is tuple and len(whole) == count
                self._stack += whole[::-1] if is_known else [interpreter.escape(whole)] * count
            case "BINARY_SUBSCR" | "BINARY_OP" if op == "BINARY_SUBSCR" or instruction.argrepr == "[]":
                push(interpreter.item(*self._pop(2)))
            case "BINARY_SLICE":
                owner, *ends = self._pop(3)
                push(interpreter.item(owner, self._slice(ends)))
            case "BINARY_OP" | "COMPARE_OP":
                push(interpreter.operator(instruction.argrepr if op == "BINARY_OP" else name, *self._pop(2)))
            case "IS_OP" | "CONTAINS_OP" | "TO_BOOL" | "UNARY_NOT":
                value = interpreter.operator(_TESTS[op], *self._pop(2)) if op in _TESTS else self._pop(1)[0]
                truth, is_negated = interpreter.truth(value), op == "UNARY_NOT" or count == 1
                push(UNKNOWN if truth is None else interpreter.constant(truth != is_negated))
            case "UNARY_NEGATIVE" | "UNARY_POSITIVE" | "UNARY_INVERT":
                (value,) = self._pop(1)
                push(value if value is TRACED else interpreter.escape(value))
            case "KW_NAMES":
                push(_Keywords(self._code.co_consts[count]))
            case "CALL" | "CALL_KW":
                names = self._stack.pop() if self._stack and type(self._stack[-1]) is _Keywords else ()
                push(self._call(count, self._pop(1)[0].value if op == "CALL_KW" else names))
            case "MATCH_SEQUENCE":  # it reads the subject's type, which a tracer cannot disguise
                push(interpreter.escape(interpreter.constant(type)))
            case "MATCH_CLASS":  # the pattern reads the attributes that it names, or that its class lists
                subject, kind, names = self._pop(3)
                interpreter.escape(subject, kind)
                for each in (*names.value, *(getattr(kind.value, "__match_args__", ()) if count else ())):
                    interpreter.attribute(UNKNOWN, each)
                push(UNKNOWN)
            case _ if instruction.opcode in _NAMING:
                raise Open("has code that cannot be checked")
            case _ if op.startswith(_ONE_RESULT):
                operands = self._pop(1 - dis.stack_effect(instruction.opcode, instruction.arg))
                push(interpreter.text_of(*operands) if op.startswith(FORMATTING) else interpreter.escape(*operands))
            case _:
                self._forget_stack()

    def _constant(self, value: Any) -> Any:
        """A nested function or a comprehension is taken to be called from anywhere, with anything."""
        if not isinstance(value, CodeType):
            return self._interpreter.constant(value)
        free = {name: self._cells.get(name, UNKNOWN) for name in value.co_freevars}
        return self._interpreter.escape(self._interpreter.run(value, free, self._globals))

    def _call(self, count: int, names: tuple[str, ...]) -> Any:
        """Two entries lie below the arguments: the callee, and on either side of it a null or a first argument."""
        first, second, *args = self._pop(count + 2)
        callee, *args = [*(each for each in (first, second) if each is not _NULL), *args]
        split = len(args) - len(names)
        return self._interpreter.call(callee, args[:split], dict(zip(names, args[split:])))

    def first_argument(self) -> Any:
        """The one that `super()` finds."""
        name = self._code.co_varnames[0] if self._code.co_argcount else ""
        return self._cells.get(name) or self._variables.get(name, UNKNOWN)

    def _slice(self, parts: list[Any]) -> Any:
        return self._interpreter.call(self._interpreter.constant(slice), parts, {})

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() if self._stack else UNKNOWN for _ in range(count)][::-1]

    def _forget_stack(self) -> None:
        self._interpreter.escape(*self._stack)
        self._stack.clear()


def _is_cell(value: Any) -> bool:
    return isinstance(value, Known) and type(value.value) is CellType
