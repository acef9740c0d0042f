"""Making device arrays, from host values too, and telling whether they overlap."""

import threading
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from actkit.graph import types
from actkit.graph.program import Shape

_SMALL_BYTES = 1 << 18  # hashing this much takes about as long as uploading it
_DEFAULT_STREAMS = (0, cupy.cuda.Stream.ptds.ptr)
_used_by_graphs: dict[int, Any] = {}


def temporary(array: Any) -> Any:
    """An array that the caller never sees. A CUDA graph that is being captured will use it again, so then it is kept."""
    stream = cupy.cuda.get_current_stream()
    if stream.ptr and stream.is_capturing():
        _used_by_graphs[id(array)] = array
    return array


def resident(array: Any) -> Any:
    """A device array as it is. A NumPy array as a scalar if it has one element, else as a copy on the device."""
    if not isinstance(array, np.ndarray):
        return array
    if array.size > 1 or array.size == 0:
        return temporary(_uploaded(array))
    value = array.flat[0]
    return value.view(np.uint16) if array.itemsize == 2 and types.name_of(array.dtype) in types.HALVES else value


def _uploaded(array: Any) -> Any:
    """A small array is found again by its contents, so one that was changed meanwhile is never stale."""
    if array.nbytes > _SMALL_BYTES:
        return _upload(array)
    # Only the current stream waits for the copy. A default stream may be each thread's own, under one handle.
    stream = cupy.cuda.get_current_stream().ptr
    place = cupy.cuda.runtime.getDevice(), stream, threading.current_thread() if stream in _DEFAULT_STREAMS else None
    return _upload_once(array.tobytes(), array.dtype, array.shape, place)


@lru_cache(maxsize=256)
def _upload_once(data: bytes, dtype: np.dtype[Any], shape: tuple[int, ...], place: tuple[Any, ...]) -> Any:
    return _upload(np.frombuffer(data, dtype).reshape(shape))


def _upload(array: Any) -> Any:
    # The transfer is asynchronous, so it reads from a copy that the caller cannot change.
    return cupy.asarray(np.array(array, array.dtype.newbyteorder("="), order="C"))


class _Addresses(np.ndarray[Any, Any]):
    def __repr__(self) -> str:  # a debugger must not print the elements
        return f"<device addresses of shape {self.shape}>"

    __str__ = __repr__


def addresses(array: Any) -> Any:
    """A NumPy array at a device array's addresses, for NumPy's exact overlap test. It must never be read."""
    layout = {"data": (array.data.ptr, True), "shape": array.shape, "strides": array.strides}
    interface = {**layout, "typestr": f"|V{array.itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(_Addresses)


def empty(shape: Shape, axes: list[int], dtype: Any) -> Any:
    """A new array whose axes lie in memory in the given order."""
    if len(axes) < 2 or axes == sorted(axes):
        return cupy.ndarray(shape, dtype)
    if axes == sorted(axes, reverse=True):
        return cupy.ndarray(shape, dtype, order="F")
    return cupy.ndarray([shape[axis] for axis in axes], dtype).transpose([*map(axes.index, range(len(axes)))])
