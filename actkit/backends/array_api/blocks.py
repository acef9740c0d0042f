"""The array API path on NumPy's arrays: block by block, so that even a call in place makes no full-size temporary."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from actkit.backends.array_api.lowering import ON_HOST
from actkit.backends.task import Task
from actkit.ir import types
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule import layout, memory

_BLOCK = 1 << 15  # elements; the temporaries then stay in cache


def run(task: Task) -> Any:
    """No axis that is reduced or counted is ever cut."""
    arrays = [x.copy(order="K") if any(_clobbers(out, x) for out in task.outs) else x for x in task.arrays]
    axes, whole = layout.axis_order(task.domain, task.order, task.arrays), task.whole_axes
    outs = task.outs or [_new(shape, axes, type) for shape, type in zip(task.shapes, task.dtypes)]
    for block in _blocks(task.domain, [axis for axis in axes if axis not in whole]):
        # Each result is new, so an input that is returned as it is has been read before another result replaces it.
        values = ON_HOST.evaluate(task.formula, task.numbers, [x[_part(x.shape, block)] for x in arrays])
        for out, value in zip(outs, values):
            out[(*block, ...)] = value
    return task.packed(outs)


def _clobbers(out: Any, array: Any) -> bool:
    """Whether writing to `out` could change an element of an input before that is read."""
    return memory.may_overlap(array, out) and not layout.coincide(memory.layout_of(array), memory.layout_of(out))


def _new(shape: Shape, axes: list[int], type: DType) -> Any:
    dtype = types.numpy_dtype(type)
    return np.ndarray(shape, dtype, strides=layout.dense_strides(shape, axes, dtype.itemsize) if all(shape) else None)


def _part(shape: Shape, block: tuple[slice, ...]) -> tuple[Any, ...]:
    """The index of a block's elements in an array that may be broadcast."""
    backward = [piece if length > 1 else slice(None) for piece, length in zip(block[::-1], shape[::-1])]
    return ..., *backward[::-1]


def _blocks(shape: Shape, axes: list[int]) -> Iterator[tuple[slice, ...]]:
    """Cut `axes`, the first most finely, until a block has at most `_BLOCK` elements."""
    size = math.prod(shape)
    if size == 0:
        return iter(())
    cuts = [[slice(None)] for _ in shape]
    for axis in axes:
        size //= shape[axis]
        step = max(1, _BLOCK // size)
        cuts[axis] = [slice(start, start + step) for start in range(0, shape[axis], step)]
        if size <= _BLOCK:
            break
    return itertools.product(*cuts)
