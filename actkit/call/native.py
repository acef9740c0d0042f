"""A kernel's `__call__` as compiled code. Merely entering a Python method would take most of the time of `np.exp`.

    key = ...                                   as keys.py makes it
    entry = entries.get(key)                    or the latest entry, if the call plainly has its key
    values += fetch_all(entry.guards, values)   as guards.py does
    result = run_entry(entry, values)           as entries.py does

If there is no entry, or it declines the call, `on_miss` is given the call instead. The commonest kinds of
value are described here, and all others by `keys.describe`. A call on NumPy arrays and floats thus runs no Python
before its launch.

Every object that another thread could drop is held by a reference of the call's own. The borrowed ones belong to
the call's arguments, to tuples that are so held, or to two dicts that never lose an entry.
"""

import ctypes
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.backends.cpu.codegen.builder import DOUBLE, I32, I64, NULL, POINTER, Type, Value, i32, module_of
from actkit.backends.cpu.codegen.machine import host
from actkit.backends.cpu.codegen.vector import assign
from actkit.backends.cpu.runtime import abi
from actkit.backends.cpu.runtime.abi import ApiWriter, NativeFunction, immortal, symbols_for
from actkit.backends.cpu.runtime.jit import Code
from actkit.call.cache import Entry, Source, State
from actkit.call.conversion import to_float32
from actkit.call.keys import DETAILS_BY_TYPE, MOST_VALUES, SELF, describe
from actkit.support import vectorcall
from actkit.support.lock import LOCK
from actkit.trace.captured.guards import Guard

_EQUAL = 2  # Py_EQ
_fetch_all_at = ctypes.c_void_p()  # null until `compile_guard_checks` has run
_TYPES = bool, float, int, list, str, tuple, type, type(None), Exception, np.float32, np.float64, np.memmap, np.ndarray
_NUMBERS = "float", "int", "float64", "float32"
# The parameters by which `_latest` and `_look_up` are given a call.
_CALL = [Value(POINTER, name) for name in ("%state", "%context", "%names", "%values")]
_CALL += [Value(I64, "%positional"), Value(I64, "%count")]
_SYMBOLS = symbols_for(
    {
        **{str(each): each for each in (None, True, NotImplemented)},
        **{each.__name__: each for each in (*_TYPES, operator.is_, describe, to_float32)},
        **{f"{name}_dtype": np.dtype(name) for name in ("float32", "float64", "int64")},
        "asarray": np.asarray,
        "small_ints": tuple(range(MOST_VALUES)),
        "no_names": (),
        "forced": registry.forced,
        "DETAILS_BY_TYPE": DETAILS_BY_TYPE,
        "SELF": SELF,
    },
    {"generation": registry.generation, "fetch_all_at": _fetch_all_at},
)


def entry_point(state: State) -> Callable[..., Any]:
    with LOCK:
        function: Callable[..., Any] = _compiled().bound_to(state)
    return function


def vectorcall_address() -> int:
    """Of the same function, for an object whose `_state` is a `State`."""
    with LOCK:
        return _compiled().code.address("vectorcall")


@cache
def _compiled() -> NativeFunction:
    functions = _describe, _look_up, _latest, _apply, _run_entry, _call, _vectorcall
    code = Code("dispatcher", lambda: module_of(ApiWriter, *functions), host(), _SYMBOLS)
    return NativeFunction(code, "call", abi.POSITIONAL_AND_KEYWORDS)


@cache
def compile_guard_checks() -> None:
    """Until then an entry that has guards declines every call. No built-in has any, so it need not wait for this."""
    immortal(code := Code("guards", lambda: module_of(ApiWriter, _fetch_all), host(), _SYMBOLS))
    _fetch_all_at.value = code.address("fetch_all")


def _vectorcall(writer: ApiWriter) -> str:
    kernel, args, names = _pointers("kernel", "args", "names")
    state, flagged = writer.load(POINTER, writer.offset(kernel, vectorcall.STATE)), Value(I64, "%flagged")
    positional = writer.binary("and", flagged, (1 << 63) - 1)  # the top bit is a flag
    result = writer.call(POINTER, _function("call"), state, args, positional, names)
    return writer.function("vectorcall", [kernel, args, flagged, names], result)


def _call(writer: ApiWriter) -> str:
    """The keywords' values follow the positional ones in `args`. `names` is a tuple of their names, or null."""
    state, args, names = _pointers("state", "args", "names")
    positional, context_at = Value(I64, "%positional"), writer.stack_words(1)
    named = writer.size_of(writer.select(writer.is_null(names), writer.symbol("no_names"), names))
    count = writer.binary("add", positional, named)

    with writer.if_(writer.compare("icmp sle", count, MOST_VALUES)):
        values, owned = writer.stack_words(count), writer.stack_words(count)
        with writer.range(0, count, 1) as at:
            writer.store_word(writer.load_word(args, at), values, at)
            writer.store_word(NULL, owned, at)
        writer.api("PyContextVar_Get", writer.symbol("forced"), NULL, context_at)
        with writer.if_(writer.is_one_of(writer.load(POINTER, context_at), "None")):
            writer.api("Py_DecRef", writer.symbol("None"))
            generation = writer.load(I64, writer.symbol("generation"))
            writer.store(writer.api("PyLong_FromSsize_t", generation), context_at)
        call = state, (context := writer.load(POINTER, context_at)), names, values, positional, count
        found, result = writer.variable(writer.call(POINTER, _function("latest"), *call)), writer.variable(NULL)
        with writer.if_(writer.is_null(found.value), found, unlikely=True):
            found.set(writer.call(POINTER, _function("look_up"), *call, owned))
        writer.api("Py_DecRef", context)
        with writer.if_(writer.is_not_null(entry := found.value), result):
            guards = writer.item(entry, Entry._fields.index("guards"))
            fetched = writer.stack_words(writer.size_of(guards))
            passed = writer.variable(writer.compare("icmp eq", writer.size_of(guards), 0))
            with writer.if_(writer.compare("icmp ne", writer.size_of(guards), 0), passed):
                fetch_all = writer.load(POINTER, writer.symbol("fetch_all_at"))
                with writer.if_(writer.is_not_null(fetch_all), passed):
                    passed.set(writer.compare("icmp ne", writer.call(I64, fetch_all, guards, values, fetched), 0))
            with writer.if_(passed.value, result):
                result.set(writer.call(POINTER, _function("run_entry"), entry, values, fetched))
                writer.release_all(fetched, writer.size_of(guards))
            writer.api("Py_DecRef", entry)
        writer.release_all(owned, count)
        with writer.if_(writer.is_not_null(result.value)):
            writer.return_(result.value)
        with writer.if_(writer.is_not_null(writer.api("PyErr_Occurred"))):
            writer.return_(NULL)

    checked = writer.api("PyObject_Vectorcall", _field(writer, state, "on_miss"), args, positional, names)
    return writer.function("call", [state, args, positional, names], checked)


def _latest(writer: ApiWriter) -> str:
    """Gives a new reference to the latest entry if its key holds the very objects that this call's would; or null.

    Making a key, hashing it and comparing it would take a third of a small call.
    """
    state, context, names, values, positional, count = _CALL
    entry = writer.api("PySequence_GetItem", _field(writer, state, "latest"), 0)
    with writer.if_(writer.is_one_of(entry, "None"), unlikely=True):
        writer.api("Py_DecRef", entry)
        writer.return_(NULL)
    key, named = writer.item(entry, Entry._fields.index("key")), writer.binary("sub", count, positional)
    first_pair = writer.binary("add", named, 1)

    def require(a: Value, b: Value) -> None:
        with writer.if_(writer.compare("icmp ne", a, b), unlikely=True):
            writer.api("Py_DecRef", entry)
            writer.return_(NULL)

    require(writer.size_of(key), writer.binary("add", first_pair, writer.binary("mul", count, 2)))
    require(writer.item(key, 0), context)
    with writer.range(0, named, 1) as at:
        require(writer.item(key, writer.binary("add", at, 1)), writer.item(names, at))
    with writer.range(0, count, 1) as at:
        place = writer.binary("add", first_pair, writer.binary("mul", at, 2))
        value = writer.load_word(values, at, POINTER)
        kind, second = writer.type_of(value), writer.item(key, writer.binary("add", place, 1))
        is_any_number = writer.binary("and", writer.is_one_of(kind, *_NUMBERS), writer.is_one_of(second, "None"))
        items = writer.variables([kind, writer.select(is_any_number, second, value)])
        with writer.if_(writer.is_one_of(kind, "ndarray", "memmap"), *items):
            assign(items, _dtype_and_rank(writer, value))
        require(items[0].value, writer.item(key, place))
        require(items[1].value, second)
    return writer.function("latest", _CALL, entry, "internal")


def _look_up(writer: ApiWriter) -> str:
    """Gives a new reference to the entry, or null. It may replace `values`, and keeps those alive in `owned`."""
    (state, context, names, values, positional, count), (owned,) = _CALL, _pointers("owned")
    first_pair, key_at = writer.binary("add", writer.binary("sub", count, positional), 1), writer.stack_words(1)
    key = writer.api("PyTuple_New", writer.binary("add", first_pair, writer.binary("mul", count, 2)))
    with writer.if_(writer.is_null(key), unlikely=True):
        writer.return_(NULL)
    writer.fill(key, 0, writer.new_reference(context))

    with writer.range(0, count, 1) as at:
        name = writer.variable(writer.item(writer.symbol("small_ints"), at))
        with writer.if_(writer.compare("icmp sge", at, positional), name):
            name.set(writer.item(names, place := writer.binary("sub", at, positional)))
            writer.fill(key, writer.binary("add", place, 1), writer.new_reference(name.value))
        place = writer.binary("add", first_pair, writer.binary("mul", at, 2))
        where = name.value, key, place, writer.offset(values, at, 8), writer.offset(owned, at, 8)
        with writer.if_(writer.compare("icmp eq", writer.call(I64, _function("describe"), state, *where), 0)):
            writer.api("Py_DecRef", key)
            _forget_exception(writer)
            writer.return_(NULL)

    writer.store(key, key_at)
    entry = writer.call_python(_field(writer, state, "get_entry"), key_at)
    writer.api("Py_DecRef", key)
    with writer.if_(writer.binary("or", writer.is_null(entry), writer.is_one_of(entry, "None")), unlikely=True):
        writer.api("Py_DecRef", entry)
        _forget_exception(writer)
        writer.return_(NULL)
    writer.api("PyList_SetItem", _field(writer, state, "latest"), 0, writer.new_reference(entry))
    return writer.function("look_up", [*_CALL, owned], entry, "internal")


def _describe(writer: ApiWriter) -> str:
    """Puts a value's two items in the key from `place` on, and gives 1; or 0 if no entry can take it."""
    state, name, key, value_at, owned_at = _pointers("state", "name", "key", "value_at", "owned_at")
    place, pair = Value(I64, "%place"), writer.stack_words(2)
    value = writer.load(POINTER, value_at)
    kind, none = writer.type_of(value), writer.symbol("None")

    def described(first: Value, second: Value) -> None:
        writer.fill(key, place, writer.new_reference(first))
        writer.fill(key, writer.binary("add", place, 1), writer.new_reference(second))
        writer.return_(1)

    def keep(reference: Value) -> None:
        writer.store(reference, owned_at)
        with writer.if_(writer.is_null(reference), unlikely=True):
            writer.return_(0)

    with writer.if_(writer.is_one_of(kind, "ndarray", "memmap")):
        described(*_dtype_and_rank(writer, value))
    with writer.if_(writer.is_one_of(kind, "str", "bool", "NoneType")):
        described(kind, value)
    role = writer.api("PyDict_GetItem", roles := _field(writer, state, "roles"), name)
    has_role = writer.is_not_null(role)
    with writer.if_(writer.binary("and", has_role, writer.is_one_of(kind, "int", "type"))):
        described(kind, value)
    with writer.if_(writer.is_one_of(role, "SELF")):
        is_instance = writer.api("PyDict_GetItem", roles, kind)
        with writer.if_(writer.is_not_null(is_instance)):
            keep(number := writer.api("PyLong_FromVoidPtr", value))
            described(kind, number)
    with writer.if_(writer.is_null(role)):
        with writer.if_(writer.is_one_of(kind, *_NUMBERS)):
            described(kind, none)
        with writer.if_(writer.is_one_of(kind, "list", "tuple")):
            keep(items := writer.api("PySequence_Tuple", value))  # a copy, which no other thread can change
            with writer.if_(_holds_only_numbers(writer, items)):
                array = writer.call_python(writer.symbol("asarray"), owned_at)
                writer.api("Py_DecRef", items)
                keep(array)
                writer.store(array, value_at)
                described(writer.symbol("list"), _dtype(writer, array))
            writer.api("Py_DecRef", items)
            writer.store(NULL, owned_at)
        details = writer.api("PyDict_GetItem", writer.symbol("DETAILS_BY_TYPE"), kind)
        with writer.if_(writer.compare("icmp eq", details, none)):
            writer.return_(0)
        with writer.if_(writer.is_not_null(details)):
            keep(found := writer.call_python(details, value_at))
            described(kind, found)

    writer.store_word(value, pair, 0)
    writer.store_word(writer.select(has_role, role, none), pair, 1)
    keep(description := writer.call_python(writer.symbol("describe"), pair, 2))
    with writer.if_(writer.compare("icmp ne", description, none)):
        writer.store(writer.item(description, 2), value_at)
        described(writer.item(description, 0), writer.item(description, 1))
    return writer.function("describe", [state, name, key, place, value_at, owned_at], Value(I64, "0"), "internal")


def _fetch_all(writer: ApiWriter) -> str:
    """Fills `fetched` with new references and gives 1; or gives 0, and holds none, if a guard fails."""
    guards, values, fetched = _pointers("guards", "values", "fetched")
    pair, none = writer.stack_words(2), writer.symbol("None")
    with writer.range(0, writer.size_of(guards), 1) as at:
        guard = writer.item(guards, at)
        position, constant, fetch, key, same, kind, test = (writer.item(guard, n) for n in range(len(Guard._fields)))

        def fail_unless(condition: Value, at: Value = at) -> None:
            with writer.if_(writer.compare("icmp eq", writer.cast("zext", condition, I64), 0), unlikely=True):
                writer.release_all(fetched, writer.binary("add", at, 1))
                _forget_exception(writer)
                writer.return_(0)

        writer.store_word(_at_position(writer, position, constant, values, fetched), pair, 0)
        other = writer.select(writer.is_one_of(fetch, "is_"), key, none)
        writer.store_word(_at_position(writer, other, key, values, fetched), pair, 1)
        writer.store_word(found := writer.call_python(fetch, pair, 2), fetched, at)

        with writer.if_(writer.compare("icmp ne", found, same)):
            fail_unless(writer.is_not_null(found))
            holds = writer.variable(writer.compare("icmp eq", writer.type_of(found), kind))
            has_test = writer.binary("and", holds.value, writer.compare("icmp ne", test, none))
            with writer.if_(has_test, holds):
                sides = partial(_passes, writer, found, test, pair), partial(_has_metadata, writer, found, test)
                is_function = writer.compare("icmp ne", writer.type_of(test), writer.symbol("tuple"))
                holds.set(*writer.if_else(is_function, *sides))
            fail_unless(holds.value)
    return writer.function("fetch_all", [guards, values, fetched], Value(I64, "1"))


def _has_metadata(writer: ApiWriter, array: Value, pair: Value) -> list[Value]:
    ndim, dtype = _ndim(writer, array), writer.new_reference(_dtype(writer, array))
    answer = writer.api("PyObject_RichCompareBool", dtype, writer.item(pair, 0), i32(_EQUAL))
    is_equal = writer.compare("icmp eq", answer, i32(1))
    writer.api("Py_DecRef", dtype)
    has_rank = writer.compare("icmp eq", writer.api("PyLong_AsSsize_t", writer.item(pair, 1)), ndim)
    return [writer.binary("and", is_equal, has_rank)]


def _passes(writer: ApiWriter, value: Value, test: Value, argument_at: Value) -> list[Value]:
    writer.store(value, argument_at)
    answer = writer.call_python(test, argument_at)
    writer.api("Py_DecRef", answer)  # which ignores null; only its address is needed
    return [writer.is_one_of(answer, "True")]


def _at_position(writer: ApiWriter, position: Value, constant: Value, values: Value, fetched: Value) -> Value:
    """A borrowed reference to what a position stands for, or to the constant if the position is None."""
    found = writer.variable(constant)
    with writer.if_(writer.compare("icmp ne", position, writer.symbol("None")), found):
        index = writer.api("PyLong_AsSsize_t", position)
        is_fetched = writer.compare("icmp slt", index, 0)
        index = writer.select(is_fetched, writer.binary("xor", index, -1), index)
        found.set(writer.load_word(writer.select(is_fetched, fetched, values), index, POINTER))
    return found.value


def _run_entry(writer: ApiWriter) -> str:
    """Gives the result; or null, with no exception set if the call is to be checked in full."""
    entry, values, fetched = _pointers("cache_entry", "values", "fetched")
    argument, none = writer.stack_words(1), writer.symbol("None")
    sources, launches, wrap = (writer.item(entry, Entry._fields.index(name)) for name in Entry._fields[:3])
    count = writer.size_of(sources)
    operands, converted = writer.stack_words(count), writer.stack_words(count)

    with writer.range(0, count, 1) as at:
        source = writer.item(sources, at)
        position, constant, steps = (writer.item(source, n) for n in range(len(Source._fields)))
        operand_at = writer.offset(operands, at, 8)
        writer.store(_at_position(writer, position, constant, values, fetched), operand_at)
        writer.store_word(NULL, converted, at)
        with writer.range(0, writer.size_of(steps), 1) as step:
            operand = writer.call(POINTER, _function("apply"), writer.item(steps, step), operand_at)
            writer.api("Py_DecRef", writer.load_word(converted, at, POINTER))  # what the step before gave, or null
            with writer.if_(writer.is_null(operand), unlikely=True):
                writer.release_all(converted, at)
                _forget_exception(writer)
                writer.return_(NULL)
            writer.store(operand, operand_at)
            writer.store_word(operand, converted, at)

    with writer.range(0, writer.size_of(launches), 1) as at:
        result = writer.call_python(writer.item(launches, at), operands, count)
        with writer.if_(writer.compare("icmp ne", result, writer.symbol("NotImplemented"))):
            writer.release_all(converted, count)
            with writer.if_(writer.binary("or", writer.is_null(result), writer.compare("icmp eq", wrap, none))):
                writer.return_(result)
            writer.store(result, argument)
            wrapped = writer.call_python(wrap, argument)
            writer.api("Py_DecRef", result)
            writer.return_(wrapped)
        writer.api("Py_DecRef", result)
    writer.release_all(converted, count)
    return writer.function("run_entry", [entry, values, fetched], NULL, "internal")


def _apply(writer: ApiWriter) -> str:
    """Calls a step of a conversion. NumPy would take longer over `to_float32` than all the rest of a small call."""
    step, value_at = _pointers("step", "value_at")
    with writer.if_(writer.is_one_of(step, "to_float32")):
        dtype = _dtype(writer, array := writer.load(POINTER, value_at))  # it was made from a list, so it is contiguous
        is_flat = writer.compare("icmp eq", _ndim(writer, array), 1)
        for name, type, conversion in ("float64_dtype", DOUBLE, "fptrunc"), ("int64_dtype", I64, "sitofp"):
            with writer.if_(writer.binary("and", is_flat, writer.is_one_of(dtype, name))):
                shape = writer.load(POINTER, writer.offset(array, abi.ARRAY_SHAPE))
                kind = writer.symbol("ndarray"), writer.new_reference(writer.symbol("float32_dtype"))
                result = writer.api("PyArray_NewFromDescr", *kind, i32(1), shape, NULL, NULL, i32(0), NULL)
                with writer.if_(writer.is_not_null(result)):
                    source, target = (writer.load(POINTER, writer.offset(x, abi.ARRAY_DATA)) for x in (array, result))
                    with writer.range(0, writer.load(I64, shape), 1) as at:
                        item = writer.cast(conversion, writer.load_word(source, at, type), Type("float"))
                        writer.store(item, writer.offset(target, at, 4))
                writer.return_(result)
    return writer.function("apply", [step, value_at], writer.call_python(step, value_at), "internal")


def _holds_only_numbers(writer: ApiWriter, items: Value) -> Value:
    others = writer.variable(0)
    with writer.range(0, writer.size_of(items), 1, others) as at:
        is_number = writer.is_one_of(writer.type_of(writer.item(items, at)), "float", "int")
        others.set(writer.select(is_number, others.value, 1))
    return writer.compare("icmp eq", others.value, 0)


def _forget_exception(writer: ApiWriter) -> None:
    """The checks will raise it again if it matters. A KeyboardInterrupt or the like stays. There may be none."""
    matches = writer.api("PyErr_ExceptionMatches", writer.symbol("Exception"))
    with writer.if_(writer.compare("icmp ne", matches, i32(0))):
        writer.api("PyErr_Clear")


def _ndim(writer: ApiWriter, array: Value) -> Value:
    return writer.cast("sext", writer.load(I32, writer.offset(array, abi.ARRAY_NDIM)), I64)


def _dtype(writer: ApiWriter, array: Value) -> Value:
    return writer.load(POINTER, writer.offset(array, abi.ARRAY_DTYPE))


def _dtype_and_rank(writer: ApiWriter, array: Value) -> list[Value]:
    return [_dtype(writer, array), writer.item(writer.symbol("small_ints"), _ndim(writer, array))]


def _field(writer: ApiWriter, state: Value, name: str) -> Value:
    return writer.item(state, State._fields.index(name))


def _function(name: str) -> Value:
    return Value(POINTER, f"@{name}")


def _pointers(*names: str) -> list[Value]:
    return [Value(POINTER, f"%{name}") for name in names]
