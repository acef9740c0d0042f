"""The NumPy backend, on the memory of torch's CPU tensors. It is imported only once a tensor has been seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from actkit.backends.cpu.compiled import CompiledBackend
from actkit.backends.cpu.runtime.arrays import NumPyArrays
from actkit.interop.torch.arrays import Tensors
from actkit.interop.torch.internals import empty_strided
from actkit.interop.torch.plain_tensors import is_plain
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule.arrays import Array
from actkit.schedule.layout import Layout, dense_strides
from actkit.support.threads import get_num_threads


class CpuTensors(Tensors, NumPyArrays):
    on = "is_cpu"

    @staticmethod
    def most_threads() -> int:
        return min(most, get_num_threads()) if (most := torch.get_num_threads()) > 1 else 1

    def read(self, reference: int, example: Any) -> Array:
        if isinstance(example, np.ndarray):
            return super().read(reference, example)
        return Array(self._layout_of_tensor(reference, example), reference, example)

    def new_result(self, shape: Shape, axes: list[int], type: DType) -> Array:
        reference, itemsize = self._empty(empty_strided, shape, axes, type), type.bits // 8
        address = self.trace.integer(self.trace.call_python(torch.Tensor.data_ptr, reference))
        return Array(Layout(shape, dense_strides(shape, axes, itemsize), itemsize, address), reference)


class CpuTensorBackend(CompiledBackend):
    arrays = CpuTensors
    is_plain = staticmethod(is_plain)

    def takes(self, arrays: Sequence[Any], despite_gradient: bool = False) -> bool:
        return all([isinstance(x, np.ndarray) or is_plain(x, despite_gradient) for x in arrays])


BACKEND = CpuTensorBackend()
