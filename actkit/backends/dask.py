"""The Dask backend: one layer of tasks, each of which runs the kernel on a block."""

import contextvars
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from actkit.backends import masked, registry, scheduler, threads
from actkit.backends.libraries import is_masked
from actkit.backends.protocol import Apply, BuiltInBackend
from actkit.backends.task import Launch, Task
from actkit.graph import types
from actkit.graph.formula import Formula
from actkit.graph.node import Node
from actkit.graph.program import Program, Shape, broadcast

_PRICE_OF_STORING = 64  # in operations: Dask holds a stored value's blocks until their last use, or spills them


class DaskBackend(BuiltInBackend):
    name = "dask"

    def prepare(self, task: Task) -> Launch:
        return lambda *operands: _lazily(task.with_operands(operands))


def _lazily(task: Task) -> Any:
    if any(map(math.isnan, task.formula.counts([array.shape for array in task.arrays]))):
        raise ValueError("the kernel needs a length that Dask does not know yet; call x.compute_chunk_sizes()")
    inputs = task.program_inputs(task.arrays)
    whole = _whole_reductions(task.program, inputs)
    if whole and any(is_masked(_sample(value)) for value in inputs):
        raise ValueError(masked.CANNOT_REDUCE)

    def run_stage(stage: scheduler.Stage, inputs: list[Any]) -> list[Any]:
        if not stage.reduces:
            return _blockwise(task, stage.program, inputs)
        (node,) = stage.program.outputs
        (terms,) = _blockwise(task, stage.program.part(node.args), inputs)
        total = (
            terms.sum(dtype="float64" if node.type in types.FLOATS else node.type)
            if node.op == "sum"
            else getattr(terms, node.op)()
        )
        return [total.astype(node.type)]

    placements = {node: scheduler.Placement(group=number) for number, node in enumerate(whole)}
    stages = scheduler.schedule(task.program, placements, _PRICE_OF_STORING)
    results = _blockwise(task, stages[-1].program, scheduler.run_all_but_last(stages, inputs, run_stage))
    return task.packed([_stretched(result, task) for result in results])


def _whole_reductions(program: Program, inputs: list[Any]) -> list[Node]:
    """Each of these is a stage of its own, since no block may be able to hold a whole array."""
    if all(math.prod(getattr(value, "numblocks", ())) == 1 for value in inputs):
        return []
    shapes = program.shapes([value.shape for value in inputs])
    return [node for node in program.reductions if node.attr is None or len(shapes[node.args[0]]) == 1]


@dataclass(frozen=True, eq=False)
class _OnOneThread:
    """Dask keeps every core busy already."""

    function: Callable[..., Any]
    description: str  # of all that the function's results depend on, beside the blocks

    def __dask_tokenize__(self) -> str:
        """Dask would otherwise hash the formula's compiled code, which changes as it runs."""
        return self.description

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

    apply = Apply(registry.run, task.name, Formula.of_program(program, len(shape)), (), len(inputs), task.order)
    # Blocks are of the kind that the inputs' are, and masked if any of those is.
    samples = [_sample(array) for array in inputs]
    like = max(samples, key=lambda x: (is_masked(x), not isinstance(x, np.ndarray)), default=np.empty(0))
    metas = [da.utils.meta_from_array(like, len(shape), types.numpy_dtype(node.type)) for node in program.outputs]
    result = da.blockwise(
        _OnOneThread(apply, f"{task.order} {program}"),
        tuple(axes),
        *pairs,
        token=task.name,  # not `name`: query planning rewrites a layer's inputs only if its name changes with them
        meta=metas[0],
        new_axes=_new_axes(shape, pairs),
        concatenate=True,
    )
    if len(metas) == 1:
        return [result]
    return [result.map_blocks(operator.getitem, at, meta=meta) for at, meta in enumerate(metas)]


def _paired(inputs: Sequence[Any], whole: set[int]) -> list[Any]:
    """`blockwise`'s arguments: each input, then its axes counted from the end. The `whole` axes are left uncut."""
    lazy = {}
    for at, array in enumerate(inputs):
        if isinstance(array, da.Array):
            axes = range(-array.ndim, 0)
            # Unknown chunks cannot be rechunked, so `blockwise` is left to join those along a whole axis.
            if any(array.numblocks[axis] > 1 for axis in axes if axis in whole) and not math.isnan(array.size):
                array = array.rechunk(tuple(-1 if axis in whole else "auto" for axis in axes))
            lazy[at] = array
    cut = [(axis, x) for x in lazy.values() for axis in range(-x.ndim, 0) if x.numblocks[axis] > 1]
    cuts = {axis: x.chunks[axis] for axis, x in cut if axis not in whole}
    unknown = {axis for axis, x in cut if axis not in whole and math.isnan(x.shape[axis])}
    pairs = []
    for at, array in enumerate(inputs):
        axes = range(-array.ndim, 0)
        # An axis that is reduced or broadcast is the input's own: it neither aligns with nor sizes the result's.
        own = {axis for axis in axes if None in whole or axis in whole or array.shape[axis] == 1}
        index = tuple(100 * (at + 1) + axis if axis in own else axis for axis in axes)
        if lengths := [array.shape[axis] for axis in axes if axis in unknown and array.shape[axis] > 1]:
            raise ValueError(
                f"an axis of length {lengths[0]} must be cut to match chunks whose sizes Dask does not know yet; "
                "call x.compute_chunk_sizes()"
            )
        if at in lazy:
            pairs += [lazy[at], index]
        elif any(axis in cuts and array.shape[axis] != 1 for axis in axes):
            chunks = tuple(cuts.get(axis, -1) if array.shape[axis] != 1 else -1 for axis in axes)
            pairs += [da.from_array(array, chunks, asarray=False), index]
        else:  # every block needs all of it
            pairs += [array.copy(), None]
    return pairs


def _new_axes(shape: Shape, pairs: list[Any]) -> dict[int, int]:
    """The lengths of the result's axes along which no input is cut."""
    indices = {axis for index in pairs[1::2] for axis in index or ()}
    return {axis: shape[axis] for axis in range(-len(shape), 0) if axis not in indices}


def _sample(array: Any) -> Any:
    return array._meta if isinstance(array, da.Array) else array


def _stretched(result: Any, task: Task) -> Any:
    """An operand that the formula ignores still shapes the result."""
    if result.ndim == len(task.domain) and not any(a < b or a > b for a, b in zip(result.shape, task.domain)):
        return result
    if any(map(math.isnan, task.domain)):
        others = task.arrays
    else:
        own = [(1,)] * (len(task.domain) - result.ndim) + [*result.chunks]
        chunks = tuple(cuts if sum(cuts) == length else (length,) for cuts, length in zip(own, task.domain))
        others = [da.empty(task.domain, dtype=bool, chunks=chunks)]
    # `da.broadcast_to` drops masks, refuses unknown lengths, and is missing under query planning.
    pairs, axes = _paired([result, *others], set()), range(-len(task.domain), 0)
    meta = da.utils.meta_from_array(result._meta, len(axes))
    new_axes = _new_axes(task.domain, pairs)
    return da.blockwise(_stretched_block, tuple(axes), *pairs, meta=meta, new_axes=new_axes, concatenate=True)


def _stretched_block(block: Any, *others: Any) -> Any:
    shape = np.broadcast_shapes(block.shape, *(other.shape for other in others))
    data = np.broadcast_to(block, shape)
    return np.ma.MaskedArray(data, np.broadcast_to(np.ma.getmask(block), shape)) if is_masked(block) else data


BACKEND = DaskBackend()
