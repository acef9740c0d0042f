"""Choose a loop for the arrays' layouts, and cut the work into tiles."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from actkit.backends.cpu.access import Access
from actkit.backends.cpu.machine import Machine
from actkit.backends.cpu.rows import BatchAxisTile, InterleavedReducedAxisTile, ReducedAxisTile
from actkit.backends.cpu.tile import ElementwiseTile, Loop, is_light, lanes_for
from actkit.backends.cpu.transpose import tile_shape
from actkit.backends.memory import broadcast_strides
from actkit.graph.program import Program, Shape

_MOST_CHANNELS = 4  # also the longest step that is loaded whole and shuffled, rather than gathered
_SHORT_ROW = 16
_LONGEST_ABREAST = 768  # so that the rows stay in the first-level cache
_LONGEST_KEPT_ACROSS = 4096  # each lane needs a row of scratch; past this, costly values are computed again
_LEAST_STREAMED = 1 << 25  # bytes


class Axis(NamedTuple):
    length: int
    strides: tuple[int, ...]  # of each array, in bytes


class Plan(NamedTuple):
    loop: Loop
    channel: Axis
    axes: list[Axis]  # the columns, the rows, and then the rest
    tile: tuple[int, int]  # columns and rows
    scratch: int  # bytes for each thread
    nanoseconds: float  # a rough guess at the time on one thread

    def __str__(self) -> str:
        steps = ", ".join(
            "transposed" if access.transposed else "gathered" if access.step is None else str(access.step)
            for access in self.loop.accesses
        )
        return (
            f"{self.loop.strategy.description}, over {' x '.join(str(axis.length) for axis in self.axes[::-1])}, "
            f"{self.loop.channels} channel(s), column steps {steps}, tiles of {self.tile[1]} x {self.tile[0]}"
        )


def plan(program: Program, shape: Shape, arrays: Sequence[Any], machine: Machine, *, fresh: bool = False) -> Plan:
    """`arrays` are the inputs and then the outputs, which may be `fresh` for each call. Reductions share one axis."""
    axes = list(map(Axis, shape, zip(*(broadcast_strides(array, len(shape)) for array in arrays))))
    size, lanes = math.prod(shape), lanes_for(program, machine)
    traffic = sum(array.size * array.itemsize for array in arrays)
    nanoseconds = size * program.cost * 0.25 / lanes + traffic * 0.04
    # Many tiles balance the threads and let Ctrl-C in; large ones keep threads out of each other's pages.
    per_tile = max(1024, int(size * min(max(nanoseconds / 16, 20e3), 500e3) / nanoseconds))
    spare = Axis(1, (0,) * len(arrays))
    choose = _reducing if program.reductions else _elementwise
    loop, (channel, columns, rows), tile = choose(program, axes, spare, arrays, per_tile)

    loop = _with_turns(loop, columns, rows, arrays, lanes, machine)
    scratch = loop.strategy.scratch_bytes(program, loop, machine, rows.length, columns.length)
    if any(access.transposed for access in loop.accesses):
        tile = tile_shape(loop.few_rows)
    elif (
        machine.streams
        and not program.reductions
        and not fresh
        and _should_stream(loop, columns, arrays, len(program.inputs))
    ):
        loop = loop._replace(accesses=(*loop.accesses[:-1], loop.accesses[-1]._replace(streams=True)))
    return Plan(loop, channel, [columns, rows, *axes], tile, scratch, nanoseconds)


_Choice = tuple[Loop, tuple[Axis, Axis, Axis], tuple[int, int]]  # its channels, columns and rows; and a tile's size


def _elementwise(program: Program, axes: list[Axis], spare: Axis, arrays: Sequence[Any], per_tile: int) -> _Choice:
    """Leaves in `axes` those that the tile function does not see."""
    inputs = len(program.inputs)
    axes[:] = _merged(axes, inputs)
    channel = axes.pop(0) if len(axes) > 1 and axes[0].length <= _MOST_CHANNELS else spare
    columns = _take_columns(axes) or spare
    accesses = _accesses(arrays, inputs, columns, channel)
    rows, crossing = _take_rows(axes, columns, arrays) if axes else (spare, False)
    if not crossing:
        tile = _tile(columns, per_tile // channel.length)
    elif rows.length > _SHORT_ROW:
        tile = 64, max(1, min(per_tile // 64, 1024))  # the lines that one row gathers from serve the next rows too
    else:
        tile = 2048, rows.length
    accesses = accesses if rows is spare else _noting_one_row(accesses, rows, arrays[:inputs])
    plain = channel is spare and all(access.step in (0, 1) for access in accesses)
    light = plain and (rows is spare or columns.length >= 256) and is_light(program)
    return Loop(ElementwiseTile, accesses, channel.length, light=light), (channel, columns, rows), tile


def _reducing(program: Program, axes: list[Axis], spare: Axis, arrays: Sequence[Any], per_tile: int) -> _Choice:
    inputs, reduced = len(program.inputs), axes.pop(program.reductions[0].attr)
    lead = max(range(inputs), key=lambda at: arrays[at].size)
    axes[:] = _merged(axes, lead)
    strided = axes and axes[0].length >= 8 and 0 < abs(axes[0].strides[lead]) < abs(reduced.strides[lead])
    if reduced.length > _SHORT_ROW and not strided:
        rows, accesses = axes.pop(0) if axes else spare, _accesses(arrays, inputs, reduced, spare)
        if reduced.length > _LONGEST_ABREAST:
            return (
                Loop(ReducedAxisTile, accesses),
                (spare, reduced, rows),
                (reduced.length, max(1, per_tile // reduced.length)),
            )
        accesses = _noting_one_row(accesses, rows, arrays[:inputs])
        return (
            Loop(InterleavedReducedAxisTile, accesses),
            (spare, reduced, rows),
            (reduced.length, (per_tile // reduced.length + 4) & -4),
        )
    columns = _take_columns(axes) or spare
    loop = Loop(BatchAxisTile, _accesses(arrays, inputs, columns, spare), saves=reduced.length <= _LONGEST_KEPT_ACROSS)
    return loop, (spare, columns, reduced), (-(-per_tile // (reduced.length * 64)) * 64, reduced.length)


def _noting_one_row(accesses: tuple[Access, ...], rows: Axis, inputs: Sequence[Any]) -> tuple[Access, ...]:
    largest = max((array.size for array in inputs), default=0)
    repeated = [at for at, array in enumerate(inputs) if not rows.strides[at] and array.size < largest]
    return tuple(access._replace(one_row=at in repeated) for at, access in enumerate(accesses))


def _with_turns(loop: Loop, columns: Axis, rows: Axis, arrays: Sequence[Any], lanes: int, machine: Machine) -> Loop:
    """Transpose, rather than gather, the arrays that are contiguous down the rows."""
    few_rows = rows.length <= _SHORT_ROW
    if (
        loop.channels > 1
        or lanes > 16
        or not (loop.strategy is ElementwiseTile or (loop.strategy is BatchAxisTile and few_rows))
    ):
        return loop
    accesses = tuple(
        access._replace(transposed=min(lanes, 1 << (rows.length - 1).bit_length()))
        # Only AVX-512 has masked moves for narrower elements.
        if access.step is None and stride == array.itemsize and (array.itemsize >= 4 or machine.register_bytes == 64)
        else access
        for access, array, stride in zip(loop.accesses, arrays, rows.strides)
    )
    return loop if accesses == loop.accesses else loop._replace(accesses=accesses, few_rows=few_rows)


def _should_stream(loop: Loop, columns: Axis, arrays: Sequence[Any], inputs: int) -> bool:
    """Storing past the cache saves reading the output first, which pays once it is too large to stay there."""
    out = arrays[-1]
    simple = len(arrays) == inputs + 1 and loop.channels == 1 and loop.accesses[-1].step == 1 and columns.length >= 4096
    if not simple or out.nbytes < _LEAST_STREAMED or out.itemsize < 4 or not out.flags.aligned:
        return False
    return not any(np.may_share_memory(array, out) for array in arrays[:-1])


def _merged(axes: list[Axis], lead: int) -> list[Axis]:
    """From the fastest in one array's memory to the slowest, joined wherever every array allows."""
    merged: list[Axis] = []
    for axis in sorted(
        (axis for axis in axes[::-1] if axis.length > 1), key=lambda a: abs(a.strides[lead]) or math.inf
    ):
        if merged and all(a == b * merged[-1].length for a, b in zip(axis.strides, merged[-1].strides)):
            merged[-1] = Axis(merged[-1].length * axis.length, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def _take_columns(axes: list[Axis]) -> Axis | None:
    """The fastest axis, unless it would leave most lanes empty."""
    if not axes:
        return None
    longest = max(range(len(axes)), key=lambda at: axes[at].length)
    return axes.pop(longest if axes[0].length <= _MOST_CHANNELS else 0)


def _take_rows(axes: list[Axis], columns: Axis, arrays: Sequence[Any]) -> tuple[Axis, bool]:
    """The next axis; or, crossing the columns, the one on which an array that they stride through is denser."""
    for at in sorted(range(len(arrays)), key=lambda at: -arrays[at].size):
        densest = min(range(len(axes)), key=lambda index: abs(axes[index].strides[at]) or math.inf)
        if 0 < abs(axes[densest].strides[at]) < abs(columns.strides[at]):
            return axes.pop(densest), True
    few = columns.length * axes[0].length < 256  # then finding each tile would take longer than computing it
    return axes.pop(max(range(len(axes)), key=lambda at: axes[at].length) if few else 0), False


def _tile(columns: Axis, elements: int) -> tuple[int, int]:
    if columns.length > 2 * elements:
        return -(-elements // 256) * 256, 1
    return columns.length, max(1, elements // columns.length)


def _accesses(arrays: Sequence[Any], inputs: int, columns: Axis, channel: Axis) -> tuple[Access, ...]:
    accesses = []
    for at, (array, stride, channel_stride) in enumerate(zip(arrays, columns.strides, channel.strides)):
        size, is_output = array.itemsize, at >= inputs
        step = stride // size if stride % size == 0 and abs(stride) <= _MOST_CHANNELS * size else None
        if columns.length == 1 and array.ndim:
            step = 1  # any will do, and this one is compiled already
        channel_step = None
        if channel.length > 1 and abs(channel_stride) == size and step and abs(step) >= channel.length:
            channel_step = channel_stride // size if not is_output or abs(step) == channel.length else None
        elif channel.length > 1 and channel_stride == size and step is None:
            channel_step = 1
        elif channel.length > 1 and channel_stride == 0:
            channel_step = 0
        if is_output and not channel_step and step not in (1, -1, None):
            step = None if step else 1  # a store must not cover gaps; only a reduced result has no step
        accesses.append(Access(step, channel_step, not array.dtype.isnative))
    return tuple(accesses)
