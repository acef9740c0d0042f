"""Allocate device memory, and bring a parameter there from the host, such as a list of means."""

import threading
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any

import cupy
import numpy as np

_SMALL_BYTES = 1 << 18  # hashing this much takes about as long as uploading it
_DEFAULT_STREAMS = (0, cupy.cuda.runtime.streamLegacy, cupy.cuda.runtime.streamPerThread)
_ARGUMENT_BYTES = 4000  # a kernel's arguments may take 4,096 bytes in all
_STORE_ARGUMENT = cupy.RawKernel(
    f"""struct Bytes {{ char at[{_ARGUMENT_BYTES}]; }};
    extern "C" __global__ void actkit_upload(const long long address, const long long count, const Bytes bytes) {{
      for (int at = threadIdx.x; at < count; at += blockDim.x) ((char*)address)[at] = bytes.at[at];
    }}""",
    "actkit_upload",
)


_used_by_graphs: list[Any] = []


class Allocator:
    """Gets device memory from CuPy. A subclass gets it from another library."""

    @staticmethod
    def allocate(size: int, stream: Any) -> Any:
        """So many bytes, for a temporary on this stream, which is the current one."""
        array = cupy.ndarray(size, np.uint8)
        if is_capturing(stream):  # the graph will use them again, although the caller never sees them
            _used_by_graphs.append(array)
        return array

    upload = staticmethod(cupy.asarray)  # copies an array of bytes on the current stream, with no wait
    address_of = staticmethod(attrgetter("data.ptr"))


def is_capturing(stream: Any) -> bool:
    """Whether work on it goes into a CUDA graph. The legacy default stream cannot be captured, and refuses to say."""
    return stream.ptr > cupy.cuda.runtime.streamLegacy and bool(stream.is_capturing())


def uploaded(array: Any, stream: Any, allocator: type[Allocator] = Allocator) -> Any:
    """Its elements in C order. A small array is found again by its contents, so one that has changed is never stale."""
    data = (array if array.dtype.isnative else array.byteswap()).tobytes()
    if is_capturing(stream):
        return _stored_by_kernels(data, allocator, stream)
    if len(data) > _SMALL_BYTES:
        return _upload(data, allocator)
    # Only the current stream waits for the copy. A default stream may be each thread's own, under one handle.
    thread = threading.current_thread() if stream.ptr in _DEFAULT_STREAMS else None
    return _upload_once(data, allocator, cupy.cuda.runtime.getDevice(), stream.ptr, thread)


def _upload(data: bytes, allocator: type[Allocator], *_place: Any) -> Any:
    return allocator.upload(np.frombuffer(bytearray(data), np.uint8))


_upload_once: Callable[..., Any] = lru_cache(maxsize=256)(_upload)


def _stored_by_kernels(data: bytes, allocator: type[Allocator], stream: Any) -> Any:
    """A graph cannot capture a copy from the host, but it keeps the arguments of its kernels."""
    array = allocator.allocate(len(data), stream)
    for start in range(0, len(data), _ARGUMENT_BYTES):
        part = data[start : start + _ARGUMENT_BYTES]
        value = np.frombuffer(part.ljust(_ARGUMENT_BYTES), [("at", np.uint8, _ARGUMENT_BYTES)])
        _STORE_ARGUMENT((1,), (256,), (allocator.address_of(array) + start, len(part), value), stream=stream)
    return array
