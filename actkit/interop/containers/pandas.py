"""pandas' Series and DataFrames. A frame's columns run in groups of one type."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from actkit.call.adapters import CheckedCall, NoView, Request, shared_name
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
        """It reads whole blocks, since pandas' own `take` costs far more than a small kernel."""
        x, dtype = table.x, table.dtype(columns)
        if x.ndim == 1 or (columns is ALL and all(isinstance(own, np.dtype) for own in _dtypes(x))):
            return _values(x.values, dtype) if x.ndim == 1 else x.to_numpy(dtype)
        wanted = dict.fromkeys(table.select(range(table.shape[1]), columns))
        blocks = [(block.mgr_locs.as_array.tolist(), block.values) for block in _blocks(x)]
        blocks = blocks or [([at], column.values) for at, (_, column) in enumerate(x.items())]
        blocks = [(held, array) for held, array in blocks if not wanted.keys().isdisjoint(held)]
        values = _joined([_values(array, dtype).reshape(len(held), table.shape[0]) for held, array in blocks])
        places = {at: place for place, at in enumerate(at for held, _ in blocks for at in held)}
        return (values if [*places] == [*wanted] else values[[places[at] for at in wanted]]).T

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
        name = request.common_name(inputs)
        return [_assembled(own, axes, [*inputs.values()], name) for own, axes in zip(blocks, labels)]

    def new_like(self, inputs: list[Any], blocks: list[Block]) -> Any:
        if not all(own.equals(other) for x in inputs[1:] for own, other in zip(inputs[0].axes, x.axes)):
            return NotImplemented
        return _assembled(blocks, [labels.view() for labels in inputs[0].axes], inputs, shared_name(inputs))


def _blocks(x: Any) -> Any:
    """Only these private arrays tell quickly whether the columns have one type, are writable, or are shared.

    If pandas renames them, columns are read one by one, and pandas' own assignment raises for read-only data.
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
    return [x.dtype] if x.ndim == 1 else [*(x._mgr.get_dtypes() if _blocks(x) else x.dtypes)]


def _values(array: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    if isinstance(array.dtype, pd.ArrowDtype):
        return np.ma.asarray(adapter_module("pyarrow").ADAPTER.column_values(array.__arrow_array__()), dtype)
    return np.ma.MaskedArray(array.to_numpy(dtype, na_value=dtype.type(0)), array.isna())


def _joined(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 else (np.ma if any(map(is_masked, parts)) else np).concatenate(parts)


def _assembled(blocks: list[Block], axes: list[Any], inputs: list[Any], name: Any) -> Any:
    if not axes:
        return pd.NA if np.ma.is_masked(blocks[0][1]) else np.asarray(blocks[0][1])[()]
    in_arrow: Any = np.zeros(1, bool)  # for each column, or for all at once, whether an input has it in Arrow
    for dtypes in map(_dtypes, inputs if any(is_masked(part) for _, part in blocks) else ()):
        in_arrow = in_arrow | np.array([isinstance(dtype, pd.ArrowDtype) for dtype in dtypes], bool)
    if len(axes) == 1:
        values = _column(_joined([part for _, part in blocks])[column_order(blocks)], in_arrow.any())
        return _with_attrs_of(inputs[0], pd.Series(values, axes[0], name=name, copy=False))
    every, arrays = np.arange(len(axes[1])), list[tuple[Any, Any]]()
    backed = in_arrow if len(in_arrow) == len(every) else np.full(len(every), in_arrow.any())
    for columns, part in blocks:
        if is_masked(part):
            arrays += zip(map(_column, part.T, backed[columns]), every[columns, None])
        else:
            arrays.append((part.T, every[columns]))
    return _with_attrs_of(inputs[0], _frame(arrays, *axes))


def _frame(arrays: list[tuple[Any, Any]], index: Any, columns: Any) -> Any:
    """From each block and its columns' positions. Before pandas 3, only a far slower way is public."""
    if not pd.__version__.startswith("2."):
        return late_import("pandas.api.internals").create_dataframe_from_blocks(arrays, index, columns)
    frame = pd.concat([pd.DataFrame(array.T, columns=held, copy=False) for array, held in arrays], axis=1, copy=False)
    frame.sort_index(axis=1, inplace=True)
    frame.index, frame.columns = index, columns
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
