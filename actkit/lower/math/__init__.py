"""Decompositions of operations into `ops.PRIMITIVES`. The CPU and the GPU share them, so both do the same arithmetic.

Each decomposition opens with its types, its range and its error. There, "floats" are float32 and float64, since 16-bit
data is computed in float32, and "any x" includes subnormals, infinities and NaN. A bound in ULP is the one that the
tests enforce on a CPU with FMA; without FMA they allow 1 ULP more. docs/accuracy.md has the measured worst cases. A
reduced-precision form is a cheaper one for built-ins on 16-bit data, whose results are held to 0.51 ULP of their type.

On AVX-512, `erf` and `pow` in float32 look up tables of 32 entries that stay in registers, which leaves them short
polynomials. They keep the same bounds, but their bits differ from those of other processors and of the GPU.

ci/fit.py makes the coefficients, and a test compares them with it.
"""

from collections.abc import Iterable

from actkit.ir import ops
from actkit.ir.node import Node, Precision
from actkit.ir.rewrite import Nodes, expand
from actkit.lower.math import arithmetic, conversions, exponential, gaussian, hardware, logarithm, powers, trigonometric
from actkit.lower.math.tools import DECOMPOSITIONS
from actkit.lower.target import Target

# Importing these registers their decompositions.
__all__ = ["arithmetic", "exponential", "gaussian", "logarithm", "powers", "trigonometric"]


def decompose(roots: Iterable[Node], target: Target) -> Nodes:
    return expand(roots, lambda node: decomposed(node, target))


def decomposed(node: Node, target: Target) -> Node | None:
    """The node in terms of other operations, or None if the target runs it as it is."""
    op = node.op
    if op is ops.astype:
        return conversions.astype(target, node.args[0], node.type)
    if node.precision is Precision.APPROXIMATE:
        return hardware.FORMS[op](*node.args)
    if op in target.native or op is ops.fast_path:
        return None
    if op in DECOMPOSITIONS:
        digits = node.attr if op in (ops.floor_divide, ops.quotient) else None
        return DECOMPOSITIONS[op](
            target._replace(reduced=node.precision is Precision.REDUCED, digits=digits), *node.args
        )
    return op.portable(*node.args) if isinstance(op, ops.Elementwise) and callable(op.portable) else None
