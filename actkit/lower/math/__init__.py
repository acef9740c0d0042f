"""Lowering of a graph to the few primitives that the compiled backends print, so that all do the same arithmetic.

After `expand`, a graph holds `input`, `constant`, the reductions, and:

- add, subtract, multiply and negative, which wrap on integers; divide, abs and sqrt, on floats only.
- less, less_equal, equal, not_equal and where(condition, a, b).
- rarely(condition, slow, fast): a `where` whose `slow` side is worth skipping when no element needs it.
- bounded(x): x, with the range in `attr`.
- and, or and xor, on integers and bools; shift_left, and shift_right, which keeps a signed type's sign.
- bitcast, and convert, which is C's cast and is never given a float outside an integer type's range.
- look_up(address, index): an entry of a table, which has one for every index that can occur.
- library: the function of the C math library named by `attr`, without its "f" suffix.
- what the `Target` names as native.

Each expansion opens with its types, its range and its error. There, "floats" are float32 and float64, since 16-bit
data is computed in float32, and "any x" includes subnormals, infinities and NaN. A bound in ULP is the one that the
tests enforce on a CPU with FMA; without FMA they allow 1 ULP more. docs/accuracy.md has the measured worst cases. A
"coarse form" is a cheaper one for built-ins on 16-bit data, whose results are held to 0.51 ULP of their own type.
"""

from collections.abc import Iterable

from actkit.ir.node import Node, rewrite
from actkit.ir.operations import APPROXIMATE, COARSE
from actkit.lower.math import arithmetic, conversions, exponential, gaussian, hardware, logarithm, powers, trigonometric
from actkit.lower.math.tools import EXPANSIONS, Target

__all__ = [
    "Target",
    "arithmetic",
    "conversions",
    "expand",
    "exponential",
    "gaussian",
    "logarithm",
    "powers",
    "trigonometric",
]


def expand(roots: Iterable[Node], target: Target) -> tuple[Node, ...]:
    def rule(node: Node) -> Node | None:
        if node.op == "astype":
            return conversions.astype(target, node.args[0], node.type)
        if node.attr == APPROXIMATE:
            return hardware.FORMS[node.op](*node.args)
        if node.op in EXPANSIONS and node.op not in target.native:
            digits = node.attr if isinstance(node.attr, int) else None
            return EXPANSIONS[node.op](target._replace(coarse=node.attr == COARSE, digits=digits), *node.args)
        return None

    return rewrite(roots, {}, rule)
