"""From the arrays' layouts to a loop: the order of the axes, and which arrays move 16 bytes at a time."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from actkit.backends.memory import broadcast_strides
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


class Loop(NamedTuple):
    """All that the generated code depends on. Lengths and strides are run-time arguments."""

    accesses: tuple[Access, ...]  # the inputs', then the outputs'
    lanes: int  # consecutive elements that one thread computes
    ndim: int
    straddles: bool  # whether a thread's lanes can run past the end of the innermost axis
    index_type: str  # the type of counts and offsets; dividing 64-bit ones is several times slower


class Plan(NamedTuple):
    loop: Loop
    starts: list[int]  # for each array, the bytes from its pointer to the loop's first element
    geometry: list[int]  # the element count, each length but the outermost, then the strides of those that have any
    threads: int


class _Walk(NamedTuple):
    """How the loop passes through one array."""

    address: int
    itemsize: int
    strides: list[int]


def plan(program: Program, shape: Shape, operands: Sequence[Any]) -> Plan:
    """`operands` are the inputs, each a device array or a NumPy scalar, and then the outputs."""
    arrays = {at: array for at, array in enumerate(operands) if not isinstance(array, np.generic)}
    lead = len(program.inputs)
    lengths, strides, starts = _arrange(shape, {at: broadcast_strides(a, len(shape)) for at, a in arrays.items()}, lead)
    if not lengths:  # a single element
        lengths, strides = [1], {at: [array.itemsize] for at, array in arrays.items()}
    walks = {at: _Walk(array.data.ptr + starts[at], array.itemsize, strides[at]) for at, array in arrays.items()}

    lanes = WIDE_BYTES // max(walk.itemsize for walk in walks.values() if all(walk.strides))
    if program.cost > _MOST_UNROLLED or not _access(walks[lead], lengths, lanes).is_wide:
        lanes = 1  # neighbouring threads then write neighbouring elements
    accesses = [_access(walks[at], lengths, lanes) if at in walks else Access.VALUE for at in range(len(operands))]

    count = math.prod(lengths)
    extents = [sum(abs(stride) * length for stride, length in zip(walk.strides, lengths)) for walk in walks.values()]
    index = "int32" if max(count, *extents) < 2**31 - WIDE_BYTES else "int64"
    loop = Loop(tuple(accesses), lanes, len(lengths), _straddles(lengths, lanes), index)
    steps = [stride for at, access in enumerate(accesses) if access.has_strides for stride in strides[at]]
    return Plan(loop, list(starts.values()), [count, *lengths[1:], *steps], -(-count // lanes))


def _arrange(
    shape: Shape, given: dict[int, list[int]], lead: int
) -> tuple[list[int], dict[int, list[int]], dict[int, int]]:
    """Sort, flip and merge the axes, so that the loop runs forward through the lead array's memory in few of them."""
    lengths: list[int] = []
    strides: dict[int, list[int]] = {at: [] for at in given}
    starts = dict.fromkeys(given, 0)
    for axis in sorted((axis for axis, n in enumerate(shape) if n > 1), key=lambda axis: -abs(given[lead][axis])):
        length, steps = shape[axis], {at: own[axis] for at, own in given.items()}
        if steps[lead] < 0:
            starts = {at: start + steps[at] * (length - 1) for at, start in starts.items()}
            steps = {at: -step for at, step in steps.items()}
        merges = bool(lengths) and all(strides[at][-1] == step * length for at, step in steps.items())
        lengths.append(lengths.pop() * length if merges else length)
        for at, step in steps.items():
            strides[at] = [*(strides[at][:-1] if merges else strides[at]), step]
    return lengths, strides, starts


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
