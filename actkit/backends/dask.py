"""The Dask backend. An element-wise formula is one layer of Dask's tasks, each of which runs it on a block.

A reduction that is returned, or that spans a whole array, is computed for each block, and Dask combines those partial
results in a tree. The scheduler cuts the program into stages at such reductions. For any other reduction, the input is
rechunked so that a block holds whole rows.
"""

import contextvars
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from actkit.backends import masked, registry
from actkit.backends.plug_ins import Apply
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.ir import ops, types
from actkit.ir.formula import NO_ELEMENTS, Formula, without_dropped_axes
from actkit.ir.node import Node, walk
from actkit.ir.ops import ARG_REDUCTIONS, REDUCTIONS
from actkit.ir.program import Program, Shape, broadcast, laid_out, last_axes, length_at
from actkit.ir.types import DType
from actkit.lower.simplify import simplified
from actkit.schedule import stages
from actkit.support import threads
from actkit.support.libraries import is_masked

_UNKNOWN_LENGTH = "the kernel needs a length that Dask does not know yet; call x.compute_chunk_sizes()"
_PRICE_OF_STORING = 64  # in operations: Dask holds a stored value's blocks until their last use, or spills them


class DaskBackend(BuiltInBackend):
    name = "dask"

    def run_task(self, task: Task) -> Any:
        formula, shapes = task.formula, [array.shape for array in task.arrays]
        counts, in_graph = formula.counts(shapes), formula.shapes(shapes).in_graph
        if any(math.isnan(counts[index]) for index in formula.scalar_inputs if index < len(counts)):
            raise ValueError(_UNKNOWN_LENGTH)
        program, inputs = task.program, task.program_inputs(task.arrays)
        if in_trees := _reduced_in_trees(program, inputs, formula.returns_reductions):
            if any(is_masked(_meta_of(value)) for value in inputs):
                raise ValueError(masked.CANNOT_REDUCE)
            rewritten = simplified(program, [ops.fast_path], [node for node in in_trees if node.op in ARG_REDUCTIONS])
            inputs = rewritten.inputs(inputs, program.shapes([value.shape for value in inputs]), _multiples)
            in_trees = _reduced_in_trees(program := rewritten.program, inputs, formula.returns_reductions)
        results: dict[int, Any] = {}

        def run_stage(stage: stages.Stage, inputs: list[Any]) -> list[Any]:
            if stage.reduces:
                return _in_a_tree(task, stage.program, inputs)
            values = _blockwise(task, stage.program, inputs)
            results.update(zip(stage.results, values))
            return values

        # Reductions share a stage, and so a pass over the blocks, if their operands have the same inputs and axes.
        placements = {node: stages.Placement((node.axes, _arrays_in(node, inputs))) for node in in_trees}
        planned = stages.schedule(program, placements, _finals(formula, in_graph), _PRICE_OF_STORING)
        stages.run(planned, zip(program.inputs, inputs), run_stage)
        outputs = [_broadcast_to(results[at], shape, task) for at, shape in enumerate(in_graph)]
        for at, op in formula.needing_elements:
            if math.isnan(counts[at]):
                outputs = _refusing_empty(task, at, op, outputs)
        return task.packed([*map(without_dropped_axes, outputs, formula.results)])


def _finals(formula: Formula, shapes: Sequence[Shape]) -> stages.Finals:
    """Results share their tasks if they have one shape and one mask. Those that are reduced come first, each alone."""
    groups: dict[Any, list[int]] = {}
    for at, result in sorted(enumerate(formula.results), key=lambda each: not each[1].is_reduced):
        arrays = frozenset(formula.arrays_of(at)) if formula.shapes_may_differ else None
        groups.setdefault(at if result.is_reduced else (arrays, repr(shapes[at])), []).append(at)  # a length may be NaN
    return tuple(map(tuple, groups.values()))


def _refusing_empty(task: Task, count: int, op: str, results: list[Any]) -> list[Any]:
    """The results, made to raise when they are computed if a length that Dask does not know yet turns out to be 0."""
    formula, message = task.formula, f"{task.name}: {NO_ELEMENTS.format(op)}"
    arrays = [task.arrays[node.index] for node in walk([formula.measured.outputs[count]]) if node.op is ops.input]
    lengths = [
        _length(x, axis) for x in arrays for axis in formula.counted_axes[count] if math.isnan(length_at(x.shape, axis))
    ]
    pairs = [each for length in lengths for each in (length, ())]
    return [
        da.blockwise(_unless_empty, last_axes(y.ndim), y, last_axes(y.ndim), *pairs, meta=y._meta, message=message)
        for y in results
    ]


def _length(array: Any, axis: int) -> Any:
    """A 0-d array, which is 0 only if the axis is empty."""
    axes, meta = last_axes(array.ndim), np.empty((0,) * array.ndim, np.int64)
    return da.blockwise(
        _block_length, axes, array, axes, meta=meta, adjust_chunks=dict.fromkeys(axes, 1), at=axis
    ).sum()


def _block_length(block: Any, at: int) -> Any:
    return np.full((1,) * block.ndim, block.shape[at], np.int64)


def _unless_empty(block: Any, *lengths: Any, message: str) -> Any:
    if block.size and not all(lengths):
        raise ValueError(message)
    return block


def _reduced_in_trees(program: Program, inputs: list[Any], returns_reductions: bool) -> list[Node]:
    """The reductions that are combined from partial results. Rechunking for them would gather too much in one block."""
    if all(math.prod(getattr(value, "numblocks", ())) == 1 for value in inputs):
        return []
    shapes = program.shapes([value.shape for value in inputs])
    return [node for node in program.reductions if returns_reductions or len(node.axes) == len(shapes[node.args[0]])]


def _arrays_in(reduction: Node, inputs: list[Any]) -> frozenset[Node]:
    """The inputs that give a reduction's operand its shape, and the reductions beneath it that may."""
    nodes = walk(reduction.args, args=lambda node: () if node.op in REDUCTIONS else node.args)
    arrays = frozenset(node for node in nodes if node.op is ops.input and inputs[node.index].ndim)
    return arrays | {node for node in nodes if node.op in REDUCTIONS and (node.axes != reduction.axes or not arrays)}


def _in_a_tree(task: Task, program: Program, inputs: list[Any]) -> list[Any]:
    """The outputs of a program that are all reductions over the same axes."""
    results = []
    for node, partial in zip(program.outputs, _blockwise(task, program, inputs, per_block=program.outputs)):
        op = REDUCTIONS[node.op].of_partials
        axes = tuple(axis + partial.ndim for axis in node.axes)
        type = types.float64 if op in (ops.sum, ops.prod) and node.type.is_float else node.type
        # Dask's own min and max fail on a block that is empty along an axis which is kept.
        combine = getattr(np, op.name) if op is not ops.prod else _quiet_product
        results.append(da.reduction(partial, combine, combine, axes, True, types.numpy_dtype(type)).astype(node.type))
    return results


def _quiet_product(partials: Any, axis: Any, keepdims: bool, dtype: Any) -> Any:
    """The plain product may overflow, which the formula then detects and corrects."""
    with np.errstate(all="ignore"):
        return np.prod(partials, axis, dtype, keepdims=keepdims)


def _multiples(shape: Shape, step: int, type: DType) -> Any:
    """0, step, 2 * step and so on along the first axis, from which an arg-reduction makes its indices."""
    if math.isnan(shape[0] * step):
        raise ValueError(_UNKNOWN_LENGTH)
    return (da.arange(shape[0], dtype=type) * step)[(slice(None), *[None] * (len(shape) - 1))]


@dataclass(frozen=True, eq=False)
class _OnOneThread:
    """A function of blocks that uses one thread, since Dask keeps every core busy already."""

    function: Callable[..., Any]
    description: str  # of all that the function's results depend on, beside the blocks

    def __dask_tokenize__(self) -> str:
        """Dask would otherwise hash the formula's compiled code, which changes as it runs."""
        return self.description

    def __call__(self, *blocks: Any) -> Any:
        context = contextvars.Context()  # an empty one, so that no backend is forced
        context.run(threads.is_single_threaded.set, True)
        return context.run(self.function, *blocks)


def _blockwise(task: Task, program: Program, inputs: list[Any], per_block: Sequence[Node] = ()) -> list[Any]:
    """The program's results, as Dask arrays. The reductions `per_block` give one value for each block."""
    shapes = program.shapes([array.shape for array in inputs])
    shape = broadcast(shapes[node] for node in program.outputs)
    axes = range(-len(shape), 0)
    pairs = _paired(inputs, {axis for node in program.reductions if node not in per_block for axis in node.axes})
    new_axes = _new_axes(shape, pairs)

    apply = Apply(registry.run, task.name, Formula.of_program(program, len(shape)), (), len(inputs), task.order)
    # Blocks are of the kind that the inputs' are, and masked if any of those is.
    examples = [_meta_of(array) for array in inputs]
    like = max(examples, key=lambda x: (is_masked(x), not isinstance(x, np.ndarray)), default=np.empty(0))
    metas = [da.utils.meta_from_array(like, len(shape), types.numpy_dtype(node.type)) for node in program.outputs]
    result = da.blockwise(
        _OnOneThread(apply, f"{task.order} {program}"),
        tuple(axes),
        *pairs,
        token=task.name,  # not `name`: query planning rewrites a layer's inputs only if its name changes with them
        meta=metas[0],
        new_axes=new_axes,
        adjust_chunks={axis: 1 for node in per_block for axis in node.axes if axis not in new_axes} or None,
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
        own = {axis for axis in axes if axis in whole or array.shape[axis] == 1}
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


def _meta_of(array: Any) -> Any:
    return array._meta if isinstance(array, da.Array) else array


def _broadcast_to(result: Any, shape: Shape, task: Task) -> Any:
    """The result, broadcast to its shape. An operand that the formula ignores still has a say in that."""
    result = laid_out(result, last_axes(result.ndim), len(shape))
    if not any(a == 1 != b for a, b in zip(result.shape, shape)):
        return result
    if any(map(math.isnan, shape)):
        others = task.arrays
    else:
        chunks = tuple(cuts if sum(cuts) == length else (length,) for cuts, length in zip(result.chunks, shape))
        others = [da.empty(shape, dtype=bool, chunks=chunks)]
    # `da.broadcast_to` drops masks, refuses unknown lengths, and is missing under query planning.
    pairs, axes = _paired([result, *others], set()), range(-len(shape), 0)
    meta = da.utils.meta_from_array(result._meta, len(axes))
    new_axes = _new_axes(shape, pairs)
    return da.blockwise(_broadcast_block, tuple(axes), *pairs, meta=meta, new_axes=new_axes, concatenate=True)


def _broadcast_block(block: Any, *others: Any) -> Any:
    shape = np.broadcast_shapes(block.shape, *(other.shape for other in others))
    data = np.broadcast_to(block, shape)
    return np.ma.MaskedArray(data, np.broadcast_to(np.ma.getmask(block), shape)) if is_masked(block) else data


BACKEND = DaskBackend()
