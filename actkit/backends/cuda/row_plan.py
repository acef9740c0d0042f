"""From the arrays' layouts to a loop with reductions: how many threads share a row, and how they reach it.

A *row* is all the elements that one reduction combines, over however many axes. The other axes are the *batch*. The
threads that share a row are its *team*. They are laid out so that a warp reads neighbouring memory in the *lead*, the
largest input:

    along     a row's elements are neighbours       the team's threads are neighbours too, and each loads wide
    across    neighbours are in different rows      neighbouring threads are in different teams
    staged    rows are short, and have no gaps      a block copies 128 rows to shared memory; each thread takes one
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from actkit.backends.cuda.codegen.grid import Grid
from actkit.backends.cuda.codegen.operands import (
    MOST_SHARED_BYTES,
    MOST_UNROLLED,
    WARP,
    WIDE_BYTES,
    Access,
    Geometry,
    index_type_for,
    is_aligned,
    with_values,
)
from actkit.backends.cuda.codegen.rows import RESIDENT_THREADS, RowLoop, Teams, carried_values
from actkit.ir.ops import ARG_REDUCTIONS
from actkit.ir.program import Program, Shape, broadcast, length_at, reduced_shape
from actkit.schedule import row_passes as passes
from actkit.schedule.layout import Axis, Layout, axes_of, dense_strides, merged, pace
from actkit.schedule.symbolic import ceil_divide, example_of, maximum, minimum

_SECTOR_BYTES = 32  # memory moves no less than this at a time
_MOST_LANES = 8
_MOST_ELEMENTS = 32  # that a thread holds
_REGISTERS_FOR_A_ROW = 48  # of each thread; with more, too few threads would fit on a multiprocessor
_MOST_OPERATIONS = 8 * MOST_UNROLLED  # for all of a thread's elements
_SMALLEST_BLOCK, _LARGEST_HOLDING_BLOCK, _LARGEST_BLOCK = 128, 512, 1024  # the second leaves 128 registers a thread

_LONGEST_UNSPLIT = 1 << 16  # elements of a block; fewer take hardly longer than the further launches would
_SPLIT_BLOCK = 512  # two fit on a multiprocessor, so one loads while the other combines its results
_MOST_WAVES = 4  # of blocks; each adds partial results, but lets the multiprocessors finish closer together


class _Rows(NamedTuple):
    """The axes come fastest first. They have a stride for each operand, and then one for the position in a row."""

    along: list[Axis]
    batch: list[Axis]
    layouts: list[Layout]
    arrays: list[int]  # the operands that are not passed by value
    varying: list[int]  # those that have more than one element in a row
    lead: int

    @property
    def length(self) -> int:
        return math.prod(axis.length for axis in self.along)

    @property
    def total(self) -> int:
        return math.prod(axis.length for axis in self.batch)

    def is_wide(self, at: int, lanes: int) -> bool:
        (inner, *outer), (*_, size, address, _) = self.along, self.layouts[at]
        strides = (axis.strides[at] for axis in (*outer, *self.batch))
        return inner.strides[at] == size and is_aligned(math.gcd(WIDE_BYTES, lanes * size), address, strides)

    def has_no_gaps(self, at: int) -> bool:
        size, steps = self.layouts[at].itemsize, [axis.strides[at] for axis in (*self.along, *self.batch)]
        return steps == [size, size * self.length] and self.layouts[at].address % WIDE_BYTES == 0

    def access(self, at: int, lanes: int) -> Access:
        if at not in self.arrays:
            return Access.VALUE
        layout = self.layouts[at]
        if not is_aligned(layout.itemsize, layout.address, (axis.strides[at] for axis in self.along + self.batch)):
            return Access.UNALIGNED
        return Access.REPEATED if at not in self.varying else Access.ROWS if self.is_wide(at, lanes) else Access.STRIDED


def plan(program: Program, arrays: Mapping[int, Layout], multiprocessors: int) -> Grid:
    """As `plan.plan`. All reductions must have the same axes, and operands of the same lengths on those."""
    rows = _rows_of(program, arrays)
    elements, staged, columns = _elements_per_thread(program, rows.varying), [], 1
    itemsize = rows.layouts[rows.lead].itemsize
    if rows.length == 0:
        teams = Teams(columns=1, size=1, block_size=_SMALLEST_BLOCK, lanes=1, chunks=1, holds=False)
    elif staged := _staged(rows, elements):
        teams = Teams(columns=1, size=1, block_size=_SMALLEST_BLOCK, lanes=int(rows.length), chunks=1, holds=True)
    elif pace(rows.batch[0].strides[rows.lead]) < pace(rows.along[0].strides[rows.lead]):
        columns = minimum(rows.batch[0].length, WARP)
        teams = _teams(rows.length, _capacity(columns), 1, 1, elements, itemsize)
    else:
        lanes = _lanes(rows, elements)
        teams = _teams(rows.length, 1, lanes, _SECTOR_BYTES // (lanes * itemsize), elements, itemsize)

    blocks = ceil_divide(rows.total, teams.block_size // (teams.columns * teams.size) * columns)
    splits = not teams.holds and rows.length * columns > _LONGEST_UNSPLIT and blocks < multiprocessors
    if splits:
        teams = teams._replace(size=_SPLIT_BLOCK // teams.columns, block_size=_SPLIT_BLOCK)
    accesses = [Access.STAGED if at in staged else rows.access(at, teams.lanes) for at in range(len(rows.layouts))]
    index_type = index_type_for(rows.along + rows.batch)
    loop = RowLoop(tuple(accesses), tuple(rows.varying), teams, splits, len(rows.along), len(rows.batch), index_type)

    searches = any(node.op in ARG_REDUCTIONS for node in program.reductions)
    geometry = {"length": rows.length, "rows": rows.total} | ({"columns": columns} if teams.columns > 1 else {})
    geometry |= loop.along.geometry(rows.along, [*rows.varying, *[len(rows.layouts)] * searches])
    geometry |= loop.batch.geometry(rows.batch, rows.arrays)
    starts = [layout.address for layout in rows.layouts]
    if not splits:
        return Grid(loop, starts, geometry, blocks)
    geometry |= _pieces(rows, blocks, teams, multiprocessors)
    size, stores_rows = blocks * geometry["pieces"], any(at >= len(program.inputs) for at in rows.varying)
    return Grid(loop, starts, geometry, size, rows.total * geometry["pieces"], size if stores_rows else blocks)


def _rows_of(program: Program, arrays: Mapping[int, Layout]) -> _Rows:
    reduced, domain = program.reductions[0].axes, broadcast(array.shape for array in arrays.values())
    layouts = with_values(arrays, len(program.inputs) + len(program.outputs))
    varying = [at for at, array in arrays.items() if any(length_at(array.shape, axis) != 1 for axis in reduced)]
    row = tuple(length if at in reduced else 1 for at, length in enumerate(domain, -len(domain)))
    searches = any(node.op in ARG_REDUCTIONS for node in program.reductions)
    axes = axes_of(domain, [*layouts, _positions(row if searches else ())])
    lead = max(varying or arrays, key=lambda at: sum(axis.strides[at] != 0 for axis in axes))

    def joined(lengths: Shape) -> list[Axis]:
        nothing = (0,) * (len(layouts) + 1)
        if 0 in lengths:
            return [Axis(0, nothing)]
        return merged([Axis(length, axis.strides) for length, axis in zip(lengths, axes)], lead) or [Axis(1, nothing)]

    return _Rows(joined(row), joined(reduced_shape(domain, reduced)), layouts, list(arrays), varying, lead)


def _positions(row: Shape) -> Layout:
    """An imaginary array, whose offsets are the positions that `argmax` gives."""
    return Layout(row, dense_strides(row, range(len(row)), 1), 1, 0)


def _elements_per_thread(program: Program, varying: Sequence[int]) -> int:
    """As many as its registers hold from one pass to the next, unless their code would be too long."""
    inputs = {node for node in program.inputs if node.index in varying}
    carried = carried_values(program.outputs, inputs)
    registers = max(sum(ceil_divide(node.type.bits, 32) for node in nodes) for nodes in carried)
    cost = sum(passes.costs_per_element(program, set(program.inputs) - inputs).values())
    most = min(_MOST_ELEMENTS, _REGISTERS_FOR_A_ROW // max(registers, 1), _MOST_OPERATIONS // cost)
    return 1 << (max(most, 1).bit_length() - 1)


def _staged(rows: _Rows, elements: int) -> list[int]:
    """The operands to copy through shared memory: none if threads can load whole sectors of their rows themselves."""
    if not 1 < rows.length <= elements or not rows.has_no_gaps(rows.lead):
        return []
    row_bytes = rows.length * rows.layouts[rows.lead].itemsize
    if row_bytes == WIDE_BYTES or row_bytes % _SECTOR_BYTES == 0:
        return []
    staged = [at for at in rows.varying if rows.has_no_gaps(at)]
    needed = _SMALLEST_BLOCK * rows.length * sum(rows.layouts[at].itemsize for at in staged)
    return staged if needed <= MOST_SHARED_BYTES else []


def _lanes(rows: _Rows, elements: int) -> int:
    full_size = [at for at in rows.varying if at == rows.lead or rows.batch[0].strides[at] != 0]
    lanes = min(WIDE_BYTES // max((rows.layouts[at].itemsize for at in full_size), default=1), _MOST_LANES, elements)
    return lanes if rows.along[0].length % lanes == 0 and rows.is_wide(rows.lead, lanes) else 1


def _teams(length: int, columns: int, lanes: int, smallest: int, elements: int, itemsize: int) -> Teams:
    """For `columns` rows side by side. A team has at least `smallest` threads, if its row has as many chunks."""
    if length > _LARGEST_HOLDING_BLOCK // columns * elements:
        # A multiprocessor then has room for one row of floats, or two of halves, and the rows of all fit in the cache.
        block_size = _LARGEST_BLOCK if itemsize >= 4 else _LARGEST_HOLDING_BLOCK
        return Teams(columns, block_size // columns, block_size, lanes, elements // lanes, holds=False)
    capacity = _capacity(length)
    size = max(capacity // elements, min(smallest, capacity // lanes), 1)
    block_size = _SMALLEST_BLOCK if columns * size <= WARP else columns * size
    return Teams(columns, size, block_size, lanes, capacity // (size * lanes), holds=True)


def _capacity(length: int) -> int:
    """The next power of two. Starting from the example's leaves just two comparisons to replay."""
    capacity: int = 1 << (example_of(length) - 1).bit_length()
    is_next = capacity // 2 < length <= capacity
    assert is_next
    return capacity


def _pieces(rows: _Rows, groups: int, teams: Teams, multiprocessors: int) -> Geometry:
    """Cut the rows of each of so many groups, so that the blocks just fill a whole number of waves."""
    resident = multiprocessors * (RESIDENT_THREADS // teams.block_size)
    waves = minimum(ceil_divide(rows.length * rows.total, resident * _LONGEST_UNSPLIT), _MOST_WAVES)
    step = min(teams.size, WARP) * teams.lanes
    piece_length = ceil_divide(rows.length, maximum(waves * resident // groups, 1) * step) * step
    return {"groups": groups, "piece_length": piece_length, "pieces": ceil_divide(rows.length, piece_length)}
