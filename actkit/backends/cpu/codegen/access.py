"""Vector loads and stores for any strides. None touches memory beyond an array's first and last element.

A loop works on *groups*: one vector's worth of columns, times the channels of a short innermost axis. A group
fills one register a channel, with the channels of a column side by side.

An array with a short step is loaded whole and shuffled. Any other is loaded an element at a time, which measured faster
than the hardware's gathers.
"""

from collections.abc import Sequence
from typing import NamedTuple

from actkit.backends.cpu.codegen.builder import VOID, Operand, Type, Value, i32, integers
from actkit.backends.cpu.codegen.machine import CACHE_LINE_BYTES
from actkit.backends.cpu.codegen.vector import NO_COLUMN, Parts, Vectors, element, spread
from actkit.ir import types
from actkit.ir.types import DType

# The number 1 as LLVM spells it. The 16-bit floats travel as their bits.
_ONE = {types.float16: "15360", types.bfloat16: "16256", types.float32: "1.0", types.float64: "1.0"}


class VectorAccess(NamedTuple):
    """What a loop knows of an array's layout when it is compiled. Steps count elements; None is known only later."""

    step: int | None  # from a column to the next
    channel_step: int | None = None
    swapped: bool = False  # the other byte order
    transposed: int = 0  # if set, each tile is transposed through a buffer, this many rows at a time
    streams: bool = False  # whole vectors are aligned, and stored past the cache
    one_row: bool = False  # every row is the same memory, so it stays in cache or in registers

    @property
    def is_gathered(self) -> bool:
        """Whether it is moved an element at a time."""
        return self.step is None and not self.transposed

    def has_gaps(self, channels: int) -> bool:
        """Whether a load reads between elements, and so a little way toward the column after its last."""
        return abs(self.step or 0) > (channels if self.channel_step else 1)


class Span(NamedTuple):
    """The columns that one iteration of a loop works on."""

    column: Operand
    groups: int
    limit: Operand | None = None  # if set, only this many columns of a group exist


class Accessor:
    """One array, as a tile function sees it. The strides are in bytes, and stand in for steps that are None."""

    def __init__(
        self,
        vectors: Vectors,
        type: DType,
        access: VectorAccess,
        channels: int = 1,
        channel_stride: Operand = 0,
        stride: Operand = 0,
        row_stride: Operand = 0,
    ) -> None:
        self.vectors, self.writer, self.lanes = vectors, vectors.writer, vectors.lanes
        self.type, self.access, self.channels = type, access, channels
        self.element, self.size = "i8" if type is types.bool_ else element(type), type.bits // 8
        self.channel_stride, self.row_stride = channel_stride, row_stride
        self.stride = stride if access.step is None else access.step * self.size
        self._channels_adjacent = channels == 1 or bool(access.channel_step)
        self._row_offsets: list[Operand] = []

    def interleave_rows(self, further: list[Value]) -> None:
        """From now on, the groups of a span lie on its own row and on those this far below, not end to end."""
        self._row_offsets = [0]
        if not self.access.one_row:
            self._row_offsets += [self.writer.binary("mul", rows, self.row_stride) for rows in further]

    def load(self, row: Value, span: Span) -> Parts:
        parts = []
        for pointer in self._groups(row, span):
            if self._channels_adjacent:
                parts += self._read(pointer, self.channels, span.limit)
            else:
                parts += self._side_by_side([self._read(plane, 1, span.limit)[0] for plane in self._planes(pointer)])
        parts = [self._swap(part) for part in parts]
        if self.type is types.bool_:
            return [self.writer.compare("icmp ne", part, self.vectors.constant(0, types.uint8)) for part in parts]
        return parts

    def store(self, row: Value, span: Span, parts: Parts) -> None:
        writer, channels = self.writer, self.channels
        if self.type is types.bool_:
            parts = self.vectors.as_bytes(parts)
        parts = spread([self._swap(part) for part in parts], span.groups * channels)
        for group, pointer in enumerate(self._groups(row, span)):
            whole = writer.join(parts[group * channels :][:channels])
            if self._channels_adjacent:
                self._write(pointer, channels, span.limit, whole)
                continue
            for channel, plane in enumerate(self._planes(pointer)):
                lanes = range(channel, channels * self.lanes, channels)
                self._write(plane, 1, span.limit, writer.shuffle(whole, lanes))

    def store_channels(self, row: Value, span: Span, channels: list[Parts]) -> None:
        """Like `store`, when each channel has been computed in registers of its own."""
        groups = zip(*(spread(parts, span.groups) for parts in channels))
        self.store(row, span, [part for planes in groups for part in self._side_by_side(planes)])

    def prefetch(self, row: Value, span: Span, ahead: int) -> None:
        """Ask early for the lines `ahead` bytes on. A prefetch never faults, so it may point past the array."""
        step = (self.access.step or 0) * self.size
        if not step or self.access.streams or self.access.one_row:
            return
        starts = self._groups(row, span)[: len(self._row_offsets) or 1]
        for start in starts:
            for distance in range(0, abs(step) * self.lanes * span.groups // len(starts), CACHE_LINE_BYTES):
                line = self.writer.offset(start, distance + (ahead if step > 0 else -ahead))
                self.writer.call(VOID, "llvm.prefetch.p0", line, i32(0), i32(3), i32(1))  # read, all levels, data

    def columns_from(self, pointer: Value, count: Operand | None) -> list[Value]:
        """A pointer for each lane. Those past `count` repeat the last, so store through them in reverse order."""
        writer, pointers = self.writer, [pointer]
        for lane in range(1, self.lanes):
            stride = self.stride
            if count is not None:
                stride = writer.select(writer.compare("icmp slt", lane, count), stride, 0)
            pointers.append(writer.offset(pointers[-1], stride))
        return pointers

    def _groups(self, row: Value, span: Span) -> list[Value]:
        first = self.writer.offset(row, span.column, self.stride)
        if self._row_offsets:
            return [self.writer.offset(first, distance) for distance in self._row_offsets]
        groups = 1 if self.access.step == 0 else span.groups
        return [self.writer.offset(first, group * self.lanes, self.stride) for group in range(groups)]

    def _planes(self, pointer: Value) -> list[Value]:
        stride = 0 if self.access.channel_step == 0 else self.channel_stride
        return [self.writer.offset(pointer, channel, stride) for channel in range(self.channels)]

    def _positions(self, channels: int) -> list[tuple[int, int]]:
        """The column and channel of each lane of a group."""
        return [divmod(lane, channels) for lane in range(channels * self.lanes)]

    def _side_by_side(self, planes: Sequence[Value]) -> Parts:
        """A group, from one register for each channel."""
        order = [channel * self.lanes + column for column, channel in self._positions(self.channels)]
        return self._split(self.writer.join(planes), order)

    def _split(self, vector: Value, order: list[int]) -> Parts:
        parts = [self.writer.shuffle(vector, order[at : at + self.lanes]) for at in range(0, len(order), self.lanes)]
        if self.vectors.machine.register_bytes == 64 and self.lanes * self.size < 64 < len(order) * self.size:
            # LLVM 20 aborts when it joins such parts again across a select. `freeze` hides where they came from.
            return [self.writer.let(part.type, f"freeze {part}") for part in parts]
        return parts

    def _window(self, pointer: Value, channels: int, step: int) -> tuple[Value, list[int], list[int]]:
        """The memory that a group spans: where it begins, each lane's place in it, and each place's column."""
        channel_step, length = self.access.channel_step or 0, abs(step) * self.lanes
        offsets = [column * step + channel * channel_step for column, channel in self._positions(channels)]
        start = min(offsets) if step > 0 else max(offsets) + 1 - length
        columns = [NO_COLUMN] * length
        for lane, offset in enumerate(offsets):
            columns[offset - start] = lane // channels
        return self.writer.offset(pointer, start * self.size), [offset - start for offset in offsets], columns

    def _read(self, pointer: Value, channels: int, count: Operand | None) -> Parts:
        writer, step, lanes = self.writer, self.access.step, self.lanes
        if step == 0:
            return [writer.splat(writer.load(Type(self.element), pointer), lanes)]
        if step is None:
            pieces = [writer.load(Type(self.element, channels), at) for at in self.columns_from(pointer, count)]
            return self._split(writer.join(pieces), list(range(lanes * channels)))
        start, places, columns = self._window(pointer, channels, step)
        widens = self.size == 1 and lanes > 4 and lanes * 4 == self.vectors.machine.register_bytes  # AVX2 or AVX-512
        shuffles_bytes = widens and places != list(range(len(columns)))
        if shuffles_bytes and lanes == 16:  # LLVM would cut a plain load into pieces, and shuffle them together again
            count = count or lanes
        if shuffles_bytes and count is None and len(columns) >= 16:
            return [
                self._load_halves(start, len(columns), places[at : at + lanes]) for at in range(0, len(places), lanes)
            ]
        if count is None:
            window = writer.load(Type(self.element, len(columns)), start)
        else:
            mask = self.vectors.mask(columns, count)
            type = Type(self.element, mask.type.lanes)
            # Lanes that do not exist get an ordinary number, which takes no slow path.
            filler = "zeroinitializer" if shuffles_bytes else f"splat ({self.element} {_ONE.get(self.type, 1)})"
            if self.size < 4 and self._moves_in_pieces(count, channels):
                window = self._read_in_pieces(start, Value(type, filler), count, channels)
            else:
                load = f"llvm.masked.load.{type.suffix}.p0"
                window = writer.call(type, load, start, i32(1), mask, Value(type, filler))
        if shuffles_bytes:
            return [self._shuffle_bytes(window, places[at : at + lanes]) for at in range(0, len(places), lanes)]
        return self._split(window, places)

    def _load_halves(self, start: Value, length: int, places: list[int]) -> Value:
        """Each half of an AVX2 register is loaded from where its own four bytes lie, so none has to cross halves."""
        firsts = [min(*places[at : at + 4], length - 16) for at in (0, 4)]
        halves = [self.writer.load(Type("i8", 16), self.writer.offset(start, first)) for first in firsts]
        return self._picked(self.writer.join(halves), places, firsts)

    def _shuffle_bytes(self, window: Value, places: list[int]) -> Value:
        """Shuffle bytes on their way to 32-bit lanes, in the two moves that x86 has an instruction each for.

        First each 128 bits get the words that hold their four bytes; then the bytes move within those 128 bits.
        """
        writer, lanes, count = self.writer, self.lanes, window.type.lanes // 4
        firsts = [min(places[at : at + 4]) // 4 for at in range(0, lanes, 4)]
        words = writer.cast("bitcast", window, Type("i32", count))
        words = writer.shuffle(words, [min(first + word, count - 1) for first in firsts for word in range(4)])
        return self._picked(writer.cast("bitcast", words, Type("i8", lanes * 4)), places, [4 * at for at in firsts])

    def _picked(self, register: Value, places: list[int], firsts: list[int]) -> Value:
        """The bytes at these places, where each 128 bits of the register hold those from one of `firsts` on."""
        writer, lanes = self.writer, self.lanes
        within = [byte for lane, place in enumerate(places) for byte in (place - firsts[lane // 4], -1, -1, -1)]
        shuffled = writer.shuffle_bytes(register, integers("i8", within))
        return writer.cast("trunc", writer.cast("bitcast", shuffled, Type("i32", lanes)), Type("i8", lanes))

    def _write(self, pointer: Value, channels: int, count: Operand | None, whole: Value) -> None:
        writer, step = self.writer, self.access.step
        if isinstance(count, int) and count == channels == 1:
            # Given a mask of one lane, LLVM forgets that the value was narrowed, and overwrites the next elements too.
            writer.store(writer.shuffle(whole, [0]), pointer)
            return
        if not step:
            for column, at in reversed(list(enumerate(self.columns_from(pointer, count)))):
                writer.store(writer.shuffle(whole, range(column * channels, (column + 1) * channels)), at)
            return
        start, places, columns = self._window(pointer, channels, step)
        lanes = {place: lane for lane, place in enumerate(places)}
        stored = writer.shuffle(whole, [*map(lanes.get, range(len(columns)))])
        if count is None and NO_COLUMN in columns:
            count = self.lanes
        if count is None and self.access.streams:
            writer.do(f"store {stored}, {start}, align {self.lanes * self.size}, !nontemporal !{{i32 1}}")
        elif count is None:
            writer.store(stored, start)
        elif self._moves_in_pieces(count, channels):
            self._write_in_pieces(start, stored, count, channels)
        else:
            mask = self.vectors.mask(columns, count)
            stored = writer.shuffle(stored, [at if at < len(columns) else None for at in range(mask.type.lanes)])
            writer.call(VOID, f"llvm.masked.store.{stored.type.suffix}.p0", stored, start, i32(1), mask)

    def _moves_in_pieces(self, count: Operand, channels: int) -> bool:
        """Without AVX-512, narrow elements have no masked moves, and AMD's masked stores are slow for any."""
        return isinstance(count, Value) and self.access.step == channels and self.vectors.machine.register_bytes < 64

    def _read_in_pieces(self, start: Value, filler: Value, count: Operand, channels: int) -> Value:
        """One plain load for each bit of the count, from the last columns to the first. Each shifts the others up."""
        writer, total = self.writer, filler.type.lanes
        window = writer.variable(filler)
        for columns in (1 << bit for bit in range(self.lanes.bit_length())):
            with writer.if_(writer.compare("icmp ne", writer.binary("and", count, columns), 0), window):
                place = writer.offset(start, writer.binary("and", count, -2 * columns), self.stride)
                piece = writer.load(Type(self.element, length := columns * channels), place)
                piece = writer.shuffle(piece, [*range(length), *[None] * (total - length)])
                window.set(writer.shuffle(piece, [*range(length), *range(total, 2 * total - length)], window.value))
        return window.value

    def _write_in_pieces(self, start: Value, stored: Value, count: Operand, channels: int) -> None:
        """One plain store for each bit of the count."""
        writer, total = self.writer, stored.type.lanes
        place, rest = writer.variable(start), writer.variable(stored)
        for columns in (1 << bit for bit in reversed(range(self.lanes.bit_length()))):
            with writer.if_(writer.compare("icmp ne", writer.binary("and", count, columns), 0), place, rest):
                length = columns * channels
                writer.store(writer.shuffle(rest.value, range(length)), place.value)
                if length < total:
                    place.set(writer.offset(place.value, length * self.size))
                    rest.set(writer.shuffle(rest.value, [*range(length, total), *[None] * length]))

    def _swap(self, part: Value) -> Value:
        if not self.access.swapped:
            return part
        writer, words = self.writer, Type(f"i{self.size * 8}", self.lanes)
        swapped = writer.call(words, f"llvm.bswap.{words.suffix}", writer.cast("bitcast", part, words))
        return writer.cast("bitcast", swapped, part.type)
