"""A *job* is a table of 64-bit words that tells any number of threads how to run a tile function over whole arrays.

It has a `Header`; then for each axis its length, a tile's length and the number of tiles; then each array's address;
then the strides, as a tile function takes them, with those of the outer axes after.

Threads claim tiles by counting up `Header.NEXT_TILE`. A tile's number is its position on each axis, in mixed radix.
"""

import ctypes
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from actkit.backends.cpu.abi import immortal
from actkit.backends.cpu.ir import I64, POINTER, VOID, Value, Writer
from actkit.backends.cpu.jit import Code
from actkit.backends.cpu.machine import host
from actkit.backends.cpu.plan import Plan

UNLIMITED = -1  # as a budget of tiles
_PAST_EVERY_TILE = 1 << 62
_SPINS = 100_000  # some tens of microseconds, in which most tiles under way end


class Header(IntEnum):
    NEXT_TILE = 0
    ACTIVE_THREADS = 1
    TILES = 2
    TILE_FUNCTION = 3
    ARRAYS = 4
    AXES = 5


def job_words(plan: Plan, tile_function: int, addresses: Sequence[int]) -> list[int]:
    header = {
        Header.TILES: plan.tiles,
        Header.TILE_FUNCTION: tile_function,
        Header.ARRAYS: len(addresses),
        Header.AXES: len(plan.axes),
    }
    cuts = [word for axis, cut in zip(plan.axes, plan.cuts) for word in (axis.length, cut.length, cut.tiles)]
    return [*(header.get(field, 0) for field in Header), *cuts, *addresses, *plan.strides]


class Runner(NamedTuple):
    work_address: int
    work: Callable[[int, int, int], int]  # these two release the GIL
    close: Callable[[int], int]


@cache
def runner() -> Runner:
    writer = Writer()
    code = Code(writer.module(_work(writer), _close(Writer(writer.others))), host())
    immortal(code)
    work = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(code.address("work"))
    return Runner(code.address("work"), work, ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(code.address("close")))


def _work(writer: Writer) -> str:
    """`work(job, scratch, budget)` claims and computes up to `budget` tiles. It gives 0 if none is left, else 1."""
    job, scratch, budget = Value(POINTER, "%job"), Value(POINTER, "%scratch"), Value(I64, "%budget")

    def add_atomically(field: Header, amount: int) -> Value:
        return writer.let(I64, f"atomicrmw add {writer.offset(job, 8 * field)}, i64 {amount} seq_cst")

    tiles, arrays, axes = (writer.load_word(job, at.value) for at in (Header.TILES, Header.ARRAYS, Header.AXES))
    cuts = writer.offset(job, 8 * len(Header))
    addresses = writer.offset(cuts, axes, 3 * 8)
    strides = writer.offset(addresses, arrays, 8)
    pointers, extents = writer.stack_words(arrays), writer.stack_words(axes)

    def find_tile(number: Value) -> None:
        with writer.range(0, arrays, 1) as at:
            writer.store_word(writer.load_word(addresses, at), pointers, at)
        rest = writer.variable(number)
        with writer.range(0, axes, 1, rest) as axis:
            length, piece, count = (writer.load_word(writer.offset(cuts, axis, 3 * 8), word) for word in range(3))
            start = writer.binary("mul", writer.binary("urem", rest.value, count), piece)
            rest.set(writer.binary("udiv", rest.value, count))
            writer.store_word(writer.minimum(writer.binary("sub", length, start), piece), extents, axis)
            own = writer.offset(strides, writer.binary("mul", writer.binary("add", axis, 1), arrays), 8)
            with writer.range(0, arrays, 1) as at:
                distance = writer.binary("mul", start, writer.load_word(own, at))
                writer.store_word(writer.binary("add", writer.load_word(pointers, at), distance), pointers, at)

    add_atomically(Header.ACTIVE_THREADS, 1)
    left = writer.variable(budget)
    with writer.while_(lambda: writer.compare("icmp ne", left.value, 0), left):
        number = add_atomically(Header.NEXT_TILE, 1)
        with writer.if_(writer.compare("icmp sge", number, tiles)):
            add_atomically(Header.ACTIVE_THREADS, -1)
            writer.return_(0)
        find_tile(number)
        columns, rows = writer.load_word(extents, 0), writer.load_word(extents, 1)
        tile = writer.load_word(job, Header.TILE_FUNCTION.value, POINTER)
        writer.call(VOID, tile, pointers, strides, rows, columns, scratch)
        left.set(writer.binary("sub", left.value, 1))
    add_atomically(Header.ACTIVE_THREADS, -1)
    return writer.function("work", [job, scratch, budget], Value(I64, "1"))


def _close(writer: Writer) -> str:
    """`close(job)` lets no more tiles be claimed, and waits a little. It gives 1 if a thread is still at work."""
    job = Value(POINTER, "%job")
    writer.do(f"store atomic i64 {_PAST_EVERY_TILE}, {writer.offset(job, 8 * Header.NEXT_TILE)} seq_cst, align 8")
    with writer.range(0, _SPINS, 1):
        active = writer.let(I64, f"load atomic i64, {writer.offset(job, 8 * Header.ACTIVE_THREADS)} seq_cst, align 8")
        with writer.if_(writer.compare("icmp eq", active, 0)):
            writer.return_(0)
    return writer.function("close", [job], Value(I64, "1"))
