"""Forms for 16-bit results that use a GPU's approximate instructions, and where in a graph they may stand.

NVIDIA documents `ex2` as within 2 ULP of the rounded result, `rcp` as within 1 ULP, and `lg2` as within 2**-22:
absolute from 1/2 to 2, and relative elsewhere. A float16 result keeps its bound of 0.51 ULP with a relative error of up
to 4.9e-6. Each form here stays under 2.5e-6 while its exponential is above 2**-64, and under 8e-6 beyond, where only a
bfloat16 is not 0. All take any float32.
"""

from collections.abc import Callable, Sequence

from actkit.ir import ops, types
from actkit.ir.node import Node, Op, Precision, make, walk
from actkit.ir.ops import fma, minimum, where
from actkit.ir.rewrite import Nodes, rewrite
from actkit.lower.math import gaussian
from actkit.lower.math.coefficients import COEFFICIENTS
from actkit.lower.math.exponential import LN2
from actkit.lower.math.tools import polynomial, rational_parts, with_sign_of

_LOG_FIT_END = 0.25  # "log1p_reduced" starts at minus this; from there on the absolute error of lg2 is small enough
_TANH_IS_ONE = 10  # in float32 from 9.02 on; the clamp keeps exp(2x) finite
_LARGEST_INVERTIBLE = 2.0**126  # the reciprocal of a larger number is flushed to 0
_ORDINARY = 2.0**100  # a quotient between this and its inverse met no overflow or flushing

# A relative error in an operand of one of these is no larger in its result.
_KEEP_RELATIVE_ERROR = {
    ops.multiply,
    ops.divide,
    ops.negative,
    ops.abs,
    ops.flush,
    ops.sqrt,
    ops.where,
    ops.broadcast,
    ops.maximum,
    ops.minimum,
}
_KEEP_IT_IF_NOT_NEGATIVE = {ops.add, ops.sum, ops.log1p}


def _exp(x: Node, rate: float = 1) -> Node:
    return ops.ex2(x * (rate / LN2))


def _expm1(x: Node) -> Node:
    near_zero = x * fma(x, polynomial(x, COEFFICIENTS["expm1_reduced", x.type]), 1)
    return where(abs(x) < LN2 / 2, near_zero, _exp(x) - 1)


def _log_of(x: Node, less_one: Node) -> Node:
    near_one = less_one * fma(less_one, polynomial(less_one, COEFFICIENTS["log1p_reduced", x.type]), 1)
    return where(abs(less_one) < _LOG_FIT_END, near_one, ops.lg2(x) * LN2)


def _log1p(x: Node) -> Node:
    if x.low >= 0 and x.high <= 1:
        return x * fma(x, polynomial(x, COEFFICIENTS["log1p_unit_reduced", x.type]), 1)
    return _log_of(1 + x, x)


def _tanh(x: Node) -> Node:
    q = _expm1(minimum(abs(x), _TANH_IS_ONE) * 2)
    return with_sign_of(x, q * ops.rcp(q + 2))


def _ndtr(x: Node) -> Node:
    a = minimum(abs(x), gaussian.tail_end(x.type, 0.5))
    above, below = rational_parts(a, "ndtr_reduced")
    tail = _exp(a * a, -0.5) * (above * ops.rcp(below))
    return where(x < 0, tail, 1 - tail)


def _divide(a: Node, b: Node) -> Node:
    quotient = a * ops.rcp(b)
    if max(-b.low, b.high) <= _LARGEST_INVERTIBLE:
        return quotient
    return ops.unlikely(abs(b) > _LARGEST_INVERTIBLE, a / b, quotient)


def _refined_quotient(a: Node, b: Node) -> Node:
    """Exact where a/b is a float, as a logarithm needs at 1, yet with no branch of its own for each element."""
    inverse = ops.rcp(b)
    estimate = a * inverse
    refined = where(abs(estimate) < _ORDINARY, fma(fma(-estimate, b, a), inverse, estimate), estimate)
    return ops.unlikely(abs(estimate) < 1 / _ORDINARY, a / b, refined)


FORMS: dict[Op, Callable[..., Node]] = {
    ops.exp: _exp,
    ops.expit: lambda x: ops.rcp(1 + _exp(x, -1)),
    ops.expm1: _expm1,
    ops.log: lambda x: _log_of(x, x - 1),
    ops.log1p: _log1p,
    ops.tanh: _tanh,
    ops.ndtr: _ndtr,
    ops.erf: lambda x: with_sign_of(x, abs(_expm1(-gaussian.minus_log_erfc(x)))),
    ops.divide: _divide,
}


def marked(outputs: Sequence[Node]) -> Nodes:
    """The same graph, with `Precision.APPROXIMATE` on each operation that may take its form here.

    Those are the ones that a built-in has marked as of reduced precision, and those whose error cannot grow before they
    are rounded to 16 bits. A division must also follow one of them, since a chain of IEEE operations keeps NumPy's
    bits. One that gives the operand of a reduced-precision operation becomes a refined quotient.
    """
    nodes = walk(outputs)
    sensitive, inexact = _sensitive(outputs, nodes), set[Node]()
    reduced_operands = {node.args[0] for node in nodes if node.precision is Precision.REDUCED}

    def rule(old: Node, new: Node) -> Node | None:
        follows = not inexact.isdisjoint(old.args) and not _rounds_to_half(old)
        is_harmless = old not in sensitive and (follows or old.op is not ops.divide)
        is_reduced = old.precision not in (None, Precision.FAST, Precision.SOFTMAX)
        is_marked = (is_reduced or is_harmless) and old.op in FORMS and old.type == types.float32
        if is_marked or follows:
            inexact.add(old)
        if old.op is ops.divide and old.type == types.float32 and old in reduced_operands:
            return _refined_quotient(*new.args)
        return make(new.op, new.type, *new.args, attr=Precision.APPROXIMATE) if is_marked else None

    return rewrite(outputs, rule)


def _sensitive(outputs: Sequence[Node], nodes: Sequence[Node]) -> set[Node]:
    """The nodes whose relative error could grow, or reach a result that has more than 16 bits."""
    sensitive = set(outputs)
    for node in reversed(nodes):
        is_positive = node.op in _KEEP_IT_IF_NOT_NEGATIVE and all(arg.low >= 0 for arg in node.args)
        keeps_error = node not in sensitive and (node.op in _KEEP_RELATIVE_ERROR or is_positive)
        if not keeps_error and not _rounds_to_half(node):
            sensitive.update(node.args)
    return sensitive


def _rounds_to_half(node: Node) -> bool:
    return node.op is ops.astype and node.type.is_half
