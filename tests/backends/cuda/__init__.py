"""CuPy for the tests: on a GPU where there is one, else on host memory (see `tests.backends.cuda.host`)."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from actkit.backends import registry
from tests.backends.cuda import host

HOST_VERSION = "14.2"  # running on the host leans on CuPy's private names


@functools.cache
def prepare():
    """Choose where CuPy runs: "gpu", "host", or None if it is not installed. This must precede `import cupy`.

    ACTKIT_TEST_CUPY=host chooses host memory although there is a GPU; ACTKIT_TEST_CUPY=gpu insists on a GPU.
    ACTKIT_TEST_CUPY=empty is as `host`, but runs no kernel.
    """
    wanted = os.environ.get("ACTKIT_TEST_CUPY", "")
    if wanted not in ("", "host", "empty", "gpu"):
        raise pytest.UsageError(f"ACTKIT_TEST_CUPY is {wanted!r}; it must be 'host', 'empty', 'gpu' or unset")
    installed = importlib.util.find_spec("cupy") is not None
    if installed and wanted in ("", "gpu") and has_gpu():
        return "gpu"
    if wanted == "gpu":
        raise pytest.UsageError("ACTKIT_TEST_CUPY=gpu, but CuPy is missing or sees no GPU")
    if not installed:
        return None
    if sys.platform == "linux" and "cupy" not in sys.modules:
        host.replace_cuda_calls(empty=wanted == "empty")
    return "host"


@functools.cache
def load():
    """The `cupy` module, ready to run kernels. Skips the calling test, with the reason, where it cannot be."""
    if prepare() is None:
        pytest.skip("CuPy is not installed (it has wheels for Linux and Windows only)")
    import cupy

    if prepare() == "host":
        if sys.platform != "linux" or not shutil.which("g++"):
            pytest.skip("there is no GPU, and CuPy on host memory needs Linux and g++")
        if not cupy.__version__.startswith(HOST_VERSION + "."):
            pytest.skip(f"there is no GPU, and CuPy on host memory needs version {HOST_VERSION}")
        host.replace_compiler()
    if os.environ.get("ACTKIT_TEST_CUPY_POOL") == "off":  # a pool would hide an array's ends from memcheck
        cupy.cuda.set_allocator(None)
    return cupy


@contextlib.contextmanager
def expect(**counts):
    """Check the `launches`, `uploads`, `downloads` or `waits` of a block. A GPU runs it too, but cannot count them."""
    with host.watch() as log:
        yield
    seen = vars(log) | {"launches": len(log.launches)}
    assert prepare() == "gpu" or {name: seen[name] for name in counts} == counts


torch_stream = SimpleNamespace(handle=0)  # what torch's current stream seems to be, on host memory


@contextlib.contextmanager
def cuda_tensors():
    """Gives torch's name for the GPU. On host memory that is "cpu", whose tensors pass for CUDA ones meanwhile."""
    torch = pytest.importorskip("torch")
    load()
    if prepare() == "gpu":
        if not torch.cuda.is_available():
            pytest.skip("this torch has no CUDA")
        yield "cuda"
        return
    from actkit.interop.torch import internals as torch_internals

    with pytest.MonkeyPatch.context() as patch:
        for name, value in [
            ("is_cuda", True),
            ("is_cpu", False),
            ("get_device", lambda _: 0),
            ("pin_memory", torch.Tensor.clone),
        ]:
            patch.setattr(torch.Tensor, name, value)
        patch.setattr(torch_internals, "cuda_stream", lambda _: torch_stream.handle)
        patch.setattr(torch_internals, "empty_strided_cuda", torch_internals.empty_strided)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        registry.generation.value += 1  # A tensor's dispatch key does not change as it comes to pass for a CUDA one.
        try:
            yield "cpu"
        finally:
            registry.generation.value += 1


def has_gpu():
    """Asks the driver, because asking CuPy would import it."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0
