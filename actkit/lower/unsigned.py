"""Operations on unsigned integers as ones on int64, for a library that stores and converts them but cannot compute."""

from actkit.ir import ops, types
from actkit.ir.node import Node, astype, constant, make, wrapped
from actkit.ir.ops import ARG_REDUCTIONS
from actkit.ir.types import DType

_LACKING = (types.uint16, types.uint32, types.uint64)
_TOP_BIT = -(1 << 63)
_ORDERING = (ops.less, ops.less_equal, ops.maximum, ops.minimum, ops.max, ops.min, *ARG_REDUCTIONS)


def in_signed_steps(node: Node) -> Node | None:
    """Sums, products and bits are the same in either type; only uint64's order differs."""
    source = node.args[-1].type if node.args else None
    if node.op is ops.astype and source in types.FLOATS and node.type in _LACKING:
        return _from_float(node.args[0], node.type)
    if source not in _LACKING or node.op is ops.convert or (node.op is ops.astype and not node.type.is_integer):
        return None
    if node.op is ops.astype:
        x, high = node.args[0], node.type.range[1]
        held = in_signed_steps(make(ops.minimum, x.type, x, constant(high, x.type))) if high < x.high else x
        return wrapped(held or x, node.type)
    args = [wrapped(arg, types.int64) if arg.type == source else arg for arg in node.args]
    type = types.int64 if node.type == source else node.type
    if node.op is ops.abs:
        return node.args[0]
    if node.op is ops.sign:
        return astype(ops.not_equal(args[0], 0), node.type)
    if source == types.uint64 and node.op in _ORDERING:
        value = make(node.op, type, *(arg ^ _TOP_BIT for arg in args), attr=node.attr)
        value = value ^ _TOP_BIT if node.type == source else value
    elif source == types.uint64 and node.op is ops.bitwise_right_shift:
        value = _shifted(*args)
    elif source == types.uint64 and node.op in (ops.divide, ops.floor_divide, ops.remainder):
        quotient = _quotient(*args)
        value = args[0] - quotient * args[1] if node.op is ops.remainder else quotient
    else:
        value = make(node.op, type, *args, attr=node.attr)
    return wrapped(value, node.type) if node.type == source else value


def _from_float(x: Node, type: DType) -> Node:
    """It saturates, as every conversion does."""
    x = astype(x, types.float32) if x.type.is_half else x
    value = ops.maximum(astype(x, types.int64), 0)
    if type != types.uint64:
        return wrapped(ops.minimum(value, type.range[1]), type)
    return wrapped(ops.where(x >= 2.0**63, astype(x - 2.0**63, types.int64) ^ _TOP_BIT, value), type)


def _shifted(x: Node, count: Node) -> Node:
    """With zeros coming in at the top."""
    return ops.where(count < 1, x, ((x >> 1) & ~_TOP_BIT) >> ops.maximum(count - 1, 0))


def _quotient(a: Node, b: Node) -> Node:
    """Half of a fits in int64, and twice its quotient is at most 1 short. A divisor of 0 gives 0."""
    rough = ops.floor_divide((a >> 1) & ~_TOP_BIT, ops.maximum(b, 1)) << 1
    rough = ops.where(b < 0, 0, rough)
    is_short = ((a - rough * b) ^ _TOP_BIT) >= (b ^ _TOP_BIT)
    return ops.where(ops.equal(b, 0), 0, rough + astype(is_short, types.int64))
