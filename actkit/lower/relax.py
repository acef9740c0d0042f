"""What `precision="fast"` changes in a graph: its functions take their fast forms, and its arithmetic is rearranged.

Both depend on the graph alone, and never on a layout. So a result still has the same bits whichever loop computes it.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from actkit.ir import ops, types
from actkit.ir.formula import Formula
from actkit.ir.node import Node, Precision, constant, rounded
from actkit.ir.program import Program, varying
from actkit.ir.rewrite import Nodes, rewrite

_HAVE_FAST_FORMS = (ops.exp, ops.expit, ops.expm1, ops.log, ops.log1p, ops.tanh, ops.erf, ops.ndtr, ops.flush)


def with_fast_functions(roots: Iterable[Node], kept: Collection[Node] = ()) -> Nodes:
    """Mark the float32 functions between the roots and the nodes that are `kept`. The array API path ignores marks."""

    def rule(_: Node, node: Node) -> Node | None:
        is_marked = node.op in _HAVE_FAST_FORMS and node.type == types.float32
        return node.op(*node.args, attr=Precision.FAST) if is_marked else None

    return rewrite(roots, rule, {node: node for node in kept})


class _Product(NamedTuple):
    """`value * factor`. A factor that is derived from others may leave the normal range, and then `plain` holds."""

    value: Node
    factor: Node
    plain: Node
    out_of_range: Node | None = None
    is_quotient: bool = False

    def guarded(self, plain: Node, fast: Node) -> Node:
        return ops.unlikely(self.out_of_range, plain, fast) if self.out_of_range else fast


def with_fast_arithmetic(formula: Formula) -> Program:
    """Fold a chain's factors and divisors into one factor, and fuse each product with the sum that is its only use.

    So (x/255 - mean)/std becomes (x * (1/255) - mean) * (1/std). Multiplying that out would save an operation, but
    would lose all the digits of an x that lies close to a large mean. Nor is a quotient fused: 255 * (1/255) is 1 only
    once it is rounded, so 1 - x/255 would go below 0.
    """
    program, scalars = formula.program, len(formula.scalars.outputs)
    arrays = [node for node in program.inputs if formula.program_inputs[node.index] >= scalars]
    data = varying(program.nodes, arrays.__contains__)
    uses = Counter([*program.outputs, *(arg for node in program.nodes for arg in node.args)])
    products, scalings = dict[Node, _Product](), set[Node]()

    def is_factor(node: Node, at: int) -> bool:
        """A number or a row's total that scales data, or a further array that divides a result, as `std` does."""
        factor, scaled = node.args[at], node.args[1 - at]
        is_parameter = _unconverted(factor) in arrays[1:] and _unconverted(scaled) not in arrays
        return scaled in data and (factor not in data or (node.op is ops.divide and is_parameter))

    def rule(old: Node, new: Node) -> Node | None:
        if not old.type.is_float or old.op not in (ops.add, ops.subtract, ops.multiply, ops.divide):
            return None
        inner = [products.get(arg) if uses[arg] == 1 and not _limits(arg, old) else None for arg in old.args]
        if old.op in (ops.add, ops.subtract):
            return _fused(new, inner)
        at = int(old.op is ops.multiply and is_factor(old, 0))  # the place of the operand that is scaled
        if is_factor(old, 1 - at):
            scalings.add(old)
            if product := _scaled(new, at, inner[at] if old.args[at] in scalings else None):
                products[old] = product
                return product.guarded(product.plain, product.value * product.factor)
        if old.op is ops.multiply:
            products[old] = _Product(new.args[at], new.args[1 - at], new)
        return None

    return program.part(rewrite(program.outputs, rule))


def _limits(operand: Node, node: Node) -> bool:
    """Whether the node's range rests on how the operand rounds. A `clip` that the range made idle is gone by now."""
    is_bounded = math.isfinite(node.low) or math.isfinite(node.high)
    return is_bounded and any(0 < abs(end) < math.inf for end in (operand.low, operand.high))


def _unconverted(node: Node) -> Node:
    return node.args[0] if node.op is ops.astype else node


def _scaled(node: Node, at: int, inner: _Product | None) -> _Product | None:
    """A product or a quotient as one product. None if that gains nothing, or if constants would leave the range."""
    operand, by, divides = node.args[at], node.args[1 - at], node.op is ops.divide
    if not inner and not divides:
        return None
    inner = inner or _Product(operand, constant(1, node.type), operand)
    plain = node.with_args([by, inner.plain] if at else [inner.plain, by])
    is_quotient = divides or inner.is_quotient
    smallest, largest = node.type.finfo.smallest, node.type.finfo.largest
    if inner.factor.op is ops.constant and by.op is ops.constant:
        number = by.value and rounded(inner.factor.value * (1 / by.value if divides else by.value), node.type)
        is_normal = smallest <= abs(number) <= largest
        return _Product(inner.value, constant(number, node.type), plain, None, is_quotient) if is_normal else None
    if by.op in ops.PER_ROW and not is_quotient:  # a test of each row's factor costs more than a multiplication
        return None
    factor = node.op(inner.factor, by)
    out_of_range = (abs(factor) < smallest) | (abs(factor) > largest)
    out_of_range = inner.out_of_range | out_of_range if inner.out_of_range else out_of_range
    return _Product(inner.value, factor, plain, out_of_range, is_quotient)


def _fused(node: Node, products: list[_Product | None]) -> Node | None:
    """A sum or a difference as an FMA, if either operand is a product with no divisor."""
    for at, product in enumerate(products):
        if product and not product.is_quotient:
            other, factor = node.args[1 - at], product.factor
            if node.op is ops.subtract:
                other, factor = (other, -factor) if at else (-other, factor)
            plain = node.with_args([node.args[0], product.plain] if at else [product.plain, node.args[1]])
            return product.guarded(plain, ops.fma(product.value, factor, other))
    return None
