"""A call's dispatch key: all that its cache entry depends on, as a tuple.

    (the forced backend or else the registry's generation, *the keywords' names, *two items for each value)

An array gives its type and rank, a number only its type, and a static value or a call keyword all of itself. So
`softmax(x, 0, out=y)` has (0, "out", float32, 2, int, 0, float32, 2). native.py builds the same tuple.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.call.adapters import adapter_for
from actkit.call.arguments import STATIC_TYPES, Definition, Unwrapped, is_instance
from actkit.call.options import OPTION_NAMES
from actkit.support.dynamo import opaque
from actkit.support.libraries import DISPATCH_DETAILS, container_of, foreign_item, is_stack, library_seen_for

MOST_VALUES = 256  # a call with more has no key, and is checked in full each time
STATIC, OUT, SELF = "static", "out", "self"
# For the other libraries' arrays and containers seen so far, what gives the second item; None if they have no key.
DETAILS_BY_TYPE: dict[type, Callable[[Any], Any] | None] = {}

# By keyword or by position, for the values that are not plain arguments. Each class that `self` has had is a key too.
Roles = dict[str | int | type, str]
# Two items of the key, then what the entry is to read: the value itself, or for a list its array.
Description = tuple[Any, Any, Any]


def roles_of(definition: Definition) -> Roles:
    names = definition.positional_names(MOST_VALUES)
    roles: Roles = dict.fromkeys([*OPTION_NAMES, *definition.static], STATIC)
    roles |= {at: STATIC for at, name in enumerate(names) if name in definition.static}
    return roles | {"out": OUT} | ({0: SELF} if definition.is_method else {})


def context() -> Any:
    return registry.forced.get() or registry.generation.value


def describe_all(roles: Roles, values: Sequence[Any], names: Sequence[str]) -> list[Description] | None:
    """`values` are a call's arguments and then its keywords, which have these names."""
    places = [*range(len(values) - len(names)), *names]
    found = [describe(value, roles.get(place)) for value, place in zip(values, places)]
    return None if None in found or len(values) > MOST_VALUES else found  # type: ignore[return-value]


def key_of(context: Any, names: Iterable[str], values: Iterable[Description]) -> tuple[Any, ...]:
    return context, *names, *(item for value in values for item in value[:2])


@opaque
def describe(value: Any, role: str | None) -> Description | None:
    """None for a value that no entry can take."""
    kind = type(value)
    if kind is np.ndarray or kind is np.memmap:
        return value.dtype, value.ndim, value
    if kind in (str, bool, type(None)) or (role is not None and kind in (int, type)):
        return kind, value, value
    if kind is Unwrapped:
        return (found := describe(value.values, None)) and (value.original_class, found[:2], found[2])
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
            return describe_list(value, np.asarray(value))
        except ValueError:  # it is ragged
            return None
    if library := library_seen_for(kind):
        details = DISPATCH_DETAILS.get(library.name)
    elif name := container_of(value):
        details = adapter.describe if (adapter := adapter_for(name)).has_views(kind) else None
    else:
        return None
    DETAILS_BY_TYPE.setdefault(kind, details and opaque(details))
    return details and (kind, details(value), value)


def describe_list(items: Any, array: Any) -> Description:
    if is_stack(items):
        return list, (array.dtype, array.ndim, np.ndarray), array
    return list, array.dtype if array.ndim == 1 else (array.dtype, array.ndim), array


def _by_value(value: Any) -> Description | None:
    """As `static_key` has it. The `repr` of a dtype is slow, and equal ones mean the same."""
    try:
        return type(value), value if isinstance(value, np.dtype) else (frozenset((value,)), repr(value)), value
    except TypeError:  # it is not hashable
        return None
