"""The analysis of what a formula reads: what operators and calls do to the abstract values, and what follows from it.

A captured array or float that only ever meets traced values is *direct*. The trace does not depend on its value, so the
guards need only fetch it, and it becomes an input.
"""

import builtins
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import CO_VARARGS
from operator import contains, getitem
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from actkit.ir import types
from actkit.ir.types import DType
from actkit.trace.captured import trusted
from actkit.trace.captured.bytecode import SHOWN, TRACED, UNKNOWN, Known, Open, Text
from actkit.trace.captured.guards import NOTHING
from actkit.trace.captured.objects import CONTAINERS, MAPPINGS, GuardBuilder, is_array, unguardable
from actkit.trace.captured.values import Captured, identity
from actkit.trace.context import FACTS
from actkit.trace.errors import Place
from actkit.trace.frames import Site
from actkit.trace.tracer import Tracer, xp

_NAMESPACE = object()  # that of a traced value, which is no library's own module
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_UNTRACED_RESULTS = {"shape", "ndim", "size", "result_type", "iscomplexobj", "finfo", "iinfo", "isdtype"}
_POWERS = ("**", "**=", "pow", "power", "float_power")  # they look at an exponent before it enters the graph
_PLAIN_METACLASSES = ("builtins", "abc", "enum", "numpy", "torch", "jax", "jaxlib", "nanobind")  # by their packages
_READING_METHODS = ("get", "items", "keys", "values", "index", "count", "copy")
_WRITING_METHODS = ("append", "extend", "add")  # they read nothing, so like `print` they change no value
_SHOWING = ("print", "warn", *trusted.LOGGING)


@dataclass(frozen=True)
class _BoundMethod:
    """A bound method of a traced value or of a known container."""

    name: str
    owner: Any


def reads_of(function: Any, arguments: Sequence[tuple[str | None, Any]]) -> "Reads":
    """Each argument has its keyword or None, and then its value if it is static, or else TRACED or UNKNOWN."""
    found = Reads(function, arguments, follows_errors=False)
    return Reads(function, arguments, follows_errors=True) if found.catches_errors else found


class Reads(GuardBuilder):
    def __init__(self, function: Any, arguments: Sequence[tuple[str | None, Any]], follows_errors: bool) -> None:
        super().__init__()
        self.follows_errors = follows_errors
        self.cause: tuple[str, Place | None] | None = None  # if the formula is open
        self._direct: dict[Known, None] = {}
        self._in_place: dict[Hashable, Known] = {}
        self._results: dict[Any, Any] = {}
        self._recursive: set[Any] = set()
        values = [x if x is TRACED or x is UNKNOWN else self.argument(x, at) for at, (_, x) in enumerate(arguments)]
        args = [value for (name, _), value in zip(arguments, values) if name is None]
        keywords = {name: value for (name, _), value in zip(arguments, values) if name is not None}
        with self._open_on_error():
            self.escape(self.call(self.constant(function), args, keywords))
            self.follow_attributes()

    @contextmanager
    def _open_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever is too deep or too odd to be followed is still right if it is open
            what = str(error) if isinstance(error, Open) else f"cannot be checked ({error!r})"
            self.cause = self.cause or (what, self.place)
        finally:
            self.frames.clear()  # they refer to this object, and the cycle would keep the user's objects alive

    # Before and after the trace

    def arrays_in_place(self, widest_integer: DType | None) -> Mapping[Hashable, Known]:
        """The direct arrays, by their identities. The contents of all others are guarded; given None, those of all."""
        direct = [each for each in self._direct if is_array(each.value) and each not in self.escaped and not self.cause]
        for known in direct:
            # A trace finds its inputs by their memory, so no other path may lead there.
            others = [each.value for each in self.escaped if isinstance(each.value, np.ndarray)]
            others += [x.value for x in direct if x is not known and identity(x.value) == identity(known.value)]
            is_shared = isinstance(known.value, np.ndarray) and any(np.may_share_memory(known.value, x) for x in others)
            type = types.name_of(known.value.dtype)
            is_held = widest_integer and (type not in types.INTEGERS or types.BY_NAME[type].bits <= widest_integer.bits)
            if is_held and not is_shared and not self.has_operators:
                self._in_place[identity(known.value)] = known
        with self._open_on_error():
            self.escape(*(each for each in direct if identity(each.value) not in self._in_place))
        return {} if self.cause else self._in_place

    def showing(self) -> set[Site]:
        return {site for site, only_shows in self.only_shows.items() if only_shows and not self.cause}

    def guard_fact(self, widest_integer: DType, key: Hashable, fact: Any) -> None:
        """The trace is about to depend on this fact about an array that it reads in place."""
        with self._open_on_error():
            self.fetch(self._in_place[key], FACTS[fact], widest_integer)

    def complete(self, captured: Captured) -> dict[int, int]:
        """Add the guards that the trace calls for. Gives the positions of the direct floats, by their ids."""
        with self._open_on_error():
            for key, known in self._in_place.items():
                if key not in captured.arrays:  # its branch was not taken, or it has been used in some other way
                    self.escape(known)
        changing, positions = {*map(id, captured.changing)} - {*map(id, captured.constants)}, {}
        for known in self._direct:
            is_float = isinstance(known.value, float | np.floating) and self.occurrences[id(known.value)] == 1
            is_free = is_float and known not in self.escaped and not self.has_operators and id(known.value) in changing
            if is_free and known.position is not None:
                positions[id(known.value)] = known.position
                self.guards[~known.position] = self.guards[~known.position]._replace(same=NOTHING, test=None)
        return positions

    def copied_arrays(self) -> list[Any]:
        """The arrays whose contents the guards hold a copy of."""
        arrays = [each.value for each in self.escaped if is_array(each.value)]
        return [x.base if type(getattr(x, "base", None)) is np.ndarray else x for x in arrays]

    # The operations of the interpreter

    def escape(self, *values: Any) -> object:
        return super().escape(*(each.owner if type(each) is _BoundMethod else each for each in values))

    def global_(self, globals: dict[str, Any], name: str) -> Any:
        for namespace in (globals, vars(builtins)):
            if namespace is not globals and trusted.pure_name(namespace.get(name)):
                return self.constant(namespace[name])
            if self.has(known := self.constant(namespace), name):
                return self.fetch(known, getitem, name)
        return UNKNOWN

    def attribute(self, owner: Any, name: str, default: Any = UNKNOWN) -> Any:
        if name in ("__getattribute__", "__getattr__"):
            raise Open("finds an attribute by a computed name")
        if owner is UNKNOWN:
            self.names.add(name)
        if type(owner) is Text and name == "__name__":  # of `type(x)`
            return owner
        if owner is _NAMESPACE or (name == "format" and _is_string(owner)):
            return _BoundMethod(name, owner)
        if owner is TRACED:
            return _BoundMethod(name, TRACED) if callable(vars(Tracer).get(name)) else UNKNOWN
        if type(owner) is not Known or trusted.is_immutable(owner.value) or trusted.pure_name(owner.value):
            return self.escape(owner)
        value = owner.value
        if is_array(value):
            if name in ("base", "ctypes", "__array_namespace__"):
                raise Open(f"reads an array's .{name}")
            is_path = name in ("shape", "ndim", "size") or (name in ("T", "dtype") and isinstance(value, np.ndarray))
            return self.fetch(owner, getattr, name) if is_path else self.escape(owner)
        if type(value).__module__ == "logging" and name in trusted.LOGGING:
            return _BoundMethod(name, owner)
        if type(value) in CONTAINERS:
            if name not in (*_READING_METHODS, *_WRITING_METHODS):
                raise Open(f"changes a {type(value).__name__} that outlives the call")
            return _BoundMethod(name, owner)
        return self.attribute_of(owner, name, default)

    def item(self, owner: Any, key: Any) -> Any:
        index = self._immutable(key)
        if owner is TRACED or index is NOTHING:
            self.escape(owner, key)
            return TRACED if owner is TRACED else UNKNOWN
        if type(owner) is tuple and type(index) is int and -len(owner) <= index < len(owner):
            return owner[index]
        value = owner.value if type(owner) is Known else None
        is_basic = all(type(x) in (int, slice) or x is None or x is ... for x in _as_tuple(index))
        if type(value) in MAPPINGS:
            return self._look_up(owner, index, NOTHING)
        if type(value) in (list, tuple) or (isinstance(value, np.ndarray) and is_array(value) and is_basic):
            try:
                value[index]  # type: ignore[index]
            except (LookupError, TypeError):
                return self.escape(owner)
            return self.fetch(owner, getitem, index)
        return self.escape(owner)

    def _look_up(self, mapping: Known, key: Any, default: Any) -> Any:
        if type(key) is slice or (default is NOTHING and key not in mapping.value):
            return self.escape(mapping)
        return self.fetch(mapping, getitem, key) if self.has(mapping, key) else default

    def _immutable(self, value: Any) -> Any:
        """The immutable object that a value is known to be, on which the trace then depends; or NOTHING."""
        if type(value) is tuple:
            parts = tuple(map(self._immutable, value))
            return NOTHING if any(part is NOTHING for part in parts) else parts
        if type(value) is not Known or not trusted.is_immutable(value.value):
            return NOTHING
        self.escape(value)
        return value.value

    def truth(self, value: Any) -> bool | None:
        if (immutable := self._immutable(value)) is not NOTHING:
            return bool(immutable)
        if type(value) is Known and type(value.value) in CONTAINERS:
            return bool(self.length(value))
        self.escape(value)
        return None

    def operator(self, symbol: str, a: Any, b: Any) -> Any:
        known = [each.value for each in (a, b) if type(each) is Known]
        if symbol == "in":
            is_plain = type(b) is Known and (type(b.value) in MAPPINGS or trusted.is_immutable(b.value))
            key = self._immutable(a) if is_plain else NOTHING
            return self.escape(a, b) if key is NOTHING else self.fetch(b, contains, key)
        if symbol == "is":
            if len(known) == 1 and isinstance(known[0], float | np.ndarray):  # the other may stand in for this one
                self.library_calls.add("is")
            if known and (a is TRACED or b is TRACED):
                return self.constant(False)
            if len(known) == 2 and any(each is None for each in known):
                return self.constant(known[0] is known[1])
            if len(known) == 2 and not any(map(trusted.is_immutable, known)):
                return self.constant(self.are_same(a, b))
        are_texts = all(type(each) is Text or _is_string(each) for each in (a, b))
        if (symbol in ("+", "+=") and are_texts) or (symbol == "%" and _is_string(a)):
            return self.text_of(a, b)
        is_in_place = symbol.endswith("=") and symbol not in _COMPARISONS
        if is_in_place and type(a) is Known and not trusted.is_immutable(a.value):
            raise Open("changes an object that outlives the call")
        if symbol != "is" and (a is TRACED or b is TRACED):
            other = b if a is TRACED else a
            self._traced_operation(symbol, [a, b])
            is_number = other is TRACED or (known and not isinstance(known[0], str | None))
            return TRACED if is_number or symbol not in ("==", "!=") else UNKNOWN
        if symbol == "|" and len(known) == 2 and all(isinstance(each, type) for each in known):
            return a, b  # for `isinstance`
        self.escape(a, b)
        if len(known) == 2 and all(type(each) in (bool, int, float, str) for each in known):
            if symbol in ("==", "!=") or (symbol in _COMPARISONS and str not in map(type, known)):
                return self.constant(getattr(operator, _COMPARISONS[symbol])(*known))
            if symbol == "is" and bool in map(type, known):
                return self.constant(known[0] is known[1])
        return UNKNOWN

    def _traced_operation(self, name: str, operands: Sequence[Any]) -> object:
        """Note the operands of an operation that takes them into the graph as they are. Its result is TRACED."""
        for each in operands:
            value = each.value if type(each) is Known and (each.position or 0) < 0 else None
            # NumPy makes an array of its own scalar, if that is on the left of an operator.
            is_float = type(value) is float or (isinstance(value, np.floating) and operands[0] is TRACED)
            if is_array(value) or (is_float and name not in _POWERS):
                self._direct[each] = None
            else:
                self.escape(each)
        return TRACED

    # Calls

    def call(self, callee: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if type(callee) is Known:
            return self.invoke(callee, args, keywords, False)
        if type(callee) is not _BoundMethod:
            return self.escape(callee, *args, *keywords.values())
        if callee.owner is _NAMESPACE:
            return self._pure(callee.name, args, keywords)
        if _is_string(callee.owner):
            return self.text_of(callee.owner, *args, *keywords.values())
        if callee.name in _SHOWING:
            return self._show(callee.name, args, keywords)
        if callee.name in _WRITING_METHODS:
            self.library_calls.add("append")  # it stands for every such side effect
            return self.escape(*args)
        is_look_up = callee.name == "get" and args and type(callee.owner.value) in MAPPINGS
        if is_look_up and (key := self._immutable(args[0])) is not NOTHING:
            return self._look_up(callee.owner, key, [*args, self.constant(None)][1])
        return self._pure(callee.name, [callee.owner, *args], keywords)

    def invoke(self, callee: Known, args: Sequence[Any], keywords: Mapping[str, Any], has_more: bool) -> Any:
        value, kind = callee.value, type(callee.value)
        definition = vars(value).get("_definition") if trusted.is_wrapper(value) else None
        if definition and definition.built_in:
            return self._built_in(definition, args, keywords)
        if name := trusted.pure_name(value):
            self.library_calls.add(name)
            if name in _SHOWING and not has_more:
                return self._show(name, args, keywords)
            if not keywords and not has_more and (result := self._introspection(name, args)) is not NOTHING:
                return result
            self.escape(callee)
            return self._pure(name, args, keywords)
        seed = self._immutable((*args, *keywords.values())) if trusted.makes_generator(value) else NOTHING
        if seed not in (NOTHING, (), (None,)):
            return UNKNOWN
        if kind is FunctionType and not trusted.is_library_code(value.__globals__):
            return self._function(callee, args, keywords, has_more)
        if kind is MethodType:
            args = [self.read_only(callee, "__self__"), *args]
            return self.invoke(self.read_only(callee, "__func__"), args, keywords, has_more)
        if kind is partial or (issubclass(kind, partial) and trusted.package_of(kind) == "actkit"):
            first, named = self.read_only(callee, "args"), self.read_only(callee, "keywords")
            args = [*(self.fetch(first, getitem, at) for at in range(self.length(first))), *args]
            keywords = {**{key: self.fetch(named, getitem, key) for key in self.keys(named)}, **keywords}
            return self.invoke(self.read_only(callee, "func"), args, keywords, has_more)
        if trusted.is_wrapper(value):
            return self._wrapper(callee, definition is not None, args, keywords, has_more)
        if issubclass(kind, type):
            return self.escape(callee, *args, *keywords.values())
        if trusted.python_bases(kind) is not None and type(getattr(kind, "__call__", None)) is FunctionType:  # noqa: B004
            method = self.attribute_of(callee, "__call__")
            if type(method) is Known and "__call__" not in getattr(value, "__dict__", ()):
                return self.invoke(method, args, keywords, has_more)
        raise unguardable(value)

    def _show(self, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """A file may keep the text, and a warning may be raised as an error, and caught."""
        self.library_calls.add(name)
        if "file" in keywords or (name == "warn" and self.follows_errors):
            self.names.update(["write", "flush"])
            return self.escape(*args, *keywords.values())
        self.text_of(*args, *keywords.values())
        return SHOWN

    def _introspection(self, name: str, args: Sequence[Any]) -> Any:
        """The result of a pure function that need not let all its arguments escape; else NOTHING."""
        first = args[0] if args else None
        value: Any = first.value if type(first) is Known else NOTHING
        match name, len(args):
            case "array_namespace", _ if any(each is TRACED for each in args):
                return _NAMESPACE
            case "array_namespace", _:  # it may be a real one, which has `random`
                return self.escape(self.constant(np), *args)
            case "isinstance", 2 if all(_is_plain_class(each) for each in _as_tuple(args[1])):
                return UNKNOWN
            case "type", 1 if value is not NOTHING or first is TRACED:
                return self.text_of() if first is TRACED else self.constant(type(value))
            case "str" | "repr" | "format", _:
                return self.text_of(*args)
            case "len", 1 if type(value) in CONTAINERS or (is_array(value) and value.ndim):
                return self.constant(self.length(args[0]))
            case "slice", _ if (parts := self._immutable(tuple(args))) is not NOTHING and 1 <= len(args) <= 3:
                return self.constant(slice(*parts))
            case "super", 0 | 2:
                return self.escape(self.frames[-1].first_argument(), *args[1:])
            case "getattr" | "hasattr", 2 | 3 if type(key := self._immutable(args[1])) is str:
                found = self.attribute(first, key, NOTHING)
                self.optional_names.update([key] if first is UNKNOWN else [])
                if name == "hasattr":
                    return self.constant(False) if found is NOTHING else UNKNOWN
                if found is NOTHING:
                    return [*args, UNKNOWN][2]
                return found if type(found) is Known else self.escape(found, *args[2:])
        return NOTHING

    def _pure(self, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        self.escape(*keywords.values())
        gives_tracer = name in vars(xp) and name not in _UNTRACED_RESULTS and name not in types.BY_NAME
        if not gives_tracer or not any(each is TRACED for each in args):
            return self.escape(*args)
        if name in ("where", "clip") or isinstance(vars(np).get(name), np.ufunc):
            return self._traced_operation(name, args)
        self.escape(*args)
        return TRACED

    def _built_in(self, definition: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """`definition` is the kernel's. A name that is not in its signature is a call keyword, such as `dtype`."""
        if not any(each is TRACED for each in args):
            return self.escape(*args, *keywords.values())
        for name, value in (*zip(definition.positional_names(len(args)), args), *keywords.items()):
            if name in definition.static or name in definition.requires or name not in definition.signature.parameters:
                self.escape(value)
            else:
                self._traced_operation("", [TRACED, value])
        return TRACED

    def _wrapper(
        self, callee: Known, is_kernel: bool, args: Sequence[Any], keywords: Mapping[str, Any], has_more: bool
    ) -> Any:
        """A kernel, a fused function, or the formula of a backward kernel, whose first arguments are cotangents."""
        skipped, wrapped = vars(callee.value).get("_cotangents", 0), self.read_only(callee, "__wrapped__")
        self.escape(*args[:skipped])
        if not is_kernel:
            return self.invoke(wrapped, args[skipped:], keywords, has_more)
        is_inlined = any(each is TRACED for each in (*args, *keywords.values()))

        def passed(value: Any) -> Any:
            """A kernel's formula gets a traced value in place of an array."""
            if type(value) is not Known or not is_array(value.value):
                return value
            return self._traced_operation("", [value]) if is_inlined else self.escape(value)

        named = {name: passed(value) for name, value in keywords.items()}
        self.escape(self.invoke(wrapped, [*map(passed, args)], named, has_more))
        return TRACED if is_inlined else UNKNOWN

    def _function(self, function: Known, args: Sequence[Any], keywords: Mapping[str, Any], has_more: bool) -> Any:
        code, globals = self.fetch(function, getattr, "__code__").value, self.read_only(function, "__globals__").value
        count, end = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
        variables = dict(zip(code.co_varnames[:count], args))
        for name, value in keywords.items():
            if name in code.co_varnames[code.co_posonlyargcount : end] and not has_more:
                variables[name] = value
            else:
                self.escape(value)
        if not self.frames:
            self._guard_defaults(function)
        for at, name in enumerate(code.co_varnames[:end]):
            if name not in variables:
                holder = self.fetch(function, getattr, "__defaults__" if at < count else "__kwdefaults__")
                key = at - count if at < count else name
                has_default = -len(holder.value or ()) <= at - count if at < count else name in (holder.value or ())
                default = self.fetch(holder, getitem, key) if has_default else UNKNOWN
                variables[name] = self.escape(default) if has_more else default
        if code.co_flags & CO_VARARGS:
            rest = tuple(args[count:])
            variables[code.co_varnames[end]] = self.escape(rest) if has_more else rest
        for at, name in enumerate(code.co_freevars):
            cells = self.read_only(function, "__closure__")
            is_constant = cells.position is None
            variables[name] = self.constant(cells.value[at]) if is_constant else self.fetch(cells, getitem, at)

        if (key := (function, *variables.items())) in self._results:
            if self._results[key] is NOTHING:
                self._recursive.add(key)
            return UNKNOWN if self._results[key] is NOTHING else self._results[key]
        self._results[key] = NOTHING
        result = self.run(code, variables, globals)
        self._results[key] = self.escape(result) if key in self._recursive else result
        return self._results[key]

    def _guard_defaults(self, function: Known) -> None:
        """The call has already put the outermost function's defaults among its arguments, so they count as read."""
        if positional := function.value.__defaults__:
            self.guard(function, getattr, "__defaults__", same=positional)
        for name, value in (function.value.__kwdefaults__ or {}).items():
            self.guard(self.fetch(function, getattr, "__kwdefaults__"), getitem, name, same=value)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def _is_string(value: Any) -> bool:
    return type(value) is Known and type(value.value) is str


def _is_plain_class(value: Any) -> bool:
    """Whether `isinstance` needs only the type of its first argument."""
    kind = type(value.value) if type(value) is Known else None
    return kind is not None and issubclass(kind, type) and trusted.package_of(kind) in _PLAIN_METACLASSES
