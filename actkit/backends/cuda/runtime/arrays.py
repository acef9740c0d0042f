"""How a launch reads and makes CuPy's arrays."""

import math
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver

from actkit.backends.cuda.runtime import uploads
from actkit.ir import types
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule.arrays import Array, Arrays, require
from actkit.schedule.launch_trace import LaunchTrace
from actkit.schedule.layout import Layout, dense_strides
from actkit.schedule.memory import addresses_of


class CuPyArrays(Arrays, uploads.Allocator):
    """The arrays of one launch, which are all on one device. A subclass serves another library's."""

    uses_elementwise_kernel = True

    def __init__(self, argument_count: int, device: int) -> None:
        """The device must be current, and the launch declines any call for which it is not."""
        self.trace, self.device, context = LaunchTrace(argument_count), device, driver.ctxGetCurrent()
        require(self.trace.integer(self.trace.call_python(driver.ctxGetCurrent, effect=False), context) == context)

    @cached_property
    def stream(self) -> int:
        """The current one, as an object of CuPy's."""
        return self.trace.call_python(cupy.cuda.get_current_stream)

    @cached_property
    def stream_handle(self) -> int:
        """The same, as a Python int."""
        return self.trace.attribute(self.stream, "ptr")

    def read(self, reference: int, example: Any) -> Array:
        """A host array is passed by value if it has one element, and else uploaded."""
        if not isinstance(example, np.ndarray):
            return Array(self._layout(reference, example), reference, example)
        trace = self.trace
        shape = trace.shape(reference, example.shape)
        if math.prod(shape) == 1:
            bits = trace.integer(trace.call_python(_bits_of, reference))
            return Array(Layout(shape, (0,) * len(shape), example.itemsize, 0), base=bits, by_value=True)
        copy = trace.call_python(uploads.uploaded, reference, self.stream, trace.constant(type(self)))
        return self._dense(copy, shape, range(example.ndim), example.itemsize)

    def begin_write(self, out: Array) -> None:
        """CuPy's arrays are always writable, and keep no count of their writes."""

    def new_result(self, shape: Shape, axes: list[int], type: DType) -> Array:
        trace, dtype = self.trace, types.numpy_dtype(type)
        lengths = trace.new_tuple([*map(trace.new_int, shape)])
        if axes == sorted(axes) and not type.is_small:
            reference = trace.call_python(cupy.ndarray, lengths, trace.constant(dtype))
        else:
            reference = trace.call_python(empty, lengths, trace.constant(axes), trace.constant(dtype))
        return self._dense(reference, shape, axes, dtype.itemsize)

    def new_temporary(self, shape: Shape, axes: list[int], itemsize: int) -> Array:
        size = self.trace.new_int(math.prod(shape) * itemsize)
        return self._dense(self.trace.call_python(self.allocate, size, self.stream), shape, axes, itemsize)

    @staticmethod
    def addresses(array: Any) -> Any:
        return addresses_of(Layout(array.shape, array.strides, array.itemsize, array.data.ptr))

    device_of = staticmethod(attrgetter("data.device_id"))

    def _layout(self, reference: int, example: Any) -> Layout:
        trace, pointer = self.trace, self.trace.attribute(reference, "data")
        require(trace.integer(trace.attribute(pointer, "device_id"), example.data.device_id) == self.device)
        shape = trace.shape(reference, example.shape)
        strides = trace.integers(trace.attribute(reference, "strides"), example.strides)
        address = trace.integer(trace.attribute(pointer, "ptr"), example.data.ptr)
        return Layout(shape, strides, example.itemsize, address)

    def _dense(self, reference: int, shape: Shape, axes: Sequence[int], itemsize: int) -> Array:
        layout = Layout(shape, dense_strides(shape, axes, itemsize), itemsize, 0)
        return Array(layout, reference, base=self.trace.integer(self.trace.call_python(self.address_of, reference)))


def empty(shape: Shape, axes: list[int], dtype: np.dtype[Any]) -> Any:
    if types.name_of(dtype) in types.SMALL_TYPES:  # CuPy has views of these types, but allocates none
        return empty(shape, axes, np.dtype(np.uint8)).view(dtype)
    if axes == sorted(axes):
        return cupy.ndarray(shape, dtype)
    if axes == sorted(axes, reverse=True):
        return cupy.ndarray(shape, dtype, order="F")
    return cupy.ndarray([shape[axis] for axis in axes], dtype).transpose([*map(axes.index, range(len(axes)))])


def _bits_of(array: Any) -> int:
    """Those of the one element of a host array."""
    return int.from_bytes(array.flat[0].tobytes(), "little", signed=True)
