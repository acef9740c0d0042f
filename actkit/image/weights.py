"""The one definition of which source pixels each result sums, and with what weights. Every backend reads its tables.

A function that takes `xp` computes with NumPy for `table`, and prints the CPU's vector code for `tables`.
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
    # A sum of floats could overflow on the way to a result that is in range, and infinities would cancel to NaN. So the
    # weights, whose magnitudes add up to less than 2, are halved, and the last pass multiplies by `gain` to undo that.
    is_halved: bool = False
    gain: int = 1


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
    weight = types.float64 if antialias else middle
    may_overflow = type.is_float and method != "nearest" and (weight is type or RADII[method] > 1)
    gain = 4 if may_overflow else 1
    return Filter(method, antialias, Arithmetic(type, middle, weight, is_halved=may_overflow, gain=gain))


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


def windows(filter: Filter, old: int, new: int, start: int, stop: int) -> tuple[Any, float, float]:
    """The centres of these results in the source, the radius of their windows, and the curve's step for a pixel."""
    scale = old / new
    if filter.method == "nearest":  # Pillow adds up the steps, and the rounding errors of that sum decide the ties.
        steps = np.full(stop, scale)
        steps[0] /= 2
        return np.minimum(np.trunc(steps.cumsum()[start:]), old - 1) + 0.5, 0.5, 1.0
    width = scale if filter.antialias and scale > 1 else 1.0
    return np.arange(start + 0.5, stop) * scale, 0.5 if old == new else RADII[filter.method] * width, 1 / width


def extent(xp: Any, centre: Any, radius: Any, old: Any) -> tuple[Any, Any]:
    """The first pixel of a window, and the number of its pixels."""
    first = xp.maximum(xp.trunc(centre - radius + 0.5), 0)
    return first, xp.minimum(xp.trunc(centre + radius + 0.5), old) - first


def curve(xp: Any, filter: Filter, pixel: Any, centre: Any, step: Any, old: Any) -> Any:
    """The weight of a pixel in a window, before it is divided by the sum of them all."""
    x = (pixel - centre + 0.5) * step
    if filter.method in ("nearest", "box"):
        return xp.where((x > -0.5) & (x <= 0.5), 1.0, 0.0)
    if filter.method == "bilinear":
        return xp.maximum(1 - abs(x), 0)
    if filter.method == "lanczos":
        wide, narrow = (xp.maximum(abs(each) * np.pi, 1e-20) for each in (x / 3, x))  # which avoids 0 / 0
        return xp.where(abs(x) < 3, xp.sin(narrow) / narrow * (xp.sin(wide) / wide), 0)
    if filter.antialias:
        return _cubic(xp, x, -0.5)
    # OpenCV and torch repeat the edge, so its pixel also has the weights of the two beyond it.
    weight = _cubic(xp, x, -0.75)
    for is_edge, side in ((pixel < 1, -1), (pixel > old - 2, 1)):
        weight = weight + xp.where(is_edge, _cubic(xp, x + side, -0.75) + _cubic(xp, x + 2 * side, -0.75), 0)
    return weight


def _cubic(xp: Any, x: Any, slope: float) -> Any:
    """Keys' curve, which has this slope at 1."""
    x = xp.minimum(abs(x), 2)
    return xp.where(x < 1, ((slope + 2) * x - (slope + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * slope)


def scaled(xp: Any, arithmetic: Arithmetic, weight: Any, before: Any) -> Any:
    """What a table holds, once its type has truncated it. `before` is the sum of the window's earlier weights."""
    if (bits := arithmetic.bits) == PILLOW_BITS:
        return weight * 2.0**bits + xp.where(weight < 0, -0.5, 0.5)
    if bits:  # Rounding the running total keeps the sum at exactly 1, however small the weights are.
        magic = types.float64.finfo.magic
        return ((before + weight) * 2.0**bits + magic) - (before * 2.0**bits + magic)
    return weight * 0.5 if arithmetic.is_halved else weight


def amplified(xp: Any, arithmetic: Arithmetic, total: Any) -> Any:
    """Multiply by the gain. Rounding errors must not turn the largest float into infinity."""
    limit, with_errors = largest_total(arithmetic)
    return xp.where(abs(total) < with_errors, xp.clip(total, -limit, limit), total) * arithmetic.gain


def largest_total(arithmetic: Arithmetic) -> tuple[float, float]:
    """That which the gain leaves finite: exactly, and with room for the rounding errors of the passes."""
    format = arithmetic.pixel.finfo
    return format.largest / arithmetic.gain, 2 ** (format.bias + 1) // arithmetic.gain * (1 + 2.0**-19)


def table(filter: Filter, old: int, new: int, start: int, stop: int) -> Any:
    """A record for each wanted result: its `first` pixel, their `count`, and `weights` padded to an even number."""
    (centres, radius, step), type = windows(filter, old, new, start, stop), filter.arithmetic.weight
    first, count = extent(np, centres, radius, old)
    taps = np.arange((count.max() + 1) // 2 * 2)[:, None]
    weights = np.where(taps < count, curve(np, filter, first + taps, centres, step, old), 0)
    weights /= weights.cumsum(axis=0)[-1]  # `sum` may add in another order than Pillow
    weights = scaled(np, filter.arithmetic, weights, np.insert(weights.cumsum(axis=0)[:-1], 0, 0, axis=0))
    records = np.empty(stop - start, [("first", "i4"), ("count", "i4"), ("weights", type, len(weights))])
    records["first"], records["count"], records["weights"] = first, count, weights.T
    return records
