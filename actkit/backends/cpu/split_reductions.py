"""Reductions that one loop cannot do: those over several axes that do not merge, and those over a very long one.

Both are split in two. A first loop reduces one axis, or fixed pieces of it, and a second combines the partial results.
The pieces do not depend on the number of threads, so neither do the bits.
"""

from collections.abc import Sequence
from itertools import permutations

from actkit.backends.cpu.plan import MOST_CHANNELS
from actkit.backends.cpu.runtime.arrays import NumPyArrays
from actkit.ir import ops
from actkit.ir.node import Axes, Node, constant, input_node, make
from actkit.ir.ops import ARG_REDUCTIONS, REDUCTIONS, identity_of
from actkit.ir.program import Program, Shape, broadcast, last_axes, length_at, reduced_shape
from actkit.ir.rewrite import rewrite
from actkit.lower.simplify import first_extreme
from actkit.schedule import layout
from actkit.schedule.arrays import Array, layouts_of, shapes_of
from actkit.schedule.layout import Layout
from actkit.schedule.recorder import Recorder

# A row up to this long stays in a last-level cache between its passes, and takes a millisecond or so, which is soon
# enough for Ctrl-C. A longer one is cut into pieces that the threads share.
_LONGEST_CONTIGUOUS, _CONTIGUOUS_PIECE = 1 << 20, 1 << 16
# Strided rows are taken 64 at a time, so this many elements of each fill a second-level cache of 1 MB.
_LONGEST_STRIDED = _STRIDED_PIECE = 1 << 12
_LONGEST_WALKED, _MOST_BYTES_WALKED = 256, 1 << 21  # from here on, sweeps were as fast or up to three times faster
_LONG_ENOUGH_TO_REDUCE = 64  # four vectors; along a shorter axis, the partial results would be too many
_FOLD = 16  # that many runs of any length fill whole vectors of float32


def longest_fused(inputs: Sequence[Array], axis: int) -> int:
    """The most elements along this axis that one loop may reduce."""
    return _LONGEST_STRIDED if _is_strided(inputs, axis) else _LONGEST_CONTIGUOUS


def is_better_swept(inputs: Sequence[Array], axis: int) -> bool:
    """Whether the rows are strided, and each is spread over much memory.

    A sweep for each pass, in the order of memory, is then faster than all the passes over a few rows at a time.
    """
    largest = _largest(inputs)
    if -axis > len(largest.shape) or largest.strides[axis] == largest.itemsize:  # the usual case needs no more guards
        return False
    length = largest.shape[axis]
    is_spread = length > _LONGEST_WALKED and length * abs(largest.strides[axis]) > _MOST_BYTES_WALKED
    return is_spread and has_batch_inside(largest, axis)


def has_long_rows(inputs: Sequence[Array]) -> bool:
    return length_at(_largest(inputs).shape, -1) >= _CONTIGUOUS_PIECE and not _is_strided(inputs, -1)


def _is_strided(inputs: Sequence[Array], axis: int) -> bool:
    """Whether the planner would run the vectors along another axis."""
    if length_at(_largest(inputs).shape, axis) <= _LONGEST_STRIDED:  # then it makes no difference, and needs no guards
        return False
    return has_batch_inside(_largest(inputs), axis)


def has_batch_inside(array: Layout, axis: int) -> bool:
    """Whether neighbours in memory belong to more rows than would stay interleaved as channels."""
    return _inner_axis(array, axis).length > MOST_CHANNELS


def _largest(inputs: Sequence[Array]) -> Layout:
    return max(layouts_of(inputs), key=lambda array: array.size if array.shape else 0)


def _inner_axis(array: Layout, axis: int) -> layout.Axis:
    """The fastest of the other axes, merged, if it is faster than this one; else one of length 1."""
    axes = layout.axes_of(array.shape, [array])
    reduced, others = axes.pop(axis), layout.merged(axes, 0)
    return others[0] if others and 0 < abs(others[0].strides[0]) < abs(reduced.strides[0]) else layout.Axis(1, (0,))


def _fold_for(inputs: Sequence[Array], axis: int) -> int:
    """How many steps along the axis to load as one contiguous run, where a single step would leave lanes empty."""
    largest = _largest(inputs)
    inner = _inner_axis(largest, axis)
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
    if any(own.index(inner) != own.index(outer) + 1 for own in counting):  # an arg-reduction counts in C order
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


def reduce(recorder: Recorder[NumPyArrays], program: Program, inputs: list[Array]) -> list[Array]:
    """The outputs of a program that are all reductions over the same axes, of operands of one shape."""
    if 0 in (domain := broadcast(shapes_of(inputs))):
        identities = program.part(constant(identity_of(node), node.type) for node in program.outputs)
        return _in_one_loop(recorder, identities, [], reduced_shape(domain, program.outputs[0].axes))
    program, inputs = with_axes_merged(program, inputs)
    domain, axes = broadcast(shapes_of(inputs)), program.outputs[0].axes
    if len(axes) > 1:
        combined, partials = _one_axis_first(recorder, program, domain, inputs)
    elif domain[axes[0]] > longest_fused(inputs, axes[0]):
        combined, partials = _in_pieces(recorder, program, domain, inputs)
    else:
        return _in_one_loop(recorder, program, inputs, reduced_shape(domain, axes))
    if len(combined[0].axes) > 1:
        results = reduce(recorder, program.part(combined), partials)
    else:  # with one axis left there are few partial results, so a single loop takes them all
        results = _in_one_loop(recorder, program.part(combined), partials, reduced_shape(domain, axes))
    for array in partials:
        recorder.arrays.trace.release(array.reference)
    return results


def _in_one_loop(recorder: Recorder[NumPyArrays], program: Program, inputs: list[Array], shape: Shape) -> list[Array]:
    outputs = [recorder.temporary(shape, inputs, node.type.bits // 8) for node in program.outputs]
    recorder.run_loop(program, inputs, outputs)
    return outputs


def _one_axis_first(
    recorder: Recorder[NumPyArrays], program: Program, domain: Shape, inputs: list[Array]
) -> tuple[list[Node], list[Array]]:
    """Reduce the fastest axis, or if that is short the longest. Give the reductions that remain, and their inputs."""
    axes, order = program.outputs[0].axes, layout.axis_order(domain, "K", layouts_of(inputs))
    first = max(axes, key=lambda axis: order.index(axis + len(domain)))
    if domain[first] < _LONG_ENOUGH_TO_REDUCE:
        first = max(axes, key=domain.__getitem__)
    along_first = program.part(make(node.op, node.type, *node.args, attr=(first,)) for node in program.outputs)
    others = tuple(axis for axis in axes if axis != first)
    combined = [_combined(node, at, others) for at, node in enumerate(program.outputs)]
    return combined, reduce(recorder, along_first, inputs)


def _in_pieces(
    recorder: Recorder[NumPyArrays], program: Program, domain: Shape, inputs: list[Array]
) -> tuple[list[Node], list[Array]]:
    """Reduce each piece of a long axis. Give the reductions that remain, and their inputs.

    A whole piece has `fold` partial results, each of which takes every `fold`-th element. The remainder has one.
    """
    (axis,), rank = program.outputs[0].axes, len(domain)
    piece, fold = _STRIDED_PIECE if _is_strided(inputs, axis) else _CONTIGUOUS_PIECE, _fold_for(inputs, axis)
    whole, rest = domain[axis] // piece, domain[axis] % piece
    # To combine the partial results of an arg-reduction, each piece's extreme is needed too.
    arg_reductions = [node for node in program.outputs if node.op in ARG_REDUCTIONS]
    extremes = [ARG_REDUCTIONS[node.op](*node.args, attr=(axis,)) for node in arg_reductions]
    shape = _with_length(domain, axis, whole * fold + bool(rest))
    partials = [recorder.temporary(shape, inputs, node.type.bits // 8) for node in (*program.outputs, *extremes)]

    def in_pieces(array: Array, first: int, count: int, step: int, length: int) -> Array:
        own = array.layout.shape
        if step == 1 or not own or length_at(own, axis) != 1:
            return _pieces(array, rank, axis, first * piece, count, step, length)
        # An input that has one value for each row is repeated, so that its steps are contiguous runs too.
        copy = recorder.copied(array, _with_length(broadcast([own, (1,) * -axis]), axis, step), inputs)
        return _pieces(copy, rank, axis, 0, 1, step, 1)

    for first, count, step, length in [(0, whole, fold, piece // fold), (whole, 1, 1, rest)]:
        recorder.run_loop(
            program.part([*(node * step if node in arg_reductions else node for node in program.outputs), *extremes]),
            [in_pieces(array, first, count, step, length) for array in inputs],
            [_pieces(array, rank, axis, first * fold, count, step, 1) for array in partials],
        )

    found = [input_node(at, node.type) for at, node in enumerate((*program.outputs, *extremes))]
    combined = []
    for at, node in enumerate(program.outputs):
        if node in arg_reductions:
            extreme = found[len(program.outputs) + arg_reductions.index(node)]
            combined.append(first_extreme(node.op, extreme, found[at] + input_node(len(found), node.type), (axis,)))
        else:
            combined.append(_combined(node, at, (axis,)))
    if arg_reductions:  # the last input says where each partial result's elements start
        starts = (shape[axis], *[1] * (-1 - axis))
        partials.append(recorder.arrays.multiples(starts, piece, arg_reductions[0].type, fold))
    return combined, partials


def _combined(reduction: Node, at: int, axes: Axes) -> Node:
    """The reduction, from the partial results that are input number `at`."""
    op = REDUCTIONS[reduction.op].of_partials
    op = ops.sum_of_sums if op is ops.sum and reduction.type.is_float else op
    return make(op, reduction.type, input_node(at, reduction.type), attr=axes)


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis:][1:])


def _pieces(array: Array, rank: int, axis: int, start: int, count: int, fold: int, length: int) -> Array:
    """A view of the axis from `start` on as (count, length, fold), with the first and the last as new leading axes."""
    own = array.layout
    if length_at(own.shape, axis) == 1:
        return array
    own = layout.placed(own, last_axes(len(own.shape)), rank)
    stride = own.strides[axis]
    shape = count, fold, *_with_length(own.shape, axis, length)
    strides = stride * fold * length, stride, *_with_length(own.strides, axis, stride * fold)
    return Array(own._replace(shape=shape, strides=strides, address=own.address + start * stride))
