"""Parse nvdisasm's listing of SASS, NVIDIA's machine code.

    /*0120*/  @!P0 FFMA.FTZ R4, -|R2|, c[0x0][0x218], 0.5 ;

This instruction is at address 0x120, and acts in the threads whose predicate P0 is false. Its opcode is FFMA, with the
modifier FTZ. Results come first among the operands. `c[0x0][0x218]` is in constant bank 0, which holds the launch's
parameters. A register has 32 bits, and a wider value continues in the next ones. Names that start with U are uniform:
a warp has one of each. RZ is always zero, and PT always true.
"""

import re
from typing import NamedTuple

INSTRUCTION_BYTES = 16

_LABEL = re.compile(r"(\S+):\s*")
_INSTRUCTION = re.compile(r"\s+/\*([0-9a-f]+)\*/\s+((?:@(\S+)\s+)?([\w.]+)\s*(.*?))\s*;.*")
_KINDS = {
    "register": re.compile(r"(U?R(?:\d+|Z))((?:\.\w+)*)"),
    "predicate": re.compile(r"(U?P[\dT])()"),
    "constant": re.compile(r"c\[(\w+)\]\s*\[(.*)\]((?:\.\w+)*)"),
    "address": re.compile(r"(?:desc\[\w+\])?\[(.*)\]"),
    "number": re.compile(r"[-+]?(?:0x[0-9a-f]+|\d[\d.e+-]*|INF|[QS]?NAN)"),
}


class Operand(NamedTuple):
    kind: str  # a key of _KINDS, or "name" for the rest: special registers and convergence barriers
    name: str  # a register's name, a number's text or a constant's bank
    suffix: str = ""  # which part of a register, such as "H0_H0" or "B1"; in an address, how to read it
    prefix: str = ""  # "-", "~" or "!"
    absolute: bool = False
    terms: tuple = ()  # the operands that add up to an address


class Instruction(NamedTuple):
    address: int
    text: str
    guard: Operand | None
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]  # a label has become the number that is its address

    @property
    def mnemonic(self):
        return ".".join((self.opcode, *self.modifiers))


def parse(listing):
    labels, lines = {}, []
    for line in listing.splitlines():
        if label := _LABEL.fullmatch(line):
            labels[label[1]] = hex(len(lines) * INSTRUCTION_BYTES)
        elif instruction := _INSTRUCTION.fullmatch(line):
            lines.append(instruction.groups())
    return tuple(_instruction(*line, labels) for line in lines)


def _instruction(address, text, guard, mnemonic, operands, labels):
    opcode, *modifiers = mnemonic.split(".")
    operands = re.sub(r"`\((.*?)\)", lambda label: ", " + labels.get(label[1], label[1]), operands)
    operands = re.sub(r"\(\*.*?\*\)|\.reuse", "", operands)  # remarks, and hints for the register cache
    parsed = tuple(_operand(operand.strip()) for operand in operands.split(",") if operand.strip())
    return Instruction(int(address, 16), text, guard and _operand(guard), opcode, tuple(modifiers), parsed)


def _operand(text):
    if _KINDS["number"].fullmatch(text):
        return Operand("number", text)
    prefix = text[0] if text[0] in "-~!" else ""
    absolute, text = "|" in text, text.removeprefix(prefix).replace("|", "")
    for kind in ("register", "predicate"):
        if match := _KINDS[kind].fullmatch(text):
            return Operand(kind, match[1], match[2][1:], prefix, absolute)
    if match := _KINDS["constant"].fullmatch(text):
        return Operand("constant", match[1], match[3][1:], prefix, absolute, _terms(match[2]))
    if match := _KINDS["address"].fullmatch(text):
        return Operand("address", text, terms=_terms(match[1]))
    return Operand("name", text)


def _terms(address):
    return tuple(map(_operand, address.split("+")))
