"""Transpose a tile of an array that is contiguous down its rows, so that a loop along its columns has whole vectors.

Square blocks, one vector on a side, go through registers, to or from a buffer in scratch memory. That takes a few
shuffles a vector, where gathering takes two instructions an element.
"""

import math
from collections.abc import Iterator

from actkit.backends.cpu.codegen.access import Accessor, Span, VectorAccess
from actkit.backends.cpu.codegen.builder import Value, poison
from actkit.ir import types
from actkit.ir.types import DType


def tile_shape(few_rows: bool) -> tuple[int, int]:
    """The most columns and rows that a buffer holds. In float32 it takes a half or a quarter of a 32 KB cache."""
    return (128, 16) if few_rows else (64, 64)


def buffer_bytes(type: DType, few_rows: bool) -> int:
    return math.prod(tile_shape(few_rows)) * type.bits // 8


class Buffer:
    """The transposed copy, at `start`, of the tile of `array` that begins at `origin`."""

    def __init__(self, array: Accessor, origin: Value, start: Value, few_rows: bool) -> None:
        self._array, self._origin, self._start, self._writer = array, origin, start, array.writer
        self._pitch = tile_shape(few_rows)[0] * array.size
        access = VectorAccess(1, swapped=array.access.swapped)
        self.accessor = Accessor(array.vectors, array.type, access, row_stride=self._pitch)
        # The elements are only moved, so any type of their size will do.
        raw_type = {1: types.int8, 2: types.int16, 4: types.float32, 8: types.float64}[array.size]
        self._raw = Accessor(array.vectors, raw_type, VectorAccess(1))
        self._block_sizes = [1 << bit for bit in range(array.lanes.bit_length() - 1)]

    def fill(self, rows: Value, columns: Value) -> None:
        for in_array, down, in_buffer in self._blocks(rows, columns):
            vectors = [self._raw.load(pointer, down)[0] for pointer in in_array]
            for pointer, vector in zip(in_buffer, self._transposed(vectors, self._block_sizes[::-1])):
                self._raw.store(pointer, Span(0, 1), [vector])

    def drain(self, rows: Value, columns: Value) -> None:
        for in_array, down, in_buffer in self._blocks(rows, columns):
            vectors = [self._raw.load(pointer, Span(0, 1))[0] for pointer in in_buffer]
            vectors += [poison(vectors[0].type)] * (len(in_array) - len(vectors))
            stores = list(zip(in_array, self._transposed(vectors, self._block_sizes)))[::-1]
            for span in self._whole_or_masked(down):
                for pointer, vector in stores:
                    self._raw.store(pointer, span, [vector])

    def _whole_or_masked(self, down: Span) -> Iterator[Span]:
        """Write a branch for each where it pays: AVX2's masked store may take as long as ten others, as on Zen 3."""
        writer, array = self._writer, self._array
        if array.vectors.machine.register_bytes == 64 or array.access.transposed < array.lanes:
            yield down
            return
        assert down.limit is not None
        for test, limit in (("icmp eq", None), ("icmp ne", down.limit)):
            with writer.if_(writer.compare(test, down.limit, array.lanes)):
                yield down._replace(limit=limit)

    def _blocks(self, rows: Value, columns: Value) -> Iterator[tuple[list[Value], Span, list[Value]]]:
        """Write the loops over the blocks. Yields a block's columns in the array, their extent, and its buffer rows."""
        writer, array = self._writer, self._array
        # The last block overlaps the one before it, so that it is whole too.
        last_whole = writer.binary("sub", rows, writer.minimum(rows, array.lanes))
        with writer.range(0, columns, array.lanes) as column, writer.range(0, rows, array.lanes) as start:
            row = writer.minimum(start, last_whole)
            down = Span(row, 1, writer.minimum(writer.binary("sub", rows, row), array.lanes))
            count = writer.binary("sub", columns, column)
            in_array = array.columns_from(writer.offset(self._origin, column, array.stride), count)
            corner = writer.offset(writer.offset(self._start, row, self._pitch), column, array.size)
            yield in_array, down, [writer.offset(corner, at * self._pitch) for at in range(array.access.transposed)]

    def _transposed(self, vectors: list[Value], sizes: list[int]) -> list[Value]:
        """For each size, swap the two off-diagonal blocks of that size in every square of twice it."""
        lanes, shuffle = len(vectors), self._writer.shuffle
        for size in sizes:
            low = [lane + lanes - size if lane & size else lane for lane in range(lanes)]
            high = [lane + lanes if lane & size else lane + size for lane in range(lanes)]
            vectors = [
                shuffle(vectors[at & ~size], high if at & size else low, vectors[at | size]) for at in range(lanes)
            ]
        return vectors
