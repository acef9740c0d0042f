"""The CPU's loops, as LLVM IR. They depend on the arithmetic alone: lengths and strides come from a tile's record.

Going down is a weighted sum of whole rows, which needs no shuffles between pixels. Going across is the same loop on a
transposed strip of rows, in which each element of a row has become one vector. So any number of channels, in any
order and with any gaps, takes the same code.

No loop has a tail. Its last vector overlaps the one before, and what is smaller than a vector goes through scratch.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from actkit.backends.cpu.codegen.builder import I32, I64, POINTER, VOID, Operand, Type, Value, Writer, i32
from actkit.backends.cpu.codegen.machine import CACHE_LINE_BYTES, Machine
from actkit.image.weights import PILLOW_BITS, Arithmetic
from actkit.ir import types
from actkit.ir.types import DType

_FRACTION = PILLOW_BITS - 16  # the bits after the point in a sum of the weights' high parts


class Tile(NamedTuple):
    """A record is this, the `Pass` down, the `Pass` across, the `Copy` in and the `Copy` out, in 64-bit words."""

    is_down_first: int
    source_rows: int
    staged_rows: int  # all of them if the source is copied before it is read, and else 0
    source_pitch: int  # in bytes, as all strides are; it is the copy's if there is one
    span: int  # the elements in a row of the source, gaps included
    width: int  # the elements in a row of the result
    middle_pitch: int
    staged: int  # this and the rest are offsets into scratch memory
    strip: int
    summed_strip: int
    middle: int
    result: int


class Pass(NamedTuple):
    table: int  # the address of the first result's weights
    table_pitch: int
    results: int
    origin: int  # where the axis's pixel 0 would be, from the start of what the pass reads
    source_stride: int  # from a pixel to the next
    target_stride: int
    length: int  # the elements in a pixel: a whole row when going down, and a vector for each channel across
    source_step: int  # for each of those elements
    target_step: int


class Copy(NamedTuple):
    """Three nested loops, of which the outermost goes over rows."""

    source_pitch: int
    target_pitch: int
    runs: int
    source_stride: int
    target_stride: int
    length: int
    source_step: int
    target_step: int


def strip_rows(machine: Machine) -> int:
    """Also the elements that a loop takes at once."""
    return min(machine.register_bytes, 32)


def takes_pairs(arithmetic: Arithmetic, machine: Machine) -> bool:
    """Whether the loops multiply two pixels at once, and so need their weights as `paired` gives them."""
    return bool(arithmetic.bits) and (machine.cpu.startswith("x86-64-v") or "+ssse3" in machine.features)


def paired(weights: Any) -> Any:
    """Each two int32 weights become their signed low halves, and then twice what is left, which fits in a byte."""
    words = weights.flatten()
    low, high = words.astype("i2").view("i4"), ((words + (1 << 15)) >> 16).astype("i1").view("u2").astype("i4")
    words[::2], words[1::2] = low, high * 0x10001
    return words.reshape(weights.shape)


def source(arithmetic: Arithmetic, machine: Machine) -> str:
    """A module that exports the tile function. Its one array holds the addresses of a source, a target and a record."""
    writer = _Function(arithmetic, machine, {})
    return writer.module(writer.tile())


def _element(type: DType) -> str:
    return {types.float32: "float", types.float64: "double"}.get(type, f"i{type.bits}")


def _constant(type: Type, number: float) -> Value:
    return Value(type, f"splat ({type.element} {number})")


class _Function(Writer):
    def __init__(self, arithmetic: Arithmetic, machine: Machine, others: dict[str, str]) -> None:
        super().__init__(others)
        self.arithmetic, self.machine, self.lanes = arithmetic, machine, strip_rows(machine)

    def run(self, body: Any, variant: Sequence[DType], *arguments: Operand) -> None:
        """Call one of the methods below as a function of the module, which is written on its first use."""
        name = ".".join([body.__name__, *variant])
        if name not in self.others:
            writer = _Function(self.arithmetic, self.machine, self.others)
            parameters = [Value(getattr(each, "type", I64), f"%p{at}") for at, each in enumerate(arguments)]
            body(writer, *variant, *parameters)
            self.others[name] = writer.function(name, parameters, linkage="internal")
        self.call(VOID, name, *arguments)

    def fields(self, record: Value, kind: Any) -> Any:
        return kind(*(self.load_word(record, at) for at in range(len(kind._fields))))

    def by(self, op: str, vector: Value, number: float) -> Value:
        return self.binary(op, vector, _constant(vector.type, number))

    @contextmanager
    def blocks(self, length: Operand, step: int) -> Iterator[Value]:
        """The starts of whole blocks that cover the length, which is at least one block."""
        last = self.binary("sub", length, step)
        with self.range(0, length, step) as start:
            yield self.minimum(start, last)

    def tile(self) -> str:
        pointers, scratch = Value(POINTER, "%pointers"), Value(POINTER, "%scratch")
        source, target, *records = (self.load_word(self.load(POINTER, pointers), at, POINTER) for at in range(3))
        for part in (Tile, Pass, Pass, Copy):
            records.append(self.offset(records[-1], 8 * len(part._fields)))
        tile, down, across, _, out = map(self.fields, records, (Tile, Pass, Pass, Copy, Copy))
        _, going_down, going_across, copy_in, copy_out = records
        staged, strip, summed, middle, result = (self.offset(scratch, buffer) for buffer in tile[-5:])
        first, second = self.arithmetic[:2], self.arithmetic[1::-1]  # the types that each pass reads and writes

        def sum_across(types: Sequence[DType], source: Value, pitch: Value, target: Value, new_pitch: Value) -> None:
            before, after = (self.lanes * type.bits // 8 for type in types)
            self.run(_Function.transpose, types[:1], source, pitch, strip, before, self.lanes, tile.span)
            # The hardware does not prefetch so many rows at once, so each part of the sums asks for one of the next.
            step, ahead = self.ceil_divide(across.results, self.lanes), self.offset(source, pitch, self.lanes)
            wanted = 0 if source is middle else self.binary("mul", tile.span, types[0].bits // 8)
            with self.range(0, self.lanes, 1) as part:
                with self.range(0, wanted, CACHE_LINE_BYTES) as at:
                    line = self.offset(self.offset(ahead, part, pitch), at)
                    self.call(VOID, "llvm.prefetch.p0", line, i32(0), i32(3), i32(1))  # read, all levels, data
                self.run(_Function.sum, types, going_across, self.binary("mul", part, step), step, strip, summed)
            self.run(_Function.transpose, types[1:], summed, after, target, new_pitch, tile.width, self.lanes)

        self.run(_Function.copy, [], copy_in, tile.staged_rows, source, staged)
        source = self.select(self.compare("icmp ne", tile.staged_rows, 0), staged, source)
        is_down_first, is_across_first = (self.compare(op, tile.is_down_first, 0) for op in ("icmp ne", "icmp eq"))
        with self.if_(is_across_first), self.blocks(tile.source_rows, self.lanes) as row:
            old, new = self.offset(source, row, tile.source_pitch), self.offset(middle, row, tile.middle_pitch)
            sum_across(first, old, tile.source_pitch, new, tile.middle_pitch)
        with self.range(0, down.results, self.lanes) as row:
            rows = self.minimum(self.binary("sub", down.results, row), self.lanes)
            # These results go to the top of their buffer.
            top = self.select(is_down_first, middle, result)
            top = self.offset(top, self.binary("sub", 0, row), down.target_stride)
            with self.if_(is_down_first):
                self.run(_Function.sum, first, going_down, row, rows, source, top)
                sum_across(second, middle, tile.middle_pitch, result, out.source_pitch)
            with self.if_(is_across_first):
                self.run(_Function.sum, second, going_down, row, rows, middle, top)
            self.run(_Function.copy, [], copy_out, rows, result, self.offset(target, row, out.target_pitch))
        unused = Value(POINTER, "%strides"), Value(I64, "%rows"), Value(I64, "%columns")
        return self.function("tile", [pointers, *unused, scratch])

    def sum(self, old: DType, new: DType, record: Value, start: Value, count: Value, source: Value, to: Value) -> None:
        """Up to `count` results of a pass. `to` is where result 0 would be."""
        sizes = self.fields(record, Pass)
        table, source = self.cast("inttoptr", sizes.table, POINTER), self.offset(source, sizes.origin)
        with self.range(start, self.minimum(self.binary("add", start, count), sizes.results), 1) as index:
            entry = self.offset(table, index, sizes.table_pitch)
            first, taps = (self.cast("zext", self.load(I32, self.offset(entry, at)), I64) for at in (0, 4))
            window = self.offset(source, first, sizes.source_stride)
            target = self.offset(to, index, sizes.target_stride)
            with self.blocks(sizes.length, self.lanes) as at:
                operands = self.offset(window, at, sizes.source_step), sizes.source_stride, self.offset(entry, 8), taps
                in_pairs = takes_pairs(self.arithmetic, self.machine)
                result = self.sum_of_pairs(*operands) if in_pairs else self.sum_of_taps(old, new, *operands)
                self.store(result, self.offset(target, at, sizes.target_step))

    def sum_of_taps(self, old: DType, new: DType, pixel: Value, stride: Value, weights: Value, taps: Value) -> Value:
        type, bits = self.arithmetic[2:]
        wide, words = Type(_element(type), self.lanes), Type("i32", self.lanes)
        total = self.variable(_constant(wide, 1 << bits - 1 if bits else -0.0))
        with self.range(0, taps, 1, total) as tap:
            x = self.load(Type(_element(old), self.lanes), self.offset(pixel, tap, stride))
            x = self.cast("zext" if old.is_unsigned else "sext", x, words) if old.is_integer else x
            x = self.cast("sitofp" if old.is_integer else "fpext", x, wide)
            weight = self.splat(self.load(Type(wide.element), self.offset(weights, tap, type.bits // 8)), self.lanes)
            if bits:
                total.set(self.binary("add", total.value, self.binary("mul", x, weight)))
            else:
                total.set(self.call(wide, f"llvm.fmuladd.{wide.suffix}", x, weight, total.value))
        if new.is_float:
            return self.cast("fptrunc", total.value, Type(_element(new), self.lanes))
        if bits:
            whole = self.by("ashr", total.value, bits)
        else:
            rounded = self.by("fsub", self.by("fadd", total.value, type.finfo.magic), type.finfo.magic)
            whole = self.cast("fptosi", rounded, words)
        for name, limit in zip(("smax", "smin"), new.range):
            whole = self.call(words, f"llvm.{name}.{words.suffix}", whole, _constant(words, limit))
        return self.cast("trunc", whole, Type(_element(new), self.lanes))

    def sum_of_pairs(self, pixel: Value, stride: Value, weights: Value, taps: Value) -> Value:
        """x86 multiplies two pixels by their weights and adds the products in one instruction.

        It takes weights of 16 bits or of 8, so Pillow's 22 bits need one of each.
        """
        bytes, shorts, words = (Type(f"i{8 * size}", self.lanes // size) for size in (1, 2, 4))
        bits, zero = self.arithmetic.bits, _constant(bytes, 0)

        def x86(type: Type, name: str, *operands: Value) -> Value:
            family = "avx2" if self.lanes == 32 else "ssse3" if name.endswith(".sw") else "sse2"
            suffix = ".128" if self.lanes == 16 and name != "pmadd.wd" else ""
            return self.call(type, f"llvm.x86.{family}.{name}{suffix}", *operands)

        def products(tap: Value, partner: Value) -> list[Value]:
            pairs = self.interleave(*(self.load(bytes, self.offset(pixel, each, stride)) for each in (tap, partner)))
            low, high = (self.load(I32, self.offset(self.offset(weights, at), tap, 4)) for at in (0, 4))
            low, high = (self.cast("bitcast", self.splat(w, words.lanes), t) for w, t in ((low, shorts), (high, bytes)))
            widened = [self.cast("bitcast", half, shorts) for pair in pairs for half in self.interleave(pair, zero)]
            found = [x86(words, "pmadd.wd", each, low) for each in widened]
            return found + [x86(shorts, "pmadd.ub.sw", pair, high) for pair in pairs if bits == PILLOW_BITS]

        # The last pair comes first. In an odd window it is one pixel twice, as the next may lie outside the image.
        last = self.binary("sub", taps, 1)
        totals = self.variables(products(before_last := self.binary("and", last, -2), last))
        with self.range(0, before_last, 2, *totals) as tap:
            for total, product in zip(totals, products(tap, self.binary("add", tap, 1))):
                total.set(self.binary("add", total.value, product))
        # The sums go to 16 bits with some of their fraction left, and a rounding multiplication shifts that out.
        sums = [self.by("ashr", low.value, bits - _FRACTION) for low in totals[:4]]
        sums = [x86(shorts, "packssdw", *sums[at : at + 2]) for at in (0, 2)]
        sums = [self.binary("add", low, high.value) for low, high in zip(sums, totals[4:])] or sums
        sums = [x86(shorts, "pmul.hr.sw", each, _constant(shorts, 1 << 15 - _FRACTION)) for each in sums]
        return x86(bytes, "packuswb", *sums)

    def interleave(self, a: Value, b: Value) -> list[Value]:
        """The low and the high halves of each 128 bits, which is one instruction each on x86 and on ARM."""
        lanes, group = a.type.lanes, 16 // a.type.element_bytes
        low = [at - at % group + at % group // 2 + at % 2 * lanes for at in range(lanes)]
        return [self.shuffle(a, [lane + half for lane in low], b) for half in (0, group // 2)]

    def transpose(
        self, type: DType, source: Value, pitch: Value, target: Value, new_pitch: Value, rows: Value, columns: Value
    ) -> None:
        """Each 128 bits of a set of registers hold a square block, which rounds of interleaving transpose."""
        size, side, squares = type.bits // 8, 128 // type.bits, self.lanes // 16
        with self.blocks(rows, side * squares) as row, self.blocks(columns, side) as column:
            pointer, loaded = self.offset(self.offset(source, row, pitch), column, size), []
            for _ in range(side * squares):
                loaded.append(self.load(Type(_element(type), side), pointer))
                pointer = self.offset(pointer, pitch)
            vectors = [self.join(loaded[at::side]) for at in range(side)]
            for _ in range(side.bit_length() - 1):
                vectors = [each for a, b in zip(vectors, vectors[side // 2 :]) for each in self.interleave(a, b)]
            pointer = self.offset(self.offset(target, column, new_pitch), row, size)
            for vector in vectors:
                self.store(vector, pointer)
                pointer = self.offset(pointer, new_pitch)

    def copy(self, record: Value, rows: Value, source: Value, target: Value) -> None:
        sizes, element = self.fields(record, Copy), Type(_element(self.arithmetic.pixel))
        size, vector = element.element_bytes, element._replace(lanes=self.lanes)
        tests = [self.compare("icmp eq", step, size) for step in (sizes.source_step, sizes.target_step)]
        is_dense = self.binary("and", self.binary("and", *tests), self.compare("icmp sge", sizes.length, self.lanes))
        with self.range(0, rows, 1) as row, self.range(0, sizes.runs, 1) as run:
            old = self.offset(self.offset(source, row, sizes.source_pitch), run, sizes.source_stride)
            new = self.offset(self.offset(target, row, sizes.target_pitch), run, sizes.target_stride)
            with self.if_(is_dense), self.blocks(sizes.length, self.lanes) as at:
                self.store(self.load(vector, self.offset(old, at, size)), self.offset(new, at, size))
            with self.range(0, self.select(is_dense, 0, sizes.length), 1) as at:
                value = self.load(element, self.offset(old, at, sizes.source_step))
                self.store(value, self.offset(new, at, sizes.target_step))
