"""Indexing in a formula: `y[mask] = f(x[mask])`, which is `y = where(mask, f(x), y)`, and views with new axes."""

import weakref
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from actkit.ir import ops, types
from actkit.trace import array_classes
from actkit.trace.axes import aligned, with_new_axis
from actkit.trace.complex_arrays import ComplexTracer
from actkit.trace.errors import untraceable, users_line
from actkit.trace.promotion import combine, convert, dropping
from actkit.trace.tracer import Selection, Tracer, lift, xp


def get_item(x: Tracer, index: Any) -> Tracer:
    if (expanded := _expanded(x, index)) is not None:
        return expanded
    if (mask := _mask(x, index)) is None:
        x.refuse_pair()
        remedy = "slice or reshape before the call, or select with np.where(condition, a, b)"
        raise untraceable("this indexing cannot be fused", remedy)
    x, mask = aligned([x, mask])
    return x.but(selection=Selection(mask.node, users_line(), len(lift(index).axes) - 1))


def set_item(x: Tracer, index: Any, value: Any) -> None:
    new, mask = lift(value), _mask(x, index)
    new = convert(new, types.bool_) if x.node.type == types.bool_ else new
    if mask is not None:
        _, mask, new = aligned([x, mask, new])
    if index is Ellipsis or (isinstance(index, slice) and index == slice(None) and x.ndim):
        x.become(new)
    elif mask is not None and (not new.ndim or (new.selection and new.selection.mask is mask.node)):
        merged = xp.where(mask, new.but(selection=None), x.but(selection=None))
        x.become(merged.but(selection=x.selection))
    else:
        raise untraceable("this assignment to an index cannot be fused", "write x = np.where(condition, value, x)")


def _mask(x: Tracer, index: Any) -> Tracer | None:
    """The elements of x's whole array that a bool index selects, laid out to broadcast. None for any other index."""
    if not isinstance(index, Tracer | np.ndarray) or (mask := lift(index)).node.type != types.bool_:
        return None
    if not 0 < len(mask.axes) <= len(x.axes) or (mask.selection or [None])[0] is not (x.selection or [None])[0]:
        return None
    mask = with_new_axes(mask.but(selection=None), len(x.axes) - len(mask.axes))  # a mask of fewer axes takes the first
    selected = x.selection and Tracer(x.selection.mask, x.axes, graph_ndim=x.graph_ndim)
    return mask if selected is None else combine(ops.logical_and, mask, selected)


def with_new_axes(x: Tracer, count: int) -> Tracer:
    """x[..., None], that many times."""
    return reduce(with_new_axis, range(x.ndim, x.ndim + count), x)


def view(base: Tracer, new_axes: Sequence[int] = (), value: Tracer | None = None) -> Tracer:
    """`base`, or its equal `value`, with new axes that get these numbers. Assigning to one changes the other."""
    if type(base) is ComplexTracer:
        return ComplexTracer(base.name, *(view(part, new_axes) for part in base.parts))
    expanded = partial(reduce, with_new_axis, new_axes)
    result: Tracer = expanded(base.but() if value is None else value)
    if not base.is_immutable and not (new_axes and array_classes.rebinds(base.array_class)):
        base.aliases += ((weakref.ref(result), expanded),)
        result.aliases = ((lambda: base, lambda x: dropping(x, tuple(x.axes[at] for at in new_axes))),)
    return result


def _expanded(x: Tracer, index: Any) -> Tracer | None:
    """x[index], if the index only keeps axes and adds new ones."""
    items = index if isinstance(index, tuple) else (index,)
    kept = sum(isinstance(item, slice) and item.start is item.stop is item.step is None for item in items)
    new, ellipses = sum(item is None for item in items), sum(item is Ellipsis for item in items)
    if kept + new + ellipses < len(items) or x.selection:
        return None
    if kept > x.ndim or ellipses > 1:
        raise IndexError(f"too many indices for an array of {x.ndim} dimensions{users_line()}")
    axes = [axis for item in items for axis in ([item] * (x.ndim - kept) if item is Ellipsis else [item])]
    return view(x, [at for at, axis in enumerate(axes) if axis is None]) if new else x
