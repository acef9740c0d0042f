"""Division by a loop-invariant value, with the same bits as the slow instruction gives.

With r the rounded 1/b, a * r corrected once by its exact residual is the correctly rounded a/b (Markstein's
method), so long as nothing overflows or underflows. A rarely taken branch divides wherever something might.

Testing each dividend for that costs instructions. They are saved where the dividend is computed from integers, as in
(pixel - mean)/std: its exponent then has a known range, provided that the loop-invariant values are in a safe range.
That condition is tested once, outside the loop.

A constant with few digits, such as 255, takes two operations in place of three: see `_quotient_by_short`.
"""

import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from functools import reduce
from operator import or_

from actkit.ir import ops, types
from actkit.ir.node import Node, Op, Precision, make, rounded, walk
from actkit.ir.ops import equal, fma
from actkit.ir.program import varying
from actkit.ir.rewrite import Nodes, rewrite
from actkit.ir.types import DType
from actkit.lower.math.conversions import for_round_to_byte, rounds_to_byte
from actkit.lower.math.tools import bits, bounded
from actkit.lower.target import Reciprocals, Target

# A loop-invariant value is safe if it is 0 or within 2**±24. That covers ordinary scales and offsets, and leaves
# room in float32's exponent for a few products and sums of them.
_SAFE_EXPONENT = 24
_SAFE_SIZE = 2.0**_SAFE_EXPONENT
_OPS_THAT_HIDE_A_DIVISION = 3  # as in pixel/255 - mean, which keeps a Zen's multipliers as busy as its divider
_Exponents = tuple[int, int]  # a value is 0, or its size lies between these powers of two


def by_reciprocals(
    roots: Sequence[Node], invariant_inputs: Collection[Node], when: Reciprocals, target: Target
) -> Nodes:
    invariant = {*walk(roots)} - varying(walk(roots), lambda node: node not in invariant_inputs)
    exponents: dict[Node, _Exponents] = {}
    guards: dict[Node, Node] = {}  # for a node, the loop-invariant condition under which its `exponents` do not hold
    # A copy of the graph in which quotients have ranges. Only conversions to integers see those, and so skip a clamp.
    # Operations such as log1p must not: they choose their method by a range, so their bits would depend on the layout.
    ranged: dict[Node, Node] = {}

    rewritten: dict[Node, Node] = {}  # each node with its new operands

    def rule(old: Node, new: Node) -> Node | None:
        ranged[old] = old.with_args([ranged[arg] for arg in old.args])
        rewritten[old] = new
        if old.op is ops.astype and rounds_to_byte(target, old.args[0], old.type):
            (x,) = old.args[0].args
            if x.op is ops.divide and x.args[1] in invariant and x.args[0] not in exponents:
                return _quantized(rewritten[x], old.type)
        if old.op is ops.astype and old.type.is_integer:
            return new.with_args([_with_range_of(ranged[old.args[0]], new.args[0])])
        if old.type not in (types.float32, types.float64):
            return None
        if old in invariant:
            exponents[old] = -_SAFE_EXPONENT, _SAFE_EXPONENT
            if old.op is not ops.constant or not (old.value == 0 or 1 / _SAFE_SIZE <= abs(old.value) <= _SAFE_SIZE):
                guards[old] = _out_of_safe_range(new)
            return None
        divides = old.op is ops.divide and old.precision is not Precision.APPROXIMATE and old.args[1] in invariant
        divides = divides and (old.args[0] in exponents or when is Reciprocals.ALWAYS)
        if divides and when is Reciprocals.IF_SHORT and old.type.bits == 32 and old.args[1].op is not ops.constant:
            divides = sum(bool(node.args) for node in walk(old.args[:1], invariant)) < _OPS_THAT_HIDE_A_DIVISION
        inherited = [guards[arg] for arg in old.args if arg in guards]
        if divides:
            a, b = new.args
            inherited += [] if b.low > 0 else [b <= 0]
            checks = inherited if old.args[0] in exponents else [*inherited, _extreme(a)]
            quotient = _quotient(a, b, exponents.get(old.args[0]))
            new = ops.unlikely(reduce(or_, checks), new, quotient) if checks else quotient
            if b.op is ops.constant and 0 < b.value < math.inf:
                dividend = ranged[old.args[0]]
                ranged[old] = bounded(ranged[old], dividend.low / b.value, dividend.high / b.value)
        if (divides or old.op is not ops.divide) and (found := _exponents(old, exponents)):
            exponents[old] = found
            if inherited:
                guards[old] = reduce(or_, inherited)
        return new

    return rewrite(roots, rule)


def _quantized(quotient: Node, type: DType) -> Node:
    """a/b, rounded to a byte. One test of the dividend's size serves both the division and the conversion.

    A tiny dividend needs none, since its quotient rounds to 0 however inexact it is.
    """
    a, b = quotient.args
    limit = ops.where(_out_of_safe_range(b) | (b <= 0), -1, bits(b * 2.0**30))
    is_unusual = limit < bits(abs(a))  # sizes sort as their bits do, with NaN last
    return make(
        ops.round_to_byte, type, ops.unlikely(is_unusual, for_round_to_byte(quotient, type), _quotient(a, b, None))
    )


def _with_range_of(ranged: Node, x: Node) -> Node:
    """x, with the range of `ranged` if that is narrower. It goes inside a rounding, which a conversion looks past."""
    if x.op is ops.round:
        return make(ops.round, x.type, _with_range_of(ranged.args[0], x.args[0]), attr=x.attr)
    return bounded(x, ranged.low, ranged.high) if ranged.low > x.low or ranged.high < x.high else x


def _quotient(a: Node, b: Node, exponents: _Exponents | None) -> Node:
    """`exponents` are those of a. Without them, the caller tests that a is not extreme."""
    format = a.type.finfo
    # The short way multiplies a by the low part of 1/b, and loses digits that it needs if that product is subnormal.
    may_underflow = exponents and exponents[0] - _SAFE_EXPONENT - format.fraction - 1 < format.min_exponent
    is_safe_constant = b.op is ops.constant and 1 / _SAFE_SIZE <= b.value <= _SAFE_SIZE
    if is_safe_constant and not may_underflow and (short := _quotient_by_short(a, b.value)):
        return short
    estimate = a * (1 / b)
    return fma(-fma(estimate, b, -a), 1 / b, estimate)  # with these signs, a zero keeps its own


def _quotient_by_short(a: Node, b: float) -> Node | None:
    """a times 1/b in two parts, if b has at least four digits fewer than the type's p.

    Before its last rounding, that is within 2**(2 - 2p) of a/b in relative terms. A divisor of k digits cannot bring a
    quotient within 2**-(k + p + 1) of a point where the rounding changes.
    """
    digits = a.type.finfo.fraction + 1
    if math.ldexp(math.frexp(b)[0], digits - 4) % 1:
        return None
    unit = Fraction(2) ** (math.frexp(1 / b)[1] - digits)
    high = 1 / Fraction(b) // unit * unit  # rounded down, so that both parts are positive and a zero keeps its sign
    return fma(a, float(high), a * rounded(float(1 / Fraction(b) - high), a.type))


def _out_of_safe_range(x: Node) -> Node:
    return ~(equal(x, 0) | ((abs(x) >= 1 / _SAFE_SIZE) & (abs(x) <= _SAFE_SIZE)))


def _extreme(x: Node) -> Node:
    """Whether x is not 0 and its exponent is outside the middle half of the range: its top two bits agree."""
    top = 1 << (x.type.bits - 2)
    return ops.not_equal(x, 0) & equal((bits(x) + top // 2) & top, 0)


def _exponents(node: Node, known: dict[Node, _Exponents]) -> _Exponents | None:
    if node.op is ops.astype and node.args[0].type.is_integer:
        return 0, node.args[0].type.bits
    if not node.args or any(arg not in known for arg in node.args):
        return None
    (a_low, a_high), (b_low, b_high) = known[node.args[0]], known[node.args[-1]]
    low, high = min(a_low, b_low), max(a_high, b_high)
    rules: dict[Op, _Exponents] = {
        **dict.fromkeys((ops.abs, ops.negative, ops.maximum, ops.minimum), (low, high)),
        **dict.fromkeys((ops.add, ops.subtract), (low - node.type.finfo.fraction - 1, high + 1)),
        ops.multiply: (a_low + b_low, a_high + b_high),
        ops.divide: (a_low - b_high, a_high - b_low),
    }
    found = rules.get(node.op)
    limit = node.type.finfo.bias - _SAFE_EXPONENT - 3  # the residual and the quotient stay normal
    return found if found and found[0] >= -limit and found[1] <= limit else None
