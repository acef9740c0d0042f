"""A *job* is a table of 64-bit words that tells any number of threads how to run a tile function over whole arrays.

It has a `Header`; then for each axis its length, a tile's length and the number of tiles; then each array's address;
then the strides, as a tile function takes them, with those of the outer axes after.

A tile's number is its position on each axis, in mixed radix. A thread claims a tile by counting up `Header.CLAIMED`.
The caller then takes the first that is left, and a worker the last. So the caller's part stays in its own cache from
call to call, and no worker writes to its pages.
"""

import ctypes
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from actkit.backends.cpu.codegen.builder import I64, POINTER, VOID, Operand, Value, Writer, as_value, module_of
from actkit.backends.cpu.codegen.machine import host
from actkit.backends.cpu.plan import Plan
from actkit.backends.cpu.runtime.abi import immortal
from actkit.backends.cpu.runtime.jit import Code

# Budgets of tiles that have no limit, and that say who is working.
WORKER = 1 << 62
ALONE = WORKER + 1  # on a job that no other thread sees; atomic claims would slow tiny tiles by a tenth
_PAST_EVERY_TILE = 1 << 62
_CLOSING_SPINS = 100_000  # some tens of microseconds, in which most tiles under way end


class Header(IntEnum):
    CLAIMED = 0
    ACTIVE_THREADS = 1
    TILES = 2
    TILE_FUNCTION = 3
    ARRAYS = 4
    AXES = 5
    TAKEN_FROM_START = 6
    TAKEN_FROM_END = 7


def job_words(plan: Plan, tile_function: int, addresses: Sequence[int]) -> list[int]:
    header = {
        Header.TILES: plan.tiles,
        Header.TILE_FUNCTION: tile_function,
        Header.ARRAYS: len(addresses),
        Header.AXES: len(plan.axes),
    }
    cuts = [word for axis, cut in zip(plan.axes, plan.cuts) for word in (axis.length, cut.length, cut.tiles)]
    return [*(header.get(field, 0) for field in Header), *cuts, *addresses, *plan.strides]


def list_words(tile_function: int, address: int, count: int, stride: int, bases: tuple[int, int]) -> list[int]:
    """A job whose first array is a list, with an item for each tile. Every tile gets the same two `bases` after it."""
    header = 0, 0, count, tile_function, 3, 2, 0, 0  # in the order of `Header`
    return [*header, count, 1, count, 1, 1, 1, address, *bases, 0, 0, 0, stride, 0, 0, 0, 0, 0]


class Runner(NamedTuple):
    work_address: int
    work: Callable[[int, int, int], int]  # these release the GIL
    close: Callable[[int], int]
    lead: Callable[[int, int, int, int], int]
    watch: Callable[[int, int, int], int]


@cache
def runner() -> Runner:
    immortal(code := Code("job", lambda: module_of(Writer, _work, _close, _lead, _watch), host()))
    arities = {"work": 3, "close": 1, "lead": 4, "watch": 3}
    functions = (ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + n))(code.address(name)) for name, n in arities.items())
    return Runner(code.address("work"), *functions)


def _work(writer: Writer) -> str:
    """`work(job, scratch, budget)` claims and computes at most `budget` tiles. It gives 0 if none is left, else 1."""
    job, scratch, budget = Value(POINTER, "%job"), Value(POINTER, "%scratch"), Value(I64, "%budget")

    def add_atomically(field: Header, amount: Operand) -> Value:
        return writer.let(I64, f"atomicrmw add {writer.offset(job, 8 * field)}, {as_value(amount)} seq_cst")

    tiles, arrays, axes = (writer.load_word(job, at.value) for at in (Header.TILES, Header.ARRAYS, Header.AXES))
    cuts = writer.offset(job, 8 * len(Header))
    addresses = writer.offset(cuts, axes, 3 * 8)
    strides = writer.offset(addresses, arrays, 8)
    pointers, positions = writer.stack_words(arrays), writer.stack_words(axes)
    with writer.range(0, arrays, 1) as at:
        writer.store_word(writer.load_word(addresses, at), pointers, at)
    with writer.range(0, axes, 1) as axis:
        writer.store_word(0, positions, axis)

    def cut_of(axis: Operand) -> list[Value]:
        return [writer.load_word(writer.offset(cuts, axis, 3 * 8), word) for word in range(3)]

    def advance(steps: Value) -> None:
        """Move so many tiles on or back, as an odometer does. Dividing on every axis would slow tiny tiles by 40%."""
        carry, axis = writer.variable(steps), writer.variable(0)
        with writer.while_(lambda: writer.compare("icmp ne", carry.value, 0), carry, axis):
            (_, piece, count), before = cut_of(axis.value), writer.load_word(positions, axis.value)
            total = writer.binary("add", before, carry.value)
            carry.set(writer.select(writer.compare("icmp slt", total, count), 0, 1))
            with writer.if_(writer.compare("icmp ugt", total, count), carry):  # as a negative total is too
                bias = writer.select(writer.compare("icmp slt", total, 0), writer.binary("sub", count, 1), 0)
                carry.set(writer.binary("sdiv", writer.binary("sub", total, bias), count))  # rounded down
            position = writer.binary("sub", total, writer.binary("mul", carry.value, count))
            writer.store_word(position, positions, axis.value)
            moved = writer.binary("mul", writer.binary("sub", position, before), piece)
            axis.set(writer.binary("add", axis.value, 1))
            own = writer.offset(strides, writer.binary("mul", axis.value, arrays), 8)
            with writer.if_(writer.compare("icmp ne", moved, 0)), writer.range(0, arrays, 1) as at:
                distance = writer.binary("mul", moved, writer.load_word(own, at))
                writer.store_word(writer.binary("add", writer.load_word(pointers, at), distance), pointers, at)

    def extent(axis: int) -> Value:
        length, piece, _ = cut_of(axis)
        start = writer.binary("mul", writer.load_word(positions, axis), piece)
        return writer.minimum(writer.binary("sub", length, start), piece)

    def take() -> list[Value]:
        return writer.if_else(
            writer.compare("icmp eq", budget, WORKER),
            lambda: [writer.binary("sub", writer.binary("sub", tiles, 1), add_atomically(Header.TAKEN_FROM_END, 1))],
            lambda: [add_atomically(Header.TAKEN_FROM_START, 1)],
        )

    add_atomically(Header.ACTIVE_THREADS, 1)
    last = writer.variable(0)
    with writer.range(0, budget, 1, last) as turn:
        is_shared = writer.compare("icmp ne", budget, ALONE)
        (claimed,) = writer.if_else(is_shared, lambda: [add_atomically(Header.CLAIMED, 1)], lambda: [turn])
        with writer.if_(writer.compare("icmp sge", claimed, tiles)):
            add_atomically(Header.ACTIVE_THREADS, -1)
            writer.return_(0)
        (number,) = writer.if_else(is_shared, take, lambda: [turn])
        advance(writer.binary("sub", number, last.value))
        last.set(number)
        columns, rows = extent(0), extent(1)
        tile = writer.load_word(job, Header.TILE_FUNCTION.value, POINTER)
        writer.call(VOID, tile, pointers, strides, rows, columns, scratch)
    add_atomically(Header.ACTIVE_THREADS, -1)
    return writer.function("work", [job, scratch, budget], Value(I64, "1"))


def _lead(writer: Writer) -> str:
    """`lead(job, scratch, budget, calls)` counts up the word at `calls`, which workers may watch, and then works."""
    parameters = [Value(POINTER, "%job"), Value(POINTER, "%scratch"), Value(I64, "%budget"), Value(POINTER, "%calls")]
    writer.let(I64, f"atomicrmw add {parameters[-1]}, i64 1 seq_cst")
    return writer.function("lead", parameters, writer.call(I64, Value(POINTER, "@work"), *parameters[:-1]))


def _watch(writer: Writer) -> str:
    """`watch(calls, seen, spins)` waits, for at most that many spins, until the word at `calls` is not `seen`."""
    calls, seen, spins = Value(POINTER, "%calls"), Value(I64, "%seen"), Value(I64, "%spins")
    with writer.range(0, spins, 1):
        with writer.if_(writer.compare("icmp ne", writer.let(I64, f"load atomic i64, {calls} acquire, align 8"), seen)):
            writer.return_(1)
        if host().triple.startswith("x86_64"):
            writer.call(VOID, "llvm.x86.sse2.pause")
    return writer.function("watch", [calls, seen, spins], Value(I64, "0"))


def _close(writer: Writer) -> str:
    """`close(job)` lets no more tiles be claimed, and waits a little. It gives 1 if a thread is still at work."""
    job = Value(POINTER, "%job")
    writer.do(f"store atomic i64 {_PAST_EVERY_TILE}, {writer.offset(job, 8 * Header.CLAIMED)} seq_cst, align 8")
    with writer.range(0, _CLOSING_SPINS, 1):
        active = writer.let(I64, f"load atomic i64, {writer.offset(job, 8 * Header.ACTIVE_THREADS)} seq_cst, align 8")
        with writer.if_(writer.compare("icmp eq", active, 0)):
            writer.return_(0)
    return writer.function("close", [job], Value(I64, "1"))
