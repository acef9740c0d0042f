"""The layouts of real preprocessing: right values, one vector loop, and no full-size copy."""

import numpy as np
import pytest

import actkit
from tests.arrays import assert_same_bits
from tests.memory import peak_and_result

pytestmark = pytest.mark.usefixtures("two_threads")

SPARE_BYTES = 1 << 16  # far less than any large array below


@pytest.fixture
def two_threads():
    before = actkit.get_num_threads()
    actkit.set_num_threads(2)
    yield
    actkit.set_num_threads(before)


@actkit.kernel
def scale(x, /, mean, std):
    return (x / 255 - mean) / std


def data(shape, dtype="uint8"):
    return np.random.default_rng(0).integers(1, 120, shape).astype(dtype)


def per_channel(count):
    return data(count, "float32") / 100


def peak_bytes(call):
    call()  # compiling is not measured
    peak, result = peak_and_result(call)
    return result, peak


def place(backend, array):
    """In the backend's library, with the same strides."""
    owner = array if array.base is None else array.base
    memory = backend.array(owner.reshape(-1, order="A").view(np.uint8))
    return backend.view(memory, array.shape, array.dtype, array.ctypes.data - owner.ctypes.data, array.strides)


def image(n, channels=3, dtype="uint8"):
    return data((n, n + 1, channels), dtype)


def table(n, dtype="float32"):
    return data((n, n + 1), dtype)


# From a side length to (x, mean, std, keywords).
LAYOUTS = {
    **{f"HWC, {c} channels": lambda n, c=c: (image(n, c), per_channel(c), per_channel(c), {}) for c in (1, 2, 3, 4)},
    "HWC batch to float16": lambda n: (data((2, n, n, 3)), per_channel(3), per_channel(3), {"dtype": "float16"}),
    "HWC to CHW": lambda n: (image(n).transpose(2, 0, 1), per_channel((3, 1, 1)), per_channel(1), {"order": "C"}),
    "CHW to HWC": lambda n: (data((3, n, n)).transpose(1, 2, 0), per_channel(3), per_channel(3), {"order": "C"}),
    "BGR": lambda n: (image(n)[..., ::-1], per_channel(3), per_channel(3), {}),
    "BGRA to CHW": lambda n: (
        image(n, 4)[..., 2::-1].transpose(2, 0, 1),
        per_channel((3, 1, 1)),
        per_channel((3, 1, 1)),
        {"order": "C"},
    ),
    "crop and flip": lambda n: (image(n)[3:-2, :4:-1], per_channel(3), per_channel(3), {}),
    "most of the last axis": lambda n: (data((n * 6, 85), "float32")[:, 5:], per_channel(80), per_channel(1), {}),
    "two of the last axis": lambda n: (data((n * 90, 9), "float32")[:, 2:4], per_channel(2), table(1)[0], {}),
    "row broadcast": lambda n: (table(n), per_channel(n + 1), per_channel(n + 1), {}),
    "column broadcast": lambda n: (table(n), per_channel((n, 1)), per_channel((n, 1)), {}),
    "F order": lambda n: (table(n, "float64").T, per_channel(n), per_channel(n), {}),
    "transposed output": lambda n: (table(n), per_channel(1), per_channel(1), {"order": "F"}),
    "mixed types": lambda n: (table(n, "int16"), table(n, "float64"), data((n, 1), "int64"), {}),
    "mixed orders": lambda n: (table(n), np.asfortranarray(table(n, "uint8")), per_channel(1), {}),
}
ON_CUPY = ["HWC, 3 channels", "BGRA to CHW", "F order"]


def expected_result(x, mean, std, keywords):
    work = np.float64 if x.dtype == np.float64 else np.float32
    return scale.__wrapped__(*(array.astype(work) for array in (x, mean, std))).astype(keywords.get("dtype", work))


@pytest.mark.parametrize(
    "layout", [pytest.param(n, marks=() if n in ON_CUPY else pytest.mark.no_cupy) for n in LAYOUTS]
)
def test_values(backend, layout):
    *arrays, keywords = LAYOUTS[layout](37)
    expected = expected_result(*arrays, keywords)
    backend.dtype(expected.dtype)
    assert_same_bits(backend.numpy(scale(*(place(backend, array) for array in arrays), **keywords)), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_full_size_copy(layout):
    *arrays, keywords = LAYOUTS[layout](601)
    result, peak = peak_bytes(lambda: scale(*arrays, **keywords))
    assert_same_bits(result, expected_result(*arrays, keywords))
    assert peak < result.nbytes + SPARE_BYTES
    if "order" in keywords:
        assert result.flags[keywords["order"]]

    out = np.zeros_like(result)
    assert peak_bytes(lambda: scale(*arrays, out=out))[1] < SPARE_BYTES
    assert_same_bits(out, result)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_arithmetic_is_vector_code(layout):
    *arrays, keywords = LAYOUTS[layout](601)
    divisions = [line for line in scale.explain(*arrays, **keywords).splitlines() if " fdiv " in line]
    assert divisions and all(" fdiv <" in line for line in divisions)


def test_a_slice_in_place_leaves_its_neighbours_alone():
    boxes, stride = data((1, 84000, 9), "float32"), data((1, 84000, 1), "int64")
    expected = boxes.copy()
    for _ in range(2):
        expected[..., 2:4] = (expected[..., 2:4] / 255 - 1) / np.float32(stride)
    assert peak_bytes(lambda: scale(boxes[..., 2:4], 1, stride, inplace=True))[1] < SPARE_BYTES
    assert_same_bits(boxes, expected)


def test_one_half_of_each_row_can_be_written_from_the_other():
    both = data((300, 2000), "float32")
    gate, up = np.split(both, 2, axis=1)
    assert peak_bytes(lambda: scale(up, 1, 3, out=gate))[1] < SPARE_BYTES
    assert_same_bits(gate, (up / 255 - 1) / 3)


@pytest.mark.parametrize("name", ["numpy", "array-api"])
def test_memmap_to_memmap(tmp_path, name):
    volume = data((32, 256, 256), ">i2")
    volume.tofile(tmp_path / "in")
    source = np.memmap(tmp_path / "in", volume.dtype, "r", shape=volume.shape)
    target = np.memmap(tmp_path / "out", np.float32, "w+", shape=volume.shape)
    with actkit.use_backend(name):
        result, peak = peak_bytes(lambda: scale(source, 0.5, 3, out=target))
    assert result is target and peak < source.nbytes / 4
    target.flush()
    assert_same_bits(np.fromfile(tmp_path / "out", np.float32), (np.float32(volume).ravel() / 255 - 0.5) / 3)


def test_repeated_calls_on_the_array_api_path_follow_their_shapes_numbers_and_layouts():
    def formula(x, /, bias, gain):
        return np.minimum(np.maximum(np.exp(x * gain) + bias, 1.5), 4) / x.shape[-1]

    kernel, rng = actkit.kernel(formula), np.random.default_rng(0)
    with actkit.use_backend("array-api"):
        for gain, shape in enumerate([(3, 5), (3, 5), (700, 600), (700, 600), (1, 600), (0, 5)] * 2):
            x = np.asarray(rng.normal(0, 0.2, shape), np.float32, order="CF"[gain % 2])
            bias, before = rng.random(shape[-1], np.float32), x.copy()
            result = kernel(x, bias, gain + 0.5)
            assert np.array_equal(result, formula(x, bias, gain + 0.5)) and np.array_equal(x, before)
            assert result.flags.f_contiguous == x.flags.f_contiguous
        with pytest.raises(ValueError, match="broadcast"):
            kernel(np.ones((3, 5), np.float32), np.ones(4, np.float32), 0.5)


@pytest.mark.parametrize("dtype, far", [(np.float32, -89), (np.float64, -710)])
def test_sigmoid_on_the_array_api_path_keeps_a_tail_that_a_later_step_magnifies(dtype, far):
    x = np.array([far, -np.inf, np.inf, np.nan, 40], dtype)
    with actkit.use_backend("array-api"):
        logs = actkit.kernel(lambda x: np.log(actkit.sigmoid(x)))(x)
        gated = actkit.swiglu(x[:1], 1e30)
    np.testing.assert_allclose(logs, [far, -np.inf, 0, np.nan, 0], rtol=1e-6, atol=1e-15)
    np.testing.assert_allclose(gated, far * np.exp(far + np.log(1e30)), rtol=3e-5)
