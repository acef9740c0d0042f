"""How a script reads and makes NumPy arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from actkit.backends.cpu.runtime import abi
from actkit.backends.cpu.runtime.launch_trace import Script
from actkit.ir import types
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule import layout
from actkit.schedule.layout import Layout


class Array(NamedTuple):
    """An array as a script sees it."""

    layout: Layout
    reference: int = 0  # the Python object, if there is one
    example: Any = None  # that of the example call, unless the script makes the array itself


class NumPyArrays:
    """A subclass adds another library's arrays in host memory."""

    def __init__(self, script: Script) -> None:
        self.script = script

    def read(self, reference: int, example: Any) -> Array:
        script = self.script
        lengths, strides = script.load(reference, abi.ARRAY_SHAPE), script.load(reference, abi.ARRAY_STRIDES)
        found = Layout(
            tuple(script.load_length(lengths, 8 * axis, length) for axis, length in enumerate(example.shape)),
            tuple(script.load(strides, 8 * axis, stride) for axis, stride in enumerate(example.strides)),
            example.itemsize,
            script.load(reference, abi.ARRAY_DATA, example.ctypes.data),
            not example.dtype.isnative,
        )
        return Array(found, reference, example)

    def is_writable(self, out: Array) -> bool:
        return bool(self.script.load(out.reference, abi.ARRAY_FLAGS, out.example.flags.num) & abi.WRITEABLE)

    def note_write(self, out: Array) -> None:
        """Tell the array's library that it is about to change."""

    @staticmethod
    def view(array: Any) -> Any:
        """A NumPy array on the same memory. A script calls this on the rare paths that need one."""
        return array

    def new_result(self, shape: Shape, axes: Sequence[int], type: DType) -> Array:
        """An array of the operands' library, whose axes lie in memory in the given order."""
        return self.new_temporary(shape, axes, types.numpy_dtype(type))

    def new_temporary(self, shape: Shape, axes: Sequence[int], dtype: np.dtype[Any]) -> Array:
        script, strides = self.script, layout.dense_strides(shape, axes, dtype.itemsize)
        in_c_order = list(axes) == sorted(axes) or 0 in shape
        script.call("Py_IncRef", script.constant(dtype))  # for the next call to take over
        reference = script.call_for_object(
            "PyArray_NewFromDescr",
            *(id(np.ndarray), id(dtype), len(shape), script.words(shape), 0 if in_c_order else script.words(strides)),
            *(0, 0, 0),  # no memory is given, no flags, and no object to pass to a subclass
        )
        address = script.load(reference, abi.ARRAY_DATA)
        return Array(Layout(shape, strides, dtype.itemsize, address, not dtype.isnative), reference)
