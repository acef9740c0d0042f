"""A base class whose instances Python can call as it does a built-in function, by the protocol of PEP 590.

Through `__call__`, Python packs the arguments into a tuple and a dict, and looks the method up. That is a third of a
small call. Under this protocol it calls the C function whose address the instance holds, or `__call__` if that is null.
"""

import ctypes
import struct
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T", bound=type)

_WORD = ctypes.sizeof(ctypes.c_void_p)
# Offsets in an instance: of the function's address, and of the slot `_state`.
_FUNCTION, STATE = object.__basicsize__, object.__basicsize__ + _WORD
# Offsets in a class: of `tp_vectorcall_offset` and `tp_flags`.
_TP_VECTORCALL_OFFSET, _TP_FLAGS = object.__basicsize__ + 5 * _WORD, object.__basicsize__ + 19 * _WORD
_BASETYPE, _HAVE_VECTORCALL, _METHOD_DESCRIPTOR = 1 << 10, 1 << 11, 1 << 17  # among the flags

if TYPE_CHECKING or not hasattr(ctypes, "pythonapi"):
    _WithAddress = object
else:  # A class statement cannot make a field that holds no object.
    _name, _no_slots = ctypes.create_string_buffer(b"actkit._WithAddress"), (ctypes.c_void_p * 2)()
    _spec = struct.pack("PiiIP", ctypes.addressof(_name), STATE, 0, _BASETYPE, ctypes.addressof(_no_slots))
    _WithAddress = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p)(("PyType_FromSpec", ctypes.pythonapi))(_spec)


class _Patchable(type):
    def __setattr__(cls, name: str, value: Any) -> None:
        """A new `__call__`, such as a mock, ends the protocol. From 3.12 on, Python has seen to that already."""
        super().__setattr__(name, value)
        for kind in list[type]([cls, *cls.__subclasses__()]):
            if name == "__call__" and kind.__flags__ & _HAVE_VECTORCALL:
                _flags_of(kind).value &= ~_HAVE_VECTORCALL


class Vectorcallable(_WithAddress, metaclass=_Patchable):
    __slots__ = ("_state",)
    _state: Any  # for the C function, which borrows it, so it is set only once


def with_vectorcall(kind: T) -> T:
    """Turn the protocol on for a subclass. Python has no public way to do so for one that defines `__call__`.

    A `__get__` must bind as a function's does, since Python then runs `a.f(x)` as `f(a, x)` and makes no bound method.
    """
    if Vectorcallable.__basicsize__ == STATE + _WORD:
        flags = _flags_of(kind)
        if flags.value == kind.__flags__:  # or else this Python lays out its classes in another way
            ctypes.c_ssize_t.from_address(id(kind) + _TP_VECTORCALL_OFFSET).value = _FUNCTION
            flags.value |= _HAVE_VECTORCALL | (_METHOD_DESCRIPTOR if hasattr(kind, "__get__") else 0)
    return kind


def _flags_of(kind: type) -> ctypes.c_ulong:
    return ctypes.c_ulong.from_address(id(kind) + _TP_FLAGS)


def set_function(instance: Vectorcallable, address: int) -> None:
    if type(instance).__flags__ & _HAVE_VECTORCALL:
        ctypes.c_void_p.from_address(id(instance) + _FUNCTION).value = address
