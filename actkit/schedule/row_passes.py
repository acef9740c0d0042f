"""In what order a row loop computes a program's reductions, and which values it carries from pass to pass.

A *row* is all the elements that one reduction combines. A *pass* visits each of them once, and computes every reduction
that needs only the results of earlier passes. A last pass stores the outputs. For softmax:

    pass 1    m = max(x)
    pass 2    e = exp(x - m);  s = sum(e)
    last      e / s is stored, so e is carried from the second pass

The CPU's and the GPU's row loops both follow this order. They differ in which values are worth carrying, and where.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from actkit.ir import ops
from actkit.ir.node import Node, make, walk
from actkit.ir.ops import ARG_REDUCTIONS, PER_ROW, REDUCTIONS
from actkit.ir.program import Program, varying


class RowPass(NamedTuple):
    results: list[Node]  # reductions

    @property
    def terms(self) -> list[Node]:
        return [node.args[0] for node in self.results]


class RowBranch(NamedTuple):
    """Fast paths with one condition. Where that fails, their general sides are computed, with passes of their own."""

    results: list[Node]
    ok: Node
    fast: list[Node]
    general: list[Node]


def in_order(roots: Iterable[Node], known: Container[Node] = ()) -> list[RowPass | RowBranch]:
    """All that must come before the roots can be computed. Each needs only `known` and those before it."""
    nodes, order = walk(roots, known, _always_needed), list[RowPass | RowBranch]()
    pending = {node for node in nodes if node.op in PER_ROW}
    while pending:
        waiting: set[Node] = set()
        for node in nodes:
            if any(arg in pending or arg in waiting for arg in _always_needed(node)):
                waiting.add(node)
        ready = [node for node in nodes if node in pending and node not in waiting]
        if reductions := [node for node in ready if node.op in REDUCTIONS]:
            order.append(RowPass(reductions))
        else:
            # A fast path whose general side needs another goes after it, or the other's passes would be written twice.
            ok = min(ready, key=lambda node: len(pending.intersection(walk(node.args[2:], known)))).args[0]
            paths = [node for node in ready if node.args[0] is ok]
            order.append(RowBranch(paths, ok, [node.args[1] for node in paths], [node.args[2] for node in paths]))
        pending.difference_update(order[-1].results)
    return order


def identity_of_terms(reduction: Node) -> float:
    """The term that changes nothing. For an arg-reduction that is the identity of its extreme, and not a position."""
    (terms,) = reduction.args
    return ops.identity_of(make(ARG_REDUCTIONS.get(reduction.op, reduction.op), terms.type, terms, attr=reduction.axes))


def has_one_pass(program: Program) -> bool:
    return len(in_order(program.outputs)) == 1


def costs_per_element(program: Program, invariant: Container[Node]) -> dict[Node, int]:
    """The cost of each op that a row loop runs for every element. The `invariant` inputs are constant in a row."""
    if not program.reductions:
        return {node: node.op.cost for node in program.nodes}
    nodes = walk(program.outputs, args=_always_needed)
    per_element = varying(nodes, lambda node: node not in invariant)
    return {node: node.op.cost for node in nodes if node in per_element or node.op in REDUCTIONS}


def carried_values(
    outputs: Sequence[Node],
    candidates: Container[Node],
    computes: Callable[[Node], Iterable[Node]] = lambda node: node.args,
) -> list[list[Node]]:
    """For each reducing pass outside the branches, the topmost candidates computed so far that a later pass needs.

    The candidates vary within a row. `computes` gives the operands that a pass is sure to compute along with a node.
    """
    roots = [*(each.terms for each in in_order(outputs) if isinstance(each, RowPass)), list(outputs)]
    per_row, computed, carried = {node for node in walk(outputs) if node.op in PER_ROW}, set[Node](), []
    for at, terms in enumerate(roots[:-1]):
        computed.update(node for node in walk(terms, per_row, computes) if node in candidates)
        later = [node for nodes in roots[at + 1 :] for node in nodes]
        carried.append([node for node in frontier(later, per_row | computed) if node in computed])
    return carried


def frontier(roots: Sequence[Node], known: Container[Node]) -> list[Node]:
    """The known values that computing the roots would read."""
    read = [*roots, *(arg for node in walk(roots, known) for arg in node.args)]
    return [node for node in dict.fromkeys(read) if node in known]


def reads_after_saving(outputs: Sequence[Node], saved: Node, invariant: Container[Node]) -> bool:
    """Whether any pass or branch after the one that saves this value loads an input that varies within a row."""
    done = {saved}
    for each in in_order(outputs):
        done.update(each.results)
        if isinstance(each, RowPass) and saved in walk(each.results):
            break
    return any(node.op is ops.input and node not in invariant for node in walk(outputs, done))


def _always_needed(node: Node) -> Sequence[Node]:
    return node.args[:2] if node.op is ops.fast_path else node.args
