"""Reductions that one loop cannot do: those over several axes that do not merge, and those over a very long one.

Both take two levels. The first reduces one axis, or fixed pieces of it, and the second the partial results. The pieces
do not depend on the number of threads, so neither do the bits.
"""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np

from actkit.backends import layout
from actkit.backends.cpu.arrays import Array, NumPyArrays
from actkit.backends.cpu.plan import MOST_CHANNELS
from actkit.backends.cpu.running import Jobs
from actkit.backends.layout import Layout
from actkit.graph import types
from actkit.graph.evaluate import identity_of
from actkit.graph.node import Node, constant, make
from actkit.graph.operations import POSITIONS, REDUCTIONS
from actkit.graph.program import Axes, Program, Shape, broadcast, last_axes, length_at, reduced_shape
from actkit.graph.rewrites import first_extreme

# A slice up to this long stays in a last-level cache between its passes, and takes a millisecond or so, which is soon
# enough for Ctrl-C. A longer one is cut into pieces that the threads share.
_LONGEST_CONTIGUOUS, _CONTIGUOUS_PIECE = 1 << 20, 1 << 16
# Strided slices are taken 64 at a time, so this many elements of each fill a second-level cache of 1 MB.
_LONGEST_STRIDED = _STRIDED_PIECE = 1 << 12
_LONG_ENOUGH_TO_REDUCE = 64  # four vectors; along a shorter axis, the partial results would be too many


def longest_fused(inputs: Sequence[Array], axis: int) -> int:
    """The most elements along this axis that one loop may reduce."""
    return _LONGEST_STRIDED if _is_strided(inputs, axis) else _LONGEST_CONTIGUOUS


def _is_strided(inputs: Sequence[Array], axis: int) -> bool:
    """Whether the planner would run the vectors along another axis, whatever the length of this one."""
    lead = max((array.layout for array in inputs), key=lambda array: array.size if array.shape else 0)
    if length_at(lead.shape, axis) <= _LONGEST_STRIDED:  # then it makes no difference, and needs no more guards
        return False
    axes = layout.axes_of(lead.shape, [lead])
    reduced, others = axes.pop(axis), layout.merged(axes, 0)
    return any(
        0 < abs(each.strides[0]) < abs(reduced.strides[0]) and each.length > MOST_CHANNELS for each in others[:1]
    )


def with_axes_merged(program: Program, arrays: list[Array]) -> tuple[Program, list[Array]]:
    """Join each two axes that are always reduced together, and along which every array's memory runs on."""
    axes = {node: node.attr for node in program.reductions}
    while merge := next(filter(None, (_merge(axes, arrays, *pair) for pair in _pairs(axes))), None):
        gone, arrays = merge
        axes = {node: tuple(axis for axis in own if axis != gone) for node, own in axes.items()}
    if all(own == node.attr for node, own in axes.items()):
        return program, arrays
    done: dict[Node, Node] = {}
    for node in program.nodes:
        done[node] = make(node.op, node.type, *(done[arg] for arg in node.args), attr=axes.get(node, node.attr))
    return program.part(done[node] for node in program.outputs), arrays


def _pairs(axes: dict[Node, Axes]) -> list[tuple[int, int]]:
    """The pairs of axes that each reduction has both or neither of. Those in C order come first."""
    pairs = sorted(permutations({axis for own in axes.values() for axis in own}, 2), key=lambda p: (p[0] > p[1], p))
    return [(a, b) for a, b in pairs if all((a in own) == (b in own) for own in axes.values())]


def _merge(axes: dict[Node, Axes], arrays: list[Array], outer: int, inner: int) -> tuple[int, list[Array]] | None:
    """The axis that is no longer reduced, and the arrays with its length moved to the inner one."""
    lengths = [(length_at(array.layout.shape, outer), length_at(array.layout.shape, inner)) for array in arrays]
    if all(length == 1 for length, _ in lengths):
        return outer, arrays
    counting = [own for node, own in axes.items() if node.op in POSITIONS and outer in own]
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
            shape = reduced_shape(domain, program.outputs[0].attr)
            identities = program.part(constant(identity_of(node), node.type) for node in program.outputs)
            return self._run(identities, shape, [], shape)
        program, inputs = with_axes_merged(program, inputs)
        domain, axes = broadcast(array.layout.shape for array in inputs), program.outputs[0].attr
        if len(axes) > 1:
            return self._axis_by_axis(program, domain, inputs)
        if domain[axes[0]] > longest_fused(inputs, axes[0]):
            return self._in_pieces(program, domain, inputs)
        return self._run(program, domain, inputs, reduced_shape(domain, axes))

    def new(self, shape: Shape, like: Sequence[Array], type: str) -> Array:
        axes = layout.axis_order(shape, "K", [array.layout for array in like])
        return self._library.new_temporary(
            shape, axes, types.numpy_dtype(f"uint{types.BITS[type]}")
        )  # only its size counts

    def multiples(self, shape: Shape, step: int, type: str) -> Array:
        """Those of `step` from 0 on, along the first axis of this shape."""
        array = self._library.new_temporary(shape, range(len(shape)), types.numpy_dtype(type))
        self._script.call_python(_fill_with_multiples, array.reference, self._script.new_int(step))
        return array

    def _run(self, program: Program, domain: Shape, inputs: list[Array], shape: Shape) -> list[Array]:
        outputs = [self.new(shape, inputs, node.type) for node in program.outputs]
        self._jobs.run(program, domain, [*inputs, *outputs])
        return outputs

    def _axis_by_axis(self, program: Program, domain: Shape, inputs: list[Array]) -> list[Array]:
        axes, order = program.outputs[0].attr, layout.axis_order(domain, "K", [array.layout for array in inputs])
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
        ((axis,), rank) = program.outputs[0].attr, len(domain)
        piece = _STRIDED_PIECE if _is_strided(inputs, axis) else _CONTIGUOUS_PIECE
        whole, rest = domain[axis] // piece, domain[axis] % piece
        # A position needs each piece's extreme too.
        extremes = {
            n: make(n.op[3:], n.args[0].type, *n.args, attr=n.attr) for n in program.outputs if n.op in POSITIONS
        }
        first = program.part([*program.outputs, *extremes.values()])
        shape = _with_length(domain, axis, whole + bool(rest))
        partials = [self.new(shape, inputs, node.type) for node in first.outputs]
        for start, count, length in [(0, whole, piece), (whole, 1, rest)]:
            pieces = [_pieces(array, rank, axis, start * piece, count, length) for array in inputs]
            targets = [_pieces(array, rank, axis, start, count, 1) for array in partials]
            self._jobs.run(first, (count, *_with_length(domain, axis, length)), [*pieces, *targets])

        combined, found = [], [make("input", node.type, attr=at) for at, node in enumerate(first.outputs)]
        for at, node in enumerate(program.outputs):
            if node in extremes:
                position = found[at] + make("input", node.type, attr=len(found))
                combined.append(
                    first_extreme(node.op, found[len(program.outputs) + [*extremes].index(node)], position, (axis,))
                )
            else:
                combined.append(_combined(node, at, (axis,)))
        if extremes:
            partials.append(self.multiples((shape[axis], *[1] * (-1 - axis)), piece, next(iter(extremes)).type))
        return self._second_level(program.part(combined), partials)

    def _second_level(self, program: Program, partials: list[Array]) -> list[Array]:
        """With one axis left there are few partial results, so a single loop takes them all."""
        domain, axes = partials[0].layout.shape, program.outputs[0].attr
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
    return make(REDUCTIONS[reduction.op].of_partials, reduction.type, make("input", reduction.type, attr=at), attr=axes)


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis:][1:])


def _pieces(array: Array, rank: int, axis: int, start: int, count: int, length: int) -> Array:
    """A view of `count` pieces of the axis from `start` on, with a new first axis that runs over them."""
    own: Layout = array.layout
    if length_at(own.shape, axis) == 1:
        return array
    own = layout.placed(own, last_axes(len(own.shape)), rank)
    shape, strides = (count, *_with_length(own.shape, axis, length)), (own.strides[axis] * length, *own.strides)
    return Array(own._replace(shape=shape, strides=strides, address=own.address + start * own.strides[axis]))


def _fill_with_multiples(array: Any, step: int) -> None:
    np.multiply(np.arange(array.size), step, out=array.reshape(-1))
