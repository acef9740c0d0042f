"""From the arrays' layouts to a loop with no reduction: the order of the axes, and how each array is reached.

The axes are sorted by the strides of the *lead*, the first output. For a uint8 image (N, H, W, 3) that is normalised
into (N, 3, H, W) with a mean for each channel, they are, from the fastest, H·W, the channels and N. The input's own
fastest axis is the second. As that is short, it is taken out of the loop, and a thread does whole pixels. Were it long,
the loop would go through tiles.
"""

import math
from collections.abc import Mapping, Sequence

from actkit.backends.cuda.codegen import tiles
from actkit.backends.cuda.codegen.grid import FlatAxes, Grid, index_type_for, inverse_of
from actkit.backends.cuda.codegen.loop import ThreadLoop
from actkit.backends.cuda.codegen.operands import WARP, WIDE_BYTES, Access
from actkit.ir.program import Program, broadcast
from actkit.schedule.layout import Axis, Layout, axes_of, merged
from actkit.schedule.symbolic import ceil_divide

MOST_SHARED_BYTES = 48 << 10  # that a kernel may declare
MOST_UNROLLED = 600  # operations; a costlier formula is not bound by memory, so copies would only slow the compiler
_MOST_CHANNELS = 4
_CHUNKS = 2  # loads that a thread has in flight for each array; its set-up is then shared by twice the elements
_TILE_SIDES = (64, 32)  # the first that fits in shared memory
_SHORTEST_TILED_SIDE = 16  # of the arrays; with less, most of a tile would be empty


class Layouts:
    """A kernel's inputs and then its outputs, as a planner sees them. An `Axis` has a stride for each."""

    def __init__(self, program: Program, arrays: Mapping[int, Layout]) -> None:
        self.numbers, self.arrays = range(len(program.inputs) + len(program.outputs)), list(arrays)
        self.layouts = [arrays.get(at, Layout((), (), 1, 0)) for at in self.numbers]  # a number has no axes
        self.starts, self.sizes = [each.address for each in self.layouts], [each.itemsize for each in self.layouts]
        self.domain = broadcast(array.shape for array in arrays.values())

    def flipped(self, axis: Axis) -> Axis:
        """The same axis, run from its end."""
        self.starts = [start + stride * (axis.length - 1) for start, stride in zip(self.starts, axis.strides)]
        return Axis(axis.length, tuple(-stride for stride in axis.strides))

    def is_aligned(self, at: int, lanes: int, axes: Sequence[Axis]) -> bool:
        """Whether so many elements can move together from an operand's start, and from any place along these axes."""
        alignment = math.gcd(WIDE_BYTES, lanes * self.sizes[at])
        return all(each % alignment == 0 for each in (self.starts[at], *(axis.strides[at] for axis in axes)))

    def is_wide(self, at: int, lanes: int, along: Axis, others: Sequence[Axis]) -> bool:
        return along.strides[at] == self.sizes[at] and self.is_aligned(at, lanes, others)

    def forced_access(self, at: int, axes: Sequence[Axis]) -> Access | None:
        """That of a number or an unaligned array, which is the same in every kind of loop."""
        return Access.VALUE if at not in self.arrays else None if self.is_aligned(at, 1, axes) else Access.UNALIGNED


def plan(program: Program, arrays: Mapping[int, Layout]) -> Grid:
    """`arrays` has those of the inputs and outputs that are not passed by value, by their position among all."""
    operands, lead = Layouts(program, arrays), len(program.inputs)
    axes = axes_of(operands.domain, operands.layouts)
    axes = merged([operands.flipped(axis) if axis.strides[lead] < 0 else axis for axis in axes], lead)
    axes = axes or [Axis(1, tuple(operands.sizes))]
    full_size = [at for at in arrays if all(axis.strides[at] for axis in axes)]
    lanes, unrolls = WIDE_BYTES // max(operands.sizes[at] for at in full_size), program.cost <= MOST_UNROLLED
    if unrolls and (found := _in_pixels(operands, axes, full_size, lanes) or _in_tiles(operands, axes, lanes, lead)):
        return found
    if not unrolls or not _access(operands, lead, axes, lanes).is_wide:
        lanes = 1  # neighbouring threads then write neighbouring elements
    accesses = tuple(_access(operands, at, axes, lanes) for at in operands.numbers)
    channels = int(axes[0].length) if Access.CYCLIC in accesses else 1
    chunks = 1 if lanes == 1 else 3 if channels == 3 else _CHUNKS  # a warp's share must be whole pixels
    flat, straddles = FlatAxes("axis", len(axes)), len(axes) > 1 and axes[0].length % lanes != 0
    loop = ThreadLoop(accesses, index_type_for(axes), None, flat, lanes, chunks, channels, straddles=straddles)
    count = math.prod(axis.length for axis in axes)
    geometry = {"count": count} | flat.geometry(axes, [at for at in arrays if accesses[at] is not Access.DENSE])
    threads = count if lanes == 1 else ceil_divide(count, WARP * chunks * lanes) * WARP
    return Grid(loop, operands.starts, geometry, threads)


def _access(operands: Layouts, at: int, axes: Sequence[Axis], lanes: int) -> Access:
    if forced := operands.forced_access(at, axes):
        return forced
    lengths, strides = [axis.length for axis in axes], [axis.strides[at] for axis in axes]
    dense = [operands.sizes[at] * math.prod(lengths[:axis]) for axis in range(len(axes))]
    if operands.is_aligned(at, lanes, []) and strides == dense:
        return Access.DENSE
    if lanes > 1 and len(axes) == 2 and lengths[0] <= _MOST_CHANNELS and strides[1] == 0:
        return Access.CYCLIC
    if lanes == 1 or (len(axes) > 1 and lengths[0] % lanes != 0):
        return Access.STRIDED
    if operands.is_wide(at, lanes, axes[0], axes[1:]):
        return Access.ROWS
    return Access.REPEATED if strides[0] == 0 else Access.STRIDED


def _in_pixels(operands: Layouts, axes: list[Axis], full_size: list[int], lanes: int) -> Grid | None:
    """For channels that are interleaved in one array and lie in planes in another."""
    sizes = operands.sizes
    for number, channels in enumerate(axes if len(axes) > 1 else ()):
        pixels, *outer = others = axes[:number] + axes[number + 1 :]
        if channels.length > _MOST_CHANNELS or pixels.length % lanes != 0:
            continue
        adjacent = (at for at in full_size if abs(channels.strides[at]) == sizes[at])
        interleaved = [at for at in adjacent if pixels.strides[at] == channels.length * sizes[at]]
        if interleaved and any(pixels.strides[at] == sizes[at] for at in full_size):
            break
    else:
        return None
    channels = operands.flipped(channels) if channels.strides[interleaved[0]] < 0 else channels  # as in BGR to RGB
    chunks = int(channels.length)

    def access(at: int) -> Access:
        if at in interleaved and channels.strides[at] > 0 and operands.is_aligned(at, lanes * chunks, outer):
            return Access.PIXELS
        found = operands.forced_access(at, [channels]) or _access(operands, at, others, lanes)
        if found.is_wide and operands.is_aligned(at, lanes, [channels]):
            return Access.ROWS
        return Access.STRIDED if found.is_wide or found is Access.CYCLIC else found

    accesses, flat = tuple(map(access, operands.numbers)), FlatAxes("axis", len(others))
    loop = ThreadLoop(accesses, index_type_for(axes), None, flat, lanes, chunks, channels=chunks, in_pixels=True)
    geometry = {"count": math.prod(axis.length for axis in others)} | flat.geometry(others, operands.arrays)
    geometry |= {f"channel_stride_of{at}": channels.strides[at] for at in operands.arrays}
    return Grid(loop, operands.starts, geometry, geometry["count"] // lanes)


def _in_tiles(operands: Layouts, axes: list[Axis], lanes: int, lead: int) -> Grid | None:
    """For inputs that are transposed."""
    sizes, across = operands.sizes, axes[0]
    if len(axes) < 2 or across.length < _SHORTEST_TILED_SIDE or across.strides[lead] != sizes[lead]:
        return None
    forced = [operands.forced_access(at, axes) for at in operands.numbers]
    for number, down in enumerate(axes[1:], 1):
        outer = axes[1:number] + axes[number + 1 :]
        tiled = [at for at in range(lead) if not forced[at] and down.strides[at] == sizes[at] < abs(across.strides[at])]
        if tiled and down.length >= _SHORTEST_TILED_SIDE:
            break
    else:
        return None
    for side in _TILE_SIDES:
        if sum(side * tiles.pitch(side, sizes[at]) * sizes[at] for at in tiled) <= MOST_SHARED_BYTES:
            break
    else:
        return None
    lanes = min(lanes, side * side // tiles.BLOCK_SIZE)
    divides = across.length % lanes == 0 and down.length % lanes == 0
    lanes = lanes if divides and all(operands.is_wide(at, lanes, down, [across, *outer]) for at in tiled) else 1

    def access(at: int) -> Access:
        if at in tiled:
            return Access.TRANSPOSED
        return forced[at] or (Access.ROWS if operands.is_wide(at, lanes, across, axes[1:]) else Access.STRIDED)

    accesses, flat = tuple(map(access, operands.numbers)), FlatAxes("outer", len(outer))
    loop = tiles.TileLoop(accesses, index_type_for(axes), tiles.BLOCK_SIZE, flat, side, lanes)
    geometry = {"width": across.length, "height": down.length} | flat.geometry(outer, operands.arrays)
    for name, axis in (("across", across), ("down", down)):
        geometry[f"tiles_{name}"] = count = ceil_divide(axis.length, side)
        geometry[f"tiles_{name}_inverse"] = inverse_of(count)
        geometry |= {f"{name}_stride_of{at}": axis.strides[at] for at in operands.arrays}
    blocks = geometry["tiles_across"] * geometry["tiles_down"] * math.prod(axis.length for axis in outer)
    return Grid(loop, operands.starts, geometry, blocks)
