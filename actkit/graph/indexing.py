"""Indexing in a formula: `y[mask] = f(x[mask])`, which is `y = where(mask, f(x), y)`, and new axes."""

from typing import Any

import numpy as np

from actkit.graph.errors import untraceable, users_line
from actkit.graph.node import make, rewrite, walk
from actkit.graph.operations import REDUCTIONS
from actkit.graph.steps import combine, convert
from actkit.graph.tracer import Selection, Tracer, lift, xp


def get_item(x: Tracer, index: Any) -> Tracer:
    if (mask := _mask(x, index)) is None:
        remedy = "slice or reshape before the call, or select with np.where(condition, a, b)"
        raise untraceable("this indexing cannot be fused", remedy)
    return x.but(selection=Selection(mask.node, users_line()))


def set_item(x: Tracer, index: Any, value: Any) -> None:
    new, mask = lift(value), _mask(x, index)
    new = convert(new, "bool") if x.node.type == "bool" else new
    if index is Ellipsis or (isinstance(index, slice) and index == slice(None) and x.ndim):
        x.become(new)
    elif mask is not None and (not new.ndim or (new.selection and new.selection.mask is mask.node)):
        merged = xp.where(mask, new.but(selection=None), x.but(selection=None))
        x.become(merged.but(selection=x.selection))
    else:
        raise untraceable("this assignment to an index cannot be fused", "write x = np.where(condition, value, x)")


def _mask(x: Tracer, index: Any) -> Tracer | None:
    """The elements of x's whole array that a bool index selects, laid out to broadcast. None for any other index."""
    if not isinstance(index, Tracer | np.ndarray) or (mask := lift(index)).node.type != "bool":
        return None
    if not 0 < mask.ndim <= x.ndim or (mask.selection or [None])[0] is not (x.selection or [None])[0]:
        return None
    mask = with_new_axes(mask.but(selection=None), x.ndim - mask.ndim)  # a mask of fewer axes takes the first
    return combine("logical_and", mask, Tracer(x.selection.mask, x.ndim)) if x.selection else mask


def with_new_axes(x: Tracer, count: int) -> Tracer:
    """x[..., None], that many times. The inputs beneath x get the axes instead, as views."""
    below = walk(x.nodes)
    if count and any(node.op in (*REDUCTIONS, "count") for node in below):
        raise untraceable("a reduced value cannot be laid along an axis", "compute it outside the kernel")
    moved = {n: make("input", n.type, attr=(n.attr[0], n.attr[1] + count)) for n in below if n.op == "input"}
    exact = x.exact and x.exact.mapped(lambda node: rewrite([node], moved)[0])
    return x.but(node=rewrite([x.node], moved)[0], ndim=x.ndim + count, exact=exact)
