"""Tasks on masked arrays: the kernel runs on their data, and a result takes the union of its inputs' masks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from actkit.backends.task import Task
from actkit.ir import types
from actkit.support.libraries import NUMPY, is_masked

CANNOT_REDUCE = (
    "missing values would enter the kernel's reduction; drop them, or pass skipna=True to a built-in. Within another "
    "kernel, with vjp and on Dask, make them NaN first, which np.nanmean and the like skip too: pass x.astype(float) "
    "from pandas, or from floats x.filled(np.nan), x.fill_null(np.nan) or dask.array.ma.filled(x, np.nan)"
)


def run(task: Task, run_plain: Callable[[Task], Any]) -> Any:
    masked = [array for array in task.arrays if is_masked(array)]
    if task.library is not NUMPY:
        raise TypeError(f"a {task.library.name} array cannot hold a masked array's mask; pass x.filled(...)")
    if masked and not all(map(is_masked, task.outs)):
        raise TypeError("out cannot hold the mask of missing values; pass one that can, or take a new result")
    if any(np.ma.getmask(out).ndim and not out.mask.flags.writeable for out in task.outs):
        raise ValueError("the mask of out is read-only; pass a writable copy, or take a new result")
    arrays, reduces = [*map(np.asarray, task.arrays)], bool(task.program.reductions or task.formula.returns_reductions)
    is_clear = reduces and not any(map(np.ma.is_masked, masked))
    unions = [_union(task, at, is_clear) for at in range(len(task.shapes))]
    if reduces and not is_clear and not task.skips_missing:
        raise ValueError(CANNOT_REDUCE)
    if task.skips_missing and np.ma.is_masked(x := task.arrays[0]):
        # The formula skips NaN. Only `minmax` has integers here, which a copy of the row's greatest does not change.
        axes, type = task.whole_axes, types.of(x.dtype)
        filled = np.where(x.mask, np.array(np.nan if type.is_float else type.range[0], x.dtype), x.data)
        arrays[0] = filled if type.is_float else np.where(x.mask, filled.max(axes, keepdims=True), filled)
        if task.formula.returns_reductions:
            unions = [x.mask.all(axes).reshape(shape) for shape in task.shapes]

    result = run_plain(replace(task, arrays=arrays, outs=(*map(np.asarray, task.outs),)))
    for out, mask in zip(task.outs, unions):
        if np.ma.getmask(out).ndim and not out.hardmask:
            out.mask[...] = mask  # the setter would copy it an element at a time
        elif is_masked(out):
            out.mask = mask
    if task.outs:
        return task.packed(task.outs)
    # NumPy works out a default fill value when that is first read, and fails to for bfloat16.
    fills = {array.dtype: array._fill_value for array in masked[::-1]}
    is_hard = bool(masked) and masked[0].hardmask
    return task.packed(
        [
            np.ma.MaskedArray(data, mask, fill_value=fills.get(data.dtype), hard_mask=is_hard)
            for data, mask in zip(task.unpacked(result), unions)
        ]
    )


def _union(task: Task, result: int, is_clear: bool) -> Any:
    """`is_clear` says that nothing is masked, so the masks need not have the result's shape."""
    formula = task.formula
    arrays = [task.arrays[at] for at in formula.arrays_of(result)] if formula.shapes_may_differ else task.arrays
    masks = [mask for mask in map(np.ma.getmask, filter(is_masked, arrays)) if mask is not np.ma.nomask]
    if not masks or formula.results[result].is_reduced:
        return np.ma.nomask
    union = np.zeros(task.shapes[result], bool)
    for mask in [] if is_clear else masks:
        union |= mask
    return union
