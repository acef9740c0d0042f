"""A float `prod` that neither overflows nor underflows on the way, in terms of plain reductions.

Backends multiply in any order, so of [2, 0.5] * 256 one lane may take all the twos. No order can leave the range if the
product of the large factors alone does not, nor that of the small ones, and then the plain product stands. Otherwise
each factor is split as r * 2**p with |r| next to 1. The powers p are added, and the rests r multiplied.
"""

import math
from collections.abc import Iterable

from actkit.ir import ops, types
from actkit.ir.node import Node, Op, astype, constant, make
from actkit.ir.rewrite import rewrite

# Powers are multiples of this. Their sums are then exact for 2**23 factors in float64, and a product of rests stays in
# range for 2**23 factors in float32, which only a library without float64 multiplies in.
_GRID = {types.float32: 2.0**-16, types.float64: 2.0**-30}
_SHIFT = 64  # a factor is first moved toward 1 by 2**64, so that the power of two that is left is a normal number


def with_safe_products(roots: Iterable[Node]) -> tuple[Node, ...]:
    def rule(old: Node, new: Node) -> Node | None:
        if old.op is ops.prod and old.type.is_float:
            if not old.args[0].stored_type.is_float:  # no integer but 0 is small, and 0 after an overflow gives NaN
                return ops.where(ops.isnan(new), 0, new)
            factors[old] = new.args[0]
            return _safe_product(new.args[0], old.axes)
        if (old.op, old.type) == (ops.astype, types.float32) and _is_widened_product(product := old.args[0]):
            return astype(_float32_product(factors[product], product.axes), types.float32)
        return None

    factors: dict[Node, Node] = {}
    return rewrite(roots, rule)


def _is_widened_product(node: Node) -> bool:
    narrower = types.float32, *types.HALVES
    return (node.op, node.type) == (ops.prod, types.float64) and node.args[0].stored_type in narrower


def _float32_product(x: Node, axes: tuple[int, ...]) -> Node:
    """In float64, of narrower factors, and to be rounded to float32. That leaves both range and digits to spare.

    If the large factors give less than 2**800, a product that underflows on the way is 0 in float32 anyway.
    """
    narrow = astype(x.args[0], types.float32)
    size = abs(narrow)
    is_ordinary = (size > 0) & (size < math.inf)
    is_safe = make(ops.prod, x.type, ops.maximum(abs(x), 1), attr=axes) < 2.0**800
    power = make(ops.sum, x.type, ops.log2(astype(ops.where(is_ordinary, size, 1), x.type)), attr=axes)
    rest = make(ops.prod, types.float32, ops.where(is_ordinary, ops.sign(narrow), narrow), attr=axes)
    scaled = astype(rest, x.type) * ops.exp2(ops.minimum(ops.maximum(power, -1000), 1000))
    return ops.fast_path(is_safe, make(ops.prod, x.type, x, attr=axes), scaled)


def _safe_product(x: Node, axes: tuple[int, ...]) -> Node:
    format, size = x.type.finfo, abs(x)

    def over(op: Op, terms: Node) -> Node:
        return make(op, x.type, terms, attr=axes)

    large, small = (over(ops.prod, ops.where(side, size, 1)) for side in (size > 1, (size < 1) & (size > 0)))
    plain, is_safe = over(ops.prod, x), (large < format.largest / 2) & (small > 2 * format.smallest)

    # A zero, an infinity or a NaN is its own rest, so it acts as IEEE 754 says.
    is_ordinary = (size > 0) & (size < math.inf)
    power = ops.log2(ops.where(is_ordinary, size, 1))
    power = ops.round(power / _GRID[x.type]) * _GRID[x.type]
    shift = ops.where(power > 0, constant(-_SHIFT, x.type), _SHIFT)
    rest = x * ops.where(power > 0, constant(2.0**-_SHIFT, x.type), 2.0**_SHIFT) * ops.exp2(-power - shift)
    whole, fraction = over(ops.sum, ops.round(power)), over(ops.sum, power - ops.round(power))
    carry = ops.round(fraction)

    # Two products scale it, as 2**whole may be out of range where the product is not. Each is finite and not 0.
    limit = 2 * (format.bias - 1)
    whole = ops.minimum(ops.maximum(whole + carry, -limit), limit)
    half = ops.round(whole / 2)
    scaled = over(ops.prod, rest) * ops.exp2(fraction - carry) * ops.exp2(half) * ops.exp2(whole - half)
    return ops.fast_path(is_safe, plain, ops.where(is_safe, plain, scaled))
