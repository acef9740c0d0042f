"""The CPU's tile function, which lays out its scratch memory and calls `loops` for both passes.

A tile is a rectangle of one result. Its record is a `Band` down, a `Band` across, the `Dimension` of its channels, and
whether it goes down first, in 64-bit words. All else is worked out here, where it costs a new size of image nothing.
"""

import itertools
from typing import Any, NamedTuple

from actkit.backends.cpu.codegen.builder import I64, POINTER, VOID, Value, i32
from actkit.backends.cpu.codegen.machine import CACHE_LINE_BYTES, Machine
from actkit.image.loops import CHUNK, Dimension, Loops
from actkit.image.weights import Arithmetic
from actkit.ir.types import DType

_SPARSEST = 4  # a row is read with its gaps if they make it at most this many times as long, and else copied first


class Band(NamedTuple):
    """Some results along one axis."""

    table: Any  # the address of the first one's weights
    table_pitch: Any
    results: Any
    source_stride: Any
    target_stride: Any


class _Pass(NamedTuple):
    reads: DType
    writes: DType
    has_gain: bool


def source(arithmetic: Arithmetic, machine: Machine) -> str:
    """A module with `measure` and `tile`, whose arrays are an item of a `Plan`'s tiles, the source and the target."""
    writer = _Tile(arithmetic, machine, {})
    return writer.module(writer.tile(), _Tile(arithmetic, machine, writer.others).measure())


def _padded(count: Any) -> Any:
    """An odd number of cache lines, so that rows this far apart do not compete for the same sets."""
    return (count + CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES | CACHE_LINE_BYTES


class _Tile(Loops):
    def measure(self) -> str:
        """`measure(record)` gives the bytes of scratch memory that the tile needs."""
        return self.function("measure", [record := Value(POINTER, "%record")], self.lay_out(record)[-1])

    def cover(self, band: Band) -> tuple[Any, Any, Any]:
        """The first source pixel that a band reads, how many it spans, and its longest window."""
        low, (end, taps) = self.window(band.table)[0], (self.variable(0), self.variable(0))
        with self.range(0, band.results, 1, end, taps) as index:
            first, count = self.window(self.offset(band.table, index, band.table_pitch))
            end.set(first + count)
            taps.set(self.maximum(count, taps.value))
        return low, end.value - low, taps.value

    def lay_out(self, record: Value) -> list[Any]:
        """Decide how rows are read, and give the offsets of the buffers in scratch memory, and of their end."""
        words = [self.load_word(record, at, POINTER if at in (0, 5) else I64) for at in range(14)]
        self.down, self.across, self.channel = Band(*words[:5]), Band(*words[5:10]), Dimension(*words[10:13])
        down, across, channels, self.is_down_first = self.down, self.across, words[10], words[13] > 0
        lanes, size, middle_size = self.lanes, self.arithmetic.pixel.bits // 8, self.arithmetic.middle.bits // 8
        (self.top, self.height, _), (self.left, self.pixels, taps) = self.cover(down), self.cover(across)

        # A row is read from its lowest address on, and the steps pick its pixels and channels out of the strip.
        x_step, c_step = across.source_stride // size, self.channel.source_stride // size
        span, dense = (self.pixels - 1) * abs(x_step) + (channels - 1) * abs(c_step) + 1, self.pixels * channels
        is_aligned = self.equal((across.source_stride | self.channel.source_stride) & size - 1, 0)
        is_large = (span >= lanes) & (self.is_down_first | (self.height >= lanes))
        self.is_in_place = in_place = is_aligned & is_large & (span <= _SPARSEST * dense)
        self.x_step, self.c_step = self.where(in_place, x_step, channels), self.where(in_place, c_step, 1)
        self.span = self.where(in_place, span, self.maximum(dense, lanes))
        self.pitch = self.where(in_place, down.source_stride, _padded(self.span * size))

        # Where windows lie far apart, as they can without antialiasing, the pass down gathers them end to end.
        self.window_span = ((taps - 1) * abs(self.x_step) + (channels - 1) * abs(self.c_step) + CHUNK) & -CHUNK
        gathered = across.results * self.window_span
        self.gathers = self.is_down_first & (gathered >= lanes) & (4 * gathered < 3 * self.span)
        self.length = self.where(self.gathers, gathered, self.span)  # of a row that the pass across reads

        self.width, self.rows = self.maximum(across.results * channels, lanes), self.maximum(self.height, lanes)
        self.middle_pitch = _padded(self.where(self.is_down_first, self.length, self.width) * middle_size)
        self.new_pitch, strip_bytes = _padded(self.width * size), lanes * max(size, middle_size)
        lists = down.results * 8, across.results * 8, self.length
        staged = self.where(in_place, 0, self.rows * self.pitch)
        middle = self.where(self.is_down_first, lanes, self.rows) * self.middle_pitch
        sizes = *lists, staged, self.length * strip_bytes, self.width * strip_bytes, middle, lanes * self.new_pitch
        return [0, *itertools.accumulate(map(_padded, sizes))]

    def tile(self) -> str:
        pointers, scratch = Value(POINTER, "%pointers"), Value(POINTER, "%scratch")
        item, *bases = (self.load_word(pointers, at, POINTER) for at in range(3))
        source, target = (self.offset(base, self.load_word(item, at)) for at, base in enumerate(bases))
        record = self.load_word(item, 2, POINTER)
        buffers = [self.offset(scratch, offset) for offset in self.lay_out(record)[:-1]]
        rows_at, columns_at, chunks, staged, strip, summed, middle, result = buffers
        down, across, channel, lanes = self.down, self.across, self.channel, self.lanes
        pixel, between = self.arithmetic.pixel, self.arithmetic.middle
        first, second = _Pass(pixel, between, False), _Pass(between, pixel, self.arithmetic.gain > 1)
        size, middle_size = pixel.bits // 8, between.bits // 8

        source = self.offset(source, self.top * down.source_stride + self.left * across.source_stride)
        rows = Dimension(self.where(self.is_in_place, 0, self.height), down.source_stride, self.pitch)
        columns = Dimension(self.pixels, across.source_stride, channel.length * size)
        self.copy_pixels(source, staged, rows, columns, channel._replace(target_stride=size))
        lowest = self.lowest(self.pixels)
        source = self.where(self.is_in_place, self.offset(source, lowest, size), staged)
        self.place_windows(rows_at, columns_at, chunks, lowest)

        # The result's rows take the target's order, with the channels side by side or one after another.
        is_planar = self.equal(across.target_stride, size)
        x_step, c_step = self.where(is_planar, 1, channel.length), self.where(is_planar, across.results, 1)
        run = self.where(is_planar, across.results, across.results * channel.length)
        is_packed = self.equal(channel.target_stride, size) & self.equal(across.target_stride, channel.length * size)
        has_long_runs, is_across_first = (is_planar | is_packed) & (run >= lanes), self.equal(self.is_down_first, 0)

        def sum_down(each: _Pass, old: Value, pitch: Any, new: Value, new_pitch: Any, *extent: Any) -> None:
            """The results from `row` to `stop` go to `new`. `extent` is a row's length, and any chunks to gather."""
            new, steps = self.offset(new, 0 - row, new_pitch), (each.reads.bits // 8, each.writes.bits // 8)
            operands = old, new, *down[:2], rows_at, pitch, new_pitch, extent[0], *steps, *extent[1:]
            self.run(Loops.sum, each, row, stop, *operands)

        def sum_across(each: _Pass, old: Value, pitch: Any) -> None:
            """A strip of rows goes to `summed`, still transposed."""
            before, after = each.reads.bits // 8, each.writes.bits // 8
            self.run(Loops.transpose, [each.reads], old, pitch, strip, lanes * before, lanes, self.length)
            steps = self.x_step * lanes * before, x_step * lanes * after, channel.length * lanes
            operands = strip, summed, *across[:2], columns_at, *steps, self.c_step * before, c_step * after
            # The hardware does not prefetch so many rows at once, so each part of the sums asks for one of the next.
            parts, ahead = (1, 0) if old is middle else (lanes, self.span * before)
            step = self.ceil_divide(across.results, parts)
            with self.range(0, parts, 1) as part:
                with self.range(0, ahead, CACHE_LINE_BYTES) as at:
                    line = self.offset(old, (part + lanes) * pitch + at)
                    self.call(VOID, "llvm.prefetch.p0", line, i32(0), i32(3), i32(1))  # read, all levels, data
                self.run(Loops.sum, each, part * step, self.minimum(part * step + step, across.results), *operands)

        with self.if_(is_across_first), self.blocks(self.rows, lanes) as row:
            sum_across(first, self.offset(source, row, self.pitch), self.pitch)
            new = self.offset(middle, row, self.middle_pitch), self.middle_pitch
            self.run(Loops.transpose, [between], summed, lanes * middle_size, *new, self.width, lanes)
        with self.range(0, down.results, lanes) as row:
            stop, top = self.minimum(row + lanes, down.results), self.offset(target, row, down.target_stride)
            with self.if_(self.is_down_first):
                for gathers in range(2):
                    with self.if_(self.equal(self.gathers, gathers)):
                        sum_down(first, source, self.pitch, middle, self.middle_pitch, self.length, *[chunks][:gathers])
                sum_across(second, middle, self.middle_pitch)
            # The last step writes whole vectors and, if it transposes, whole strips. Less than that goes by `result`.
            is_direct = has_long_runs & (is_across_first | (row + lanes <= down.results))
            new_pitch = self.where(is_direct, down.target_stride, self.new_pitch)
            length = self.where(is_direct, run, self.width)
            with self.range(0, self.where(is_direct & is_planar, channel.length, 1), 1) as plane:
                new = self.where(is_direct, self.offset(top, plane, channel.target_stride), result), new_pitch
                with self.if_(self.is_down_first):
                    old = self.offset(summed, plane * run, lanes * size)
                    self.run(Loops.transpose, [pixel], old, lanes * size, *new, length, lanes)
                with self.if_(is_across_first):
                    sum_down(second, self.offset(middle, plane * run, middle_size), self.middle_pitch, *new, length)
            rows = Dimension(self.where(is_direct, 0, stop - row), self.new_pitch, down.target_stride)
            columns = Dimension(across.results, x_step * size, across.target_stride)
            self.copy_pixels(result, top, rows, columns, channel._replace(source_stride=c_step * size))
        unused = Value(POINTER, "%strides"), Value(I64, "%rows"), Value(I64, "%columns")
        return self.function("tile", [pointers, *unused, scratch])

    def lowest(self, pixels: Any) -> Any:
        """The lowest element of so many pixels in a row, counted from the first channel of the first one."""
        return self.minimum((pixels - 1) * self.x_step, 0) + self.minimum((self.channel.length - 1) * self.c_step, 0)

    def place_windows(self, rows_at: Value, columns_at: Value, chunks: Value, lowest: Any) -> None:
        """List the offset of each window in what its pass reads, and the chunks of a row that a gather loads."""
        size, middle_size = (type.bits // 8 for type in self.arithmetic[:2])
        pitch = self.where(self.is_down_first, self.pitch, self.middle_pitch)
        with self.range(0, self.down.results, 1) as index:
            first, _ = self.window(self.offset(self.down.table, index, self.down.table_pitch))
            self.store_word((first - self.top) * pitch, rows_at, index)
        vector_bytes = self.where(self.is_down_first, middle_size, size) * self.lanes
        with self.range(0, self.across.results, 1) as index:
            first, count = self.window(self.offset(self.across.table, index, self.across.table_pitch))
            place = (first - self.left) * self.x_step - lowest
            old, new = self.minimum(place + self.lowest(count), self.span - self.window_span), index * self.window_span
            with self.range(0, self.where(self.gathers, self.window_span, 0), CHUNK) as at:
                self.store_word((old + at) * size, chunks, (new + at) // CHUNK)
            self.store_word(self.where(self.gathers, place - old + new, place) * vector_bytes, columns_at, index)

    def copy_pixels(self, source: Value, target: Value, rows: Dimension, column: Dimension, channel: Dimension) -> None:
        """Pixels that lie end to end on both sides are one run. Otherwise the channels are innermost if many."""
        tests = [self.equal(own, channel.length * stride) for own, stride in zip(column[1:], channel[1:])]
        is_one_run, are_many = tests[0] & tests[1], channel.length > self.minimum(column.length, 31)
        channel = channel._replace(length=channel.length * self.where(is_one_run, column.length, 1))
        column = column._replace(length=self.where(is_one_run, 1, column.length))
        pairs = [*zip(column, channel), *zip(channel, column)]
        self.run(Loops.copy, [], source, target, *rows, *(self.where(is_one_run | are_many, *pair) for pair in pairs))
