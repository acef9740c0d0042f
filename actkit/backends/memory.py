"""Strides and overlap of arrays in memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from actkit.graph.program import Shape

OUTS_OVERLAP = "two arrays in out overlap; give each result its own"


def broadcast_strides(array: Any, ndim: int) -> list[int]:
    """In bytes, with 0 for each axis that the array lacks or has only one element on."""
    own = [stride if length > 1 else 0 for length, stride in zip(array.shape, array.strides)]
    return [0] * (ndim - len(own)) + own


def axis_order(shape: Shape, order: str, inputs: Sequence[Any]) -> list[int]:
    """The axes of a new result, from the slowest in memory to the fastest."""
    axes = list(range(len(shape)))
    if order != "K" or len(shape) < 2 or not inputs:
        return axes[::-1] if order == "F" else axes
    strides = broadcast_strides(max(inputs, key=lambda array: array.size), len(shape))
    moving = iter(sorted((axis for axis in axes if strides[axis]), key=lambda axis: -abs(strides[axis])))
    return [next(moving) if strides[axis] else axis for axis in axes]


def allocator(empty: Any, shape: Shape, axes: list[int], dtype: Any) -> Callable[[], Any]:
    """A function that makes a new array whose axes lie in memory in the given order."""
    if axes == sorted(axes):
        return partial(empty, shape, dtype)
    if axes == sorted(axes, reverse=True):
        return partial(empty, shape, dtype, order="F")
    stored, back = [shape[axis] for axis in axes], [axes.index(axis) for axis in range(len(axes))]
    return lambda: empty(stored, dtype).transpose(back)


def overlaps_itself(shape: Shape, strides: Sequence[int], itemsize: int) -> bool:
    if 0 in shape:
        return False
    axes = sorted((abs(stride), length) for stride, length in zip(strides, shape) if length > 1)
    extent = itemsize
    for stride, length in axes:
        if stride < itemsize:
            return True
        if stride < extent:  # the axes interleave, so only the addresses can tell
            offsets = np.sort(sum(np.ix_(*(np.arange(length) * stride for stride, length in axes))), axis=None)
            return bool((np.diff(offsets) < itemsize).any())
        extent += stride * (length - 1)
    return False


def may_overlap(a: Any, b: Any) -> bool:
    """For NumPy arrays. It is exact unless that would take long."""
    try:
        return bool(np.may_share_memory(a, b) and np.shares_memory(a, b, max_work=10_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def clobbered(array: Any, out: Any) -> bool:
    """Whether writing to `out` could change an element of a NumPy input before that is read."""

    def elements(view: Any) -> Any:
        return view.ctypes.data, view.itemsize, view.size, broadcast_strides(view, out.ndim)

    return may_overlap(array, out) and (array.ndim > out.ndim or elements(array) != elements(out))


def unaliased(array: Any, outs: Sequence[Any]) -> Any:
    return array.copy(order="K") if any(clobbered(array, out) for out in outs) else array
