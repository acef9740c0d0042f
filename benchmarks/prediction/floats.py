"""What the floating-point instructions and the conversions compute. The table is laid out as in `integers`.

Arithmetic is done in a wider type and then rounded. The approximate functions (MUFU) come out better than a GPU's.
"""

import ml_dtypes
import numpy as np

from benchmarks.prediction import integers
from benchmarks.prediction.threads import WORD, float_literal, flushed

_TYPES = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float64}
_SCALES = {"D8": 1 / 8, "D4": 1 / 4, "D2": 1 / 2, "M2": 2, "M4": 4, "M8": 8}
_TO_INTEGER = {"FLOOR": np.floor, "CEIL": np.ceil, "TRUNC": np.trunc}
_SAFE_EXPONENT = 100  # NVIDIA does not publish FCHK's limits; ordinary data is far from any plausible ones

_APPROXIMATIONS = {
    "EX2": np.exp2,
    "LG2": np.log2,
    "RCP": np.reciprocal,
    "RSQ": lambda x: 1 / np.sqrt(x),
    "SQRT": np.sqrt,
    "TANH": np.tanh,
    "SIN": lambda turns: np.sin(2 * np.pi * turns),
    "COS": lambda turns: np.cos(2 * np.pi * turns),
}


def _rounded(step, exact, type=np.float32):
    result = exact.astype(type)
    if step.has("RZ", "RM", "RP"):
        towards = step.choose({"RZ": 0.0, "RM": -np.inf, "RP": np.inf})
        overshot = abs(result) > abs(exact) if towards == 0 else (result > exact if towards < 0 else result < exact)
        result = np.where(overshot, np.nextafter(result, type(towards)), result)
    if step.has("SAT"):
        result = np.fmin(np.fmax(result, type(0)), type(1))
    return flushed(result) if step.has("FTZ") and type is np.float32 else result


def _sources(step):
    return range(1, len(step.operands))


def _single(formula):
    return lambda s: _rounded(s, formula(*(s.f32(at).astype(np.float64) for at in _sources(s))) * s.choose(_SCALES, 1))


def _double(formula):
    return lambda s: _rounded(s, formula(*(s.f64(at).astype(np.longdouble) for at in _sources(s))), np.float64)


def _holds(step, a, b):
    """A comparison whose name ends in U also holds if either side is NaN."""
    unordered = np.isnan(a) | np.isnan(b)
    name = next(modifier for modifier in step.modifiers if modifier not in ("BF", "BM", "BF16_V2"))
    if name in ("NAN", "NUM"):
        return unordered == (name == "NAN")
    return np.where(unordered, name.endswith("U"), integers.COMPARISONS[name.removesuffix("U")](a, b))


def _compare_doubles(step):
    a, b = step.f64(2), step.f64(3)
    if step.has("MIN", "MAX"):  # whether to select the first, and whether the result is NaN
        return (a < b if step.has("MIN") else a > b) | np.isnan(b), np.isnan(a) & np.isnan(b)
    return integers.set_predicates(step, _holds(step, a, b), step.flag(4))


def _set(step):
    holds = step.choose(integers.COMBINATIONS)(_holds(step, step.f32(1), step.f32(2)), step.flag(3))
    return holds.astype(np.float32) if step.has("BF") else holds * WORD


def _extreme(step, a, b):
    if step.has("NAN"):
        return integers.extreme(step.flag(-1), a, b)
    return np.where(step.flag(-1), np.fmin(a, b), np.fmax(a, b))


def _approximate(step):
    if step.has("RCP64H", "RSQ64H"):  # from and to the upper word of a double
        value = step.with_sign(1, (step.word(1) << 32).view(np.float64))
        return _APPROXIMATIONS[step.modifiers[0][:3]](value).view(np.int64) >> 32
    function = step.choose(_APPROXIMATIONS)
    if step.has("F16", "BF16"):
        type = step.choose(_TYPES)
        return _half_bits(function(_read_float(step, type)), type)
    return flushed(function(flushed(step.f32(1)).astype(np.float64)).astype(np.float32))


def _needs_slow_division(step):
    a, b = (np.log2(abs(step.f32(at))) for at in (1, 2))
    return ~(np.maximum(np.maximum(abs(a), abs(b)), abs(a - b)) < _SAFE_EXPONENT)


# Conversions


def _from_half_bits(words, type):
    return words.astype(np.uint16).view(type).astype(np.float64)


def _half_bits(values, type):
    return values.astype(type).view(np.uint16).astype(np.int64)


def _selected_part(step):
    """The source, shifted so that the byte or half that its suffix names comes first."""
    return step.word(1) >> {"B1": 8, "B2": 16, "B3": 24, "H1": 16, "H1_H1": 16}.get(step.operands[1].suffix, 0)


def _read_float(step, type):
    if type is np.float64:
        return step.f64(1)
    if type is np.float32:
        return step.f32(1).astype(np.float64)
    return step.with_sign(1, _from_half_bits(_selected_part(step), type))


def _as_result(step, values, type):
    values = _rounded(step, values, type)
    return _half_bits(values, type) if values.itemsize == 2 else values


def _float_to_float(step):
    target, source = (_TYPES[modifier] for modifier in step.modifiers if modifier in _TYPES)
    return _as_result(step, _read_float(step, source), target)


def _whole(step):
    return step.choose(_TO_INTEGER, np.rint)(_read_float(step, step.choose(_TYPES, np.float32)))


def _float_to_integer(step):
    type, whole = step.choose(integers.TYPES, integers.TYPES["S32"]), np.nan_to_num(_whole(step))
    result = np.where(whole >= type.max, type.max, np.maximum(whole, type.min).astype(type.dtype))
    return result.view(np.uint64) if type.bits == 64 else result


def _integer_to_float(step):
    type = step.choose(integers.TYPES, integers.TYPES["S32"])
    values = step.u64(1).view(type.dtype) if type.bits == 64 else integers.narrowed(_selected_part(step), type)
    return _as_result(step, values.astype(np.longdouble), step.choose(_TYPES, np.float32))


def _floats_to_bytes(step):
    return integers.packed(step, *(np.nan_to_num(step.choose(_TO_INTEGER, np.rint)(step.f32(at))) for at in (1, 2)))


def _floats_to_halves(step):
    step.require(step.has("PACK_AB"))
    return _pair_bits(step, np.stack([step.f32(2), step.f32(1)]))


# Pairs of halves, as arrays of two rows: the low halves, and the high ones


def _half_type(step):
    return ml_dtypes.bfloat16 if step.has("BF16", "BF16_V2") else np.float16


def _pairs(step, first=1):
    """The sources from `first` on. A literal pair takes two operands, with the high half first."""
    positions = iter(at for at in range(first, len(step.operands)) if not step.is_flag(at))
    for at in positions:
        operand = step.operands[at]
        if operand.kind == "number":
            literals = step.operands[next(positions)], operand
            yield np.stack([step.threads.full(float_literal(literal.name)) for literal in literals])
        else:
            halves = [step.word(at) >> 16 * int(name[1]) for name in (operand.suffix or "H0_H1").split("_")]
            yield step.with_sign(at, _from_half_bits(np.stack(halves), _half_type(step)))


def _pair_bits(step, pair):
    pair = np.maximum(pair, 0) if step.has("RELU") else pair
    low, high = _half_bits(_rounded(step, pair, _half_type(step)), _half_type(step))
    return high << 16 | low


def _halves(formula):
    """With F32, the result is the low half's alone, as a float32. That is how a half is widened."""
    return lambda s: formula(*_pairs(s))[0].astype(np.float32) if s.has("F32") else _pair_bits(s, formula(*_pairs(s)))


def _compare_halves(step, first):
    return step.choose(integers.COMBINATIONS)(_holds(step, *_pairs(step, first)), step.flag(-1))


def _set_from_halves(step):
    holds = _compare_halves(step, 1)
    return _pair_bits(step, holds.astype(np.float32)) if step.has("BF") else holds[1] * 0xFFFF0000 | holds[0] * 0xFFFF


def _set_predicates_from_halves(step):
    low, high = _compare_halves(step, 2)
    return (low & high, ~(low & high)) if step.has("H_AND") else (low, high)


INSTRUCTIONS = {
    "FADD": _single(np.add),
    "FMUL": _single(np.multiply),
    "FFMA": _single(lambda a, b, c: a * b + c),
    "FMNMX": lambda s: _extreme(s, s.f32(1), s.f32(2)),
    "FSEL": lambda s: np.where(s.flag(3), s.f32(1), s.f32(2)),
    "FSETP": lambda s: integers.set_predicates(s, _holds(s, s.f32(2), s.f32(3)), s.flag(4)),
    "FSET": _set,
    "FCHK": _needs_slow_division,
    "MUFU": _approximate,
    "DADD": _double(np.add),
    "DMUL": _double(np.multiply),
    "DFMA": _double(lambda a, b, c: a * b + c),
    "DSETP": _compare_doubles,
    "HADD2": _halves(np.add),
    "HMUL2": _halves(np.multiply),
    "HFMA2": _halves(lambda a, b, c: a * b + c),
    "HMNMX2": lambda s: _pair_bits(s, _extreme(s, *_pairs(s))),
    "HSET2": _set_from_halves,
    "HSETP2": _set_predicates_from_halves,
    "FRND": lambda s: _as_result(s, _whole(s), s.choose(_TYPES, np.float32)),
    "F2F": _float_to_float,
    "F2FP": _floats_to_halves,
    "F2I": _float_to_integer,
    "F2IP": _floats_to_bytes,
    "I2F": _integer_to_float,
    "I2FP": _integer_to_float,
}
