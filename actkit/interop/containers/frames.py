"""pandas' Series and DataFrames. A frame's columns run in groups of one type, and missing values as masks."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.call.columns import ARROW
from actkit.call.prepare import Prepared
from actkit.call.single import with_attrs_of
from actkit.interop.containers.request import ContainerCall, Request, mixes_columns
from actkit.ir import types
from actkit.schedule import memory
from actkit.support.libraries import NUMPY, container_of, is_masked

Columns = list[int] | slice


def prepare_call(request: Request) -> ContainerCall:
    inputs = request.select(lambda value: container_of(value) == "pandas")
    if not all(map(_writable, request.outs)):
        raise ValueError("the data to write to is read-only; pass a copy, or take a new result")
    if len(set(map(id, request.outs))) < len(request.outs):
        raise ValueError(memory.OUTS_OVERLAP)
    groups: dict[Any, list[int]] = {}
    for column, dtypes in enumerate(zip(*(x.dtypes for x in (*inputs.values(), *request.outs) if x.ndim == 2))):
        groups.setdefault(dtypes, []).append(column)
    selections: list[Columns] = [*groups.values()] if len(groups) > 1 else [slice(None)]

    def prepare(read: Columns, written: Columns) -> Prepared:
        stand_ins = {at: np.asarray(x) for at, x in request.select(is_masked).items()}
        stand_ins |= {at: _stand_in(x, read, request.arguments[at].name) for at, x in inputs.items()}
        for at in (at for at, x in inputs.items() if request.checks_read(at, x.shape)):
            stand_ins[at][...] = 1  # which passes every check
            place = read if inputs[at].ndim == 2 else slice(None)
            stand_ins[at][..., place] = np.ma.filled(_values(inputs[at], read), 1)
        return request.prepare(stand_ins, [_stand_in(out, written, "out") for out in request.outs])

    first = prepare(selections[0], selections[0])
    if first.task.library is not NUMPY:
        raise TypeError(f"a result of pandas cannot hold a {first.task.library.name} array; convert it to NumPy")
    if first.variant.guards is None and request.outs and len(groups) > 1:  # each type would get its own draw
        raise TypeError("a formula that runs on every call cannot write to columns of several types; take a new result")
    axes = _labels(request, inputs, first)
    across, reduces = mixes_columns(first, inputs), not first.task.formula.fills_domain
    if across and (reduces or not request.outs):
        selections = [slice(None)]

    def compute(columns: Columns) -> list[Any]:
        read = slice(None) if across else columns
        prepared = first if len(groups) < 2 else prepare(read, columns)
        own = {at: _values(x, read) for at, x in inputs.items() if x.ndim == 2}
        others = request.select(is_masked) | {at: _values(x, read) for at, x in inputs.items() if x.ndim == 1}
        task, arrays = prepared.task, prepared.arrays_with(own | others)
        if isinstance(read, list):
            keep = [*own.values()]
            arrays = [x if x.shape[-1:] in ((), (1,)) or any(x is y for y in keep) else x[..., read] for x in arrays]
        part = replace(task, arrays=arrays, outs=())
        results = task.unpacked(registry.run(part))
        if any(np.ma.is_masked(x) and not _nullable(out, columns) for x, out in zip(results, request.outs)):
            raise TypeError("out cannot hold missing values; give it a nullable dtype, or take a new result")
        return [result[..., columns] if across and not reduces else result for result in results]

    def run() -> Any:
        in_arrow = _in_arrow([*inputs.values()])
        computed = zip(*map(compute, selections))
        results = [_assembled(parts, selections, own, in_arrow) for parts, own in zip(computed, axes)]
        for out, result in zip(request.outs, results):
            with np.errstate(all="ignore"):
                _assign(out, result)
        if request.outs:
            return first.task.packed(request.outs)
        for result in filter(np.ndim, results):
            with_attrs_of(next(iter(inputs.values())), result)
            if result.ndim == 1:
                result.name = request.common_name(inputs)
        return first.task.packed(results)

    return ContainerCall(first, run)


def _writable(x: Any) -> bool:
    """pandas' public views are all read-only, so only its blocks can tell."""
    try:
        return all(block.values.flags.writeable for block in x._mgr.blocks if isinstance(block.values, np.ndarray))
    except AttributeError:  # with other private names, pandas' own assignment raises for read-only data
        return True


def _dtypes(x: Any, columns: Columns) -> set[Any]:
    return set(x.dtypes.iloc[columns]) if x.ndim == 2 else {x.dtype}


def _nullable(x: Any, columns: Columns) -> bool:
    return any(not isinstance(dtype, np.dtype) for dtype in _dtypes(x, columns))


def _is_arrow(dtype: Any) -> bool:
    return isinstance(dtype, sys.modules["pandas"].ArrowDtype)


def _in_arrow(inputs: list[Any]) -> Any:
    """For each column, or for all at once, whether an input has it backed by Arrow."""
    found: Any = np.zeros(1, bool)
    for x in inputs if "pyarrow" in sys.modules else ():
        if any(map(_is_arrow, _dtypes(x, slice(None)))):
            found = found | ([*map(_is_arrow, x.dtypes)] if x.ndim == 2 else True)
    return found


def _numpy_dtype(x: Any, columns: Columns, name: str = "") -> Any:
    dtypes = {dtype: getattr(dtype, "numpy_dtype", dtype) for dtype in _dtypes(x, columns)}
    for dtype, plain in dtypes.items():
        if not isinstance(plain, np.dtype) or plain.kind not in "biufV":
            raise TypeError(f"{name or 'a column'} holds {dtype} data; convert it to numbers, or use select_dtypes")
    return np.result_type(*dtypes.values() or [float])


def _stand_in(x: Any, columns: Columns, name: str) -> Any:
    return np.empty(x.shape, _numpy_dtype(x, columns, name))  # never touched, so it takes no memory


def _values(x: Any, columns: Columns) -> Any:
    dtype, part = _numpy_dtype(x, columns), x.iloc[:, columns] if x.ndim == 2 else x
    if not _nullable(x, columns):
        return part.to_numpy(dtype)
    if x.ndim == 1 and _is_arrow(x.dtype):
        return np.ma.asarray(ARROW.values(x.array.__arrow_array__()))
    if x.ndim == 1:
        return np.ma.MaskedArray(x.to_numpy(dtype, na_value=dtype.type(0)), x.isna().to_numpy())
    # A frame's own `to_numpy` and `isna` would take NaN for a missing value.
    return np.ma.stack([_values(column, columns).astype(dtype, copy=False) for _, column in part.items()]).T


def _labels(request: Request, inputs: Mapping[int, Any], prepared: Prepared) -> list[list[Any]]:
    """Those of each result's axes. A Series lies where a 1-D array would: usually along the columns."""
    task, found = prepared.task, dict[int, Any]()
    placed = [(request.arguments[at].name, inputs[at], axes) for at, axes in prepared.positions() if at in inputs]
    outs = [("out", out, result.axes) for out, result in zip(request.outs, task.formula.results)]
    reduced = {axis for node in task.program.reductions for axis in node.axes}
    for name, x, axes in [*placed, *outs]:
        for axis, labels in zip(axes, x.axes):
            is_kept_axis = name == "out" and axis in reduced and len(labels) == 1
            if not is_kept_axis and not labels.equals(found.setdefault(axis, labels)):
                raise ValueError(f"the labels of {name} differ from the others'; align them first, or pass .to_numpy()")

    def along(axis: int, length: int, is_reduced: bool) -> Any:
        if axis in found and len(found[axis]) == length:
            return found[axis]
        return sys.modules["pandas"].RangeIndex(1) if is_reduced and length == 1 else None  # what `keepdims` has left

    every = []
    for shape, (axes, is_reduced) in zip(task.shapes, task.formula.results):
        every.append([along(axis, length, is_reduced) for axis, length in zip(axes, shape)])
        if (
            any(labels is None for labels in every[-1])
            or len(shape) > 2
            or not (shape or is_reduced or task.formula.is_tuple)
        ):
            raise ValueError(f"the labels do not cover the result's shape, {shape}; pass .to_numpy() to drop them")
    return every


def _assembled(parts: tuple[Any, ...], selections: list[Columns], axes: list[Any], in_arrow: Any) -> Any:
    pd = sys.modules["pandas"]
    axes = [labels.view() for labels in axes]  # an Index can be renamed in place, so each result needs its own
    order = np.argsort(np.hstack(selections)) if len(parts) > 1 else None  # type: ignore[arg-type]
    if not axes:
        return np.asarray(parts[0])[()]
    if len(axes) == 1 and len(parts) == 1:
        return pd.Series(_column(parts[0], in_arrow.any()), axes[0], copy=False)
    if len(axes) == 1:  # a value for each column
        values = (np.ma if any(map(is_masked, parts)) else np).concatenate(parts)
        return pd.Series(_column(values[order], in_arrow.any()), axes[0], copy=False)
    backed = in_arrow if len(in_arrow) == len(axes[1]) else np.full(len(axes[1]), in_arrow.any())
    frames = [
        pd.DataFrame(dict(enumerate(map(_column, part.T, backed[columns]))) if is_masked(part) else part, copy=False)
        for part, columns in zip(parts, selections)
    ]
    frame = frames[0] if len(frames) == 1 else pd.concat(frames, axis=1).iloc[:, order]
    frame.index, frame.columns = axes
    return frame


def _column(values: Any, in_arrow: bool = False) -> Any:
    if in_arrow:
        return sys.modules["pandas"].arrays.ArrowExtensionArray(ARROW.array(values))
    if not is_masked(values):
        return values
    if values.dtype.name in types.HALVES:
        remedy = "pass dtype='float32', or make the missing values NaN with x.astype('float32')"
        raise TypeError(f"pandas has no nullable {values.dtype}; {remedy}")
    # `pd.array` would make each NaN a missing value.
    arrays = sys.modules["pandas"].arrays
    nullable = {"f": arrays.FloatingArray, "b": arrays.BooleanArray}.get(values.dtype.kind, arrays.IntegerArray)
    return nullable(np.ascontiguousarray(values.data), np.ascontiguousarray(np.ma.getmaskarray(values)))


def _assign(out: Any, result: Any) -> None:
    """Through pandas, which may share the memory of `out` with other frames until it is written."""
    if out.ndim == 1:
        out.iloc[:] = _converted(result, out.dtype)
    for at, dtype in enumerate(out.dtypes if out.ndim == 2 else ()):
        out.iloc[:, at] = _converted(result.iloc[:, at], dtype)


def _converted(column: Any, dtype: Any) -> Any:
    """`astype` from a plain type to a nullable one would make each NaN a missing value."""
    if _is_arrow(dtype) or (_is_arrow(column.dtype) and not isinstance(dtype, np.dtype)):
        return _column(_values(column, slice(None)).astype(dtype.numpy_dtype), _is_arrow(dtype))
    if dtype.kind == "f" and not isinstance(dtype, np.dtype) and isinstance(column.dtype, np.dtype):
        return _column(np.ma.MaskedArray(column.to_numpy(np.float64))).astype(dtype)
    return column.astype(dtype).array
