"""How a launch reads and makes CuPy's arrays."""

import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from actkit.backends.cuda.runtime import uploads
from actkit.backends.cuda.runtime.launch_trace import CudaLaunchTrace
from actkit.ir import types
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule.arrays import Array, Arrays, require
from actkit.schedule.layout import Layout, dense_strides
from actkit.schedule.memory import addresses_of


class CuPyArrays(Arrays, uploads.Allocator):
    """The arrays of one launch, which are all on the device of `example`. A subclass serves another library's."""

    trace: CudaLaunchTrace
    address_attribute = "data.ptr"

    def __init__(self, argument_count: int, example: Any) -> None:
        self.trace = CudaLaunchTrace(argument_count, self._device_of(example))
        self.stream = self.trace.call_on_device(cupy.cuda.get_current_stream)

    def read(self, reference: int, example: Any) -> Array:
        """A host array is passed by value if it has one element, and else uploaded."""
        if not isinstance(example, np.ndarray):
            return Array(self._layout(reference, example), reference, example)
        shape = self.trace.lengths(reference, example.shape)
        if math.prod(shape) == 1:
            value = self.trace.call_python(as_scalar, reference)
            return Array(Layout(shape, (0,) * len(shape), example.itemsize, 0), value, by_value=True)
        copy = self.trace.call_python(uploads.uploaded, reference, self.stream, type(self))
        return self._dense(copy, shape, range(example.ndim), example.itemsize)

    def begin_write(self, out: Array) -> None:
        """CuPy's arrays are always writable, and keep no count of their writes."""

    def new_result(self, shape: Shape, axes: list[int], type: DType) -> Array:
        dtype = types.numpy_dtype(type)
        if axes == sorted(axes) and not type.is_small:
            return self._dense(self.trace.call_python(cupy.ndarray, shape, dtype), shape, axes, dtype.itemsize)
        return self._dense(self.trace.call_python(empty, shape, axes, dtype), shape, axes, dtype.itemsize)

    def new_temporary(self, shape: Shape, axes: list[int], itemsize: int) -> Array:
        reference = self.trace.call_python(self.allocate, math.prod(shape) * itemsize, self.stream)
        return self._dense(reference, shape, axes, itemsize)

    @staticmethod
    def addresses(array: Any) -> Any:
        return addresses_of(Layout(array.shape, array.strides, array.itemsize, array.data.ptr))

    def _device_of(self, example: Any) -> int:
        device: int = example.data.device_id
        return device

    def _layout(self, reference: int, example: Any) -> Layout:
        trace, pointer = self.trace, self.trace.attribute(reference, "data")
        require(trace.attribute(pointer, "device_id", example.data.device_id) == trace.device)
        shape = trace.lengths(reference, example.shape)
        strides = trace.items(trace.attribute(reference, "strides"), example.strides)
        return Layout(shape, strides, example.itemsize, trace.attribute(pointer, "ptr", example.data.ptr))

    def _dense(self, reference: int, shape: Shape, axes: Sequence[int], itemsize: int) -> Array:
        layout = Layout(shape, dense_strides(shape, axes, itemsize), itemsize, 0)
        return Array(layout, reference, base=self.trace.attribute(reference, self.address_attribute))


def empty(shape: Shape, axes: list[int], dtype: np.dtype[Any]) -> Any:
    if types.name_of(dtype) in types.SMALL_TYPES:  # CuPy has views of these types, but allocates none
        return empty(shape, axes, np.dtype(np.uint8)).view(dtype)
    if axes == sorted(axes):
        return cupy.ndarray(shape, dtype)
    if axes == sorted(axes, reverse=True):
        return cupy.ndarray(shape, dtype, order="F")
    return cupy.ndarray([shape[axis] for axis in axes], dtype).transpose([*map(axes.index, range(len(axes)))])


def as_scalar(array: Any) -> Any:
    """The one element of a host array, as a kernel takes it."""
    value = array.flat[0]
    return value.view(f"u{array.itemsize}") if array.itemsize <= 2 and types.of(array.dtype).is_storage else value
