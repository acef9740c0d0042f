"""What Polars and Arrow share: immutable columns that each have memory of their own, and rows that have no labels.

A lone column of fixed-size lists, such as embeddings, acts as an array with one more axis. Its null rows are not
masked. They go to the results as pandas' labels would, so the kernel may reduce within rows, and no data is copied.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from actkit.backends import overflow
from actkit.call.adapters import CheckedCall, Request
from actkit.call.prepare import Prepared
from actkit.interop.containers.tables import (
    ALL,
    SHORTEST_RUN,
    Block,
    Columns,
    Table,
    TableAdapter,
    by_type,
    column_order,
    with_null_rows,
)
from actkit.ir import types
from actkit.ir.node import Axes
from actkit.ir.program import Shape
from actkit.support.libraries import is_masked

Names = list[str] | None  # of an axis: the columns' names if it runs across a table


class Labels(NamedTuple):
    """What a result takes over from the inputs."""

    axes: list[Names]
    null_rows: Any


class Columnar(TableAdapter):
    """Each library is used through its own functions alone, so that neither needs the other."""

    @abstractmethod
    def names(self, x: Any) -> Names:
        """None for a lone column."""

    @abstractmethod
    def columns(self, table: Any) -> list[Any]: ...

    @abstractmethod
    def dtype(self, column: Any, name: str) -> np.dtype[Any]:
        """That of its numbers, however deep in fixed-size lists."""

    @abstractmethod
    def row_shape(self, column: Any) -> Shape:
        """The sizes of its fixed-size lists, from the outermost on. It is () for a column of numbers."""

    @abstractmethod
    def items(self, column: Any) -> Any:
        """The items of all its lists, end to end as one column. Those of null lists are there too."""

    @abstractmethod
    def nulls(self, column: Any) -> Any:
        """A new bool array; or None if it has no nulls."""

    @abstractmethod
    def chunk_lengths(self, column: Any) -> Sequence[int]: ...

    @abstractmethod
    def numbers(self, column: Any) -> Any:
        """A column of numbers as an array, with any value in place of a null."""

    @abstractmethod
    def new_column(self, values: Any, inputs: Sequence[Any], null_rows: Any = None) -> Any:
        """A lone column, of the class that suits the call's containers. It has nulls where the values are masked."""

    @abstractmethod
    def new_table(self, names: Sequence[str], columns: Sequence[Any], inputs: Sequence[Any]) -> Any: ...

    @abstractmethod
    def new_scalar(self, value: Any) -> Any:
        """A 0-d array as what the library's own `sum` gives."""

    def column_values(self, column: Any) -> Any:
        """An array that is masked at the null numbers, except for those in null rows."""
        nulls = self.nulls(column)
        if not (row_shape := self.row_shape(column)):
            return self.numbers(column) if nulls is None else np.ma.MaskedArray(self.numbers(column), nulls)
        values = self.column_values(items := self.items(column))
        if row_shape[1:]:
            values = with_null_rows(values, self.nulls(items))
        values = values.reshape(len(column), *row_shape)
        if nulls is not None and is_masked(values):
            values.mask[nulls] = False
        return values if not is_masked(values) or values.mask.any() else values.data

    def data_and_mask(self, values: Any) -> tuple[Any, Any]:
        """Both are flat and contiguous."""
        if types.name_of(values.dtype) in types.OF_ML_DTYPES:
            raise TypeError(f"{self.library} has no {values.dtype}; pass dtype='float32'")
        return np.asarray(values).ravel(), values.mask.ravel() if is_masked(values) and values.mask.any() else None

    def can_reduce(self, x: Any, axes: Axes) -> bool:
        """The view of a column of lists shows its null rows as numbers, so the rows must stay apart."""
        return self.names(x) is not None or not (rank := len(self.row_shape(x))) or -1 - rank not in axes

    def wrap(self, x: Any, values: Any) -> Any:
        if (names := self.names(x)) is None:
            return self.new_column(values, [x], self.nulls(x) if values.ndim > 1 else None)
        return self.new_table(names, values.T, [x])

    def prepare(self, request: Request) -> CheckedCall:
        if request.outs:
            raise TypeError(f"a call on {self.library} data, which is immutable, cannot write; take a new result")
        return super().prepare(request)

    def table(self, x: Any, name: str) -> Table:
        if (names := self.names(x)) is None:
            shape = len(x), *self.row_shape(x)
            return Table(x, shape, [self.dtype(x, name)], False, [x], self.nulls(x) if shape[1:] else None)
        columns = self.columns(x)
        if (own := next((own for own, column in zip(names, columns) if self.row_shape(column)), None)) is not None:
            raise TypeError(f"the column {own!r} of {name} holds lists; pass x[{own!r}] by itself, or select others")
        dtypes = [self.dtype(column, f"the column {own!r} of {name}") for own, column in zip(names, columns)]
        return Table(x, (len(x), len(names)), dtypes, True, columns)

    def groups(self, tables: list[Table]) -> list[Columns]:
        if any(self.names(table.x) != self.names(tables[0].x) for table in tables[1:]):
            raise ValueError("the tables' columns differ; select the same ones, in the same order")
        if all(table.shape[0] < SHORTEST_RUN for table in tables):
            return by_type([table.dtypes for table in tables])
        return [slice(at, at + 1) for at in range(tables[0].shape[1])]

    def chunk_ends(self, table: Table, columns: Columns) -> set[int]:
        return {end for x in table.select(table.columns, columns) for end in accumulate(self.chunk_lengths(x))}

    def values(self, table: Table, columns: Columns, rows: slice) -> Any:
        parts = [self.column_values(x if rows is ALL else x[rows]) for x in table.select(table.columns, columns)]
        if len(parts) == 1:
            values = parts[0][:, None] if table.has_columns else parts[0]
        else:
            values = (np.ma if any(map(is_masked, parts)) else np).stack(parts).T if parts else np.empty(table.shape)
        return values.astype(table.dtype(columns), copy=False)

    def _computed(
        self, prepared: Prepared, inputs: Mapping[int, Table], masked: Mapping[int, Any], columns: Columns
    ) -> Sequence[Any]:
        """The numbers under a null row may be any, so only the other rows are checked for overflow."""
        if not (task := prepared.task).may_overflow:
            return super()._computed(prepared, inputs, masked, columns)
        results = super()._computed(prepared._replace(task=replace(task, may_overflow=())), inputs, masked, columns)
        placed = [(at, inputs[at], axes) for at, axes in prepared.positions() if at in inputs]
        for at in task.may_overflow:
            rows = _null_rows(placed, prepared, at)
            overflow.check_values(task.name, np.ma.compressed(with_null_rows(results[at], rows)))
        return results

    def labels(self, request: Request, placed: list[tuple[int, Table, Axes]], prepared: Prepared) -> list[Labels]:
        """A lone column lies where a 1-D array would: usually across a table."""
        task, found = prepared.task, dict[int, Names]()
        for _, table, axes in placed:
            for axis, names in zip(axes, (None, self.names(table.x))) if table.has_columns else ():
                if found.setdefault(axis, names) != names:
                    raise ValueError("the kernel would pair a table's rows with its columns; pass keepdims=True")
        has_lists = any(table.ndim > 1 and not table.has_columns for _, table, _ in placed)
        for at, table, axes in placed:
            # Polars itself would lay it down the rows. On any other table, the shapes tell the two meanings apart.
            is_ambiguous = table.ndim == 1 and any(other.shape == table.shape * 2 != (1, 1) for _, other, _ in placed)
            if request.arguments[at].operand and is_ambiguous and (found.get(axes[0]) or (has_lists and axes == (-1,))):
                raise ValueError(
                    f"{request.arguments[at].name} could lie along either axis of the square data; "
                    "pass x.to_numpy() for its columns, or x.to_numpy()[:, None] for its rows"
                )
        every = []
        for number, (shape, (axes, is_reduced)) in enumerate(zip(task.shapes, task.formula.results)):
            own = [x if (x := found.get(axis)) is not None and len(x) == n else None for axis, n in zip(axes, shape)]
            if len(shape) == 2 and is_reduced and shape[1] == 1 and own[1] is None and found:
                own[1] = ["0"]  # what `keepdims` has left
            is_table = len(shape) == 2 and own[0] is None and own[1] is not None
            is_column = len(shape) == 1 or (has_lists and shape and not any(own))
            if not (is_table or is_column or (not shape and (is_reduced or task.formula.is_tuple))):
                raise ValueError(f"the columns do not cover the result's shape, {shape}; pass NumPy arrays instead")
            every.append(Labels(own, _null_rows(placed, prepared, number)))
        return every

    def results(self, request: Request, blocks: list[list[Block]], labels: list[Labels]) -> list[Any]:
        given = request.containers_of(self.library, holds_masks=True)
        order = sorted(given, key=lambda at: (self.names(given[at]) is None, not request.arguments[at].operand))
        return [self._assembled(own, *each, [given[at] for at in order]) for own, each in zip(blocks, labels)]

    def new_like(self, inputs: list[Any], blocks: list[Block]) -> Any:
        return self._assembled(blocks, [None, self.names(inputs[0])], None, inputs)

    def _assembled(self, blocks: list[Block], axes: list[Names], null_rows: Any, inputs: list[Any]) -> Any:
        first = blocks[0][1]
        if not axes:
            return self.new_scalar(first)
        if (names := axes[-1]) is None:
            return self.new_column(first, inputs, null_rows)
        if not names:
            return inputs[0].slice(0, len(first) if len(axes) == 2 else 1)
        # A value for each column is one row, as in Polars.
        columns = [column for _, values in blocks for column in with_null_rows(np.atleast_2d(values), null_rows).T]
        return self.new_table(names, [columns[at] for at in np.arange(len(names))[column_order(blocks)]], inputs)


def _null_rows(placed: list[tuple[int, Table, Axes]], prepared: Prepared, result: int) -> Any:
    """The union of those of the inputs that a result is computed from, and whose rows it has; or None."""
    formula, height = prepared.task.formula, prepared.task.shapes[result][:1]
    found = [(at, table.null_rows, axes) for at, table, axes in placed if table.null_rows is not None]
    if found and not formula.fills_domain:
        read = [prepared.positions()[place] for place in formula.arrays_of(result)]
        found = [(at, rows, axes) for at, rows, axes in found if (at, axes) in read]
    first = formula.results[result].axes[:1]
    every = [rows for _, rows, axes in found if axes[:1] == first and rows.shape in (height, (1,))]
    return reduce(np.logical_or, every, np.zeros(height, bool)) if every else None
