"""Resizing with the functions of the array API standard, through which gradients flow."""

from typing import Any

import numpy as np

from actkit.image.weights import Axis, Filter, amplified, table
from actkit.support.libraries import device_of


def resized(xp: Any, filter: Filter, x: Any, axes: tuple[Axis, Axis]) -> Any:
    y = _along(xp, filter, _along(xp, filter, x, axes[0]), axes[1])
    if y.dtype == x.dtype:
        return amplified(xp, filter.arithmetic, y) if filter.arithmetic.gain > 1 else y
    return xp.astype(y if filter.arithmetic.bits else xp.clip(xp.round(y), *filter.arithmetic.pixel.range), x.dtype)


def _along(xp: Any, filter: Filter, x: Any, axis: Axis) -> Any:
    """Gather every window, weigh it and add it up."""

    def constant(values: Any) -> Any:
        return xp.asarray(np.array(values), device=device_of(x))

    if not axis.old:  # an empty axis that is only the partner of another
        return x
    windows, (pixel, middle, _, bits, is_halved, _) = table(filter, *axis[1:]), filter.arithmetic
    if filter.method == "nearest" or axis.old == axis.new:
        pixels = xp.take(x, constant(windows["first"]), axis=axis.number)
        return pixels * 0.5 if is_halved else pixels
    # Some devices have no float64. Their `sum` adds in pairs or in blocks, so it does not need it.
    weights = windows["weights"] if bits else windows["weights"].astype(middle)
    taps, after = np.arange(weights.shape[1], dtype=np.int32), x.shape[axis.number + 1 :]
    factors = constant(weights.reshape(*weights.shape, *[1] * len(after)))
    indices = constant(np.minimum(windows["first"][:, None] + taps, axis.old - 1).ravel())
    pixels = xp.take(xp.astype(x, factors.dtype, copy=False), indices, axis=axis.number)
    pixels = xp.reshape(pixels, (*x.shape[: axis.number], *weights.shape, *after))
    if pixel.is_float:  # a weight of 0 would not keep out a NaN that lies beyond the window
        is_inside = constant((taps < windows["count"][:, None]).reshape(factors.shape))
        pixels = xp.where(is_inside, pixels, xp.zeros_like(factors))
    total = xp.sum(pixels * factors, axis=axis.number + 1, dtype=factors.dtype)
    return xp.clip((total + (1 << bits - 1)) // (1 << bits), 0, 255) if bits else total


def on_canvas(xp: Any, x: Any, corner: tuple[int, int], size: tuple[int, int], fill: Any) -> Any:
    """NHWC images with a margin of `fill`, which is a NumPy array of a value for each channel."""
    fill = xp.asarray(fill, dtype=x.dtype, device=device_of(x))
    for axis, before, length in zip((1, 2), corner, size):
        margins = before, length - before - x.shape[axis]
        start, end = (xp.broadcast_to(fill, (*x.shape[:axis], each, *x.shape[axis + 1 :])) for each in margins)
        x = xp.concat([start, x, end], axis=axis) if any(margins) else x
    return x
