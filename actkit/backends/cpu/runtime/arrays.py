"""How a launch reads and makes NumPy arrays."""

from typing import Any

import numpy as np

from actkit.backends.cpu.runtime import abi
from actkit.ir import types
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule.arrays import Array, Arrays, require
from actkit.schedule.launch_trace import LaunchTrace
from actkit.schedule.layout import Layout, dense_strides
from actkit.schedule.symbolic import NOT_NEGATIVE
from actkit.support.threads import get_num_threads


class NumPyArrays(Arrays):
    """A subclass adds another library's arrays in host memory."""

    most_threads = staticmethod(get_num_threads)

    def __init__(self, argument_count: int) -> None:
        self.trace = LaunchTrace(argument_count)

    def read(self, reference: int, example: Any) -> Array:
        trace = self.trace
        lengths, strides = trace.load(reference, abi.ARRAY_SHAPE), trace.load(reference, abi.ARRAY_STRIDES)
        found = Layout(
            tuple(trace.load(lengths, 8 * axis, length, NOT_NEGATIVE) for axis, length in enumerate(example.shape)),
            tuple(trace.load(strides, 8 * axis, stride) for axis, stride in enumerate(example.strides)),
            example.itemsize,
            trace.load(reference, abi.ARRAY_DATA, example.ctypes.data),
            not example.dtype.isnative,
        )
        return Array(found, reference, example)

    def begin_write(self, out: Array) -> None:
        require(bool(self.trace.load(out.reference, abi.ARRAY_FLAGS, out.example.flags.num) & abi.WRITEABLE))

    def new_result(self, shape: Shape, axes: list[int], type: DType) -> Array:
        return self._new(shape, axes, types.numpy_dtype(type))

    def new_temporary(self, shape: Shape, axes: list[int], itemsize: int) -> Array:
        return self._new(shape, axes, np.dtype(f"u{itemsize}"))

    def multiples(self, shape: Shape, step: int, type: DType, run: int = 1) -> Array:
        """A temporary that holds the multiples of `step` from 0 on, in C order.

        Each begins a run of consecutive integers: with a step of 8 and a run of 2, they are 0, 1, 8, 9, 16, 17, ...
        """
        array = self._new(shape, [*range(len(shape))], types.numpy_dtype(type))
        self.trace.call_python(_fill_with_multiples, array.reference, *map(self.trace.new_int, (step, run)))
        return array

    @staticmethod
    def addresses(array: Any) -> Any:
        return array

    def _new(self, shape: Shape, axes: list[int], dtype: np.dtype[Any]) -> Array:
        trace, strides = self.trace, dense_strides(shape, axes, dtype.itemsize)
        in_c_order = axes == sorted(axes) or 0 in shape
        trace.call("Py_IncRef", trace.constant(dtype))  # for the next call to take over
        reference = trace.call_for_object(
            "PyArray_NewFromDescr",
            *(id(np.ndarray), id(dtype), len(shape), trace.words(shape), 0 if in_c_order else trace.words(strides)),
            *(0, 0, 0),  # no memory is given, no flags, and no object to pass to a subclass
        )
        return Array(Layout(shape, strides, dtype.itemsize, trace.load(reference, abi.ARRAY_DATA)), reference)


def _fill_with_multiples(array: Any, step: int, run: int) -> None:
    count, offset = np.divmod(np.arange(array.size), run)
    np.add(count * step, offset, out=array.reshape(-1))
