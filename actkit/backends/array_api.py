"""The backend for any library: the graph, run with that library's own functions."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from actkit.backends import dynamo, layout, memory, registry
from actkit.backends.dialects import dialect_for
from actkit.backends.libraries import NUMPY
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Launch, Task, evaluate_scalars
from actkit.graph import types
from actkit.graph.program import Shape

_BLOCK = 1 << 15  # elements; small enough that a formula's temporaries stay in cache
_MOST_SHAPES = 16  # a model calls one kernel on a few
_BOUND = ("torch", "jax.numpy")  # the libraries whose calls skip the checks when they repeat


class ArrayApiBackend(BuiltInBackend):
    name = "array-api"

    def prepare(self, task: Task) -> Launch:
        run = _in_blocks if task.library is NUMPY and not task.formula.returns_reductions else _whole
        return lambda *operands: run(task.with_operands(operands))

    def run_task(self, task: Task) -> Any:
        return self.prepare(task)(*task.operands)

    def launches(self, task: Task) -> tuple[Launch, ...]:
        """One that serves every layout, and makes the few checks that a signature leaves open."""
        is_empty = any(0 in array.shape for array in task.arrays)  # such a tensor shares the compiled path's binding
        if task.outs or is_empty or task.library.name not in _BOUND:
            return ()
        formula, library, count = task.formula, task.library, len(task.numbers)

        @lru_cache(_MOST_SHAPES)
        def measured(*shapes: Shape) -> tuple[list[Shape], list[int]]:
            return formula.shapes([*map(tuple, shapes)]).in_graph, formula.counts(shapes)

        @dynamo.opaque
        def launch(*operands: Any) -> Any:
            numbers, arrays = operands[:count], operands[count:]
            theirs = [array for array in arrays if not isinstance(array, np.ndarray)]
            if registry.choose(library, arrays) is not self or any(x.device != theirs[0].device for x in theirs[1:]):
                return NotImplemented
            try:
                in_graph, counts = measured(*[array.shape for array in arrays])
            except ValueError:  # the shapes do not fit, and the checks will say how
                return NotImplemented
            known = [*evaluate_scalars(formula, counts, numbers), *arrays]
            inputs = [known[index] for index in formula.program_inputs]
            results = dialect_for(library.xp, theirs).results(formula, inputs, in_graph)
            return tuple(results) if formula.is_tuple else results[0]

        return (launch,)


def _whole(task: Task) -> Any:
    return task.packed(task.evaluate(task.library.xp, task.arrays))


def _in_blocks(task: Task) -> Any:
    """On NumPy, block by block, so that even a call in place makes no full-size temporary."""
    axes, whole = layout.axis_order(task.domain, task.order, task.arrays), task.whole_axes
    outs = task.outs or [_empty(shape, axes, type) for shape, type in zip(task.shapes, task.dtypes)]
    arrays = [memory.unaliased(array, task.outs) for array in task.arrays]
    for block in _blocks(task.domain, [axis for axis in axes if axis not in whole]):
        parts, targets = [_part(array, block) for array in arrays], [out[(*block, ...)] for out in outs]
        with np.errstate(all="ignore"):
            for target, value in zip(targets, task.evaluate(np, parts)):
                target[...] = value
    return task.packed(outs)


def _empty(shape: Shape, axes: list[int], type: str) -> Any:
    dtype = types.numpy_dtype(type)
    return np.ndarray(shape, dtype, strides=layout.dense_strides(shape, axes, dtype.itemsize) if all(shape) else None)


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
