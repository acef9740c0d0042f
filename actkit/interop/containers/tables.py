"""How a kernel runs on the tables and columns of pandas, Polars and Arrow.

Each column follows the type rules by itself. So the kernel runs on one group of columns at a time, unless it mixes
them; then it runs on all of them, in their common type. A kernel that keeps the rows apart also runs on one chunk of
them at a time, so that no chunks need joining. Missing values run as masks. The call is checked for each group before
any runs.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from actkit.backends import registry
from actkit.backends.task import Task
from actkit.call.adapters import Adapter, CheckedCall, NoView, Request
from actkit.call.arguments import Unwrapped
from actkit.call.prepare import Prepared
from actkit.ir.node import Axes
from actkit.ir.program import Shape, last_axes, length_at
from actkit.ir.types import numpy_dtype
from actkit.support.libraries import NUMPY, container_of, is_masked

# Running a chunk or a column by itself costs about as much as copying this many elements, so shorter ones are joined.
SHORTEST_RUN = 1 << 15
ALL = slice(None)

Columns = slice | list[int]  # It selects among the columns of a table, and is ignored for a lone column.
Block = tuple[Columns, Any]  # some columns of a result, and their values


class Table(NamedTuple):
    """An argument that is a table, or a lone column. A column of fixed-size lists has more axes than one."""

    x: Any
    shape: Shape
    dtypes: list[np.dtype[Any]]  # of each column
    has_columns: bool  # False for a lone column
    columns: Sequence[Any] = ()  # the library's own, if the adapter reads them one by one
    null_rows: Any = None  # a bool array, if it is a column of lists and some of those are null
    read_as: Callable[[np.dtype[Any]], np.dtype[Any]] = np.dtype  # from the columns' common type

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def select(self, of_each_column: Sequence[Any], columns: Columns) -> Sequence[Any]:
        if not self.has_columns:
            return of_each_column
        return of_each_column[columns] if isinstance(columns, slice) else [of_each_column[at] for at in columns]

    def dtype(self, columns: Columns) -> np.dtype[Any]:
        dtypes = set(self.select(self.dtypes, columns))
        if len(dtypes) > 1:  # ml_dtypes would round int8 to a float8
            dtypes = {np.dtype(np.float32) if each.name.startswith("float8") else each for each in dtypes}
        return self.read_as(np.result_type(*dtypes or [float]))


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
        """An array that is masked if values may be missing, but for null rows. It is a view where it can be."""

    def chunk_ends(self, table: Table, columns: Columns) -> set[int]:
        return set()

    @abstractmethod
    def labels(self, request: Request, placed: list[tuple[int, Table, Axes]], prepared: Prepared) -> list[Any]:
        """Those of each result's axes. `placed` has each input's position, and where its axes lie in the graph."""

    @abstractmethod
    def results(self, request: Request, blocks: list[list[Block]], labels: list[Any]) -> Sequence[Any]:
        """Make a container of each result, or write it to its out."""

    @abstractmethod
    def new_like(self, inputs: list[Any], blocks: list[Block]) -> Any:
        """An element-wise result of inputs that have one shape; or NotImplemented if their labels differ."""

    def run_in_parts(self, args: Sequence[Any], run_cached: Callable[..., Any]) -> Any:
        """Each group of columns is a part. Checking it again would take far longer than a small kernel does."""
        try:
            tables = {at: self.table(x, "") for at, x in enumerate(args) if container_of(x) == self.library}
            if not _are_small_and_alike(tables.values()):
                return NotImplemented
            groups = self.groups([table for table in tables.values() if table.has_columns]) or [ALL]
        except (TypeError, ValueError):  # the checks will raise it again, with the argument's name
            return NotImplemented
        inputs = [table.x for table in tables.values()]
        with suppress(NoView):
            if len(inputs) == len(groups) == 1 and self.has_views(type(inputs[0])) and self.view(*inputs) is not None:
                return NotImplemented  # the checks will leave an entry for the view, which is quicker still
        blocks = []
        for columns in groups:
            own = {at: self.values(table, columns, ALL) for at, table in tables.items()}
            plain = [Unwrapped(np.asarray(own[at]), type(x)) if at in own else x for at, x in enumerate(args)]
            if (result := run_cached(*plain)) is NotImplemented:
                return result
            masks = [np.ma.getmaskarray(values) for values in own.values() if is_masked(values)]
            blocks.append((columns, np.ma.MaskedArray(result, np.logical_or.reduce(masks)) if masks else result))
        return self.new_like(inputs, blocks)

    def prepare(self, request: Request) -> CheckedCall:
        given, masked = request.containers_of(self.library, holds_masks=True), request.masked_arrays()
        inputs = {at: self.table(x, request.arguments[at].name) for at, x in given.items()}
        if request.skips_missing:
            inputs = {at: x._replace(read_as=request.type_to_read) for at, x in inputs.items()}
        outs = [self.table(out, "out") for out in request.outs]
        tables = [table for table in (*inputs.values(), *outs) if table.has_columns]
        groups = self.groups(tables)
        read_by_checks = {at for at, table in inputs.items() if request.checks_read(at, table.shape)}
        checked: dict[Any, Prepared] = {}

        def check(columns: Columns, out_types: Sequence[Any]) -> Prepared:
            key = *(table.dtype(columns) for table in inputs.values()), *out_types
            key += tuple(repr(columns) for at in read_by_checks if inputs[at].has_columns)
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
                for own, values in zip(blocks, self._computed(prepared, inputs, masked, read)):
                    own.append((written, values if read is written else values[..., written]))
            return task.packed(self.results(request, blocks, labels))

        has_parts = not outs and not masked and _are_small_and_alike(inputs.values())
        return CheckedCall(calls[0], run, parts=[x for x in checked.values() if has_parts and _is_part(x, inputs)])

    def _stand_in(self, table: Table, columns: Columns, is_read: bool) -> Any:
        """An array of the whole shape. If the checks read it, it holds these columns, and elsewhere 1, which passes."""
        dtype = table.dtype(columns)
        if not is_read:
            return np.broadcast_to(np.zeros((), dtype), table.shape)
        filled, values = np.ones(table.shape, dtype), with_null_rows(self.values(table, columns, ALL), table.null_rows)
        filled[..., columns if table.has_columns else ALL] = np.ma.filled(values, 1)
        return filled

    def _computed(
        self, prepared: Prepared, inputs: Mapping[int, Table], masked: Mapping[int, Any], columns: Columns
    ) -> Sequence[Any]:
        """Each result for these columns."""
        task, rank = prepared.task, max((table.ndim for table in inputs.values()), default=0)
        heights, placed = {shape[:1] for shape in task.shapes}, prepared.positions()
        tall = {at for at, table in inputs.items() if table.ndim == rank and {table.shape[:1]} == heights}
        are_apart = {at: all(keeps_rows(task, axes[0]) for own, axes in placed if own == at) for at in inputs}
        is_cut = keeps_rows(task, -rank) and all(axes == last_axes(rank) for at, axes in placed if at in tall)
        chunks = self._chunks([inputs[at] for at in tall], columns) if is_cut else [ALL]
        parts = []
        for rows in chunks:
            own = {at: self.values(table, columns, rows if at in tall else ALL) for at, table in inputs.items()}
            # Null rows that stay apart pass the kernel by, on their way to the results. Any others must be masked.
            for at, table in inputs.items():
                if not are_apart[at]:
                    own[at] = with_null_rows(own[at], table.null_rows)
            arrays = []
            for (at, _), array in zip(placed, prepared.arrays_with({**own, **masked})):
                array = array if at in tall else _cut(array, -rank, rows)
                arrays.append(array if at in inputs and inputs[at].has_columns else _cut(array, -1, columns))
            parts.append(arrays)
        first = replace(task, arrays=parts[0], outs=())
        return task.unpacked(registry.run(first)) if len(parts) == 1 else _concatenated(first, chunks, parts)

    def _chunks(self, tables: list[Table], columns: Columns) -> list[slice]:
        """The ranges of rows within which no column changes its chunk, if they are long enough to run one by one."""
        size = max((x.shape[0] if x.has_columns else math.prod(x.shape) for x in tables), default=0)
        if size < 2 * SHORTEST_RUN:
            return [ALL]
        ends = sorted({0}.union(*(self.chunk_ends(table, columns) for table in tables)))
        return [slice(*each) for each in pairwise(ends)] if 1 < len(ends) - 1 <= size / SHORTEST_RUN else [ALL]


def _concatenated(first: Task, chunks: list[slice], parts: list[list[Any]]) -> list[Any]:
    """Run each chunk's arrays into its rows of new results. One allocation has far cheaper page faults than many."""
    shapes = [(chunks[-1].stop, *shape[1:]) for shape in first.shapes]
    results = [np.empty_like(parts[0][0], numpy_dtype(type), shape=shape) for type, shape in zip(first.dtypes, shapes)]
    if any(is_masked(array) for arrays in parts for array in arrays):
        results = [np.ma.MaskedArray(result, False) for result in results]
    for rows, arrays in zip(chunks, parts):
        registry.run(replace(first, arrays=arrays, outs=tuple(result[rows] for result in results)))
    return results


def _are_small_and_alike(tables: Iterable[Table]) -> bool:
    """Whether they have one shape, hold no lists, and are too small to be run in chunks."""
    shapes = {x.shape if x.has_columns or x.ndim == 1 else () for x in tables}
    return len(shapes) == 1 and all(shape and math.prod(shape) < 2 * SHORTEST_RUN for shape in shapes)


def _is_part(prepared: Prepared, inputs: Mapping[int, Table]) -> bool:
    """Whether it is element-wise on these operands alone, so that it would serve any of their rows and columns."""
    formula, wanted = prepared.task.formula, {(at, last_axes(table.ndim)) for at, table in inputs.items()}
    is_plain = formula.is_elementwise and not formula.is_tuple and not prepared.task.may_overflow
    return is_plain and {*prepared.positions()} == wanted and all(prepared.arguments[at].operand for at in inputs)


def column_order(blocks: list[Block]) -> Any:
    """The index that puts the columns of these blocks, side by side, in the order of their table."""
    return np.argsort(np.r_[tuple(columns for columns, _ in blocks)]) if len(blocks) > 1 else ALL


def by_type(tables: Iterable[Sequence[Any]]) -> list[Columns]:
    """The groups of columns that have one type in each table. A table is given as the types of its columns."""
    groups: dict[Any, list[int]] = {}
    for column, dtypes in enumerate(zip(*tables)):
        groups.setdefault(dtypes, []).append(column)
    return [*groups.values()]


def keeps_rows(task: Task, axis: int) -> bool:
    """Whether this axis of the graph is the first of every result, and no row along it depends on another."""
    is_spanned = any(axis in axes for axes in task.formula.spanned_axes)
    return not is_spanned and all(result.axes[:1] == (axis,) for result in task.formula.results)


def with_null_rows(values: Any, null_rows: Any) -> Any:
    return values if null_rows is None else np.ma.MaskedArray(values, (np.ma.getmaskarray(values).T | null_rows).T)


def _cut(array: Any, axis: int, part: Columns) -> Any:
    """An array that is broadcast along the axis stays whole."""
    return array if part is ALL or length_at(array.shape, axis) == 1 else array[(..., part, *[ALL] * (-1 - axis))]


def _mixes_columns(prepared: Prepared, placed: list[tuple[int, Table, Axes]], width: int) -> bool:
    """Whether the kernel needs all the columns at once, and so in one type."""
    formula, shapes = prepared.task.formula, prepared.task.shapes
    is_open = prepared.variant.guards is None  # a trace for each type of column would draw its own random numbers
    is_moved = any(table.has_columns and axes != (-2, -1) for _, table, axes in placed)
    is_kept = all(-1 in result.axes and shape[-1] == width for result, shape in zip(formula.results, shapes))
    return is_open or is_moved or not is_kept or any(-1 in axes for axes in formula.spanned_axes)
