"""All that compiled code knows of CPython and NumPy: the offsets of a few fields, and some C functions.

`check` confirms the offsets when the backend loads, since a wrong one would corrupt memory. If one is wrong, NumPy
arrays take the array API path. Generated code names the C functions, and the loader finds them: see jit.py.
"""

import ctypes
from typing import Any

import numpy as np

from actkit.backends.cpu.codegen.builder import I32, I64, NULL, POINTER, VOID, Operand, Value, Writer
from actkit.backends.cpu.runtime.jit import Code

_HEADER = object.__basicsize__  # larger in a free-threaded build
TYPE = _HEADER - 8
TUPLE_SIZE, TUPLE_ITEMS = _HEADER, tuple.__basicsize__  # a dict has its size in the same place
BYTES_DATA = bytes.__basicsize__ - 1  # the size counts a closing zero
ARRAY_DATA, ARRAY_NDIM, ARRAY_SHAPE, ARRAY_STRIDES, _, ARRAY_DTYPE, ARRAY_FLAGS = range(_HEADER, _HEADER + 56, 8)
WRITEABLE = 0x400  # among the flags
NB_POWER, NB_ABSOLUTE = (5, 33), (8, 6)  # the position among a type's number methods, and the number in typeslots.h

POSITIONAL, POSITIONAL_AND_KEYWORDS = 0x80, 0x82  # METH_FASTCALL, alone and with METH_KEYWORDS
_PREFIX = "actkit."  # LLVM has one table of symbols for the whole process, which numba shares
_RESULT_TYPES = {
    **dict.fromkeys(("Py_IncRef", "Py_DecRef", "PyErr_Clear", "PyMem_RawFree"), VOID),
    **dict.fromkeys(("PyContextVar_Get", "PyList_SetItem", "PyErr_ExceptionMatches", "PyObject_RichCompareBool"), I32),
    **dict.fromkeys(("PyLong_AsSsize_t", "PyLong_AsUnsignedLongLongMask"), I64),
}


def check() -> None:
    def word(address: int) -> int:
        return ctypes.c_int64.from_address(address).value

    array = np.zeros((3, 5), np.int16)[::-1, 1:]
    frozen = np.broadcast_to(array, array.shape)
    at, pair, text = id(array), (array, frozen), b"8 bytes."
    # Each pointer is followed only once the fields around it have proved right.
    if not (
        [word(at + TYPE), word(at + ARRAY_DATA), word(at + ARRAY_DTYPE)]
        == [id(np.ndarray), array.ctypes.data, id(array.dtype)]
        and [word(id(pair) + field) for field in (TUPLE_SIZE, TUPLE_ITEMS, TUPLE_ITEMS + 8)] == [2, at, id(frozen)]
        and word(id(_RESULT_TYPES) + TUPLE_SIZE) == len(_RESULT_TYPES)
        and ctypes.string_at(id(text) + BYTES_DATA, len(text)) == text
        and ctypes.c_int32.from_address(at + ARRAY_NDIM).value == array.ndim
        and [word(id(each) + ARRAY_FLAGS) & WRITEABLE for each in (array, frozen)] == [WRITEABLE, 0]
        and tuple(word(word(at + field) + 8 * axis) for field in (ARRAY_SHAPE, ARRAY_STRIDES) for axis in (0, 1))
        == array.shape + array.strides
    ):
        raise RuntimeError("this Python or NumPy lays out its objects in a way that actkit does not know")


class ApiWriter(Writer):
    """Writes a function that works on Python objects."""

    def api(self, function: str, *args: Operand) -> Value:
        """Call a function of the C API. Its result is a pointer, unless `_RESULT_TYPES` says otherwise."""
        return self.call(_RESULT_TYPES.get(function, POINTER), function, *args)

    def api_object(self, name: str) -> Value:
        """A pointer to an object that the C API exports, such as `_Py_NoneStruct`."""
        self.others.setdefault(name, f"@{name} = external global i8")
        return Value(POINTER, f"@{name}")

    def symbol(self, name: str) -> Value:
        """One of the pointers that `symbols_for` has named."""
        return self.api_object(_PREFIX + name)

    def call_python(self, function: Value, arguments: Value, count: Operand = 1) -> Value:
        """Gives a new reference, or null. `arguments` points to an array of objects."""
        return self.api("PyObject_Vectorcall", function, arguments, count, NULL)

    def new_reference(self, value: Value) -> Value:
        self.api("Py_IncRef", value)
        return value

    def type_of(self, value: Value) -> Value:
        return self.load(POINTER, self.offset(value, TYPE))

    def size_of(self, items: Value) -> Value:
        """Of a tuple or a dict."""
        return self.load(I64, self.offset(items, TUPLE_SIZE))

    def item(self, items: Value, index: Operand) -> Value:
        """A borrowed reference to an item of a tuple."""
        return self.load_word(self.offset(items, TUPLE_ITEMS), index, POINTER)

    def fill(self, items: Value, index: Operand, reference: Value) -> None:
        """Give a reference to a new tuple."""
        self.store_word(reference, self.offset(items, TUPLE_ITEMS), index)

    def is_null(self, pointer: Value) -> Value:
        return self.compare("icmp eq", pointer, NULL)

    def is_not_null(self, pointer: Value) -> Value:
        return self.compare("icmp ne", pointer, NULL)

    def is_one_of(self, pointer: Value, *symbols: str) -> Value:
        found = self.compare("icmp eq", pointer, self.symbol(symbols[0]))
        return self.binary("or", found, self.is_one_of(pointer, *symbols[1:])) if symbols[1:] else found

    def release_all(self, references: Value, count: Operand) -> None:
        """Drop an array of references, any of which may be null."""
        with self.range(0, count, 1) as at:
            reference = self.load_word(references, at, POINTER)
            with self.if_(self.is_not_null(reference)):
                self.api("Py_DecRef", reference)


def symbols_for(objects: dict[str, Any], variables: dict[str, Any]) -> dict[str, int]:
    """The symbols of a `Code` that points to these Python objects, and into these ctypes variables."""
    immortal((*objects.values(), *variables.values()))
    addresses = {name: id(each) for name, each in objects.items()}
    addresses |= {name: ctypes.addressof(each) for name, each in variables.items()}
    return {_PREFIX + name: at for name, at in addresses.items()}


def number_method(kind: type, which: tuple[int, int]) -> ctypes.c_void_p:
    """The type's own pointer to that method, to read or to replace. If it is not in its usual place, a copy of it."""
    position, number = which
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    methods = ctypes.c_int64.from_address(id(kind) + _HEADER + 80).value  # tp_as_number
    method = ctypes.c_void_p.from_address(methods + 8 * position)
    return method if method.value == get(kind, number) else ctypes.c_void_p(get(kind, number))


def immortal(value: Any) -> None:
    """From now on the object is never freed, even while the interpreter shuts down."""
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(value)


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class NativeFunction:
    """Compiled code that Python calls as it does a built-in function. ctypes would cost more than a small kernel."""

    def __init__(self, code: Code, name: str, convention: int) -> None:
        self.code, self._definition = code, _PyMethodDef(name.encode(), code.address(name), convention, None)
        new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._new = new(("PyCFunction_NewEx", ctypes.pythonapi))
        immortal(self)

    def bound_to(self, state: Any) -> Any:
        """A callable that passes `state` as the first argument, and keeps it alive."""
        return self._new(ctypes.addressof(self._definition), state, None)
