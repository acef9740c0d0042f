"""Polars' Series and DataFrames, and Arrow's arrays and tables.

Each column has memory of its own, often in several chunks. So a kernel runs on one column at a time unless it mixes
them, and an element-wise one on one chunk at a time. Nulls run as masks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.call.columns import Columnar
from actkit.call.prepare import Prepared
from actkit.interop.containers.request import ContainerCall, Request, mixes_columns
from actkit.ir.program import length_at
from actkit.support.libraries import NUMPY, container_of, is_masked

# Running a chunk by itself costs about as much as copying this many elements, so shorter ones are joined first.
_SHORTEST_MEAN_CHUNK = 1 << 15
_ALL = slice(None)

Names = list[str] | None  # of an axis: the columns' names if it runs across a table


class _Input:
    """A table, or a lone column. `columns` picks among those of a table, and is ignored for a lone one."""

    def __init__(self, library: Columnar, x: Any, name: str) -> None:
        self._library, self.names = library, library.names(x)
        self._columns = [x] if self.names is None else library.columns(x)
        described = [name] if self.names is None else [f"the column {each!r} of {name}" for each in self.names]
        self._dtypes = [*map(library.dtype, self._columns, described)]
        self.shape = (len(x),) if self.names is None else (len(x), len(self.names))
        self.ndim = len(self.shape)

    def dtype(self, columns: slice) -> np.dtype[Any]:
        return np.result_type(*set(self._picked(self._dtypes, columns)) or [float])

    def chunk_ends(self, columns: slice) -> set[int]:
        lengths = map(self._library.chunk_lengths, self._picked(self._columns, columns))
        return {end for each in lengths for end in accumulate(each)}

    def values(self, columns: slice, rows: slice = _ALL) -> Any:
        picked = self._picked(self._columns, columns)
        parts = [self._library.values(column if rows is _ALL else column[rows]) for column in picked]
        if len(parts) == 1:
            return parts[0] if self.ndim == 1 else parts[0][:, None]
        if not parts:
            return np.empty(self.shape)
        return (np.ma if any(map(is_masked, parts)) else np).stack(parts).T

    def stand_in(self, columns: slice, is_read: bool) -> Any:
        """An array of the whole shape. If the checks read it, it holds these columns, and elsewhere 1, which passes."""
        ones = np.broadcast_to(np.ones((), self.dtype(columns)), self.shape)
        if not is_read:
            return ones
        filled = ones.copy()
        filled[..., columns if self.ndim == 2 else _ALL] = np.ma.filled(self.values(columns), 1)
        return filled

    def _picked(self, each_column: list[Any], columns: slice) -> list[Any]:
        return each_column if self.names is None else each_column[columns]


def prepare_call(request: Request, kind: str, library: Columnar) -> ContainerCall:
    given = request.select(lambda value: container_of(value) == kind)
    inputs = {at: _Input(library, x, request.arguments[at].name) for at, x in given.items()}
    masked, tables = request.select(is_masked), [x for x in inputs.values() if x.ndim == 2]
    if any(table.names != tables[0].names for table in tables):
        raise ValueError("the tables' columns differ; select the same ones, in the same order")
    read = {at for at, x in inputs.items() if request.checks_read(at, x.shape)}
    known: dict[Any, Prepared] = {}

    def prepare(columns: slice) -> Prepared:
        key = (*(x.dtype(columns) for x in tables), *(repr(columns) for at in read if inputs[at].ndim == 2))
        if key not in known:
            stand_ins = {at: x.stand_in(columns, at in read) for at, x in inputs.items()}
            known[key] = request.prepare(stand_ins | {at: np.asarray(x) for at, x in masked.items()}, ())
        return known[key]

    width = tables[0].shape[-1] if tables else 0
    first = prepare(slice(0, 1))
    if first.task.library is not NUMPY:
        raise TypeError(f"a result of {library.title} cannot hold a {first.task.library.name} array; pass a NumPy one")
    every = _names(request, inputs, first)
    is_apart = width > 1 and not mixes_columns(first, inputs) and all(axes[-1] == tables[0].names for axes in every)
    selections = [slice(at, at + 1) for at in range(width)] if is_apart else [_ALL]
    calls = [prepare(columns) for columns in selections]
    likes = [given[at] for at in sorted(given, key=lambda at: (-inputs[at].ndim, not request.arguments[at].operand))]

    def run() -> Any:
        parts = [_computed(prepared, inputs, masked, columns) for prepared, columns in zip(calls, selections)]
        return first.task.packed([_assembled(library, own, axes, likes) for own, axes in zip(zip(*parts), every)])

    return ContainerCall(calls[0], run)


def _computed(prepared: Prepared, inputs: Mapping[int, _Input], masked: Mapping[int, Any], columns: slice) -> list[Any]:
    """Each result for these columns, as a tuple of its pieces."""
    task, rank = prepared.task, max(x.ndim for x in inputs.values())
    tall = {at for at, x in inputs.items() if x.ndim == rank and x.shape[:1] == task.domain[:1]}
    ends = sorted({0}.union(*(inputs[at].chunk_ends(columns) for at in tall)))
    is_cut = task.formula.is_elementwise and len(ends) > 2 and ends[-1] >= _SHORTEST_MEAN_CHUNK * (len(ends) - 1)
    is_cut &= all(shape[:1] == task.domain[:1] for shape in task.shapes)
    pieces = []
    for rows in [slice(*each) for each in pairwise(ends)] if is_cut else [_ALL]:
        own = {at: x.values(columns, rows if at in tall else _ALL) for at, x in inputs.items()}
        arrays = []
        for (at, _), array in zip(prepared.positions(), prepared.arrays_with({**own, **masked})):
            array = array if at in tall else _cut(array, -rank, rows)
            arrays.append(array if at in inputs and inputs[at].ndim == 2 else _cut(array, -1, columns))
        pieces.append(task.unpacked(registry.run(replace(task, arrays=arrays))))
    return [*zip(*pieces)]


def _cut(array: Any, axis: int, part: slice) -> Any:
    """An array that is broadcast along the axis stays whole."""
    return array if part is _ALL or length_at(array.shape, axis) == 1 else array[(..., part, *[_ALL] * (-1 - axis))]


def _names(request: Request, inputs: Mapping[int, _Input], prepared: Prepared) -> list[list[Names]]:
    """Those of each result's axes. A lone column lies where a 1-D array would: usually across a table."""
    task, found = prepared.task, dict[int, Names]()
    placed = [(request.arguments[at], inputs[at], axes) for at, axes in prepared.positions() if at in inputs]
    for _, x, axes in placed:
        for axis, names in zip(axes, (None, x.names)) if x.ndim == 2 else ():
            if found.setdefault(axis, names) != names:
                raise ValueError("the kernel would pair a table's rows with its columns; pass keepdims=True")
    for argument, x, axes in placed:
        # Polars itself would lay it down the rows. On any other table, the shapes tell the two meanings apart.
        is_ambiguous = x.ndim == 1 and any(other.shape == x.shape * 2 != (1, 1) for other in inputs.values())
        if argument.operand and is_ambiguous and found.get(axes[0]):
            raise ValueError(
                f"{argument.name} could lie along either axis of the square table; "
                "pass x.to_numpy() for its columns, or x.to_numpy()[:, None] for its rows"
            )

    def along(axis: int, length: int) -> Names:
        return names if (names := found.get(axis)) is not None and len(names) == length else None

    every = []
    for shape, (axes, is_reduced) in zip(task.shapes, task.formula.results):
        own = [*map(along, axes, shape)]
        if len(shape) == 2 and is_reduced and shape[1] == 1 and own[1] is None and found:
            own[1] = ["0"]  # what `keepdims` has left
        is_table = len(shape) == 2 and own[0] is None and own[1] is not None
        if not (is_table or len(shape) == 1 or (not shape and (is_reduced or task.formula.is_tuple))):
            raise ValueError(f"the columns do not cover the result's shape, {shape}; pass NumPy arrays instead")
        every.append(own)
    return every


def _assembled(library: Columnar, parts: Sequence[Sequence[Any]], axes: list[Names], likes: list[Any]) -> Any:
    """`parts` has the pieces of one result, for each selection of columns."""
    if not axes:
        return library.scalar(np.asarray(parts[0][0]))
    if (names := axes[-1]) is None:
        return library.column(parts[0], likes)
    if not names:
        return likes[0].slice(0, len(parts[0][0]) if len(axes) == 2 else 1)
    # A value for each column is a table of one row, as in Polars.
    blocks = [[piece if len(axes) == 2 else piece[None] for piece in pieces] for pieces in parts]
    columns = [[piece[:, at] for piece in pieces] for pieces in blocks for at in range(pieces[0].shape[1])]
    return library.table(names, columns, likes)
