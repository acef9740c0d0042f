"""The passes from a program to what a backend runs, in their order.

A code printer runs these on one stage of a program, once its loop has been planned. Earlier, partition.py has made the
traced graph into programs. Between the two, the CPU narrows a program of integers (narrowing.py), and a program that
needs several stages loses its fast paths (simplify.py).

This module brings in all of math/, a tenth of the package. So the CPU backend loads it only when it must print a loop.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from actkit.ir import ops, verify
from actkit.ir.node import Node, Op, Precision
from actkit.ir.program import Program
from actkit.ir.rewrite import Nodes, expand
from actkit.lower import division, exponential_branch
from actkit.lower.math import (
    arithmetic,
    conversions,
    exponential,
    fast,
    gaussian,
    hardware,
    logarithm,
    powers,
    trigonometric,
)
from actkit.lower.math.tools import DECOMPOSITIONS
from actkit.lower.simplify import portable_form
from actkit.lower.target import Reciprocals, Target

# Importing these registers their decompositions.
_MATH = arithmetic, exponential, gaussian, logarithm, powers, trigonometric

# A library's own forms for some operations. None stands for one that it runs as it is.
Forms = Mapping[Op, Callable[..., Node] | None]

_STANDARD = frozenset({ops.input, ops.constant, *(op for op in ops.TRACED if op.portable is ops.STANDARD)})


def for_loop(
    roots: Sequence[Node],
    target: Target,
    invariant: Collection[Node] = (),
    reciprocals: Reciprocals = Reciprocals.NEVER,
    branches_on_size: bool = False,
) -> Nodes:
    """The same values in the target's primitives. `invariant` has the inputs that the loop does not change."""
    if ops.ex2 in target.native:
        roots = verify.after("marking approximations", hardware.marked(roots))
    if len(roots) == 1:  # another might need the clamped values too
        roots = verify.after("dropping clamps", (conversions.without_idle_clamps(target, roots[0]),))
    if reciprocals is not Reciprocals.NEVER:
        roots = verify.after("replacing divisions", division.by_reciprocals(roots, invariant, reciprocals, target))
    if branches_on_size:
        roots = verify.after("branching on size", exponential_branch.by_size(roots, invariant, target))
    return verify.after("decomposing", decompose(roots, target), ops.PRIMITIVES | ops.PER_ROW | target.native)


def for_array_api(program: Program, own: Forms) -> Program:
    """The same values in the operations of the array API standard, and those that a library's `own` forms leave."""

    def rule(node: Node) -> Node | None:
        if node.op in own:
            return form(*node.args) if (form := own[node.op]) else None
        if isinstance(node.op, ops.Traced) and node.op.portable is ops.DECOMPOSED:
            return decomposed(node, Target(is_array_api=True))
        return node.args[0] / node.args[1] if node.op is ops.divide_in_range else portable_form(node)

    outputs = expand(program.outputs, rule)
    return Program.of(outputs if own else verify.after("making it portable", outputs, _STANDARD | {ops.by_row}))


def decompose(roots: Iterable[Node], target: Target) -> Nodes:
    return expand(roots, lambda node: decomposed(node, target))


def decomposed(node: Node, target: Target) -> Node | None:
    """The node in terms of other operations, or None if the target runs it as it is."""
    op = node.op
    if op is ops.astype:
        return conversions.astype(target, node.args[0], node.type)
    if node.precision is Precision.APPROXIMATE:
        return hardware.FORMS[op](*node.args)
    is_fast = node.precision is Precision.FAST and ops.fma in target.native
    if is_fast and op in fast.FORMS and (form := fast.FORMS[op](target._replace(reduced=True), *node.args)):
        return form
    if is_fast:  # a subnormal operand may be slow, which spares every other one the care for it
        return DECOMPOSITIONS[op](target._replace(reduced=True, fast_subnormals=True), *node.args)
    if node.precision is Precision.SOFTMAX and (form := exponential.softmax_exp(target, *node.args)):
        return form
    if op in target.native or op is ops.fast_path:
        return None
    if op in DECOMPOSITIONS:
        return DECOMPOSITIONS[op](target.for_node(node), *node.args)
    return op.portable(*node.args) if isinstance(op, ops.Elementwise) and callable(op.portable) else None
