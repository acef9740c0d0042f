"""Record how a launch reads device arrays, makes new ones, and uploads the host's."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import cupy
import numpy as np

from actkit.backends import geometry, memory
from actkit.backends.cuda.replay import PythonRecording
from actkit.backends.layout import Layout, dense_strides, lie_apart
from actkit.graph import types
from actkit.graph.program import Shape

_SMALL_BYTES = 1 << 18  # hashing this much takes about as long as uploading it
_DEFAULT_STREAMS = (0, cupy.cuda.Stream.ptds.ptr)
_used_by_graphs: dict[int, Any] = {}


class Array(NamedTuple):
    """A new array has no address yet when the guards are checked. Its layout's is then 0, and counts from `base`."""

    layout: Layout
    reference: int  # the symbol for the object
    base: int = 0
    example: Any = None  # if the caller gave it, on the device
    by_value: bool = False  # if so, the object is a NumPy scalar


def read(recording: PythonRecording, reference: int, example: Any, device: int) -> Array:
    """A host array is passed by value if it has one element, and else uploaded."""
    if not isinstance(example, np.ndarray):
        pointer = recording.attribute(reference, "data")
        geometry.require(recording.attribute(pointer, "device_id", example.data.device_id) == device)
        address = recording.attribute(pointer, "ptr", example.data.ptr)
        return Array(recording.layout(reference, example, address), reference, example=example)
    layout = recording.layout(reference, example, 0)
    if layout.size == 1:
        return Array(layout, recording.act(as_scalar, reference), by_value=True)
    copy = recording.act(_uploaded, reference)
    recording.act(_keep_for_graph, copy)
    return _new(recording, copy, layout.shape, range(example.ndim), example.itemsize)


def new_result(recording: PythonRecording, shape: Shape, axes: list[int], dtype: np.dtype[Any]) -> Array:
    """An array whose axes lie in memory in the given order."""
    if axes == sorted(axes):
        array = recording.act(cupy.ndarray, shape, dtype)
    else:
        array = recording.act(empty, shape, axes, dtype)
    return _new(recording, array, shape, axes, dtype.itemsize)


def new_temporary(recording: PythonRecording, shape: Shape, axes: list[int], dtype: np.dtype[Any]) -> Array:
    array = new_result(recording, shape, axes, dtype)
    recording.act(_keep_for_graph, array.reference)
    return array


def _new(recording: PythonRecording, array: int, shape: Shape, axes: Sequence[int], itemsize: int) -> Array:
    layout = Layout(shape, dense_strides(shape, axes, itemsize), itemsize, 0)
    return Array(layout, array, recording.attribute(array, "data.ptr"))


def empty(shape: Shape, axes: list[int], dtype: np.dtype[Any]) -> Any:
    if axes == sorted(axes):
        return cupy.ndarray(shape, dtype)
    if axes == sorted(axes, reverse=True):
        return cupy.ndarray(shape, dtype, order="F")
    return cupy.ndarray([shape[axis] for axis in axes], dtype).transpose([*map(axes.index, range(len(axes)))])


def _keep_for_graph(array: Any) -> None:
    """A CUDA graph that is being captured will use this array again, although the caller never sees it."""
    stream = cupy.cuda.get_current_stream()
    if stream.ptr and stream.is_capturing():
        _used_by_graphs[id(array)] = array


def as_scalar(array: Any) -> Any:
    """The one element of a host array, as a kernel takes it."""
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


def overlap(recording: PythonRecording, a: Array, b: Array) -> bool:
    """Of two arrays that the caller gave. Views whose extents meet may only interleave, as half rows do."""
    if lie_apart(a.layout, b.layout):
        return False
    return recording.ask(_may_overlap, a.reference, b.reference, answer=_may_overlap(a.example, b.example))


def _may_overlap(a: Any, b: Any) -> bool:
    return memory.may_overlap(addresses(a), addresses(b))


class _Addresses(np.ndarray[Any, Any]):
    def __repr__(self) -> str:  # a debugger must not print the elements
        return f"<device addresses of shape {self.shape}>"

    __str__ = __repr__


def addresses(array: Any) -> Any:
    """A NumPy array at a device array's addresses, for NumPy's exact overlap test. It must never be read."""
    layout = {"data": (array.data.ptr, True), "shape": array.shape, "strides": array.strides}
    interface = {**layout, "typestr": f"|V{array.itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(_Addresses)
