"""The array API path on NumPy's arrays: block by block, so that even a call in place makes no full-size temporary."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from actkit.backends.array_api.for_numpy import Blockwise
from actkit.backends.array_api.standard import kept
from actkit.backends.task import Launch, Task, evaluate_scalars
from actkit.ir import types
from actkit.ir.program import Shape
from actkit.schedule import layout, memory
from actkit.support import dynamo

# In elements. Temporaries stay in cache, and the Python for a step is a small share of its time. A caller who passes
# `out` wants to save memory, and gets smaller ones.
_BLOCK, _BLOCK_WITH_OUT = 1 << 18, 1 << 15
_MOST_LAYOUTS = 16  # a model calls one kernel on a few


def run(task: Task) -> Any:
    arrays = [memory.unaliased(array, task.outs) for array in task.arrays]
    return _Blocks(task).run(task.numbers, arrays, task.outs)


def launch_for(task: Task) -> Launch:
    """For calls like this one that make new results. It keeps the blocks of the layouts that it has met."""
    name, formula, library, order, count = task.name, task.formula, task.library, task.order, len(task.numbers)
    known: dict[tuple[Any, ...], _Blocks] = {}

    @dynamo.opaque
    def launch(*operands: Any) -> Any:
        numbers, arrays = operands[:count], operands[count:]
        if (blocks := known.get(key := tuple([(x.shape, x.strides) for x in arrays]))) is None:
            try:
                blocks = _Blocks(Task(name, formula, numbers, arrays, library, order=order))
            except ValueError:  # the shapes do not fit, and the checks will say how
                return NotImplemented
            if len(known) >= _MOST_LAYOUTS:
                known.clear()
            known[key] = blocks
        return blocks.run(numbers, arrays, ())

    return launch


class _Blocks:
    """How the arrays of one layout are cut. No axis that is reduced or counted is ever cut."""

    def __init__(self, task: Task) -> None:
        self._formula, self._counts = task.formula, task.formula.counts([x.shape for x in task.arrays])
        axes, whole = layout.axis_order(task.domain, task.order, task.arrays), task.whole_axes
        self._results = [_layout(shape, axes, type) for shape, type in zip(task.shapes, task.dtypes)]
        self._dialect = kept(Blockwise, np, None)
        cut = (
            [axis for axis in axes if axis not in whole]
            if self._dialect.makes_temporaries(task.program, task.outs)
            else []
        )
        self._blocks = [*_blocks(task.domain, cut, _BLOCK_WITH_OUT if task.outs else _BLOCK)]
        self._parts = [[_part(x.shape, block) for x in task.arrays] for block in self._blocks]

    def run(self, numbers: Sequence[Any], arrays: Sequence[Any], outs: Sequence[Any]) -> Any:
        formula, scalars = self._formula, evaluate_scalars(self._formula, self._counts, numbers)
        outs = outs or [np.ndarray(shape, dtype, strides=strides) for shape, dtype, strides in self._results]
        with np.errstate(all="ignore"):
            for block, parts in zip(self._blocks, self._parts):
                known = [*scalars, *(x[part] for x, part in zip(arrays, parts))]
                inputs = [known[index] for index in formula.program_inputs]
                self._dialect.write(formula.program, inputs, [out[(*block, ...)] for out in outs])
        return tuple(outs) if formula.is_tuple else outs[0]


def _layout(shape: Shape, axes: list[int], type: str) -> tuple[Shape, Any, Any]:
    dtype = types.numpy_dtype(type)
    return shape, dtype, layout.dense_strides(shape, axes, dtype.itemsize) if all(shape) else None


def _part(shape: Shape, block: tuple[slice, ...]) -> tuple[Any, ...]:
    """The index of a block's elements in an array that may be broadcast."""
    backward = [piece if length > 1 else slice(None) for piece, length in zip(block[::-1], shape[::-1])]
    return ..., *backward[::-1]


def _blocks(shape: Shape, axes: list[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Cut `axes`, the first most finely, until a block has at most that many elements."""
    size = math.prod(shape)
    if size == 0:
        return iter(())
    cuts = [[slice(None)] for _ in shape]
    for axis in axes:
        size //= shape[axis]
        step = max(1, most // size)
        cuts[axis] = [slice(start, start + step) for start in range(0, shape[axis], step)]
        if size <= most:
            break
    return itertools.product(*cuts)
