"""Choose a loop for the arrays' layouts, and cut the work into tiles."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from actkit.backends.cpu.access import Access
from actkit.backends.cpu.machine import Machine
from actkit.backends.cpu.rows import kept_values
from actkit.backends.cpu.tile import Loop, groups_for, lanes_for
from actkit.backends.memory import broadcast_strides
from actkit.graph import types
from actkit.graph.program import Program, Shape

_MOST_CHANNELS = 4  # also the longest step that is loaded whole and shuffled, rather than gathered
_SHORT_ROW = 16
_MOST_SCRATCH_ACROSS = 1 << 20  # bytes; past this, costly values are computed again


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
        steps = ", ".join("gathered" if access.step is None else str(access.step) for access in self.loop.accesses)
        return (
            f"{self.loop.kind} over {' x '.join(str(axis.length) for axis in self.axes[::-1])}, "
            f"{self.loop.channels} channel(s), column steps {steps}, tiles of {self.tile[1]} x {self.tile[0]}"
        )


def plan(program: Program, shape: Shape, arrays: Sequence[Any], machine: Machine) -> Plan:
    """`arrays` are the inputs and then the outputs. Any reductions are over one axis."""
    axes = list(map(Axis, shape, zip(*(broadcast_strides(array, len(shape)) for array in arrays))))
    spare = Axis(1, (0,) * len(arrays))
    size, lanes = math.prod(shape), lanes_for(program, machine)
    traffic = sum(array.size * array.itemsize for array in arrays)
    nanoseconds = size * program.cost * 0.25 / lanes + traffic * 0.04
    # Many tiles balance the threads and let Ctrl-C in; large ones keep threads out of each other's pages.
    per_tile = max(1024, int(size * min(max(nanoseconds / 16, 20e3), 500e3) / nanoseconds))
    inputs = len(program.inputs)

    if not program.reductions:
        axes = _merged(axes, inputs)
        channel = axes.pop(0) if len(axes) > 1 and axes[0].length <= _MOST_CHANNELS else spare
        columns = _take_columns(axes) or spare
        accesses = _accesses(arrays, inputs, columns, channel)
        rows, crossing = _take_rows(axes, columns, arrays)
        rows = rows or spare
        if not crossing:
            tile = _tile(columns, per_tile // channel.length)
        elif any(access.step is None for access in accesses):
            tile = 64, max(1, min(per_tile // 64, 1024))  # a transposition: the lines gathered must stay in cache
        else:
            tile = 2048, rows.length
        return Plan(
            Loop("elementwise", accesses, channel.length), channel, [columns, rows, *axes], tile, 0, nanoseconds
        )

    reduced = axes.pop(program.reductions[0].attr)
    lead = max(range(inputs), key=lambda at: arrays[at].size)
    axes = _merged(axes, lead)
    turn = lanes * groups_for(program)
    contiguous = not axes or axes[0].length < 8 or abs(reduced.strides[lead]) <= abs(axes[0].strides[lead])
    if reduced.length > _SHORT_ROW and (contiguous or not axes[0].strides[lead]):
        columns, rows = reduced, axes.pop(0) if axes else spare
        accesses = _accesses(arrays, inputs, columns, spare)
        loop, places = Loop("along", accesses), reduced.length + turn
        tile = reduced.length, max(1, per_tile // reduced.length)
    else:
        columns, rows, places = _take_columns(axes) or spare, reduced, reduced.length * turn
        loop = Loop("across", _accesses(arrays, inputs, columns, spare), keep=places * 8 <= _MOST_SCRATCH_ACROSS)
        tile = -(-per_tile // (reduced.length * turn)) * turn, reduced.length
    if (key := ("kept", loop)) not in program.cache:
        program.cache[key] = sum(types.BITS[node.type] // 8 for node in kept_values(program, loop))
    return Plan(loop, spare, [columns, rows, *axes], tile, program.cache[key] * places, nanoseconds)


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


def _take_rows(axes: list[Axis], columns: Axis, arrays: Sequence[Any]) -> tuple[Axis | None, bool]:
    """The next axis; or, crossing the columns, the one on which an array that they stride through is denser."""
    if not axes:
        return None, False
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
        elif channel.length > 1 and channel_stride == 0:
            channel_step = 0
        if is_output and not channel_step and step not in (1, -1, None):
            step = None if step else 1  # a store must not cover gaps; only a reduced result has no step
        accesses.append(Access(step, channel_step, not array.dtype.isnative))
    return tuple(accesses)
