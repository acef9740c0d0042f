"""The state of a block's threads, and an instruction's view of it. Every value is an array over the threads."""

from collections import defaultdict

import numpy as np

WARP = 32
WORD = 0xFFFFFFFF


class InterpreterError(Exception):
    """The code did something that the interpreter does not know, or that a GPU would refuse."""


class Threads:
    def __init__(self, block_index, block_size, memory):
        self.count = block_size + -block_size % WARP
        self.index = np.arange(self.count)
        self.lane = self.index % WARP
        self.memory = memory
        self.live = self.index < block_size
        self.next_address = self.full(0)
        self.registers = defaultdict(lambda: self.full(0))  # as int64, which leaves room for carries
        self.predicates = defaultdict(lambda: self.full(False), PT=self.full(True), UPT=self.full(True))
        self.reconverging = defaultdict(lambda: self.full(False))  # by convergence barrier: whom it waits for
        self.partners = self.full(WORD)  # the lanes that take part in each thread's votes
        self.barrier_result = self.full(0)
        self.special = {"SR_TID.X": self.index, "SR_LANEID": self.lane, "SR_CTAID.X": self.full(block_index)}
        self.special |= {"SR_LTMASK": (1 << self.lane) - 1, "SR_LEMASK": (2 << self.lane) - 1}
        for name in ("SRZ", "SR_CgaCtaId", "SR_TID.Y", "SR_TID.Z", "SR_CTAID.Y", "SR_CTAID.Z"):
            self.special[name] = self.full(0)

    def full(self, value):
        return np.full(self.count, value)


def by_warp(values):
    return values.reshape(-1, WARP)


def any_in_warp(flags):
    return by_warp(flags).any(axis=1).repeat(WARP)


def ballot(flags):
    """For each thread, the flags of its warp as the bits of a word."""
    return np.packbits(flags, bitorder="little").view("<u4").astype(np.int64).repeat(WARP)


def signed(values, bits=32):
    sign = 1 << (bits - 1)
    return ((values & (2 * sign - 1)) ^ sign) - sign


def flushed(values):
    return np.where(abs(values) < np.finfo(np.float32).tiny, values * 0, values)


class Step:
    """One instruction, run by the `active` threads. It reads an operand, given by its position, as one of the types."""

    def __init__(self, threads, instruction, present):
        self.threads, self.instruction = threads, instruction
        self.operands, self.modifiers = instruction.operands, instruction.modifiers
        self.active = present & self._flag(instruction.guard) if instruction.guard else present

    def has(self, *modifiers):
        return any(modifier in self.modifiers for modifier in modifiers)

    def choose(self, table, default=None):
        """The table's entry for the first modifier that has one."""
        found = next((table[modifier] for modifier in self.modifiers if modifier in table), default)
        self.require(found is not None)
        return found

    def require(self, is_known_form):
        if not is_known_form:
            raise InterpreterError(f"unknown instruction {self.instruction.mnemonic}")

    def is_flag(self, at):
        return at < len(self.operands) and self.operands[at].kind == "predicate"

    def flag(self, at):
        return self._flag(self.operands[at])

    def word(self, at, part=0):
        """The bits as they are stored, with no sign applied. `part` counts the words of a wider value."""
        return self._word(self.operands[at], part)

    def u32(self, at):
        """A negated 0 is 2**32, which gives a subtraction its carry."""
        word, prefix = self.word(at), self.operands[at].prefix
        return (word ^ WORD) + (prefix == "-") if prefix else word

    def s32(self, at):
        return signed(self.u32(at))

    def integer(self, at):
        return self.u32(at) & WORD if self.has("U32") else self.s32(at)

    def u64(self, at):
        pair, prefix = self._pair(self.operands[at]), self.operands[at].prefix
        return ~pair + np.uint64(prefix == "-") if prefix else pair

    def f32(self, at):
        values = self._float(at, np.float32, lambda: self.word(at).astype(np.uint32))
        return flushed(values) if self.has("FTZ") else values

    def f64(self, at):
        return self._float(at, np.float64, lambda: self._pair(self.operands[at]))

    def with_sign(self, at, values):
        operand = self.operands[at]
        values = abs(values) if operand.absolute else values
        return -values if operand.prefix == "-" else values

    def address(self, operand, *, wide=False):
        """In a `wide` address, a uniform register is the first of a pair, although nothing marks it."""
        total = self.threads.full(0)
        for term in operand.terms:
            if term.kind == "number":
                total += int(term.name, 16)
            elif term.suffix == "64" or (wide and term.name.startswith("U")):
                total += self._pair(term).view(np.int64)
            else:
                total += self._word(term) * (int(term.suffix[1:]) if term.suffix.startswith("X") else 1)
        return total if wide else total & WORD

    def write(self, at, values):
        """A 64-bit type takes two registers, but int64 stands for a word. A list of words takes one each."""
        operand = self.operands[at]
        if operand.kind == "predicate":
            self._assign(self.threads.predicates, operand.name, values != 0)
            return
        for part, word in enumerate(values if isinstance(values, list) else _words(values)):
            self._assign(self.threads.registers, _following(operand.name, part), word)

    def _assign(self, file, name, values):
        if name.endswith(("Z", "T")):
            return
        active = self.active
        if name.startswith("U"):
            first_active = by_warp(active).argmax(axis=1) + self.threads.index[::WARP]
            values, active = values[first_active].repeat(WARP), any_in_warp(active)
        file[name] = np.where(active, values, file[name])

    def _flag(self, operand):
        flags = self.threads.predicates[operand.name]
        return ~flags if operand.prefix else flags

    def _word(self, operand, part=0):
        if operand.kind == "register":
            return self.threads.registers[_following(operand.name, part)]
        if operand.kind == "number":
            return self.threads.full(int(operand.name, 0) >> 32 * part & WORD)
        if operand.kind == "constant":
            addresses = np.where(self.active, self.address(operand) + 4 * part, 0)
            return self.threads.memory.constant(int(operand.name, 16), addresses)
        if operand.name not in self.threads.special:
            raise InterpreterError(f"unknown operand {operand.name}")
        return self.threads.special[operand.name]

    def _pair(self, operand):
        return (self._word(operand, 1) << 32 | self._word(operand)).view(np.uint64)

    def _float(self, at, type, read_bits):
        operand = self.operands[at]
        if operand.kind == "number":
            return self.threads.full(type(float_literal(operand.name)))
        return self.with_sign(at, read_bits().view(type))


def float_literal(text):
    return float(text.replace("QNAN", "NAN").replace("SNAN", "NAN"))


def _following(register, count):
    if count == 0 or register.endswith("Z"):
        return register
    file, _, number = register.partition("R")
    return f"{file}R{int(number) + count}"


def _words(values):
    if values.dtype == np.float32:
        return [values.view(np.uint32).astype(np.int64)]
    if values.dtype in (np.float64, np.uint64):
        return [values.view(np.int64) & WORD, values.view(np.int64) >> 32 & WORD]
    return [values.astype(np.int64) & WORD]
