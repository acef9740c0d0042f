"""The CuPy backend, on the memory of torch's CUDA tensors. It uses torch's current stream and torch's memory pool."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
import torch
from cupy.cuda.compiler import CompileException

from actkit.backends import registry
from actkit.backends.cuda.backend import CudaBackend
from actkit.backends.cuda.runtime.arrays import CuPyArrays
from actkit.backends.task import Task
from actkit.interop.torch import internals
from actkit.interop.torch.arrays import Tensors
from actkit.interop.torch.plain_tensors import is_plain
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule.arrays import CHANGED_MEANWHILE, Array, require
from actkit.schedule.launches import Launch
from actkit.schedule.layout import Layout


@lru_cache(maxsize=256)
def _as_stream(handle: int) -> Any:
    handle = handle or cupy.cuda.runtime.streamLegacy  # CuPy can be set to read 0 as each thread's own default stream
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


class CudaTensors(Tensors, CuPyArrays):
    on, uses_elementwise_kernel = "is_cuda", False
    address_of = staticmethod(torch.Tensor.data_ptr)

    @cached_property
    def stream(self) -> int:
        return self.trace.call_python(_as_stream, self.stream_handle)

    @cached_property
    def stream_handle(self) -> int:
        return self.trace.call_python(internals.cuda_stream, self.trace.new_int(self.device))

    def new_result(self, shape: Shape, axes: list[int], type: DType) -> Array:
        return self._dense(self._empty(internals.empty_strided_cuda, shape, axes, type), shape, axes, type.bits // 8)

    @staticmethod
    def allocate(size: int, stream: Any) -> Any:
        """torch itself keeps what a graph allocates, for as long as the graph lives."""
        return internals.empty_strided_cuda((size,), (1,), torch.uint8)

    @staticmethod
    def upload(data: Any) -> Any:
        return CudaTensors.allocate(data.size, None).copy_(torch.from_numpy(data).pin_memory(), non_blocking=True)

    @staticmethod
    def device_of(tensor: Any) -> Any:
        return tensor.get_device()

    def _layout(self, reference: int, example: Any) -> Layout:
        found = self._layout_of_tensor(reference, example)
        device = self.trace.call_python(torch.Tensor.get_device, reference, effect=False)
        require(self.trace.integer(device, example.get_device()) == self.device)
        return found


class CudaTensorBackend(CudaBackend):
    arrays, works = CudaTensors, True

    def prepare(self, task: Task) -> Launch:
        """torch brings its own CUDA, so it runs on many a machine where CuPy lacks a compiler, a header or a driver."""
        try:
            return super().prepare(task)
        except (RuntimeError, OSError, CompileException) as error:
            if registry.forced.get() or str(error) == CHANGED_MEANWHILE:
                raise
            if self.works:  # a backward pass may still come here afterwards
                self.works = False
                registry.generation.value += 1
                registry.warn_of_slower_path("CuPy", error, "CUDA tensors")
            raise registry.CannotCompile(error) from error

    @staticmethod
    def is_plain(x: Any, despite_gradient: bool = False) -> bool:
        return is_plain(x, despite_gradient, "is_cuda")

    def takes(self, arrays: Sequence[Any], despite_gradient: bool = False) -> bool:
        return all([isinstance(x, np.ndarray) or self.is_plain(x, despite_gradient) for x in arrays])


BACKEND = CudaTensorBackend()
