"""The one definition of which source pixels each result sums, and with what weights. Every backend reads its tables.

The operations come in Pillow's order, because a last bit decides whether a pixel is inside a window.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from actkit.ir import types
from actkit.ir.types import DType

T = TypeVar("T", bound=Any)

Method = Literal["nearest", "box", "bilinear", "bicubic", "lanczos"]
RADII = {"nearest": 0.5, "box": 0.5, "bilinear": 1.0, "bicubic": 2.0, "lanczos": 3.0}
_CACHE_BYTES = 16 << 20
PILLOW_BITS = 22
_SHORT_BITS = 14  # a weight is below 2, so with its sign this fills 16 bits


class Arithmetic(NamedTuple):
    """All that compiled code depends on."""

    pixel: DType
    middle: DType  # of the pixels between the two passes
    weight: DType  # and of the sums
    bits: int = 0  # after the binary point of an integer weight


class Filter(NamedTuple):
    method: str
    antialias: bool
    arithmetic: Arithmetic


class Axis(NamedTuple):
    """An axis goes from `old` to `new` pixels, of which those from `start` to `stop` are wanted."""

    number: int
    old: int
    new: int
    start: int
    stop: int


# A source, a target with the same other axes, and the two axes in the order of their passes.
Job = tuple[Any, Any, tuple[Axis, Axis]]


@cache
def filter_for(type: DType, method: str, antialias: bool, is_fast: bool) -> Filter:
    type, antialias = types.float32 if type.is_half else type, antialias and method != "nearest"
    # OpenCV does not clip to bytes between the passes, which shows if a curve overshoots.
    if type is types.uint8 and (antialias or RADII[method] <= 1):
        bits = PILLOW_BITS if antialias and not is_fast else _SHORT_BITS
        return Filter(method, antialias, Arithmetic(type, type, types.int32, bits))
    # Antialiasing can make a window so long that a float32 sum would drift.
    middle = type if type is types.float64 else types.float32
    return Filter(method, antialias, Arithmetic(type, middle, types.float64 if antialias else middle))


def in_order(filter: Filter, down: Axis, across: Axis) -> tuple[Axis, Axis]:
    """Going down costs least, so it takes the larger image, except where the order shows in the result.

    Bytes are rounded between the passes, and clipped if the curve overshoots. Those need the order of Pillow 13.
    """
    bits = filter.arithmetic.bits
    least = 2 * (across.old - across.new) if bits == PILLOW_BITS or (bits and RADII[filter.method] > 1) else 0
    return (down, across) if down.old - down.new > max(least, 0) else (across, down)


def cached(function: Callable[..., T]) -> Callable[..., T]:
    """Results differ a thousandfold in `nbytes`, so this bounds their total. When it is full, it starts afresh."""
    kept, total = dict[Any, T](), 0

    def call(*key: Any) -> T:
        nonlocal total
        if (result := kept.get(key)) is None:
            result = kept[key] = function(*key)
            if (total := total + result.nbytes + 1000) > _CACHE_BYTES:  # an entry's own objects take about 1,000
                kept.clear()
                total = 0
        return result

    return call


def table(filter: Filter, old: int, new: int, start: int, stop: int) -> Any:
    """A record for each wanted result: its `first` pixel, their `count`, and `weights` padded to an even number."""
    scale, (_, _, type, bits) = old / new, filter.arithmetic
    width = max(scale, 1.0) if filter.antialias else 1.0
    if filter.method == "nearest" or old == new:
        # Pillow adds up the steps, and the rounding errors of that sum decide the ties.
        steps = np.full(stop, scale)
        steps[0] /= 2
        first, count = np.minimum(steps.cumsum()[start:].astype(int), old - 1), np.array(1)
        weights = np.array([[1.0], [0.0]])
    else:
        centres, radius = np.arange(start + 0.5, stop) * scale, RADII[filter.method] * width
        first = np.maximum(np.trunc(centres - radius + 0.5), 0)
        count = np.minimum(np.trunc(centres + radius + 0.5), old) - first
        taps = np.arange((count.max() + 1) // 2 * 2)[:, None]
        x = (first + taps - centres + 0.5) * (1 / width)
        weights = _curve(filter, x, first + taps, old) * (taps < count)
        weights /= weights.sum(axis=0)
    if bits == PILLOW_BITS:
        weights = weights * 2.0**bits + np.copysign(0.5, weights)  # the table's type truncates them
    elif bits:  # Rounding the running total keeps the sum at exactly 1, however small the weights are.
        weights = np.rint(weights.cumsum(axis=0) * 2.0**bits)
        weights[1:] -= weights[:-1].copy()
    records = np.empty(stop - start, [("first", "i4"), ("count", "i4"), ("weights", type, len(weights))])
    records["first"], records["count"], records["weights"] = first, count, weights.T
    return records


def _curve(filter: Filter, x: Any, pixels: Any, length: int) -> Any:
    """The weights of the pixels that lie at `x` from their centres, before they are divided by their sum."""
    if filter.method == "box":
        return 1.0 * ((x > -0.5) & (x <= 0.5))
    if filter.method == "bilinear":
        return np.maximum(1 - abs(x), 0)
    if filter.method == "lanczos":
        return np.sinc(x) * np.sinc(x / 3) * (abs(x) < 3)
    if filter.antialias:
        return _cubic(x, -0.5)
    # OpenCV and torch repeat the edge, so its pixel also has the weights of the two beyond it.
    weights = _cubic(x, -0.75)
    for is_edge, step in ((pixels == 0, -1), (pixels == length - 1, 1)):
        weights[is_edge] += _cubic(x[is_edge] + step, -0.75) + _cubic(x[is_edge] + 2 * step, -0.75)
    return weights


def _cubic(x: Any, slope: float) -> Any:
    """Keys' curve, which has this slope at 1."""
    x = np.minimum(abs(x), 2)
    return np.where(x < 1, ((slope + 2) * x - (slope + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * slope)
