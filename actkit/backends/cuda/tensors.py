"""Exchange torch's CUDA tensors with CuPy. Unlike DLPack, this uses torch's stream and its memory pool."""

from collections.abc import Callable, Sequence
from typing import Any

import cupy
import torch

from actkit.backends.libraries import torch_forbids_writing
from actkit.backends.plain_tensors import is_plain
from actkit.graph import types


class _TorchMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    def __init__(self, tensor: Any) -> None:
        self.storage = tensor.untyped_storage()
        super().__init__(self.storage.data_ptr(), self.storage.nbytes(), None, tensor.get_device())


class _Stream:
    """In the form that `Stream.from_external` takes. CuPy can be set to read 0 as each thread's own default stream."""

    def __init__(self, handle: int) -> None:
        self._handle = handle or cupy.cuda.runtime.streamLegacy

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class TensorExchange:
    def is_on_gpu(self, array: Any) -> bool:
        return bool(array.is_cuda)

    def can_share(self, array: Any, is_out: bool) -> bool:
        return is_plain(array, on="is_cuda") and not (is_out and torch_forbids_writing(array))

    def view(self, array: Any) -> Any:
        itemsize, dtype = array.element_size(), types.numpy_dtype(types.name_of(array.dtype))
        start = cupy.cuda.MemoryPointer(_TorchMemory(array), array.storage_offset() * itemsize)
        return cupy.ndarray(array.shape, dtype, start, [step * itemsize for step in array.stride()])

    def run(self, call: Callable[[], Any], example: Any, outs: Sequence[Any]) -> Any:
        def allocate(size: int) -> Any:  # an empty tensor would have no address
            memory = _TorchMemory(torch.empty(max(size, 1), dtype=torch.uint8, device=example.device))
            return cupy.cuda.MemoryPointer(memory, 0)

        stream = _Stream(torch.cuda.current_stream(example.device).cuda_stream)
        with (
            cupy.cuda.Device(example.get_device()),
            cupy.cuda.Stream.from_external(stream),
            cupy.cuda.using_allocator(allocate),
        ):
            result = call()
        for out in outs if result is not NotImplemented else ():
            torch.autograd.graph.increment_version(out)  # so that autograd notices a saved tensor's change
        return result

    def adopt(self, result: Any) -> Any:
        storage, dtype = result.data.mem.storage, getattr(torch, types.name_of(result.dtype))
        steps = [stride // result.itemsize for stride in result.strides]
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, result.shape, steps)
