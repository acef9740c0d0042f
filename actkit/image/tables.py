"""The CPU's tables of weights. Compiled code fills them, because in a dataset nearly every image has a new size."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from actkit.backends.cpu.codegen.builder import DOUBLE, I64, POINTER, Type
from actkit.backends.cpu.codegen.machine import Machine, host
from actkit.backends.cpu.codegen.vector import element
from actkit.backends.cpu.runtime import abi, jit
from actkit.image import loops, weights
from actkit.image.expressions import ExpressionWriter, constant
from actkit.image.weights import Filter

_LANES = 4  # each computes one result's weights


def address(array: Any) -> int:
    """`array.ctypes.data` takes several times as long."""
    return ctypes.c_int64.from_address(id(array) + abi.ARRAY_DATA).value


@weights.cached
def table(filter: Filter, old: int, new: int, start: int, stop: int) -> Any:
    """The records of `weights.table` as rows of bytes, with the weights in pairs if the loops take those."""
    centres, radius, step = weights.windows(filter, old, new, start, stop + (start - stop) % _LANES)
    taps = (min(int(2 * radius + 1.001), old) + 1) & -2  # rounding can bring one more pixel into a window
    records = np.empty((len(centres), 8 + taps * filter.arithmetic.weight.bits // 8), np.uint8)
    scratch = np.empty((taps, _LANES))
    compiled(filter)(address(records), address(centres), address(scratch), len(centres), taps, radius, step, old)
    return records[: stop - start]


@cache
def compiled(filter: Filter) -> Callable[..., None]:
    abi.immortal(code := jit.Code(f"weights {filter}", lambda: source(filter, host()), host()))
    return ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 5, *[ctypes.c_double] * 3)(code.address("fill"))


def source(filter: Filter, machine: Machine) -> str:
    xp, type, bits = ExpressionWriter(), filter.arithmetic.weight, filter.arithmetic.bits
    parameters = [xp.number(each, f"%p{at}") for at, each in enumerate([*[POINTER] * 3, I64, I64, *[DOUBLE] * 3])]
    records, centres, scratch, results, taps = parameters[:5]
    radius, step, old = (xp.splat(each, _LANES) for each in parameters[5:])
    doubles, words, size = Type("double", _LANES), Type("i32", _LANES), type.bits // 8
    pitch = 8 + taps * size

    def store(a: Any, b: Any, to: Any) -> None:
        """Two neighbouring fields of each lane's record."""
        for lane in range(_LANES):
            xp.store(xp.shuffle(a, [lane, lane + _LANES], b), xp.offset(to, lane, pitch))

    with xp.range(0, results, _LANES) as index:
        centre, record = xp.load(doubles, xp.offset(centres, index, 8)), xp.offset(records, index, pitch)
        first, count = weights.extent(xp, centre, radius, old)
        store(xp.cast("fptosi", first, words), xp.cast("fptosi", count, words), record)
        total, before, pixel = xp.variables([constant(doubles, 0), constant(doubles, 0), first])
        with xp.range(0, taps, 1, total, pixel) as tap:
            weight = xp.where(pixel.value < first + count, weights.curve(xp, filter, pixel.value, centre, step, old), 0)
            xp.store(weight, xp.offset(scratch, tap, 8 * _LANES))
            total.set(total.value + weight)
            pixel.set(pixel.value + 1)
        with xp.range(0, taps, 2, before) as tap:
            pair = []
            for each in tap, tap + 1:
                weight = xp.load(doubles, xp.offset(scratch, each, 8 * _LANES)) / total.value
                held = weights.scaled(xp, filter.arithmetic, weight, before.value)
                pair.append(xp.cast("fptosi" if bits else "fptrunc", held, Type(element(type), _LANES)))
                before.set(before.value + weight)
            if loops.takes_pairs(filter.arithmetic, machine):
                # One word has the signed low halves of both. The other has what is left, a byte of each, twice over.
                high = [(each + (1 << 15)) >> 16 & 0xFF for each in pair]
                pair = [pair[0] & 0xFFFF | pair[1] << 16, (high[0] | high[1] << 8) * 0x10001]
            store(pair[0], pair[1], xp.offset(record, 8 + tap * size))
    return xp.module(xp.function("fill", parameters))
