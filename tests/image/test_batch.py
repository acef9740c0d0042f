"""`batch`, against Pillow with NumPy, and against transformers' processors."""

import io

import numpy as np
import pytest

import actkit
from actkit.image import batch, resize
from tests.arrays import assert_same
from tests.image.common import MEAN, METHODS, STD, by_pillow, distance, pixels, size

RULES = {
    "stretched": (None, lambda h, w: (24, 40)),
    "shorter side": (30, lambda h, w: (int(30 * h / min(h, w)), int(30 * w / min(h, w)))),
    "fit": ("fit", lambda h, w: tuple(max(round(n * min(24 / h, 40 / w)), 1) for n in (h, w))),
    "function": (lambda h, w: (2 * h, w // 2 + 1),) * 2,
}


def laid_out(image, canvas_size, anchor, fill):
    for axis, length in enumerate(canvas_size):
        extra = image.shape[axis] - length
        offset = abs(extra) // 2 if anchor == "center" else 0
        margin = np.broadcast_to(np.asarray(fill, image.dtype), (*image.shape[:axis], length, *image.shape[axis + 1 :]))
        start = length + (offset if extra > 0 else -offset)
        image = np.concatenate([margin, image, margin], axis).take(range(start, start + length), axis)
    return image


def ragged(seed, count, dtype="uint8", longest=100):
    rng = np.random.default_rng(seed)
    return [pixels(rng, (*size(rng, longest), 3), dtype) for _ in range(count)]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("anchor", ["center", "corner"])
@pytest.mark.parametrize("rule", RULES)
def test_it_is_pillow_a_canvas_and_normalize(rule, anchor, method):
    (resized, new_size), images, fill = RULES[rule], ragged(len(rule + anchor + method), 12), (9, 114, 250)
    canvas = np.stack([laid_out(by_pillow(x, new_size(*x.shape[:2]), method), (24, 40), anchor, fill) for x in images])
    expected = actkit.normalize(canvas, mean=MEAN, std=STD, divisor=255)
    keywords = {"resized": resized, "anchor": anchor, "fill": fill, "method": method, "mean": MEAN, "std": STD}
    assert_same(batch(images, (24, 40), layout="NHWC", **keywords), expected)
    result = batch([x[..., ::-1].copy() for x in images], (24, 40), reverse_channels=True, **keywords)
    assert_same(result, expected.transpose(0, 3, 1, 2))
    assert result.flags.c_contiguous


@pytest.mark.also_on("jax", "dask")
@pytest.mark.parametrize(("rule", "layout"), [("fit", "NCHW"), ("function", "NHWC")])
def test_every_library_gives_the_same(backend, rule, layout):
    images = ragged(1, 2 if backend.on_request else 5, longest=60)
    keywords = {"resized": RULES[rule][0], "fill": (1, 2, 3), "layout": layout, "reverse_channels": True, "std": STD}
    result = backend.numpy(batch([*map(backend.array, images)], (24, 40), **keywords))
    assert result.dtype == np.float32 and distance(result, batch(images, (24, 40), **keywords)) <= 1e-6


def test_one_array_of_images_is_as_their_list(backend):
    stack = pixels(np.random.default_rng(2), (3, 30, 50, 3))
    result = backend.numpy(batch(backend.array(stack), (20, 20), resized=16, divisor=1))
    assert_same(result, batch(iter(stack), (20, 20), resized=16, divisor=1))
    assert backend.numpy(batch(backend.array(stack[:0]), (20, 20))).shape == (0, 3, 20, 20)


@pytest.mark.parametrize("is_list", [True, False])
def test_a_batch_larger_than_the_canvas(is_list):
    stack = pixels(np.random.default_rng(3), (7, 20, 30, 3))
    images = [x[:, : 30 - 10 * (index % 2)] for index, x in enumerate(stack)] if is_list else stack
    keywords = {"resized": "fit", "fill": 5, "dtype": "uint8", "divisor": 1}
    expected = np.concatenate([batch([x], (1000, 1000), **keywords) for x in images])
    assert np.array_equal(batch(images, (1000, 1000), **keywords), expected)


@pytest.mark.parametrize("dtype", ["uint16", "int16", "float16", "float32", "float64"])
def test_other_types_of_pixel_and_grey_images(dtype):
    images = [x[..., 0] for x in ragged(4, 4, dtype)]
    expected = np.stack([resize(x.astype("float32" if dtype == "float16" else dtype), (9, 50))[None] for x in images])
    assert_same(batch(images, (9, 50), divisor=1, dtype="float64"), expected.astype(float))


def test_fast_is_within_two_levels(backend):
    images = ragged(9, 4)
    result = batch([*map(backend.array, images)], (24, 40), mean=MEAN, std=STD, precision="fast")
    assert distance(backend.numpy(result), batch(images, (24, 40), mean=MEAN, std=STD)) <= 2.01 / 255 / min(STD)


@pytest.mark.writes
def test_out_and_dtype(backend):
    images = ragged(5, 3, "float32")
    expected, out = batch(images, (8, 9), divisor=1), backend.array(np.zeros((3, 3, 8, 9), np.float32))
    assert batch([*map(backend.array, images)], (8, 9), divisor=1, out=out) is out
    assert distance(backend.numpy(out), expected) <= 2e-6
    assert_same(batch(images, (8, 9), divisor=1, dtype="float16"), expected.astype(np.float16))


def test_out_may_be_the_images_themselves():
    stack = pixels(np.random.default_rng(6), (3, 900, 900, 3), "float32")
    expected = stack[::-1] / np.float32(2)
    assert np.array_equal(batch(stack[::-1], (900, 900), divisor=2, layout="NHWC", out=stack), expected)


def test_pil_images_are_converted_to_rgb():
    pillow, (array,) = pytest.importorskip("PIL.Image"), [pixels(np.random.default_rng(7), (41, 53, 3))]
    image, file = pillow.fromarray(array), io.BytesIO()
    image.save(file, "PNG")
    mapped = pillow.frombuffer("RGBX", (50, 41), np.dstack([array, array[..., 0]]), "raw", "RGBX", 4 * 53, 1)
    images = [
        image,
        pillow.open(file),
        image.crop((3, 4, 30, 40)),
        mapped,
        *map(image.convert, ("L", "P", "RGBA", "1")),
    ]
    images.append(image.resize((2500, 2000)))  # which Pillow keeps in several blocks
    assert_same(batch(images, (16, 16)), batch([np.asarray(each.convert("RGB")) for each in images], (16, 16)))
    with pytest.raises(ValueError, match=r"images\[1\] cannot be read"):
        batch([image, pillow.open(io.BytesIO(file.getvalue()[:200]))], (16, 16))


@pytest.mark.parametrize("format", ["GIF", "PNG", "TIFF"])
def test_each_frame_of_an_animation_keeps_its_own_pixels(format):
    pillow, sequence, file = pytest.importorskip("PIL.Image"), pytest.importorskip("PIL.ImageSequence"), io.BytesIO()
    first, *rest = (pillow.new("RGB", (8, 8), (level,) * 3) for level in (10, 20, 30))
    first.save(file, format, save_all=True, append_images=rest)
    assert batch(sequence.Iterator(pillow.open(file)), (1, 1), divisor=1)[:, 0, 0, 0].tolist() == [10, 20, 30]


@pytest.mark.writes
def test_a_generator_may_fill_one_buffer_again_and_again(backend):
    def frames(buffer):
        for _ in range(3):
            buffer += 1
            yield buffer

    result = batch(frames(backend.array(np.zeros((4, 4), np.uint8))), (1, 1), divisor=1)
    assert backend.numpy(result).ravel().tolist() == [1, 2, 3]


@pytest.mark.parametrize(("dtype", "value"), [("uint16", 256), ("int32", -1), ("float32", 0.5)])
def test_a_wide_pil_image_is_never_clipped(dtype, value):
    fine, wide = (pytest.importorskip("PIL.Image").fromarray(np.full((4, 4), each, dtype)) for each in (255, value))
    assert (batch([fine], (2, 2)) == 1).all()
    with pytest.raises(ValueError, match=r"images\[1\] has mode .* that RGB cannot hold"):
        batch([fine, wide], (2, 2))


def test_a_parameter_may_have_the_axes_of_the_batch(backend):
    images, mean = backend.array(pixels(np.random.default_rng(0), (2, 9, 9, 3))), np.float32(MEAN)
    found = batch(images, (4, 4), mean=mean.reshape(1, 3, 1, 1))
    assert_same(backend.numpy(found), backend.numpy(batch(images, (4, 4), mean=mean)))


def test_a_parameter_may_be_a_view_of_out():
    images, out = np.full((3, 2, 2, 3), 3, np.float32), np.ones((3, 3, 900, 900), np.float32)
    assert (batch(images, (900, 900), method="nearest", divisor=1, mean=out[0, :, 0, 0], out=out) == 2).all()


CLIP = {"mean": [0.48145466, 0.4578275, 0.40821073], "std": [0.26862954, 0.26130258, 0.27577711]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("ViT", {"mean": 0.5, "std": 0.5}),
        ("CLIP", {"resized": 224, "method": "bicubic", **CLIP}),
        ("Siglip", {"method": "bicubic", "mean": 0.5, "std": 0.5}),
    ],
)
def test_it_gives_the_pixel_values_of_transformers(name, keywords):
    transformers, pillow = pytest.importorskip("transformers"), pytest.importorskip("PIL.Image", "13")
    rng = np.random.default_rng(8)
    shapes = [(375, 500), (640, 427), (224, 224), *rng.integers(20, 700, (9, 2))]
    images = [pillow.fromarray(pixels(rng, (*shape, 3))) for shape in shapes]
    expected = getattr(transformers, f"{name}ImageProcessorPil")()(images, return_tensors="np")["pixel_values"]
    assert distance(batch(images, (224, 224), **keywords), expected) <= 2e-6


GOOD = np.zeros((4, 6, 3), np.uint8)


@pytest.mark.parametrize(
    ("images", "keywords", "error", "message"),
    [
        ([GOOD, GOOD[:0]], {}, ValueError, r"images\[1\] has shape \(0, 6, 3\)"),
        ([GOOD, GOOD[None]], {}, ValueError, r"images\[1\] has shape .*; pass an HWC"),
        ([GOOD, GOOD[..., 0]], {}, ValueError, r"number of channels of images\[1\] is 1, but that of images\[0\] is 3"),
        ([GOOD, GOOD / 255], {}, ValueError, r"type of images\[1\] is float64"),
        ([GOOD, None], {}, TypeError, r"images\[1\] is of type NoneType; pass an array or a PIL image"),
        ([GOOD.astype(int)] * 2, {}, TypeError, r"images\[0\] holds int64"),
        ([], {}, ValueError, "images is empty"),
        (GOOD, {}, ValueError, r"a list such as \[image\]"),
        ("cat.jpg", {}, TypeError, "pass a list of images"),
        (None, {"size": (0, 2)}, ValueError, "a length must be from 1"),
        (None, {"size": (10**6, 10**6)}, ValueError, "too large"),
        (None, {"size": 2}, TypeError, "pass 2 integers"),
        (None, {"resized": -1}, ValueError, "resized is -1"),
        (None, {"resized": (2, 2)}, TypeError, "or a function of"),
        (None, {"resized": "fill"}, ValueError, "resized is 'fill'"),
        ([GOOD, GOOD[:1]], {"resized": lambda h, w: (h // 2, w)}, ValueError, r"new size of images\[1\] is \(0, 6\)"),
        (None, {"method": "area"}, ValueError, "method is 'area'"),
        (None, {"anchor": "centre"}, ValueError, "anchor is 'centre'"),
        (None, {"layout": "CHW"}, ValueError, "layout is 'CHW'"),
        (None, {"fill": 256}, ValueError, "a uint8 pixel"),
        (None, {"fill": 0.5}, ValueError, "a uint8 pixel"),
        (None, {"fill": (1, 2)}, ValueError, "each of the 3 channels"),
        (None, {"mean": (1, 2)}, ValueError, "each of the 3 channels"),
        (None, {"mean": np.zeros((2, 3, 1, 1))}, ValueError, "each of the 3 channels"),
        (None, {"std": "1"}, TypeError, "std"),
        (None, {"dtype": "complex64"}, TypeError, "dtype is 'complex64'"),
        (None, {"out": np.zeros((2, 3, 2, 2), np.uint8)}, TypeError, "cannot hold"),
        ([GOOD], {}, ValueError, r"out has shape \(2, 3, 2, 2\)"),
    ],
)
def test_a_bad_argument_is_an_error_and_nothing_is_written(images, keywords, error, message):
    out = np.full((2, 3, 2, 2), 7, np.float32)
    with pytest.raises(error, match=message):
        batch([GOOD, GOOD] if images is None else images, **{"size": (2, 2), "out": out} | keywords)
    assert (out == 7).all()


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("one", [1, np.int64(1)])
def test_wide_labels_are_kept_whole(dtype, one):
    labels = np.full((4, 6), 2**62 + 1, dtype)
    found = batch([labels], (2, 2), resized="fit", fill=2**62 + 3, method="nearest", divisor=one, dtype=dtype)
    assert found.dtype == dtype and found[0, 0].tolist() == [[2**62 + 1] * 2, [2**62 + 3] * 2]
