"""An abstract interpreter of bytecode, which finds where the values that a function captures can go.

It runs none of the code. A variable or a stack entry is `TRACED`, a `Known` object, a tuple of such, or `UNKNOWN`.
Branches are merged, except where a known value decides them. A known object *escapes* when the interpreter loses
track of it, so every unknown value is made of escaped objects and of fresh ones. reads.py says what follows from that.

An instruction that is not modelled lets the whole stack escape, and one that names a variable makes the formula open.
A new version of Python can therefore cost speed, but cannot hide a read.
"""

import dis
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from itertools import pairwise
from types import CellType, CodeType
from typing import Any, NamedTuple

from actkit.trace.errors import Place

MOST_INSTRUCTIONS = 20_000  # some tens of milliseconds

TRACED, UNKNOWN, _NULL = object(), object(), object()

_IGNORED = {"RESUME", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "PRECALL", "MAKE_CELL", "COPY_FREE_VARS"}
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_ONE_RESULT = ("BUILD_", "UNARY_", "FORMAT_", "CONVERT_VALUE", "CONTAINS_OP", "BINARY_SLICE", "GET_ITER", "MAKE_FUNC")


@dataclass(eq=False, repr=False)
class Known:
    value: Any
    position: int | None = None  # as in guards.py; None for a constant


class Open(Exception):
    """The formula may depend on something that no guard can check. The message completes "this line ..."."""

    place: Place | None = None


class _Code(NamedTuple):
    instructions: list[dis.Instruction]
    indices: dict[int, int]  # by offset
    handlers: dict[int, int]  # for an instruction's index, that of its exception handler
    assigned: frozenset[str]  # the cell variables that it or a nested function assigns
    returning: set[int]  # the instructions from which it may return; from the others it can only raise
    catches: bool  # it has an `except` or a `finally`


@lru_cache(maxsize=256)
def _decoded(code: CodeType) -> _Code:
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    indices = {each.offset: at for at, each in enumerate(instructions)}
    handlers = {
        indices[offset]: indices[entry.target]
        for entry in bytecode.exception_entries
        for offset in range(entry.start, entry.end, 2)
        if offset in indices
    }
    own = frozenset(each.argval for each in instructions if each.opname in ("STORE_DEREF", "DELETE_DEREF"))
    nested = (_decoded(each).assigned for each in code.co_consts if isinstance(each, CodeType))
    ops = [each.opname for each in instructions]
    catches = any(op == "PUSH_EXC_INFO" and after != "WITH_EXCEPT_START" for op, after in pairwise(ops))

    returning, count = {at for at, op in enumerate(ops) if op.startswith(("RETURN_", "YIELD_"))}, -1
    while count < (count := len(returning)):
        for at, each in reversed([*enumerate(instructions)]):
            target = indices[each.argval] if each.opcode in dis.hasjrel else None
            following = None if each.opname in _ENDS | _ALWAYS_JUMPS else at + 1
            if not returning.isdisjoint((target, following, handlers.get(at))):
                returning.add(at)
    return _Code(instructions, indices, handlers, own.union(*nested), returning, catches)


class Interpreter(ABC):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self._budget = MOST_INSTRUCTIONS
        self._raising: list[_Frame] = []  # those with paths that can only raise, which have not been followed
        self._catches = False

    @abstractmethod
    def constant(self, value: Any) -> Known: ...
    @abstractmethod
    def escape(self, *values: Any) -> object:
        """Gives UNKNOWN."""

    @abstractmethod
    def global_(self, globals: dict[str, Any], name: str) -> Any: ...
    @abstractmethod
    def module(self, name: str) -> Any: ...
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
        self.frames.append(frame := _Frame(self, code, globals))
        result = frame.run(variables)
        self._raising += [frame] * bool(frame.postponed)
        self._catches |= _decoded(code).catches
        self.frames.pop()  # an exception leaves the frames, which say where it arose
        return self.escape(result) if code.co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR) else result

    def follow_raising(self) -> bool:
        """What goes into an error's message matters only if some code catches errors. True if there was any to do."""
        if is_needed := self._catches and bool(self._raising):
            self.frames.append(frame := self._raising.pop())
            frame.follow(frame.postponed)
            self.frames.pop()
        return is_needed

    def forget_frames(self) -> None:
        """They refer to this, and the cycle would keep the user's objects alive."""
        self.frames, self._raising = [], []

    def merged(self, a: Any, b: Any) -> Any:
        return a if a == b else self.escape(a, b)

    def spend(self) -> None:
        self._budget -= 1
        if self._budget < 0:
            raise Open("reaches more code or objects than can be checked")


class _Frame:
    """One run of a code object, to a fixed point. Below the stack that it holds lie only unknown values."""

    def __init__(self, interpreter: Interpreter, code: CodeType, globals: dict[str, Any]) -> None:
        self._interpreter, self._code, self._globals, self._decoded = interpreter, code, globals, _decoded(code)
        self._states: dict[int, tuple[dict[str, Any], list[Any]]] = {}
        self._waiting: set[int] = set()
        self._variables: dict[str, Any] = {}
        self._cells: dict[str, Any] = {}
        self._stack: list[Any] = []
        self._results: list[Any] = []
        self._line = code.co_firstlineno
        self.postponed: set[int] = set()

    @property
    def place(self) -> Place:
        return Place(self._code.co_filename, self._line, self._code.co_name, self._globals)

    def run(self, variables: Mapping[str, Any]) -> Any:
        code, assigned = self._code, self._decoded.assigned
        for name in (*code.co_cellvars, *code.co_freevars):
            value = variables.get(name, UNKNOWN)
            self._cells[name] = self._interpreter.escape(value) if name in assigned and not _is_cell(value) else value
        self._flow(0, {name: value for name, value in variables.items() if name not in self._cells}, [])
        self.follow()
        result = self._results[0] if self._results else UNKNOWN
        for other in self._results:
            result = self._interpreter.merged(result, other)
        return result

    def follow(self, raising: Iterable[int] = ()) -> None:
        instructions, indices, handlers, _, returning, _ = self._decoded
        self._waiting.update(raising)
        while self._waiting:
            self._waiting.remove(at := min(self._waiting))
            if at not in returning and not raising:
                self.postponed.add(at)
                continue
            self._interpreter.spend()
            each, (variables, stack) = instructions[at], self._states[at]
            self._variables, self._stack = dict(variables), list(stack)
            self._line = (each.positions and each.positions.lineno) or self._line
            if at in handlers:
                self._flow(handlers[at], variables, [])
            jumps: bool | None = False
            if each.opcode in dis.hasjrel:
                jumps = self._jumps(each)
            else:
                self._step(each, at)
            if jumps is not False:
                self._flow(indices[each.argval], self._variables, self._stack)
            if not jumps and each.opname not in _ENDS:
                self._flow(at + 1, self._variables, self._stack)

    def _flow(self, to: int, variables: Mapping[str, Any], stack: list[Any]) -> None:
        new = dict(variables), stack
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

    def _jumps(self, instruction: dis.Instruction) -> bool | None:
        """None if it may go either way."""
        op, interpreter = instruction.opname, self._interpreter
        if op in _ALWAYS_JUMPS:
            return True
        if not op.startswith("POP_JUMP_"):
            self._forget_stack()
            return None
        (value,) = self._pop(1)
        if op.endswith("NONE"):
            value = interpreter.operator("is", value, interpreter.constant(None))
        truth = interpreter.truth(value)
        return None if truth is None else truth == op.endswith(("IF_TRUE", "IF_NONE"))

    def _step(self, instruction: dis.Instruction, at: int) -> None:
        op, name, count = instruction.opname, instruction.argval, instruction.arg or 0
        interpreter, push = self._interpreter, self._stack.append
        match op:
            case _ if op in _IGNORED or op == "KW_NAMES":
                pass
            case "LOAD_CONST":
                push(self._constant(self._code.co_consts[count]))
            case "LOAD_SMALL_INT":
                push(interpreter.constant(count))
            case "RETURN_CONST":
                self._results.append(self._constant(self._code.co_consts[count]))
            case "RETURN_VALUE":
                self._results += self._pop(1)
            case _ if op.startswith(("LOAD_FAST", "STORE_FAST")):
                for is_load, each in _accesses(op, name):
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
            case "LOAD_CLOSURE":
                push(UNKNOWN)
            case "DELETE_FAST":
                self._variables.pop(name, None)
            case "LOAD_GLOBAL":
                self._stack += [_NULL] * (count & 1) + [interpreter.global_(self._globals, name)]
            case "LOAD_ATTR" | "LOAD_METHOD" | "LOAD_SUPER_ATTR":
                owner = self._pop(1)[0] if op != "LOAD_SUPER_ATTR" else self._super()
                is_method = op == "LOAD_METHOD" or (sys.version_info >= (3, 12) and count & 1)
                self._stack += [_NULL] * is_method + [interpreter.attribute(owner, name)]
            case "IMPORT_NAME":
                level, names = self._pop(2)
                if interpreter.truth(level) is not False:
                    raise Open("has a relative import")
                interpreter.module(name)
                push(interpreter.module(name if interpreter.truth(names) else name.partition(".")[0]))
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
            case "PUSH_NULL":
                push(_NULL)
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
            case "IS_OP":
                result = interpreter.operator("is", *self._pop(2))
                push(self._not(result) if count else result)
            case "TO_BOOL":
                push(self._not(self._not(*self._pop(1))))
            case "UNARY_NOT":
                push(self._not(*self._pop(1)))
            case "UNARY_NEGATIVE" | "UNARY_POSITIVE" | "UNARY_INVERT":
                (value,) = self._pop(1)
                push(value if value is TRACED else interpreter.escape(value))
            case "CALL" | "CALL_KW":
                push(self._call(count, self._pop(1)[0].value if op == "CALL_KW" else self._keyword_names(at)))
            case _ if instruction.opcode in _NAMING:
                raise Open("has code that cannot be checked")
            case _ if op.startswith(_ONE_RESULT):
                push(interpreter.escape(*self._pop(1 - dis.stack_effect(instruction.opcode, instruction.arg))))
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

    def _keyword_names(self, at: int) -> tuple[str, ...]:
        """Before Python 3.13, an instruction of their own precedes the call."""
        while (before := self._decoded.instructions[at := at - 1]).opname in ("PRECALL", "EXTENDED_ARG"):
            pass
        return self._code.co_consts[before.arg or 0] if before.opname == "KW_NAMES" else ()

    def _super(self) -> Any:
        callee, *args = self._pop(3)
        return self._interpreter.call(callee, args, {})

    def first_argument(self) -> Any:
        """The one that `super()` finds."""
        name = self._code.co_varnames[0] if self._code.co_argcount else ""
        return self._cells.get(name) or self._variables.get(name, UNKNOWN)

    def _slice(self, parts: list[Any]) -> Any:
        return self._interpreter.call(self._interpreter.constant(slice), parts, {})

    def _not(self, value: Any) -> Any:
        truth = self._interpreter.truth(value)
        return UNKNOWN if truth is None else self._interpreter.constant(not truth)

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() if self._stack else UNKNOWN for _ in range(count)][::-1]

    def _forget_stack(self) -> None:
        self._interpreter.escape(*self._stack)
        self._stack.clear()


def _is_cell(value: Any) -> bool:
    return isinstance(value, Known) and type(value.value) is CellType


def _accesses(op: str, names: str | tuple[str, str]) -> Iterator[tuple[bool, str]]:
    """Whether each is a load, and its variable. From Python 3.13 on, one instruction may make two."""
    kinds = [word == "LOAD" for word in op.split("_") if word in ("LOAD", "STORE")]
    return zip(kinds, names if isinstance(names, tuple) else [names], strict=True)
