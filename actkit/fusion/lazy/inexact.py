"""Have the library compute the inexact functions that were recorded before they became its own (see choices.py)."""

from collections.abc import Callable, Container
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from actkit.fusion.lazy.metadata import LARGE, is_same_view
from actkit.fusion.lazy.values import LazyValue, leaf, leaves, look_up_op, table_address, viewed, walk
from actkit.ir import types

_BLOCK = 1 << 17  # elements; the library's results all wait for one pass, so a larger value is computed in parts


def delegate(value: LazyValue, of_library: Container[Any], computed: Callable[[LazyValue], Any]) -> None:
    """Have the library compute these functions under the value, and expand the other products.

    `computed` makes a value a leaf, and gives its array.
    """
    ops = [each.op for each in walk([value]) if each.op]
    if not (op := value.op) or not any(each.function in of_library or each.expand for each in ops):
        return
    arrays, is_elementwise = [each for each in leaves([value]) if each.shape], all(x.is_elementwise for x in ops)
    if is_elementwise and arrays and _is_of_bytes(arrays[0]) and all(is_same_view(arrays[0], x) for x in arrays):
        index = types.of(dtype := arrays[0].dtype)
        table = table_address(computed(viewed(value, lambda _: types.EVERY_BYTE.view(dtype))), index)
        value.op, value.args = look_up_op(value.type, index), (leaf(table), leaf(arrays[0]))
    elif is_elementwise and (size := prod(value.shape)) > 2 * _BLOCK and type(arrays[0]) is np.ndarray:
        result, axis = np.empty(value.shape, value.type), value.shape.index(length := max(value.shape))
        for start in range(0, length, step := max(1, length * _BLOCK // size)):
            block = (*[slice(None)] * axis, slice(start, start + step))
            result[block] = computed(viewed(value, itemgetter(block)))
        value.become_leaf(result)
    else:
        for arg in value.args:
            delegate(arg, of_library, computed)
        if op.function in of_library:
            with np.errstate(all="ignore"):
                value.become_leaf(op.by_library(*value.args))
        elif op.expand:
            op.expand(value, None)


def _is_of_bytes(x: Any) -> bool:
    """Whether a value that depends only on it, and on numbers, is worth a table of its 256 results."""
    return type(x) is np.ndarray and x.dtype.char in "bB" and x.size >= LARGE
