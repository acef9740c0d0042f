"""The CuPy backend, on the memory of torch's CUDA tensors. It uses torch's current stream and torch's memory pool."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cupy
import numpy as np
import torch

from actkit.backends.cuda import CudaBackend
from actkit.backends.cuda.runtime.arrays import Array, CuPyArrays, addresses_of
from actkit.backends.cuda.runtime.launch_trace import PythonRecording
from actkit.interop.torch import internals as torch_internals
from actkit.interop.torch.plain_tensors import is_plain
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule import checks as geometry
from actkit.schedule.layout import Layout, dense_strides
from actkit.support.libraries import torch_forbids_writing


class _Handle:
    """In the form that `Stream.from_external` takes. CuPy can be set to read 0 as each thread's own default stream."""

    def __init__(self, handle: int) -> None:
        self._handle = handle or cupy.cuda.runtime.streamLegacy

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


@lru_cache(maxsize=256)
def _as_stream(handle: int) -> Any:
    return cupy.cuda.Stream.from_external(_Handle(handle))


def _is_plain(x: Any, despite_gradient: bool = False) -> bool:
    return is_plain(x, despite_gradient, "is_cuda")


class Tensors(CuPyArrays):
    def __init__(self, recording: PythonRecording, example: Any) -> None:
        super().__init__(recording, example)
        self.stream = recording.later(_as_stream, recording.later(torch_internals.cuda_stream, self.device))

    def new_result(self, shape: Shape, axes: list[int], type: DType) -> Array:
        dtype = getattr(torch, type)
        reference = self.recording.act(torch_internals.empty_strided_cuda, shape, dense_strides(shape, axes, 1), dtype)
        return self._dense(reference, shape, axes, dtype.itemsize)

    def note_write(self, out: Array) -> None:
        """So that autograd notices a change to a tensor that it has saved."""
        forbidden = self.recording.ask(torch_forbids_writing, out.reference, answer=torch_forbids_writing(out.example))
        geometry.require(not forbidden)
        self.recording.act(torch.autograd.graph.increment_version, out.reference)

    @staticmethod
    def allocate(size: int, stream: Any) -> Any:
        """torch itself keeps what a graph allocates, for as long as the graph lives."""
        return torch_internals.empty_strided_cuda((size,), (1,), torch.uint8)

    @staticmethod
    def upload(data: Any) -> Any:
        return Tensors.allocate(data.size, None).copy_(torch.from_numpy(data).pin_memory(), non_blocking=True)

    address_of = staticmethod(torch.Tensor.data_ptr)

    @classmethod
    def addresses(cls, array: Any) -> Any:
        strides = tuple(step * array.itemsize for step in array.stride())
        return addresses_of(Layout(array.shape, strides, array.itemsize, array.data_ptr()))

    def _device_of(self, example: Any) -> int:
        device: int = example.get_device()
        return device

    def _layout(self, reference: int, example: Any) -> Layout:
        recording = self.recording
        geometry.require(recording.ask(_is_plain, reference, answer=_is_plain(example)))
        geometry.require(recording.attribute(reference, "get_device()", example.get_device()) == self.device)
        shape = recording.lengths(reference, example.shape)
        steps = recording.items(recording.attribute(reference, "stride()"), example.stride())
        for length, step, known in zip(example.shape, steps, example.stride()):
            if length > 1 and known == 1:  # as `layout.fix_unit_strides` does for bytes
                int(step)
        address = recording.attribute(reference, "data_ptr()", example.data_ptr())
        return Layout(shape, tuple(step * example.itemsize for step in steps), example.itemsize, address)

    def _address(self, reference: int) -> int:
        return self.recording.attribute(reference, "data_ptr()")


class TensorBackend(CudaBackend):
    arrays = Tensors
    is_plain = staticmethod(_is_plain)

    def takes(self, arrays: Sequence[Any], despite_gradient: bool = False) -> bool:
        return all([isinstance(x, np.ndarray) or _is_plain(x, despite_gradient) for x in arrays])


BACKEND = TensorBackend()
