"""Vector loads and stores for any strides. None touches memory beyond an array's first and last element.

A loop works on *groups*: one vector's worth of columns, times the channels of a short innermost axis. A group
fills one register a channel, with the channels of a column side by side.
"""

from typing import NamedTuple

from actkit.backends.cpu.ir import Value, integers, suffix, type_of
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

    def has_gaps(self, channels: int) -> bool:
        """Whether a load reads between elements, and so a little way toward the column after its last."""
        return abs(self.step or 0) > (channels if self.channel_step else 1)


class Span(NamedTuple):
    """The columns that one turn of a loop works on."""

    column: Value
    groups: int
    limit: str | None = None  # if set, only this many columns of the one group exist


class Memory:
    """One array, as a tile function sees it."""

    def __init__(self, vectors: Vectors, type: str, access: Access, channels: int, strides: list[str]) -> None:
        self.vectors, self.writer, self.lanes = vectors, vectors.writer, vectors.lanes
        self.type, self.access, self.channels = type, access, channels
        self.element, self.size = "i8" if type == "bool" else element(type), types.BITS[type] // 8
        self.channel_stride, stride, self.row_stride = strides
        self.stride: Value = stride if access.step is None else access.step * self.size
        self._interleaved = channels == 1 or bool(access.channel_step)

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
        if step and not self.access.streams:
            first = self.writer.offset(self._groups(row, span)[0], ahead if step > 0 else -ahead)
            for start in range(0, abs(step) * self.lanes * span.groups, _LINE):
                self.writer.call(
                    "void", "llvm.prefetch.p0", self.writer.offset(first, start), "i32 0", "i32 3", "i32 1"
                )

    def mask(self, columns: list[int], count: str) -> str:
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
        filled = self._filled(len(columns))
        type = type_of(filled)
        if count is None:
            return self._split(writer.load(type, start), places)
        name = f"llvm.masked.load.{suffix(type)}.p0"
        return self._split(writer.call(type, name, start, "i32 1", self.mask(columns, count), filled), places)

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
            name = f"llvm.masked.store.{suffix(type_of(stored))}.p0"
            writer.call("void", name, stored, start, "i32 1", self.mask(columns, count))

    def _swap(self, part: str) -> str:
        if not self.access.swapped:
            return part
        writer, words = self.writer, f"<{self.lanes} x i{self.size * 8}>"
        swapped = writer.call(words, f"llvm.bswap.{suffix(words)}", writer.cast("bitcast", part, words))
        return writer.cast("bitcast", swapped, type_of(part))
