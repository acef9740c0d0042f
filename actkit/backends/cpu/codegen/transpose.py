"""Transpose a tile of an array that is contiguous down its rows, so that a loop along its columns has whole vectors.

Square blocks, one vector on a side, go through registers, to or from a buffer in scratch memory. That takes a few
shuffles a vector, where gathering takes two instructions an element. With AVX2 a block is half as high, and each half
of a register has a column of its own. The loads and stores then do the slow shuffles across the halves.
"""

import math
from collections.abc import Iterator

from actkit.backends.cpu.codegen.access import Accessor, Span, VectorAccess
from actkit.backends.cpu.codegen.builder import Value, poison
from actkit.backends.cpu.codegen.vector import Vectors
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
        machine, lanes = array.vectors.machine, array.lanes
        self._height = lanes // 2 if machine.register_bytes == lanes * array.size == 32 else lanes  # of a block
        self._in_buffer = Accessor(array.vectors, raw_type, VectorAccess(1))
        self._in_array = Accessor(Vectors(array.writer, machine, self._height), raw_type, VectorAccess(1))
        self._block_sizes = [1 << bit for bit in range(self._height.bit_length() - 1)]

    def fill(self, rows: Value, columns: Value) -> None:
        for in_array, down, in_buffer in self._blocks(rows, columns):
            for span in self._whole_or_masked(down):
                pieces = [self._in_array.load(pointer, span)[0] for pointer in in_array]
                vectors = [self._writer.join(pieces[at :: self._height]) for at in range(self._height)]
                for pointer, vector in zip(in_buffer, self._transposed(vectors, self._block_sizes[::-1])):
                    self._in_buffer.store(pointer, Span(0, 1), [vector])

    def drain(self, rows: Value, columns: Value) -> None:
        height, shuffle = self._height, self._writer.shuffle
        for in_array, down, in_buffer in self._blocks(rows, columns):
            vectors = [self._in_buffer.load(pointer, Span(0, 1))[0] for pointer in in_buffer]
            vectors += [poison(vectors[0].type)] * (height - len(vectors))
            vectors = self._transposed(vectors, self._block_sizes)
            for span in self._whole_or_masked(down):
                for column, pointer in reversed(list(enumerate(in_array))):
                    first = column - column % height
                    self._in_array.store(
                        pointer, span, [shuffle(vectors[column % height], range(first, first + height))]
                    )

    def _whole_or_masked(self, down: Span) -> Iterator[Span]:
        """Write a branch for each where it pays: AVX2's masked store may take as long as ten others, as on Zen 3."""
        writer, array = self._writer, self._array
        if array.vectors.machine.register_bytes == 64 or array.access.transposed < self._height:
            yield down
            return
        assert down.limit is not None
        for test, limit in (("icmp eq", None), ("icmp ne", down.limit)):
            with writer.if_(writer.compare(test, down.limit, self._height)):
                yield down._replace(limit=limit)

    def _blocks(self, rows: Value, columns: Value) -> Iterator[tuple[list[Value], Span, list[Value]]]:
        """Write the loops over the blocks. Yields a block's columns in the array, their extent, and its buffer rows."""
        writer, array, height = self._writer, self._array, self._height
        # The last block overlaps the one before it, so that it is whole too.
        extent = writer.minimum(rows, height)
        last_whole = writer.binary("sub", rows, extent)
        with writer.range(0, columns, array.lanes) as column:
            count = writer.binary("sub", columns, column)
            in_array = array.columns_from(writer.offset(self._origin, column, array.stride), count)
            with writer.range(0, rows, height) as start:
                row = writer.minimum(start, last_whole)
                corner = writer.offset(writer.offset(self._start, row, self._pitch), column, array.size)
                in_buffer = [
                    writer.offset(corner, at * self._pitch) for at in range(min(height, array.access.transposed))
                ]
                yield in_array, Span(row, 1, extent), in_buffer

    def _transposed(self, vectors: list[Value], sizes: list[int]) -> list[Value]:
        """For each size, swap the two off-diagonal blocks of that size in every square of twice it."""
        lanes, shuffle = self._array.lanes, self._writer.shuffle
        for size in sizes:
            low = [lane + lanes - size if lane & size else lane for lane in range(lanes)]
            high = [lane + lanes if lane & size else lane + size for lane in range(lanes)]
            vectors = [
                shuffle(vectors[at & ~size], high if at & size else low, vectors[at | size])
                for at in range(self._height)
            ]
        return vectors
