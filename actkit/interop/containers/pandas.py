"""pandas' Series and DataFrames. A frame's columns run in groups of one type."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from actkit.call.adapters import CheckedCall, NoView, Request
from actkit.call.prepare import Prepared
from actkit.interop.containers.tables import ALL, Block, Columns, Table, TableAdapter, by_type, column_order
from actkit.ir import types
from actkit.ir.node import Axes
from actkit.schedule import memory
from actkit.support.imports import late_import
from actkit.support.libraries import adapter_module, is_masked

pd = late_import("pandas")  # An import statement would make PyInstaller bundle it with every application.


class Pandas(TableAdapter):
    library, viewed_classes = "pandas", (pd.Series, pd.DataFrame)

    def describe(self, x: Any) -> Any:
        return blocks[0].values.dtype if (blocks := _blocks(x)) and type(blocks[0].values) is np.ndarray else None

    def view(self, x: Any) -> Any:
        blocks = _blocks(x)
        dtypes = {block.values.dtype if type(block.values) is np.ndarray else None for block in blocks}
        if len(dtypes) != 1 or (dtype := dtypes.pop()) is None or dtype.kind not in "biuf":
            raise NoView
        return blocks[0].values.T if len(blocks) == 1 else x.to_numpy()

    def writable_view(self, x: Any) -> Any:
        if len(blocks := _blocks(x)) != 1 or not hasattr(blocks[0], "refs") or blocks[0].refs.has_reference():
            raise NoView
        return self.view(x)

    def wrap(self, x: Any, values: Any) -> Any:
        if values.ndim == 1:
            return _with_attrs_of(x, pd.Series(values, x.index.view(), name=x.name, copy=False))
        return _with_attrs_of(x, pd.DataFrame(values, x.index.view(), x.columns.view(), copy=False))

    def prepare(self, request: Request) -> CheckedCall:
        arrays = [block.values for out in request.outs for block in _blocks(out)]
        if any(isinstance(array, np.ndarray) and not array.flags.writeable for array in arrays):
            raise ValueError("the data to write to is read-only; pass a copy, or take a new result")
        if len(set(map(id, request.outs))) < len(request.outs):
            raise ValueError(memory.OUTS_OVERLAP)
        return super().prepare(request)

    def table(self, x: Any, name: str) -> Table:
        dtypes = _dtypes(x)
        plain = {dtype: getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes}
        for dtype, own in plain.items():
            if not isinstance(own, np.dtype) or own.kind not in "biufcV":
                vectors = ". For a column of vectors, pass np.stack(x.to_numpy())" * (x.ndim == 1 and own == "O")
                raise TypeError(f"{name} holds {dtype} data; convert it to numbers, or use select_dtypes{vectors}")
        return Table(x, x.shape, [plain[dtype] for dtype in dtypes], x.ndim == 2)

    def groups(self, tables: list[Table]) -> list[Columns]:
        return by_type([_dtypes(table.x) for table in tables])

    def values(self, table: Table, columns: Columns, rows: slice) -> Any:
        x = table.x if table.ndim == 1 or columns is ALL else table.x.take(columns, axis=1)
        return _values(x, table.dtype(columns))

    def labels(self, request: Request, placed: list[tuple[int, Table, Axes]], prepared: Prepared) -> list[list[Any]]:
        """A Series lies where a 1-D array would: usually along the columns."""
        task, found = prepared.task, dict[int, Any]()
        inputs = [(request.arguments[at].name, table.x, axes) for at, table, axes in placed]
        outs = [("out", out, result.axes) for out, result in zip(request.outs, task.formula.results)]
        reduced = {axis for node in task.program.reductions for axis in node.axes}
        for name, x, axes in [*inputs, *outs]:
            for axis, labels in zip(axes, x.axes):
                is_kept_axis = name == "out" and axis in reduced and len(labels) == 1
                if not is_kept_axis and not labels.equals(found.setdefault(axis, labels)):
                    remedy = "align them first, or pass .to_numpy()"
                    raise ValueError(f"the labels of {name} differ from the others'; {remedy}")

        def along(axis: int, length: int, is_reduced: bool) -> Any:
            if axis in found and len(found[axis]) == length:
                return found[axis].view()  # an Index can be renamed in place, so each result needs its own
            return pd.RangeIndex(1) if is_reduced and length == 1 else None  # what `keepdims` has left

        every = []
        for shape, (axes, is_reduced) in zip(task.shapes, task.formula.results):
            every.append([along(axis, length, is_reduced) for axis, length in zip(axes, shape)])
            has_its_rank = len(shape) in (1, 2) or (not shape and (is_reduced or task.formula.is_tuple))
            if not has_its_rank or any(labels is None for labels in every[-1]):
                raise ValueError(f"the labels do not cover the result's shape, {shape}; pass .to_numpy() to drop them")
        return every

    def results(self, request: Request, blocks: list[list[Block]], labels: list[list[Any]]) -> Sequence[Any]:
        if request.outs:
            # pandas must do the writing, as it may share the memory of an out with other frames until then.
            with np.errstate(all="ignore"):
                for out, place, values in [each for pair in zip(request.outs, blocks) for each in _writes(*pair)]:
                    out.iloc[place] = values
            return request.outs
        inputs = request.containers_of(self.library, holds_masks=True)
        in_arrow: Any = np.zeros(1, bool)  # for each column, or for all at once, whether an input has it in Arrow
        for dtypes in map(_dtypes, inputs.values()):
            in_arrow = in_arrow | np.array([isinstance(dtype, pd.ArrowDtype) for dtype in dtypes], bool)
        results = [_assembled(own, axes, in_arrow) for own, axes in zip(blocks, labels)]
        for result in filter(np.ndim, results):
            _with_attrs_of(next(iter(inputs.values())), result)
            if result.ndim == 1:
                result.name = request.common_name(inputs)
        return results


def _blocks(x: Any) -> Any:
    """Only these private arrays tell quickly whether the columns have one type, are writable, or are shared.

    If pandas renames them, no container has a view, and pandas' own assignment raises for read-only data.
    """
    try:
        return x._mgr.blocks
    except AttributeError:
        return ()


def _with_attrs_of(x: Any, result: Any) -> Any:
    """pandas' own functions copy them deeply too, so that changing a list in them does not reach the input."""
    if x.attrs:
        result.attrs = deepcopy(x.attrs)
    return result


def _dtypes(x: Any) -> list[Any]:
    return [*x.dtypes.to_numpy()] if x.ndim == 2 else [x.dtype]


def _values(x: Any, dtype: np.dtype[Any]) -> Any:
    if all(isinstance(own, np.dtype) for own in _dtypes(x)):
        return x.to_numpy(dtype)
    if x.ndim == 2:  # a frame's own `to_numpy` and `isna` would take NaN for a missing value
        return np.ma.stack([_values(column, dtype) for _, column in x.items()]).T
    if isinstance(x.dtype, pd.ArrowDtype):
        return np.ma.asarray(adapter_module("pyarrow").ADAPTER.column_values(x.array.__arrow_array__()), dtype)
    return np.ma.MaskedArray(x.to_numpy(dtype, na_value=dtype.type(0)), x.isna().to_numpy())


def _assembled(blocks: list[Block], axes: list[Any], in_arrow: Any) -> Any:
    parts = [values for _, values in blocks]
    if not axes:
        return pd.NA if np.ma.is_masked(parts[0]) else np.asarray(parts[0])[()]
    order = column_order(blocks)
    if len(axes) == 1:
        values = parts[0] if len(parts) == 1 else (np.ma if any(map(is_masked, parts)) else np).concatenate(parts)
        return pd.Series(_column(values[order], in_arrow.any()), axes[0], copy=False)
    backed = in_arrow if len(in_arrow) == len(axes[1]) else np.full(len(axes[1]), in_arrow.any())
    frames = [
        pd.DataFrame(dict(enumerate(map(_column, part.T, backed[columns]))) if is_masked(part) else part, copy=False)
        for columns, part in blocks
    ]
    frame = frames[0] if len(frames) == 1 else pd.concat(frames, axis=1).take(order, axis=1)
    frame.index, frame.columns = axes
    return frame


def _column(values: Any, in_arrow: bool) -> Any:
    """`pd.array` and `astype` would make each NaN a missing value."""
    if in_arrow:
        return pd.arrays.ArrowExtensionArray(adapter_module("pyarrow").ADAPTER.new_column(values, ()))
    if not is_masked(values):
        return values
    if types.of(values.dtype).is_storage:
        remedy = "pass dtype='float32', or make the missing values NaN with x.astype('float32')"
        raise TypeError(f"pandas has no nullable {values.dtype}; {remedy}")
    nullable = {"f": pd.arrays.FloatingArray, "b": pd.arrays.BooleanArray}.get(
        values.dtype.kind, pd.arrays.IntegerArray
    )
    return nullable(np.ascontiguousarray(values.data), np.ascontiguousarray(np.ma.getmaskarray(values)))


def _writes(out: Any, blocks: list[Block]) -> Iterator[tuple[Any, Any, Any]]:
    """The out, each place in it, and the values for that place in its own type."""
    dtypes = _dtypes(out)
    for columns, part in blocks:
        if out.ndim == 1:
            yield out, columns, _converted(part, out.dtype)
        else:
            for at, values in zip(np.arange(len(dtypes))[columns].tolist(), part.T):
                yield out, (ALL, at), _converted(values, dtypes[at])


def _converted(values: Any, dtype: Any) -> Any:
    if not isinstance(dtype, np.dtype):
        return _column(np.ma.asarray(values, dtype.numpy_dtype), isinstance(dtype, pd.ArrowDtype))
    if np.ma.is_masked(values):
        raise TypeError("out cannot hold missing values; give it a nullable dtype, or take a new result")
    return np.asarray(values, dtype)


ADAPTER = Pandas()
