"""Attributes, and the other questions that a deferred array can answer without its data."""

import math
import operator
import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any

import numpy as np

from actkit.fusion.lazy.deferred import Deferred, Parts, pending, real
from actkit.fusion.lazy.metadata import LIBRARIES
from actkit.fusion.numpy_ops.indexing import view
from actkit.fusion.numpy_ops.operands import ATOMS, CONTAINERS, arrays_in, class_attribute
from actkit.fusion.numpy_ops.table import METHODS

_KNOWN = frozenset({"shape", "dtype", "ndim", "size", "itemsize", "nbytes", "T", "real"})
_PASSIVE = (FunctionType, MemberDescriptorType, staticmethod, classmethod)
_OF_SHAPES: dict[int, Any] = {
    id(len): operator.itemgetter(0),
    id(np.shape): tuple,
    id(np.size): math.prod,
    id(np.ndim): len,
}
_OF_CLASSES = frozenset(map(id, (isinstance, type, callable)))
_OF_TYPES = frozenset(map(id, (np.isscalar, np.iterable, np.iscomplexobj, np.isrealobj, np.result_type)))


def owner(value: Any, name: str) -> Any:
    """What to take this attribute from."""
    kind = type(value)
    if kind is Deferred:
        if value.is_pending and name in _KNOWN and (value.mask is None or name == "dtype"):
            return _Known(value)
        return value.computed() if hasattr(value.form.library.ndarray, name) else value.form.shared_sample
    if kind is ModuleType and name in value.__dict__:
        return value
    if kind is Parts:
        return real(value)
    if pending.is_active and not (kind in LIBRARIES or kind in ATOMS or kind in CONTAINERS or _is_passive(value, name)):
        pending.finish()
    return value


def method_owner(value: Any, name: str) -> Any:
    """The same, for an attribute that is called at once."""
    if type(value) is ModuleType and name in value.__dict__:
        return value
    return _Methods(value) if type(value) is Deferred and name in METHODS else owner(value, name)


class _Known:
    """The attributes that a deferred array has without its data."""

    def __init__(self, array: Deferred) -> None:
        self.real, form = array, array.form
        self.shape, self.dtype, self.ndim, self.size = form.shape, form.dtype, len(form.shape), form.size
        self.itemsize, self.nbytes = form.dtype.itemsize, form.size * form.dtype.itemsize

    @property
    def T(self) -> Any:
        return view(operator.attrgetter("T"), self.real)


class _Methods:
    def __init__(self, array: Deferred) -> None:
        self._array = array

    def __getattr__(self, name: str) -> Any:
        return MethodType(METHODS[name][0], self._array)


def _is_passive(value: Any, name: str) -> bool:
    """Whether getting an attribute runs none of the object's own code, as a property would."""
    kind = type(value)
    if kind is super:
        return type(getattr(super(value.__thisclass__, value.__self_class__), name, None)) is FunctionType
    if type(class_attribute(kind, "__getattribute__")) is not WrapperDescriptorType or kind in weakref.ProxyTypes:
        return False
    if (found := class_attribute(kind, name)) is None:
        return kind.__dictoffset__ != 0 and name in value.__dict__
    return type(found) in _PASSIVE or not hasattr(type(found), "__get__")


def without_data(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Callable[[], Any] | None:
    """A thunk, if the function is one that asks only for such things."""
    if keywords or not args:
        return None
    first, key = args[0], id(function)
    if key in _OF_CLASSES or key in _OF_TYPES:
        is_plain = key in _OF_CLASSES or all(type(x) is Deferred or arrays_in(x) is not None for x in args)
        samples = [(x.form.shared_sample if x.is_pending else x.array) if type(x) is Deferred else x for x in args]
        return partial(function, *samples) if is_plain and Parts not in map(type, args) else None
    if (function is getattr or function is hasattr) and len(args) > 1 and type(args[1]) is str:
        return partial(function, owner(first, args[1]), *map(real, args[1:]))
    if key in _OF_SHAPES and len(args) == 1 and type(first) is Deferred and first.is_pending and first.mask is None:
        return partial(_OF_SHAPES[key], first.form.shape)
    return None
