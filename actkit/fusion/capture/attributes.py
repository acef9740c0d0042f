"""Attributes, and the other questions that a deferred array can answer without its data."""

import weakref
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace, WrapperDescriptorType
from typing import Any

import numpy as np

from actkit.fusion.lazy.deferred import Deferred, Parts, concrete, pending
from actkit.fusion.lazy.metadata import LIBRARIES
from actkit.fusion.numpy_ops.indexing import view
from actkit.fusion.numpy_ops.operands import ATOMS, CONTAINERS, arrays_in
from actkit.fusion.numpy_ops.table import METHODS

_METADATA = frozenset({"shape", "dtype", "ndim", "size", "itemsize", "nbytes"})
_PASSIVE = (FunctionType, MemberDescriptorType, staticmethod, classmethod)
# The functions that read only an array's class, its dtype or its shape, by identity.
_OF_CLASS = frozenset(map(id, (isinstance, type, callable)))
_OF_DTYPE = frozenset(map(id, (np.isscalar, np.iterable, np.iscomplexobj, np.isrealobj, np.result_type)))
_OF_SHAPE = frozenset(map(id, (len, np.shape, np.size, np.ndim)))
IGNORING_DATA = _OF_CLASS | _OF_DTYPE | _OF_SHAPE | {id(id)}


def owner(value: Any, name: str) -> Any:
    """The object to take this attribute from. The user's own frame then takes it."""
    kind = type(value)
    if kind is Deferred:
        if value.is_pending and (value.mask is None or name == "dtype"):
            if name in _METADATA:
                return _placeholder(value)
            if name in ("T", "real"):
                return SimpleNamespace(**{name: view(attrgetter(name), value)})
        return value.materialize() if hasattr(value.meta.library.ndarray, name) else _placeholder(value)
    if kind is ModuleType and name in value.__dict__:
        return value
    if kind is Parts:
        return concrete(value)
    if pending.ready and not (kind in LIBRARIES or kind in ATOMS or kind in CONTAINERS or is_passive(value, name)):
        pending.flush()
    return value


def _placeholder(x: Deferred) -> Any:
    return x.meta.placeholder(x.lengths) if x.array is None else x.array


def method_owner(value: Any, name: str) -> Any:
    """The same, for an attribute that is called at once."""
    if type(value) is ModuleType and name in value.__dict__:  # `owner` would do, but `np.exp` feels the extra call
        return value
    if type(value) is Deferred and name in METHODS:
        return SimpleNamespace(**{name: MethodType(METHODS[name][0], value)})
    return owner(value, name)


def is_passive(value: Any, name: str) -> bool:
    """Whether getting an attribute runs none of the object's own code, as a property would."""
    kind = type(value)
    if kind is super:
        return type(getattr(super(value.__thisclass__, value.__self_class__), name, None)) is FunctionType
    if type(class_attribute(kind, "__getattribute__")) is not WrapperDescriptorType or kind in weakref.ProxyTypes:
        return False
    if (found := class_attribute(kind, name)) is None:
        return kind.__dictoffset__ != 0 and name in value.__dict__
    return type(found) in _PASSIVE or not hasattr(type(found), "__get__")


def class_attribute(kind: type, name: str) -> Any:
    """The attribute as it is stored, so that no descriptor runs. None if there is none."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def without_data(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Callable[[], Any] | None:
    """A thunk of the call, if it needs no array's data."""
    if keywords or not args or Parts in map(type, args):
        return None
    if (function is getattr or function is hasattr) and len(args) > 1 and type(args[1]) is str:
        return partial(function, owner(args[0], args[1]), *map(concrete, args[1:]))
    if (
        id(function) in _OF_CLASS
        or (id(function) in _OF_DTYPE and all(type(x) is Deferred or arrays_in(x) is not None for x in args))
        or (id(function) in _OF_SHAPE and len(args) == 1 and type(args[0]) is Deferred and args[0].mask is None)
    ):
        arrays = [_placeholder(x) if type(x) is Deferred else x for x in args]
        return partial(function, *arrays)
    return None
