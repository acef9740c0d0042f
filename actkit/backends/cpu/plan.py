"""Choose a loop for the arrays' layouts, and cut the work into tiles.

The axes are sorted by stride and merged. A tile function then sees up to three: a short innermost one as *channels*,
one that its vectors run along as *columns*, and one as *rows*. Any others are outer axes, with one index to a tile.

Take (image - mean)/std on a uint8 image of (480, 640, 3), with a mean and a std for each channel. Height and width
merge into one axis of 307,200. The last axis cannot join it, as the mean moves along that one alone. So there are 3
channels, 307,200 columns and one row. From column to column the image and the result step by 3 elements, and the
mean and std by 0. The tiles are runs of columns, each long enough to be worth a thread's claiming it.

| element-wise layout                               | loop                                                         |
| ------------------------------------------------- | ------------------------------------------------------------ |
| contiguous, broadcast, or a step from -4 to 4     | whole vectors, shuffled if need be, and masked at the ends   |
| an innermost axis of 2 to 4                       | channels stay interleaved, and their parameters in registers |
| 2 to 4 outputs that are the channels of one array | shuffled together, and stored as whole vectors               |
| transposed                                        | each tile is transposed through registers into a buffer      |
| any other stride                                  | an element at a time, into vectors                           |

The loops for programs with reductions are listed in codegen/rows.py.

The lengths and strides here may be symbols, so each comparison becomes a guard: see `actkit.schedule.symbolic`.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import NamedTuple

from actkit.backends.cpu.codegen import transpose
from actkit.backends.cpu.codegen.access import VectorAccess
from actkit.backends.cpu.codegen.machine import Machine
from actkit.backends.cpu.codegen.rows import (
    MOST_CHEAP_COST,
    BatchAxisTile,
    InterleavedReducedAxisTile,
    LongInterleavedTile,
    LongReducedAxisTile,
    ReducedAxisTile,
    SweepingBatchAxisTile,
)
from actkit.backends.cpu.codegen.tile import ElementwiseTile, Loop, Tile
from actkit.backends.cpu.codegen.unrolling import UNROLL, is_light, lanes_for
from actkit.ir import ops
from actkit.ir.program import Program, Shape
from actkit.schedule.layout import Axis, Layout, axes_of, merged, stride_key
from actkit.schedule.row_passes import costs_per_element, has_one_pass
from actkit.schedule.symbolic import always_equal, ceil_divide, maximum, minimum

# A rough model of time, which only sizes tiles and decides on threads. A call that is just long enough for two threads
# has a few megabytes, so a byte costs what it does from the last-level cache and not from memory.
_PICOSECONDS_PER_INSTRUCTION, _PICOSECONDS_PER_BYTE = 250, 20
MICROSECOND = 10**6  # in picoseconds
_QUICK_DIVISION = 4  # instructions that take as long as a division, where `Machine.divides_quickly`
# The least work, by this model, that pays for waking a worker. Lower figures were timed, and lost.
PICOSECONDS_PER_THREAD = 100 * MICROSECOND
# Many tiles balance the threads and let Ctrl-C in; large ones keep threads out of each other's pages.
_TILES_WANTED = 16
_SHORTEST_TILE, _LONGEST_TILE = 20 * MICROSECOND, 500 * MICROSECOND
_FEWEST_TILE_ELEMENTS = 1024  # however costly the formula, so that the masked ends stay a small share
_TILE_ALIGNMENT = 256  # columns: a multiple of any unrolled iteration, so that only a row's last tile has a masked end
_BATCH_TILE_ALIGNMENT = 64  # the same for four vectors of float32

MOST_CHANNELS = 4  # as in RGBA; also the longest step that is loaded whole and shuffled, rather than gathered
SHORT_AXIS = 16  # one AVX-512 vector of float32: combining its lanes would take longer than a row's own work
_FEWEST_ROWS_TO_SPECIALISE = 64  # four vectors; on fewer, a loop for one short length saves under a microsecond
_LONGEST_INTERLEAVED = 768  # four such rows of float32, in, out and saved, about fill the first-level cache
_LONGEST_PREFETCHED = 1 << 15  # two such rows of float32, in and out, fill half a second-level cache of 1 MB
_MOST_SAVED_BYTES = (4 << 20) + 1024  # for each thread: one float32 for each element of the longest fused row
_SWEPT_COLUMNS = 2048  # a run of a page or more in each row, with totals that stay in the first-level cache
_TINY_SIDE = 8  # a tile this small would fill a quarter of a square of 16 lanes, yet pay for all its shuffles
_LONG_RUN = 256  # elements; below this, finding a tile or starting eight unrolled vectors takes as long as the work
_SMALL_MATRIX = {1: 128, 2: 128, 4: 64, 8: 16}  # by item size; a batch of smaller ones is taken along its batch axis
_CROSSING_COLUMNS, _MOST_CROSSING_ROWS = 64, 1024  # the cache lines that one row gathers from then serve the next
# A tile of few rows stays in the first-level cache while each is taken out. Pixels of bytes do better in longer runs.
_CROSSING_BYTES, _CROSSING_PIXELS = 1 << 13, 1 << 15
_LAST_CACHE_BYTES = 1 << 25  # a Zen core's last-level cache: a smaller array may be found there again
_FEWEST_STREAMED_COLUMNS = 4096  # a row's unaligned ends are stored as usual, and must be a small share
_EXTREMES = ops.max, ops.min, ops.max_of_numbers


class Cut(NamedTuple):
    """How an axis is cut into tiles."""

    length: int
    tiles: int


class Plan(NamedTuple):
    loop: Loop
    channel: Axis
    axes: list[Axis]  # the columns, the rows, and then the outer axes
    cuts: list[Cut]  # one for each of those
    scratch: int  # bytes for each thread
    picoseconds: int  # a rough guess at the time on one thread
    picoseconds_per_instruction: int  # what one instruction for each element adds to that

    @property
    def tiles(self) -> int:
        return math.prod(cut.tiles for cut in self.cuts)

    @property
    def strides(self) -> list[int]:
        return [stride for axis in (self.channel, *self.axes) for stride in axis.strides]

    def __str__(self) -> str:
        steps = ", ".join(
            "transposed" if access.transposed else "gathered" if access.step is None else str(access.step)
            for access in self.loop.accesses
        )
        return (
            f"{self.loop.strategy.description}, over {' x '.join(str(axis.length) for axis in self.axes[::-1])}, "
            f"{self.loop.channels} channel(s), column steps {steps}, "
            f"{'outputs stored together, ' if self.loop.stored_together else ''}"
            f"tiles of {self.cuts[1].length} x {self.cuts[0].length}"
        )


def is_shared(picoseconds: int) -> bool:
    """Whether a loop of this length is offered to other threads."""
    return picoseconds >= 2 * PICOSECONDS_PER_THREAD


def plan(program: Program, domain: Shape, arrays: Sequence[Layout], machine: Machine, may_stream: bool = False) -> Plan:
    """`arrays` are the inputs and then the outputs. The program's reductions, if it has any, share one axis. An output
    then either spans that axis, or has a length of 1 on it.

    `may_stream` allows stores that bypass the cache. Outputs that are new, or are also inputs, are likely in it.
    """
    planner = _Planner(program, domain, arrays, machine)
    return planner.reducing() if program.reductions else planner.elementwise(may_stream)


class _Planner:
    def __init__(self, program: Program, domain: Shape, arrays: Sequence[Layout], machine: Machine) -> None:
        self.program, self.arrays, self.machine = program, arrays, machine
        self.inputs, self.lanes = arrays[: len(program.inputs)], lanes_for(program, machine)
        self.outer = axes_of(domain, arrays)  # the axes that have no role yet
        self.absent = Axis(1, (0,) * len(arrays))  # stands for a role that no axis has
        self.size = math.prod(domain)
        numbers = {node for node, array in zip(program.inputs, arrays) if not array.shape}
        costs = costs_per_element(program, numbers)
        self.cost, quick = sum(costs.values()), sum(node.op is ops.divide for node in costs) * machine.divides_quickly
        instructions = self.cost - quick * (ops.divide.cost - _QUICK_DIVISION)
        self.picoseconds = self.size * (instructions * _PICOSECONDS_PER_INSTRUCTION // self.lanes + 1)
        self.picoseconds += sum(each.size * (each.itemsize * _PICOSECONDS_PER_BYTE) for each in arrays if each.shape)
        self.per_instruction = self.size * (_PICOSECONDS_PER_INSTRUCTION // self.lanes)
        self._tile: Callable[[Loop], Tile] = cache(lambda loop: loop.strategy(program, loop, machine))
        self.is_small = self.picoseconds < _SHORTEST_TILE  # then its tiles are as large as they can be

    # Element-wise loops

    def elementwise(self, may_stream: bool) -> Plan:
        self.outer = merged(self.outer, lead=len(self.inputs))  # the first output
        has_channels = len(self.outer) > 1 and self.outer[0].length <= MOST_CHANNELS
        channel = self.outer.pop(0) if has_channels else self.absent
        columns = self._take_columns()
        rows, crossing = self._take_rows(columns)
        if crossing and not has_channels and rows.length >= _CROSSING_COLUMNS and columns.length < 2 * SHORT_AXIS:
            columns, rows = rows, columns  # more arrays may then be transposed, but the vectors are full

        loop = Loop(ElementwiseTile, self._accesses(columns, channel), int(channel.length))
        lacks_masks = self.machine.register_bytes < 64  # only AVX-512 has quick masked moves
        if not has_channels:
            is_contiguous = all(access.step in (0, 1) for access in loop.accesses)
            if is_contiguous and is_light(self.program, self.machine):
                loop = loop._replace(light=rows is self.absent or columns.length >= _LONG_RUN)
            if crossing:
                is_tiny = columns.length <= _TINY_SIDE and rows.length <= _TINY_SIDE
                # Without AVX-512, larger blocks or gathers of narrow elements compile slowly and run no faster.
                has_long_steps = any(access.step is None for access in loop.accesses)
                has_blocks = lacks_masks and (has_long_steps or rows.length >= _TINY_SIDE)
                self.lanes = min(self.lanes, _TINY_SIDE if is_tiny or has_blocks else SHORT_AXIS)
                loop = loop._replace(most_lanes=self.lanes)
            loop = self._transposing(self._storing_together(loop, columns, rows), columns, rows)
        if lacks_masks and rows is not self.absent:  # One comparison, so that other calls keep one class of layout.
            tile = self._tile(loop)
            longest = minimum(tile.lanes * tile.unroll - 1 + tile.overreads, self.size // _FEWEST_ROWS_TO_SPECIALISE)
            loop = loop._replace(short_rows=columns.length <= longest)
        if may_stream and self._should_stream(loop, columns):
            loop = loop._replace(accesses=(*loop.accesses[:-1], loop.accesses[-1]._replace(streams=True)))
        return self._finished(loop, channel, columns, rows, *self._tile_shape(loop, columns, rows, crossing))

    def _tile_shape(self, loop: Loop, columns: Axis, rows: Axis, crossing: bool) -> tuple[int, int]:
        """The most columns and rows."""
        if crossing and rows.length <= SHORT_AXIS:
            strides = [*map(abs, columns.strides)]
            if any(x.itemsize == 1 and 1 < stride <= MOST_CHANNELS for x, stride in zip(self.arrays, strides)):
                return _CROSSING_PIXELS, rows.length
            return _rounded_up(ceil_divide(_CROSSING_BYTES, reduce(maximum, strides)), _CROSSING_COLUMNS), rows.length
        if self.is_small or not (crossing or is_shared(self.picoseconds)):
            return columns.length, rows.length
        elements = self._tile_elements() // loop.channels
        if crossing:
            return _CROSSING_COLUMNS, minimum(elements // _CROSSING_COLUMNS, _MOST_CROSSING_ROWS)
        if columns.length > 2 * elements:
            return _rounded_up(elements, _TILE_ALIGNMENT), 1
        return columns.length, maximum(1, elements // columns.length)

    def _take_rows(self, columns: Axis) -> tuple[Axis, bool]:
        """The next axis; or one that *crosses* the columns: an array that is strided along them is denser along it.

        If the two would make a tiny tile, the longest axis stands in for that one.
        """
        if not self.outer:
            return self.absent, False
        strided = [at for at, array in enumerate(self.arrays) if abs(columns.strides[at]) > array.itemsize]
        for at in sorted(strided, key=lambda at: self.arrays[at].size, reverse=True):
            densest = min(range(len(self.outer)), key=lambda index: stride_key(self.outer[index].strides[at]))
            if 0 < abs(self.outer[densest].strides[at]) < abs(columns.strides[at]):
                is_tiny = columns.length * self.outer[densest].length < _SMALL_MATRIX[self.arrays[at].itemsize]
                is_batch = is_tiny and self.outer[self._longest()].length >= _CROSSING_COLUMNS
                return self.outer.pop(self._longest() if is_batch else densest), True
        too_few = len(self.outer) > 1 and columns.length * self.outer[0].length < _LONG_RUN
        return self.outer.pop(self._longest() if too_few else 0), False

    def _storing_together(self, loop: Loop, columns: Axis, rows: Axis) -> Loop:
        """Store together the outputs that are all the channels of one array, as the parts of a `stack` are."""
        first, outputs = len(self.inputs), self.arrays[len(self.inputs) :]
        count, itemsize = len(outputs), outputs[0].itemsize
        formats = {(node.type, array.swapped) for node, array in zip(self.program.outputs, outputs)}
        if not 1 < count <= MOST_CHANNELS or len(formats) > 1 or columns.strides[first] != count * itemsize:
            return loop
        axes = (columns, rows, *self.outer)
        if any(stride != axis.strides[first] for axis in axes for stride in axis.strides[first + 1 :]):
            return loop
        offsets = [array.address - outputs[0].address for array in outputs]
        # Every comparison of addresses becomes a condition of the layout class. Outputs that lie far apart leave
        # before the sort, which would otherwise make a new class for each order that they happen to have in memory.
        if any(abs(offset) >= count * itemsize for offset in offsets):
            return loop
        order = sorted(range(count), key=offsets.__getitem__)
        if any(offsets[number] - offsets[order[0]] != place * itemsize for place, number in enumerate(order)):
            return loop
        stores = (VectorAccess(count, swapped=outputs[0].swapped),) * count
        return loop._replace(accesses=(*loop.accesses[:first], *stores), stored_together=tuple(order))

    def _should_stream(self, loop: Loop, columns: Axis) -> bool:
        """Storing past the cache saves reading the output first, which pays once it is too large to stay there."""
        out, one_output = self.arrays[-1], len(self.arrays) == len(self.inputs) + 1
        simple = one_output and loop.channels == 1 and loop.accesses[-1].step == 1 and out.itemsize >= 4
        return (
            self.machine.streams
            and simple
            and not any(access.transposed for access in loop.accesses)
            and columns.length >= _FEWEST_STREAMED_COLUMNS
            and out.size >= _LAST_CACHE_BYTES // out.itemsize
            and out.address % out.itemsize == 0
        )

    # Loops with reductions

    def reducing(self) -> Plan:
        (axis,) = self.program.reductions[0].axes
        reduced = self.outer.pop(axis)
        lead = max(range(len(self.inputs)), key=lambda at: self.inputs[at].size if self.inputs[at].shape else 0)
        self.outer = merged(self.outer, lead)
        batch = self.outer[0] if self.outer else self.absent
        if reduced.length <= SHORT_AXIS:
            return self._along_batch_axis(reduced)
        if not 0 < abs(batch.strides[lead]) < abs(reduced.strides[lead]):
            return self._along_reduced_axis(reduced, self.absent)
        if batch.length > MOST_CHANNELS:
            return self._along_batch_axis(reduced)
        return self._along_reduced_axis(reduced, self.outer.pop(0))

    def _along_reduced_axis(self, reduced: Axis, channel: Axis) -> Plan:
        rows, channels = self.outer.pop(0) if self.outer else self.absent, int(channel.length)
        is_reduced = tuple(stride == 0 for stride in reduced.strides[len(self.inputs) :])
        loop = Loop(ReducedAxisTile, self._accesses(reduced, channel), channels, reduced=is_reduced)
        elements = reduced.length * channels
        height = rows.length if self.is_small else maximum(1, self._tile_elements() // elements)
        # With 16 registers, four rows of a costly formula spill, which outweighs their overlap at a quarter the length.
        spills = self.machine.register_bytes == 32 and self.cost > MOST_CHEAP_COST
        is_short = channels == 1 and reduced.length <= _LONGEST_INTERLEAVED // (4 if spills else 1)
        if is_short or (channels == 1 and self._gains_from_streams(loop, rows)):
            strategy = InterleavedReducedAxisTile if is_short else LongInterleavedTile
            loop = loop._replace(strategy=strategy, accesses=self._marking_repeated(loop, rows))
            # Bands of an odd number of rows seldom lie 2**n bytes apart, where they would share a set of the cache.
            height = height if self.is_small else _rounded_up(height, 2 * UNROLL) - UNROLL
        elif self._reads_once(loop) or elements > _LONGEST_PREFETCHED * (2 if all(is_reduced) else 1):
            loop = loop._replace(strategy=LongReducedAxisTile)
        if self._tile(loop).scratch_bytes(1, reduced.length) > _MOST_SAVED_BYTES:
            loop = loop._replace(saves=False)
        return self._finished(loop, channel, reduced, rows, reduced.length, height)

    def _gains_from_streams(self, loop: Loop, rows: Axis) -> bool:
        """Whether it waits for memory. Sums of floats are left out, as their bits must not depend on the other rows."""
        rounds = any(x.type.is_float and x.op not in _EXTREMES for x in self.program.reductions)
        if rounds or self.cost > MOST_CHEAP_COST or not self._reads_once(loop):
            return False
        read = sum(array.size * array.itemsize for array in self.inputs)
        return read >= _LAST_CACHE_BYTES and rows.length >= _TILES_WANTED * UNROLL

    def _marking_repeated(self, loop: Loop, rows: Axis) -> tuple[VectorAccess, ...]:
        """An input such as a bias, whose one row serves all the rows of a larger input, is loaded once for several."""
        largest, accesses = reduce(maximum, (array.size for array in self.inputs)), list(loop.accesses)
        for at, array in enumerate(self.inputs):
            accesses[at] = accesses[at]._replace(one_row=not rows.strides[at] and array.size < largest)
        return tuple(accesses)

    def _along_batch_axis(self, reduced: Axis) -> Plan:
        columns, is_short = self._take_columns(), reduced.length <= SHORT_AXIS
        width = columns.length
        if not self.is_small:
            width = _rounded_up(ceil_divide(self._tile_elements(), reduced.length), _BATCH_TILE_ALIGNMENT)
        is_general = is_short and columns is not self.absent and columns.length < _FEWEST_ROWS_TO_SPECIALISE
        accesses = self._for_any_short_length(columns, reduced) if is_general else self._accesses(columns, self.absent)
        # Which arrays are constant along the reduced axis. A length of 1 is treated as longer ones will be.
        stays = [reduced.length > 1 and stride == 0 for stride in reduced.strides]
        stays[: len(self.inputs)] = [stay or not array.shape for stay, array in zip(stays, self.inputs)]
        accesses = tuple(access._replace(one_row=stay) for access, stay in zip(accesses, stays))
        loop = Loop(BatchAxisTile, accesses, few_rows=is_general, reduced=tuple(stays[len(self.inputs) :]))
        if is_short and not is_general:
            loop = self._transposing(loop, columns, reduced)
        elif not is_short and self._reads_once(loop):
            loop, width = loop._replace(strategy=SweepingBatchAxisTile), _SWEPT_COLUMNS
        return self._finished(loop, self.absent, columns, reduced, width, reduced.length)

    def _reads_once(self, loop: Loop) -> bool:
        """Whether it makes a single pass, and stores only reductions."""
        return all(loop.reduced) and has_one_pass(self.program)

    def _for_any_short_length(self, columns: Axis, reduced: Axis) -> tuple[VectorAccess, ...]:
        """One loop for a few rows of any length from 1 up, so that a growing length is not compiled again and again.

        Rows of length 1 happen to be contiguous along the columns too. They are treated as longer ones will be.
        """
        accesses = []
        for array, stride, row_stride in zip(self.arrays, columns.strides, reduced.strides):
            step = 0 if stride == 0 else 1 if reduced.length > 1 and stride == array.itemsize else None
            is_dense = step is None and (reduced.length == 1 or row_stride == array.itemsize)
            transposed = self.lanes if is_dense and self.lanes <= SHORT_AXIS else 0
            accesses.append(VectorAccess(step, swapped=array.swapped, transposed=transposed))
        return tuple(accesses)

    # What both kinds share

    def _take_columns(self) -> Axis:
        """The fastest axis, unless it would leave most lanes empty."""
        if not self.outer:
            return self.absent
        too_short = len(self.outer) > 1 and self.outer[0].length <= MOST_CHANNELS
        return self.outer.pop(self._longest() if too_short else 0)

    def _longest(self) -> int:
        return max(range(len(self.outer)), key=lambda at: self.outer[at].length)

    def _accesses(self, columns: Axis, channel: Axis) -> tuple[VectorAccess, ...]:
        accesses = []
        for at, (array, stride, channel_stride) in enumerate(zip(self.arrays, columns.strides, channel.strides)):
            is_output = at >= len(self.inputs)
            # With one column any step will do, and a step of 1 is the likeliest to be compiled already.
            step = 1 if columns is self.absent and array.shape else _step(stride, array.itemsize)
            channel_step = None if channel is self.absent else _step(channel_stride, array.itemsize)
            channel_step = _channel_step(channel_step, int(channel.length), step, is_output)
            if is_output and not channel_step and step == 0:
                step = 1  # a reduced result, of which one element is stored
            elif is_output and not channel_step and step not in (1, -1) and self.machine.register_bytes < 64:
                step = None  # only AVX-512 has quick masked stores, which skip the gaps
            accesses.append(VectorAccess(step, channel_step, array.swapped))
        return tuple(accesses)

    def _transposing(self, loop: Loop, columns: Axis, rows: Axis) -> Loop:
        """Transpose, rather than gather, the arrays that are contiguous down the rows."""
        accesses = list(loop.accesses)
        for at, (access, array) in enumerate(zip(loop.accesses, self.arrays)):
            if access.step is None and rows.strides[at] == array.itemsize and self._can_transpose(array, columns, rows):
                at_once = self.lanes
                while at_once > 1 and rows.length <= at_once // 2:
                    at_once //= 2
                accesses[at] = access._replace(transposed=at_once)
        if tuple(accesses) == loop.accesses:
            return loop
        return loop._replace(accesses=tuple(accesses), few_rows=rows.length <= SHORT_AXIS)

    def _can_transpose(self, array: Layout, columns: Axis, rows: Axis) -> bool:
        """A block must fit in a buffer of few rows.

        Without AVX-512's masks the rows must fill a block, and narrow elements are slow to load at a row's masked end.
        """
        if self.lanes > SHORT_AXIS or self.machine.register_bytes == 64:
            return self.lanes <= SHORT_AXIS
        fills_block = rows.length >= transpose.block_height(self.machine, self.lanes, array.itemsize)
        return fills_block and (array.itemsize >= 4 or columns.length >= 2 * SHORT_AXIS)

    def _tile_elements(self) -> int:
        duration = minimum(maximum(self.picoseconds // _TILES_WANTED, _SHORTEST_TILE), _LONGEST_TILE)
        return maximum(_FEWEST_TILE_ELEMENTS, duration // (self.picoseconds // self.size))

    def _finished(self, loop: Loop, channel: Axis, columns: Axis, rows: Axis, width: int, height: int) -> Plan:
        """The plan with tiles of up to `width` columns and `height` rows, or of what a transposition buffer holds."""
        if any(access.transposed for access in loop.accesses):
            width, height = transpose.tile_shape(loop.few_rows)
        cuts = [self._cut(columns.length, width), self._cut(rows.length, height)]
        cuts += [Cut(1, axis.length) for axis in self.outer]
        scratch = self._tile(loop).scratch_bytes(cuts[1].length, cuts[0].length)
        return Plan(loop, channel, [columns, rows, *self.outer], cuts, scratch, self.picoseconds, self.per_instruction)

    def _cut(self, length: int, most: int) -> Cut:
        if always_equal(length, most) or (self.is_small and length <= most):  # a small call is spared the division
            return Cut(length, 1)
        return Cut(minimum(length, most), ceil_divide(length, most))


def _rounded_up(number: int, power_of_two: int) -> int:
    return (number + (power_of_two - 1)) & -power_of_two


def _step(stride: int, itemsize: int) -> int | None:
    """A stride in elements, if it is short enough to be compiled into the loop."""
    if stride == itemsize or (abs(stride) <= MOST_CHANNELS * itemsize and stride % itemsize == 0):
        return int(stride) // itemsize
    return None


def _channel_step(channel_step: int | None, channels: int, step: int | None, is_output: bool) -> int | None:
    """The step between channels if a column's are moved together, 0 if they are all one element, or else None."""
    if channel_step in (1, -1) and step and abs(step) >= channels:
        return channel_step if not is_output or abs(step) == channels else None  # a store must not cover gaps
    return channel_step if channel_step == 0 or (channel_step == 1 and step is None) else None
