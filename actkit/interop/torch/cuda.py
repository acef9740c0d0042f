"""The CuPy backend, on the memory of torch's CUDA tensors. It uses torch's current stream and torch's memory pool."""

from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
import torch

from actkit.backends.cuda.backend import CudaBackend
from actkit.backends.cuda.runtime.arrays import CuPyArrays
from actkit.interop.torch import internals
from actkit.interop.torch.arrays import Tensors
from actkit.interop.torch.plain_tensors import is_plain
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule.arrays import Array, require
from actkit.schedule.layout import Layout, dense_strides


@lru_cache(maxsize=256)
def _as_stream(handle: int) -> Any:
    handle = handle or cupy.cuda.runtime.streamLegacy  # CuPy can be set to read 0 as each thread's own default stream
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


def _is_plain(x: Any, despite_gradient: bool = False) -> bool:
    return is_plain(x, despite_gradient, "is_cuda")


class CudaTensors(Tensors, CuPyArrays):
    address_attribute = "data_ptr()"

    def __init__(self, argument_count: int, example: Any) -> None:
        super().__init__(argument_count, example)
        handle = self.trace.call_on_device(internals.cuda_stream, self.trace.device)
        self.stream = self.trace.call_on_device(_as_stream, handle)

    def new_result(self, shape: Shape, axes: list[int], type: DType) -> Array:
        dtype, steps = getattr(torch, type), dense_strides(shape, axes, 1)
        reference = self.trace.call_python(internals.empty_strided_cuda, shape, steps, dtype)
        return self._dense(reference, shape, axes, dtype.itemsize)

    @staticmethod
    def allocate(size: int, stream: Any) -> Any:
        """torch itself keeps what a graph allocates, for as long as the graph lives."""
        return internals.empty_strided_cuda((size,), (1,), torch.uint8)

    @staticmethod
    def upload(data: Any) -> Any:
        return CudaTensors.allocate(data.size, None).copy_(torch.from_numpy(data).pin_memory(), non_blocking=True)

    address_of = staticmethod(torch.Tensor.data_ptr)

    def _device_of(self, example: Any) -> int:
        device: int = example.get_device()
        return device

    def _layout(self, reference: int, example: Any) -> Layout:
        trace = self.trace
        require(trace.predicate(_is_plain, reference, example=_is_plain(example)))
        require(trace.attribute(reference, "get_device()", example.get_device()) == trace.device)
        shape = trace.lengths(reference, example.shape)
        steps = trace.items(trace.attribute(reference, "stride()"), example.stride())
        for length, step, known in zip(example.shape, steps, example.stride()):
            if length > 1 and known == 1:  # as `layout.fix_unit_strides` does for bytes
                int(step)
        address = trace.attribute(reference, "data_ptr()", example.data_ptr())
        return Layout(shape, tuple(step * example.itemsize for step in steps), example.itemsize, address)


class CudaTensorBackend(CudaBackend):
    arrays = CudaTensors
    is_plain = staticmethod(_is_plain)

    def takes(self, arrays: Sequence[Any], despite_gradient: bool = False) -> bool:
        return all([isinstance(x, np.ndarray) or _is_plain(x, despite_gradient) for x in arrays])


BACKEND = CudaTensorBackend()
