"""An exponential as a branch on the size of its argument. Each side gives the bits of the plain decomposition.

Ordinary arguments take a side with no clamps. The other side never multiplies or divides a subnormal number, nor makes
one by multiplying, as Intel's processors take a hundred times longer over that. So the branch also spans the
operations that would carry a subnormal exponential on.

Take x * (e / (1 + e)), with e = exp(min(x, 40)). Where |x| is at most 40, that is computed without the minimum. Else it
is computed with 0 in place of a subnormal e. For such an e the quotient is e itself, so those elements are then
replaced by x * e, from a product that is scaled up and so has only normal numbers.

Only the first such exponential of a short element-wise formula has this branch. Other subnormal results are still slow:
those of row functions, of long formulas and of the masked ends of a loop.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from actkit.ir import ops, types
from actkit.ir.node import Node, Precision, constant, make, walk
from actkit.ir.ops import fma, maximum, minimum, where
from actkit.ir.rewrite import expand, substitute
from actkit.lower.math.exponential import LN2, exp_in_parts, expit, lacks_only_scale, lowest_exponent, scale
from actkit.lower.math.tools import bits, bits_of, bounded, from_bits, nudged, with_sign_of
from actkit.lower.target import Target

_LIMITS = {types.float32: 80.0, types.float64: 700.0}  # round numbers, up to which exp(±x) is normal with room to spare
_LEAST_LIMIT = 16  # a clamp inside this is there for ordinary values too, so it stays on both sides
# Whether the thread has set its processor to give 0 for subnormal numbers. A tile reads that once, before its loops.
IS_FLUSHING = make(ops.is_flushing, types.bool_)


def by_size(roots: Iterable[Node], invariant_inputs: Collection[Node], target: Target) -> tuple[Node, ...]:
    """The roots with a branch for their first exponential that may underflow. More would take long to compile."""

    def opened(node: Node) -> Node | None:
        if node.op is not ops.expit or node.precision is Precision.FAST:
            return None
        return expit(target.for_node(node), *node.args)

    roots = expand(roots, opened)
    nodes = walk(roots)
    flushed = {node.args[0] for node in nodes if node.op is ops.flush}
    for e in nodes:
        may_underflow = e.op is ops.exp and e not in flushed and e.args[0].low < -_LIMITS[e.type]
        may_underflow &= e.precision is not Precision.FAST
        may_underflow &= not (e.precision is Precision.SOFTMAX and lacks_only_scale(target, e))  # it has another form
        if may_underflow and any(node.op is ops.input and node not in invariant_inputs for node in walk([e])):
            return _branched(roots, nodes, e, target.for_node(e))
    return roots


def _branched(roots: Sequence[Node], nodes: Sequence[Node], e: Node, target: Target) -> tuple[Node, ...]:
    last, factor = _last_use(roots, nodes, e, ops.fma in target.native)
    x, limit, clamps = e.args[0], _LIMITS[e.type], []
    while bound := _bound_of_clamp(x):
        clamps.append(x)
        x, limit = x.args[0], min(limit, bound)
    small = bounded(x, -limit, limit)
    shared = [] if factor is None or factor in clamps else [factor]
    kept = {node: node for node in shared}
    (ordinary,) = substitute(
        [last], kept | dict.fromkeys(clamps, small) | {e: make(ops.exp, e.type, small, attr=e.attr)}
    )

    normal, is_subnormal, lifted = _without_subnormals(target, e.args[0])
    (general,) = substitute([last], kept | {e: normal})
    general = ops.unlikely(is_subnormal, _lowered_product(lifted, factor), general)
    branch = make(ops.by_size, e.type, general, ordinary, x, *shared, attr=limit)
    # A later operation, such as log1p, chooses its method by its operand's range, so that range must stay the same.
    return substitute(roots, {last: bounded(branch, last.low, last.high)})


def _bound_of_clamp(node: Node) -> float | None:
    """The size up to which a clamp changes nothing."""
    if node.op not in (ops.minimum, ops.maximum) or node.args[1].op is not ops.constant:
        return None
    bound: float = node.args[1].value if node.op is ops.minimum else -node.args[1].value
    return bound if bound >= _LEAST_LIMIT else None


def _last_use(roots: Sequence[Node], nodes: Sequence[Node], e: Node, has_fma: bool) -> tuple[Node, Node | None]:
    """The furthest node through which alone e is used, and which for a subnormal e is e, or e times the factor."""
    # For a subnormal e, `multiples` has k for each node that equals k * e, and `absorbing` has k for each that rounds
    # to k. So e + e is in the first, 1 + e is in the second, and e / (1 + e) is in the first again.
    multiples, absorbing = {e: 1.0}, dict[Node, float]()
    last: tuple[Node, Node | None] = e, None
    for node in nodes:
        found: tuple[Node, Node | None] | None = None
        match node.op, [multiples.get(arg) for arg in node.args]:
            case (ops.add, [float(a), float(b)]):
                multiples[node] = a + b
            case (ops.add, [float(), None]) if node.args[1].op is ops.constant and abs(node.args[1].value) >= 1:
                absorbing[node] = node.args[1].value
            case (ops.fma, [float(), float(), float(c)]):
                multiples[node] = c
            case (ops.divide | ops.divide_in_range, [float(a), None]) if absorbing.get(node.args[1]) == a:
                multiples[node], found = 1.0, (node, None)
            case (ops.multiply, [1.0, None] | [None, 1.0]) if has_fma:  # without it, the product would be rounded twice
                (factor,) = (arg for arg in node.args if arg not in multiples)
                found = None if e in walk([factor]) else (node, factor)
        if found and e not in walk(roots, stop={node}):
            last = found
    return last


def _without_subnormals(target: Target, x: Node) -> tuple[Node, Node, Node]:
    """exp(x), with 0 for a subnormal result; where it is subnormal; and there, exp(x) over the least normal number."""
    format, lowest = x.type.finfo, lowest_exponent(x.type)
    held = minimum(x, (format.bias + 2) * LN2)
    p, n = exp_in_parts(target, nudged(target, held if ops.scale in target.native else maximum(held, lowest * LN2)))
    is_tiny = x < math.log(format.smallest)
    normal = scale(target, where(is_tiny, 0, p), n, lowest, held.high / LN2 + 1)
    # The integer operations that make a subnormal result would ignore a flush mode, so then none counts as one.
    is_subnormal = is_tiny & (x >= where(IS_FLUSHING, math.inf, constant(lowest * LN2, x.type)))
    lifted = scale(target, p, where(is_subnormal, n - format.min_exponent, 0), lowest - format.min_exponent, 1)
    return normal, is_subnormal, lifted


def _lowered_product(lifted: Node, factor: Node | None) -> Node:
    """`lifted` times the least normal number, and then times the factor, each rounded as a multiplication would.

    From 1 to 2, floats are spaced as the subnormal ones are after lifting. So adding 1 does their rounding, and leaves
    their bits in the fraction.
    """
    if factor is None:
        return from_bits(bits(lifted + 1) - bits_of(1, lifted))
    rounded, size = lifted + 1 - 1, abs(factor)
    product, doubling = size * rounded, 1 << lifted.type.finfo.fraction
    pattern = where(product < 1, bits(fma(size, rounded, 1)), bits(product) + doubling) - bits_of(1, lifted)
    return with_sign_of(factor, where(product < math.inf, from_bits(pattern), product))
