"""Reverse-mode differentiation of a graph.

A graph has no lengths, but the gradient of a broadcast value is a sum over the axes along which it was repeated. So
the result depends on which axes of each input have a length of 1.

A built-in may state its own derivative, as the node `with_differential(value, differential)`. The differential is
linear in some `tangent(x)` nodes, and stands for the change in the value when each x changes by that much. A
cotangent goes back through it to those nodes alone, and never into the coefficients. No backend sees either operation.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from actkit.autodiff.cotangent import Cotangent, LongAxes
from actkit.ir import ops, types
from actkit.ir.node import Node, constant, walk
from actkit.ir.ops import REDUCTIONS
from actkit.ir.types import DType


class Seed(NamedTuple):
    result: Node
    cotangent: Node
    like: Node  # both are broadcast to this node's shape


class Differentiator:
    def __init__(
        self,
        long_axes_of_input: Callable[[Node], LongAxes],
        widest_float: DType = types.float64,
        masks_factors: bool = False,
    ) -> None:
        self._of_input, self._widest_float, self._masks_factors = long_axes_of_input, widest_float, masks_factors
        self._long_axes: dict[Node, LongAxes] = {}

    def long_axes(self, root: Node) -> LongAxes:
        known = self._long_axes
        for node in walk([root], known, shaping_args):
            axes = frozenset[int]().union(*(known[arg] for arg in shaping_args(node)))
            axes = axes.difference(node.axes) if node.op in REDUCTIONS else axes
            known[node] = self._of_input(node) if node.op in (ops.input, ops.argument) else axes
        return known[root]

    def gradients(self, seeds: Sequence[Seed], variables: Collection[Node]) -> dict[Node, Node]:
        """Of those of the variables that have one. They are leaves. A gradient may lack some of its variable's axes."""
        nodes = walk(seed.result for seed in seeds)
        varying, linear = _varying(nodes, variables), _linear(nodes)
        both, found = varying & linear, dict[Node, Cotangent]()

        def accumulate(cotangent: Cotangent, source: Node, target: Node) -> None:
            if repeated := self.long_axes(source) - self.long_axes(target):
                cotangent = cotangent.summed(repeated, source, self.long_axes)
            cotangent = self._in_type_of(target, cotangent)
            found[target] = found[target] + cotangent if target in found else cotangent

        for result, value, like in seeds:
            if result in varying:
                accumulate(self._in_type_of(result, Cotangent(value, masks_factors=self._masks_factors)), like, result)
        for node in reversed(nodes):
            if node in found and node not in variables:
                wanted = varying if node not in linear or node.op is ops.tangent else both
                for arg, cotangent in zip(node.args, _derivative(node)(found.pop(node), node, *node.args)):
                    if cotangent is not None and arg in wanted:
                        accumulate(cotangent, node, arg)
        return {node: cotangent.masked() for node, cotangent in found.items()}

    def broadcast_like(self, gradient: Node | None, variable: Node) -> Node:
        """With all of the variable's axes."""
        if gradient is not None and self.long_axes(variable) <= self.long_axes(gradient):
            return gradient
        gradient = gradient or constant(0, types.float32)
        return ops.broadcast(gradient, variable)

    def _in_type_of(self, node: Node, cotangent: Cotangent) -> Cotangent:
        """Never in a storage type, nor in a float64 that the library lacks."""
        if node.type in (types.float32, self._widest_float):
            return cotangent.astype(node.type)
        return cotangent.astype(types.float32) if cotangent.value.type.is_storage else cotangent


def shaping_args(node: Node) -> Sequence[Node]:
    """Those whose shapes are broadcast to give the node's, or that it reduces."""
    return () if node.op is ops.count else node.args[:1] if node.op is ops.with_differential else node.args


def _derivative(node: Node) -> Any:
    """The rule in its operation's definition, or None if that says that it has no gradient."""
    if node.op is ops.count:
        return None
    if not isinstance(node.op, ops.Traced):
        raise NotImplementedError(f"{node.op} is only for lowering, and has no derivative")
    return node.op.derivative


def _varying(nodes: Iterable[Node], variables: Collection[Node]) -> set[Node]:
    """Those through which a gradient can reach a variable."""
    found = set(variables)
    for node in nodes:
        if node.type.is_float and found.intersection(node.args) and _derivative(node):
            found.add(node)
    return found


def _linear(nodes: Iterable[Node]) -> set[Node]:
    """The nodes of the differentials."""
    found: set[Node] = set()
    for node in nodes:
        if node.op is ops.tangent or found.intersection(shaping_args(node)):
            found.add(node)
    return found
