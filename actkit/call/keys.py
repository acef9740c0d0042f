"""A call's *signature*: all that its binding depends on, as a tuple to look that up by.

    (the forced backend or else the registry's generation, *the keywords' names, *two items for each value)

An array gives its type and rank, a number only its type, and a static value or a call keyword all of itself. So
`softmax(x, 0, out=y)` has (0, "out", float32, 2, int, 0, float32, 2). native.py builds the same tuple.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.call.arguments import STATIC_TYPES, Definition, is_instance
from actkit.call.options import OPTION_NAMES
from actkit.support.dynamo import opaque
from actkit.support.libraries import container_of, foreign_item, library_seen_for

MOST_VALUES = 256  # a call with more has no signature, and is checked in full each time
STATIC, OUT, SELF = "static", "out", "self"
# For the libraries that have bindings, all that the checks and the choice of a backend read of an array's type.
_DETAILS_BY_LIBRARY: dict[str, Callable[[Any], Any]] = {
    "torch": attrgetter("dtype", "ndim", "is_cpu"),
    "cupy": attrgetter("dtype", "ndim"),
    "jax.numpy": opaque(lambda x: (x.dtype, x.ndim, x.weak_type, sys.modules["jax"].config.jax_enable_x64)),
}
# For the other libraries' arrays and containers seen so far, what gives the second item; None if there is no binding.
DETAILS_BY_TYPE: dict[type, Callable[[Any], Any] | None] = {}

# By keyword or by position, for the values that are not plain arguments. Each class that `self` has had is a key too.
Roles = dict[str | int | type, str]
# Two items of the signature, then what the binding is to read: the value itself, or for a list its array.
Description = tuple[Any, Any, Any]


def roles_of(definition: Definition) -> Roles:
    names = definition.positional_names(MOST_VALUES)
    static: list[str | int | type] = [
        *OPTION_NAMES,
        *definition.static,
        *(at for at, name in enumerate(names) if name in definition.static),
    ]
    return {**dict.fromkeys(static, STATIC), **dict.fromkeys([0] * definition.is_method, SELF), "out": OUT}


def context() -> Any:
    return registry.forced.get() or registry.generation.value


def describe_all(roles: Roles, values: Sequence[Any], names: Sequence[str]) -> list[Description] | None:
    """`values` are a call's arguments and then its keywords, which have these names."""
    places = [*range(len(values) - len(names)), *names]
    found = [describe(value, roles.get(place)) for value, place in zip(values, places)]
    return None if None in found or len(values) > MOST_VALUES else found  # type: ignore[return-value]


def signature(context: Any, names: Iterable[str], values: Iterable[Description]) -> tuple[Any, ...]:
    return context, *names, *(item for value in values for item in value[:2])


@opaque
def describe(value: Any, role: str | None) -> Description | None:
    """None for a value that no binding can take."""
    kind = type(value)
    if kind is np.ndarray or kind is np.memmap:
        return value.dtype, value.ndim, value
    if kind in (str, bool, type(None)) or (role is not None and kind in (int, type)):
        return kind, value, value
    if role is SELF and is_instance(value):
        return kind, id(value), value
    if role is not STATIC and (details := DETAILS_BY_TYPE.get(kind)):
        return kind, details(value), value
    if role is OUT and kind is tuple:
        outs = [describe(out, None) for out in value]
        return None if None in outs else (tuple, tuple(out[:2] for out in outs), value)  # type: ignore[index]
    if role is STATIC or isinstance(value, STATIC_TYPES):
        return _by_value(value)
    if isinstance(value, int | float | np.generic):
        return kind, None, value
    if role is None and kind in (list, tuple, range) and not foreign_item(value):
        try:
            return describe_list(np.asarray(value))
        except ValueError:  # it is ragged
            return None
    if library := library_seen_for(kind):
        details = DETAILS_BY_TYPE.setdefault(kind, _DETAILS_BY_LIBRARY.get(library.name))
        return details and (kind, details(value), value)
    if container_of(value):
        DETAILS_BY_TYPE.setdefault(kind, None)
    return None


def describe_list(array: Any) -> Description:
    return list, array.dtype if array.ndim == 1 else (array.dtype, array.ndim), array


def _by_value(value: Any) -> Description | None:
    """As `static_key` has it. The `repr` of a dtype is slow, and equal ones mean the same."""
    try:
        return type(value), value if isinstance(value, np.dtype) else (frozenset((value,)), repr(value)), value
    except TypeError:  # it is not hashable
        return None
