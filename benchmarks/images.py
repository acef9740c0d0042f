"""`actkit.image` beside the other resizers, alone and in pipelines that end at a model's input.

Each peer gets its images in its own form, made beforehand. The truth is Pillow's, or OpenCV's without antialiasing.
"""

import itertools
from functools import cache, partial

import numpy as np

import actkit
from benchmarks import data, peers
from benchmarks.problem import Problem, require_library, require_shape
from benchmarks.timing import Form, Unsupported, WrongResult

MEAN_LEVELS = 2  # of error. OpenCV antialiases with a box only, so it is further from Pillow at the edges of things.
SIDES = (300, 641)  # of the images in a batch


@cache
def photograph(height, width):
    image = require_library("PIL.Image").fromarray(require_library("skimage.data").coffee())
    return np.array(image.resize((width, height)))


# Each of these gives a call that resizes the image to `new`, and returns the part in `crop` as an HWC array.


def with_pillow(image, new, crop, method, antialias):
    from PIL import Image

    if not antialias:
        raise Unsupported("it always antialiases")
    size, box, source = _size(crop)[::-1], _box(image, new, crop), Image.fromarray(image)
    return partial(source.resize, size, Image.Resampling[method.upper()], box)  # an image, which NumPy can read


def whole_with_pillow(image, new, crop, method, antialias):
    """Pillow's bytes for a box are not quite those of a crop."""
    resize = with_pillow(image, new, _whole(new), method, antialias)
    return lambda: np.asarray(resize())[crop]


def with_torch(image, new, crop, method, antialias):
    interpolate, x = peers.load_torch().nn.functional.interpolate, peers.to_torch(image[None]).permute(0, 3, 1, 2)
    return lambda: interpolate(x, new, mode=method, antialias=antialias).numpy()[0].transpose(1, 2, 0)[crop]


def with_opencv(image, new, crop, method, antialias):
    cv2 = require_library("cv2")
    cv2.setNumThreads(peers.thread_count())
    flag = cv2.INTER_AREA if antialias else {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}[method]
    return lambda: cv2.resize(image, new[::-1], interpolation=flag)[crop]


def with_cykooz(image, new, crop, method, antialias):
    import cykooz_resizer as cy

    (left, top, right, bottom), size = _box(image, new, crop), _size(crop)
    curve = {"bilinear": cy.FilterType.bilinear, "bicubic": cy.FilterType.catmull_rom}[method]
    algorithm = cy.ResizeAlg.convolution(curve)
    if not antialias:  # there is no constructor for this one
        algorithm._algorithm = cy.Algorithm.interpolation
    options = cy.ResizeOptions(algorithm, crop_box=cy.CropBox(left, top, right - left, bottom - top))
    source = cy.ImageData(*image.shape[1::-1], cy.PixelType.U8x3, image.tobytes())
    resizer, target = cy.Resizer(), cy.ImageData(*size[::-1], cy.PixelType.U8x3)

    def call():
        resizer.resize(source, target, options)
        return np.frombuffer(target.get_buffer(), np.uint8).reshape(*size, 3)

    return call


RESIZERS = {"pillow": with_pillow, "torch": with_torch, "opencv": with_opencv, "cykooz": with_cykooz}


def _whole(size):
    return tuple(slice(0, length) for length in size)


def _size(crop):
    return tuple(part.stop - part.start for part in crop)


def _box(image, new, crop):
    """The part of the source that a crop shows, as (left, top, right, bottom)."""
    return tuple(getattr(crop[at], end) * image.shape[at] / new[at] for end in ("start", "stop") for at in (1, 0))


def levels_of_error(result, true):
    require_shape(result, true.shape)
    distance = abs(result - true.astype(np.float32))
    if not distance.mean() < MEAN_LEVELS:
        raise WrongResult(f"it is {distance.mean():.3g} levels from the truth on average")
    return float(distance.max())


class Resize(Problem):
    def __init__(self, old, side, method, antialias=True, precision=None):
        self.image, self.new = photograph(*old), (side, side)
        self.keywords = {"method": method, "antialias": antialias}
        self.true = np.asarray(self.peer(with_pillow if antialias else with_opencv).call())
        self.traffic = self.image.nbytes + self.true.nbytes
        self.enter("actkit", actkit.image.resize, self.image, self.new, precision=precision, **self.keywords)

    def builders(self, contestant):
        return [partial(self.peer, RESIZERS[contestant])] if contestant in RESIZERS else super().builders(contestant)

    def peer(self, resizer):
        return Form(resizer(self.image, self.new, _whole(self.new), **self.keywords))

    def error(self, result):
        return levels_of_error(result, self.true)


class Logits(Problem):
    """A segmentation model's scores, brought up to the size of its input."""

    def __init__(self):
        self.x = data.uniform((21, 128, 128), -8, 8)
        self.interpolate = require_library("torch").nn.functional.interpolate
        self.true = self.interpolate(peers.to_torch(self.x[None]).double(), (512, 512), mode="bilinear").numpy()[0]
        self.traffic = 17 * self.x.nbytes
        self.enter("actkit", actkit.image.resize, self.x, (512, 512), axis=(1, 2), antialias=False)

    def forms_of_torch(self):
        def form(layout):
            x = peers.to_torch(self.x[None]).contiguous(memory_format=getattr(peers.load_torch(), layout))
            return Form(partial(self.interpolate, x, (512, 512), mode="bilinear"), lambda y: y.numpy()[0])

        return [partial(form, layout) for layout in ("contiguous_format", "channels_last")]


def by_tables(scale, offset):
    cv2 = require_library("cv2")
    tables = np.arange(256, dtype=np.float32) * scale[:, 0] + offset[:, 0]
    return lambda image, out: [cv2.LUT(*each) for each in zip(cv2.split(image), tables, out)]


def by_numpy(scale, offset):
    def finish(image, out):
        np.multiply(image.transpose(2, 0, 1), scale, out=out)
        out += offset

    return finish


class Batch(Problem):
    """32 images of different sizes. A peer's pipeline normalises each straight into the result, in two ways."""

    def __init__(self, side, resized, method, antialias=True, fill=0, count=32):
        shapes = np.random.default_rng(0).integers(*SIDES, (count, 2))
        self.images = [photograph(SIDES[1], SIDES[1])[:height, :width].copy() for height, width in shapes]
        self.side, self.resized, self.fill = side, resized, fill
        self.filter = {"method": method, "antialias": antialias}
        self.mean, self.std = (np.float32(each)[:, None, None] for each in (data.IMAGENET_MEAN, data.IMAGENET_STD))
        self.true = self.levels(self.pipeline(whole_with_pillow if antialias else with_opencv, by_numpy).call())
        self.traffic = sum(image.nbytes for image in self.images) + self.true.nbytes

    def enter_actkit(self):
        keywords = {"resized": self.resized, "fill": self.fill, "mean": data.IMAGENET_MEAN, "std": data.IMAGENET_STD}
        return Form(partial(actkit.image.batch, self.images, (self.side, self.side), **self.filter, **keywords))

    def builders(self, contestant):
        if contestant not in RESIZERS:
            return super().builders(contestant)
        return [partial(self.pipeline, RESIZERS[contestant], finish) for finish in (by_tables, by_numpy)]

    def pipeline(self, resizer, finisher):
        finish, side, steps = finisher(1 / (255 * self.std), -self.mean / self.std), self.side, []
        for image in self.images:
            old = np.array(image.shape[:2])
            new = np.rint(old * side / old.max()) if self.resized == "fit" else old * (self.resized or 0) // old.min()
            new = tuple(int(length) or side for length in new)
            crop = tuple(slice(start := max(n - side, 0) // 2, start + min(n, side)) for n in new)
            place = tuple(slice(start := max(side - n, 0) // 2, start + min(n, side)) for n in new)
            steps.append((resizer(image, new, crop, **self.filter), place))

        def call():
            result, canvas = np.empty((len(steps), 3, side, side), np.float32), np.empty((side, side, 3), np.uint8)
            for (resize, place), out in zip(steps, result):
                pixels = np.asarray(resize())
                if pixels.shape != canvas.shape:
                    canvas.fill(self.fill)
                    canvas[place], pixels = pixels, canvas
                finish(pixels, out)
            return result

        return Form(call)

    def enter_transformers(self):
        from PIL import Image
        from transformers import CLIPImageProcessorPil, ViTImageProcessorPil

        if self.resized == "fit":
            raise Unsupported("it has no centred letterbox")
        square = {"height": self.side, "width": self.side}
        kind = partial(ViTImageProcessorPil, size=square)
        if self.resized:
            kind = partial(CLIPImageProcessorPil, size={"shortest_edge": self.resized}, crop_size=square)
        resample = Image.Resampling[self.filter["method"].upper()]
        processor = kind(resample=resample, image_mean=data.IMAGENET_MEAN, image_std=data.IMAGENET_STD)
        images = [*map(Image.fromarray, self.images)]
        return Form(lambda: processor(images, return_tensors="np")["pixel_values"])

    def levels(self, result):
        return (result * self.std + self.mean) * 255

    def error(self, result):
        return round(levels_of_error(self.levels(result), self.true), 2)


class NewSizes(Batch):
    """After the call that is checked, actkit gets each image cropped to a size that it has not yet seen."""

    def enter_actkit(self):
        call, margins = super().enter_actkit().call, itertools.cycle(np.ndindex(24, 24))

        def with_new_sizes():
            top, left = next(margins)
            return call.func([image[top:, left:] for image in self.images], *call.args[1:], **call.keywords)

        return Form(with_new_sizes)


SOURCES, METHODS = {"375x500": (375, 500), "1080p": (1080, 1920)}, ("bilinear", "bicubic")
IMAGES = {
    **{
        f"{kind}/{source}/{method}": partial(Resize, SOURCES[source], 224, method, precision=precision)
        for kind, source, precision in [("exact", "375x500", None), ("exact", "1080p", None), ("fast", "1080p", "fast")]
        for method in METHODS
    },
    **{
        f"aliased/{source}/{side}/{method}": partial(Resize, SOURCES[source], side, method, antialias=False)
        for source, side, method in itertools.product(SOURCES, (224, 640), METHODS)
    },
    "batch/stretched": partial(Batch, 224, None, "bilinear"),
    "batch/cropped": partial(Batch, 224, 256, "bicubic"),
    "batch/letterboxed": partial(Batch, 640, "fit", "bilinear", antialias=False, fill=114),
    "new_sizes/stretched": partial(NewSizes, 224, None, "bilinear"),
    "new_sizes/cropped": partial(NewSizes, 224, 256, "bicubic"),
    "logits": Logits,
}
SHARED_IMAGES = {"shared/batch": IMAGES["batch/cropped"], "shared/4K": partial(Resize, (2160, 3840), 1024, "bicubic")}
