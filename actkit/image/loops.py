"""The CPU's loops, as LLVM IR. They depend on the arithmetic alone: lengths and strides are arguments.

Going down is a weighted sum of whole rows, which needs no shuffles between pixels. Going across is the same loop on a
transposed strip of rows, in which each element of a row has become one vector. So any number of channels, in any
order and with any gaps, takes the same code.

No loop has a tail. Its last vector overlaps the one before, and what is smaller than a vector goes through scratch.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from actkit.backends.cpu.codegen.builder import I32, I64, VOID, Type, Value
from actkit.backends.cpu.codegen.machine import Machine
from actkit.backends.cpu.codegen.vector import element
from actkit.image.expressions import ExpressionWriter, constant
from actkit.image.weights import PILLOW_BITS, Arithmetic, amplified
from actkit.ir.types import DType

CHUNK = 8  # the elements of one load in a gather
_FRACTION = PILLOW_BITS - 16  # the bits after the point in a sum of the weights' high parts
_INTRINSICS = {  # LLVM's names for each instruction on 16, 32 and 64 bytes
    "pmaddwd": ("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"),
    "pmaddubsw": ("ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"),
    "pmulhrsw": ("ssse3.pmul.hr.sw.128", "avx2.pmul.hr.sw", "avx512.pmul.hr.sw.512"),
    "packssdw": ("sse2.packssdw.128", "avx2.packssdw", "avx512.packssdw.512"),
    "packuswb": ("sse2.packuswb.128", "avx2.packuswb", "avx512.packuswb.512"),
}


class Dimension(NamedTuple):
    length: Any
    source_stride: Any  # in bytes, as all strides are
    target_stride: Any


def takes_pairs(arithmetic: Arithmetic, machine: Machine) -> bool:
    """Whether the loops multiply two pixels at once, and so need their weights in pairs."""
    return bool(arithmetic.bits) and (machine.cpu.startswith("x86-64-v") or "+ssse3" in machine.features)


class Loops(ExpressionWriter):
    def __init__(self, arithmetic: Arithmetic, machine: Machine, others: dict[str, str]) -> None:
        super().__init__(others)
        self.arithmetic, self.machine = arithmetic, machine
        self.lanes = machine.register_bytes  # the elements that a loop takes at once, and the rows of a strip

    def run(self, body: Any, variant: Sequence[Any], *arguments: Any) -> None:
        """Call one of the methods below as a function of the module, which is written on its first use."""
        name = ".".join([body.__name__, *map(str, variant), str(len(arguments))])
        if name not in self.others:
            writer = Loops(self.arithmetic, self.machine, self.others)
            parameters = [writer.number(getattr(each, "type", I64), f"%p{at}") for at, each in enumerate(arguments)]
            body(writer, *variant, *parameters)
            self.others[name] = writer.function(name, parameters, linkage="internal")
        self.call(VOID, name, *arguments)

    @contextmanager
    def blocks(self, length: Any, step: int) -> Iterator[Any]:
        """The starts of whole blocks that cover the length, which is at least one block."""
        last = length - step
        with self.range(0, length, step) as start:
            yield self.minimum(start, last)

    def window(self, entry: Value) -> list[Any]:
        """The first pixel and the count in an entry of a table."""
        return [self.cast("zext", self.load(I32, self.offset(entry, at)), I64) for at in (0, 4)]

    def sum(self, old: DType, new: DType, has_gain: bool, start: Any, stop: Any, source: Any, *rest: Any) -> None:
        """Some results of a pass. `to` is where result 0 would be, and `places` has each window's offset in `source`.

        A pixel's elements are a whole row when going down, and a vector for each channel when going across. Given
        `chunks`, which lists offsets into a row, they are only the `CHUNK` elements at each of those.
        """
        to, table, table_pitch, places, stride, new_stride, length, step, new_step, *chunks = rest
        steps = 8 // CHUNK if chunks else step, new_step
        blocks, last = self.ceil_divide(length, self.lanes), length - self.lanes
        to_last, to_next = [last * each for each in steps], [each * self.lanes for each in steps]
        with self.range(start, stop, 1) as index:
            entry, window = self.offset(table, index, table_pitch), self.offset(source, self.load_word(places, index))
            starts, (_, taps) = (
                [chunks[0] if chunks else window, self.offset(to, index, new_stride)],
                self.window(entry),
            )
            # The last block, which may overlap the one before, comes first. So the loop only adds to its pointers.
            pointers, upcoming = self.variables([*map(self.offset, starts, to_last)]), self.variables(starts)
            with self.range(0, blocks, 1, *pointers, *upcoming):
                block, target = (pointer.value for pointer in pointers)
                base = window if chunks else block
                parts = [self.load_word(block, at) for at in range(self.lanes // CHUNK)] if chunks else [0]

                def pixels(tap: Value) -> Value:
                    line, vector = self.offset(base, tap, stride), Type(element(old), CHUNK if chunks else self.lanes)
                    return self.join([self.load(vector, self.offset(line, part)) for part in parts])

                if takes_pairs(self.arithmetic, self.machine):
                    result = self.sum_of_pairs(pixels, self.offset(entry, 8), taps, is_short=bool(chunks))
                else:
                    result = self.sum_of_taps(old, new, has_gain, pixels, self.offset(entry, 8), taps)
                self.store(result, target)
                for pointer, following, distance in zip(pointers, upcoming, to_next):
                    pointer.set(following.value)
                    following.set(self.offset(following.value, distance))

    def sum_of_taps(self, old: DType, new: DType, has_gain: bool, pixels: Any, weights: Value, taps: Any) -> Any:
        type, bits = self.arithmetic.weight, self.arithmetic.bits
        wide, words = Type(element(type), self.lanes), Type("i32", self.lanes)
        total = self.variable(constant(wide, 1 << bits - 1 if bits else -0.0))
        with self.range(0, taps, 1, total) as tap:
            x = pixels(tap)
            x = self.cast("zext" if old.is_unsigned else "sext", x, words) if old.is_integer else x
            x = self.cast("sitofp" if old.is_integer else "fpext", x, wide)
            weight = self.splat(self.load(Type(wide.element), self.offset(weights, tap, type.bits // 8)), self.lanes)
            if bits:
                total.set(total.value + x * weight)
            else:
                total.set(self.call(wide, f"llvm.fmuladd.{wide.suffix}", x, weight, total.value))
        if new.is_float:
            result = amplified(self, self.arithmetic, total.value) if has_gain else total.value
            return self.cast("fptrunc", result, Type(element(new), self.lanes))
        if bits:
            whole = total.value >> bits
        else:
            rounded = total.value + type.finfo.magic - type.finfo.magic
            whole = self.cast("fptosi", rounded, words)
        for name, limit in zip(("smax", "smin"), new.range):
            whole = self.call(words, f"llvm.{name}.{words.suffix}", whole, constant(words, limit))
        return self.cast("trunc", whole, Type(element(new), self.lanes))

    def sum_of_pairs(self, pixels: Any, weights: Value, taps: Any, is_short: bool) -> Value:
        """x86 multiplies two pixels by their weights and adds the products in one instruction.

        It takes weights of 16 bits or of 8, so Pillow's 22 bits need one of each.
        """
        bytes, shorts, words = (Type(f"i{8 * size}", self.lanes // size) for size in (1, 2, 4))
        bits, zero = self.arithmetic.bits, constant(bytes, 0)

        def x86(type: Type, name: str, *operands: Value) -> Value:
            return self.call(type, f"llvm.x86.{_INTRINSICS[name][self.lanes // 32]}", *operands)

        def products(tap: Value, partner: Value) -> list[Value]:
            pairs = self.interleave(pixels(tap), pixels(partner))
            low, high = (self.load(I32, self.offset(self.offset(weights, at), tap, 4)) for at in (0, 4))
            low, high = (self.cast("bitcast", self.splat(w, words.lanes), t) for w, t in ((low, shorts), (high, bytes)))
            widened = [self.cast("bitcast", half, shorts) for pair in pairs for half in self.interleave(pair, zero)]
            found = [x86(words, "pmaddwd", each, low) for each in widened]
            return found + [x86(shorts, "pmaddubsw", pair, high) for pair in pairs if bits == PILLOW_BITS]

        # The last pair comes first. In an odd window it is one pixel twice, as the next may lie outside the image.
        last = taps - 1
        totals = self.variables(products(before_last := last & -2, last))
        # A gather seldom has a second pair, and this branch keeps the loop's many pointers out of its way.
        guard = self.if_(before_last > 0, *totals, unlikely=True) if is_short else nullcontext()
        with guard, self.range(0, before_last, 2, *totals) as tap:
            for total, product in zip(totals, products(tap, tap + 1)):
                total.set(total.value + product)
        # The sums go to 16 bits with some of their fraction left, and a rounding multiplication shifts that out.
        sums = [low.value >> bits - _FRACTION for low in totals[:4]]
        sums = [x86(shorts, "packssdw", *sums[at : at + 2]) for at in (0, 2)]
        sums = [low + high.value for low, high in zip(sums, totals[4:])] or sums
        sums = [x86(shorts, "pmulhrsw", each, constant(shorts, 1 << 15 - _FRACTION)) for each in sums]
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
                loaded.append(self.load(Type(element(type), side), pointer))
                pointer = self.offset(pointer, pitch)
            vectors = [self.join(loaded[at::side]) for at in range(side)]
            for _ in range(side.bit_length() - 1):
                vectors = [each for a, b in zip(vectors, vectors[side // 2 :]) for each in self.interleave(a, b)]
            pointer = self.offset(self.offset(target, column, new_pitch), row, size)
            for vector in vectors:
                self.store(vector, pointer)
                pointer = self.offset(pointer, new_pitch)

    def copy(self, source: Value, target: Value, *dimensions: Any) -> None:
        """Three nested loops, each given as a `Dimension`."""
        rows, runs, run = (Dimension(*dimensions[at : at + 3]) for at in (0, 3, 6))
        size, scalar = self.arithmetic.pixel.bits // 8, Type(element(self.arithmetic.pixel))
        is_dense = self.equal(run[1], size) & self.equal(run[2], size) & (run.length >= self.lanes)
        with self.range(0, rows.length, 1) as row, self.range(0, runs.length, 1) as number:
            old = self.offset(source, row * rows.source_stride + number * runs.source_stride)
            new = self.offset(target, row * rows.target_stride + number * runs.target_stride)
            with self.if_(is_dense), self.blocks(run.length, self.lanes) as at:
                vector = self.load(scalar._replace(lanes=self.lanes), self.offset(old, at, size))
                self.store(vector, self.offset(new, at, size))
            with self.range(0, self.where(is_dense, 0, run.length), 1) as at:
                value = self.load(scalar, self.offset(old, at, run.source_stride))
                self.store(value, self.offset(new, at, run.target_stride))
