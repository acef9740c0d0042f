"""CuPy itself behaves on host memory as it does on a GPU, or the other checks would prove nothing."""

import platform

import numpy as np
import pytest

from tests.backends.cuda import host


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


def run_raw(cupy, body, threads=64):
    source = f'extern "C" __global__ void trial(float* y) {{ const int t = threadIdx.x; {body} }}'
    result = cupy.asarray(np.zeros(threads, np.float32))
    cupy.RawKernel(source, "trial")((1,), (threads,), (result,))
    return result.get()


@pytest.mark.usefixtures("watch")
@pytest.mark.parametrize("barrier", ["__syncthreads();", ""])
def test_a_missing_barrier_shows_in_one_of_the_orders(cupy, barrier):
    body = f"__shared__ float first; if (t == 0) first = y[0] + START; {barrier} y[t] = first;"
    are_right = []
    for start, order in enumerate(["forwards", "backwards"], 1):
        with host.setting(order=order):
            are_right.append(bool((run_raw(cupy, body.replace("START", str(start))) == start).all()))
    assert are_right == [True, bool(barrier)]


@pytest.mark.usefixtures("watch")
def test_shuffles_need_the_whole_warp(cupy):
    np.testing.assert_array_equal(run_raw(cupy, "y[t] = __shfl_xor_sync(~0u, t, 5);"), np.arange(64) ^ 5)
    run_raw(cupy, "if (t != 40) y[t] = __shfl_xor_sync(~0u, t, 5);")
    with pytest.raises(RuntimeError, match="part of a warp"):
        host.raise_faults()


@pytest.mark.usefixtures("watch")
@pytest.mark.parametrize(("name", "true", "ulps"), [("ex2", np.exp2, 2), ("rcp", np.reciprocal, 1)])
def test_approximate_instructions_are_as_wrong_as_they_may_be(cupy, name, true, ulps):
    body = f'float x = t + 0.5f, r; asm("{name}.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); y[t] = r;'
    errors = run_raw(cupy, body).view(np.int32) - true(np.arange(64) + 0.5).astype(np.float32).view(np.int32)
    assert set(errors) == {-ulps, ulps}
