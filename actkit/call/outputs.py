"""Checks on where a call writes, and on the devices that it reads from."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from actkit.call.arguments import Argument, first_argument
from actkit.call.options import Options
from actkit.ir import types
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule import layout, memory
from actkit.support.libraries import (
    NUMPY,
    Library,
    device_of,
    has_own_arithmetic,
    has_small_type,
    is_array_like,
    library_of,
    torch_forbids_writing,
)
from actkit.trace.trace import Trace


def label(options: Options) -> str:
    return "the first argument, which inplace=True writes to," if options.inplace else "out"


def outs_of(arguments: list[Argument], options: Options) -> tuple[Any, ...]:
    if options.out is None:
        return (first_argument(arguments).given if arguments else None,) if options.inplace else ()
    return options.out if isinstance(options.out, tuple) else (options.out,)


def writable_outs(arguments: list[Argument], library: Library, options: Options) -> tuple[Any, ...]:
    if not (outs := outs_of(arguments, options)):
        return ()
    name = label(options)
    for out in outs:
        found = None if isinstance(out, np.generic) or has_own_arithmetic(out) else library_of(out)
        if library_of(out) is None and is_array_like(out):
            raise TypeError(
                f"{name} is of type {type(out).__name__}; pass np.asarray(x) if that is a view of it, "
                "or assign a new result, as in x[...] = kernel(x)"
            )
        if found is None or found.name != library.name:
            raise TypeError(
                f"{name} is of type {type(out).__name__}; pass a plain {library.name} array, or take a new result"
            )
        if types.name_of(out.dtype) not in types.BY_NAME:
            raise TypeError(f"{name} holds {types.name_of(out.dtype)} data; pass a float array")
        _check_writable(name, out, library)
    for a, b in combinations(outs, 2):
        if a is b or (library is NUMPY and memory.may_overlap(a, b)):
            raise ValueError(memory.OUTS_OVERLAP)
    if _records_gradients(library, [*outs, *(argument.value for argument in arguments)]):
        raise ValueError(f"{name} cannot be written where gradients are needed; take a new result, or detach")
    return outs


def _check_writable(name: str, out: Any, library: Library) -> None:
    if library is not NUMPY:
        import array_api_compat

        if library.name == "dask.array" or not array_api_compat.is_writeable_array(out):
            raise TypeError(f"{name} is a {library.name} array, which is lazy or immutable; take a new result")
        if library.name == "torch" and torch_forbids_writing(out):
            raise ValueError(f"{name} is an inference tensor; write to it in inference mode, or pass a clone")
    elif not out.flags.writeable:
        raise ValueError(f"{name} is read-only; pass a writable copy, or take a new result")
    strides, itemsize = (out.stride(), 1) if hasattr(out, "stride") else (getattr(out, "strides", None), None)
    if strides and layout.overlaps_itself(out.shape, strides, itemsize or out.dtype.itemsize):
        raise ValueError(f"{name} has elements that overlap in memory, as a broadcast view does; pass a copy")


def _records_gradients(library: Library, arrays: list[Any]) -> bool:
    needed = any(getattr(array, "requires_grad", False) for array in arrays)
    return needed and getattr(library.xp, "is_grad_enabled", lambda: True)()


def check_results(traced: Trace, shapes: Sequence[Shape], outs: Sequence[Any], options: Options) -> None:
    name, dtype, results = label(options), options.dtype, traced.results
    if dtype == types.bool_ and set(results) != {types.bool_}:
        raise TypeError("dtype is bool, but the result is a number; compare it with 0, or pass a numeric type")
    if options.out is not None and not outs:
        raise ValueError("out is an empty tuple; pass an array for each result")
    if outs and traced.formula.is_tuple and not isinstance(options.out, tuple):
        raise TypeError(f"the kernel returns a tuple, so out must be a tuple of {len(results)} arrays")
    if outs:
        check_count(outs, results)
    for out, result, shape in zip(outs, results, shapes):
        type, result = types.of(out.dtype), dtype or result
        if not type.is_float and (result.is_float or not types.holds(type, *result.range)):
            raise TypeError(
                f"{name} is {type}, which cannot hold the {result} result; "
                f"use a float array, or pass dtype='{type}' to round and saturate"
            )
        if tuple(out.shape) != shape:
            raise ValueError(f"{name} has shape {tuple(out.shape)}; pass an array of the result's shape, {shape}")


def check_count(outs: Sequence[Any], results: Sequence[Any]) -> None:
    if len(outs) != len(results):
        raise ValueError(f"out holds {len(outs)} arrays; pass one for each of the {len(results)} results")


def check_small_types(library: Library, used: Iterable[DType]) -> None:
    for type in used:
        if type.is_small and not has_small_type(library, type):
            raise TypeError(f"{library.name} has no arrays of {type} values; use {types.widened(type)}")


def check_devices(library: Library, arrays: Sequence[Any]) -> None:
    if library is NUMPY or library.name == "dask.array":
        return
    # An array that JAX has spread over devices has a sharding instead, which JAX checks itself.
    devices = [device for device in map(device_of, arrays) if device is not None and not hasattr(device, "device_set")]
    for device in devices[1:]:
        if device != devices[0]:
            raise ValueError(f"the arrays are on two devices, {devices[0]} and {device}; move them to one")
