"""Reductions that one loop cannot do: those over several axes that do not merge, and those over a very long one.

Both take two levels. The first reduces one axis, or fixed pieces of it, and the second the partial results. The pieces
do not depend on the number of threads, so neither do the bits.
"""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np

from actkit.backends.cpu.plan import MOST_CHANNELS
from actkit.backends.cpu.runtime.arrays import Array, NumPyArrays
from actkit.backends.cpu.runtime.running import Jobs
from actkit.ir import ops, types
from actkit.ir.node import Axes, Node, constant, input_node, make
from actkit.ir.ops import ARG_REDUCTIONS, REDUCTIONS, identity_of
from actkit.ir.program import Program, Shape, broadcast, last_axes, length_at, reduced_shape
from actkit.ir.rewrite import rewrite
from actkit.ir.types import DType
from actkit.lower.simplify import first_extreme
from actkit.schedule import layout
from actkit.schedule.layout import Layout

# A slice up to this long stays in a last-level cache between its passes, and takes a millisecond or so, which is soon
# enough for Ctrl-C. A longer one is cut into pieces that the threads share.
_LONGEST_CONTIGUOUS, _CONTIGUOUS_PIECE = 1 << 20, 1 << 16
# Strided slices are taken 64 at a time, so this many elements of each fill a second-level cache of 1 MB.
_LONGEST_STRIDED = _STRIDED_PIECE = 1 << 12
_MOST_ROWS_WALKED, _MOST_BYTES_WALKED = 256, 1 << 21  # from here on, sweeps were as fast or up to three times faster
_LONG_ENOUGH_TO_REDUCE = 64  # four vectors; along a shorter axis, the partial results would be too many
_FOLD = 16  # rows of any length then fill whole vectors of float32
_COPIES = {size: Program.of([input_node(0, types.unsigned(8 * size))]) for size in (1, 2, 4, 8)}


def longest_fused(inputs: Sequence[Array], axis: int) -> int:
    """The most elements along this axis that one loop may reduce."""
    return _LONGEST_STRIDED if _is_strided(inputs, axis) else _LONGEST_CONTIGUOUS


def is_better_swept(inputs: Sequence[Array], axis: int) -> bool:
    """Whether the slices are strided, and each is spread over much memory.

    A sweep for each pass, in the order of memory, is then faster than all the passes over a few slices at a time.
    """
    largest = _largest(inputs)
    if -axis > len(largest.shape) or largest.strides[axis] == largest.itemsize:  # the usual case needs no more guards
        return False
    length = largest.shape[axis]
    is_spread = length > _MOST_ROWS_WALKED and length * abs(largest.strides[axis]) > _MOST_BYTES_WALKED
    return is_spread and has_batch_inside(largest, axis)


def _is_strided(inputs: Sequence[Array], axis: int) -> bool:
    """Whether the planner would run the vectors along another axis."""
    if length_at(_largest(inputs).shape, axis) <= _LONGEST_STRIDED:  # then it makes no difference, and needs no guards
        return False
    return has_batch_inside(_largest(inputs), axis)


def has_batch_inside(array: Layout, axis: int) -> bool:
    """Whether neighbours in memory belong to more slices than would stay interleaved as channels."""
    return inner_axis(array, axis).length > MOST_CHANNELS


def _largest(inputs: Sequence[Array]) -> Layout:
    return max((array.layout for array in inputs), key=lambda array: array.size if array.shape else 0)


def inner_axis(array: Layout, axis: int) -> layout.Axis:
    """The fastest of the other axes, merged, if it is faster than this one; else one of length 1."""
    axes = layout.axes_of(array.shape, [array])
    reduced, others = axes.pop(axis), layout.merged(axes, 0)
    return others[0] if others and 0 < abs(others[0].strides[0]) < abs(reduced.strides[0]) else layout.Axis(1, (0,))


def _fold_for(inputs: Sequence[Array], axis: int) -> int:
    """How many neighbouring rows to take side by side, where one alone would leave many lanes empty."""
    largest = _largest(inputs)
    inner = inner_axis(largest, axis)
    is_dense = largest.strides[axis] == inner.length * inner.strides[0]
    return _FOLD if MOST_CHANNELS < inner.length < _LONG_ENOUGH_TO_REDUCE and is_dense else 1


def with_axes_merged(program: Program, arrays: list[Array]) -> tuple[Program, list[Array]]:
    """Join each two axes that are always reduced together, and along which every array's memory runs on."""
    axes = {node: node.axes for node in program.reductions}
    while merge := next(filter(None, (_merge(axes, arrays, *pair) for pair in _pairs(axes))), None):
        gone, arrays = merge
        axes = {node: tuple(axis for axis in own if axis != gone) for node, own in axes.items()}
    if all(own == node.axes for node, own in axes.items()):
        return program, arrays

    def rule(old: Node, new: Node) -> Node | None:
        return make(new.op, new.type, *new.args, attr=axes[old]) if old in axes else None

    return program.part(rewrite(program.outputs, rule)), arrays


def _pairs(axes: dict[Node, Axes]) -> list[tuple[int, int]]:
    """The pairs of axes that each reduction has both or neither of. Those in C order come first."""
    pairs = sorted(permutations({axis for own in axes.values() for axis in own}, 2), key=lambda p: (p[0] > p[1], p))
    return [(a, b) for a, b in pairs if all((a in own) == (b in own) for own in axes.values())]


def _merge(axes: dict[Node, Axes], arrays: list[Array], outer: int, inner: int) -> tuple[int, list[Array]] | None:
    """The axis that is no longer reduced, and the arrays with its length moved to the inner one."""
    lengths = [(length_at(array.layout.shape, outer), length_at(array.layout.shape, inner)) for array in arrays]
    if all(length == 1 for length, _ in lengths):
        return outer, arrays
    counting = [own for node, own in axes.items() if node.op in ARG_REDUCTIONS and outer in own]
    if any(own.index(inner) != own.index(outer) + 1 for own in counting):  # positions are counted in C order
        return None
    common, merged = next(pair for pair in lengths if pair[0] != 1), []
    for array, pair in zip(arrays, lengths):
        shape, strides = list(array.layout.shape), array.layout.strides
        if pair != (1, 1):
            if pair != common or -inner > len(shape) or strides[outer] != strides[inner] * shape[inner]:
                return None
            shape[outer], shape[inner] = 1, pair[0] * pair[1]
        merged.append(array._replace(layout=array.layout._replace(shape=tuple(shape))))
    return outer, merged


class Levels:
    def __init__(self, library: NumPyArrays, jobs: Jobs) -> None:
        self._library, self._jobs, self._script = library, jobs, jobs.script

    def reduce(self, program: Program, inputs: list[Array]) -> list[Array]:
        """The outputs of a program that are all reductions over the same axes, of operands of one shape."""
        domain = broadcast(array.layout.shape for array in inputs)
        if 0 in domain:
            shape = reduced_shape(domain, program.outputs[0].axes)
            identities = program.part(constant(identity_of(node), node.type) for node in program.outputs)
            return self._run(identities, shape, [], shape)
        program, inputs = with_axes_merged(program, inputs)
        domain, axes = broadcast(array.layout.shape for array in inputs), program.outputs[0].axes
        if len(axes) > 1:
            return self._axis_by_axis(program, domain, inputs)
        if domain[axes[0]] > longest_fused(inputs, axes[0]):
            return self._in_pieces(program, domain, inputs)
        return self._run(program, domain, inputs, reduced_shape(domain, axes))

    def new(self, shape: Shape, like: Sequence[Array], type: DType) -> Array:
        axes = layout.axis_order(shape, "K", [array.layout for array in like])
        return self._library.new_temporary(
            shape, axes, types.numpy_dtype(types.unsigned(type.bits))
        )  # only its size counts

    def multiples(self, shape: Shape, step: int, type: DType, run: int = 1) -> Array:
        """Those of `step` from 0 on, along the first axis of this shape. Each begins a run of that many integers."""
        array = self._library.new_temporary(shape, range(len(shape)), types.numpy_dtype(type))
        self._script.call_python(_fill_with_multiples, array.reference, *map(self._script.new_int, (step, run)))
        return array

    def _run(self, program: Program, domain: Shape, inputs: list[Array], shape: Shape) -> list[Array]:
        outputs = [self.new(shape, inputs, node.type) for node in program.outputs]
        self._jobs.run(program, domain, [*inputs, *outputs])
        return outputs

    def _axis_by_axis(self, program: Program, domain: Shape, inputs: list[Array]) -> list[Array]:
        axes, order = program.outputs[0].axes, layout.axis_order(domain, "K", [array.layout for array in inputs])
        first = max(axes, key=lambda axis: order.index(axis + len(domain)))
        if domain[first] < _LONG_ENOUGH_TO_REDUCE:
            first = max(axes, key=domain.__getitem__)
        partials = self.reduce(
            program.part(make(n.op, n.type, *n.args, attr=(first,)) for n in program.outputs), inputs
        )
        others = tuple(axis for axis in axes if axis != first)
        combined = [_combined(node, at, others) for at, node in enumerate(program.outputs)]
        return self._second_level(program.part(combined), partials)

    def _in_pieces(self, program: Program, domain: Shape, inputs: list[Array]) -> list[Array]:
        """Each whole piece gives `fold` partial results, one for every `fold`-th element. The rest gives one."""
        (axis,), rank = program.outputs[0].axes, len(domain)
        piece, fold = _STRIDED_PIECE if _is_strided(inputs, axis) else _CONTIGUOUS_PIECE, _fold_for(inputs, axis)
        whole, rest = domain[axis] // piece, domain[axis] % piece
        # Combining positions needs each piece's extreme too.
        positions = [node for node in program.outputs if node.op in ARG_REDUCTIONS]
        extremes = [ARG_REDUCTIONS[node.op](*node.args, attr=(axis,)) for node in positions]
        shape = _with_length(domain, axis, whole * fold + bool(rest))
        partials = [self.new(shape, inputs, node.type) for node in (*program.outputs, *extremes)]

        for first, count, step, length in [(0, whole, fold, piece // fold), (whole, 1, 1, rest)]:
            repeated = [self._repeated(array, inputs, axis, step) for array in inputs]
            views = [
                _pieces(array, rank, axis, first * piece, count, step, length)
                if copy is None
                else _pieces(copy, rank, axis, 0, 1, step, 1)
                for array, copy in zip(inputs, repeated)
            ]
            views += [_pieces(array, rank, axis, first * fold, count, step, 1) for array in partials]
            outputs = [*(node * step if node in positions else node for node in program.outputs), *extremes]
            self._jobs.run(program.part(outputs), (count, step, *_with_length(domain, axis, length)), views)

        found = [input_node(at, node.type) for at, node in enumerate((*program.outputs, *extremes))]
        combined = [
            _combined(node, at, (axis,)) if node not in positions else node for at, node in enumerate(program.outputs)
        ]
        for node, extreme in zip(positions, found[len(program.outputs) :]):
            at = program.outputs.index(node)
            combined[at] = first_extreme(node.op, extreme, found[at] + input_node(len(found), node.type), (axis,))
        if positions:
            partials.append(self.multiples((shape[axis], *[1] * (-1 - axis)), piece, positions[0].type, fold))
        return self._second_level(program.part(combined), partials)

    def _repeated(self, array: Array, inputs: list[Array], axis: int, times: int) -> Array | None:
        """A copy, that many times along the axis, of an input with one value for each slice. Its rows then fold too."""
        own = array.layout
        if times == 1 or not own.shape or length_at(own.shape, axis) != 1:
            return None
        shape, type = _with_length(broadcast([own.shape, (1,) * -axis]), axis, times), types.unsigned(8 * own.itemsize)
        copy = self.new(shape, inputs, type)
        self._jobs.run(_COPIES[own.itemsize], shape, [array, copy])
        return copy

    def _second_level(self, program: Program, partials: list[Array]) -> list[Array]:
        """With one axis left there are few partial results, so a single loop takes them all."""
        domain, axes = partials[0].layout.shape, program.outputs[0].axes
        results = (
            self.reduce(program, partials)
            if len(axes) > 1
            else self._run(program, domain, partials, reduced_shape(domain, axes))
        )
        for array in partials:
            self._script.release(array.reference)
        return results


def _combined(reduction: Node, at: int, axes: Axes) -> Node:
    """The reduction, from the partial results that are input number `at`."""
    op = REDUCTIONS[reduction.op].of_partials
    op = ops.sum_of_sums if op is ops.sum and reduction.type.is_float else op
    return make(op, reduction.type, input_node(at, reduction.type), attr=axes)


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis:][1:])


def _pieces(array: Array, rank: int, axis: int, start: int, count: int, fold: int, length: int) -> Array:
    """A view of the axis from `start` on as (count, length, fold), with the first and the last as new leading axes."""
    own: Layout = array.layout
    if length_at(own.shape, axis) == 1:
        return array
    own = layout.placed(own, last_axes(len(own.shape)), rank)
    stride = own.strides[axis]
    shape = count, fold, *_with_length(own.shape, axis, length)
    strides = stride * fold * length, stride, *_with_length(own.strides, axis, stride * fold)
    return Array(own._replace(shape=shape, strides=strides, address=own.address + start * stride))


def _fill_with_multiples(array: Any, step: int, run: int) -> None:
    count, offset = np.divmod(np.arange(array.size), run)
    np.add(count * step, offset, out=array.reshape(-1))
