"""Differentiate a formula while it is being traced. This is the body of the kernel that `actkit.vjp` makes."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from actkit.autodiff.reverse import Differentiator, Seed, shaping_args
from actkit.ir import ops, types
from actkit.ir.node import Node, View, make, walk
from actkit.ir.ops import REDUCTIONS
from actkit.ir.rewrite import substitute
from actkit.ir.types import DType
from actkit.trace.axes import aligned, moved
from actkit.trace.context import Width, current
from actkit.trace.namespace import xp
from actkit.trace.trace import result_layouts, results_of
from actkit.trace.tracer import Tracer, lift


def gradients(
    function: Callable[[list[Any]], Any],
    values: Sequence[Any],
    operands: Sequence[int],
    wanted: Mapping[int, str],
    cotangent: Any,
) -> dict[int, Tracer]:
    """`function` takes the values as a list. `operands` and `wanted` are places in it, the latter with their names."""
    active = current()
    reverse = Differentiator(active.long_axes, active.types.widest_float)
    own_types = {at: _float_type(name, values[at]) for at, name in wanted.items()}
    variables = {at: _variable(at, values, reverse) for at in wanted}
    given = [variables.get(at, value) for at, value in enumerate(values)]

    outer, active.requested = active.requested, None  # `dtype=` and `out=` are the gradient's, not the formula's
    returned = function([value.but() if isinstance(value, Tracer) else value for value in given])
    active.requested = outer
    results = results_of(returned)
    domain = _domain(results, [given[at].real for at in operands if isinstance(given[at], Tracer)])
    results = results if domain is None or isinstance(returned, tuple) else [domain]
    seeds = [_seed(result, each, reverse) for result, each in zip(results, _cotangents(cotangent, returned))]
    active.matched += [seed.like for seed in seeds if seed] + [result.node for result in results]

    # An argument is a separate input for each way in which it is laid out.
    nodes = walk(seed.result for seed in seeds if seed)
    views = {at: [node for node in nodes if _is_view(node, variable.node)] for at, variable in variables.items()}
    found = reverse.gradients([*filter(None, seeds)], {node for each in views.values() for node in each})
    unreduced = [] if domain is None else walk([domain.node], args=_unreduced_args)
    made = {}
    for at, variable in variables.items():
        parts = [_laid_out_as(reverse.broadcast_like(found[node], node), node) for node in views[at] if node in found]
        total = reduce(xp.add, parts or [_laid_out_as(reverse.broadcast_like(None, variable.node), variable.node)])
        fills_domain = (
            domain is not None
            and variable.node in unreduced
            and total.axes == domain.axes
            and reverse.long_axes(variable.node) == reverse.long_axes(domain.node)
        )
        made[at] = (total if outer else total.astype(own_types[at])).but(reduced=not fills_domain)
    return _with_arguments_restored(made, [(variables[at].node, values[at]) for at in variables])


def _float_type(name: str, value: Any) -> DType:
    active = current()
    if not isinstance(value, Tracer):
        raise TypeError(f"{name} is {value!r}, which has no gradient; pass a float or an array of floats")
    if value.node.op is ops.number:
        kind = active.specialize(value.node, "class")
        type = np.dtype(kind if issubclass(kind, np.generic) else int if issubclass(kind, int) else float).name
    elif not value.node.type.is_float:
        type = value.node.type
    else:
        type = types.int64 if value.exact else types.name_of(value.dtype)
    if not types.BY_NAME[type].is_float:
        raise TypeError(f"{name} is {type}, which has no gradient; convert it to a float type")
    return active.types.widest_float if type == types.float64 else types.BY_NAME[type]


def _variable(at: int, values: Sequence[Any], reverse: Differentiator) -> Tracer:
    """The argument as a leaf that no other argument depends on. In another kernel's formula it may not be one yet."""
    value: Tracer = values[at]
    others = walk(other.real.node for place, other in enumerate(values) if place != at and isinstance(other, Tracer))
    is_leaf = value.node.op is ops.number or (value.node.op is ops.argument and value.node.view.axes == value.axes)
    if is_leaf and not any(_is_view(node, value.node) for node in others):
        return value
    example = np.broadcast_to(0.0, [1 + (axis in reverse.long_axes(value.node)) for axis in value.axes])
    index, _ = current().array(example, value.node.type, value.ndim).view
    return value.but(
        node=make(ops.argument, value.node.type, attr=View(index, value.axes)), scalar=False, is_python_number=False
    )


def _unreduced_args(node: Node) -> Sequence[Node]:
    return () if node.op in REDUCTIONS else shaping_args(node)


def _is_view(node: Node, leaf: Node) -> bool:
    return node is leaf or (node.op is leaf.op is ops.argument and node.view.array == leaf.view.array)


def _domain(results: list[Tracer], operands: list[Tracer]) -> Tracer | None:
    """The first result that is not reduced, broadcast against the others and the operands that the formula ignores."""
    leaves = [node for node in walk(operand.node for operand in operands) if node.op is ops.argument]
    is_reduced = [each.is_reduced for each in result_layouts(results, leaves)]
    full = [result for result, reduced in zip(results, is_reduced) if not reduced]
    if not full:
        return None
    used = {node.view.array for node in walk(result.node for result in results) if node.op is ops.argument}
    ignored = [x for x in operands if x.node.op is ops.argument and x.node.view.array not in used]
    return reduce(xp.broadcast_like, [*full[1:], *ignored], full[0])


def _cotangents(cotangent: Any, returned: Any) -> Sequence[Any]:
    if not isinstance(returned, tuple):
        if isinstance(cotangent, tuple):
            raise TypeError("the cotangent is a tuple, but the kernel has one result; pass an array")
        if cotangent is None:
            raise TypeError("the cotangent is None; pass an array of the result's shape, or a number")
        return [cotangent]
    if not isinstance(cotangent, tuple):
        raise TypeError(f"the kernel returns a tuple, so pass a tuple of {len(returned)} cotangents")
    if len(cotangent) != len(returned):
        raise ValueError(
            f"there are {len(cotangent)} cotangents; pass one, or None, for each of {len(returned)} results"
        )
    return cotangent


def _seed(result: Tracer, cotangent: Any, reverse: Differentiator) -> Seed | None:
    if cotangent is None:
        return None
    result, value = aligned([result, lift(cotangent)])
    if value.ndim > result.ndim or not reverse.long_axes(value.node) <= reverse.long_axes(result.node):
        raise ValueError("a cotangent is larger than its result; pass one that has its shape, or broadcasts to it")
    return Seed(result.node, value.as_number(), ops.broadcast(result.node, value.node))


def _laid_out_as(gradient: Node, variable: Node) -> Tracer:
    axes = variable.view.axes if variable.op is ops.argument else ()
    width = Width.FLOAT64 if gradient.type == types.float64 else Width.NARROW
    return Tracer(gradient, axes, graph_ndim=_rank(gradient), data_width=width)


def _rank(root: Node) -> int:
    inputs = [node for node in walk([root], args=shaping_args) if node.op is ops.argument]
    return max((-min(node.view.axes, default=0) for node in inputs), default=0)


def _with_arguments_restored(made: dict[int, Tracer], pairs: list[tuple[Node, Tracer]]) -> dict[int, Tracer]:
    """Put each argument back in the place of its stand-in, in all that has been recorded."""
    active, replaced = current(), [(leaf, value) for leaf, value in pairs if leaf is not value.node]
    nodes = walk([*(gradient.node for gradient in made.values()), *active.matched, *active.needing_elements])
    swaps = {node: moved(x, node.view.axes).node for leaf, x in replaced for node in nodes if _is_view(node, leaf)}
    active.replace(swaps)
    restored = substitute((gradient.node for gradient in made.values()), swaps)
    return {at: gradient.but(node=node, graph_ndim=_rank(node)) for (at, gradient), node in zip(made.items(), restored)}
