"""A float `prod` that neither overflows nor underflows on the way, in terms of plain reductions.

Backends multiply in any order, so of [2, 0.5] * 256 one lane may take all the twos. No order can leave the range if the
product of the large factors alone does not, nor that of the small ones, and then the plain product stands. Otherwise
each factor is split as r * 2**p with |r| next to 1. The powers p are added, and the rests r multiplied.
"""

import math
from collections.abc import Iterable

from actkit.ir import types
from actkit.ir.node import Node, apply, astype, constant, make, rewrite, walk

# Powers are multiples of this. Their sums are then exact for 2**23 factors in float64, and a product of rests stays in
# range for 2**23 factors in float32, which only a library without float64 multiplies in.
_GRID = {"float32": 2.0**-16, "float64": 2.0**-30}
_SHIFT = 64  # a factor is first moved toward 1 by 2**64, so that the power of two that is left is a normal number


def with_safe_products(roots: Iterable[Node]) -> tuple[Node, ...]:
    roots, done = tuple(roots), dict[Node, Node]()
    for node in walk(roots):
        if node.op == "prod" and node.type in types.FLOATS and stored_type(node.args[0]) in types.FLOATS:
            done[node] = _safe_product(rewrite(node.args, done)[0], node.attr)
        elif (node.op, node.type) == ("astype", "float32") and _is_widened_product(product := node.args[0]):
            done[node] = astype(_float32_product(rewrite(product.args, done)[0], product.attr), "float32")
    return rewrite(roots, done) if done else roots


def stored_type(x: Node) -> str:
    """That which x was converted from, if it was. Integers need no care: none but 0 is a small factor."""
    return x.args[0].type if x.op == "astype" else x.type


def _is_widened_product(node: Node) -> bool:
    return (node.op, node.type) == ("prod", "float64") and stored_type(node.args[0]) in ("float32", *types.HALVES)


def _float32_product(x: Node, axes: tuple[int, ...]) -> Node:
    """In float64, of narrower factors, and to be rounded to float32. That leaves both range and digits to spare.

    If the large factors give less than 2**800, a product that underflows on the way is 0 in float32 anyway.
    """
    narrow = astype(x.args[0], "float32")
    size = abs(narrow)
    is_ordinary = (size > 0) & (size < math.inf)
    is_safe = make("prod", x.type, apply("maximum", abs(x), 1), attr=axes) < 2.0**800
    power = make("sum", x.type, apply("log2", astype(apply("where", is_ordinary, size, 1), x.type)), attr=axes)
    rest = make("prod", "float32", apply("where", is_ordinary, apply("sign", narrow), narrow), attr=axes)
    scaled = astype(rest, x.type) * apply("exp2", apply("minimum", apply("maximum", power, -1000), 1000))
    return apply("shortcut", is_safe, make("prod", x.type, x, attr=axes), scaled)


def _safe_product(x: Node, axes: tuple[int, ...]) -> Node:
    format, size = types.FORMATS[x.type], abs(x)

    def over(op: str, terms: Node) -> Node:
        return make(op, x.type, terms, attr=axes)

    large, small = (over("prod", apply("where", side, size, 1)) for side in (size > 1, (size < 1) & (size > 0)))
    plain, is_safe = over("prod", x), (large < format.largest / 2) & (small > 2 * format.smallest)

    # A zero, an infinity or a NaN is its own rest, so it acts as IEEE 754 says.
    is_ordinary = (size > 0) & (size < math.inf)
    power = apply("log2", apply("where", is_ordinary, size, 1))
    power = apply("round", power / _GRID[x.type]) * _GRID[x.type]
    shift = apply("where", power > 0, constant(-_SHIFT, x.type), _SHIFT)
    rest = x * apply("where", power > 0, constant(2.0**-_SHIFT, x.type), 2.0**_SHIFT) * apply("exp2", -power - shift)
    whole, fraction = over("sum", apply("round", power)), over("sum", power - apply("round", power))
    carry = apply("round", fraction)

    # Two steps scale it, as 2**whole may be out of range where the product is not. Each is finite and not 0.
    limit = 2 * (format.bias - 1)
    whole = apply("minimum", apply("maximum", whole + carry, -limit), limit)
    half = apply("round", whole / 2)
    scaled = over("prod", rest) * apply("exp2", fraction - carry) * apply("exp2", half) * apply("exp2", whole - half)
    return apply("shortcut", is_safe, plain, apply("where", is_safe, plain, scaled))
