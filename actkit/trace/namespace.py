"""The functions of `xp`, the array namespace of traced values. It answers to the standard's names and to NumPy's."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from actkit.ir import ops, types
from actkit.ir.node import Op, Precision, make, walk
from actkit.ir.ops import ELEMENTWISE, REDUCTIONS
from actkit.ir.types import DType
from actkit.trace import indexing, promotion
from actkit.trace.axes import aligned
from actkit.trace.complex_arrays import ComplexTracer
from actkit.trace.context import current
from actkit.trace.errors import untraceable
from actkit.trace.promotion import combine
from actkit.trace.reductions import axis_number, axis_numbers, static_axis
from actkit.trace.tracer import NUMBERS, Tracer, define, float_type, lift, xp

__all__ = ["xp"]


@define()
def where(condition: Any, a: Any = None, b: Any = None) -> Any:
    if a is None or b is None:
        raise untraceable("np.where(condition) gives indices", "write np.where(condition, a, b)")
    condition, a, b = lift(condition), lift(a), lift(b)
    if condition.node.op is ops.constant:
        a, unused = (a, b) if condition.node.value else (b, a)
        if not unused.scalar:  # it still shapes the result
            return where(xp.isnan(unused), a, a)
        condition, b = True, unused
    if a.node.type == b.node.type == types.bool_:
        return combine(ops.logical_or, xp.logical_and(condition, a), xp.logical_and(xp.logical_not(condition), b))
    return combine(ops.where, condition, a, b)


@define()
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = where(condition, choice, default)
    return default


@define()
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    close = (xp.abs(xp.subtract(a, b)) <= atol + rtol * xp.abs(b)) & xp.isfinite(b) | xp.equal(a, b)
    return close | xp.isnan(a) & xp.isnan(b) if equal_nan else close


@define()
def clip(x: Any, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    x = xp.positive(x) if low is None else xp.maximum(x, low)
    return x if high is None else xp.minimum(x, high)


@define()
def _clip_ignoring_nan(x: Any, min: Any = None, max: Any = None) -> Any:
    """A bound that is NaN does not bind, and the lower bound is tested first, as in Polars."""
    below_max = xp.positive(x) if max is None else where(x > max, max, x)
    return below_max if min is None else where(x < min, min, below_max)


@define()
def _clip_as_pandas(x: Any, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Any:
    """Two numbers may come in either order. Of two arrays that cross, the upper bound wins."""
    low, high = a_min if min is None else min, a_max if max is None else max
    if low is not None and high is not None and lift(low).scalar and lift(high).scalar:
        is_crossed = xp.less(high, low)
        low, high = where(is_crossed, high, low), where(is_crossed, low, high)
    return _clip_ignoring_nan(_clip_ignoring_nan(x, min=low), max=high)


@define()
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = lift(x)
    if not x.scalar and (exact := x.integer()) and exact.overflowed is None:
        return +x if copy else x
    largest = types.largest_in_all([*current().stored, x.node.type if x.typed else None])
    y = where(x == math.inf, largest if posinf is None else posinf, x)
    y = where(x == -math.inf, -largest if neginf is None else neginf, y)
    y = where(xp.isnan(x), nan, y)
    return y if copy else x.become(y)


@define("abs")
def _abs(x: Any) -> Any:
    return xp.hypot(x.real, x.imag) if iscomplexobj(x) else combine(ops.abs, x)


@define()
def real(x: Any) -> Any:
    return indexing.view(lift(x).real)


@define()
def imag(x: Any) -> Any:
    return indexing.view(x.imag) if iscomplexobj(x) else full_like(x, 0)


@define()
def angle(z: Any, deg: bool = False) -> Any:
    radians = xp.atan2(imag(z), real(z))
    return xp.degrees(radians) if deg else radians


@define()
def iscomplexobj(x: Any) -> bool:
    return type(x) is ComplexTracer


@define()
def square(x: Any) -> Any:
    """That of a magnitude, as in a power spectrum, needs no root. Its terms leave the range only where it does."""
    x = lift(x)
    if x.node.op is not ops.hypot or x.typed:
        return x * x
    a, b = (x.like(leg, x.data_width) for leg in x.node.args)
    return where(xp.isinf(a) | xp.isinf(b), math.inf, xp.fma(a, a, b * b))


@define("pow", "float_power")
def _pow(x: Any, y: Any) -> Any:
    x, y = lift(x), lift(y)
    match y.node.value if y.node.op is ops.constant else None:
        case 1:
            return +x
        case 2:
            return square(x)
        case 3:
            return x * x * x
        case -1:
            return 1 / x
        case 0.5:
            return where(x == -math.inf, math.inf, abs(xp.sqrt(x)))
    return combine(ops.pow, x, y)


@define()
def power(x: Any, y: Any) -> Any:
    """NumPy's, and `**`: it takes a square root for an exponent of one half, so that -0 and -inf differ from `pow`."""
    return xp.sqrt(x) if isinstance(y, NUMBERS) and y == 0.5 else _pow(x, y)


@define("round", "around", "rint")
def _round(x: Any, decimals: int = 0) -> Any:
    if operator.index(decimals) >= 0 and not lift(x).scalar and lift(x).integer():
        return xp.positive(x)
    scale = 10.0 ** abs(operator.index(decimals))
    return combine(ops.round, x * scale) / scale if decimals >= 0 else combine(ops.round, x / scale) * scale


@define()
def astype(x: Any, dtype: Any, copy: bool = True, **_: Any) -> Tracer:
    if (type := types.name_of(dtype)) not in types.BY_NAME:
        raise untraceable(f"a kernel cannot convert to {type}", "use a float, integer or bool type")
    x = lift(x)
    result = promotion.convert(x, types.BY_NAME[type])
    is_view = not copy and type == types.name_of(x.dtype) and (x.typed or x.exact is None)
    return indexing.view(x, value=result) if is_view else result


@define()
def asarray(x: Any, dtype: Any = None, copy: bool | None = None, **_: Any) -> Any:
    if dtype is not None:
        return astype(x, dtype, bool(copy))
    return lift(x).but() if copy else indexing.view(lift(x))


@define()
def broadcast_like(value: Any, x: Any) -> Any:
    # A selection between equal values is recorded as `ops.broadcast`.
    value = lift(value)
    result = where(xp.isnan(x), value, value)
    return astype(result, value.node.type) if value.typed else result


@define()
def full_like(x: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Any:
    x, fill = lift(x), lift(fill_value)
    if dtype is None and (x.typed or x.node.type == types.bool_):
        dtype = x.node.type
    if dtype is not None:
        return broadcast_like(astype(fill, dtype), x)
    if x.is_surely_float:
        width = max(x.data_width, fill.data_width)
        fill = fill.like(fill.as_number(float_type(width, fill.scalar)), width)
    return broadcast_like(xp.positive(fill), x).but(promoted=x.promoted)


@define()
def bitwise_invert(x: Any) -> Tracer:
    if lift(x).node.type != types.bool_:
        raise untraceable("`~` takes bools only", "compare first, as in ~(mask != 0), or flip bits with x ^ 0xFF")
    return combine(ops.logical_not, x)


@define()
def fmod(a: Any, b: Any) -> Any:
    rest = xp.remainder(xp.abs(a), xp.abs(b))
    return where(xp.less(a, 0), -rest, rest) if rest.exact else xp.copysign(rest, a)


@define()
def expand_dims(x: Any, axis: Any = 0) -> Tracer:
    x, axis = lift(x), static_axis(axis)
    x.require_whole()
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    return indexing.view(x, axis_numbers(axes, x.ndim + len(axes)))


@define()
def fast_path(ok: Any, fast: Any, general: Any) -> Any:
    """For built-ins: see the operation of this name."""
    result = combine(ops.fast_path, ok, fast, general)
    per_element = walk([result.node], args=lambda node: () if node.op in (*REDUCTIONS, ops.count) else node.args)
    return general if any(node.op is ops.argument and node.view.axes for node in per_element) else result


@define()
def with_differential(value: Tracer, differential: Callable[..., Any], *operands: Any) -> Tracer:
    """For built-ins: `value`, whose change is `differential(*changes)` when the operands change a little.

    That function must be linear. It is traced now, but is computed only as a part of a gradient.
    """
    if not value.is_surely_float:  # an operation on integers alone has no gradient
        return value
    active, floats = current(), [lift(operand) * 1.0 for operand in operands]
    operations = active.operations
    change = differential(*(x.like(make(ops.tangent, x.node.type, x.node), x.data_width) for x in floats))
    active.operations = operations - len(floats)  # the limit is on what a call computes
    value, change = aligned([value, change])
    return value.but(node=make(ops.with_differential, value.node.type, value.node, change.node))


@define()
def softmax_exp(x: Any) -> Tracer:
    """For built-ins: exp(x) for an x that is not positive, with the precision of `Precision.SOFTMAX`."""
    y = combine(ops.exp, x)
    is_marked = y.node.op is ops.exp and y.node.type == types.float32
    return y.but(node=ops.exp(*y.node.args, attr=Precision.SOFTMAX)) if is_marked else y


@define()
def compute_type(x: Any) -> DType:
    """For built-ins: the float type that an operation on x is computed in."""
    return lift(x).as_number().type


@define()
def is_reduced_precision() -> bool:
    """For built-ins: whether this is a call of one on 16-bit floats, whose results are rounded to 16 bits again."""
    return current().types.reduced_precision


@define()
def requested_type() -> DType | None:
    """For built-ins: the type of the call's `dtype=`, or else of its `out`."""
    return current().requested


@define()
def along(parameter: Any, x: Any, axis: Any) -> Tracer:
    """Lay a 1-D parameter along an axis of x. Any other is left to broadcast."""
    value = lift(parameter)
    if value.ndim != 1:
        return value
    ndim = lift(x).ndim
    return indexing.with_new_axes(value, ndim - 1 - axis_number(axis, ndim))


def _for_promotion(value: Any) -> Any:
    if not isinstance(value, Tracer) or not value.is_number:
        return (value.plain_type() or value.dtype) if isinstance(value, Tracer) else value
    return kind if issubclass(kind := value.true_class(), np.generic) else 0 if issubclass(kind, int) else 0.0


def _elementwise(op: Op) -> Callable[..., Tracer]:
    def function(*operands: Any, **keywords: Any) -> Tracer:
        if keywords or len(operands) != len(op.takes):
            raise untraceable(f"{op} was given arguments that cannot be fused", "pass only its operands")
        return combine(op, *operands)

    return function


_SPELLED_OUT: dict[str, Any] = {
    "greater": lambda a, b: xp.less(b, a),
    "greater_equal": lambda a, b: xp.less_equal(b, a),
    "reciprocal": lambda x: xp.divide(1, x),
    "zeros_like": lambda x, dtype=None, device=None: full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None, device=None: full_like(x, 1, dtype),
    "divmod": lambda a, b: (xp.floor_divide(a, b), xp.remainder(a, b)),
    "modf": lambda x: (xp.copysign(where(xp.isinf(x), 0, x - xp.trunc(x)), x), xp.trunc(x)),
    "shape": lambda x: lift(x).shape,
    "ndim": lambda x: lift(x).ndim,
    "size": lambda x, axis=None: lift(x).size if axis is None else lift(x).shape[axis],
    "result_type": lambda *args: np.result_type(*map(_for_promotion, args)),
    "fmax": lambda a, b: where(xp.isnan(a) | xp.less(a, b), b, a),
    "fmin": lambda a, b: where(xp.isnan(a) | xp.less(b, a), b, a),
    "heaviside": lambda x, at_zero: where(xp.equal(x, 0), at_zero, xp.maximum(xp.sign(x), 0)),
    "logaddexp2": lambda a, b: xp.logaddexp(lift(a) * math.log(2), lift(b) * math.log(2)) / math.log(2),
    "isposinf": lambda x: xp.equal(x, math.inf),
    "isneginf": lambda x: xp.equal(x, -math.inf),
    "radians": lambda x: xp.multiply(x, math.pi / 180),
    "degrees": lambda x: xp.multiply(x, 180 / math.pi),
    "copy": lambda x, dtype=None, **_: asarray(x, dtype, copy=True),
    "_get_item": indexing.get_item,
    "_set_item": indexing.set_item,
    **{op.name: partial(promotion.bitwise, op) for op in ops.TRACED if op.name.startswith("bitwise_")},
    **{name: getattr(np, name) for name in ("e", "pi", "newaxis", "inf", "nan", "finfo", "iinfo", "isdtype")},
    **{name: getattr(np, name, name) for name in types.BY_NAME},
    "__array_api_version__": "2024.12",
}
_ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("conj", "conjugate"), "positive"),
    **dict.fromkeys(("absolute", "fabs"), "abs"),
    **{"invert": "bitwise_invert", "amax": "max", "amin": "min", "fix": "trunc", "empty_like": "zeros_like"},
    **{"deg2rad": "radians", "rad2deg": "degrees"},
    **{f"{side}_shift": f"bitwise_{side}_shift" for side in ("left", "right")},
}
vars(xp).update({name: _elementwise(op) for name, op in ELEMENTWISE.items()} | _SPELLED_OUT | vars(xp))
vars(xp).update({alias: getattr(xp, name) for alias, name in _ALIASES.items()})
