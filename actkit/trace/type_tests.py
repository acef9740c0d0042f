"""Find the type tests in running code, so that a tracer can answer them, or they can be refused.

`isinstance` and `match` read `__class__`, which a tracer overrides. `type`, `hasattr` and array-api-compat's
`is_numpy_array` cannot be overridden, so a hook looks at the bytecode and the variables of each function that runs.
"""

import dis
import gc
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType, ModuleType
from typing import Any

from actkit.ir import types
from actkit.trace import array_classes
from actkit.trace.errors import NOT_THE_USER, Place, TraceError, misuse, package_of

_LIBRARIES = frozenset({*NOT_THE_USER, "torch", "jax", *sys.stdlib_module_names})
_FORMATTING = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")
_DEEPEST = 4  # how many references may lie between a variable and a tracer that an expression takes out of it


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
    return [*frame.f_code.co_positions()][frame.f_lasti // 2] in [each.positions for each in tests]


def shown_dtype(name: str, kind: type, ndim: int, frame: FrameType) -> Any:
    """The `dtype` that this frame sees on an array of this class. It is the library's own where no other would do."""
    is_in_numpy = name not in types.OF_ML_DTYPES or "ml_dtypes" in sys.modules
    if not is_users(frame) or (own := array_classes.own_dtype(kind, ndim, name)) is None:
        return types.numpy_dtype(name) if is_in_numpy else str(name)
    code = _instructions(frame.f_code)
    at = sum(each.offset <= frame.f_lasti for each in code) - 1
    is_whole = code[at + 1].opname not in ("LOAD_ATTR", "LOAD_METHOD")  # and not as in `x.dtype.type is np.float32`
    needs_identity = is_whole and any(each.opname == "IS_OP" and _is_within(code[at], each) for each in code)
    if array_classes.is_from(kind, "torch"):  # whose compiled code takes nothing in place of its own class
        calls = [call for each in ("finfo", "iinfo") for call in _calls(frame, getattr(sys.modules["torch"], each))]
        needs_identity |= is_whole and any(start < at < end for start, end in calls)
    return _EitherDType(types.numpy_dtype(name), own) if is_in_numpy and not needs_identity else own


@contextmanager
def explaining_dtype() -> Iterator[None]:
    """Say what to write if compiled code refuses a traced value's `dtype`. Its own message names only the class."""
    try:
        yield
    except TypeError as error:
        if isinstance(error, TraceError) or _EitherDType.__name__ not in str(error):
            raise
        remedy = "write torch.finfo(x.dtype) in one expression; np.finfo and .astype take it from a variable too"
        raise misuse("this function does not take the .dtype of a traced value", remedy) from error


class _EitherDType:
    """NumPy's dtype, which also equals that of the array's own library, so `x.dtype == torch.float16` can be true."""

    def __init__(self, dtype: Any, own: Any) -> None:
        self.dtype, self._own = dtype, own  # NumPy takes any object that has a `dtype` for that type

    __class__ = property(lambda self: type(self.dtype))

    def __getattr__(self, name: str) -> Any:
        is_numpys = name.startswith("_") or hasattr(self.dtype, name)
        return getattr(self.dtype if is_numpys else self._own, name)

    def __eq__(self, other: object) -> bool:
        is_own = array_classes.is_from(type(other), "torch", "polars")
        return bool(self._own == other if is_own else self.dtype == other)

    def __hash__(self) -> int:
        return hash(self._own)

    def __repr__(self) -> str:
        return str(self.dtype)


def may_see_stand_in(function: str) -> bool:
    """Whether the library function of this name is one that `refusing_wrong_answers` watches for."""
    return function in ("type", "hasattr") or (function.startswith("is_") and function.endswith("_array"))


@contextmanager
def refusing_wrong_answers(tracer_class: Any) -> Iterator[None]:
    """Raise after the block if it ran a type test that a tracer cannot answer, such as `type(x)`."""
    errors: list[TraceError] = []  # The hook does not raise them itself, since the formula could catch them.

    def watch(frame: FrameType, event: str, _: Any) -> Any:
        if event in ("call", "return") and not errors and package_of(frame) != "actkit":
            errors.extend(_wrong_answers(frame, event, tracer_class))
        return watch  # the trace hook reports a return only to the function that its call event gave

    # Debuggers and coverage use the trace hook, so that is borrowed only from under a profiler, whose own hook could
    # not be put back if it is written in C.
    install: Callable[[Any], None] = sys.settrace if sys.getprofile() else sys.setprofile
    previous = sys.gettrace() if sys.getprofile() else None
    install(watch)
    try:
        yield
    finally:
        install(previous)
        if errors:  # it is also the cause of whatever the wrong branch has raised
            raise errors.pop(0)


def _wrong_answers(frame: FrameType, event: str, tracer_class: Any) -> Iterator[TraceError]:
    if package_of(frame) == "array_api_compat" and may_see_stand_in(name := frame.f_code.co_name):
        caller, library = frame.f_back, name.split("_")[-2]
        x: Any = frame.f_locals.get("x")
        is_traced = issubclass(type(x), tracer_class)
        if caller and is_users(caller) and is_traced and array_classes.is_from(x.true_class(), library):
            yield _error(f"{name} would not recognise a stand-in", "x", caller, caller.f_lineno)
    if not is_users(frame):
        return
    code = _instructions(frame.f_code)
    messages = [code[end] for _, end in _calls(frame, print)] + [x for x in code if x.opname == "RAISE_VARARGS"]
    for start, end in _calls(frame, type):
        use = next(each for each in code[end + 1 :] if each.opname != "LOAD_ATTR")
        is_shown = use.opname in _FORMATTING or any(_is_within(code[start], each) for each in messages)
        if is_shown or any(end == other for _, other in _calls(frame, isinstance)):  # as in isinstance(x, type)
            continue
        is_called = _start(code[start]) == _start(code[end])  # and not passed on, as in map(type, arrays)
        arguments = range(start + 1, end) if is_called else [at for at in range(end) if _is_within(code[at], code[end])]
        for name, _ in _tracers_in(frame, event, arguments, tracer_class):
            yield _error("type() would give the class of a stand-in", name, frame, _start(code[start])[0])
    for start, end in _calls(frame, hasattr):
        last = max(at for at in range(end) if code[at].opname != "PRECALL")
        if code[last].opname == "LOAD_CONST" and type(attribute := code[last].argval) is str:
            for name, x in _tracers_in(frame, event, range(start + 1, last), tracer_class):
                if hasattr(x, attribute) != hasattr(array_classes.as_tested(x.true_class()), attribute):
                    what = f"hasattr({name}, {attribute!r}) would answer for a stand-in"
                    yield _error(what, name, frame, _start(code[start])[0])


def _tracers_in(frame: FrameType, event: str, indices: Sequence[int], tracer_class: Any) -> Iterator[tuple[str, Any]]:
    """The tracers that the expression with these instructions may give or compute with, and their names.

    The hook sees a function only as it starts and as it returns. A name that it assigns first is read as it returns.
    """
    code = _instructions(frame.f_code)
    expression = [code[at] for at in indices if code[at].opname not in ("PRECALL", "PUSH_NULL")]
    if not expression or (expression[-1].opname == "LOAD_ATTR" and expression[-1].argval in ("dtype", "ndim", "shape")):
        return
    stores = [each for each in code[: indices[0]] if each.opname.startswith("STORE")]
    assigned = {name for each in stores for name in [name for _, name in variable_accesses(each)] or [each.argval]}
    for at, each in enumerate(expression):
        attributes = [x.argval for x in takewhile(lambda x: x.opname == "LOAD_ATTR", expression[at + 1 :])]
        for name, value in _loaded(frame, each):
            if assigned.isdisjoint([name, *attributes]) == (event == "return") or {"dtype", "ndim"} & {*attributes}:
                continue
            is_result = len(expression) == 1 + len(attributes)
            for attribute in attributes if type(value) is not tracer_class else ():
                found = inspect.getattr_static(value, attribute, property())
                if hasattr(type(found), "__get__"):  # it is computed, so it may be any part of the object
                    is_result = False
                    break
                value = found
            for x in _tracers_under(value, tracer_class, 0 if is_result else _DEEPEST):
                yield ".".join([name, *attributes]), x


def _tracers_under(value: Any, tracer_class: Any, depth: int) -> Iterator[Any]:
    kind = type(value)
    if issubclass(kind, tracer_class):
        yield value
    elif depth and not issubclass(kind, type | ModuleType) and not (kind is dict and "__builtins__" in value):
        for part in filter(gc.is_tracked, gc.get_referents(value)):
            yield from _tracers_under(part, tracer_class, depth - 1)


def _error(what: str, variable: str, frame: FrameType, line: int) -> TraceError:
    place = Place(frame.f_code.co_filename, line, frame.f_code.co_name, frame.f_globals)
    return misuse(what, f"write isinstance({variable}, ...), or np.ndim({variable}) > 0", place)


def _calls(frame: FrameType, function: Callable[..., Any]) -> Iterator[tuple[int, int]]:
    """Where a function is loaded, under any name, and called: by the first call whose text starts no later."""
    code, loads = _instructions(frame.f_code), list[int]()
    for at, each in enumerate(code):
        is_of_module = each.argval == function.__name__ and code[at - 1].argval == function.__module__
        if is_of_module or any(value is function for _, value in _loaded(frame, each)):
            loads.append(at)
        elif each.opname.startswith("CALL") and loads and _start(each) <= _start(code[loads[-1]]):
            yield loads.pop(), at


def _loaded(frame: FrameType, instruction: dis.Instruction) -> list[tuple[str, Any]]:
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


@lru_cache(64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [*dis.get_instructions(code)]


def _start(instruction: dis.Instruction) -> tuple[int, int]:
    """The line and the column where the text of its expression starts."""
    line, _, column, _ = instruction.positions or dis.Positions()
    return line or 0, column or 0


def _is_within(inner: dis.Instruction, outer: dis.Instruction) -> bool:
    _, end_line, _, end_column = outer.positions or dis.Positions()
    return _start(outer) <= _start(inner) <= (end_line or 0, end_column or 0)
