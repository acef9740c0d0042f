"""CuPy's kernel: its launches and what NVRTC makes of it. The tests that take `backend` check its values too."""

import numpy as np
import pytest

from actkit.image import batch, resize
from tests.arrays import assert_same
from tests.backends import cuda
from tests.image.common import MEAN, STD, pixels, size


@pytest.mark.parametrize("count", [1, 20])
def test_a_batch_takes_two_launches_and_never_waits(cupy, count):
    rng = np.random.default_rng(0)
    images = [pixels(rng, (*size(rng, 80), 3)) for _ in range(count)]
    on_device, keywords = [*map(cupy.asarray, images)], {"resized": 20, "method": "bicubic", "mean": MEAN, "std": STD}
    with cuda.expect(launches=2, downloads=0, waits=0):
        result = batch(on_device, (16, 16), **keywords)
    assert_same(result.get(), batch(images, (16, 16), **keywords))


def test_a_view_is_read_in_place_and_written_in_place(cupy):
    values = pixels(np.random.default_rng(1), (30, 50, 3))
    image, memory = cupy.asarray(values), cupy.asarray(np.zeros((3, 44, 20), np.uint8))
    with cuda.expect(launches=1):
        resize(image[::-1, ::2, ::-1], (20, 22), out=memory.T[:, ::2])
    assert_same(memory.get().T[:, ::2], resize(values[::-1, ::2, ::-1], (20, 22)))
    assert not memory.get().T[:, 1::2].any()


def test_it_runs_on_the_images_device_and_the_current_stream(cupy, watch):
    with cupy.cuda.Device(1):
        image = cupy.asarray(np.ones((9, 9, 3), np.uint8))
    with watch() as log:
        results = resize(image, (4, 4)), batch([image], (4, 4), resized=2)
    assert {each.device for each in log.launches} == {result.device.id for result in results} == {1}
    with watch() as log, cupy.cuda.Device(1), cupy.cuda.Stream() as stream:
        resize(image, (4, 4))
    assert [each.stream for each in log.launches] == [stream.ptr]


def test_images_on_two_devices_are_an_error(cupy, watch):
    with cupy.cuda.Device(1):
        other = cupy.empty((4, 4), np.uint8)
    with pytest.raises(ValueError, match=r"device of images\[1\]"):
        batch([cupy.empty((4, 4), np.uint8), other], (2, 2))


@pytest.mark.parametrize(("dtype", "antialias"), [("uint8", True), ("float32", False)])
def test_it_compiles_for_an_h100_with_no_spills_and_no_needless_doubles(cupy, watch, dtype, antialias):
    with watch() as log:
        resize(cupy.asarray(np.ones((2, 8, 8, 3), dtype)), (3, 3), axis=(1, 2), antialias=antialias)
    (launch,) = log.launches
    registers, local_bytes = launch.kernel.resources
    assert registers <= 64 and local_bytes == 0
    assert ".target sm_90" in launch.kernel.ptx and ".f64" not in launch.kernel.ptx
