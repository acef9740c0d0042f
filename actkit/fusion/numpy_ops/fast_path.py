"""Record an operator or ufunc on Python numbers and whole NumPy arrays, if its template is already known.

This is three times as quick as the general path in elementwise.py, which handles everything that is declined here.
The code is unrolled and inlined, because each call takes about a tenth of its time.
"""

from typing import Any
from weakref import ref

import numpy as np
from numpy import array, ndarray

from actkit.fusion.lazy.deferred import Deferred, pending
from actkit.fusion.lazy.metadata import CACHE_SIZE, LARGE, NUMBER_METAS, Unfused, array_meta, kept_bytes
from actkit.fusion.lazy.recording import HEAVIEST, MOST_REFERENCES, check_ready
from actkit.fusion.lazy.values import LazyValue
from actkit.fusion.numpy_ops.templates import OpTemplate, broadcast_shape, number_array
from actkit.support.caches import BoundedDict

# By the function and two operands' metadata: the template, and whether its result replaces the first operand.
known = BoundedDict[tuple[Any, ...], tuple[OpTemplate, bool]](CACHE_SIZE)
ABSENT = object()
_number_meta, _find = {**NUMBER_METAS, object: ABSENT}.get, known.__getitem__


def record(function: Any, a: Any, b: Any = ABSENT) -> Any:
    """The result, or None to decline."""
    x = a.value if type(a) is Deferred and a.mask is None else None
    y = b.value if type(b) is Deferred and b.mask is None else None
    if x is None is y and not ((type(a) is ndarray and a.size >= LARGE) or (type(b) is ndarray and b.size >= LARGE)):
        return None
    try:
        first = a.meta if x else array_meta(a) if type(a) is ndarray else _number_meta(type(a))
        second = b.meta if y else array_meta(b) if type(b) is ndarray else _number_meta(type(b))
        template, in_place = _find((function, first, second))
        state = pending.__dict__  # this looks the thread up once, where each attribute would do so again
        if (op := template.op).function and (state["is_exact_only"] or not state["choices"].records(op.function)):
            return None
        if state["writes"] or state["profile"] or (in_place and not x):
            return None
        if state["ready"] is not np:
            check_ready(np)
        x = x or _leaf(a, template.number_types[0], state)
        shape = x.shape
        if b is ABSENT:
            value = LazyValue(op, (x,), shape, None, op.cost + x.weight)
        else:
            y = y or _leaf(b, template.number_types[1], state)
            if y.shape and y.shape != shape:
                shape = broadcast_shape(shape, y.shape) if shape else y.shape
            value = LazyValue(op, (x, y), shape, None, op.cost + x.weight + y.weight)
    except (KeyError, Unfused, OverflowError, ValueError):
        return None
    references = state["arrays"]
    if value.weight > HEAVIEST or len(references) >= MOST_REFERENCES or (in_place and shape != x.shape):
        return None
    state["idle_statements"] = 0
    if in_place:
        a.value = value
        return a
    references.append(ref(result := Deferred(template.meta, shape, value)))
    return result


def _leaf(x: Any, number_type: Any, state: dict[str, Any]) -> LazyValue:
    if type(x) is not ndarray:
        return LazyValue(None, (), (), array(x, number_type) if type(x) is float else number_array(x, number_type), 0)
    state["leaf_bytes"] += x.nbytes if x.base is None else kept_bytes(x)
    return LazyValue(None, (), x.shape, x, 0)
