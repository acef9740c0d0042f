"""`batch`, which resizes images onto a canvas of their own type, and hands that to `normalize`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from actkit.image import checks, pillow, portable, routes
from actkit.image.resizing import converted
from actkit.image.weights import Axis, Filter, Method, in_order
from actkit.ir import types
from actkit.support.imports import late_import
from actkit.support.libraries import Library, device_of, is_array_like, library_of

_FROM_NHWC = {"NCHW": (0, 3, 1, 2), "NHWC": (0, 1, 2, 3)}


class Placement(NamedTuple):
    """What becomes of an image of one size."""

    axes: tuple[Axis, Axis]
    rows: slice  # of the canvas
    columns: slice
    fills_canvas: bool


@checks.uncompiled
def batch(
    images: Any,
    /,
    size: Sequence[int],
    *,
    resized: int | Literal["fit"] | Callable[[int, int], Sequence[int]] | None = None,
    anchor: Literal["center", "corner"] = "center",
    fill: Any = 0,
    method: Method = "bilinear",
    antialias: bool = True,
    mean: Any = 0,
    std: Any = 1,
    divisor: Any = 255,
    reverse_channels: bool = False,
    layout: Literal["NCHW", "NHWC"] = "NCHW",
    dtype: Any = "float32",
    precision: Literal["fast"] | None = None,
    out: Any = None,
) -> Any:
    """Resize each image, lay it on a canvas of `size`, normalise it as `actkit.normalize` does, and stack them.

    `images` is a sequence of HWC or HW arrays or PIL images, of any sizes, or one NHWC array. Each is stretched to
    `size`, unless `resized` is the length of its shorter side, "fit", or a function of (height, width) that gives its
    new size. What overhangs the canvas is cropped, and what is left bare holds the pixel value `fill`.

    >>> images = [np.full((4, 8, 3), 255, np.uint8), np.full((6, 6, 3), 51, np.uint8)]
    >>> actkit.image.batch(images, (4, 4), resized="fit")[:, 0, :, 0]
    array([[0. , 1. , 1. , 0. ],
           [0.2, 0.2, 0.2, 0.2]], dtype=float32)
    """
    height, width = checks.lengths("size", size, 2)
    checks.one_of("anchor", anchor, ("center", "corner"))
    checks.one_of("layout", layout, _FROM_NHWC)
    checks.one_of("reverse_channels", reverse_channels, (True, False))
    stacks, library = _stacks(images)
    filter = checks.filter_for("images[0]", types.name_of(stacks[0].dtype), method, antialias, precision)
    pixel, rule, places = filter.arithmetic.pixel, _rule(resized, height, width), []
    for index, stack in enumerate(stacks):
        old = int(stack.shape[1]), int(stack.shape[2])  # `torch.jit.trace` gives tensors
        new = checks.lengths(f"the new size of images[{index}]", rule(*old), 2) if rule else (height, width)
        places.append(_place(filter, old, new, (height, width), anchor))
    count, channels, order = sum([stack.shape[0] for stack in stacks]), stacks[0].shape[3], _FROM_NHWC[layout]
    shape = tuple((count, height, width, channels)[axis] for axis in order)
    checks.result_shape(shape)
    fill, parameters = _pixel(fill, channels, pixel), {"mean": mean, "std": std, "divisor": divisor}
    for name, value in parameters.items():
        _check_parameter(name, value, shape[1:], channels)
    if types.name_of(dtype) not in types.BY_NAME:
        raise TypeError(f"dtype is {dtype!r}; pass a float or integer type, or its name")
    if out is not None:
        checks.writable(out, shape, library, stacks)
        parameters = {name: _copy(value) for name, value in parameters.items()}  # they may be views of `out`
    normalize = late_import("actkit.functions.preprocessing").normalize
    normalize = partial(normalize, **parameters, axis=order.index(3), dtype=dtype, precision=precision)
    is_identity = all(isinstance(x, Real) for x in (mean, std, divisor)) and (mean, std, divisor) == (0, 1, 1)
    if is_identity and pixel.is_integer and types.name_of(dtype) == pixel:  # a float could not hold every 64-bit label
        normalize = partial(late_import("actkit.functions.arithmetic").clamp_min, min=pixel.range[0], dtype=dtype)

    xp, trained = library.xp, [value for value in parameters.values() if getattr(value, "requires_grad", False)]
    route = routes.choose(library, filter, [*stacks, *trained, *([] if out is None else [out])]) if count else None
    if route is None:
        canvases = []
        for stack, place in zip(stacks, places):
            x = portable.resized(xp, filter, converted(stack, pixel), place.axes)
            x = xp.flip(x, axis=3) if reverse_channels else x
            canvases.append(portable.on_canvas(xp, x, (place.rows.start, place.columns.start), (height, width), fill))
        return normalize(xp.permute_dims(xp.concat(canvases), order), out=out, order="C")

    with route.device:
        result = out
        if out is None or any(route.overlap(stack, out) for stack in stacks):
            result = route.empty(shape, types.name_of(dtype if out is None else out.dtype))
        for part, canvas in _canvases(route, filter, stacks, places, shape, order, fill, reverse_channels):
            normalize(canvas, out=result[part])
    if out is None or result is out:
        return result
    out[...] = result
    return out


def _canvases(
    route: routes.Route,
    filter: Filter,
    stacks: list[Any],
    places: list[Placement],
    shape: tuple[int, ...],
    order: tuple[int, ...],
    fill: Any,
    is_reversed: bool,
) -> Iterator[tuple[slice, Any]]:
    """Draw the images a few at a time, on one canvas. Their copies count towards its size, if they are converted."""
    pixel, count = filter.arithmetic.pixel, shape[0]
    copied = 0 if types.name_of(stacks[0].dtype) == pixel else max(math.prod(each.shape[1:]) for each in stacks)
    step = min(max(route.canvas_bytes * 8 // pixel.bits // (math.prod(shape[1:]) + copied), 1), count)
    canvas = route.empty((step, *shape[1:]), pixel)
    pixels = route.addresses(canvas).transpose([order.index(axis) for axis in range(4)])
    for start in range(0, count, step):
        part, canvas, jobs = slice(start, start + step), canvas[: count - start], []
        images, own_places = (stacks[part], places[part]) if len(stacks) > 1 else ([stacks[0][part, ...]], places)
        if not all([place.fills_canvas for place in own_places]):  # NumPy is slow to broadcast less than a row
            canvas[...] = route.library.xp.asarray(np.tile(fill, (1, 1, pixels.shape[2], 1)).transpose(order).copy())
        images = [converted(image, pixel) for image in images]  # this list keeps the copies alive
        for index, (source, place) in enumerate(zip(map(route.addresses, images), own_places)):
            target = pixels[index : index + len(source), place.rows, place.columns]
            jobs.append((source[..., ::-1] if is_reversed else source, target, place.axes))
        route.run(filter, jobs)
        yield part, canvas


def _stacks(images: Any) -> tuple[list[Any], Library]:
    """One NHWC array for all the images, or one for each."""
    if library_of(images) or is_array_like(images):
        stack, library = checks.array_of("images", images)
        if stack.ndim != 4:
            raise ValueError(f"images has shape {tuple(stack.shape)}; pass an NHWC array, or a list such as [image]")
        checks.image_shape("images", stack.shape, stack.shape[1:])
        return [stack], library
    if not isinstance(images, Iterable) or isinstance(images, str | bytes):
        raise TypeError(f"images is of type {type(images).__name__}; pass a list of images, or an NHWC array")
    stacks, first, is_list = [], None, isinstance(images, list | tuple)
    for index, value in enumerate(images):
        name = f"images[{index}]"
        value = pillow.as_rgb(name, value)
        # An iterator may give the same object each time with new pixels, as Pillow's over the frames of a file does.
        image, library = checks.array_of(name, value if is_list else _copy(value))
        if image.ndim not in (2, 3):
            raise ValueError(f"{name} has shape {tuple(image.shape)}; pass an HWC or HW array")
        checks.image_shape(name, image.shape, image.shape)
        stacks.append(stack := image[None, :, :, None] if image.ndim == 2 else image[None, ...])
        traits = library.name, types.name_of(image.dtype), device_of(image), stack.shape[3]
        if traits != (first := first or traits):
            kinds = ("library", "type", "device", "number of channels")
            kind, own, other = next(each for each in zip(kinds, traits, first) if each[1] != each[2])
            raise ValueError(f"the {kind} of {name} is {own}, but that of images[0] is {other}; convert one of them")
    if not stacks:
        raise ValueError("images is empty; pass at least one image")
    return stacks, library


def _copy(value: Any) -> Any:
    """A copy of an array or a PIL image, through which gradients flow. Anything else stays as it is."""
    if method := getattr(value, "clone", None) or getattr(value, "copy", None):
        return method()
    return library.xp.asarray(value, copy=True) if (library := library_of(value)) else value


def _rule(resized: Any, height: int, width: int) -> Any:
    """The function from an image's size to its new one, or None if it is stretched."""

    def fit(h: int, w: int) -> tuple[int, int]:
        scale = min(height / h, width / w)
        return max(round(h * scale), 1), max(round(w * scale), 1)

    if resized is None or callable(resized):
        return resized
    if isinstance(resized, str) and resized == "fit":
        return fit
    if isinstance(resized, bool) or not hasattr(resized, "__index__"):
        error = ValueError if isinstance(resized, str) else TypeError
        raise error(f"resized is {resized!r}; pass None, an integer, 'fit' or a function of (height, width)")
    (side,) = checks.lengths("resized", resized, 1)
    return lambda h, w: (side, int(side * w / h)) if h <= w else (int(side * h / w), side)


@lru_cache(maxsize=1024)
def _place(filter: Filter, old: tuple[int, int], new: tuple[int, int], size: tuple[int, int], anchor: str) -> Placement:
    axes, slices = [], []
    for number, before, after, length in zip((1, 2), old, new, size):
        offset, shown = abs(after - length) // 2 if anchor == "center" else 0, min(after, length)
        cropped, bare = (offset, 0) if after > length else (0, offset)
        axes.append(Axis(number, before, after, cropped, cropped + shown))
        slices.append(slice(bare, bare + shown))
    return Placement(in_order(filter, *axes), slices[0], slices[1], new[0] >= size[0] and new[1] >= size[1])


def _pixel(fill: Any, channels: int, pixel: types.DType) -> Any:
    values = np.asarray(fill)
    if values.dtype.kind not in "iuf" or values.shape not in ((), (1,), (channels,)):
        raise ValueError(f"fill is {fill!r}; pass a number, or one for each of the {channels} channels")
    if not pixel.is_float and not all(types.holds(pixel, each, each) and each % 1 == 0 for each in values.flat):
        raise ValueError(f"fill is {fill!r}; pass a value that a {pixel} pixel can have")
    return values.astype(pixel)


def _check_parameter(name: str, value: Any, shape: tuple[int, ...], channels: int) -> None:
    """It must serve any part of the batch."""
    given = tuple(value.shape) if hasattr(value, "shape") else np.shape(value)
    lengths = (channels,) if len(given) == 1 and name != "divisor" else (1, *shape)
    if len(given) > 4 or any(own not in (1, other) for own, other in zip(given[::-1], lengths[::-1])):
        each = "" if name == "divisor" else f", or one for each of the {channels} channels"
        raise ValueError(f"{name} has shape {given}; pass a number{each}")
