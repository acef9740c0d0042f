"""Where an array's elements lie in memory. All of it is integer arithmetic, so it works on `symbolic.Symbol`s too."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from actkit.ir.node import Axes
from actkit.ir.program import Shape
from actkit.schedule.symbolic import example_of, maximum


class Layout(NamedTuple):
    """Functions that read only `shape`, `strides` and `size` take a NumPy or CuPy array in its place."""

    shape: Shape
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    address: int  # of the first element
    swapped: bool = False  # the other byte order

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Axis(NamedTuple):
    """An axis of a loop over several arrays."""

    length: int
    strides: tuple[int, ...]  # of each array, in bytes


def fix_unit_strides(array: Layout) -> None:
    """Guard on a stride of one element now, as a planner would later. The arithmetic on it then folds away."""
    for length, stride in zip(array.shape, array.strides):
        if example_of(length) > 1 and example_of(stride) == array.itemsize:
            int(stride)


def broadcast_strides(array: Any, ndim: int) -> list[int]:
    """In bytes, with 0 for each axis that the array lacks or has only one element on."""
    own = [stride if length > 1 else 0 for length, stride in zip(array.shape, array.strides)]
    return [0] * (ndim - len(own)) + own


def axes_of(domain: Shape, arrays: Sequence[Layout]) -> list[Axis]:
    return list(map(Axis, domain, zip(*(broadcast_strides(array, len(domain)) for array in arrays))))


def merged(axes: Sequence[Axis], lead: int) -> list[Axis]:
    """The axes from the fastest in the memory of array number `lead` to the slowest, joined wherever all allow.

    Those of length 1 are left out, and none may be empty. Arrays that are contiguous in one order have a single axis.
    """
    found: list[Axis] = []
    moving = (axis for axis in axes[::-1] if axis.length > 1)
    for axis in sorted(moving, key=lambda axis: stride_key(axis.strides[lead])):
        if found and all(outer == inner * found[-1].length for outer, inner in zip(axis.strides, found[-1].strides)):
            found[-1] = Axis(found[-1].length * axis.length, found[-1].strides)
        else:
            found.append(axis)
    return found


def stride_key(stride: int) -> float:
    """A key that sorts axes from the fastest in memory to the slowest, with the broadcast ones last."""
    return abs(stride) or math.inf


def axis_order(shape: Shape, order: str, inputs: Sequence[Any]) -> list[int]:
    """The axes of a new result, from the slowest in memory to the fastest."""
    axes = list(range(len(shape)))
    if order != "K" or len(shape) < 2 or not inputs:
        return axes[::-1] if order == "F" else axes
    strides = broadcast_strides(max(inputs, key=lambda array: array.size), len(shape))[-len(shape) :]
    moving = iter(sorted((axis for axis in axes if strides[axis]), key=lambda axis: abs(strides[axis]), reverse=True))
    return [next(moving) if strides[axis] else axis for axis in axes]


def result_order(in_graph: Shape, axes: Axes, order: str, inputs: Sequence[Any]) -> list[int]:
    """The same for a result that has these axes of its shape in the graph."""
    positions = (axis - len(in_graph) for axis in axis_order(in_graph, order, inputs))
    own = [axis for axis in axes if -axis <= len(in_graph)]
    return [own.index(position) for position in positions if position in own]


def placed(array: Layout, axes: Axes, rank: int) -> Layout:
    """The same memory with its axes at these positions among `rank`, and a length of 1 at the others."""
    own = dict(zip(axes[::-1], zip(array.shape[::-1], array.strides[::-1])))
    pairs = [own.get(position, (1, 0)) for position in range(-rank, 0)]
    return array._replace(shape=tuple(length for length, _ in pairs), strides=tuple(stride for _, stride in pairs))


def dense_strides(shape: Shape, axes: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Those of an array with no gaps, whose axes lie in memory in the given order."""
    strides, stride = [0] * len(shape), itemsize
    for axis in reversed(axes):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def extent(array: Layout) -> tuple[int, int]:
    """The address of the lowest byte of an array that is not empty, and the address just past its highest."""
    low, high = array.address, array.address + array.itemsize
    for length, stride in zip(array.shape, broadcast_strides(array, len(array.shape))):
        reach = (length - 1) * stride
        low, high = (low + reach, high) if stride < 0 else (low, high + reach)
    return low, high


def extents_are_disjoint(a: Layout, b: Layout) -> bool:
    """If they are not, the elements may still only interleave."""
    if 0 in a.shape or 0 in b.shape:
        return True
    (a_low, a_high), (b_low, b_high) = extent(a), extent(b)
    return maximum(a_low - b_high, b_low - a_high) >= 0  # one comparison, so that their order makes no class


def coincide(array: Layout, out: Layout) -> bool:
    """Whether each element of `array` is the very one of `out` that is computed from it."""
    ndim = len(out.shape)
    return (
        array.itemsize == out.itemsize
        and array.address == out.address
        and len(array.shape) <= ndim
        and (1,) * (ndim - len(array.shape)) + tuple(array.shape) == tuple(out.shape)
        and broadcast_strides(array, ndim) == broadcast_strides(out, ndim)
    )


def overlaps_itself(shape: Shape, strides: Sequence[int], itemsize: int) -> bool:
    if 0 in shape:
        return False
    axes = sorted(((abs(stride), n) for stride, n in zip(strides, shape) if n > 1), key=lambda axis: axis[0])
    covered = itemsize
    for stride, length in axes:
        if stride < itemsize:
            return True
        if stride < covered:  # the axes interleave, so only the addresses can tell
            offsets = np.sort(sum(np.ix_(*(np.arange(int(n)) * int(step) for step, n in axes))), axis=None)
            return bool((np.diff(offsets) < itemsize).any())
        covered += stride * (length - 1)
    return False
