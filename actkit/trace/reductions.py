"""NumPy's reductions on traced values, in terms of the few that a graph has."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from actkit.backends.array_api.evaluate import evaluate
from actkit.ir import ops, types
from actkit.ir.node import Axes, Op, constant, walk
from actkit.ir.ops import ARG_REDUCTIONS, REDUCTIONS
from actkit.ir.program import Program
from actkit.ir.rewrite import substitute
from actkit.trace import promotion
from actkit.trace.context import current
from actkit.trace.errors import unknown_function, untraceable
from actkit.trace.tracer import Tracer, define, lift, xp


def static_axis(axis: Any) -> Any:
    """The value of an axis that was passed as a number or a tuple. The trace then serves only that value."""
    if isinstance(axis, tuple):
        return tuple(map(static_axis, axis))
    if isinstance(axis, Tracer) and axis.ndim == 1 and current().origin_of(axis.node) == "list":
        return current().specialize(axis.node, "value")
    exact = axis.integer() if isinstance(axis, Tracer) and axis.scalar else None
    if exact is None or any(node.op is ops.count for node in walk([exact.node])):
        return axis
    numbers = [node for node in walk([exact.node]) if node.op is ops.number]
    known = {node: constant(current().specialize(node, "value"), node.type) for node in numbers}
    return int(evaluate(Program.of(substitute([exact.node], known)), np, [])[0])


def axis_number(axis: Any, ndim: int) -> int:
    """From 0 up."""
    axis = static_axis(axis)
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"axis is {axis!r}; pass an integer")
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range; the array has {ndim} dimensions")
    return int(axis) % ndim


def _positions(x: Tracer, axis: Any) -> Axes:
    """Those of the axes to reduce. As in NumPy, a 0-d array may be reduced along axis 0 or -1."""
    axis = static_axis(axis)
    if axis is None:
        return x.axes
    numbers = (
        [axis_number(each, x.ndim) for each in axis] if isinstance(axis, tuple) else [axis_number(axis, x.ndim or 1)]
    )
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"axis is {axis}; name each axis once")
    return tuple(position for number, position in enumerate(x.axes) if number in numbers)


def _terms(x: Any, dtype: Any = None, where: Any = True, skip_nan: bool = False) -> tuple[Tracer, Tracer | None]:
    """A reduction's operand, and which of its elements count, if not all do."""
    value = lift(x)
    value.require_whole()
    value = value.astype(dtype) if dtype is not None and types.name_of(dtype) == types.float64 else value
    counted = None if where is True else xp.broadcast_like(lift(where).astype(bool), value)
    if skip_nan and value.node.type.is_float and (value.exact is None or value.exact.overflowed):
        counted = ~xp.isnan(value) if counted is None else counted & ~xp.isnan(value)
    return value, counted


def _reduce(op: Op, x: Any, axis: Any = None, keepdims: Any = False) -> Tracer:
    value = xp.positive(x)
    return promotion.reduce(op, value, _positions(value, axis), bool(keepdims))


def _count(x: Tracer, counted: Tracer | None, axis: Any, keepdims: bool) -> Any:
    return length(x, axis) if counted is None else _reduce(ops.sum, counted, axis, keepdims)


def _only(counted: Tracer | None, x: Any, otherwise: Any) -> Any:
    return x if counted is None else xp.where(counted, x, otherwise)


def _no_out(name: object, out: Any) -> None:
    if out is not None:
        raise unknown_function(f"{name} with a positional out")


def _total(
    op: Op,
    x: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
    *,
    skip_nan: bool = False,
) -> Any:
    """A sum or a product."""
    _no_out(op, out)
    x, counted = _terms(x, dtype, where, skip_nan)
    total = _reduce(op, _only(counted, x, int(REDUCTIONS[op].identity)), axis, keepdims)
    if initial is not None:
        started = getattr(xp, REDUCTIONS[op].combine.name)(total, initial)
        total = started.but(integer_type=started.exact and total.integer_type)
    return xp.asarray(total, dtype)


def _extreme(
    op: Op,
    x: Any,
    axis: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
    *,
    skip_nan: bool = False,
) -> Any:
    _no_out(op, out)
    if where is not True and initial is None:
        raise untraceable(f"{op}(where=...) may have no element to give", "pass initial= too")
    x, counted = _terms(x, None, where, skip_nan)
    if initial is not None:
        extreme = getattr(xp, REDUCTIONS[op].combine.name)(
            _reduce(op, _only(counted, x, initial), axis, keepdims), initial
        )
        # Only floats have an infinity to give for no elements. They thus need no length, which Dask may not know.
        return extreme if x.is_surely_float else xp.where(length(x, axis) == 0, initial, extreme)
    current().require_elements(op, length(x, axis).node)
    extreme = _reduce(op, _only(counted, x, REDUCTIONS[op].identity), axis, keepdims)
    return extreme if counted is None else xp.where(_any(counted, axis, keepdims=keepdims), extreme, math.nan)


def _mean(
    x: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
    skip_nan: bool = False,
) -> Any:
    _no_out("mean", out)
    x, counted = _terms(x, dtype, where, skip_nan)
    return xp.asarray(
        _reduce(ops.sum, _only(counted, x, 0), axis, keepdims) / _count(x, counted, axis, keepdims), dtype
    )


def _variance(
    x: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: Any = 0,
    skip_nan: bool = False,
) -> Any:
    _no_out("var", out)
    x, counted = _terms(x, dtype, where, skip_nan)
    count = _count(x, counted, axis, keepdims) * 1.0  # as a float, so that `ddof` may be any number
    d = _only(counted, x - _reduce(ops.sum, _only(counted, x, 0), axis, True) / _count(x, counted, axis, True), 0)
    # The sum of d is the mean's rounding error, which matters beside a small spread.
    squares, drift = _reduce(ops.sum, d * d, axis, keepdims), _reduce(ops.sum, d, axis, keepdims)
    spread = xp.where(xp.isinf(squares), squares, xp.maximum(squares - drift * (drift / count), 0))
    freedom = xp.maximum(count - ddof - correction, 0)
    return xp.asarray(spread / (xp.where(freedom == 0, math.nan, freedom) if skip_nan else freedom), dtype)


def _root(squares: Tracer) -> Any:
    """A deviation or a norm. Where it is 0 its gradient is 0, although that of the square root is infinite."""
    root = xp.sqrt(squares)
    return xp.with_differential(root, lambda d: xp.where(root == 0, 0, d / (root + root)), squares)


def _deviation(x: Any, axis: Any = None, dtype: Any = None, *args: Any, **keywords: Any) -> Any:
    return xp.asarray(_root(_variance(_terms(x, dtype)[0], axis, None, *args, **keywords)), dtype)


@define()
def length(x: Any, axis: Any) -> Tracer:
    """For built-ins: how many terms a reduction over `axis` has."""
    return lift(x).count(_positions(lift(x), axis))


@define()
def dropping(x: Any, axis: Any) -> Tracer:
    """For built-ins: a reduction that has kept these axes, without them."""
    return promotion.dropping(lift(x), _positions(lift(x), axis))


@define()
def ptp(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp.max(x, axis, keepdims=keepdims) - xp.min(x, axis, keepdims=keepdims)


@define()
def count_nonzero(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _reduce(ops.sum, _terms(x)[0].astype(bool), axis, keepdims).astype(types.int64)


@define("any")
def _any(x: Any, axis: Any = None, out: None = None, keepdims: bool = False, *, where: Any = True) -> Any:
    _no_out("any", out)
    x, counted = _terms(x, None, where)
    return _reduce(ops.max, _only(counted, x.astype(bool), False), axis, keepdims) > 0


@define("all")
def _all(x: Any, *args: Any, **keywords: Any) -> Any:
    return ~_any(xp.logical_not(x), *args, **keywords)


def _arg_reduction(op: Op, x: Any, axis: Any = None, out: None = None, *, keepdims: bool = False) -> Any:
    _no_out(op, out)
    x, axis = xp.positive(_terms(x)[0]), static_axis(axis)
    current().require_elements(op, length(x, axis).node)
    if (exact := x.integer()) and (exact.above or exact.overflowed):  # then the words alone do not sort
        is_extreme = x == _reduce(ARG_REDUCTIONS[op], x, axis, True)
        op, x = ops.argmax, is_extreme | xp.isnan(x)
    return _reduce(op, x, axis, keepdims).astype(types.int64)


def _arg_reduction_of_numbers(op: Op, x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """As in pandas and xarray, it skips NaN. Where there is nothing else it is 0 // 0, which has no value."""
    if _terms(x, skip_nan=True)[1] is None:
        return _arg_reduction(ops.argmax if op is ops.max else ops.argmin, x, axis, keepdims=keepdims)
    is_extreme = x == _extreme(op, x, axis, keepdims=True, skip_nan=True)
    position = _arg_reduction(ops.argmax, is_extreme, axis, keepdims=keepdims)
    return (position // _any(is_extreme, axis, keepdims=keepdims)).but(integer_type=position.node.type)


@define()
def _any_of_numbers(x: Any, *args: Any, **keywords: Any) -> Any:
    return _any(x.astype(bool) & ~xp.isnan(x), *args, **keywords)


@define()
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    ord, size = static_axis(ord), xp.abs(_terms(x)[0] * 1.0)
    if isinstance(ord, Tracer) or ord not in (1, 2, math.inf):
        raise untraceable("this norm cannot be fused", "write ord as 1, 2 or np.inf, or write (abs(x)**p).sum()**(1/p)")
    if ord == math.inf:
        return xp.max(size, axis, keepdims=keepdims, initial=0.0)
    return _reduce(ops.sum, size, axis, keepdims) if ord == 1 else _root(_reduce(ops.sum, size * size, axis, keepdims))


@define()
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_matrix = len(_positions(lift(x), axis)) > 1
    if is_matrix and ord not in (None, "fro"):
        raise untraceable("a matrix norm cannot be fused", "name one axis, or compute it outside the kernel")
    return vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None or is_matrix else ord)


_WITH_NAN_FORMS: dict[str, Callable[..., Any]] = {
    **{op.name: partial(_total, op) for op in (ops.sum, ops.prod)},
    **{op.name: partial(_extreme, op) for op in (ops.min, ops.max)},
    **{"mean": _mean, "var": _variance, "std": _deviation},
}
vars(xp).update(
    _WITH_NAN_FORMS,
    **{f"nan{name}": partial(function, skip_nan=True) for name, function in _WITH_NAN_FORMS.items()},
    **{op.name: partial(_arg_reduction, op) for op in ARG_REDUCTIONS},
    **{f"_arg{op}_of_numbers": partial(_arg_reduction_of_numbers, op) for op in (ops.min, ops.max)},
    **{op.name: partial(_reduce, op) for op in (ops.sum_of_squares, ops.max_of_numbers)},
    linalg=SimpleNamespace(norm=norm, vector_norm=vector_norm),
)
