"""The functions of `xp`, the array namespace of traced values. It answers to the standard's names and to NumPy's."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from actkit.graph import node, types
from actkit.graph.errors import unknown_function, untraceable, users_line
from actkit.graph.operations import ELEMENTWISE, REDUCTIONS
from actkit.graph.tracer import NUMBERS, Tracer, combine, current, lift, xp

__all__ = ["xp"]


def _define(*aliases: str) -> Callable[[Any], Any]:
    def define(function: Any) -> Any:
        vars(xp).update(dict.fromkeys(aliases or [function.__name__], function))
        return function

    return define


@_define()
def where(condition: Any, a: Any = None, b: Any = None) -> Any:
    if a is None or b is None:
        raise untraceable("np.where(condition) gives indices", "write np.where(condition, a, b)")
    condition, a, b = lift(condition), lift(a), lift(b)
    if condition.node.op == "constant":
        a, unused = (a, b) if condition.node.attr else (b, a)
        if not unused.scalar:  # it still shapes the result
            return where(xp.isnan(unused), a, a)
        condition, b = True, unused
    if a.node.type == b.node.type == "bool":
        return combine("logical_or", xp.logical_and(condition, a), xp.logical_and(xp.logical_not(condition), b))
    return combine("where", condition, a, b)


@_define()
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = where(condition, choice, default)
    return default


@_define()
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    close = (xp.abs(xp.subtract(a, b)) <= atol + rtol * xp.abs(b)) & xp.isfinite(b) | xp.equal(a, b)
    return close | xp.isnan(a) & xp.isnan(b) if equal_nan else close


@_define()
def clip(x: Any, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    x = xp.positive(x) if low is None else xp.maximum(x, low)
    return x if high is None else xp.minimum(x, high)


@_define()
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = lift(x)
    largest = types.largest_in_all([*current().stored, x.node.type if x.typed else None])
    y = where(x == math.inf, largest if posinf is None else posinf, x)
    y = where(x == -math.inf, -largest if neginf is None else neginf, y)
    y = where(xp.isnan(x), nan, y)
    return y if copy else x.become(y)


@_define("pow", "float_power")
def _pow(x: Any, y: Any) -> Any:
    x, y = lift(x), lift(y)
    match y.node.attr if y.node.op == "constant" else None:
        case 1:
            return +x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case -1:
            return 1 / x
        case 0.5:
            return where(x == -math.inf, math.inf, abs(xp.sqrt(x)))
    return combine("pow", x, y)


@_define()
def power(x: Any, y: Any) -> Any:
    """NumPy's, and `**`: it takes a square root for an exponent of one half, so that -0 and -inf differ from `pow`."""
    return xp.sqrt(x) if isinstance(y, NUMBERS) and y == 0.5 else _pow(x, y)


@_define("round", "around", "rint")
def _round(x: Any, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(operator.index(decimals))
    return combine("round", x * scale) / scale if decimals >= 0 else combine("round", x / scale) * scale


@_define()
def astype(x: Any, dtype: Any, copy: bool = True, **_: Any) -> Tracer:
    value, type = lift(x), types.name_of(dtype)
    if type not in types.BITS:
        raise untraceable(f"a kernel cannot convert to {type}", "use a float, integer or bool type")
    if type == "bool":
        return value.like(value.as_bool())
    integers = value.node.type not in types.FLOATS and type in types.INTEGERS
    return value.like(node.astype(value.node if integers else xp.positive(value).node, type), typed=True)


@_define("asarray", "copy")
def _asarray(x: Any, dtype: Any = None, **_: Any) -> Any:
    value = lift(x)
    return value.like(value.node, typed=value.typed) if dtype is None else astype(value, dtype)


@_define()
def full_like(x: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Any:
    # Selecting on x keeps its shape; a compiler drops the selection.
    x, fill = lift(x), xp.positive(fill_value)
    if dtype is None and (x.typed or x.node.type == "bool"):
        dtype = x.node.type
    return _asarray(where(xp.isnan(x), fill, fill), dtype)


def _bitwise(op: str, *operands: Any) -> Tracer:
    if any(lift(operand).node.type != "bool" for operand in operands):
        raise untraceable("`&`, `|`, `^` and `~` take bools only", "compare first, as in (mask != 0) & (x > 0)")
    return combine(op, *operands)


def _axis(x: Tracer, axis: Any) -> int:
    """Counted from the end, which broadcasting does not change."""
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer | Tracer):
        raise TypeError(f"axis is {axis!r}; pass an integer")
    if not -x.ndim <= operator.index(axis) < x.ndim:
        raise ValueError(f"axis {axis} is out of range; the array has {x.ndim} dimensions")
    return operator.index(axis) % x.ndim - x.ndim


def _reduced_axis(x: Tracer, axis: Any, keepdims: bool) -> int | None:
    axes = range(-x.ndim, 0) if axis is None else [_axis(x, a) for a in (axis if isinstance(axis, tuple) else [axis])]
    # All of a 1-D array is one row, which fuses better; the axis that this keeps would only show in a 0-d result.
    if len(axes) == 1 and (keepdims or (x.ndim == 1 and current().has_axes)):
        return axes[0]
    if sorted(axes) == list(range(-x.ndim, 0)):
        return None
    raise untraceable("this reduction cannot be fused", "reduce one axis with keepdims=True, or the whole array")


def _reduce(op: str, x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, **other: Any) -> Any:
    if other:
        raise unknown_function(f"{op}({next(iter(other))}=...)")
    value = xp.positive(x)
    axis = _reduced_axis(value, axis, keepdims)
    current().last_reduction = users_line()
    if value.ndim:
        value = Tracer(node.make(op, value.node.type, value.node, attr=axis), value.ndim * keepdims, reduced=True)
    return _asarray(value, dtype)


@_define()
def mean(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, **other: Any) -> Any:
    x = lift(x)
    return _asarray(xp.sum(x, axis, keepdims=keepdims, **other) / x.count(_reduced_axis(x, axis, keepdims)), dtype)


@_define()
def var(
    x: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    correction: Any = 0,
    keepdims: bool = False,
    **other: Any,
) -> Any:
    x = lift(x)
    count = x.count(_reduced_axis(x, axis, keepdims))
    d = x - mean(x, axis, keepdims=keepdims, **other)
    # The sum of d is the mean's rounding error, which matters beside a small spread.
    squares, drift = xp.sum(d * d, axis, keepdims=keepdims), xp.sum(d, axis, keepdims=keepdims)
    spread = where(xp.isinf(squares), squares, xp.maximum(squares - drift * (drift / count), 0))
    return _asarray(spread / xp.maximum(count - ddof - correction, 0), dtype)


@_define()
def along(parameter: Any, x: Any, axis: Any) -> Tracer:
    """Lay a 1-D parameter along an axis of x. Any other is left to broadcast."""
    value = lift(parameter)
    if value.ndim != 1:
        return value
    new_axes = -1 - _axis(lift(x), axis)
    below = node.walk([value.node])
    if new_axes and any(n.op in (*REDUCTIONS, "count") for n in below):
        raise untraceable("a reduced 1-D parameter cannot be laid along an axis", "compute it outside the kernel")
    moved = {n: node.make("input", n.type, attr=(n.attr[0], n.attr[1] + new_axes)) for n in below if n.op == "input"}
    return Tracer(node.rewrite([value.node], moved)[0], 1 + new_axes)


def _for_promotion(value: Any) -> Any:
    if not isinstance(value, Tracer):
        return value
    return 0.0 if value.scalar and not value.typed else value.dtype


def _elementwise(op: str) -> Callable[..., Tracer]:
    def function(*operands: Any, **keywords: Any) -> Tracer:
        if keywords or len(operands) != len(ELEMENTWISE[op].takes):
            raise untraceable(f"{op} was given arguments that cannot be fused", "pass only its operands")
        return combine(op, *operands)

    return function


_SPELLED_OUT: dict[str, Any] = {
    "positive": partial(combine, "positive"),
    "greater": lambda a, b: xp.less(b, a),
    "greater_equal": lambda a, b: xp.less_equal(b, a),
    "square": lambda x: xp.multiply(x, x),
    "reciprocal": lambda x: xp.divide(1, x),
    "imag": lambda x: full_like(x, 0),
    "zeros_like": lambda x, dtype=None, device=None: full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None, device=None: full_like(x, 1, dtype),
    "divmod": lambda a, b: (xp.floor_divide(a, b), xp.remainder(a, b)),
    "modf": lambda x: (xp.copysign(where(xp.isinf(x), 0, x - xp.trunc(x)), x), xp.trunc(x)),
    "shape": lambda x: lift(x).shape,
    "ndim": lambda x: lift(x).ndim,
    "size": lambda x, axis=None: lift(x).size if axis is None else lift(x).shape[axis],
    "result_type": lambda *args: np.result_type(*map(_for_promotion, args)),
    "iscomplexobj": lambda x: False,
    "fmax": lambda a, b: where(xp.isnan(a) | xp.less(a, b), b, a),
    "fmin": lambda a, b: where(xp.isnan(a) | xp.less(b, a), b, a),
    "fmod": lambda a, b: xp.copysign(xp.remainder(xp.abs(a), xp.abs(b)), a),
    "heaviside": lambda x, at_zero: where(xp.equal(x, 0), at_zero, xp.maximum(xp.sign(x), 0)),
    "logaddexp2": lambda a, b: xp.logaddexp(lift(a) * math.log(2), lift(b) * math.log(2)) / math.log(2),
    "isposinf": lambda x: xp.equal(x, math.inf),
    "isneginf": lambda x: xp.equal(x, -math.inf),
    "radians": lambda x: xp.multiply(x, math.pi / 180),
    "degrees": lambda x: xp.multiply(x, 180 / math.pi),
    "std": lambda *args, **keywords: xp.sqrt(var(*args, **keywords)),
    "bitwise_invert": partial(_bitwise, "logical_not"),
    **{f"bitwise_{name}": partial(_bitwise, f"logical_{name}") for name in ("and", "or", "xor")},
    **{op: partial(_reduce, op) for op in REDUCTIONS},
    **{name: getattr(np, name) for name in ("e", "pi", "inf", "nan", "finfo", "iinfo", "isdtype")},
    **{name: getattr(np, name, name) for name in types.BITS},
    "__array_api_version__": "2024.12",
}
_ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("real", "conj", "conjugate"), "positive"),
    **dict.fromkeys(("absolute", "fabs"), "abs"),
    **{"invert": "bitwise_invert", "amax": "max", "amin": "min", "fix": "trunc", "empty_like": "zeros_like"},
    **{"deg2rad": "radians", "rad2deg": "degrees"},
}
vars(xp).update({op: _elementwise(op) for op in ELEMENTWISE} | _SPELLED_OUT | vars(xp))
vars(xp).update({alias: getattr(xp, name) for alias, name in _ALIASES.items()})
