"""Other libraries' CUDA arrays, which go through DLPack under `use_backend("cupy")`."""

import numpy as np

import actkit
from tests.arrays import assert_same, sample
from tests.backends import cuda


def new_library(cupy, name):
    class Array:
        """All that it shares with CuPy is the protocol."""

        def __init__(self, held):
            self.held, self.shape, self.ndim, self.dtype, self.device = held, held.shape, held.ndim, held.dtype, 0
            self.__dlpack__, self.__dlpack_device__ = held.__dlpack__, held.__dlpack_device__

        def __array_namespace__(self, api_version=None):
            return namespace

    namespace = type(name, (), {"float32": np.float32, "from_dlpack": lambda x: Array(cupy.from_dlpack(x))})
    return Array


def test_other_libraries_go_through_dlpack(cupy):
    values = sample((4, 8))
    for kind in [new_library(cupy, "one"), new_library(cupy, "another")] * 2:
        with actkit.use_backend("cupy"), cuda.host.watch() as log:
            result = actkit.relu(kind(cupy.asarray(values)))
        assert log.waits >= 1 or cuda.prepare() == "gpu"
        assert isinstance(result, kind)
        assert_same(result.held.get(), np.maximum(values, 0))
