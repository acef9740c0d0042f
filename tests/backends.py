"""The array libraries that the `backend` fixture runs a test on."""

import numpy as np
import pytest

from tests import cuda


class Library:
    name: str  # what actkit.backend_for reports
    compiled: bool  # whether the promises about ULP, bits and `order=` apply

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
    name, compiled = "numpy", True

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
    name, compiled = "cupy", True

    def __init__(self):
        self.xp = cuda.load()

    def array(self, values):
        values = np.array(values)
        if not values.dtype.isnative:
            pytest.skip("CuPy has no byte-swapped types")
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
    name, compiled = "array-api", False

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


LIBRARIES = {library.name: library for library in (NumPy, CuPy, ArrayApiStrict)}
