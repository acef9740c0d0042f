"""Division by a value that a loop does not change, with the same bits as the slow instruction gives.

With r the rounded 1/b, a * r corrected once by its exact residual is the correctly rounded a/b (Markstein's
method), so long as nothing overflows or underflows. A rarely taken branch divides wherever something might.
"""

from collections.abc import Collection, Iterable
from functools import reduce
from operator import or_

from actkit.approx.tools import bits, equal, fma
from actkit.graph import types
from actkit.graph.node import Node, apply, make, walk
from actkit.graph.operations import REDUCTIONS
from actkit.graph.types import FORMATS

_MODEST = 24  # values that do not change are checked once to be 0 or within 2 to plus or minus this power
_Exponents = tuple[int, int]  # a value is 0, or its size lies between these powers of two


def by_reciprocals(roots: Iterable[Node], constant_inputs: Collection[Node]) -> tuple[Node, ...]:
    roots, steady, done = tuple(roots), set(constant_inputs), dict[Node, Node]()
    # For a value made from integers, the range is known ahead, unless its doubt, a steady bool, is true.
    exponents: dict[Node, _Exponents] = {}
    doubts: dict[Node, Node] = {}
    for node in walk(roots):
        done[node] = make(node.op, node.type, *(done[arg] for arg in node.args), attr=node.attr)
        if node.op in REDUCTIONS or (node.op != "input" and all(arg in steady for arg in node.args)):
            steady.add(node)
        if node.type not in ("float32", "float64"):
            continue
        if node in steady:
            exponents[node], doubts[node] = (-_MODEST, _MODEST), _immodest(done[node])
            continue
        divides = node.op == "divide" and node.args[1] in steady
        inherited = [doubts[arg] for arg in node.args if arg in doubts]
        if divides:
            a, b = (done[arg] for arg in node.args)
            inherited.append(b <= 0)
            checks = inherited if node.args[0] in exponents else [*inherited, _extreme(a)]
            done[node] = apply("rarely", reduce(or_, checks), done[node], _quotient(a, b))
        if (divides or node.op != "divide") and (found := _exponents(node, exponents)):
            exponents[node] = found
            if inherited:
                doubts[node] = reduce(or_, inherited)
    return tuple(done[root] for root in roots)


def _quotient(a: Node, b: Node) -> Node:
    estimate = a * (1 / b)
    return fma(-fma(estimate, b, -a), 1 / b, estimate)  # with these signs, a zero keeps its own


def _immodest(x: Node) -> Node:
    return ~(equal(x, 0) | ((abs(x) >= 2.0**-_MODEST) & (abs(x) <= 2.0**_MODEST)))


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
    limit = FORMATS[node.type].bias - _MODEST - 3  # the residual and the quotient stay normal
    return found if found and found[0] >= -limit and found[1] <= limit else None
