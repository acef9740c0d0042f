"""CuPy itself behaves on host memory as it does on a GPU, or the other checks would prove nothing."""

import platform

import numpy as np
import pytest


def test_cupy_runs_its_own_kernels(cupy):
    x = np.arange(12, dtype=np.float16).reshape(3, 4)
    np.testing.assert_array_equal((cupy.asarray(x).T + 1).get(), x.T + 1)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_reductions_with_barriers_and_shared_memory_run(cupy, axis):
    x = np.random.default_rng(0).integers(-99, 99, (37, 1100)).astype(np.float32)
    np.testing.assert_array_equal(cupy.asarray(x).sum(axis).get(), x.sum(axis))
    np.testing.assert_array_equal(cupy.asarray(x).max(axis).get(), x.max(axis))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="flushing is imitated on x86-64 only")
def test_float32_subnormals_are_flushed_in_kernels_only(cupy):
    tiny = np.float32([1e-30])
    assert (cupy.asarray(tiny) * np.float32(1e-10)).get() == 0
    assert tiny * np.float32(1e-10) > 0


def test_launches_transfers_and_waits_are_seen(cupy, watch):
    with watch() as log, cupy.cuda.Device(1), cupy.cuda.Stream() as stream:
        (cupy.asarray(np.float32([1, 2])) * np.float32(2)).get()
    assert [(launch.device, launch.stream) for launch in log.launches] == [(1, stream.ptr)]
    assert (log.uploads, log.downloads) == (1, 1)
    assert log.waits > 0


def test_what_only_nvrtc_refuses_is_an_error(cupy):
    kernel = cupy.ElementwiseKernel("float32 x", "float32 y", "y = x + INFINITY", "actkit_refused")
    with pytest.raises(cupy.cuda.compiler.CompileException, match="INFINITY"):
        kernel(cupy.asarray(np.float32([1])))
