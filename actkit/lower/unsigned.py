"""Steps on unsigned integers as steps on int64, for a library that stores and converts them but cannot compute."""

from actkit.ir import types
from actkit.ir.node import Node, apply, astype, constant, make, wrapped
from actkit.ir.operations import POSITIONS

_LACKING = ("uint16", "uint32", "uint64")
_TOP_BIT = -(1 << 63)
_ORDERING = ("less", "less_equal", "maximum", "minimum", "max", "min", *POSITIONS)


def in_signed_steps(node: Node) -> Node | None:
    """A rule for `rebuilt`. Sums, products and bits are the same in either type; only uint64's order differs."""
    source = node.args[-1].type if node.args else None
    if node.op == "astype" and source in types.FLOATS and node.type in _LACKING:
        return _from_float(node.args[0], node.type)
    if source not in _LACKING or node.op == "convert" or (node.op == "astype" and node.type not in types.INTEGERS):
        return None
    if node.op == "astype":
        x, high = node.args[0], types.integer_range(node.type)[1]
        held = in_signed_steps(make("minimum", x.type, x, constant(high, x.type))) if high < x.high else x
        return wrapped(held or x, node.type)
    args = [wrapped(arg, "int64") if arg.type == source else arg for arg in node.args]
    type = "int64" if node.type == source else node.type
    if node.op == "abs":
        return node.args[0]
    if node.op == "sign":
        return astype(apply("not_equal", args[0], 0), node.type)
    if source == "uint64" and node.op in _ORDERING:
        value = make(node.op, type, *(arg ^ _TOP_BIT for arg in args), attr=node.attr)
        value = value ^ _TOP_BIT if node.type == source else value
    elif source == "uint64" and node.op == "shift_right":
        value = _shifted(*args)
    elif source == "uint64" and node.op in ("divide", "floor_divide", "remainder"):
        quotient = _quotient(*args)
        value = args[0] - quotient * args[1] if node.op == "remainder" else quotient
    else:
        value = make(node.op, type, *args, attr=node.attr)
    return wrapped(value, node.type) if node.type == source else value


def _from_float(x: Node, type: str) -> Node:
    """It saturates, as every conversion does."""
    x = astype(x, "float32") if x.type in types.HALVES else x
    value = apply("maximum", astype(x, "int64"), 0)
    if type != "uint64":
        return wrapped(apply("minimum", value, types.integer_range(type)[1]), type)
    return wrapped(apply("where", x >= 2.0**63, astype(x - 2.0**63, "int64") ^ _TOP_BIT, value), type)


def _shifted(x: Node, count: Node) -> Node:
    """With zeros coming in at the top."""
    return apply("where", count < 1, x, ((x >> 1) & ~_TOP_BIT) >> apply("maximum", count - 1, 0))


def _quotient(a: Node, b: Node) -> Node:
    """Half of a fits in int64, and twice its quotient is at most 1 short. A divisor of 0 gives 0."""
    rough = apply("floor_divide", (a >> 1) & ~_TOP_BIT, apply("maximum", b, 1)) << 1
    rough = apply("where", b < 0, 0, rough)
    is_short = ((a - rough * b) ^ _TOP_BIT) >= (b ^ _TOP_BIT)
    return apply("where", apply("equal", b, 0), 0, rough + astype(is_short, "int64"))
