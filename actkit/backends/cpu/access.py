"""Vector loads and stores for any strides. None touches memory beyond an array's first and last element.

A loop works on *groups*: one vector's worth of columns, times the channels of a short innermost axis. A group
fills one register a channel, with the channels of a column side by side.
"""

from typing import NamedTuple

from actkit.backends.cpu.ir import Value, integers, shape_of, suffix, type_of
from actkit.backends.cpu.vector import Parts, Vectors, element
from actkit.graph import types

_NEVER = 1 << 30
_LINE = 64  # bytes
_ONE = {"float32": "1.0", "float64": "1.0", "float16": "15360", "bfloat16": "16256"}


class Access(NamedTuple):
    """What a loop knows of an array's layout when it is compiled. Steps count elements; None is known only later."""

    step: int | None  # from a column to the next
    channel_step: int | None = None
    swapped: bool = False  # the other byte order
    turned: int = 0  # if set, each tile is transposed through a buffer, this many rows at a time
    streams: bool = False  # whole vectors are aligned, and stored past the cache
    one_row: bool = False  # every row is the same memory, so it stays in cache

    def has_gaps(self, channels: int) -> bool:
        """Whether a load reads between elements, and so a little way toward the column after its last."""
        return abs(self.step or 0) > (channels if self.channel_step else 1)


class Span(NamedTuple):
    """The columns that one turn of a loop works on."""

    column: Value
    groups: int
    limit: str | None = None  # if set, only this many columns of a group exist


class Memory:
    """One array, as a tile function sees it."""

    def __init__(self, vectors: Vectors, type: str, access: Access, channels: int, strides: list[str]) -> None:
        self.vectors, self.writer, self.lanes = vectors, vectors.writer, vectors.lanes
        self.type, self.access, self.channels = type, access, channels
        self.element, self.size = "i8" if type == "bool" else element(type), types.BITS[type] // 8
        self.channel_stride, stride, self.row_stride = strides
        self.stride: Value = stride if access.step is None else access.step * self.size
        self._interleaved = channels == 1 or bool(access.channel_step)
        self._rows: list[Value] = []

    def take_abreast(self, rows: list[str]) -> None:
        """From now on, the groups of a span lie on its own row and these further ones, not end to end."""
        self._rows = [0] if self.access.one_row else [0, *(self.writer.binary("mul", r, self.row_stride) for r in rows)]

    def load(self, row: str, span: Span) -> Parts:
        parts = []
        for pointer in self._groups(row, span):
            if self._interleaved:
                parts += self._read(pointer, self.channels, span.limit)
            else:
                planes = [self._read(plane, 1, span.limit)[0] for plane in self._planes(pointer)]
                order = [channel * self.lanes + column for column, channel in self._positions(self.channels)]
                parts += self._split(self.writer.join(planes), order)
        parts = [self._swap(part) for part in parts]
        if self.type == "bool":
            return [self.writer.compare("icmp ne", part, self.vectors.constant(0, "uint8")) for part in parts]
        return parts

    def store(self, row: str, span: Span, parts: Parts) -> None:
        writer, channels = self.writer, self.channels
        if self.type == "bool":
            parts = [writer.cast("zext", part, self.vectors.type("uint8")) for part in parts]
        parts = [self._swap(part) for part in parts]
        for group, pointer in enumerate(self._groups(row, span)):
            whole = writer.join([parts[(group * channels + at) % len(parts)] for at in range(channels)])
            if self._interleaved:
                self._write(pointer, channels, span.limit, whole)
                continue
            for channel, plane in enumerate(self._planes(pointer)):
                self._write(
                    plane, 1, span.limit, writer.shuffle(whole, range(channel, channels * self.lanes, channels))
                )

    def prefetch(self, row: str, span: Span, ahead: int) -> None:
        """Ask early for the lines of a later turn. A prefetch never faults, so it may point past the array."""
        step = (self.access.step or 0) * self.size
        if not step or self.access.streams or self.access.one_row:
            return
        groups = self._groups(row, span)
        for first in groups if self._rows else groups[:1]:
            for start in range(0, abs(step) * self.lanes * (1 if self._rows else span.groups), _LINE):
                line = self.writer.offset(first, start + (ahead if step > 0 else -ahead))
                self.writer.call("void", "llvm.prefetch.p0", line, "i32 0", "i32 3", "i32 1")

    def mask(self, columns: list[int], count: str) -> str:
        """Padded to a power of two of lanes, which LLVM handles far better."""
        columns = columns + [_NEVER] * ((1 << (len(columns) - 1).bit_length()) - len(columns))
        limit = self.writer.splat(self.writer.cast("trunc", count, "i32"), len(columns))
        return self.writer.compare("icmp slt", integers("i32", columns), limit)

    def columns_from(self, pointer: str, count: str | None) -> list[str]:
        """A pointer for each lane. Those past `count` repeat the last, so store through them in reverse order."""
        pointers = [pointer]
        for lane in range(1, self.lanes):
            exists = count and self.writer.compare("icmp slt", lane, count)
            stride = self.writer.select(exists, self.stride, 0) if exists else self.stride
            pointers.append(self.writer.offset(pointers[-1], stride))
        return pointers

    def _groups(self, row: str, span: Span) -> list[str]:
        first = self.writer.offset(row, span.column, self.stride)
        if self._rows:
            return [self.writer.offset(first, distance) for distance in self._rows]
        groups = 1 if self.access.step == 0 else span.groups
        return [self.writer.offset(first, group * self.lanes, self.stride) for group in range(groups)]

    def _planes(self, pointer: str) -> list[str]:
        stride = 0 if self.access.channel_step == 0 else self.channel_stride
        return [self.writer.offset(pointer, channel, stride) for channel in range(self.channels)]

    def _positions(self, channels: int) -> list[tuple[int, int]]:
        return [divmod(lane, channels) for lane in range(channels * self.lanes)]

    def _split(self, vector: str, order: list[int]) -> Parts:
        return [self.writer.shuffle(vector, order[at : at + self.lanes]) for at in range(0, len(order), self.lanes)]

    def _window(self, pointer: str, channels: int, step: int) -> tuple[str, list[int], list[int]]:
        """Where a group's memory begins, each lane's place in it, and each place's column."""
        offsets = [
            column * step + channel * (self.access.channel_step or 0) for column, channel in self._positions(channels)
        ]
        length = abs(step) * self.lanes
        start = min(offsets) if step > 0 else max(offsets) + 1 - length
        columns = [_NEVER] * length
        for lane, offset in enumerate(offsets):
            columns[offset - start] = lane // channels
        return self.writer.offset(pointer, start * self.size), [offset - start for offset in offsets], columns

    def _filled(self, lanes: int) -> str:
        """What lanes that do not exist hold: an ordinary number, which takes no slow path."""
        return f"<{lanes} x {self.element}> splat ({self.element} {_ONE.get(self.type, 1)})"

    def _read(self, pointer: str, channels: int, count: str | None) -> Parts:
        writer, step, lanes = self.writer, self.access.step, self.lanes
        if step == 0:
            return [writer.splat(writer.load(self.element, pointer), lanes)]
        if step is None:
            pieces = [writer.load(f"<{channels} x {self.element}>", at) for at in self.columns_from(pointer, count)]
            return self._split(writer.join(pieces), list(range(lanes * channels)))
        start, places, columns = self._window(pointer, channels, step)
        picks = self.size == 1 and lanes * 4 == self.vectors.machine.register_bytes > 16
        picks &= places != list(range(len(columns)))
        if picks and lanes == 16:  # LLVM would cut a plain load into pieces, and shuffle them together again
            count = count or f"i64 {lanes}"
        if count is None:
            window = writer.load(f"<{len(columns)} x {self.element}>", start)
        else:
            mask = self.mask(columns, count)
            filled = self._filled(shape_of(mask)[0])
            name = f"llvm.masked.load.{suffix(filled)}.p0"
            window = writer.call(
                type_of(filled), name, start, "i32 1", mask, f"{type_of(filled)} zeroinitializer" if picks else filled
            )
        if picks:
            return [self._pick_bytes(window, places[at : at + lanes]) for at in range(0, len(places), lanes)]
        return self._split(window, places)

    def _pick_bytes(self, window: str, places: list[int]) -> str:
        """Shuffle bytes on their way to 32-bit lanes, in the two steps that x86 has an instruction each for.

        First each 128 bits get the words that hold their four bytes; then the bytes move within those 128 bits.
        """
        writer, lanes, count = self.writer, self.lanes, shape_of(window)[0] // 4
        firsts = [min(places[at : at + 4]) // 4 for at in range(0, lanes, 4)]
        words = writer.cast("bitcast", window, f"<{count} x i32>")
        words = writer.shuffle(words, [min(first + word, count - 1) for first in firsts for word in range(4)])
        within = [byte for lane, place in enumerate(places) for byte in (place - firsts[lane // 4] * 4, -1, -1, -1)]
        type, name = f"<{lanes * 4} x i8>", "avx512.pshuf.b.512" if lanes == 16 else "avx2.pshuf.b"
        picked = writer.call(type, f"llvm.x86.{name}", writer.cast("bitcast", words, type), integers("i8", within))
        return writer.cast("trunc", writer.cast("bitcast", picked, f"<{lanes} x i32>"), f"<{lanes} x i8>")

    def _write(self, pointer: str, channels: int, count: str | None, whole: str) -> None:
        writer, step = self.writer, self.access.step
        if not step:
            for column, at in reversed(list(enumerate(self.columns_from(pointer, count)))):
                piece = writer.shuffle(whole, range(column * channels, (column + 1) * channels))
                writer.do(f"store {piece}, {at}, align 1")
            return
        start, places, columns = self._window(pointer, channels, step)
        stored = writer.shuffle(whole, sorted(range(len(places)), key=places.__getitem__))
        if count is None and self.access.streams:
            writer.do(f"store {stored}, {start}, align {self.lanes * self.size}, !nontemporal !{{i32 1}}")
        elif count is None:
            writer.do(f"store {stored}, {start}, align 1")
        else:
            mask = self.mask(columns, count)
            stored = writer.shuffle(stored, [at if at < len(columns) else None for at in range(shape_of(mask)[0])])
            writer.call("void", f"llvm.masked.store.{suffix(stored)}.p0", stored, start, "i32 1", mask)

    def _swap(self, part: str) -> str:
        if not self.access.swapped:
            return part
        writer, words = self.writer, f"<{self.lanes} x i{self.size * 8}>"
        swapped = writer.call(words, f"llvm.bswap.{suffix(words)}", writer.cast("bitcast", part, words))
        return writer.cast("bitcast", swapped, type_of(part))
