"""Tasks on masked arrays: the kernel runs on their data, and the result takes the union of their masks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from actkit.backends.libraries import NUMPY, is_masked
from actkit.backends.task import Task

CANNOT_REDUCE = (
    "missing values would enter the kernel's reduction; drop them, or make them NaN and leave those out with "
    "skipna=True or the likes of np.nanmean. For NaN, pass x.astype(float) from pandas, or from floats "
    "x.filled(np.nan), x.fill_null(np.nan) or dask.array.ma.filled(x, np.nan)"
)


def run(task: Task, run_plain: Callable[[Task], Any]) -> Any:
    masked = [array for array in task.arrays if is_masked(array)]
    if task.library is not NUMPY:
        raise TypeError(f"a {task.library.name} array cannot hold a masked array's mask; pass x.filled(...)")
    if masked and not all(map(is_masked, task.outs)):
        raise TypeError("out cannot hold the mask of missing values; pass one that can, or take a new result")
    if any(np.ma.getmask(out).ndim and not out.mask.flags.writeable for out in task.outs):
        raise ValueError("the mask of out is read-only; pass a writable copy, or take a new result")
    masks = [array.mask for array in masked if array.mask is not np.ma.nomask]
    reduces = task.program.reductions or task.formula.returns_reductions
    if reduces and any(mask.any() for mask in masks):
        raise ValueError(CANNOT_REDUCE)
    union: Any = np.zeros(task.domain, bool) if masks else np.ma.nomask
    for mask in [] if reduces else masks:
        union |= mask

    result = run_plain(replace(task, arrays=[*map(np.asarray, task.arrays)], outs=(*map(np.asarray, task.outs),)))
    unions = [np.ma.nomask if each.is_reduced else union for each in task.formula.results]
    for out, mask in zip(task.outs, unions):
        if is_masked(out):
            out.mask = mask
    if task.outs:
        return task.packed(task.outs)
    # NumPy works out a default fill value when that is first read, and fails to for bfloat16.
    fills = {array.dtype: array._fill_value for array in masked[::-1]}
    return task.packed(
        [
            np.ma.MaskedArray(data, mask.copy() if at else mask, fill_value=fills.get(data.dtype))
            for at, (data, mask) in enumerate(zip(task.unpacked(result), unions))
        ]
    )
