"""The values of `resize`, against Pillow, OpenCV and torch, and on every array library."""

import pickle

import numpy as np
import pytest

import actkit
from actkit.image import resize
from tests.arrays import BFLOAT16, assert_same, compiled_only
from tests.image.common import METHODS, by_pillow, distance, pixels, size
from tests.machines import machine_at

everywhere = pytest.mark.also_on("jax", "dask")
# One of each arithmetic that the loops have.
KINDS = [
    ("uint8", {"method": "lanczos"}),
    ("uint8", {"method": "bicubic", "precision": "fast"}),
    ("uint8", {"method": "bicubic", "antialias": False}),
    ("int16", {"method": "bicubic"}),
    ("uint16", {"method": "bicubic", "antialias": False}),
    ("float32", {}),
    ("float32", {"antialias": False}),
    ("float64", {"method": "lanczos"}),
]


def on(backend, image, *args, **keywords):
    return backend.numpy(resize(backend.array(image), *args, **keywords))


def assert_alike(result, expected, keywords):
    """Fixed point is exact. A float sum may round otherwise, with no FMA or in another order."""
    assert result.dtype == expected.dtype
    is_exact = result.dtype == np.uint8 and keywords.get("antialias", True)
    assert distance(result, expected) <= (
        0 if is_exact else {"float32": 4e-6, "float64": 1e-14}.get(result.dtype.name, 1)
    )


@pytest.mark.parametrize("method", METHODS)
def test_bytes_are_pillows(method):
    rng = np.random.default_rng(1)
    for _ in range(200):
        image, new = pixels(rng, (*size(rng), *[(), (1,), (2,), (3,), (4,), (5,)][rng.integers(6)])), size(rng)
        assert_same(resize(image, new, method=method), by_pillow(image, new, method))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(((375, 500), (224, 224)), ((640, 427), (224, 224)), ((1080, 1920), (224, 224)), ((90, 70), (900, 1500))),
        *(((40, 9000), (3, 1)), ((9000, 40), (1, 3)), ((64, 96), (64, 96)), ((1, 1), (50, 40)), ((60, 90), (40, 60))),
    ],
)
def test_bytes_are_pillows_in_many_tiles_long_windows_and_ties(method, old, new):
    image = pixels(np.random.default_rng(2), (*old, 3))
    assert_same(resize(image, new, method=method), by_pillow(image, new, method))


@pytest.mark.parametrize("method", METHODS)
def test_floats_are_those_of_pillows_mode_f(method):
    rng = np.random.default_rng(3)
    for _ in range(60):
        image, new = pixels(rng, size(rng), "float32"), size(rng)
        expected = by_pillow(image, new, method)
        assert distance(resize(image, new, method=method), expected) <= 1e-6
        assert distance(resize(image.astype(float), new, method=method), expected) <= 1e-6


@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_without_antialiasing_bytes_are_within_a_level_of_opencvs(method):
    cv2, rng = pytest.importorskip("cv2"), np.random.default_rng(4)
    flag = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}[method]
    for _ in range(200):
        image, new = pixels(rng, (*size(rng), 3)), size(rng)
        expected = cv2.resize(image, new[::-1], interpolation=flag)
        assert distance(resize(image, new, method=method, antialias=False), expected) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(("method", "rank"), [("bilinear", 1), ("bilinear", 2), ("bilinear", 3), ("bicubic", 2)])
@pytest.mark.parametrize(("dtype", "bound"), [("float64", 1e-12), ("float32", 2e-6), ("uint16", 0.52), ("int16", 0.52)])
def test_without_antialiasing_values_are_torchs(method, rank, dtype, bound):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(5)
    mode = ["linear", method, "trilinear"][rank - 1]
    for _ in range(25):
        old, new = ((*size(rng, 40), *size(rng, 40))[:rank] for _ in range(2))
        x = pixels(rng, (2, 3, *old), dtype)
        true = torch.nn.functional.interpolate(torch.from_numpy(x.astype(float)), new, mode=mode).numpy()
        true = true.clip(np.iinfo(dtype).min, np.iinfo(dtype).max) if "int" in dtype else true
        result = resize(x, new, method=method, antialias=False, axis=range(2, 2 + rank))
        assert result.dtype == dtype and distance(result, true) <= bound


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_fast_is_within_two_levels_on_photographs(method):
    data, rng = pytest.importorskip("skimage.data"), np.random.default_rng(6)
    # The last has saturated highlights, at which the order of the passes shows.
    for image in data.astronaut(), data.camera(), resize(data.coffee(), (1080, 1920), method="bicubic"):
        for new in (224, 224), size(rng, 1000), size(rng, 1000):
            assert distance(resize(image, new, method=method, precision="fast"), resize(image, new, method=method)) <= 2


@pytest.mark.parametrize(("dtype", "keywords"), KINDS)
def test_a_flat_image_stays_flat_however_long_the_window(dtype, keywords):
    value = np.iinfo(dtype).max - 1 if "int" in dtype else 0.1
    for old, new in [((3, 3000), (2, 1)), ((50_000, 2), (1, 1)), ((2, 3), (70, 90))]:
        result = resize(np.full(old, value, dtype), new, **keywords)
        np.testing.assert_allclose(result, value, rtol=1e-6)


@everywhere
@pytest.mark.parametrize(("dtype", "keywords"), KINDS)
def test_every_library_gives_the_same(backend, dtype, keywords):
    rng = np.random.default_rng(7)
    for old, new in [((37, 50), (16, 71)), ((50, 9), (7, 8)), ((1, 6), (4, 6))][: 1 if backend.on_request else 3]:
        image = pixels(rng, (*old, 3), dtype)
        assert_alike(on(backend, image, new, **keywords), resize(image, new, **keywords), keywords)


@pytest.mark.parametrize("method", METHODS)
def test_every_library_gives_pillows_bytes(backend, method):
    rng = np.random.default_rng(8)
    for _ in range(8):
        image, new = pixels(rng, (*size(rng, 60), 3)), size(rng, 60)
        assert_same(on(backend, image, new, method=method), by_pillow(image, new, method))


@pytest.mark.slow
@pytest.mark.parametrize("level", ["x86-64", "x86-64-v2", "x86-64-v3"])
def test_every_level_of_processor_gives_the_same(level):
    rng = np.random.default_rng(9)
    with machine_at(level) as machine:
        for dtype, keywords in KINDS:
            for _ in range(10):
                image, new = pixels(rng, (*size(rng, 200), 3), dtype), size(rng, 200)
                assert_alike(machine.run(resize, image, new, **keywords), resize(image, new, **keywords), keywords)


def test_any_axes_in_any_order(backend):
    volume = pixels(np.random.default_rng(10), (6, 9, 2, 11))
    expected = np.stack([by_pillow(plane.transpose(0, 2, 1), (4, 17)).transpose(0, 2, 1) for plane in volume])
    assert_same(on(backend, volume, (17, 4), axis=(-1, 1)), expected)
    # Pillow's passes, of which the last two axes have the first two.
    shorter = by_pillow(expected.reshape(6, -1), (5, 4 * 2 * 17)).reshape(5, 4, 2, 17)
    assert_same(on(backend, volume, (5, 4, 17), axis=(0, 1, 3)), shorter)
    assert_same(on(backend, expected, 5, axis=0), shorter)
    assert_same(on(backend, volume[0, 0, 0], 30, axis=0), by_pillow(volume[0, 0, :1], (1, 30))[0])


@everywhere
@pytest.mark.parametrize("dtype", ["int64", "int8", "bool"])
def test_nearest_moves_labels_of_any_type(backend, dtype):
    labels = np.array([[2**60 + 1, 0], [-3, 7]]).astype(dtype)
    assert_same(on(backend, labels, (4, 6), method="nearest"), labels.repeat(2, axis=0).repeat(3, axis=1))


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)
def test_a_half_type_is_rounded_once(backend, dtype):
    image = pixels(np.random.default_rng(11), (8, 12), "float32").round(1).astype(dtype)
    expected = resize(image.astype(np.float32), (4, 6), method="box").astype(dtype)
    assert_same(on(backend, image, (4, 6), method="box"), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("method", "antialias"), [("bilinear", False), ("bilinear", True), ("bicubic", False), ("lanczos", True)]
)
@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
def test_only_a_result_beyond_the_largest_float_overflows(backend, dtype, method, antialias):
    """The truth is from a small copy in float64. A flat area of the lowest float is how rasters mark missing data."""
    largest, keywords = np.finfo(dtype).max, {"method": method, "antialias": antialias}
    small = np.random.default_rng(12).choice([-1, -0.875, 0.875, 1], (20, 41, 5))
    small[:, :15] = -1
    image = backend.array((small * largest).astype(dtype))
    if not str(image.dtype).endswith(dtype):
        pytest.skip("the library has no float64 here")
    for new in (47, 90), (13, 29), (20, 50), (23, 50, 9):
        keywords["axis"] = (0, 1, 2)[: len(new)]
        result, truth = backend.numpy(resize(image, new, **keywords)), resize(small, new, **keywords)
        is_inside, is_beyond = abs(truth) < 1 + 1e-12, abs(truth) > 1.00001
        assert distance(result[is_inside] / largest, truth[is_inside]) < 1e-6
        assert (result[is_beyond] == truth[is_beyond] * np.inf).all() and not np.isnan(result).any()


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_a_nan_reaches_only_the_results_whose_windows_hold_it(backend, special):
    image = np.ones((40, 50), np.float32)
    image[17, 31] = special
    for new in (13, 21), (40, 77):
        assert_same(np.isfinite(on(backend, image, new)), np.isfinite(by_pillow(image, new)))


def test_an_empty_axis_beside_those_that_are_resized(backend):
    assert on(backend, np.zeros((0, 5, 6), np.uint8), (2, 3), axis=(1, 2)).shape == (0, 2, 3)
    for dtype in ("uint8", "int16", "float32"):
        assert on(backend, np.zeros((0, 5), dtype), 3, axis=1).shape == (0, 3)
        assert on(backend, np.zeros((5, 0), dtype), 3, axis=0).shape == (3, 0)


@pytest.mark.writes
@pytest.mark.parametrize("dtype", ["uint8", "float16"])
def test_out_is_filled_even_if_it_overlaps_the_image(backend, dtype):
    values = pixels(np.random.default_rng(12), (70, 80, 3), dtype)
    image, out, expected = backend.array(values), backend.array(values[:50, :60]), on(backend, values, (50, 60))
    for target in out, image[20:, 20:, :]:
        assert resize(image, (50, 60), out=target) is target
        assert_same(backend.numpy(target), expected)


@compiled_only
def test_the_result_keeps_the_order_of_the_images_axes(backend):
    planes = backend.array(np.zeros((20, 30, 3), np.uint8)).transpose(2, 0, 1)
    assert resize(planes, (4, 5), axis=(1, 2)).strides == (1, 15, 3)


def test_the_other_byte_order():
    image = pixels(np.random.default_rng(13), (40, 50), "uint16")
    assert_same(resize(image.astype(image.dtype.newbyteorder()), (9, 70)), resize(image, (9, 70)))


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "F"])
def test_a_pil_image_acts_as_its_array(mode):
    image = pytest.importorskip("PIL.Image").fromarray(pixels(np.random.default_rng(14), (45, 51, 3))).convert(mode)
    assert_same(resize(image, (20, 70)), resize(np.asarray(image), (20, 70)))
    with pytest.raises(TypeError, match="palette"):
        resize(image.convert("RGB").convert("P"), (2, 2))


def test_the_functions_pickle_by_their_public_names():
    for function in actkit.image.resize, actkit.image.batch:
        assert b"cactkit.image\n" in pickle.dumps(function, 0) and pickle.loads(pickle.dumps(function)) is function


IMAGE = np.zeros((4, 6, 3), np.uint8)


@pytest.mark.parametrize(
    ("image", "new", "keywords", "error", "message"),
    [
        (IMAGE, (0, 3), {}, ValueError, r"size is \(0, 3\); a length must be from 1"),
        (IMAGE, (2, -3), {}, ValueError, "a length must be from 1"),
        (IMAGE, (2, 10**30), {}, ValueError, "a length must be from 1"),
        (IMAGE, (10**6, 10**6), {}, ValueError, "too large"),
        (IMAGE, (2.0, 3), {}, TypeError, "pass 2 integers"),
        (IMAGE, (True, 3), {}, TypeError, "pass 2 integers"),
        (IMAGE, 2, {}, TypeError, "size is 2; pass 2 integers"),
        (IMAGE[:0], (2, 3), {}, ValueError, r"image has shape \(0, 6, 3\)"),
        (IMAGE, (2, 3), {"method": "cubic"}, ValueError, "method is 'cubic'; pass one of 'nearest'"),
        (IMAGE, (2, 3), {"method": 2}, ValueError, "method is 2"),
        (IMAGE, (2, 3), {"antialias": None}, ValueError, "antialias is None"),
        (IMAGE, (2, 3), {"precision": "high"}, ValueError, "precision is 'high'"),
        (IMAGE, (2, 3), {"axis": (0, 3)}, np.exceptions.AxisError, "axis 3"),
        (IMAGE, (2, 3), {"axis": (0, -3)}, ValueError, "repeated axis"),
        (IMAGE.astype(np.int32), (2, 3), {}, TypeError, "holds int32 data"),
        (IMAGE.astype(complex), (2, 3), {"method": "nearest"}, TypeError, "holds complex128 data"),
        (np.ma.array(IMAGE), (2, 3), {}, TypeError, "more than pixels"),
        ("cat.jpg", (2, 3), {}, TypeError, "pass an array or a PIL image"),
        (IMAGE, (3, 2), {}, ValueError, r"out has shape \(2, 3, 3\)"),
        (IMAGE.astype(np.float32), (2, 3), {}, TypeError, "out is uint8"),
        (IMAGE, (2, 3), {"out": np.ma.masked_all((2, 3, 3), np.uint8)}, TypeError, "more than pixels"),
        (IMAGE, (2, 3), {"out": np.broadcast_to(np.uint8(0), (2, 3, 3))}, ValueError, "read-only"),
    ],
)
def test_a_bad_argument_is_an_error_and_nothing_is_written(image, new, keywords, error, message):
    out = np.full((2, 3, 3), 7, np.uint8)
    with pytest.raises(error, match=message):
        resize(image, new, **{"out": out} | keywords)
    assert (out == 7).all()
