"""Checks on the arguments of `resize` and `batch`. They all run before anything is written."""

import math
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from functools import wraps
from typing import Any, ParamSpec

import numpy as np

from actkit.image import pillow, weights
from actkit.ir import types
from actkit.support import dynamo
from actkit.support.imports import late_import
from actkit.support.libraries import NUMPY, Library, adapter_module, container_of, is_array_source, library_of

P = ParamSpec("P")

_LONGEST, _MOST_ELEMENTS = 1 << 24, 1 << 36
PIXEL_TYPES = (types.uint8, types.uint16, types.int16, *types.FLOATS)


def uncompiled(function: Callable[P, Any]) -> Callable[P, Any]:
    """Keep `torch.compile` out, as it would rewrite the NumPy calls that hand addresses to compiled code."""

    @dynamo.opaque
    def call(*args: P.args, **keywords: P.kwargs) -> Any:
        if dynamo.is_reading() or dynamo.mark():
            return sys.modules["torch"].compiler.disable(function)(*args, **keywords)
        return function(*args, **keywords)

    return wraps(function)(call)


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if not (isinstance(value, (str, bool, np.bool_, type(None))) and value in choices):
        raise ValueError(f"{name} is {value!r}; pass one of {', '.join(map(repr, choices))}")


def integers(name: str, values: Any, count: int | None = None) -> tuple[int, ...]:
    """One integer stands for a tuple of one."""
    try:
        items = values if isinstance(values, (tuple, list)) else [*values] if np.ndim(values) else [values]
        if bool not in map(type, items) and items and count in (None, len(items)):
            return tuple(map(operator.index, items))
    except TypeError:
        pass
    raise TypeError(f"{name} is {values!r}; pass {f'{count} integer' + 's' * (count > 1) if count else 'integers'}")


def lengths(name: str, values: Any, count: int) -> tuple[int, ...]:
    found = integers(name, values, count)
    if min(found) < 1 or max(found) > _LONGEST:
        raise ValueError(f"{name} is {values!r}; a length must be from 1 to {_LONGEST:,}")
    return found


def image_shape(name: str, shape: Sequence[int], sides: Sequence[int]) -> None:
    for side in sides:
        if not 0 < side <= _LONGEST:  # which also refuses the NaN of Dask's unknown lengths
            raise ValueError(f"{name} has shape {tuple(shape)}; an image's lengths must be from 1 to {_LONGEST:,}")


def result_shape(shape: Sequence[int]) -> None:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ValueError(f"the result would have shape {tuple(shape)}, which is too large; pass a smaller size")


def filter_for(name: str, held: str, method: str, antialias: bool, precision: str | None) -> weights.Filter:
    """Labels of any type may be resized with "nearest", which only moves them."""
    one_of("method", method, weights.RADII)
    one_of("antialias", antialias, (True, False))
    one_of("precision", precision, (None, "fast"))
    if held in types.SMALL_TYPES or held not in (types.BY_NAME if method == "nearest" else PIXEL_TYPES):
        raise TypeError(f"{name} holds {held} data; convert it to uint8, uint16, int16 or a float type")
    return weights.filter_for(types.BY_NAME[held], method, bool(antialias), precision == "fast")


def array_of(name: str, value: Any) -> tuple[Any, Library]:
    if type(value) is np.ndarray or type(value := pillow.as_view(value)) is np.ndarray:
        return value, NUMPY
    if container_of(value):
        raise TypeError(f"{name} is of type {type(value).__name__}, which holds more than pixels; pass a plain array")
    array = adapter_module("array-like").read(name, value) if is_array_source(value) else value
    if (library := library_of(array)) is None:
        raise TypeError(f"{name} is of type {type(value).__name__}; pass an array or a PIL image")
    return array, library


def writable(out: Any, shape: Sequence[int], library: Library, images: Sequence[Any]) -> None:
    if container_of(out):
        raise TypeError(f"out is of type {type(out).__name__}, which holds more than pixels; pass a plain array")
    outputs = late_import("actkit.call.outputs")
    outputs.writable_outs([], library, outputs.Options(out=(out,)))
    outputs.check_devices(library, [out, images[0]])
    if any(getattr(image, "requires_grad", False) for image in images) and library.xp.is_grad_enabled():
        raise ValueError("out cannot be written where gradients are needed; take a new result, or detach")
    if tuple(out.shape) != tuple(shape):
        raise ValueError(f"out has shape {tuple(out.shape)}; pass an array of the result's shape, {tuple(shape)}")
