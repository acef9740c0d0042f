"""The NumPy backend, on the memory of torch's CPU tensors. It is imported only once a tensor has been seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from actkit.backends.cpu.compiled import CompiledBackend
from actkit.backends.cpu.runtime import abi
from actkit.backends.cpu.runtime.arrays import NumPyArrays
from actkit.interop.torch.arrays import Tensors
from actkit.interop.torch.internals import empty_strided
from actkit.interop.torch.plain_tensors import is_plain
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule.arrays import Array, require
from actkit.schedule.layout import Layout, dense_strides
from actkit.support.threads import get_num_threads


class CpuTensors(Tensors, NumPyArrays):
    """torch has no stable layout of its objects, so a launch calls a tensor's own methods."""

    @staticmethod
    def most_threads() -> int:
        return min(most, get_num_threads()) if (most := torch.get_num_threads()) > 1 else 1

    def read(self, reference: int, example: Any) -> Array:
        if isinstance(example, np.ndarray):
            return super().read(reference, example)
        trace, itemsize = self.trace, example.element_size()
        require(trace.predicate(is_plain, reference, example=is_plain(example)))
        shape = trace.call_for_object("PyObject_GetAttr", reference, trace.constant("shape"), effect=False)
        steps = trace.call_python(torch.Tensor.stride, reference, effect=False)
        found = Layout(
            self._integers(shape, example.shape),
            tuple(step * itemsize for step in self._integers(steps, example.stride())),
            itemsize,
            self._integer(trace.call_python(torch.Tensor.data_ptr, reference, effect=False), example.data_ptr()),
        )
        return Array(found, reference, example)

    def new_result(self, shape: Shape, axes: list[int], type: DType) -> Array:
        trace, itemsize = self.trace, type.bits // 8
        steps, strides = (dense_strides(shape, axes, size) for size in (1, itemsize))
        arguments = [trace.new_tuple([*map(trace.new_int, numbers)]) for numbers in (shape, steps)]
        reference = trace.call_python(empty_strided, *arguments, trace.constant(getattr(torch, type)))
        address = self._integer(trace.call_python(torch.Tensor.data_ptr, reference))
        return Array(Layout(shape, strides, itemsize, address), reference)

    def _integers(self, items: int, examples: Sequence[int]) -> tuple[int, ...]:
        references = (self.trace.load(items, abi.TUPLE_ITEMS + 8 * at) for at in range(len(examples)))
        return tuple(map(self._integer, references, examples))

    def _integer(self, reference: int, example: int = 0) -> int:
        return self.trace.call("PyLong_AsSsize_t", reference, example=example, effect=False)


class CpuTensorBackend(CompiledBackend):
    arrays = CpuTensors
    is_plain = staticmethod(is_plain)

    def takes(self, arrays: Sequence[Any], despite_gradient: bool = False) -> bool:
        return all([isinstance(x, np.ndarray) or is_plain(x, despite_gradient) for x in arrays])


BACKEND = CpuTensorBackend()
