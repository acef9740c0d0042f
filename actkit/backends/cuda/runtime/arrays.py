"""Record how a launch reads CuPy's arrays and makes new ones. `tensors` does the same for torch's."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import cupy
import numpy as np

from actkit.backends.cuda.runtime import uploads
from actkit.backends.cuda.runtime.launch_trace import PythonRecording
from actkit.ir import types
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule import checks as geometry
from actkit.schedule import memory
from actkit.schedule.layout import Layout, dense_strides, lie_apart

_used_by_graphs: list[Any] = []


class Array(NamedTuple):
    """A new array has no address yet when the guards are checked. Its layout's is then 0, and counts from `base`."""

    layout: Layout
    reference: int  # the symbol for the object
    base: int = 0
    example: Any = None  # if the caller gave it, on the device
    by_value: bool = False  # if so, the object is a NumPy scalar


class CuPyArrays:
    """The arrays of one launch, which are all on the device of `example`."""

    def __init__(self, recording: PythonRecording, example: Any) -> None:
        self.recording, self.device = recording, self._device_of(example)
        self.stream = recording.later(cupy.cuda.get_current_stream)

    def read(self, reference: int, example: Any) -> Array:
        """A host array is passed by value if it has one element, and else uploaded."""
        if not isinstance(example, np.ndarray):
            return Array(self._layout(reference, example), reference, example=example)
        layout = self.recording.layout(reference, example, 0)
        if layout.size == 1:
            return Array(layout, self.recording.act(as_scalar, reference), by_value=True)
        copy = self.recording.act(uploads.uploaded, reference, type(self), self.stream)
        return self._dense(copy, layout.shape, range(example.ndim), example.itemsize)

    def new_result(self, shape: Shape, axes: list[int], type: DType) -> Array:
        """An array whose axes lie in memory in the given order."""
        dtype = types.numpy_dtype(type)
        if axes == sorted(axes):
            return self._dense(self.recording.act(cupy.ndarray, shape, dtype), shape, axes, dtype.itemsize)
        return self._dense(self.recording.act(empty, shape, axes, dtype), shape, axes, dtype.itemsize)

    def new_temporary(self, shape: Shape, axes: list[int], itemsize: int) -> Array:
        size = Layout(shape, (), itemsize, 0).size * itemsize
        return self._dense(self.recording.act(self.allocate, size, self.stream), shape, axes, itemsize)

    def note_write(self, out: Array) -> None:
        """CuPy keeps no count of the writes to an array."""

    def overlap(self, a: Array, b: Array) -> bool:
        """Of two arrays that the caller gave. Views whose extents meet may only interleave, as half rows do."""
        if lie_apart(a.layout, b.layout):
            return False
        answer = self._may_overlap(a.example, b.example)
        return self.recording.ask(self._may_overlap, a.reference, b.reference, answer=answer)

    @staticmethod
    def allocate(size: int, stream: Any) -> Any:
        """So many bytes, for a temporary on this stream, which is the current one."""
        array = cupy.ndarray(size, np.uint8)
        if uploads.is_capturing(stream):  # the graph will use them again, although the caller never sees them
            _used_by_graphs.append(array)
        return array

    @staticmethod
    def upload(data: Any) -> Any:
        """A copy of these bytes, made on the current stream with no wait."""
        return cupy.asarray(data)

    @staticmethod
    def address_of(array: Any) -> int:
        address: int = array.data.ptr
        return address

    @classmethod
    def addresses(cls, array: Any) -> Any:
        return addresses_of(Layout(array.shape, array.strides, array.itemsize, array.data.ptr))

    @classmethod
    def _may_overlap(cls, a: Any, b: Any) -> bool:
        return memory.may_overlap(cls.addresses(a), cls.addresses(b))

    def _device_of(self, example: Any) -> int:
        device: int = example.data.device_id
        return device

    def _layout(self, reference: int, example: Any) -> Layout:
        pointer = self.recording.attribute(reference, "data")
        geometry.require(self.recording.attribute(pointer, "device_id", example.data.device_id) == self.device)
        return self.recording.layout(reference, example, self.recording.attribute(pointer, "ptr", example.data.ptr))

    def _address(self, reference: int) -> int:
        return self.recording.attribute(reference, "data.ptr")

    def _dense(self, reference: int, shape: Shape, axes: Sequence[int], itemsize: int) -> Array:
        layout = Layout(shape, dense_strides(shape, axes, itemsize), itemsize, 0)
        return Array(layout, reference, self._address(reference))


def empty(shape: Shape, axes: list[int], dtype: np.dtype[Any]) -> Any:
    if axes == sorted(axes):
        return cupy.ndarray(shape, dtype)
    if axes == sorted(axes, reverse=True):
        return cupy.ndarray(shape, dtype, order="F")
    return cupy.ndarray([shape[axis] for axis in axes], dtype).transpose([*map(axes.index, range(len(axes)))])


def as_scalar(array: Any) -> Any:
    """The one element of a host array, as a kernel takes it."""
    value = array.flat[0]
    return value.view(np.uint16) if array.itemsize == 2 and types.name_of(array.dtype) in types.HALVES else value


class _Addresses(np.ndarray[Any, Any]):
    def __repr__(self) -> str:  # a debugger must not print the elements
        return f"<device addresses of shape {self.shape}>"

    __str__ = __repr__


def addresses_of(array: Layout) -> Any:
    """A NumPy array at a device array's addresses, for NumPy's exact overlap test. It must never be read."""
    layout = {"data": (array.address, True), "shape": array.shape, "strides": array.strides}
    interface = {**layout, "typestr": f"|V{array.itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(_Addresses)
