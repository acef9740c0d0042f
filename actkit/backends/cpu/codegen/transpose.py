"""Transpose a tile of an array that is contiguous down its rows, so that a loop along its columns has whole vectors.

Square blocks, one vector on a side, go through registers, to or from a buffer in scratch memory. That takes a few
shuffles a vector, where gathering takes two instructions an element. With AVX2 a block is half as high, and each half
of a register has a column of its own. The loads and stores then do the slow shuffles across the halves.

Only AVX-512 has quick masked moves. Without it, a tile that has too few rows for a block is copied element by element.
"""

import math
from collections.abc import Iterator

from actkit.backends.cpu.codegen.access import Accessor, Span, VectorAccess
from actkit.backends.cpu.codegen.builder import Type, Value, poison
from actkit.backends.cpu.codegen.machine import Machine
from actkit.backends.cpu.codegen.vector import Vectors
from actkit.ir import types
from actkit.ir.types import DType


def tile_shape(few_rows: bool) -> tuple[int, int]:
    """The most columns and rows that a buffer holds. In float32 it takes a half or a quarter of a 32 KB cache."""
    return (128, 16) if few_rows else (64, 64)


def buffer_bytes(type: DType, few_rows: bool) -> int:
    return math.prod(tile_shape(few_rows)) * type.bits // 8


def block_height(machine: Machine, lanes: int, itemsize: int) -> int:
    return lanes // 2 if machine.register_bytes == lanes * itemsize == 32 else lanes


class Buffer:
    """The transposed copy, at `start`, of the tile of `array` that begins at `origin`."""

    def __init__(self, array: Accessor, origin: Value, start: Value, few_rows: bool) -> None:
        self._array, self._origin, self._start, self._writer = array, origin, start, array.writer
        self._pitch = tile_shape(few_rows)[0] * array.size
        access = VectorAccess(1, swapped=array.access.swapped)
        self.accessor = Accessor(array.vectors, array.type, access, row_stride=self._pitch)
        # The elements are only moved, so any type of their size will do.
        raw_type = {1: types.int8, 2: types.int16, 4: types.float32, 8: types.float64}[array.size]
        machine = array.vectors.machine
        self._height, self._masks = block_height(machine, array.lanes, array.size), machine.register_bytes == 64
        self._in_buffer = Accessor(array.vectors, raw_type, VectorAccess(1))
        self._in_array = Accessor(Vectors(array.writer, machine, self._height), raw_type, VectorAccess(1))
        self._block_sizes = [1 << bit for bit in range(self._height.bit_length() - 1)]

    def fill(self, rows: Value, columns: Value) -> None:
        for in_array, in_buffer in self._single_elements(rows, columns):
            self._writer.store(self._writer.load(Type(self._array.element), in_array), in_buffer)
        for in_arrays, down, in_buffers in self._blocks(rows, columns):
            pieces = [self._in_array.load(pointer, down)[0] for pointer in in_arrays]
            vectors = [self._writer.join(pieces[at :: self._height]) for at in range(self._height)]
            for pointer, vector in zip(in_buffers, self._transposed(vectors, self._block_sizes[::-1])):
                self._in_buffer.store(pointer, Span(0, 1), [vector])

    def drain(self, rows: Value, columns: Value) -> None:
        height, shuffle = self._height, self._writer.shuffle
        for in_array, in_buffer in self._single_elements(rows, columns):
            self._writer.store(self._writer.load(Type(self._array.element), in_buffer), in_array)
        for in_arrays, down, in_buffers in self._blocks(rows, columns):
            vectors = [self._in_buffer.load(pointer, Span(0, 1))[0] for pointer in in_buffers]
            vectors += [poison(vectors[0].type)] * (height - len(vectors))
            vectors = self._transposed(vectors, self._block_sizes)
            for column, pointer in reversed(list(enumerate(in_arrays))):
                first = column - column % height
                self._in_array.store(pointer, down, [shuffle(vectors[column % height], range(first, first + height))])

    def _single_elements(self, rows: Value, columns: Value) -> Iterator[tuple[Value, Value]]:
        """Write the loops over a tile that has no blocks. Yields an element's places in the array and the buffer."""
        writer, size = self._writer, self._array.size
        if not self._masks:
            count = writer.select(writer.compare("icmp slt", rows, self._height), rows, 0)
            with writer.range(0, count, 1) as row, writer.range(0, columns, 1) as column:
                in_array = writer.offset(writer.offset(self._origin, row, size), column, self._array.stride)
                yield in_array, self._place(row, column)

    def _blocks(self, rows: Value, columns: Value) -> Iterator[tuple[list[Value], Span, list[Value]]]:
        """Write the loops over the blocks. Yields a block's columns in the array, their extent, and its buffer rows."""
        writer, array, height = self._writer, self._array, self._height
        # The last block overlaps the one before it, so that it is whole too.
        extent = writer.minimum(rows, height)
        last_whole = writer.binary("sub", rows, extent)
        if not self._masks:
            columns = writer.select(writer.compare("icmp slt", rows, height), 0, columns)
        with writer.range(0, columns, array.lanes) as column:
            count = writer.binary("sub", columns, column)
            in_array = array.columns_from(writer.offset(self._origin, column, array.stride), count)
            with writer.range(0, rows, height) as start:
                corner = self._place(row := writer.minimum(start, last_whole), column)
                used = range(min(height, array.access.transposed))
                in_buffer = [writer.offset(corner, at * self._pitch) for at in used]
                yield in_array, Span(row, 1, extent if self._masks else None), in_buffer

    def _place(self, row: Value, column: Value) -> Value:
        return self._writer.offset(self._writer.offset(self._start, row, self._pitch), column, self._array.size)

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
