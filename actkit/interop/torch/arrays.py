"""What a launch does in the same way for torch's tensors on the CPU and on a GPU."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from actkit.interop.torch.plain_tensors import is_plain
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule.arrays import Array, Arrays, require
from actkit.schedule.layout import Layout, dense_strides
from actkit.schedule.memory import addresses_of
from actkit.schedule.symbolic import NOT_NEGATIVE
from actkit.support.libraries import torch_forbids_writing


class Tensors(Arrays):
    """torch has no stable layout of its objects, so a launch calls a tensor's own methods."""

    on: str  # the attribute that says whether a tensor is on the right kind of device

    def begin_write(self, out: Array) -> None:
        """Autograd notices by a tensor's version that one which it has saved was changed."""
        is_forbidden = torch_forbids_writing(out.example)
        require(not self.trace.predicate(torch_forbids_writing, out.reference, example=is_forbidden))
        self.trace.call_python(torch.autograd.graph.increment_version, out.reference)

    @staticmethod
    def addresses(array: Any) -> Any:
        """Unlike `array.numpy()`, this leaves the tensor free to be resized."""
        if isinstance(array, np.ndarray):
            return array
        itemsize = array.element_size()
        strides = tuple([step * itemsize for step in array.stride()])
        return addresses_of(Layout(array.shape, strides, itemsize, array.data_ptr()))

    def _layout_of_tensor(self, reference: int, example: Any) -> Layout:
        trace, itemsize = self.trace, example.element_size()
        plain = is_plain(example, False, self.on)
        require(trace.predicate(is_plain, reference, id(False), trace.constant(self.on), example=plain))
        # Saved tensors, cotangents and tangents come from autograd, past the dispatch cache and its test of types.
        dtype, lengths = trace.constant(example.dtype), trace.attribute(reference, "shape")
        require(trace.predicate(operator.is_, trace.attribute(reference, "dtype"), dtype, example=True))
        require(trace.call("PyTuple_Size", lengths, example=example.ndim, effect=False) == example.ndim)
        shape = trace.integers(lengths, example.shape, NOT_NEGATIVE)
        steps = trace.integers(trace.call_python(torch.Tensor.stride, reference, effect=False), example.stride())
        address = trace.integer(trace.call_python(torch.Tensor.data_ptr, reference, effect=False), example.data_ptr())
        return Layout(shape, tuple(step * itemsize for step in steps), itemsize, address)

    def _empty(self, allocator: Callable[..., Any], shape: Shape, axes: list[int], type: DType) -> int:
        trace = self.trace
        lengths, steps = (
            trace.new_tuple([*map(trace.new_int, each)]) for each in (shape, dense_strides(shape, axes, 1))
        )
        return trace.call_python(allocator, lengths, steps, trace.constant(getattr(torch, type)))
