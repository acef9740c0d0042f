"""The Dask backend: one layer of tasks, each of which runs the kernel on a block."""

import contextvars
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from actkit.backends import masked, threads
from actkit.backends.libraries import is_masked
from actkit.backends.protocol import Call, Task, task_of
from actkit.backends.stages import split
from actkit.graph import types
from actkit.graph.program import Program, broadcast
from actkit.graph.trace import Formula


class DaskBackend:
    name = "dask"

    def run(self, call: Call) -> Any:
        task = task_of(call)
        lengths = task.formula.lengths([array.shape for array in task.arrays])
        if any(math.isnan(length) for group in lengths for length in group):
            raise ValueError("the kernel needs a length that Dask does not know yet; call x.compute_chunk_sizes()")
        # A reduction of a whole array is a pass of its own, since no block may be able to hold that.
        values = task.operands
        shapes = task.program.shapes([value.shape for value in values])
        whole = [node for node in task.program.reductions if node.attr is None or len(shapes[node.args[0]]) == 1]
        if all(getattr(value, "npartitions", 1) == 1 for value in values):
            whole = []
        if whole and any(is_masked(_sample(value)) for value in values):
            raise ValueError(masked.CANNOT_REDUCE)
        *stages, last = split(task.program, whole, keep=False)
        for stage, node in zip(stages, whole):
            (terms,) = _blockwise(task, stage.program, [values[index] for index in stage.reads])
            total = terms.sum(dtype="float64") if node.op == "sum" else getattr(terms, node.op)()
            values.append(total.astype(node.type))
        results = _blockwise(task, last.program, [values[index] for index in last.reads])
        return task.packed([_stretched(result, task) for result in results])


@dataclass(frozen=True, eq=False)
class _OnOneThread:
    """Dask keeps every core busy already."""

    function: Callable[..., Any]

    def __call__(self, *blocks: Any) -> Any:
        context = contextvars.Context()  # an empty one, so that no backend is forced
        context.run(threads.alone.set, True)
        return context.run(self.function, *blocks)


def _blockwise(task: Task, program: Program, inputs: list[Any]) -> list[Any]:
    """The program's results, as Dask arrays."""
    shapes = program.shapes([array.shape for array in inputs])
    shape = broadcast(shapes[node] for node in program.outputs)
    axes = range(-len(shape), 0)
    pairs = _paired(inputs, {node.attr for node in program.reductions})

    several = len(program.outputs) > 1
    formula = Formula(program, list(range(len(inputs))), Program.of([]), [], [], program, several, len(shape))
    apply = Call(Task(task.name, formula, (), inputs, task.library, shape, order=task.order)).apply
    # Blocks are of the kind that the inputs' are, and masked if any of those is.
    samples = [_sample(array) for array in inputs]
    like = max(samples, key=lambda x: (is_masked(x), not isinstance(x, np.ndarray)), default=np.empty(0))
    metas = [da.utils.meta_from_array(like, len(shape), types.numpy_dtype(node.type)) for node in program.outputs]
    result = da.blockwise(
        _OnOneThread(apply),
        tuple(axes),
        *pairs,
        name=f"{task.name}-{tokenize(str(program), task.order, *pairs)}",
        meta=metas[0],
        new_axes={axis: shape[axis] for axis in axes if not any(axis in (index or ()) for index in pairs[1::2])},
        concatenate=True,
    )
    if not several:
        return [result]
    return [result.map_blocks(operator.getitem, at, meta=meta) for at, meta in enumerate(metas)]


def _paired(inputs: Sequence[Any], whole: set[int]) -> list[Any]:
    """`blockwise`'s arguments: each input, then its axes counted from the end. The `whole` axes are left uncut."""
    lazy = {}
    for at, array in enumerate(inputs):
        if isinstance(array, da.Array):
            axes = range(-array.ndim, 0)
            if any(array.numblocks[axis] > 1 for axis in axes if axis in whole):
                array = array.rechunk(tuple(-1 if axis in whole else "auto" for axis in axes))
            lazy[at] = array
    cuts = {axis: x.chunks[axis] for x in lazy.values() for axis in range(-x.ndim, 0) if x.numblocks[axis] > 1}
    pairs = []
    for at, array in enumerate(inputs):
        axes = range(-array.ndim, 0)
        # An axis that is reduced or broadcast is the input's own: it neither aligns with nor sizes the result's.
        own = {axis for axis in axes if None in whole or axis in whole or array.shape[axis] == 1}
        index = tuple(100 * (at + 1) + axis if axis in own else axis for axis in axes)
        if at in lazy:
            pairs += [lazy[at], index]
        elif any(axis in cuts and array.shape[axis] != 1 for axis in axes):
            chunks = tuple(cuts.get(axis, -1) if array.shape[axis] != 1 else -1 for axis in axes)
            pairs += [da.from_array(array, chunks, asarray=False), index]
        else:  # every block needs all of it
            pairs += [array.copy(), None]
    return pairs


def _sample(array: Any) -> Any:
    return array._meta if isinstance(array, da.Array) else array


def _stretched(result: Any, task: Task) -> Any:
    """An operand that the formula ignores still shapes the result."""
    if result.ndim == len(task.shape) and not any(a < b or a > b for a, b in zip(result.shape, task.shape)):
        return result
    if any(map(math.isnan, task.shape)):
        return da.broadcast_arrays(result, *task.arrays)[0]
    return da.broadcast_to(result, task.shape)


BACKEND = DaskBackend()
