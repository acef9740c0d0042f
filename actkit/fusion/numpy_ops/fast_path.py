"""Record an operator or ufunc on Python numbers and whole NumPy arrays, if its template is already known.

This is several times quicker than the general path in elementwise.py, which handles everything that is declined here.
The code is unrolled and inlined, because each call or look-up takes about a twentieth of its time.
"""

from typing import Any
from weakref import ref

import numpy as np
from numpy import array, ndarray  # Python is slow to find an attribute of a module that has a __getattr__

from actkit.fusion.lazy.deferred import Deferred, pending
from actkit.fusion.lazy.metadata import CACHE_SIZE, NUMBER_METAS, ArrayMeta, interned_metas
from actkit.fusion.lazy.recording import HEAVIEST, MOST_REFERENCES, check_ready
from actkit.fusion.lazy.values import LazyValue, cost_of
from actkit.fusion.numpy_ops.templates import OpTemplate, or_refusal
from actkit.support.caches import BoundedDict

_ABSENT, _new = object(), object.__new__  # this is twice as fast as calling a class
_known = BoundedDict[tuple[Any, ...], tuple[Any, ...]](CACHE_SIZE)
_find, _find_meta, _number_meta = _known.get, interned_metas.get, NUMBER_METAS.get


def add(function: Any, metas: list[ArrayMeta], template: OpTemplate, in_place: bool = False) -> None:
    """`in_place` says that the result replaces the first operand."""
    key, meta = (function, *metas, *[_ABSENT] * (2 - len(metas))), template.meta
    if key not in _known and template.shape == meta.shape and meta.library is np:
        _known.add(key, (template.op, cost_of(template.op), meta, template.number_types, in_place))


def record(function: Any, a: Any, b: Any = _ABSENT) -> Any:
    """The result, or None to decline."""
    first: Any
    second: Any
    if type(a) is Deferred:
        if (x := a.value) is None or a.mask is not None:
            return None
        first = a.meta
    elif type(a) is ndarray:
        x, first = None, _find_meta((np, id(a.dtype), a.shape, a.strides))
    else:
        x, first = None, _number_meta(type(a))
    if type(b) is Deferred:
        if (y := b.value) is None or b.mask is not None:
            return None
        second = b.meta
    elif type(b) is ndarray:
        y, second = None, _find_meta((np, id(b.dtype), b.shape, b.strides))
    else:
        y, second = None, b if b is _ABSENT else _number_meta(type(b))
    if (found := _find((function, first, second))) is None or (references := pending.fast_arrays or _ready()) is None:
        return None

    op, cost, meta, number_types, in_place = found
    value = _new(LazyValue)
    try:
        left = x or _leaf(a, first.shape, number_types[0])
        value.args = (left,) if b is _ABSENT else (left, y or _leaf(b, second.shape, number_types[1]))
    except (OverflowError, ValueError):
        return None
    value.op, value.shape, value.array = op, meta.shape, None
    value.weight = cost + left.weight + (y.weight if y else 0)
    if value.weight > HEAVIEST or len(references) >= MOST_REFERENCES or (in_place and x is None):
        return None
    if in_place:
        a.value = value
        return a
    result = _new(Deferred)
    result.meta, result.value = meta, value
    references.append(ref(result))
    return result


def _leaf(x: Any, shape: tuple[int, ...], number_type: Any) -> LazyValue:
    leaf = _new(LazyValue)
    leaf.array = x if type(x) is ndarray else array(x, number_type)
    leaf.op, leaf.args, leaf.shape, leaf.weight = None, (), shape, 0
    return leaf


def _ready() -> list[Any] | None:
    """The path is closed while a concrete operand might be the target of a write, or `explain` must see each op."""
    if pending.writes or pending.on_pass or or_refusal(check_ready, np):
        return None
    pending.op_clock += 1
    pending.fast_arrays = pending.arrays
    return pending.arrays
