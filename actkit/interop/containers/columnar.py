"""What Polars and Arrow share: immutable columns that each have memory of their own, and rows that have no labels."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from actkit.call.adapters import CheckedCall, Request
from actkit.call.prepare import Prepared
from actkit.interop.containers.tables import ALL, Block, Columns, Table, TableAdapter
from actkit.ir import types
from actkit.ir.node import Axes
from actkit.support.libraries import is_masked

Names = list[str] | None  # of an axis: the columns' names if it runs across a table
Chunks = Sequence[Any]  # of one column, as 1-D NumPy arrays that are masked where it has nulls


class Columnar(TableAdapter):
    """Each library is used through its own functions alone, so that neither needs the other."""

    @abstractmethod
    def names(self, x: Any) -> Names:
        """None for a lone column."""

    @abstractmethod
    def columns(self, table: Any) -> list[Any]: ...

    @abstractmethod
    def dtype(self, column: Any, name: str) -> np.dtype[Any]: ...

    @abstractmethod
    def chunk_lengths(self, column: Any) -> Sequence[int]: ...

    @abstractmethod
    def column_values(self, column: Any) -> Any: ...

    @abstractmethod
    def new_column(self, chunks: Chunks, inputs: Sequence[Any]) -> Any:
        """A lone column, of the class that suits the containers which the call was given."""

    @abstractmethod
    def new_table(self, names: Sequence[str], columns: Sequence[Chunks], inputs: Sequence[Any]) -> Any: ...

    @abstractmethod
    def new_scalar(self, value: Any) -> Any:
        """A 0-d array as what the library's own `sum` gives."""

    def data_and_mask(self, values: Any) -> tuple[Any, Any]:
        if values.dtype.name in types.OF_ML_DTYPES:
            raise TypeError(f"{self.library} has no {values.dtype}; pass dtype='float32'")
        has_nulls = is_masked(values) and values.mask.any()
        return np.ascontiguousarray(values), np.ascontiguousarray(values.mask) if has_nulls else None

    def wrap(self, x: Any, values: Any) -> Any:
        return self.new_column([values], [x])

    def prepare(self, request: Request) -> CheckedCall:
        if request.outs:
            raise TypeError(f"a call on {self.library} data, which is immutable, cannot write; take a new result")
        return super().prepare(request)

    def table(self, x: Any, name: str) -> Table:
        if (names := self.names(x)) is None:
            return Table(x, (len(x),), [self.dtype(x, name)], [x])
        columns = self.columns(x)
        dtypes = [self.dtype(column, f"the column {own!r} of {name}") for own, column in zip(names, columns)]
        return Table(x, (len(x), len(names)), dtypes, columns)

    def groups(self, tables: list[Table]) -> list[Columns]:
        if any(self.names(table.x) != self.names(tables[0].x) for table in tables[1:]):
            raise ValueError("the tables' columns differ; select the same ones, in the same order")
        return [slice(at, at + 1) for table in tables[:1] for at in range(table.shape[1])]

    def chunk_ends(self, table: Table, columns: Columns) -> set[int]:
        return {end for x in table.select(table.columns, columns) for end in accumulate(self.chunk_lengths(x))}

    def values(self, table: Table, columns: Columns, rows: slice) -> Any:
        parts = [self.column_values(x if rows is ALL else x[rows]) for x in table.select(table.columns, columns)]
        if len(parts) == 1:
            return parts[0] if table.ndim == 1 else parts[0][:, None]
        return (np.ma if any(map(is_masked, parts)) else np).stack(parts).T if parts else np.empty(table.shape)

    def labels(self, request: Request, placed: list[tuple[int, Table, Axes]], prepared: Prepared) -> list[list[Names]]:
        """A lone column lies where a 1-D array would: usually across a table."""
        task, found = prepared.task, dict[int, Names]()
        for _, table, axes in placed:
            for axis, names in zip(axes, (None, self.names(table.x))) if table.ndim == 2 else ():
                if found.setdefault(axis, names) != names:
                    raise ValueError("the kernel would pair a table's rows with its columns; pass keepdims=True")
        for at, table, axes in placed:
            # Polars itself would lay it down the rows. On any other table, the shapes tell the two meanings apart.
            is_ambiguous = table.ndim == 1 and any(other.shape == table.shape * 2 != (1, 1) for _, other, _ in placed)
            if request.arguments[at].operand and is_ambiguous and found.get(axes[0]):
                raise ValueError(
                    f"{request.arguments[at].name} could lie along either axis of the square table; "
                    "pass x.to_numpy() for its columns, or x.to_numpy()[:, None] for its rows"
                )
        every = []
        for shape, (axes, is_reduced) in zip(task.shapes, task.formula.results):
            own = [x if (x := found.get(axis)) is not None and len(x) == n else None for axis, n in zip(axes, shape)]
            if len(shape) == 2 and is_reduced and shape[1] == 1 and own[1] is None and found:
                own[1] = ["0"]  # what `keepdims` has left
            is_table = len(shape) == 2 and own[0] is None and own[1] is not None
            if not (is_table or len(shape) == 1 or (not shape and (is_reduced or task.formula.is_tuple))):
                raise ValueError(f"the columns do not cover the result's shape, {shape}; pass NumPy arrays instead")
            every.append(own)
        return every

    def results(self, request: Request, blocks: list[list[Block]], labels: list[list[Names]]) -> list[Any]:
        given = request.containers_of(self.library, holds_masks=True)
        order = sorted(given, key=lambda at: (self.names(given[at]) is None, not request.arguments[at].operand))
        return [self._assembled(own, axes, [given[at] for at in order]) for own, axes in zip(blocks, labels)]

    def _assembled(self, blocks: list[Block], axes: list[Names], inputs: list[Any]) -> Any:
        parts = [chunks for _, chunks in blocks]
        if not axes:
            return self.new_scalar(np.asarray(parts[0][0]))
        if (names := axes[-1]) is None:
            return self.new_column(parts[0], inputs)
        if not names:
            return inputs[0].slice(0, len(parts[0][0]) if len(axes) == 2 else 1)
        parts = [[*map(np.atleast_2d, chunks)] for chunks in parts]  # a value for each column is one row, as in Polars
        columns = [[chunk[:, at] for chunk in chunks] for chunks in parts for at in range(chunks[0].shape[1])]
        return self.new_table(names, columns, inputs)
