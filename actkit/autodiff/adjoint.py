"""The derivatives of a finished `Formula`, for the libraries that differentiate a call themselves.

They come from the graph that the call ran, so the user's Python does not run again and cannot give another answer.
Each takes the formula's numbers, then the arrays that `reads` names, then one array for each seed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from actkit.autodiff.reverse import Differentiator, Seed
from actkit.ir import ops, types
from actkit.ir.formula import Formula, Result
from actkit.ir.node import Node, astype, input_node, walk
from actkit.ir.program import last_axes
from actkit.ir.rewrite import substitute
from actkit.ir.types import DType
from actkit.lower.partition import Graph, partition
from actkit.lower.simplify import without_differentials
from actkit.trace.promotion import rounded_to

UnitAxes = tuple[bool, ...]  # for each axis of an array, whether its length is 1


class Derivative(NamedTuple):
    formula: Formula  # it returns a tuple
    reads: list[int]  # places among the original's arrays
    makes: list[int]  # for each of its results, the place of the array or result that it belongs to; the rest are 0


def backward_of(
    formula: Formula, units: tuple[UnitAxes, ...], wanted: tuple[int, ...], seeded: tuple[int, ...], reads_all: bool
) -> Derivative:
    """The gradients of the arrays `wanted`, from cotangents of the results `seeded`, laid out as in the graph."""
    leaves = _Leaves(formula, units)
    in_graph = formula.shapes([tuple(1 if is_unit else 2 for is_unit in each) for each in units]).in_graph
    cotangents = [leaves.new(leaves.outputs[at].type, tuple(length == 1 for length in in_graph[at])) for at in seeded]
    seeds = [Seed(leaves.outputs[at], cotangent, cotangent) for at, cotangent in zip(seeded, cotangents)]
    reverse, variables = Differentiator(leaves.long_axes), leaves.among(wanted)
    found = reverse.gradients(seeds, variables)
    outputs = [rounded_to(reverse.broadcast_like(found.get(node), node), node.type) for node in variables]
    results = [Result(last_axes(len(units[node.index])), True) for node in variables]
    return Derivative(*leaves.finished(outputs, results, cotangents, reads_all), [node.index for node in variables])


def tangents_of(formula: Formula, units: tuple[UnitAxes, ...], seeded: tuple[int, ...]) -> Derivative:
    """The results' tangents, from those of the arrays `seeded`. Each has yet to be broadcast to its result's shape.

    A backward pass is linear in its cotangents, so differentiating it by those gives the forward mode.
    """
    leaves = _Leaves(formula, units)
    first, second = Differentiator(leaves.long_axes), Differentiator(leaves.long_axes, masks_factors=True)
    cotangents = []
    for node in leaves.outputs:
        axes = first.long_axes(node)
        cotangents.append(leaves.new(node.type, tuple(at not in axes for at in range(min(axes, default=0), 0))))
    variables = leaves.among(seeded)
    gradients = first.gradients([Seed(node, g, g) for node, g in zip(leaves.outputs, cotangents)], variables)
    own_types = {node.index: node.type for node in variables}
    tangents = {at: leaves.new(own_types.get(at, types.float32), units[at]) for at in seeded}
    seeds = [Seed(gradient, tangents[node.index], tangents[node.index]) for node, gradient in gradients.items()]
    found = second.gradients(seeds, cotangents)
    makes = [at for at, node in enumerate(cotangents) if node in found]
    # Only the cotangents' shapes can be left, in counts, and the results have the same.
    swaps = dict(zip(cotangents, leaves.outputs))
    outputs = substitute([astype(found[cotangents[at]], cotangents[at].type) for at in makes], swaps)
    results = [Result(formula.results[at].axes, True) for at in makes]
    return Derivative(*leaves.finished(outputs, results, [*tangents.values()], True), makes)


class _Leaves:
    """The inputs of a formula's graph, and those that a derivative adds."""

    def __init__(self, formula: Formula, units: Sequence[UnitAxes]) -> None:
        assert formula.source is not None, "only a traced formula is differentiated"
        self.outputs, self._units = formula.source.outputs, list(units)
        self._inputs = {node.index: node for node in (*formula.measured.inputs, *formula.source.inputs)}
        self._count, self._is_fast = len(units), formula.is_fast

    def long_axes(self, node: Node) -> frozenset[int]:
        units = self._units[node.index]
        return frozenset(at for at, is_unit in enumerate(units, -len(units)) if not is_unit)

    def among(self, places: Sequence[int]) -> list[Node]:
        return [self._inputs[at] for at in places if at in self._inputs]

    def new(self, type: DType, units: UnitAxes) -> Node:
        self._units.append(units)
        return input_node(len(self._units) - 1, type)

    def finished(
        self, outputs: Sequence[Node], results: list[Result], seeds: list[Node], reads_all: bool
    ) -> tuple[Formula, list[int]]:
        used = {node.index for node in walk(without_differentials(outputs)) if node.op is ops.input}
        reads = [at for at in range(self._count) if reads_all or at in used]
        old = [*(self._inputs.get(at) or input_node(at, types.bool_) for at in reads), *seeds]
        new = [input_node(at, node.type) for at, node in enumerate(old)]
        graph = Graph(substitute(outputs, dict(zip(old, new))), results, True, new, 0)
        return partition(graph, is_fast=self._is_fast), reads
