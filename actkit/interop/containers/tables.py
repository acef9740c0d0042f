"""How a kernel runs on the tables and columns of pandas, Polars and Arrow.

Each column follows the type rules by itself. So the kernel runs on one group of columns at a time, unless it mixes
them; then it runs on all of them, in their common type. An element-wise kernel also runs on one chunk of rows at a
time, so that no chunks need joining. Missing values run as masks. The call is checked for each group before any runs.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from actkit.backends import registry
from actkit.call.adapters import Adapter, CheckedCall, Request
from actkit.call.prepare import Prepared
from actkit.ir.node import Axes
from actkit.ir.program import Shape, length_at
from actkit.support.libraries import NUMPY, is_masked

# Running a chunk by itself costs about as much as copying this many elements, so shorter ones are joined first.
_SHORTEST_MEAN_CHUNK = 1 << 15
ALL = slice(None)

Columns = slice | list[int]  # It selects among the columns of a table, and is ignored for a lone column.
Block = tuple[Columns, Sequence[Any]]  # some columns of a result, and their values as an array for each chunk of rows


class Table(NamedTuple):
    """An argument that is a table, or a lone column."""

    x: Any
    shape: Shape
    dtypes: list[np.dtype[Any]]  # of each column
    columns: Sequence[Any] = ()  # the library's own, if the adapter reads them one by one

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def select(self, of_each_column: Sequence[Any], columns: Columns) -> Sequence[Any]:
        if self.ndim == 1:
            return of_each_column
        return of_each_column[columns] if isinstance(columns, slice) else [of_each_column[at] for at in columns]

    def dtype(self, columns: Columns) -> np.dtype[Any]:
        return np.result_type(*set(self.select(self.dtypes, columns)) or [float])


class TableAdapter(Adapter):
    library: str

    @abstractmethod
    def table(self, x: Any, name: str) -> Table:
        """It raises for a column that does not hold real numbers."""

    @abstractmethod
    def groups(self, tables: list[Table]) -> list[Columns]:
        """The selections of columns that can run together, as one array from each of these tables."""

    @abstractmethod
    def values(self, table: Table, columns: Columns, rows: slice) -> Any:
        """An array that is masked if values may be missing. It is a view where the columns' memory allows."""

    def chunk_ends(self, table: Table, columns: Columns) -> set[int]:
        return set()

    @abstractmethod
    def labels(self, request: Request, placed: list[tuple[int, Table, Axes]], prepared: Prepared) -> list[list[Any]]:
        """Those of each result's axes. `placed` has each input's position, and where its axes lie in the graph."""

    @abstractmethod
    def results(self, request: Request, blocks: list[list[Block]], labels: list[list[Any]]) -> Sequence[Any]:
        """Make a container of each result, or write it to its out."""

    def prepare(self, request: Request) -> CheckedCall:
        given, masked = request.containers_of(self.library, holds_masks=True), request.select(is_masked)
        inputs = {at: self.table(x, request.arguments[at].name) for at, x in given.items()}
        outs = [self.table(out, "out") for out in request.outs]
        tables = [table for table in (*inputs.values(), *outs) if table.ndim == 2]
        groups = self.groups(tables)
        read_by_checks = {at for at, table in inputs.items() if request.checks_read(at, table.shape)}
        checked: dict[Any, Prepared] = {}

        def check(columns: Columns, out_types: Sequence[Any]) -> Prepared:
            key = *(table.dtype(columns) for table in inputs.values()), *out_types
            key += tuple(repr(columns) for at in read_by_checks if inputs[at].ndim == 2)
            if key not in checked:
                stand_ins = {at: self._stand_in(table, columns, at in read_by_checks) for at, table in inputs.items()}
                stand_ins |= {at: np.asarray(x) for at, x in masked.items()}
                empty = [np.empty(out.shape, dtype) for out, dtype in zip(outs, out_types)]  # never touched
                checked[key] = request.prepare(stand_ins, empty)
            return checked[key]

        one = groups[0] if len(groups) > 1 else ALL
        first = check(one, [out.dtype(one) for out in outs])
        task = first.task
        if task.library is not NUMPY:
            raise TypeError(f"a result of {self.library} cannot hold a {task.library.name} array; convert it to NumPy")
        if first.variant.guards is None and outs and len(groups) > 1:  # each type would get its own random numbers
            remedy = "take a new result"
            raise TypeError(f"a formula that runs on every call cannot write to columns of several types; {remedy}")
        placed = [(at, inputs[at], axes) for at, axes in first.positions() if at in inputs]
        labels = self.labels(request, placed, first)

        # Each step reads some columns, and gives some columns of the results.
        steps: list[tuple[Columns, Columns]] = [(ALL, ALL)]
        if len(groups) > 1 and not _mixes_columns(first, placed, tables[0].shape[1]):
            steps = [(columns, columns) for columns in groups]
        elif len(groups) > 1 and outs and task.formula.fills_domain:  # so that each column is rounded only once
            steps = [(ALL, columns) for columns in groups]
        elif outs:
            for out_types in product(*(set(out.dtypes) for out in outs)):  # each column must hold its result
                check(ALL, out_types)
        calls = [check(read, [out.dtype(written) for out in outs]) for read, written in steps]

        def run() -> Any:
            blocks: list[list[Block]] = [[] for _ in task.shapes]
            for prepared, (read, written) in zip(calls, steps):
                for own, chunks in zip(blocks, self._computed(prepared, inputs, masked, read)):
                    own.append((written, chunks if read is written else [chunk[..., written] for chunk in chunks]))
            return task.packed(self.results(request, blocks, labels))

        return CheckedCall(calls[0], run)

    def _stand_in(self, table: Table, columns: Columns, is_read: bool) -> Any:
        """An array of the whole shape. If the checks read it, it holds these columns, and elsewhere 1, which passes."""
        dtype = table.dtype(columns)
        if not is_read:  # one element, broadcast; `np.broadcast_to` is ten times slower
            return np.ndarray(table.shape, dtype, bytes(dtype.itemsize), strides=(0,) * table.ndim)
        filled = np.ones(table.shape, dtype)
        filled[..., columns if table.ndim == 2 else ALL] = np.ma.filled(self.values(table, columns, ALL), 1)
        return filled

    def _computed(
        self, prepared: Prepared, inputs: Mapping[int, Table], masked: Mapping[int, Any], columns: Columns
    ) -> list[Sequence[Any]]:
        """Each result for these columns, as an array for each chunk of rows."""
        task, rank = prepared.task, max((table.ndim for table in inputs.values()), default=0)
        tall = {at for at, table in inputs.items() if table.ndim == rank and table.shape[:1] == task.domain[:1]}
        ends = sorted({0}.union(*(self.chunk_ends(inputs[at], columns) for at in tall)))
        is_cut = task.formula.is_elementwise and len(ends) > 2 and ends[-1] >= _SHORTEST_MEAN_CHUNK * (len(ends) - 1)
        is_cut &= all(shape[:1] == task.domain[:1] for shape in task.shapes)
        chunks = []
        for rows in [slice(*each) for each in pairwise(ends)] if is_cut else [ALL]:
            own = {at: self.values(table, columns, rows if at in tall else ALL) for at, table in inputs.items()}
            arrays = []
            for (at, _), array in zip(prepared.positions(), prepared.arrays_with({**own, **masked})):
                array = array if at in tall else _cut(array, -rank, rows)
                arrays.append(array if at in inputs and inputs[at].ndim == 2 else _cut(array, -1, columns))
            chunks.append(task.unpacked(registry.run(replace(task, arrays=arrays, outs=()))))
        return [*zip(*chunks)]


def _cut(array: Any, axis: int, part: Columns) -> Any:
    """An array that is broadcast along the axis stays whole."""
    return array if part is ALL or length_at(array.shape, axis) == 1 else array[(..., part, *[ALL] * (-1 - axis))]


def _mixes_columns(prepared: Prepared, placed: list[tuple[int, Table, Axes]], width: int) -> bool:
    """Whether the kernel needs all the columns at once, and so in one type."""
    formula, shapes = prepared.task.formula, prepared.task.shapes
    is_open = prepared.variant.guards is None  # a trace for each type of column would draw its own random numbers
    is_moved = any(table.ndim == 2 and axes != (-2, -1) for _, table, axes in placed)
    is_kept = all(-1 in result.axes and shape[-1] == width for result, shape in zip(formula.results, shapes))
    return is_open or is_moved or not is_kept or any(-1 in axes for axes in formula.spanned_axes)
