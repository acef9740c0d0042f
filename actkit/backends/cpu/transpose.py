"""Turn a tile of an array that is contiguous down its rows, so that a loop along its columns can use whole vectors.

Blocks of one vector each way go through registers, to or from a buffer in scratch memory. That takes a few
shuffles a vector, where gathering takes two instructions an element.
"""

from actkit.backends.cpu.access import Access, Memory, Span
from actkit.backends.cpu.ir import Value, Writer

BUFFER_ELEMENTS = {False: (64, 64), True: (128, 16)}  # a tile's columns and rows, by whether there are few rows


def _exchange(writer: Writer, vectors: list[str], sizes: list[int]) -> list[str]:
    """For each size, swap the two off-diagonal blocks of that size in every square of twice it."""
    lanes = len(vectors)
    for size in sizes:
        low = [lane + lanes - size if lane & size else lane for lane in range(lanes)]
        high = [lane + lanes if lane & size else lane + size for lane in range(lanes)]
        vectors = [
            writer.shuffle(vectors[at & ~size], high if at & size else low, vectors[at | size]) for at in range(lanes)
        ]
    return vectors


def turn(array: Memory, origin: str, buffer: str, pitch: int, rows: str, columns: str, *, back: bool) -> None:
    """Copy a tile into the buffer, whose rows are `pitch` bytes apart, or `back` out of it."""
    writer, lanes, used = array.writer, array.lanes, array.access.turned
    raw = f"int{array.size * 8}" if array.size < 4 else f"float{array.size * 8}"
    line = Memory(array.vectors, raw, Access(1), 1, ["", "", ""])
    sizes = [1 << bit for bit in range(lanes.bit_length() - 1)]

    def each_block(column: str, row: Value) -> list[str]:
        down = Span(row, 1, writer.least(writer.binary("sub", rows, row), lanes))
        count = writer.binary("sub", columns, column)
        outside = array.columns_from(writer.offset(origin, column, array.stride), count)
        corner = writer.offset(writer.offset(buffer, row, pitch), column, array.size)
        inside = [writer.offset(corner, at * pitch) for at in range(used)]
        if back:
            vectors = [line.load(pointer, Span(0, 1))[0] for pointer in inside]
            vectors += [f"{array.vectors.type(raw)} poison"] * (lanes - used)
            for pointer, vector in reversed(list(zip(outside, _exchange(writer, vectors, sizes)))):
                line.store(pointer, down, [vector])
        else:
            vectors = [line.load(pointer, down)[0] for pointer in outside]
            for pointer, vector in zip(inside, _exchange(writer, vectors, sizes[::-1])):
                line.store(pointer, Span(0, 1), [vector])
        return []

    def each_strip(column: str, _: list[str]) -> list[str]:
        return writer.count(0, rows, lanes, [], lambda row, _: each_block(column, row))[1:]

    writer.count(0, columns, lanes, [], each_strip)
