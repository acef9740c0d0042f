"""SciPy's sparse arrays and matrices. The kernel runs on the stored values, so it must map 0 to 0."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.call.adapters import Adapter, CheckedCall, Request
from actkit.call.prepare import Prepared, part_of
from actkit.ir import types
from actkit.support.libraries import NUMPY

_FLAT = ("csr", "csc", "coo")  # the formats whose `data` lists the stored values
_LARGEST_SIZE = np.iinfo(np.intp).max


class Sparse(Adapter):
    def prepare(self, request: Request) -> CheckedCall:
        inputs = request.containers_of("scipy.sparse")
        first: Any = next(iter(inputs.values()), None)
        if any(out is not first or len(inputs) > 1 or out.format not in _FLAT for out in request.outs):
            raise TypeError(f"a sparse out must be the only sparse argument, and one of {_FLAT}; take a new result")
        zeros = {at: np.zeros((1,) * x.ndim, x.dtype) for at, x in inputs.items()}
        prepared = request.prepare({at: _stand_in(zeros[at], x.shape) for at, x in inputs.items()}, ())
        task = prepared.task
        if task.library is not NUMPY:
            raise TypeError(f"a sparse result cannot hold a {task.library.name} array; convert it to NumPy")
        fits = len(task.domain) == first.ndim and all(n in (1, own) for n, own in zip(task.domain, first.shape))
        fits &= {*task.shapes} == {task.domain} and all(x.shape == first.shape for x in inputs.values())
        if task.whole_axes or task.formula.returns_reductions or not fits:
            raise ValueError("a sparse array can be neither reduced nor broadcast; pass x.toarray()")
        if request.outs and task.dtypes != (first.dtype.name,):
            raise TypeError(f"out is {first.dtype}, but the result is {', '.join(task.dtypes)}; take a new result")
        if request.outs and not first.data.flags.writeable:
            raise ValueError("out is read-only; pass a writable copy, or take a new result")
        return CheckedCall(prepared, lambda: _run(prepared, inputs, zeros, bool(request.outs)))


def _run(prepared: Prepared, inputs: dict[int, Any], zeros: dict[int, Any], in_place: bool) -> Any:
    task, first = prepared.task, next(iter(inputs.values()))
    if any(map(np.any, task.unpacked(registry.run(replace(task, arrays=prepared.arrays_with(zeros)))))):
        raise ValueError("the result is not 0 where the sparse array is, so it would be dense; pass x.toarray()")
    pattern, values = _stored(list(inputs.values()), copy=not in_place)
    stored, placed = dict(zip(inputs, values)), zip(prepared.positions(), prepared.traced.parts, task.arrays)
    arrays = [part_of(stored[at], part) if at in stored else _gathered(x, pattern) for (at, _), part, x in placed]
    results = task.unpacked(registry.run(replace(task, arrays=arrays, outs=(first.data,) if in_place else ())))
    if in_place:
        return first
    return task.packed([_like(first, pattern.copy() if at else pattern, data) for at, data in enumerate(results)])


def _stand_in(zero: Any, shape: tuple[int, ...]) -> Any:
    """NumPy refuses even a broadcast view whose size in bytes overflows, so one element stands for such an array."""
    return np.broadcast_to(zero, shape) if math.prod(shape) * zero.itemsize <= _LARGEST_SIZE else zero


def _stored(arrays: list[Any], copy: bool) -> tuple[Any, list[Any]]:
    """A flat array that has an entry wherever any of these has, and each one's values there."""
    flat = [x.asformat(x.format if x.format in _FLAT and len(arrays) == 1 else "coo", copy=copy) for x in arrays]
    for x in flat:
        x.sum_duplicates()
    if len(flat) == 1:
        return flat[0], [flat[0].data]
    shape = flat[0].shape
    coords, places = _distinct(np.hstack([x.coords for x in flat]), shape)
    values = [np.zeros(len(coords[0]), x.dtype) for x in flat]
    for x, own, spread in zip(flat, np.split(places, np.cumsum([x.nnz for x in flat])), values):
        spread[own] = x.data
    return type(flat[0])((values[0], coords), shape), values


def _distinct(coords: Any, shape: tuple[int, ...]) -> tuple[tuple[Any, ...], Any]:
    """The distinct columns of `coords` in order, and the place of each column among them."""
    if math.prod(shape) > _LARGEST_SIZE:  # a flat index, which sorts far faster, would overflow
        distinct, places = np.unique(coords, axis=1, return_inverse=True)
        return tuple(distinct), places.ravel()
    distinct, places = np.unique(np.ravel_multi_index(coords, shape), return_inverse=True)
    return np.unravel_index(distinct, shape), places


def _gathered(dense: Any, pattern: Any) -> Any:
    if dense.size == 1:
        return dense.reshape(())
    coords = pattern.tocoo(False).coords[-dense.ndim :]
    return dense[tuple(0 if length == 1 else along for length, along in zip(dense.shape, coords))]


def _like(original: Any, pattern: Any, data: Any) -> Any:
    if types.of(data.dtype).is_storage:
        raise TypeError(f"SciPy has no sparse {data.dtype}; pass dtype='float32'")
    pattern.data = data
    return pattern.tobsr(original.blocksize) if original.format == "bsr" else pattern.asformat(original.format)


ADAPTER = Sparse()
