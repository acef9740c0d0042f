"""From the arrays' layouts to a loop: the order of the axes, and which arrays move 16 bytes at a time."""

import math
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from actkit.backends.layout import Axis, Layout, axes_of, merged
from actkit.backends.symbolic import ceil_divide, maximum
from actkit.graph.program import Program, Shape

WIDE_BYTES = 16
_MOST_UNROLLED = 600  # a costlier formula is not bound by memory, so copies of it would only slow the compiler


class Access(Enum):
    VALUE = "a number, passed by value"
    DENSE = "wide, in the loop's own order"
    ROWS = "wide, along the innermost axis"
    REPEATED = "one element for all of a thread's lanes"
    STRIDED = "element by element"
    UNALIGNED = "byte by byte"

    @property
    def is_wide(self) -> bool:
        return self in (Access.DENSE, Access.ROWS)

    @property
    def has_strides(self) -> bool:
        return self not in (Access.VALUE, Access.DENSE)


class ThreadLoop(NamedTuple):
    """All that the generated code depends on. Lengths and strides are run-time arguments."""

    accesses: tuple[Access, ...]  # the inputs', then the outputs'
    lanes: int  # consecutive elements that one thread computes
    ndim: int
    straddles: bool  # whether a thread's lanes can run past the end of the innermost axis
    index_type: str  # the type of counts and offsets; dividing 64-bit ones is several times slower


class Grid(NamedTuple):
    loop: ThreadLoop
    starts: dict[int, int]  # for each operand that is an array, the address of the loop's first element
    geometry: list[int]  # the element count, each length but the outermost, then the strides of those that have any
    threads: int


class _Walk(NamedTuple):
    """How the loop passes through one array."""

    address: int
    itemsize: int
    strides: list[int]


def plan(program: Program, domain: Shape, arrays: Mapping[int, Layout]) -> Grid:
    """`arrays` has those of the inputs and outputs that are not passed by value, by their position among all."""
    lead = len(program.inputs)
    lengths, walks = _arranged(domain, arrays, lead)
    lanes = WIDE_BYTES // max(walk.itemsize for walk in walks.values() if all(walk.strides))
    if program.cost > _MOST_UNROLLED or not _access(walks[lead], lengths, lanes).is_wide:
        lanes = 1  # neighbouring threads then write neighbouring elements
    operands = range(lead + len(program.outputs))
    accesses = [_access(walks[at], lengths, lanes) if at in walks else Access.VALUE for at in operands]

    count = furthest = math.prod(lengths)
    for walk in walks.values():
        furthest = maximum(furthest, sum(abs(stride) * length for stride, length in zip(walk.strides, lengths)))
    index = "int32" if furthest < 2**31 - WIDE_BYTES else "int64"
    loop = ThreadLoop(tuple(accesses), lanes, len(lengths), _straddles(lengths, lanes), index)
    steps = [stride for at, access in enumerate(accesses) if access.has_strides for stride in walks[at].strides]
    starts = {at: walk.address for at, walk in walks.items()}
    return Grid(loop, starts, [count, *lengths[1:], *steps], ceil_divide(count, lanes))


def _arranged(domain: Shape, arrays: Mapping[int, Layout], lead: int) -> tuple[list[int], dict[int, _Walk]]:
    """Flip, sort and merge the axes, so that the loop runs forward through the lead array's memory in few of them."""
    layouts, leader = list(arrays.values()), list(arrays).index(lead)
    starts, axes = [array.address for array in layouts], axes_of(domain, layouts)
    for at, (length, strides) in enumerate(axes):
        if strides[leader] < 0:
            starts = [start + stride * (length - 1) for start, stride in zip(starts, strides)]
            axes[at] = Axis(length, tuple(-stride for stride in strides))
    axes = merged(axes, leader)[::-1] or [Axis(1, tuple(array.itemsize for array in layouts))]  # or a single element
    walks = map(_Walk, starts, (array.itemsize for array in layouts), map(list, zip(*(axis.strides for axis in axes))))
    return [axis.length for axis in axes], dict(zip(arrays, walks))


def _straddles(lengths: list[int], lanes: int) -> bool:
    return len(lengths) > 1 and lengths[-1] % lanes != 0


def _access(walk: _Walk, lengths: list[int], lanes: int) -> Access:
    address, itemsize, strides = walk
    if any(step % itemsize for step in (address, *strides)):
        return Access.UNALIGNED
    alignment = min(WIDE_BYTES, lanes * itemsize)
    if address % alignment == 0 and strides == [itemsize * math.prod(lengths[at + 1 :]) for at in range(len(strides))]:
        return Access.DENSE
    if lanes == 1 or _straddles(lengths, lanes):
        return Access.STRIDED
    if strides[-1] == itemsize and all(step % alignment == 0 for step in (address, *strides[:-1])):
        return Access.ROWS
    return Access.REPEATED if strides[-1] == 0 else Access.STRIDED
