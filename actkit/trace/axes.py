"""Where a traced value's axes lie in the graph.

The graph never drops an axis: a reduction leaves its own with a length of 1. A value therefore notes the *positions*,
counted from the end, of the axes that the formula sees. On a matrix x:

    x                      (-2, -1)
    x.sum(-1)              (-2,)
    x.sum(-1)[:, None]     (-2, -1)     the new axis takes the place that the sum left

Values that meet must have their axes at the same positions. Where they do not, as in `x.sum(-1) * w`, one of them is
*moved*: each input beneath it is given as a view with more axes of length 1, here w[:, None]. Backends therefore
need only broadcasting, and views of the results.
"""

from collections.abc import Sequence
from itertools import pairwise

from actkit.ir import ops
from actkit.ir.node import Axes, Node, View, make, walk
from actkit.ir.ops import REDUCTIONS
from actkit.ir.rewrite import rewrite
from actkit.trace.tracer import Tracer


def aligned(values: Sequence[Tracer]) -> list[Tracer]:
    """The values with their last axes at one position, those before at another, and so on."""
    if len({value.axes for value in values if value.axes}) < 2:
        return list(values)
    gaps = [[right - left for right, left in pairwise((0, *value.axes[::-1]))] for value in values]
    common: Axes = ()
    for at in range(max(map(len, gaps))):
        common = ((common[0] if common else 0) - max(own[at] for own in gaps if at < len(own)), *common)
    return [moved(value, common[len(common) - len(value.axes) :]) for value in values]


def with_new_axis(x: Tracer, at: int) -> Tracer:
    """With an axis of length 1 that becomes its axis number `at`."""
    before, after = x.axes[:at], x.axes[at:]
    following = after[0] if after else 0
    if before and before[-1] + 1 == following:  # there is no room
        x = moved(x, (*(position - 1 for position in before), *after))
        before = x.axes[:at]
    return x.but(axes=(*before, before[-1] + 1 if before else following - 1, *after))


def moved(x: Tracer, axes: Axes) -> Tracer:
    """With its axes at these positions, which lie at least as far apart as its own."""
    if axes == x.axes:
        return x

    def new(position: int) -> int:
        """A position that the formula does not see moves with the nearest axis before it, or else with the first."""
        nearest = max((at for at, own in enumerate(x.axes) if own <= position), default=0)
        return position + axes[nearest] - x.axes[nearest]

    def rule(_: Node, node: Node) -> Node | None:
        if node.op is ops.argument:
            return make(node.op, node.type, attr=View(node.view.array, tuple(map(new, node.view.axes))))
        return make(node.op, node.type, *node.args, attr=tuple(map(new, node.axes))) if node.op in REDUCTIONS else None

    done = {node: node for node in walk(x.nodes) if node.op is ops.count}  # a number, whatever it was measured on
    rewrite(x.nodes, rule, done)
    exact = x.exact and x.exact.mapped(done.__getitem__)
    selection = x.selection and x.selection._replace(mask=done[x.selection.mask])
    rank = x.graph_ndim and -new(-x.graph_ndim)
    return x.but(node=done[x.node], axes=axes, graph_ndim=rank, exact=exact, selection=selection)
