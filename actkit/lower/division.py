"""Division by a loop-invariant value, with the same bits as the slow instruction gives.

With r the rounded 1/b, a * r corrected once by its exact residual is the correctly rounded a/b (Markstein's
method), so long as nothing overflows or underflows. A rarely taken branch divides wherever something might.

Testing each dividend for that costs instructions. They are saved where the dividend is computed from integers, as in
(pixel - mean)/std: its exponent then has a known range, provided that the loop-invariant values are in a safe range.
That condition is tested once, outside the loop.

A constant with few digits, such as 255, takes two steps in place of three: see `_quotient_by_short`.
"""

import math
from collections.abc import Collection, Iterable
from fractions import Fraction
from functools import reduce
from operator import or_

from actkit.ir import types
from actkit.ir.node import Node, apply, make, rounded, walk
from actkit.ir.operations import APPROXIMATE, REDUCTIONS
from actkit.ir.types import FORMATS
from actkit.lower.math.tools import bits, bounded, equal, fma

# A loop-invariant value is safe if it is 0 or within 2**±24. That covers ordinary scales and offsets, and leaves
# room in float32's exponent for a few products and sums of them.
_SAFE_EXPONENT = 24
_SAFE_SIZE = 2.0**_SAFE_EXPONENT
_Exponents = tuple[int, int]  # a value is 0, or its size lies between these powers of two


def by_reciprocals(roots: Iterable[Node], invariant_inputs: Collection[Node], only_untested: bool) -> tuple[Node, ...]:
    """With `only_untested`, a dividend that would need a test is left to the divider."""
    roots, invariant, done = tuple(roots), set(invariant_inputs), dict[Node, Node]()
    exponents: dict[Node, _Exponents] = {}
    guards: dict[Node, Node] = {}  # for a node, the loop-invariant condition under which its `exponents` do not hold
    # A copy of the graph in which quotients have ranges. Only conversions to integers see those, and so skip a clamp.
    # Steps such as log1p must not: they choose their method by a range, so their bits would depend on the layout.
    ranged: dict[Node, Node] = {}
    for node in walk(roots):
        done[node] = make(node.op, node.type, *(done[arg] for arg in node.args), attr=node.attr)
        ranged[node] = make(node.op, node.type, *(ranged[arg] for arg in node.args), attr=node.attr)
        if node.op == "astype" and node.type in types.INTEGERS:
            done[node] = make("astype", node.type, _with_range_of(ranged[node.args[0]], done[node.args[0]]))
        if node.op in (*REDUCTIONS, "shortcut") or (node.op != "input" and all(arg in invariant for arg in node.args)):
            invariant.add(node)
        if node.type not in ("float32", "float64"):
            continue
        if node in invariant:
            exponents[node] = -_SAFE_EXPONENT, _SAFE_EXPONENT
            if node.op != "constant" or not (node.attr == 0 or 1 / _SAFE_SIZE <= abs(node.attr) <= _SAFE_SIZE):
                guards[node] = _out_of_safe_range(done[node])
            continue
        divides = node.op == "divide" and node.attr != APPROXIMATE and node.args[1] in invariant
        divides = divides and (node.args[0] in exponents or not only_untested)
        inherited = [guards[arg] for arg in node.args if arg in guards]
        if divides:
            a, b = (done[arg] for arg in node.args)
            inherited += [] if b.low > 0 else [b <= 0]
            checks = inherited if node.args[0] in exponents else [*inherited, _extreme(a)]
            quotient = _quotient(a, b, exponents.get(node.args[0]))
            done[node] = apply("rarely", reduce(or_, checks), done[node], quotient) if checks else quotient
            if b.op == "constant" and 0 < b.attr < math.inf:
                dividend = ranged[node.args[0]]
                ranged[node] = bounded(ranged[node], dividend.low / b.attr, dividend.high / b.attr)
        if (divides or node.op != "divide") and (found := _exponents(node, exponents)):
            exponents[node] = found
            if inherited:
                guards[node] = reduce(or_, inherited)
    return tuple(done[root] for root in roots)


def _with_range_of(twin: Node, x: Node) -> Node:
    """x, with the range of `twin` if that is narrower. A conversion looks past a rounding, so the range goes inside."""
    if x.op == "round":
        return make("round", x.type, _with_range_of(twin.args[0], x.args[0]), attr=x.attr)
    return bounded(x, twin.low, twin.high) if twin.low > x.low or twin.high < x.high else x


def _quotient(a: Node, b: Node, exponents: _Exponents | None) -> Node:
    """`exponents` are those of a. Without them, the caller tests that a is not extreme."""
    format = FORMATS[a.type]
    # The short way multiplies a by the low part of 1/b, and loses digits that it needs if that product is subnormal.
    may_underflow = exponents and exponents[0] - _SAFE_EXPONENT - format.fraction - 1 < format.min_exponent
    is_safe_constant = b.op == "constant" and 1 / _SAFE_SIZE <= b.attr <= _SAFE_SIZE
    if is_safe_constant and not may_underflow and (short := _quotient_by_short(a, b.attr)):
        return short
    estimate = a * (1 / b)
    return fma(-fma(estimate, b, -a), 1 / b, estimate)  # with these signs, a zero keeps its own


def _quotient_by_short(a: Node, b: float) -> Node | None:
    """a times 1/b in two parts, if b has at least four digits fewer than the type's p.

    Before its last rounding, that is within 2**(2 - 2p) of a/b in relative terms. A divisor of k digits cannot bring a
    quotient within 2**-(k + p + 1) of a point where the rounding changes.
    """
    digits = FORMATS[a.type].fraction + 1
    if math.ldexp(math.frexp(b)[0], digits - 4) % 1:
        return None
    unit = Fraction(2) ** (math.frexp(1 / b)[1] - digits)
    high = 1 / Fraction(b) // unit * unit  # rounded down, so that both parts are positive and a zero keeps its sign
    return fma(a, float(high), a * rounded(float(1 / Fraction(b) - high), a.type))


def _out_of_safe_range(x: Node) -> Node:
    return ~(equal(x, 0) | ((abs(x) >= 1 / _SAFE_SIZE) & (abs(x) <= _SAFE_SIZE)))


def _extreme(x: Node) -> Node:
    """Whether x is not 0 and its exponent is outside the middle half of the range: its top two bits agree."""
    top = 1 << (types.BITS[x.type] - 2)
    return apply("not_equal", x, 0) & equal((bits(x) + top // 2) & top, 0)


def _exponents(node: Node, known: dict[Node, _Exponents]) -> _Exponents | None:
    if node.op == "astype" and node.args[0].type in types.INTEGERS:
        return 0, types.BITS[node.args[0].type]
    if not node.args or any(arg not in known for arg in node.args):
        return None
    (a_low, a_high), (b_low, b_high) = known[node.args[0]], known[node.args[-1]]
    low, high = min(a_low, b_low), max(a_high, b_high)
    found = {
        **dict.fromkeys(("abs", "negative", "maximum", "minimum"), (low, high)),
        **dict.fromkeys(("add", "subtract"), (low - FORMATS[node.type].fraction - 1, high + 1)),
        "multiply": (a_low + b_low, a_high + b_high),
        "divide": (a_low - b_high, a_high - b_low),
    }.get(node.op)
    limit = FORMATS[node.type].bias - _SAFE_EXPONENT - 3  # the residual and the quotient stay normal
    return found if found and found[0] >= -limit and found[1] <= limit else None
