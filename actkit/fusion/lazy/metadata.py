"""Array metadata: an operand's library, dtype, rank and class of layout. It holds no lengths, so new ones reuse it."""

import sys
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy import empty, ndarray  # Python is slow to find an attribute of a module that has a __getattr__

from actkit.ir import types
from actkit.ir.program import Shape
from actkit.schedule import layout
from actkit.support.caches import BoundedDict

# From this many elements on, NumPy takes longer to run an op than we take to record it and start its share of a pass.
LARGE = 1 << 14
# The host takes over 100 µs to record a chain and start its pass. On an H200, so many float32s repay that.
LARGE_ON_GPU = 1 << 25
CACHE_SIZE = 4096  # the entries in each cache of metadata or op templates

LIBRARIES: dict[type, Any] = {np.ndarray: np}  # the module of each type of plain array; CuPy joins once it is loaded
LARGE_FOR: dict[type, int] = {np.ndarray: LARGE}  # for the same types
_TYPES = frozenset(types.BY_NAME) - set(types.OF_ML_DTYPES)
NUMPY_SCALARS: frozenset[Any] = frozenset(kind for kind in np.sctypeDict.values() if np.dtype(kind).name in _TYPES)
_ALIASES = frozenset(kind for kind in NUMPY_SCALARS if np.dtype(np.dtype(kind).name).type is not kind)  # as longlong


class Unfused(Exception):
    """An op is left to the array's own library. The message completes "it ran unfused, because ..."."""


class ArrayMeta:
    """`shape` and `strides` are those of a *sample*: an array with at most two elements on a side, which is contiguous,
    broadcast or strided wherever the operand is. A number's metadata has no library.

    Instances are interned, so that they are hashed and compared by identity.
    """

    def __init__(self, library: Any, dtype: Any, shape: Shape, strides: Shape, is_reversed: bool = False) -> None:
        self.library, self.dtype, self.shape, self.strides, self.size = library, dtype, shape, strides, prod(shape)
        self.type, self.is_reversed = types.of(dtype), is_reversed  # whether the operand has a negative stride
        self.is_weak = dtype is int or dtype is float  # a Python number, which takes the type of the arrays beside it
        self.axes = (*layout.axis_order(shape, "K", [self]),)  # from the slowest in memory to the fastest
        self.is_in_c_order = self.axes == (*range(len(shape)),)
        self.is_dense = not shape or strides == _dense_strides(shape, self.axes, dtype.itemsize)
        self.is_c_contiguous = self.is_dense and self.is_in_c_order

    def sample(self) -> Any:
        """A new one, filled with ones."""
        if self.library is None:
            return self.dtype(1) if self.is_weak else self.dtype.type(1)
        memory = self.library.asarray(np.ones(1 + sum(self.strides) // self.dtype.itemsize, self.dtype))
        return self.library.ndarray(self.shape, self.dtype, _buffer(memory), strides=self.strides)

    def placeholder(self, shape: Shape) -> Any:
        """An array of this class and dtype that takes no memory, for code that reads only those and the shape."""
        # On a GPU, even one element would keep a whole block of CuPy's pool from being freed.
        memory = self.library.empty(int(self.library is np), self.dtype)
        return self.library.ndarray(shape, self.dtype, _buffer(memory), strides=(0,) * len(shape))

    def new_array(self, shape: Shape) -> Any:
        """An empty array in this order, with no gaps. It owns its memory, as NumPy's results do."""
        if self.library is not np:
            return cuda_arrays().empty(shape, [*self.axes], self.dtype)
        if self.is_in_c_order:
            return empty(shape, self.dtype)
        return ndarray(shape, self.dtype, strides=layout.dense_strides(shape, self.axes, self.dtype.itemsize))


def _buffer(array: Any) -> Any:
    return array if type(array) is ndarray else array.data


def _dense_strides(shape: Shape, axes: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(stride * (n > 1) for n, stride in zip(shape, layout.dense_strides(shape, axes, itemsize)))


NUMBER_METAS: dict[Any, ArrayMeta] = {
    **{kind: ArrayMeta(None, kind, (), ()) for kind in (int, float)},
    **{kind: ArrayMeta(None, np.dtype(kind), (), ()) for kind in (bool, *NUMPY_SCALARS)},
}
# The keys have the dtype's identity, since a variant such as longlong equals the usual dtype but gives other results.
_metas = BoundedDict[tuple[Any, ...], ArrayMeta](CACHE_SIZE)
_usual_metas: dict[tuple[int, int], ArrayMeta] = {}  # by rank, of NumPy's arrays in C order with no length of 1


def array_meta(array: Any) -> ArrayMeta:
    shape, dtype = array.shape, array.dtype
    is_usual = type(array) is ndarray and array.flags.c_contiguous and 1 not in shape and 0 not in shape
    if is_usual and (meta := _usual_metas.get((id(dtype), len(shape)))):
        return meta
    library, strides = LIBRARIES[type(array)], array.strides
    if library is not np and array.data.device_id != library.cuda.runtime.getDevice():
        raise Unfused("an array is on another device than the current one")
    own, dense = [0] * len(shape), dtype.itemsize
    next_own = dense
    for step, axis in sorted(zip(map(abs, strides), range(0, -len(shape), -1))):
        if step and shape[-axis] > 1:
            own[-axis] = next_own if strides[-axis] == dense else 2 * next_own
            dense, next_own = step * shape[-axis], 2 * own[-axis]
    is_reversed = any(stride < 0 and length > 1 for stride, length in zip(strides, shape))
    meta = _interned(library, dtype, (*[2 if length > 1 else length for length in shape],), (*own,), is_reversed)
    if is_usual and meta.dtype is dtype:
        _usual_metas[id(dtype), len(shape)] = meta
    return meta


def _interned(library: Any, dtype: Any, shape: Shape, strides: Shape, is_reversed: bool = False) -> ArrayMeta:
    if found := _metas.get(key := (library, id(dtype), shape, strides, is_reversed)):
        return found
    if dtype.type in _ALIASES or dtype.metadata:
        raise Unfused(f"its data is a variant of {dtype}")
    if types.name_of(dtype) not in _TYPES or not dtype.isnative:
        raise Unfused(f"its data is {dtype}")
    if 0 in shape:
        raise Unfused("an array is empty")
    if dtype is not (usual := np.dtype(dtype.type)):  # as after unpickling
        return _interned(library, usual, shape, strides, is_reversed)
    return _metas.add(key, ArrayMeta(library, dtype, shape, strides, is_reversed))


def dense_meta(library: Any, dtype: Any, shape: Shape, axes: Sequence[int] = ()) -> ArrayMeta:
    """The metadata of an array with no gaps. Unless the order of its axes is given, it is in C order."""
    shape = tuple(min(length, 2) for length in shape)
    return _interned(library, dtype, shape, _dense_strides(shape, axes or range(len(shape)), dtype.itemsize))


def address_of(array: Any) -> int:
    return int(array.ctypes.data if type(array) is ndarray else array.data.ptr)


def kept_bytes(array: Any) -> int:
    """The memory that it keeps alive, which may be far more than its own elements take."""
    while type(array.base) is type(array):
        array = array.base
    base: Any = array.base.obj if type(array.base) is memoryview else array.base
    return len(base) if type(base) in (bytes, bytearray) else int(array.nbytes)


def is_external(array: Any) -> bool:
    """Whether its memory comes from outside NumPy. A mapped file may then have the same memory at other addresses."""
    owner = array if type(array) is ndarray else None
    while isinstance(owner, ndarray):
        owner = owner.base
    return owner is not None and type(owner) is not bytes  # which holds the data of an unpickled array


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
