"""Classify the arguments of a call: which are large arrays, and which can be used without running any other code."""

from collections.abc import Iterable, Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from actkit.fusion.lazy.deferred import Deferred, Parts
from actkit.fusion.lazy.metadata import (
    LARGE_FOR,
    LIBRARIES,
    NUMBER_METAS,
    NUMPY_SCALARS,
    ArrayMeta,
    Unfused,
    array_meta,
)
from actkit.ir.program import Shape

DTYPES = frozenset(type(np.dtype(code)) for code in np.typecodes["All"])
# An atom holds no array, and using it runs none of the user's code.
ATOMS = frozenset(
    {int, float, bool, complex, str, bytes, NoneType, EllipsisType, range, type, np.finfo, np.iinfo}
    | {getattr(np, "_CopyMode", int)}  # which array-api-compat passes for copy=None
    | NUMPY_SCALARS
    | DTYPES
)
CONTAINERS = frozenset({tuple, list, set, frozenset, dict})
_MOST_ITEMS = 64  # looking through a longer container would take longer than flushing


def is_constant(value: Any) -> bool:
    """Whether it is an atom, or a short container of them."""
    return type(value) in ATOMS or arrays_in(value) == []


def arrays_in(value: Any) -> list[Any] | None:
    """The arrays in a value that holds nothing but atoms and plain numeric arrays. For any other value, None."""
    arrays, waiting = [], [value]
    for count, each in enumerate(waiting):
        kind = type(each)
        if kind in ATOMS:
            continue
        if kind in LIBRARIES and not each.dtype.hasobject:
            arrays.append(each)
        elif kind is slice:
            waiting += each.start, each.stop, each.step
        elif kind in CONTAINERS and count + len(each) <= _MOST_ITEMS:
            waiting += (*each, *each.values()) if kind is dict else each
        else:
            return None
    return arrays


def is_array(value: Any) -> bool:
    return type(value) is Deferred or type(value) in LIBRARIES


def is_large(value: Any) -> bool:
    """A pending array counts as large, since an op on it can join its pass."""
    kind = type(value)
    if kind is Deferred:
        return value.value is not None or value.is_pending or is_large(value.array)
    return kind in LARGE_FOR and value.size >= LARGE_FOR[kind]


def has_large(values: Iterable[Any]) -> bool:
    """A list of arrays counts by its first."""
    for each in values:
        if (kind := type(each)) in LARGE_FOR:
            if each.size >= LARGE_FOR[kind]:
                return True
        elif kind not in ATOMS and (kind is Parts or is_large(each[0] if kind in (list, tuple) and each else each)):
            return True
    return False


def meta_of(operand: Any) -> ArrayMeta:
    kind = type(operand)
    if kind is Deferred:
        return operand.meta if operand.value is not None else array_meta(operand.array)
    if kind in NUMBER_METAS:
        return NUMBER_METAS[kind]
    if kind not in LIBRARIES:
        raise Unfused(f"an operand is a {kind.__name__}")
    return array_meta(operand)


def shape_of(operand: Any) -> Shape:
    if type(operand) is Deferred:
        return operand.lengths if operand.value is not None else shape_of(operand.array)
    return operand.shape if type(operand) in LIBRARIES else ()


def as_operand(value: Any) -> Any:
    """A list of numbers becomes the array that NumPy would make of it."""
    if type(value) in (list, tuple) and is_constant(value):
        try:
            return np.asarray(value)
        except ValueError:
            raise Unfused("a list is ragged") from None
    return value


def unmasked(operand: Any) -> Any:
    """Materialize a selection, x[mask], for an op that needs its true shape."""
    return operand.materialize() if type(operand) is Deferred and operand.mask is not None else operand


def items_of(sequence: Any) -> Sequence[Any]:
    if type(sequence) not in (Parts, list, tuple):
        raise Unfused(f"it takes its arrays from a {type(sequence).__name__}")
    return [*(sequence.items if type(sequence) is Parts else sequence)]
