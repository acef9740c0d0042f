"""Cut images into `tiles`, and run them on the shared pool."""

import ctypes
import math
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from actkit.backends.cpu.codegen.machine import host
from actkit.backends.cpu.plan import PICOSECONDS_PER_THREAD
from actkit.backends.cpu.runtime import abi, jit, job, pool
from actkit.image import tables, tiles, weights
from actkit.image.tables import address
from actkit.image.weights import Arithmetic, Axis, Filter, Job

_STRIP_BYTES, _MIDDLE_BYTES = 1 << 18, 1 << 20  # a tile's buffers keep to these, unless a single window is larger
_MOST_CHANNELS = 64  # in one tile
_PICOSECONDS_PER_ELEMENT = 250  # of the source or the result, whichever is larger


class Plan(NamedTuple):
    tiles: Any  # for each, an offset into the source, one into the target, and the address of its record
    scratch: int
    picoseconds: int
    kept_alive: list[Any]  # the records and the tables
    nbytes: int


@cache
def load(filter: Filter) -> None:
    """Compile all that `run` may need, so that a failure comes before anything is written."""
    _compiled(filter.arithmetic)
    tables.compiled(filter)
    pool.load()


def run(filter: Filter, jobs: Sequence[Job], threads: int) -> None:
    shares = -(-threads // len(jobs))
    plans = [_plan(filter, axes, old.shape, old.strides, new.strides, shares) for old, new, axes in jobs]
    bases = [(address(source), address(target)) for source, target, _ in jobs]
    items, scratch, picoseconds, _, _ = plans[0]
    if len(jobs) > 1:  # One list has the tiles of all, with offsets from the arrays of the first.
        lists, scratches, times, _, _ = zip(*plans)
        items, scratch, picoseconds = np.concatenate(lists), max(scratches), sum(times)
        items[:, :2] += np.subtract(bases, bases[0], dtype=np.int64).repeat([*map(len, lists)], axis=0)
    words = job.list_words(_compiled(filter.arithmetic)[0], address(items), len(items), 3 * 8, bases[0])
    pool.run(bytearray(array("q", words)), scratch, picoseconds, threads)


@cache
def _compiled(arithmetic: Arithmetic) -> tuple[int, Callable[[int], int]]:
    """The tile function's address, and the function that measures its scratch memory."""
    abi.immortal(code := jit.Code(f"resize {arithmetic}", lambda: tiles.source(arithmetic, host()), host()))
    measure = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.address("measure"))
    return code.address("tile"), measure


@weights.cached
def _plan(
    filter: Filter, axes: tuple[Axis, Axis], shape: Sequence[int], old: Sequence[int], new: Sequence[int], threads: int
) -> Plan:
    """`old` and `new` are strides. Whichever axis is nearer to contiguous in the source counts as going across."""
    (_, measure), lanes, (first, second) = _compiled(filter.arithmetic), host().register_bytes, axes
    distances = [abs(stride) if length > 1 else math.inf for length, stride in zip(shape, old)]
    across, down = axes if distances[first.number] <= distances[second.number] else (second, first)
    outer = [at for at, length in enumerate(shape) if length > 1 and at != first.number and at != second.number]
    outer.sort(key=distances.__getitem__)
    channels, *channel_strides = 1, 0, 0
    if outer and distances[outer[0]] < distances[across.number]:
        channels, *channel_strides = shape[at := outer.pop(0)], old[at], new[at]
    group = min(channels, _MOST_CHANNELS)
    planes = math.prod([shape[at] for at in outer]) * -(-channels // group)

    # Each axis is measured in the source or in the result, whichever is longer.
    height, width = [(axis.stop - axis.start) * max(axis.old / axis.new, 1) for axis in (down, across)]
    picoseconds = int(planes * group * height * width * _PICOSECONDS_PER_ELEMENT)
    shares = -(-min(threads, picoseconds // PICOSECONDS_PER_THREAD + 1) // planes)
    pixel_bytes, kept = group * filter.arithmetic.middle.bits // 8, list[Any]()

    def bands(axis: Axis, count: int, multiple: int) -> list[tuple[int, tuple[int, ...]]]:
        """Each one's offset into the target, and its `Band`."""
        kept.append(table := tables.table(filter, *axis[1:]))
        (results, pitch), base, strides = table.shape, address(table), (old[axis.number], new[axis.number])
        step = -(-results // count)
        step += -step % multiple if step > multiple else 0
        starts = range(0, results, step)
        return [(at * strides[1], (base + at * pitch, pitch, min(step, results - at), *strides)) for at in starts]

    columns = bands(across, math.ceil(width * pixel_bytes * lanes / _STRIP_BYTES), 1)
    middle_bytes = height * (across.stop - across.start) / len(columns) * pixel_bytes
    # Going down first, the pass across takes a whole strip of results however few are left.
    rows = bands(down, shares * math.ceil(middle_bytes / _MIDDLE_BYTES / shares), lanes if down is first else 1)

    items, scratch, nbytes = [], 0, kept[0].nbytes + kept[1].nbytes
    for start in range(0, channels, group):
        rest = min(group, channels - start), *channel_strides, down is first
        for top, vertical in rows:
            for left, horizontal in columns:
                kept.append(record := array("q", vertical + horizontal + rest))
                items.append((start * rest[1], start * rest[2] + top + left, at := record.buffer_info()[0]))
                scratch = max(scratch, measure(at))
    repeated = np.array(items, np.int64)
    for at in outer:
        repeated = (repeated + np.outer(np.arange(shape[at]), [old[at], new[at], 0])[:, None]).reshape(-1, 3)
    return Plan(repeated, scratch, picoseconds, kept, nbytes + repeated.nbytes + 200 * len(items))
