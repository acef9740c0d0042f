"""NumPy's reductions on traced values, in terms of the few that the IR has."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from actkit.ir import ops, types
from actkit.ir.node import OPS, Axes, Node, Op, walk
from actkit.ir.ops import ARG_REDUCTIONS, Reduction
from actkit.trace import promotion
from actkit.trace.context import current
from actkit.trace.errors import untraceable, wrong_arguments
from actkit.trace.tracer import Tracer, define, for_dtype, lift, xp


@define("_static_axis")
def static_axis(axis: Any) -> Any:
    """The value of an axis that is computed from number arguments. The trace is specialized on those numbers."""
    if isinstance(axis, tuple):
        return tuple(map(static_axis, axis))
    if isinstance(axis, Tracer) and axis.ndim == 1 and current().origin_of(axis.node) == "list":
        return current().specialize(axis.node, "value")
    exact = axis.integer() if isinstance(axis, Tracer) and axis.scalar else None
    if exact is None or any(node.op is ops.count for node in walk([exact.node])):
        return axis
    values: dict[Node, Any] = {}
    for node in walk([exact.node]):
        operands = [values[arg] for arg in node.args]
        if not operands:
            value = current().specialize(node, "value") if node.op is ops.number else node.value
        else:
            value = operands[0] if node.op in (ops.astype, ops.convert) else getattr(np, node.op.name)(*operands)
        values[node] = np.asarray(value).astype(node.type)
    return int(values[exact.node])


def axis_number(axis: Any, ndim: int) -> int:
    """Check an axis, and count it from 0."""
    axis = static_axis(axis)
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"axis is {axis!r}; pass an integer")
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range; the array has {ndim} dimensions")
    return int(axis) % ndim


def axis_numbers(axes: tuple[Any, ...], ndim: int) -> list[int]:
    numbers = sorted({axis_number(each, ndim) for each in axes})
    if len(numbers) < len(axes):
        raise ValueError(f"axis is {axes}; name each axis once")
    return numbers


def _graph_axes(x: Tracer, axis: Any) -> Axes:
    """Where the axes to reduce lie in the graph. As in NumPy, a 0-d array may be reduced along axis 0 or -1."""
    if (axis := static_axis(axis)) is None:
        return x.axes
    numbers = axis_numbers(axis, x.ndim) if isinstance(axis, tuple) else [axis_number(axis, x.ndim or 1)]
    return tuple(position for number, position in enumerate(x.axes) if number in numbers)


def _reduce(op: Op, x: Any, axis: Any = None, keepdims: Any = False) -> Tracer:
    value = xp.positive(x)
    return promotion.reduce(op, value, _graph_axes(value, axis), bool(keepdims))


@dataclass(eq=False)
class _Reducer:
    """The arguments of one of NumPy's reductions. Each public method computes that reduction."""

    x: Tracer
    axis: Any = None
    keepdims: bool = False
    initial: Any = None
    where: Any = True
    ddof: Any = 0
    correction: Any = 0
    skips_nan: bool = False

    def __post_init__(self) -> None:
        (x := self.x).require_whole()
        # The mask of the elements that count, or None if all do.
        self._mask = None if self.where is True else xp.broadcast_like(lift(self.where).astype(bool), x)
        if self.skips_nan and x.node.type.is_float and (x.exact is None or x.exact.overflowed):
            self._mask = ~xp.isnan(x) if self._mask is None else self._mask & ~xp.isnan(x)

    def _masked(self, values: Any, otherwise: Any) -> Any:
        return values if self._mask is None else xp.where(self._mask, values, otherwise)

    def _over(self, op: Op, values: Any, keepdims: bool = False) -> Tracer:
        return _reduce(op, values, self.axis, self.keepdims or keepdims)

    def _count(self, keepdims: bool = False) -> Any:
        return length(self.x, self.axis) if self._mask is None else self._over(ops.sum, self._mask, keepdims)

    def total(self, op: Reduction) -> Any:
        total = self._over(op, self._masked(self.x, int(op.identity)))
        if self.initial is None:
            return total
        started = promotion.combine(op.combine, total, self.initial)
        return started.but(integer_type=started.exact and total.integer_type)

    def extreme(self, op: Reduction) -> Any:
        x, initial = self.x, self.initial
        if initial is not None:
            if self.skips_nan and x.is_surely_float:  # the initial value is skipped too if it is NaN
                others, better = self._over(op, self._masked(x, op.identity)), xp.fmax if op is ops.max else xp.fmin
                return xp.where(self._count() > 0, better(others, initial), initial)
            extreme = promotion.combine(op.combine, self._over(op, self._masked(x, initial)), initial)
            # Only floats have an infinity to give for no elements. They thus need no length, which Dask may not know.
            return extreme if x.is_surely_float else xp.where(length(x, self.axis) == 0, initial, extreme)
        if self.where is not True:
            raise untraceable(f"{op}(where=...) may have no element to give", "pass initial= too")
        current().needing_elements.setdefault(length(x, self.axis).node, op.name)
        extreme = self._over(op, self._masked(x, op.identity))
        return extreme if self._mask is None else xp.where(self._over(ops.max, self._mask) > 0, extreme, math.nan)

    def mean(self, keepdims: bool = False) -> Any:
        return self._over(ops.sum, self._masked(self.x, 0), keepdims) / self._count(keepdims)

    def variance(self) -> Any:
        count = self._count() * 1.0  # as a float, so that `ddof` may be any number
        d = self._masked(self.x - self.mean(keepdims=True), 0)
        # The sum of d is the mean's rounding error, which matters beside a small spread.
        squares, drift = self._over(ops.sum, d * d), self._over(ops.sum, d)
        spread = xp.where(xp.isinf(squares), squares, xp.maximum(squares - drift * (drift / count), 0))
        dof = xp.maximum(count - self.ddof - self.correction, 0)
        return spread / (xp.where(dof == 0, math.nan, dof) if self.skips_nan else dof)

    def any(self) -> Any:
        return self._over(ops.max, self._masked(self.x.astype(bool), False)) > 0

    def arg_reduction(self, op: Op) -> Any:
        x, extreme = xp.positive(self.x), ARG_REDUCTIONS[op]
        if self._mask is not None:  # Where every element is NaN this gives 0 // 0, which has no value.
            is_extreme = replace(self, x=self.x == replace(self, keepdims=True).extreme(extreme))
            index = is_extreme.arg_reduction(ops.argmax)
            return (index // is_extreme.any()).but(integer_type=index.node.type)
        current().needing_elements.setdefault(length(x, self.axis).node, op.name)
        if (exact := x.integer()) and (exact.above or exact.overflowed):  # then the machine integers alone do not sort
            op, x = ops.argmax, (x == self._over(extreme, x, keepdims=True)) | xp.isnan(x)
        return self._over(op, x).astype(types.int64)


def _root(squares: Tracer) -> Any:
    """A deviation or a norm. Where it is 0 its gradient is 0, although that of the square root is infinite."""
    root = xp.sqrt(squares)
    return xp.with_differential(root, lambda d: xp.where(root == 0, 0, d / (root + root)), squares)


@define()
def length(x: Any, axis: Any) -> Tracer:
    """For built-ins: how many terms a reduction over `axis` has."""
    return lift(x).size_along(_graph_axes(lift(x), axis))


@define()
def dropping(x: Any, axis: Any) -> Tracer:
    """For built-ins: drop the axes that a reduction over `axis` has kept."""
    return promotion.dropping(lift(x), _graph_axes(lift(x), axis))


@define()
def ptp(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp.max(x, axis, keepdims=keepdims) - xp.min(x, axis, keepdims=keepdims)


@define()
def count_nonzero(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp.sum(xp.astype(x, bool), axis, keepdims=keepdims).astype(types.int64)


@define()
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    ord, size = static_axis(ord), xp.abs(lift(x) * 1.0)
    if isinstance(ord, Tracer) or ord not in (1, 2, math.inf):
        raise untraceable("this norm cannot be fused", "write ord as 1, 2 or np.inf, or write (abs(x)**p).sum()**(1/p)")
    if ord == math.inf:
        return xp.max(size, axis, keepdims=keepdims, initial=0.0)
    return xp.sum(size, axis, keepdims=keepdims) if ord == 1 else _root(xp.sum(size * size, axis, keepdims=keepdims))


@define()
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_matrix = len(_graph_axes(lift(x), axis)) > 1
    if is_matrix and ord not in (None, "fro"):
        raise untraceable("a matrix norm cannot be fused", "name one axis, or compute it outside the kernel")
    return vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None or is_matrix else ord)


def _define(name: str, compute: Callable[[_Reducer], Any], parameters: str, nan_form: str = "") -> None:
    """`parameters` follow the array, in NumPy's order. `nan_form` is the name of the form that skips NaN."""
    names = parameters.split()

    def function(skips_nan: bool, x: Any, /, *args: Any, **keywords: Any) -> Any:
        given = dict(zip(names, args)) | keywords
        if len(given) < len(args) + len(keywords) or given.keys() - names or given.pop("out", None) is not None:
            raise wrong_arguments(name)
        dtype = given.pop("dtype", None)
        result = compute(_Reducer(for_dtype(lift(x), dtype, is_summed=name != "prod"), skips_nan=skips_nan, **given))
        return result if dtype is None else result.astype(dtype)

    vars(xp).update({name: partial(function, False), nan_form or f"nan{name}": partial(function, True)})


for _op in (ops.sum, ops.prod):
    _define(_op.name, partial(_Reducer.total, op=_op), "axis dtype out keepdims initial where")
for _op in (ops.min, ops.max):
    _define(_op.name, partial(_Reducer.extreme, op=_op), "axis out keepdims initial where")
    _define(f"arg{_op}", partial(_Reducer.arg_reduction, op=OPS[f"arg{_op}"]), "axis out keepdims", f"_nanarg{_op}")
_define("mean", _Reducer.mean, "axis dtype out keepdims where")
_define("var", _Reducer.variance, "axis dtype out ddof keepdims where correction")
_define("std", lambda call: _root(call.variance()), "axis dtype out ddof keepdims where correction")
_define("any", _Reducer.any, "axis out keepdims where", "_nanany")
vars(xp).update(
    {op.name: partial(_reduce, op) for op in (ops.sum_of_squares, ops.max_of_numbers)},
    all=lambda x, *args, **keywords: ~xp.any(xp.logical_not(x), *args, **keywords),
    linalg=SimpleNamespace(norm=norm, vector_norm=vector_norm),
)
