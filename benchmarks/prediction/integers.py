"""What the integer, logic and move instructions compute.

Each entry of the table takes a `Step` and gives the value of the first operand, or a tuple for the first several.
"""

import operator

import numpy as np

from benchmarks.prediction.threads import WORD, signed

COMPARISONS = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}
COMBINATIONS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
TYPES = {f"{sign}{bits}": np.iinfo(f"{kind}{bits // 8}") for sign, kind in ("Si", "Uu") for bits in (8, 16, 32, 64)}


def extreme(is_minimum, a, b):
    return np.where(is_minimum, np.minimum(a, b), np.maximum(a, b))


def narrowed(words, type):
    """The low bits that an `np.iinfo` has, extended as its sign says."""
    return signed(words, type.bits) if type.min else words & type.max


def packed(step, high, low):
    """Two values, saturated to a narrow type, shifted into the last operand from below."""
    type = step.choose(TYPES)
    high, low = (np.clip(values, type.min, type.max).astype(np.int64) % (1 << type.bits) for values in (high, low))
    return (step.word(-1) << type.bits | high) << type.bits | low


def _carrying(step):
    """An addition is `result, [carries out], sources, [carries in]`. Gives the sources' positions and the carry in."""
    sources = [at for at in range(1, len(step.operands)) if not step.is_flag(at)]
    return sources, sum(step.flag(at).astype(np.int64) for at in range(sources[-1] + 1, len(step.operands)))


def _with_carries(total, sources):
    return (total, total >> 32 > 0, total >> 32 > 1)[: sources[0]]


def _add(step):
    sources, carry = _carrying(step)
    return _with_carries(sum(map(step.u32, sources)) + carry, sources)


def _multiply_add(step):
    sources, carry = _carrying(step)
    a, b, c = sources
    product = step.integer(a) * step.integer(b)
    if not step.has("WIDE", "HI"):
        return _with_carries((product & WORD) + step.u32(c) + carry, sources)
    partial = product.view(np.uint64) + step.u64(c)
    total = partial + np.asarray(carry, np.uint64)
    overflows = (partial < step.u64(c)) | (total < partial)
    return (total if step.has("WIDE") else total.view(np.int64) >> 32, overflows)[:a]


def _shift_add(step):
    """LEA is `(a << shift) + b`. With HI, it takes the upper word of a shifted pair, for a 64-bit address."""
    sources, carry = _carrying(step)
    a, b, shift = sources[0], sources[1], step.u32(sources[-1])
    wide = step.s32(a) if step.has("SX32") else step.word(a)
    if step.has("HI") and not step.has("SX32"):
        wide = wide | step.word(sources[2]) << 32
    shifted = (wide << shift >> 32 * step.has("HI")) & WORD
    if (prefix := step.operands[a].prefix) and not step.has("SX32"):
        shifted = (shifted ^ WORD) + (prefix == "-")
    return _with_carries(shifted + step.u32(b) + carry, sources)


def _funnel_shift(step):
    """`result, low word, distance, high word`"""
    bits = 64 if step.has("U64", "S64") else 32
    distance = step.u32(2) % bits if step.has("W") else np.minimum(step.u32(2), bits)
    pair = step.word(3) << 32 | step.word(1)
    if step.has("L"):
        pair = pair << distance
    elif step.has("S32", "S64"):
        pair = pair >> distance
    else:
        pair = (pair.view(np.uint64) >> distance.view(np.uint64)).view(np.int64)
    return pair >> 32 if step.has("HI") else pair


def _truth_table(table, a, b, c):
    result = a ^ a
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _word_logic(step):
    """`[whether the result is not zero], result, a, b, c, table, predicate`"""
    first = 1 + step.is_flag(0)
    result = _truth_table(int(step.operands[first + 3].name, 16), *map(step.u32, range(first, first + 3))) & WORD
    if not step.is_flag(0):
        return result
    return step.choose({"PAND": operator.and_}, operator.or_)(result != 0, step.flag(-1)), result


def _predicate_logic(step):
    sources = [step.flag(at) if step.is_flag(at) else step.s32(at) < 0 for at in (2, 3, 4)]
    return tuple(_truth_table(int(table.name, 16), *sources) for table in step.operands[5:])


def set_predicates(step, holds, other):
    combine = step.choose(COMBINATIONS)
    return combine(holds, other), combine(~holds, other)


def _compare(step):
    """With EX, these are the upper words, and the last operand has the comparison of the lower ones."""
    a, b = step.integer(2), step.integer(3)
    holds = step.choose(COMPARISONS)(a, b)
    return set_predicates(step, np.where(a == b, step.flag(5), holds) if step.has("EX") else holds, step.flag(4))


def _permute(step):
    """Each hex digit of the selector picks one of eight bytes, or with its top bit, that byte's sign."""
    step.require(not step.modifiers)
    pair, selector, result = step.word(3) << 32 | step.word(1), step.word(2), 0
    for place in range(4):
        digit = selector >> 4 * place
        byte = pair >> 8 * (digit & 7) & 0xFF
        result = result | np.where(digit & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


def _dot_product(step):
    step.require(step.has("4A"))
    a, b = (TYPES[name] for name in step.modifiers[1:3])
    return step.u32(3) + sum(narrowed(step.word(1) >> at, a) * narrowed(step.word(2) >> at, b) for at in (0, 8, 16, 24))


def _leading_one(step):
    value = step.integer(1)
    position = np.frexp(np.where(value < 0, ~value, value))[1] - 1
    return np.where(position < 0, -1, 31 - position) if step.has("SH") else position


def _extend(step):
    bits = np.minimum(step.u32(2), 32)
    return step.word(1) % (1 << bits) if step.has("U32") else signed(step.word(1), bits)


def _load_constant(step):
    return step.u64(1) if step.has("64") else narrowed(step.word(1), step.choose(TYPES, TYPES["U32"]))


def _predicates_to_word(step):
    """`result, PR, other bits, mask`"""
    shift = 8 * step.choose({"B1": 1, "B2": 2, "B3": 3}, 0)
    file, mask = step.operands[1].name.removesuffix("R"), step.word(3) << shift
    bits = sum(step.threads.predicates[f"{file}{number}"].astype(np.int64) << number for number in range(7))
    return step.word(2) & ~mask | bits << shift & mask


def _word_to_predicates(step):
    """`PR, word, mask`"""
    bits, predicates = step.word(1) >> 8 * int(step.operands[1].suffix[1:] or 0), step.threads.predicates
    for number in range(7):
        chosen = step.active & (step.word(2) >> number & 1 > 0)
        predicates[f"P{number}"] = np.where(chosen, bits >> number & 1 > 0, predicates[f"P{number}"])
    return ()


def _at_least_zero_if_asked(step, values):
    return np.maximum(values, 0) if step.has("RELU") else values


def _add_extreme(step):
    total = narrowed(step.u32(1) + step.u32(2), step.choose(TYPES, TYPES["S32"]))
    return _at_least_zero_if_asked(step, extreme(step.flag(4), total, step.integer(3)))


def _extreme_of_all(step):
    sources = [step.integer(at) for at in range(1, len(step.operands) - 1)]
    return _at_least_zero_if_asked(step, extreme(step.flag(-1), np.min(sources, axis=0), np.max(sources, axis=0)))


INSTRUCTIONS = {
    "MOV": lambda s: s.word(1),
    "S2R": lambda s: s.word(1),
    "S2UR": lambda s: s.word(1),
    "R2UR": lambda s: (s.threads.full(False), s.word(2)) if s.is_flag(0) else s.word(1),
    "CS2R": lambda s: s.word(1) if s.has("32") else s.u64(1),
    "LDC": _load_constant,
    "P2R": _predicates_to_word,
    "R2P": _word_to_predicates,
    "SEL": lambda s: np.where(s.flag(3), s.u32(1), s.u32(2)),
    "IADD3": _add,
    "VIADD": _add,
    "IMAD": _multiply_add,
    "LEA": _shift_add,
    "IDP": _dot_product,
    "IABS": lambda s: abs(s.s32(1)),
    "VIMNMX": _extreme_of_all,
    "VIMNMX3": _extreme_of_all,
    "VIADDMNMX": _add_extreme,
    "ISETP": _compare,
    "SHF": _funnel_shift,
    "LOP3": _word_logic,
    "PLOP3": _predicate_logic,
    "PRMT": _permute,
    "SGXT": _extend,
    "BMSK": lambda s: ((1 << np.minimum(s.u32(2), 32)) - 1) << np.minimum(s.u32(1), 32),
    "POPC": lambda s: np.bitwise_count(s.u32(1)),
    "FLO": _leading_one,
    "BREV": lambda s: sum((s.word(1) >> bit & 1) << (31 - bit) for bit in range(32)),
    "I2IP": lambda s: packed(s, s.s32(1), s.s32(2)),
    "I2I": lambda s: np.clip(s.s32(1), s.choose(TYPES).min, s.choose(TYPES).max),
}
