"""Array metadata: what is known of an operand apart from its data."""

import sys
from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from actkit.ir import types
from actkit.ir.program import Shape
from actkit.schedule import layout
from actkit.support.caches import BoundedDict

# From this many elements on, NumPy takes longer to run an op than we take to record it and start its share of a pass.
LARGE = 1 << 14
# A GPU runs an op on fewer elements than this in less time than the host takes to record it.
LARGE_ON_GPU = 1 << 23
CACHE_SIZE = 4096  # the entries in each cache of metadata or op templates

LIBRARIES: dict[type, Any] = {np.ndarray: np}  # the module of each type of plain array; CuPy joins once it is loaded
LARGE_FOR: dict[type, int] = {np.ndarray: LARGE}  # for the same types
_TYPES = frozenset(types.BY_NAME) - {types.bfloat16}
NUMPY_SCALARS: frozenset[Any] = frozenset(kind for kind in np.sctypeDict.values() if np.dtype(kind).name in _TYPES)
_ALIASES = frozenset(kind for kind in NUMPY_SCALARS if np.dtype(np.dtype(kind).name).type is not kind)  # as longlong


class Unfused(Exception):
    """An op is left to the array's own library. The message completes "it ran unfused, because ..."."""


class ArrayMeta:
    """Instances are interned, so that they are hashed and compared by identity. A number's has no library."""

    def __init__(self, library: Any, dtype: Any, shape: Shape, strides: tuple[int, ...]) -> None:
        self.library, self.dtype, self.shape, self.strides, self.size = library, dtype, shape, strides, prod(shape)
        self.type = types.of(dtype)
        self.is_weak = dtype is int or dtype is float  # a Python number, which takes the type of the arrays beside it

    @staticmethod
    def of(array: Any) -> "ArrayMeta":
        library = LIBRARIES[type(array)]
        if library is not np and array.data.device_id != library.cuda.runtime.getDevice():
            raise Unfused("an array is on another device than the current one")
        return _interned(library, array.dtype, array.shape, array.strides)

    @cached_property
    def axes(self) -> list[int]:
        """The axes, from the slowest in memory to the fastest."""
        return layout.axis_order(self.shape, "K", [self])

    @cached_property
    def dense_strides(self) -> tuple[int, ...]:
        return layout.dense_strides(self.shape, self.axes, self.dtype.itemsize)

    @cached_property
    def is_c_contiguous(self) -> bool:
        dense = layout.dense_strides(self.shape, range(len(self.shape)), self.dtype.itemsize)
        return all(length == 1 or own == other for length, own, other in zip(self.shape, self.strides, dense))

    @cached_property
    def placeholder(self) -> Any:
        """An array of this class, dtype and shape that takes no memory, for code that reads only those."""
        # On a GPU, even one element would keep a whole block of CuPy's pool from being freed.
        memory = np.empty(1, self.dtype) if self.library is np else self.library.empty(0).data
        return self.library.ndarray(self.shape, self.dtype, memory, strides=(0,) * len(self.shape))

    def new_array(self) -> Any:
        """An empty array in this order, with no gaps. It owns its memory, as NumPy's results do."""
        if self.library is np:
            return np.ndarray(self.shape, self.dtype, strides=self.dense_strides)
        return cuda_arrays().empty(self.shape, self.axes, self.dtype)


NUMBER_METAS: dict[Any, ArrayMeta] = {
    **{kind: ArrayMeta(None, kind, (), ()) for kind in (int, float)},
    **{kind: ArrayMeta(None, np.dtype(kind), (), ()) for kind in (bool, *NUMPY_SCALARS)},
}
# The key has the dtype's identity, since a variant such as longlong equals the usual dtype but gives other results.
interned_metas = BoundedDict[tuple[Any, ...], ArrayMeta](CACHE_SIZE)


def _interned(library: Any, dtype: Any, shape: Shape, strides: tuple[int, ...]) -> ArrayMeta:
    if found := interned_metas.get(key := (library, id(dtype), shape, strides)):
        return found
    if dtype.type in _ALIASES or dtype.metadata:
        raise Unfused(f"its data is a variant of {dtype}")
    if types.name_of(dtype) not in _TYPES or not dtype.isnative:
        raise Unfused(f"its data is {dtype}")
    if 0 in shape:
        raise Unfused("an array is empty")
    if dtype is not (usual := np.dtype(dtype.type)):  # as after unpickling
        return _interned(library, usual, shape, strides)
    return interned_metas.add(key, ArrayMeta(library, dtype, shape, strides))


def dense_meta(library: Any, dtype: Any, shape: Shape, axes: Sequence[int] = ()) -> ArrayMeta:
    """The metadata of an array with no gaps. Unless the order of its axes is given, it is in C order."""
    return _interned(library, dtype, shape, layout.dense_strides(shape, axes or range(len(shape)), dtype.itemsize))


def address_of(array: Any) -> int:
    return int(array.ctypes.data if type(array) is np.ndarray else array.data.ptr)


def is_same_view(a: Any, b: Any) -> bool:
    """Whether two arrays have the same elements at the same addresses."""
    return a is b or (
        (a.shape, a.dtype, type(a)) == (b.shape, b.dtype, type(b))
        and (a.strides == b.strides or layout.broadcast_strides(a, a.ndim) == layout.broadcast_strides(b, b.ndim))
        and address_of(a) == address_of(b)
    )


def cuda_arrays() -> Any:
    """The CUDA backend's module for arrays, which is loaded before any of CuPy's is deferred."""
    return sys.modules["actkit.backends.cuda.runtime.arrays"]
