"""Calls that are captured in a CUDA graph. On host memory a stream only says that it is capturing."""

import gc

import numpy as np
import pytest

import actkit
from tests.arrays import assert_same, noise, sample
from tests.backends import cuda

COLUMNS = 3000  # their means take more than one kernel's arguments
MEANS = sample(COLUMNS, seed=1)
centre = actkit.kernel(lambda x, /, mean: (x - mean) - x.max())  # it uploads, and makes a temporary


@pytest.fixture
def on_gpu(cupy):
    if cuda.prepare() != "gpu":
        pytest.skip("only a GPU can replay a graph")


def test_a_captured_call_keeps_its_temporaries(cupy, watch):
    x, pool = cupy.asarray(noise(270_000)), cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(), cupy.cuda.using_allocator(pool.malloc):
        actkit.softmax(x, inplace=True)
        assert pool.used_bytes() == 0
        with cuda.host.setting(is_capturing=True):
            actkit.softmax(x, inplace=True)
        assert pool.used_bytes() > 0


def test_an_integer_total_that_could_not_be_checked_is_refused(cupy, watch):
    total, x = actkit.kernel(lambda x: x.sum()), cupy.asarray([1 << 62, 5])
    assert total(x).get() == (1 << 62) + 5
    with cupy.cuda.Stream(), cuda.host.setting(is_capturing=True):
        with pytest.raises(ValueError, match="a CUDA graph cannot check an integer total"):
            total(x)
        result = total(x, dtype="int64")
    assert result.get() == (1 << 62) + 5


def test_a_captured_call_copies_nothing_from_the_host(cupy, watch):
    values = sample((8, COLUMNS))
    x = cupy.asarray(values)
    with cupy.cuda.Stream(), cuda.host.setting(is_capturing=True), cuda.expect(uploads=0, waits=0):
        result = actkit.clamp_min(x, MEANS)
    assert_same(result.get(), np.maximum(values, MEANS))


def never_seen(x):
    return np.sqrt(abs(x) * 3) - x


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # or nothing is fused
def test_fuse_keeps_its_samples_out_of_a_graph(cupy, fusing_on_gpu, watch):
    x, fused = cupy.asarray(sample((129, 131))), actkit.fuse(never_seen)
    with cupy.cuda.Stream():
        with cuda.host.setting(is_capturing=True), cuda.expect(uploads=0, launches=4):
            fused(x)
        fused(x)
        with cuda.host.setting(is_capturing=True), cuda.expect(uploads=0, launches=1):
            fused(x)


@pytest.mark.usefixtures("on_gpu")
@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # or nothing is fused
def test_cupy_replays_a_graph(cupy, fusing_on_gpu, warm):
    x, fused = cupy.zeros((200 + warm, COLUMNS), np.float32), actkit.fuse(never_seen)
    stream, means = cupy.cuda.Stream(non_blocking=True), MEANS.copy()
    if warm:
        centre(x, means), fused(x)
    cupy.cuda.Device().synchronize()
    with stream, cupy.cuda.using_allocator((pool := cupy.cuda.MemoryPool()).malloc):
        stream.begin_capture()
        results = centre(x, means), fused(x)
        graph = stream.end_capture()
    means[:] = 0
    gc.collect()
    for seed in range(3):
        x.set(values := sample(x.shape, seed=seed), stream)
        graph.launch(stream)
        assert_same(results[0].get(stream), values - MEANS - values.max())
        assert_same(results[1].get(stream), never_seen(values))
    del pool


@pytest.mark.usefixtures("on_gpu")
@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_torch_replays_a_graph(warm):
    torch, dtype = pytest.importorskip("torch"), "float32" if warm else "float64"
    with cuda.cuda_tensors() as device:
        x, graph = torch.zeros((200, COLUMNS), device=device, dtype=getattr(torch, dtype)), torch.cuda.CUDAGraph()
        if warm:
            centre(x, MEANS)
        with torch.cuda.graph(graph):
            result = centre(x, MEANS)
    for seed in range(3):
        x.copy_(torch.from_numpy(values := sample(x.shape, dtype, seed)))
        graph.replay()
        assert_same(result.cpu().numpy(), values - MEANS - values.max())
