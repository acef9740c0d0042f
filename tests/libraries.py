"""The array libraries that the `backend` fixture runs a test on."""

from contextlib import contextmanager, nullcontext

import ml_dtypes
import numpy as np
import pytest

import actkit
from actkit.ir import types
from tests.backends import cuda

_FLOATS_BEYOND_NUMPY = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


class Library:
    name: str  # in the fixture's parameters
    runs_on: str  # what actkit.backend_for reports
    compiled: bool  # whether the promises about ULP, bits and `order=` apply
    writable = True  # whether `out=` and `inplace=True` work
    flushes = False  # whether it reads a subnormal number of any type as 0
    is_core = True  # if not, its cases are slow
    on_request = False  # whether it runs only the tests that name it in `also_on`

    def context(self):
        """What a test runs within."""
        return nullcontext()

    def array(self, values):
        """A copy of a NumPy array in this library."""
        raise NotImplementedError

    def numpy(self, result):
        """A result as a NumPy array. It fails if the result is not this library's."""
        raise NotImplementedError

    def view(self, memory, shape, dtype, offset, strides):
        """An array of any layout over `memory`, which is bytes made by `array`. Offset and strides are in bytes."""
        raise NotImplementedError

    def dtype(self, dtype):
        """This library's object for a NumPy dtype."""
        return self.array(np.zeros(0, dtype)).dtype

    def __repr__(self):
        return self.name


class NumPy(Library):
    name, runs_on, compiled = "numpy", "numpy", True

    def __init__(self):
        self.xp = np

    def array(self, values):
        return np.array(values)

    def numpy(self, result):
        assert isinstance(result, np.ndarray | np.generic), type(result)
        return np.asarray(result)

    def view(self, memory, shape, dtype, offset, strides):
        return np.ndarray(shape, dtype, memory, offset, strides)


class CuPy(Library):
    name, runs_on, compiled = "cupy", "cupy", True

    def __init__(self):
        self.xp = cuda.load()

    def array(self, values):
        values = np.array(values)
        if not values.dtype.isnative:
            pytest.skip("CuPy has no byte-swapped types")
        if values.dtype.name in types.SMALL_TYPES:  # CuPy has them only as views
            return self.xp.asarray(values.view(np.uint8)).view(values.dtype)
        return self.xp.asarray(values)

    def numpy(self, result):
        assert isinstance(result, self.xp.ndarray), type(result)
        cuda.host.raise_faults()
        if result.size == 0:
            return np.empty(result.shape, result.dtype)
        # Fetch the bytes that the array spans, since CuPy would compile a kernel to gather a strided one.
        reaches = [(length - 1) * stride for length, stride in zip(result.shape, result.strides)]
        before = -sum(reach for reach in reaches if reach < 0)
        span = sum(map(abs, reaches)) + result.itemsize
        with result.device:
            memory = self.xp.ndarray(span, np.uint8, result.data - before).get()
        return np.ndarray(result.shape, result.dtype, memory, before, result.strides)

    def view(self, memory, shape, dtype, offset, strides):
        return self.xp.ndarray(shape, dtype, memory.data + offset, strides)


class ArrayApiStrict(Library):
    name, runs_on, compiled = "array-api", "array-api", False

    def __init__(self):
        self.xp = pytest.importorskip("array_api_strict")

    def array(self, values):
        values = np.array(values)
        if not values.dtype.isnative or not hasattr(self.xp, values.dtype.name):
            pytest.skip(f"array-api-strict has no {values.dtype}")
        return self.xp.asarray(values)

    def numpy(self, result):
        assert result.__array_namespace__() is self.xp, type(result)
        return np.from_dlpack(result).copy(order="K")

    def view(self, memory, shape, dtype, offset, strides):
        self.dtype(dtype)
        return self.xp.asarray(np.ndarray(shape, dtype, np.from_dlpack(memory), offset, strides), copy=False)


class Torch(Library):
    """On torch's own functions, as on a device that has no compiled path. tests/interop checks that of the CPU."""

    name, runs_on, compiled = "torch", "array-api", False
    is_core = False

    def __init__(self):
        self.xp = pytest.importorskip("torch")

    def context(self):
        return actkit.use_backend("array-api")

    def array(self, values):
        values = np.array(values)
        if not values.dtype.isnative:
            pytest.skip("torch has no byte-swapped types")
        if values.dtype.name in ("int4", "uint4"):
            pytest.skip("torch has no 4-bit values")
        if (name := values.dtype.name) in _FLOATS_BEYOND_NUMPY:
            return self.xp.from_numpy(values.view(f"i{values.itemsize}")).view(getattr(self.xp, name))
        return self.xp.from_numpy(values)

    def numpy(self, result):
        assert type(result) is self.xp.Tensor, type(result)
        if (name := str(result.dtype).removeprefix("torch.")) in _FLOATS_BEYOND_NUMPY:
            bits = result.view(getattr(self.xp, f"int{8 * result.itemsize}"))
            return bits.numpy().view(getattr(ml_dtypes, name)).copy(order="K")
        return result.numpy().copy(order="K")

    def view(self, memory, shape, dtype, offset, strides):
        size = np.dtype(dtype).itemsize
        if any(count < 0 or count % size for count in (offset, *strides)):
            pytest.skip("torch has no negative or unaligned strides")
        elements = memory[: len(memory) // size * size].view(self.dtype(dtype))
        return elements.as_strided(shape, [stride // size for stride in strides], offset // size)


class CudaTensors(Torch):
    """They run CuPy's kernels, so the promises are CuPy's. Their own tests show that calls get there."""

    name, runs_on, compiled = "cuda-tensors", "cupy", True
    on_request = True

    @contextmanager
    def context(self):
        with cuda.cuda_tensors() as self.device:
            yield

    def array(self, values):
        return super().array(values).to(self.device)

    def numpy(self, result):
        assert result.is_cuda
        cuda.host.raise_faults()
        return super().numpy(result.cpu())


class Immutable(Library):
    writable, is_core, on_request = False, False, True

    def view(self, memory, shape, dtype, offset, strides):
        pytest.skip(f"{self.name} has no views of memory")


class Jax(Immutable):
    """With 64-bit types, so that the type rules are NumPy's."""

    name, runs_on, compiled = "jax", "array-api", False
    flushes = True

    def __init__(self):
        self.jax = pytest.importorskip("jax")
        self.xp = self.jax.numpy

    def context(self):
        return self.jax.enable_x64(True)

    def array(self, values):
        values = np.array(values)
        if not values.dtype.isnative:
            pytest.skip("JAX has no byte-swapped types")
        return self.jax.device_put(values)

    def numpy(self, result):
        assert isinstance(result, self.jax.Array), type(result)
        return np.array(result)


class Dask(Immutable):
    """Each axis is cut in two."""

    name, runs_on, compiled = "dask", "dask", False

    def __init__(self):
        self.xp = pytest.importorskip("dask.array")

    def array(self, values):
        values = np.array(values)
        return self.xp.from_array(values, [max(1, -(-length // 2)) for length in values.shape])

    def numpy(self, result):
        assert isinstance(result, self.xp.Array), type(result)
        values = np.asarray(result.compute(scheduler="synchronous"))
        assert (values.dtype, values.shape) == (result.dtype, result.shape)
        return values


LIBRARIES = {library.name: library for library in (NumPy, CuPy, ArrayApiStrict, Torch, CudaTensors, Jax, Dask)}
