"""What is particular to CuPy: launches, devices, streams, transfers, sizes and long reductions."""

import importlib.util
import runpy
import threading

import numpy as np
import pytest

import actkit
from tests.arrays import assert_same, assert_same_bits, noise, sample
from tests.backends import cuda
from tests.machines import cpu_has_fma


def test_one_launch_and_no_transfer_or_wait(cupy):
    x, bias = cupy.asarray(sample((8, 12))), cupy.asarray(sample(12))
    chain = actkit.kernel(lambda x, /, bias, scale: actkit.sigmoid(x + bias) * scale)
    for scale in (2.0, 2.0, 3.0):
        with cuda.expect(launches=1, uploads=0, downloads=0, waits=0):
            result = chain(x, bias, scale)
        np.testing.assert_allclose(result.get(), scale / (1 + np.exp(-np.float64(x.get() + bias.get()))), rtol=1e-6)


def test_a_parameter_on_the_device_stays_there(cupy):
    values = sample(50)
    x = cupy.asarray(values)
    with cuda.expect(uploads=0, downloads=0, waits=0):
        result = actkit.divide(x, x.max())
    assert_same(result.get(), values / values.max())


@pytest.mark.parametrize("kind", [list, np.float32])
def test_a_small_host_parameter_is_uploaded_once(cupy, kind):
    values, low = sample((10, 3)), [-1.25, 0.125, 3 if kind is list else 4]
    x = cupy.asarray(values)
    with cuda.expect(uploads=1, downloads=0, waits=0):
        results = [actkit.clamp_min(x[:rows], kind(low)) for rows in (10, 10, 10, 7)]
    assert_same(results[2].get(), np.maximum(values, np.float32(low)))


@pytest.mark.parametrize("shape", [(), (1,), (3,), (30_000, 3)], ids=str)
def test_host_parameters_of_any_size_and_byte_order(cupy, shape):
    x, low = sample((30_000, 3)), sample(shape, ">f2", seed=1)
    assert_same(actkit.clamp_min(cupy.asarray(x), low).get(), np.maximum(x, low))


def test_new_shapes_and_numbers_compile_nothing(cupy, watch):
    arrays = [cupy.asarray(sample(shape)) for shape in [(), (5,), (64, 3), (2, 3, 4, 5)]]
    with watch() as log:
        for number, x in enumerate(arrays):
            actkit.clamp_min(x, float(number))
    assert len({launch.kernel for launch in log.launches}) == 1


def test_runs_on_the_current_stream(cupy, watch):
    x = cupy.asarray(sample((4, 8)))
    streams = [cupy.cuda.Stream(), cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.null]
    for stream in streams:
        with stream, watch() as log:
            actkit.softmax(x)
            actkit.clamp_min(x, [0.375] * 8)
        assert {launch.stream for launch in log.launches} == {stream.ptr}
        assert log.uploads == 1, "an upload on one stream may not have arrived for another"
        assert (log.downloads, log.waits) == (0, 0)


def test_results_are_ordered_on_a_stream(cupy):
    values = sample(1 << 16)
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(values)
        for _ in range(20):
            actkit.add(x, 1, inplace=True)
        assert_same(x.get(), values + 20)


@pytest.fixture
def on_each_device(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("this machine has one GPU")
    arrays = []
    for device in (0, 1):
        with cupy.cuda.Device(device):
            arrays.append(cupy.asarray(sample((4, 8))))
    return arrays


def test_runs_on_the_arrays_device(cupy, on_each_device):
    for device in (0, 1, 1, 0, 0, 1):
        with cuda.host.watch() as log:
            results = [actkit.clamp_min(on_each_device[device], [0.0] * 8), actkit.softmax(on_each_device[device])]
        assert [result.device.id for result in results] == [device, device]
        assert all(launch.device == device for launch in log.launches)
        assert cupy.cuda.runtime.getDevice() == 0
        assert_same(results[0].get(), np.maximum(sample((4, 8)), 0))


def test_two_devices_are_refused(cupy, on_each_device):
    here, there = on_each_device
    for _ in range(2):
        actkit.add(here, here)
        actkit.relu(here, out=cupy.empty_like(here))
    with pytest.raises(ValueError, match=r"add.*two devices"):
        actkit.add(here, there)
    with pytest.raises(ValueError, match=r"relu.*two devices"):
        actkit.relu(here, out=there)
    assert_same(there.get(), sample((4, 8)))


def test_alignment_may_change_between_like_calls(cupy):
    values = sample(80)
    x = cupy.asarray(values)
    for start in (0, 0, 1, 4, 2, 2, 0):
        assert_same(actkit.negative(x[start : start + 64]).get(), -values[start : start + 64])


def test_several_results(cupy):
    both, values = actkit.kernel(lambda x: (x + 1, x > 0)), sample(70)
    x = cupy.asarray(values)
    for out in (None, None, (x, cupy.empty(140, bool)[::2])):
        more, positive = both(x, out=out)
        assert_same(more.get(), values + 1)
        assert_same(positive.get(), values > 0)


def test_results_that_overlap_are_refused(cupy):
    both, values = actkit.kernel(lambda x: (x + 1, x - 1)), sample(70)
    x, storage = cupy.asarray(values[:64]), cupy.asarray(values)
    both(x, out=(cupy.empty_like(x), cupy.empty_like(x)))
    with pytest.raises(ValueError, match="overlap"):
        both(x, out=(storage[:64], storage[4:68]))
    assert_same(storage.get(), values)


def test_interleaved_views_are_not_copied(cupy):
    x = cupy.asarray(sample((8, 16)))
    with cuda.expect(launches=1):
        actkit.negative(x[:, :8], out=x[:, 8:])
    assert_same(x.get()[:, 8:], -sample((8, 16))[:, :8])


def test_offsets_beyond_32_bits(cupy):
    apart, values = 2**32 + 16, sample((2, 8))
    memory = cupy.cuda.Memory(apart + 32)  # the host commits only the pages that are touched
    x = cupy.ndarray((2, 8), np.float32, cupy.cuda.MemoryPointer(memory, 0), (apart, 4))
    for row in (0, 1):
        x[row].set(values[row])
    actkit.negative(x, inplace=True)
    assert_same(np.stack([x[0].get(), x[1].get()]), -values)


def test_more_than_2_to_the_31_elements(cupy):
    count = 2**31 + 21
    if cuda.prepare() == "gpu" and cupy.cuda.Device().mem_info[0] < 2 * count:
        pytest.skip("the GPU has under 4 GB free")
    x = cupy.ndarray(count, np.int8, cupy.cuda.MemoryPointer(cupy.cuda.Memory(count), 0))
    windows = [x[:40], x[2**30 : 2**30 + 40], x[-40:]]
    for window in windows:
        window.set(np.arange(40, dtype=np.int8))
    actkit.negative(x, inplace=True)
    for window in windows:
        assert_same(window.get(), -np.arange(40, dtype=np.int8))


@pytest.mark.parametrize("name", ["exp", "tanh", "gelu", "softplus"])
def test_the_bits_are_the_cpus(cupy, name):
    x = noise(5000)
    if not cpu_has_fma():
        pytest.skip("this CPU has no FMA, so it rounds differently")
    assert_same_bits(getattr(actkit, name)(cupy.asarray(x)).get(), getattr(actkit, name)(x))


class TestReductions:
    @pytest.mark.parametrize(
        ("shape", "axis"), [((3, 40_001), 1), ((32_768, 3), 0), ((2, 20_000, 3), None), ((5, 6, 7), 1)], ids=str
    )
    def test_sums_are_accurate_in_pieces_and_along_any_axis(self, cupy, shape, axis):
        share = actkit.kernel(lambda x, /, axis: x / x.sum(axis=axis, keepdims=True), static=["axis"])
        x = np.abs(noise(shape)) + np.float32(0.1)
        true = x / x.sum(axis, np.float64, keepdims=True)
        np.testing.assert_allclose(share(cupy.asarray(x), axis).get(), true, rtol=3 * 2.0**-24)

    def test_nan_and_infinity_get_through(self, cupy):
        all_three = actkit.kernel(lambda x: tuple(x + f(x, axis=-1, keepdims=True) for f in (np.sum, np.max, np.min)))
        x = sample((4, 700))
        x[0, 3], x[1, 699], x[2, 5] = np.nan, np.inf, -np.inf
        with np.errstate(invalid="ignore"):
            for result, expected in zip(all_three(cupy.asarray(x)), all_three.__wrapped__(x)):
                assert_same(result.get(), expected)

    def test_in_place_on_unaligned_halves(self, cupy):
        lowered, values = actkit.kernel(lambda x: x - x.max()), sample((6, 9), "float16")
        memory = cupy.asarray(np.frombuffer(b"\0" + values.tobytes(), np.uint8))
        lowered(cupy.ndarray(values.shape, values.dtype, memory.data + 1), inplace=True)
        assert_same(np.frombuffer(memory.get().tobytes(), np.float16, offset=1), (values - values.max()).ravel())

    def test_of_a_host_parameter(self, cupy):
        scaled, x = actkit.kernel(lambda x, /, w: x * w.sum()), sample(9)
        for w in (np.float32([1, 2]), np.float32([4, 2]), np.float32([5])):
            assert_same(scaled(cupy.asarray(x), w).get(), x * w.sum())

    def test_softmax_stores_nothing_of_the_full_size(self, cupy):
        x, pool = cupy.asarray(sample((16, 2048))), cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            actkit.softmax(x, inplace=True)
        assert pool.total_bytes() < x.nbytes / 16
        np.testing.assert_allclose(x.get().sum(-1), 1, rtol=1e-6)


def test_explain_shows_the_cuda_c_and_runs_nothing(cupy, watch):
    x = cupy.empty((4, 8), np.float32)
    with watch() as log:
        text, rows = actkit.sigmoid.explain(x), actkit.softmax.explain(x)
    assert "backend: cupy" in text
    assert "4 elements a thread" in text
    assert "fmaf(" in text
    assert "rows in registers" in rows
    assert log.launches == []


def test_each_threads_default_stream_gets_its_own_upload(cupy, watch):
    def uploads():
        with cupy.cuda.Stream.ptds, watch() as log:
            actkit.add(x, [0.25, 0.375, 0.8125])
        counts.append(log.uploads)

    x, counts = cupy.empty((4, 3), np.float32), []
    for _ in range(2):
        thread = threading.Thread(target=lambda: (uploads(), uploads()))
        thread.start()
        thread.join()
    assert counts == [1, 0, 1, 0]


def test_rocm_takes_the_array_api_path(cupy, monkeypatch):
    monkeypatch.setattr(cupy.cuda.runtime, "is_hip", True)
    assert (
        runpy.run_path(importlib.util.find_spec("actkit.backends.cuda.backend").origin)["BACKEND"].name == "array-api"
    )
