"""Warnings about formulas that trace without complaint, but then do not do what the plain function does."""

import dis
import inspect
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from actkit.call.arguments import Argument, Definition
from actkit.graph.errors import NOT_THE_USER, Place, warn

_FROZEN_DRAW = (
    "a random number is drawn only once, while the kernel is traced, so every call reuses it; "
    "draw it outside the kernel and pass it as an argument"
)
# For each module's classes of generator, the method or attribute that gives its state.
_GENERATORS = {
    "numpy.random": {"Generator": "bit_generator", "RandomState": "get_state", "BitGenerator": "state"},
    "random": {"Random": "getstate"},
}
_MOST_FUNCTIONS_SEARCHED = 50  # a formula's helpers, without wandering through all of a library that it names
_NOT_FOUND = object()


@contextmanager
def watching_for_draws(definition: Definition, arguments: list[Argument]) -> Iterator[None]:
    """Warn if the state of a global generator, or of one that the formula names, changes within the block."""
    if definition.built_in:
        yield
        return
    search = _Search()
    search.visit(definition.function, {each.name: each.value for each in arguments if each.kind == "static"})
    watched = [*search.generators, *((generator, search.first_place) for generator in _global_generators())]
    states = [_state(generator) for generator, _ in watched]
    yield
    changed = (place for (generator, place), state in zip(watched, states) if _state(generator) != state)
    if place := next(changed, search.unseeded):
        warn(f"{definition.name}: {_FROZEN_DRAW}", place)


def _global_generators() -> list[Any]:
    return [sys.modules[name].random.__self__ for name in _GENERATORS if name in sys.modules]


def _state_source(value: Any) -> str | None:
    for module, classes in _GENERATORS.items():
        for name, source in classes.items():
            if issubclass(type(value), getattr(sys.modules.get(module), name, ())):
                return source
    return None


def _state(generator: Any) -> Any:
    state = getattr(generator, _state_source(generator) or "")
    if _state_source(state):
        return _state(state)
    try:
        return pickle.dumps(state() if callable(state) else state)
    except NotImplementedError:  # the operating system's generator has no state, and never repeats
        return object()


class _Search:
    """Finds the generators that a function's code names, as in `rng.normal()` or `self.rng.normal()`, with the lines.

    It follows the Python functions that are named too. It runs none of the user's code, not even a property.
    """

    def __init__(self) -> None:
        self.generators: list[tuple[Any, Place]] = []
        self.unseeded: Place | None = None  # where `default_rng()` is called with no seed
        self.first_place: Place | None = None
        self._seen: set[FunctionType] = set()

    def visit(self, function: Any, known: Mapping[str, Any]) -> None:
        """`known` has the values of those of its parameters that are known."""
        while isinstance(function, partial):
            function, known = function.func, {**function.keywords, **known}
        instance = function.__self__ if isinstance(function, MethodType) else known.get("self", _NOT_FOUND)
        function = function.__func__ if isinstance(function, MethodType) else function
        function = inspect.getattr_static(function, "__wrapped__", function) if _is_ours(type(function)) else function
        if not isinstance(function, FunctionType):
            instance, function = function, inspect.getattr_static(type(function), "__call__", None)
        if not isinstance(function, FunctionType) or function in self._seen or _is_ours(function):
            return
        if len(self._seen) < _MOST_FUNCTIONS_SEARCHED:
            self._seen.add(function)
            code = function.__code__
            defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1])
            cells = zip(code.co_freevars, map(_contents, function.__closure__ or ()))
            names = {**dict(defaults), **(function.__kwdefaults__ or {}), **dict(cells), **known, "self": instance}
            self._read(code, names, function.__globals__)

    def _read(self, code: CodeType, names: Mapping[str, Any], globals: dict[str, Any]) -> None:
        self.first_place = self.first_place or Place(code.co_filename, code.co_firstlineno, code.co_name, globals)
        value: Any = _NOT_FOUND
        for instruction in dis.get_instructions(code):
            op, owner, line = instruction.opname, value, instruction.positions and instruction.positions.lineno
            place = Place(code.co_filename, line or code.co_firstlineno, code.co_name, globals)
            if op in ("PRECALL", "PUSH_NULL", "EXTENDED_ARG"):
                continue
            if (
                op == "CALL"
                and not instruction.arg
                and value is _attribute(sys.modules.get("numpy.random"), "default_rng")
            ):
                self.unseeded = self.unseeded or (place if value is not _NOT_FOUND else None)
            name = (
                instruction.argval[-1]
                if op.count("LOAD_FAST") > 1 or op.startswith("STORE_FAST_LOAD")
                else instruction.argval
            )
            if op in ("LOAD_ATTR", "LOAD_METHOD"):
                value = _attribute(owner, name)
            elif op == "LOAD_GLOBAL" or "LOAD_FAST" in op or op == "LOAD_DEREF":
                value = (globals if op == "LOAD_GLOBAL" else names).get(name, _NOT_FOUND)
            else:
                value = _NOT_FOUND
                if isinstance(name, CodeType):
                    self._read(name, names, globals)
                continue
            self._note(value, owner if op in ("LOAD_ATTR", "LOAD_METHOD") else _NOT_FOUND, place)

    def _note(self, value: Any, owner: Any, place: Place) -> None:
        is_bound = inspect.ismethod(value) or inspect.isbuiltin(value)
        if _state_source(generator := value.__self__ if is_bound else value):
            self.generators.append((generator, place))
        elif callable(value) and not isinstance(value, type):
            self.visit(value, {"self": owner})


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, ModuleType) and (owner.__name__, name) == ("numpy", "random"):
        return owner.random  # NumPy imports it on first use
    return _NOT_FOUND if owner is _NOT_FOUND else inspect.getattr_static(owner, name, _NOT_FOUND)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it has not been assigned yet
        return _NOT_FOUND


def _is_ours(value: Any) -> bool:
    return (value.__module__ or "").partition(".")[0] in NOT_THE_USER
