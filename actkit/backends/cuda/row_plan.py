"""From the arrays' layouts to a loop with reductions: how many threads share a row, and how they reach it.

A *row* is all the elements that one reduction combines, over however many axes. The other axes are the *batch*. The
threads that share a row are its *thread group*. They are laid out so that a warp reads neighbouring memory in the
*lead*, the largest input:

    along     a row's elements are neighbours       a group's threads are neighbours too, and each loads wide
    across    neighbours are in different rows      neighbouring threads are in different groups
    staged    rows are short, and have no gaps      a block copies 128 rows to shared memory; each thread takes one
"""

import math
from collections.abc import Mapping, Sequence

from actkit.backends.cuda.codegen.grid import FlatAxes, Geometry, Grid, index_type_for
from actkit.backends.cuda.codegen.operands import WARP, WIDE_BYTES, Access
from actkit.backends.cuda.codegen.rows import RESIDENT_THREADS, RowLoop, ThreadGroups, held_values
from actkit.backends.cuda.plan import MOST_SHARED_BYTES, MOST_UNROLLED, Layouts
from actkit.ir.ops import ARG_REDUCTIONS, fast_path
from actkit.ir.program import Program, Shape, length_at, reduced_shape
from actkit.schedule.layout import Axis, Layout, axes_of, dense_strides, merged, stride_key
from actkit.schedule.row_passes import costs_per_element
from actkit.schedule.symbolic import ceil_divide, example_of, maximum, minimum

_SECTOR_BYTES = 32  # memory moves no less than this at a time
_MOST_LANES = 8
_MOST_ELEMENTS = 32  # that a thread holds
_REGISTERS_FOR_A_ROW = 48  # of each thread; with more, too few threads would fit on a multiprocessor
_MOST_OPERATIONS = 8 * MOST_UNROLLED  # for all of a thread's elements
_SMALLEST_BLOCK, _LARGEST_HOLDING_BLOCK, _LARGEST_BLOCK = 128, 512, 1024  # the second leaves 128 registers a thread

# While some multiprocessors have no block, rows are split if they have so many elements in all, or in each block.
# Rows in registers never are: a block loads all of them at once, in less time than a further launch would take.
_SMALLEST_SPLIT, _LONGEST_UNSPLIT = 1 << 18, 1 << 16
_SPLIT_BLOCK = 512  # two fit on a multiprocessor, so one loads while the other combines its results
_MOST_WAVES = 4  # of blocks; each adds partial results, but lets the multiprocessors finish closer together


class _Rows(Layouts):
    """The axes `along` a row and those of the `batch` come fastest first.

    After the operands' strides they have one more, of an imaginary array whose offsets are what an arg-reduction gives.
    """

    def __init__(self, program: Program, arrays: Mapping[int, Layout]) -> None:
        super().__init__(program, arrays)
        reduced, domain = program.reductions[0].axes, self.domain
        row = tuple(length if at in reduced else 1 for at, length in enumerate(domain, -len(domain)))
        self.has_arg_reduction = any(node.op in ARG_REDUCTIONS for node in program.reductions)
        counted = row if self.has_arg_reduction else ()
        axes = axes_of(domain, [*self.layouts, Layout(counted, dense_strides(counted, range(len(counted)), 1), 1, 0)])
        self.varying = [at for at in arrays if any(length_at(arrays[at].shape, axis) != 1 for axis in reduced)]
        self.lead = max(self.varying or arrays, key=lambda at: sum(axis.strides[at] != 0 for axis in axes))
        self.along, self.batch = self._merged(row, axes), self._merged(reduced_shape(domain, reduced), axes)
        self.length, self.count = (math.prod(axis.length for axis in each) for each in (self.along, self.batch))

    def _merged(self, lengths: Shape, axes: list[Axis]) -> list[Axis]:
        nothing = (0,) * (len(self.layouts) + 1)
        if 0 in lengths:
            return [Axis(0, nothing)]
        return merged([Axis(n, axis.strides) for n, axis in zip(lengths, axes)], self.lead) or [Axis(1, nothing)]

    def has_no_gaps(self, at: int) -> bool:
        size, strides = self.sizes[at], [axis.strides[at] for axis in self.along + self.batch]
        return strides == [size, size * self.length] and self.starts[at] % WIDE_BYTES == 0

    def access(self, at: int, lanes: int) -> Access:
        if forced := self.forced_access(at, self.along + self.batch):
            return forced
        if at not in self.varying:
            return Access.REPEATED
        return Access.ROWS if self.is_wide(at, lanes, self.along[0], self.along[1:] + self.batch) else Access.STRIDED


def plan(program: Program, arrays: Mapping[int, Layout], multiprocessors: int) -> Grid:
    """As `plan.plan`. All reductions must have the same axes, and operands of the same lengths on those."""
    rows = _Rows(program, arrays)
    elements, staged, columns = _elements_per_thread(program, rows.varying), [], 1
    itemsize = rows.sizes[rows.lead]
    alone = ThreadGroups(columns=1, size=1, block_size=_SMALLEST_BLOCK, lanes=1, chunks=1, holds=False)
    if rows.length == 0:
        groups = alone
    elif staged := _staged(rows, elements):
        groups = alone._replace(lanes=int(rows.length), holds=True)
    elif stride_key(rows.batch[0].strides[rows.lead]) < stride_key(rows.along[0].strides[rows.lead]):
        columns = minimum(rows.batch[0].length, WARP)
        groups = _thread_groups(rows.length, _capacity(columns), 1, 1, elements, itemsize)
    else:
        lanes = _lanes(rows, elements)
        groups = _thread_groups(rows.length, 1, lanes, _SECTOR_BYTES // (lanes * itemsize), elements, itemsize)

    blocks = ceil_divide(rows.count, groups.block_size // (groups.columns * groups.size) * columns)
    splits = not groups.holds and blocks < multiprocessors
    splits = splits and (rows.length * rows.count >= _SMALLEST_SPLIT or rows.length * columns > _LONGEST_UNSPLIT)
    if splits:
        groups = groups._replace(size=_SPLIT_BLOCK // groups.columns, block_size=_SPLIT_BLOCK)
    accesses = tuple(Access.STAGED if at in staged else rows.access(at, groups.lanes) for at in rows.numbers)
    along, batch = FlatAxes("along", len(rows.along)), FlatAxes("batch", len(rows.batch))
    index_type = index_type_for(rows.along + rows.batch)
    loop = RowLoop(accesses, index_type, groups.block_size, along, batch, tuple(rows.varying), groups, splits)

    geometry = {"length": rows.length, "rows": rows.count} | ({"columns": columns} if groups.columns > 1 else {})
    geometry |= along.geometry(rows.along, [*rows.varying, len(accesses)] if rows.has_arg_reduction else rows.varying)
    geometry |= batch.geometry(rows.batch, rows.arrays)
    if not splits:
        return Grid(loop, rows.starts, geometry, blocks)
    # A pass that a fast path skips still takes a launch, in which each wave must combine the partial results.
    most_waves = 1 if fast_path in program.ops else _MOST_WAVES
    geometry |= _pieces(rows, blocks, groups, multiprocessors, most_waves)
    size, stores_rows = blocks * geometry["pieces"], any(at >= len(program.inputs) for at in rows.varying)
    return Grid(loop, rows.starts, geometry, size, rows.count * geometry["pieces"], size if stores_rows else blocks)


def _elements_per_thread(program: Program, varying: Sequence[int]) -> int:
    """As many as its registers hold from one pass to the next, unless their code would be too long."""
    held = held_values(program.outputs, varying)
    registers = max((sum(ceil_divide(node.type.bits, 32) for node in nodes) for nodes in held), default=0)
    cost = sum(costs_per_element(program, {node for node in program.inputs if node.index not in varying}).values())
    most = min(_MOST_ELEMENTS, _REGISTERS_FOR_A_ROW // max(registers, 1), _MOST_OPERATIONS // cost)
    return 1 << (max(most, 1).bit_length() - 1)


def _staged(rows: _Rows, elements: int) -> list[int]:
    """The operands to copy through shared memory: none if threads can load whole sectors of their rows themselves."""
    if not 1 < rows.length <= elements or not rows.has_no_gaps(rows.lead):
        return []
    row_bytes = rows.length * rows.sizes[rows.lead]
    if row_bytes == WIDE_BYTES or row_bytes % _SECTOR_BYTES == 0:
        return []
    staged = [at for at in rows.varying if rows.has_no_gaps(at)]
    needed = _SMALLEST_BLOCK * rows.length * sum(rows.sizes[at] for at in staged)
    return staged if needed <= MOST_SHARED_BYTES else []


def _lanes(rows: _Rows, elements: int) -> int:
    full_size = [at for at in rows.varying if at == rows.lead or rows.batch[0].strides[at] != 0]
    lanes = min(WIDE_BYTES // max((rows.sizes[at] for at in full_size), default=1), _MOST_LANES, elements)
    return lanes if rows.along[0].length % lanes == 0 and rows.access(rows.lead, lanes).is_wide else 1


def _thread_groups(length: int, columns: int, lanes: int, smallest: int, elements: int, itemsize: int) -> ThreadGroups:
    """For `columns` rows side by side. A group has at least `smallest` threads, if its row has as many chunks."""
    if length > _LARGEST_HOLDING_BLOCK // columns * elements:
        # A multiprocessor then has room for one row of floats, or two of halves, and the rows of all fit in the cache.
        block_size = _LARGEST_BLOCK if itemsize >= 4 else _LARGEST_HOLDING_BLOCK
        return ThreadGroups(columns, block_size // columns, block_size, lanes, elements // lanes, holds=False)
    capacity = _capacity(length)
    size = max(capacity // elements, min(smallest, capacity // lanes), 1)
    block_size = _SMALLEST_BLOCK if columns * size <= WARP else columns * size
    return ThreadGroups(columns, size, block_size, lanes, capacity // (size * lanes), holds=True)


def _capacity(length: int) -> int:
    """The next power of two. Starting from the example's leaves just two comparisons to replay."""
    capacity: int = 1 << (example_of(length) - 1).bit_length()
    is_next = capacity // 2 < length <= capacity
    assert is_next
    return capacity


def _pieces(rows: _Rows, blocks: int, groups: ThreadGroups, multiprocessors: int, most_waves: int) -> Geometry:
    """Cut the rows of each of so many blocks, so that the new blocks just fill a whole number of waves."""
    resident = multiprocessors * (RESIDENT_THREADS // groups.block_size)
    waves = minimum(ceil_divide(rows.length * rows.count, resident * _LONGEST_UNSPLIT), most_waves)
    multiple = min(groups.size, WARP) * groups.lanes
    piece_length = ceil_divide(rows.length, maximum(waves * resident // blocks, 1) * multiple) * multiple
    return {"row_blocks": blocks, "piece_length": piece_length, "pieces": ceil_divide(rows.length, piece_length)}
