"""From the arrays' layouts to a loop with no reduction: the order of the axes, and how each array is reached.

The axes are sorted by the strides of the *lead*, the first output. For a uint8 image (N, H, W, 3) that is normalised
into (N, 3, H, W) with a mean for each channel, they are, from the fastest, H·W, the channels and N. The input's own
fastest axis is the second. As that is short, it is taken out of the loop, and a thread does whole pixels. Were it long,
the loop would go through tiles.
"""

import math
from collections.abc import Mapping, Sequence

from actkit.backends.cuda.codegen import tiles
from actkit.backends.cuda.codegen.grid import Grid
from actkit.backends.cuda.codegen.loop import ThreadLoop
from actkit.backends.cuda.codegen.operands import (
    MOST_UNROLLED,
    WARP,
    WIDE_BYTES,
    Access,
    index_type_for,
    is_aligned,
    with_values,
)
from actkit.ir.program import Program, broadcast
from actkit.schedule.layout import Axis, Layout, axes_of, merged
from actkit.schedule.symbolic import ceil_divide

_MOST_CHANNELS = 4
_CHUNKS = 2  # loads that a thread has in flight for each array; its set-up is then shared by twice the elements


class _Operands:
    """The operands' addresses and element sizes, in the order of the strides of an `Axis`."""

    def __init__(self, arrays: Mapping[int, Layout], count: int) -> None:
        self.arrays, self.layouts = list(arrays), with_values(arrays, count)
        self.starts, self.sizes = [each.address for each in self.layouts], [each.itemsize for each in self.layouts]

    def flipped(self, axis: Axis) -> Axis:
        """The same axis, run from its end."""
        self.starts = [start + stride * (axis.length - 1) for start, stride in zip(self.starts, axis.strides)]
        return Axis(axis.length, tuple(-stride for stride in axis.strides))


def plan(program: Program, arrays: Mapping[int, Layout]) -> Grid:
    """`arrays` has those of the inputs and outputs that are not passed by value, by their position among all."""
    lead = len(program.inputs)
    operands = _Operands(arrays, lead + len(program.outputs))
    axes = axes_of(broadcast(array.shape for array in arrays.values()), operands.layouts)
    axes = merged([operands.flipped(axis) if axis.strides[lead] < 0 else axis for axis in axes], lead)
    axes = axes or [Axis(1, tuple(operands.sizes))]
    full_size = [at for at in arrays if all(axis.strides[at] for axis in axes)]
    lanes = WIDE_BYTES // max(operands.sizes[at] for at in full_size)
    if program.cost <= MOST_UNROLLED:
        found = _in_pixels(operands, axes, full_size, lanes)
        if found := found or tiles.plan(arrays, operands.starts, axes, lanes, lead):
            return found
    if program.cost > MOST_UNROLLED or not _access(operands, lead, axes, lanes).is_wide:
        lanes = 1  # neighbouring threads then write neighbouring elements
    accesses = [_access(operands, at, axes, lanes) for at in range(len(operands.sizes))]
    channels = int(axes[0].length) if Access.CYCLIC in accesses else 1
    chunks = 1 if lanes == 1 else 3 if channels == 3 else _CHUNKS  # a warp's share must be whole pixels
    straddles = len(axes) > 1 and axes[0].length % lanes != 0
    loop = ThreadLoop(tuple(accesses), lanes, chunks, channels, False, len(axes), straddles, index_type_for(axes))
    count = math.prod(axis.length for axis in axes)
    strided = [at for at in arrays if accesses[at] is not Access.DENSE]
    geometry = {"count": count} | loop.axes.geometry(axes, strided)
    threads = count if lanes == 1 else ceil_divide(count, WARP * chunks * lanes) * WARP
    return Grid(loop, operands.starts, geometry, threads)


def _access(operands: _Operands, at: int, axes: Sequence[Axis], lanes: int) -> Access:
    if at not in operands.arrays:
        return Access.VALUE
    address, size, strides = operands.starts[at], operands.sizes[at], [axis.strides[at] for axis in axes]
    if not is_aligned(size, address, strides):
        return Access.UNALIGNED
    alignment, lengths = min(WIDE_BYTES, lanes * size), [axis.length for axis in axes]
    if address % alignment == 0 and strides == [size * math.prod(lengths[:axis]) for axis in range(len(axes))]:
        return Access.DENSE
    if lanes > 1 and len(axes) == 2 and lengths[0] <= _MOST_CHANNELS and strides[1] == 0:
        return Access.CYCLIC
    if lanes == 1 or (len(axes) > 1 and lengths[0] % lanes != 0):
        return Access.STRIDED
    if strides[0] == size and is_aligned(alignment, address, strides[1:]):
        return Access.ROWS
    return Access.REPEATED if strides[0] == 0 else Access.STRIDED


def _in_pixels(operands: _Operands, axes: list[Axis], full_size: list[int], lanes: int) -> Grid | None:
    """For channels that are interleaved in one array and lie in planes in another."""

    def is_interleaved(at: int, channels: Axis, pixels: Axis) -> bool:
        size = operands.sizes[at]
        return abs(channels.strides[at]) == size and pixels.strides[at] == channels.length * size

    for number in range(len(axes) if len(axes) > 1 else 0):
        channels, others = axes[number], axes[:number] + axes[number + 1 :]
        if channels.length > _MOST_CHANNELS or others[0].length % lanes != 0:
            continue
        interleaved = [at for at in full_size if is_interleaved(at, channels, others[0])]
        if interleaved and any(others[0].strides[at] == operands.sizes[at] for at in full_size):
            break
    else:
        return None
    channels = operands.flipped(channels) if channels.strides[interleaved[0]] < 0 else channels  # as in BGR to RGB

    def access(at: int) -> Access:
        address, size, stride = operands.starts[at], operands.sizes[at], channels.strides[at]
        outer = [axis.strides[at] for axis in others[1:]]
        if at in interleaved and stride > 0:
            whole = lanes * size * int(channels.length)
            if is_aligned(min(WIDE_BYTES, whole & -whole), address, outer):
                return Access.PIXELS
        if not is_aligned(size, address, [stride]):
            return Access.UNALIGNED
        found = _access(operands, at, others, lanes)
        if found.is_wide and stride % min(WIDE_BYTES, lanes * size) == 0:
            return Access.ROWS
        return Access.STRIDED if found.is_wide or found is Access.CYCLIC else found

    accesses, count = tuple(map(access, range(len(operands.sizes)))), math.prod(axis.length for axis in others)
    chunks = int(channels.length)
    loop = ThreadLoop(accesses, lanes, chunks, chunks, True, len(others), False, index_type_for(axes))
    geometry = {"count": count} | loop.axes.geometry(others, operands.arrays)
    geometry |= {f"channel_stride_of{at}": channels.strides[at] for at in operands.arrays}
    return Grid(loop, operands.starts, geometry, count // lanes)
