"""Cut images into tiles for `loops`, and run them on the shared pool. A tile is a rectangle of one result."""

import ctypes
import itertools
import math
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from actkit.backends.cpu.codegen.machine import CACHE_LINE_BYTES, host
from actkit.backends.cpu.runtime import abi, jit, job, pool
from actkit.image import loops, weights
from actkit.image.loops import Copy, Pass, Tile
from actkit.image.weights import Arithmetic, Axis, Filter, Job

_STRIP_BYTES, _MIDDLE_BYTES = 1 << 17, 1 << 19  # a tile's buffers keep to these, unless a single window is larger
_MOST_CHANNELS = 64  # in one tile
_SPARSEST = 4  # a row is read with its gaps if they make it at most this many times as long, and else gathered
_PICOSECONDS_PER_ELEMENT = 250  # of the source or the result, whichever is larger


class Dimension(NamedTuple):
    length: int
    source_stride: int
    target_stride: int


class Band(NamedTuple):
    """Some results along one axis, and the source pixels that cover their windows."""

    start: int  # from the first result that is wanted
    table: Any  # of these results
    low: int
    pixels: int


class Plan(NamedTuple):
    tiles: Any  # for each, an offset into the source, one into the target, and the address of its record
    scratch: int
    picoseconds: int
    kept_alive: list[Any]  # the records and the tables
    nbytes: int


def run(filter: Filter, jobs: Sequence[Job], threads: int) -> None:
    shares = -(-threads // len(jobs))
    plans = [_plan(filter, axes, old.shape, old.strides, new.strides, shares) for old, new, axes in jobs]
    bases = [(_address(source), _address(target), 0) for source, target, _ in jobs]
    tiles = np.concatenate([plan.tiles + base for plan, base in zip(plans, bases)])
    words = job.list_words(_compiled(filter.arithmetic), _address(tiles), len(tiles), 3 * 8)
    scratch, picoseconds = max([plan.scratch for plan in plans]), sum([plan.picoseconds for plan in plans])
    pool.run(bytearray(array("q", words)), scratch, picoseconds, lambda: threads)


def _address(array: Any) -> int:
    """`array.ctypes.data` takes several times as long."""
    return ctypes.c_int64.from_address(id(array) + abi.ARRAY_DATA).value


@cache
def _compiled(arithmetic: Arithmetic) -> int:
    abi.immortal(code := jit.Code(f"resize {arithmetic}", lambda: loops.source(arithmetic, host()), host()))
    return code.address("tile")


@weights.cached
def _table(filter: Filter, *axis: int) -> Any:
    table = weights.table(filter, *axis)
    if loops.takes_pairs(filter.arithmetic, host()):
        table["weights"] = loops.paired(table["weights"])
    return table


@weights.cached
def _plan(
    filter: Filter, axes: tuple[Axis, Axis], shape: Sequence[int], old: Sequence[int], new: Sequence[int], threads: int
) -> Plan:
    """`old` and `new` are strides. Whichever axis is nearer to contiguous in the source counts as going across."""

    def distance(each: Dimension) -> float:
        return abs(each.source_stride) if each.length > 1 else math.inf

    dimensions = [*map(Dimension, shape, old, new)]
    across, down = sorted(axes, key=lambda axis: distance(dimensions[axis.number]))
    row, column = dimensions[down.number], dimensions[across.number]
    outer = sorted((each for at, each in enumerate(dimensions) if at not in (down.number, across.number)), key=distance)
    channel = outer.pop(0) if outer and distance(outer[0]) < distance(column) else Dimension(1, 0, 0)
    group = min(channel.length, _MOST_CHANNELS)
    planes = math.prod(each.length for each in outer) * -(-channel.length // group)

    # Each axis is measured in the source or in the result, whichever is longer.
    height, width = ((axis.stop - axis.start) * max(axis.old / axis.new, 1) for axis in (down, across))
    picoseconds = int(planes * group * height * width * _PICOSECONDS_PER_ELEMENT)
    shares = -(-min(threads, picoseconds // pool.PICOSECONDS_PER_THREAD + 1) // planes)
    pixel_bytes = group * filter.arithmetic.middle.bits // 8
    columns = _bands(filter, across, width * pixel_bytes * loops.strip_rows(host()) / _STRIP_BYTES)
    middle_bytes = height * len(columns[0].table) * pixel_bytes
    rows = _bands(filter, down, shares * math.ceil(middle_bytes / _MIDDLE_BYTES / shares))

    tiles, records, scratch = [], [], 0
    for first, vertical, horizontal in itertools.product(range(0, channel.length, group), rows, columns):
        channels = Dimension(min(group, channel.length - first), *channel[1:])
        source, record, size = _record(filter.arithmetic, down is axes[0], vertical, horizontal, row, column, channels)
        target = vertical.start * row.target_stride + horizontal.start * column.target_stride
        tiles.append((source + first * channel[1], target + first * channel[2], record.buffer_info()[0]))
        records.append(record)
        scratch = max(scratch, size)
    repeated = np.array(tiles, np.int64)
    for length, *strides in (each for each in outer if each.length > 1):
        repeated = (repeated + np.outer(np.arange(length), [*strides, 0])[:, None]).reshape(-1, 3)
    tables = [band.table for band in rows + columns]
    nbytes = sum(each.nbytes for each in (repeated, *tables)) + 8 * len(record) * len(records)
    return Plan(repeated, scratch, picoseconds, records + tables, nbytes)


def _bands(filter: Filter, axis: Axis, count: float) -> list[Band]:
    table, bands = _table(filter, *axis[1:]), []
    step = -(-len(table) // math.ceil(count))
    for start in range(0, len(table), step):
        part = table[start : start + step]
        low, high = part["first"].item(0), part["first"].item(-1) + part["count"].item(-1)
        bands.append(Band(start, part, low, high - low))
    return bands


def _record(
    arithmetic: Arithmetic,
    is_down_first: bool,
    down: Band,
    across: Band,
    row: Dimension,
    column: Dimension,
    channel: Dimension,
) -> tuple[int, "array[int]", int]:
    """Where a tile starts in the source, its record, and the scratch memory that it needs."""
    lanes, size, middle_size = loops.strip_rows(host()), arithmetic.pixel.bits // 8, arithmetic.middle.bits // 8
    channels, results, pitch = channel.length, len(across.table), row.source_stride

    # A row is read from its lowest address on, and the steps pick its pixels and channels out of the strip.
    x_step, c_step = column.source_stride // size, channel.source_stride // size
    reaches = (across.pixels - 1) * x_step, (channels - 1) * c_step
    span, first = abs(reaches[0]) + abs(reaches[1]) + 1, -min(reaches[0], 0) - min(reaches[1], 0)
    is_in_place = lanes <= span <= _SPARSEST * across.pixels * channels and (is_down_first or down.pixels >= lanes)
    if is_staged := not is_in_place or bool(column.source_stride % size or channel.source_stride % size):
        x_step, c_step, first, span = channels, 1, 0, max(across.pixels * channels, lanes)
        pitch = _padded(span * size)
    copy_in = _copy(
        (row.source_stride, pitch),
        Dimension(across.pixels, column.source_stride, channels * size),
        Dimension(channels, channel.source_stride, size),
    )

    # The result's rows take the target's order, with the channels side by side or one after another.
    width = max(results * channels, lanes)
    new_x_step, new_c_step = (1, results) if column.target_stride == size else (channels, 1)
    middle_pitch, new_pitch = _padded((span if is_down_first else width) * middle_size), _padded(width * size)
    copy_out = _copy(
        (new_pitch, row.target_stride),
        Dimension(results, new_x_step * size, column.target_stride),
        Dimension(channels, new_c_step * size, channel.target_stride),
    )

    # `before` and `after` are the sizes of an element on either side of the pass across.
    before, after = (middle_size, size) if is_down_first else (size, middle_size)
    strides = (pitch, middle_pitch, span) if is_down_first else (middle_pitch, new_pitch, width)
    going_down = _pass(down, 0, *strides, after, before)
    strides = x_step * lanes * before, new_x_step * lanes * after, channels * lanes
    going_across = _pass(across, first * lanes * before, *strides, c_step * before, new_c_step * after)

    rows = max(down.pixels, lanes)
    strips, middle = (span * lanes * before, width * lanes * after), (lanes if is_down_first else rows) * middle_pitch
    *buffers, end = itertools.accumulate(
        [0, is_staged * rows * pitch, *map(_padded, strips), middle, lanes * new_pitch]
    )
    tile = Tile(is_down_first, rows, is_staged * down.pixels, pitch, span, width, middle_pitch, *buffers)
    source = down.low * row.source_stride + across.low * column.source_stride - first * size
    return source, array("q", (*tile, *going_down, *going_across, *copy_in, *copy_out)), end


def _pass(band: Band, start: int, stride: int, *rest: int) -> Pass:
    return Pass(_address(band.table), band.table.itemsize, len(band.table), start - band.low * stride, stride, *rest)


def _copy(pitches: tuple[int, int], column: Dimension, channel: Dimension) -> Copy:
    """Pixels that lie end to end on both sides are one run. Otherwise the channels are innermost if they are many."""
    if column[1:] == (channel.length * channel.source_stride, channel.length * channel.target_stride):
        return Copy(*pitches, 1, 0, 0, column.length * channel.length, *channel[1:])
    outer, inner = (column, channel) if channel.length > min(column.length, 31) else (channel, column)
    return Copy(*pitches, *outer, *inner)


def _padded(count: int) -> int:
    """An odd number of cache lines, so that rows this far apart do not compete for the same sets."""
    return -(-count // CACHE_LINE_BYTES) * CACHE_LINE_BYTES | CACHE_LINE_BYTES
