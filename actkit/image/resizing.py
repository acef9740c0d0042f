"""`resize`, which takes any number of axes two at a time."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

from actkit.image import checks, portable, routes
from actkit.image.weights import PILLOW_BITS, Axis, Filter, Method, filter_for, in_order
from actkit.ir import types
from actkit.support.imports import late_import


class _Step(NamedTuple):
    filter: Filter
    axes: tuple[Axis, Axis]
    shape: tuple[int, ...]  # of its result


@checks.uncompiled
def resize(
    image: Any,
    /,
    size: int | Sequence[int],
    *,
    method: Method = "bilinear",
    antialias: bool = True,
    axis: int | Sequence[int] = (0, 1),
    precision: Literal["fast"] | None = None,
    out: Any = None,
) -> Any:
    """Give the axes in `axis` the lengths in `size`, which by default is (height, width). The type stays.

    uint8 gives the bytes of Pillow's `resize`. With `antialias=False`, bilinear and bicubic are OpenCV's and torch's.

    >>> actkit.image.resize(np.uint8([[0, 100, 200, 250]]), (2, 2))
    array([[ 71, 207],
           [ 71, 207]], dtype=uint8)
    """
    image, library = checks.array_of("image", image)
    axis, held = checks.integers("axis", axis), types.name_of(image.dtype)
    filter = checks.filter_for("image", held, method, antialias, precision)
    steps = _steps(filter, tuple(image.shape), axis, checks.lengths("size", size, len(axis)))
    shape, pixel = steps[-1].shape[-image.ndim :], steps[0].filter.arithmetic.pixel
    if out is not None:
        checks.writable(out, shape, library, [image])
        if types.name_of(out.dtype) != held:
            raise TypeError(f"out is {types.name_of(out.dtype)}; pass an array of the image's type, {held}")

    arrays = [image] if out is None else [image, out]
    x = converted(image[None, :] if image.ndim == 1 else image, pixel)
    for step, (filter, axes, new_shape) in enumerate(steps, 1):
        if 0 in shape or (route := routes.choose(library, filter, arrays)) is None:
            x = portable.resized(library.xp, filter, x, axes)
            continue
        is_direct = out is not None and step == len(steps) and route.can_fill(out, x)
        with route.device:
            source, x = x, out if is_direct else route.empty(new_shape, pixel, like=x)
            route.run(filter, [(route.addresses(source), route.addresses(x), axes)])
    x = converted(x[0, :] if image.ndim == 1 else x, held)
    if out is None or x is out:
        return x
    out[...] = x
    return out


def converted(x: Any, type: str) -> Any:
    """In that type and the native byte order. Integers are rounded and saturated."""
    if types.name_of(x.dtype) == type:
        return x if getattr(x.dtype, "isnative", True) else x.astype(type)
    return late_import("actkit.functions.arithmetic").multiply(x, 1.0, dtype=type)


@lru_cache(maxsize=256)
def _steps(filter: Filter, shape: tuple[int, ...], axis: tuple[int, ...], size: tuple[int, ...]) -> list[_Step]:
    """One for each pair of axes. A 1-D array counts as one row."""
    numbers = normalize_axis_tuple(axis, len(shape), "axis")
    checks.image_shape("image", shape, [shape[number] for number in numbers])
    shape = tuple(map(int, shape))  # `torch.jit.trace` gives tensors
    is_rounded = filter.arithmetic.pixel.is_integer and filter.method != "nearest"
    if len(axis) > 2 and is_rounded and filter.arithmetic.bits != PILLOW_BITS:  # or each pair would add its rounding
        filter = filter_for(types.float32, filter.method, filter.antialias, is_fast=False)
    lengths, numbers = ([1, *shape], (1,)) if len(shape) == 1 else ([*shape], numbers)
    waiting, steps = sorted(zip(numbers, size)), list[_Step]()
    while waiting:
        pair, waiting = waiting[-2:], waiting[:-2]
        if len(pair) == 1:  # its partner keeps its length
            others = [(number, length) for number, length in enumerate(lengths) if number != pair[0][0]]
            pair = sorted([*pair, max(others, key=lambda other: other[1])])
        axes = [Axis(number, lengths[number], new, 0, new) for number, new in pair]
        for each in axes:
            lengths[each.number] = each.new
        checks.result_shape(lengths)
        # The gain of all the steps waits for the last, as what lies between them may be beyond the type's range.
        arithmetic = filter.arithmetic._replace(gain=1 if waiting else filter.arithmetic.gain ** (len(steps) + 1))
        steps.append(_Step(filter._replace(arithmetic=arithmetic), in_order(filter, *axes), tuple(lengths)))
    return steps
