"""The backend for any library: the graph, run with that library's own functions."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from actkit.backends import memory
from actkit.backends.libraries import NUMPY
from actkit.backends.protocol import Call, task_of
from actkit.graph.program import Shape

_BLOCK = 1 << 15  # elements; small enough that a formula's temporaries stay in cache


class ArrayApiBackend:
    name = "array-api"

    def run(self, call: Call) -> Any:
        task = task_of(call)
        if task.library is NUMPY:
            return _in_blocks(call)
        xp = task.library.xp
        if 0 in task.shape and task.program.reductions:  # most libraries refuse the maximum of an empty axis
            like = next(array for array in task.arrays if not isinstance(array, np.ndarray))
            empty = xp.broadcast_to(xp.sum(xp.astype(like, xp.float32)), task.shape)
            return task.packed([xp.astype(empty, getattr(xp, type)) for type in call.dtypes])
        return call.evaluate(xp)


def _in_blocks(call: Call) -> Any:
    """On NumPy, block by block, so that even a call in place makes no full-size temporary."""
    task = task_of(call)
    axes = memory.axis_order(task.shape, task.order, task.arrays)
    outs = task.outs or [new() for new in task.allocators(np.empty)]
    arrays = [memory.unaliased(array, task.outs) for array in task.arrays]
    whole = call.whole_axes
    for block in _blocks(task.shape, [axis for axis in axes if axis not in whole]):
        parts = [_part(array, block) for array in arrays]
        with np.errstate(all="ignore"):
            for out, value in zip(outs, task.evaluate(np, parts, outs[0][(*block, ...)].shape)):
                out[(*block, ...)] = value
    return task.packed(outs)


def _part(array: Any, block: tuple[slice, ...]) -> Any:
    backward = [piece if length > 1 else slice(None) for piece, length in zip(block[::-1], array.shape[::-1])]
    return array[(..., *backward[::-1])]


def _blocks(shape: Shape, axes: list[int]) -> Iterator[tuple[slice, ...]]:
    """Cut `axes`, the first most finely, until a block is small."""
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


BACKEND = ArrayApiBackend()
