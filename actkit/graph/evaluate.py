"""Run a program with an array library's own functions.

The forms are chosen so that automatic differentiation is right wherever the whole formula is smooth: at a tie,
`abs`, `maximum` and `minimum` all act as if their first argument were slightly greater, so their kinks cancel.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from actkit.graph import types
from actkit.graph.node import Node
from actkit.graph.operations import POSITIONS, REDUCTIONS
from actkit.graph.program import Program, reduced_shape

_STANDARD_NAMES = {
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{f"shift_{side}": f"bitwise_{side}_shift" for side in ("left", "right")},
}


def dtype_in(xp: Any, type: str) -> Any:
    if hasattr(xp, type):
        return getattr(xp, type)
    if xp.float32 is np.float32:
        return types.numpy_dtype(type)
    raise TypeError(f"{xp.__name__} has no {type}; choose another dtype")


def evaluate(program: Program, xp: Any, inputs: Sequence[Any], device: Any = None) -> list[Any]:
    """`program` holds only operations of the standard. Each value is dropped after its last use."""
    if "last use" not in program.cache:
        program.cache["last use"] = {arg: node for node in program.nodes for arg in node.args} | dict.fromkeys(
            program.outputs
        )
    last_use, values = program.cache["last use"], dict[Node, Any]()

    def number(value: float, dtype: Any) -> Any:
        return xp.asarray(value, dtype=dtype, device=device)

    with np.errstate(all="ignore"):
        for node in program.nodes:
            args = [values[arg] for arg in node.args]
            if node.op == "input":
                values[node] = inputs[node.attr]
            elif node.op == "constant":
                values[node] = number(node.attr, dtype_in(xp, node.type))
            elif node.op == "astype":
                values[node] = _astype(xp, number, args[0], node.args[0].type, node.type)
            else:
                values[node] = _operation(xp, number, node, *args)
            for arg in node.args:
                if last_use[arg] is node:
                    values.pop(arg, None)
    return [values[node] for node in program.outputs]


def _operation(xp: Any, number: Callable[[float, Any], Any], node: Node, *args: Any) -> Any:
    a, b = args[0], args[-1]
    match node.op:
        case "abs" if node.type in types.FLOATS:
            return xp.where(a < 0, -a, a + 0.0)
        case "maximum" | "minimum":
            take_b = a < b if node.op == "maximum" else a >= b
            if node.type in types.FLOATS and (node.args[1].op != "constant" or math.isnan(node.args[1].attr)):
                take_b = take_b | (b != b)
            return xp.where(take_b, b, a)
        case "sign" if node.type in types.FLOATS:
            return xp.where(a != a, a, xp.sign(a))
        case "divide" if node.type in types.INTEGERS:
            divisor = xp.where(b == 0, number(1, b.dtype), b)
            floor = a // divisor
            rounded_down = (floor * divisor != a) & ((a < 0) != (divisor < 0))
            return xp.where(b == 0, b, floor + xp.astype(rounded_down, b.dtype))
        case "convert":
            return xp.astype(xp.asarray(a) if isinstance(a, np.generic) else a, dtype_in(xp, node.type))
        case op if op in REDUCTIONS:
            return _reduction(xp, node, xp.asarray(a) if isinstance(a, np.generic) else a)
    return getattr(xp, _STANDARD_NAMES.get(node.op, node.op))(*args)


def _reduction(xp: Any, node: Node, x: Any) -> Any:
    op, axes = node.op, node.attr
    if 0 in [x.shape[axis] for axis in axes]:  # most libraries refuse the maximum of nothing
        return xp.full_like(xp.sum(x, axis=axes, keepdims=True), identity_of(node), dtype=dtype_in(xp, node.type))
    if op in POSITIONS:
        shape, others = reduced_shape(tuple(x.shape), axes), [at for at in range(-x.ndim, 0) if at not in axes]
        x = xp.permute_dims(x, tuple(at + x.ndim for at in (*others, *axes)))
        flat = xp.reshape(x, (*x.shape[: len(others)], math.prod(x.shape[len(others) :])))
        return xp.reshape(getattr(xp, op)(flat, axis=-1, keepdims=True), shape)
    if op == "sum" and xp is np and node.type in types.FLOATS:  # NumPy adds pairwise only along the contiguous axis
        return np.sum(x, axes, np.float64, keepdims=True).astype(x.dtype)
    keywords = {"dtype": x.dtype} if op in ("sum", "prod") else {}
    return getattr(xp, op)(x, axis=axes if len(axes) > 1 else axes[0], keepdims=True, **keywords)


def identity_of(reduction: Node) -> float:
    """Its value for no terms. A position is then 0."""
    terms, identity = reduction.args[0], REDUCTIONS[reduction.op].identity
    if reduction.op in POSITIONS:
        return 0
    return identity if terms.type in types.FLOATS else int(min(max(identity, terms.low), terms.high))


def _astype(xp: Any, number: Callable[[float, Any], Any], x: Any, source: str, type: str) -> Any:
    x = xp.asarray(x) if isinstance(x, np.generic) else x
    if type in types.HALVES and not hasattr(xp, type):
        return _round_to_half(xp, number, x if source in ("float32", "float64") else xp.astype(x, xp.float32), type)
    dtype = dtype_in(xp, type)
    if type in types.FLOATS or source == "bool":
        return xp.astype(x, dtype)
    if source in types.HALVES:
        x = xp.astype(x, xp.float32)
    low, high = types.integer_range(type)
    if source in types.INTEGERS:
        source_low, source_high = types.integer_range(source)
        x = xp.where(x < low, number(low, x.dtype), x) if source_low < low else x
        return xp.astype(xp.where(x > high, number(high, x.dtype), x) if source_high > high else x, dtype)
    above, below = x >= float(high + 1), x <= float(low)
    inside = xp.astype(xp.where(above | below | (x != x), number(0, x.dtype), x), dtype)
    return xp.where(above, number(high, dtype), xp.where(below, number(low, dtype), inside))


def _round_to_half(xp: Any, number: Callable[[float, Any], Any], x: Any, type: str) -> Any:
    """The values of a 16-bit type that the library lacks, kept in the wider type of x."""
    format = types.FORMATS[type]
    highest = types.FORMATS["float32"].bias  # keeps the spacing finite where x is infinite
    exponent = xp.maximum(xp.floor(xp.log2(xp.abs(x))), number(format.min_exponent, x.dtype))
    spacing = xp.pow(number(2, x.dtype), xp.minimum(exponent, number(highest, x.dtype)) - format.fraction)
    rounded = xp.round(x / spacing) * spacing
    return xp.where(xp.abs(rounded) > format.largest, x * math.inf, rounded)
