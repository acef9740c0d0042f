"""More cases for `actkit.fuse`: functions on which it has little to gain, single chains, and whole jobs."""

import collections
import math
from functools import partial

import numpy as np

import actkit
from benchmarks import data
from benchmarks.fused import quietly
from benchmarks.overheads.changing import start_of
from benchmarks.problem import Problem, greatest_error, require_library
from benchmarks.tables import gappy_table, whole_pipeline
from benchmarks.timing import Form

CALLS = 40  # in a loop of short calls
WARM_UP = 10  # in these first calls, `fuse` races its two forms of the function


class Fusing(Problem):
    """A loop of calls, with a tuple of arguments for each. The plain function's results are the true ones."""

    def __init__(self, function, *inputs, read=np.asarray):
        self.function, self.inputs, self.calls, self.read = function, inputs, len(inputs), read
        self.traffic = sum(each.nbytes for each in inputs[0] if isinstance(each, np.ndarray))

    def form(self, function, inputs=None):
        def results():
            return (function(*args) for args in inputs or self.inputs)

        def quietly_read():
            with quietly():
                return [*map(self.read, results())]

        return Form(lambda: collections.deque(results(), maxlen=0), lambda _: quietly_read(), quietly)

    def enter_actkit(self):
        form = self.form(actkit.fuse(self.function))
        with quietly():
            for _ in range(WARM_UP):
                form.call()
        return form

    def enter_plain(self):
        return self.form(self.function)

    def enter_kernel(self):
        return self.form(actkit.kernel(self.function))

    def error(self, results):
        true = self.enter_plain().read(None)
        return greatest_error(results, true, np.float32 if true[0].dtype.kind == "f" else true[0].dtype)


class NewShapes(Fusing):
    """The calls go round over a thousand shapes of about this size. `repeated` has as many of one shape."""

    def __init__(self, function, size, width):
        buffer, rows = data.uniform(2 * size, -4, 4), size // width
        shapes = [(rows + i, width + j) for i in range(-32, 33) for j in range(-32, 33) if abs(i + j) < rows // 10]
        shapes = np.random.default_rng(0).permutation(shapes).tolist()
        super().__init__(function, *[(start_of(buffer, *shape),) for shape in shapes[:CALLS]])
        self.arrays = [start_of(buffer, *shape) for shape in shapes]
        self.typical = sorted(self.arrays, key=np.size)[len(shapes) // 2]

    def form(self, function, arrays=None):
        arrays = collections.deque(arrays or self.arrays)

        def calls():
            for _ in range(CALLS):
                arrays.rotate()
                function(arrays[0])

        return Form(calls, super().form(function).read)

    def enter_repeated(self):
        return self.form(actkit.fuse(self.function), [self.typical])


def affine(x):
    return (x * 2 + 1) / 3


def centred(x):
    return x - x.mean(-1, keepdims=True)


def standardized(x, m, s):
    return (x - m) / (s * 2)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def smoothed(y):
    for _ in range(300):
        y = (y[1:] + y[:-1]) / 2
    return y


def clip_boxes(boxes, height, width):
    boxes[:, 0] = boxes[:, 0].clip(0, width)
    boxes[:, 1] = boxes[:, 1].clip(0, height)
    boxes[:, 2] = boxes[:, 2].clip(0, width)
    boxes[:, 3] = boxes[:, 3].clip(0, height)
    return boxes


def sparse_power(x):
    y, mask = x.copy(), x > 3.98
    y[mask] = x[mask] ** 2.4
    return y


def harmonics(t):
    y = np.zeros_like(t)
    for k in range(1, 40):
        y += np.sin(k * t) / k
    return y


def by_loudest_frame(x):
    return np.tanh(x) / max([x[at : at + 400].std() for at in range(0, len(x), 400)])


def repeated(function, *shape, others=()):
    return Fusing(function, (data.uniform(shape, -4, 4), *others))


def inverted():
    return Fusing(require_library("skimage").util.invert, (data.uniform((384, 512, 3), 0, 256, np.uint8),))


def large(function, dtype, order="C"):
    x = data.uniform((2048, 2048), 0, 1)
    return Fusing(
        function, ((x > 0.5 if dtype == "bool" else x if "float" in dtype else x * 100).astype(dtype, order),)
    )


# NumPy is at its best in these: it divides by multiplying, stops early, fills memory, or combines whole rows.
ONE_STEP = {
    **{f"floor_divide/{dtype}": (lambda x: x // 3, dtype) for dtype in ("uint8", "int32", "int64")},
    "remainder/int64": (lambda x: x % 3, "int64"),
    "argmax/bool": (lambda x: np.argmax(~x), "bool"),
    "any/bool": (lambda x: x.any(), "bool", "F"),
    "isnan/int32": (lambda x: np.isnan(x), "int32"),
    "ones_like/uint8": (lambda x: np.ones_like(x), "uint8"),
    "prod/float64": (lambda x: x.prod(0), "float64"),
    "sum/float32": (lambda x: x.sum(0), "float32"),
    "nanmax/float32": (lambda x: np.nanmax(x), "float32"),
}
NEW_SHAPES = {
    f"new_shapes/{function.__name__}/{size}": partial(NewShapes, function, size, math.isqrt(size))
    for function in (affine, centred, gelu)
    for size in (20_000, 400_000)
}
SLIM = {
    **NEW_SHAPES,
    **{f"seen/{function.__name__}/20000": partial(repeated, function, 100, 200) for function in (affine, centred)},
    **{
        f"seen/standardized/{size}": partial(repeated, standardized, size, others=(0.5, 1.5))
        for size in (16_384, 65_536, 400_000)
    },
    **{f"large/{name}": partial(large, *row) for name, row in ONE_STEP.items()},
    "smoothed": partial(repeated, smoothed, 20_000),
    "sparse_power": partial(repeated, sparse_power, 400_000),
    "harmonics": partial(repeated, harmonics, 22_050),
    "by_loudest_frame": partial(repeated, by_loudest_frame, 100_000),
    "inverted": inverted,
    "clip_boxes": partial(repeated, clip_boxes, 25_200, 4, others=(3, 2)),
}
ONE_CHAIN = {
    f"one_chain/{function.__name__}/{rows * 1000}": partial(repeated, function, rows, 1000)
    for function in (affine, gelu, softmax)
    for rows in (400, 1000, 4000)
}

# Whole jobs. Each wraps a library's own entry point.


def photos(count=8):
    shapes = [(375 + 8 * at, 500 - 12 * at, 3) for at in range(count)]
    return [require_library("PIL.Image").fromarray(data.uniform(shape, 0, 256, np.uint8)) for shape in shapes]


def image_processor(name):
    """transformers has each on Pillow and NumPy, and again on torchvision."""
    library = require_library("transformers")
    processor = getattr(library, f"{name}ImageProcessorPil", None) or getattr(library, f"{name}ImageProcessor")
    return Fusing(processor(), (photos(8 if name != "Detr" else 2),), read=lambda x: np.stack(x["pixel_values"]))


def whisper():
    extractor = require_library("transformers").WhisperFeatureExtractor()
    return Fusing(extractor._np_extract_fbank_features, (data.uniform((1, 30 * 16_000), -1, 1), "cpu"))


def pipeline(rows):
    table = gappy_table(rows)
    return Fusing(whole_pipeline().fit(table[:1000]).transform, (table[:rows],))


def enhanced(image):
    from skimage import color, exposure, util

    gray = color.rgb2gray(util.img_as_float32(image))
    return util.img_as_ubyte(exposure.rescale_intensity(exposure.adjust_gamma(gray, 0.8), in_range=(0.1, 0.9)))


def recoloured(image):
    from skimage import color, filters

    lab = color.rgb2lab(image)
    lab[..., 0] = filters.unsharp_mask(lab[..., 0], preserve_range=True).clip(0, 100)
    return color.lab2rgb(lab)


def image_chain(function):
    require_library("skimage")
    return Fusing(function, (data.uniform((768, 1024, 3), 0, 256, np.uint8),))


WHOLE_JOBS = {
    **{f"job/{name.lower()}": partial(image_processor, name) for name in ("ViT", "CLIP", "Detr")},
    "job/whisper": whisper,
    **{f"job/pipeline/{rows}": partial(pipeline, rows) for rows in (1, 200_000)},
    **{f"job/{function.__name__}": partial(image_chain, function) for function in (enhanced, recoloured)},
}
