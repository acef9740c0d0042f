"""Learn a result's type and memory order by calling the library's own function on samples.

NumPy's rules for those are many, and change between versions, so they are not repeated here. A sample is an array with
an operand's type and order, and at most two elements on a side. Whatever the function refuses there is left unfused,
so the library also raises its own errors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from actkit.fusion.lazy.metadata import LIBRARIES, ArrayMeta, Unfused, dense_meta
from actkit.ir.program import Shape, broadcast
from actkit.schedule import layout


def sample(meta: ArrayMeta) -> Any:
    """A tiny array of ones, which is contiguous, broadcast or strided wherever the metadata says so."""
    if meta.library is None:
        return meta.dtype(1) if meta.is_weak else meta.dtype.type(1)
    shape, strides = [min(length, 2) for length in meta.shape], [0] * len(meta.shape)
    dense = small = meta.dtype.itemsize
    for axis in reversed(meta.axes):
        if meta.shape[axis] > 1 and meta.strides[axis]:
            strides[axis] = small if meta.strides[axis] == dense else 2 * small
            dense, small = abs(meta.strides[axis]) * meta.shape[axis], 2 * strides[axis]
    memory = meta.library.asarray(np.ones(small // meta.dtype.itemsize, meta.dtype))
    return meta.library.ndarray(shape, meta.dtype, memory if meta.library is np else memory.data, strides=strides)


def tried(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """The result of a call on samples."""
    try:
        with np.errstate(all="ignore"):
            return function(*args, **keywords)
    except Exception as error:
        raise Unfused(f"the library refuses these arguments ({type(error).__name__})") from None


def result_meta(result: Any, metas: Sequence[ArrayMeta], shape: Shape | None = None) -> ArrayMeta:
    """The metadata of a call's result, given its result on samples. The default shape is that of broadcasting."""
    try:
        shape = broadcast(meta.shape for meta in metas) if shape is None else shape
    except ValueError:
        raise Unfused("its shapes do not broadcast") from None
    if (library := LIBRARIES.get(type(result))) is None or result.ndim != len(shape):
        raise Unfused("its result is not a plain array of the expected rank")
    if any(meta.library not in (None, library) for meta in metas):
        raise Unfused("it moves data between libraries")
    return dense_meta(library, result.dtype, shape, layout.axis_order(result.shape, "K", [result]))


def check_fits(metas: Sequence[ArrayMeta], target: ArrayMeta) -> None:
    """Check that the operands are of the target's library, and broadcast to its shape."""
    if result_meta(target.placeholder, [*metas, target]).shape != target.shape:
        raise Unfused("its shapes do not broadcast")
