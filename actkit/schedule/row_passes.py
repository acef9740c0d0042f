"""In what order a row loop computes a program's reductions, and which values it carries from pass to pass.

A *row* is all the elements that one reduction combines. A *pass* visits each of them once, and computes every reduction
that needs only the results of earlier passes. A last pass stores the outputs. For softmax:

    pass 1    m = max(x)
    pass 2    e = exp(x - m);  s = sum(e)
    last      e / s is stored, so e is carried from the second pass

The CPU's and the GPU's row loops both follow this order. They differ in which values are worth carrying, and where.
A cheap value is computed again by each pass that needs it, but by no more than a few, or the code of a long chain would
grow with the square of its length.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

from actkit.ir import ops
from actkit.ir.node import Either, Node, make, walk
from actkit.ir.ops import ARG_REDUCTIONS, PER_ROW, REDUCTIONS
from actkit.ir.program import Program, varying

MOST_RECOMPUTATIONS = 3  # as many as a softmax of a norm makes
_MOST_IN_A_PASS = 64  # Each reduction adds variables to the pass's loop, which cannot be compiled in parts.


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
    position = {node: at for at, node in enumerate(nodes)}
    sorter = TopologicalSorter({node: [arg for arg in _always_needed(node) if arg in position] for node in nodes})
    sorter.prepare()
    reductions, paths, done = list[Node](), list[Node](), set[Node]()

    def pending_in_general_side(path: Node) -> int:
        return sum(node.op in PER_ROW and node in position for node in walk(path.args[2:], Either(done, known)))

    while sorter.is_active():
        # An element-wise node is finished as soon as it is ready. A per-row one waits for its pass or branch.
        finished = list[Node]()
        for node in sorter.get_ready():
            (reductions if node.op in REDUCTIONS else paths if node.op in PER_ROW else finished).append(node)
        if not finished and reductions:
            reductions.sort(key=position.__getitem__)
            finished, reductions = reductions[:_MOST_IN_A_PASS], reductions[_MOST_IN_A_PASS:]
            order.append(RowPass(finished))
        elif not finished:
            # A fast path whose general side needs another goes after it, or the other's passes would be written twice.
            paths.sort(key=position.__getitem__)
            free = next((path for path in paths if not pending_in_general_side(path)), None)
            ok = (free or min(paths, key=pending_in_general_side)).args[0]
            finished = [path for path in paths if path.args[0] is ok]
            paths = [path for path in paths if path.args[0] is not ok]
            order.append(RowBranch(finished, ok, [x.args[1] for x in finished], [x.args[2] for x in finished]))
        sorter.done(*finished)
        done.update(finished)
    return order


def count_passes(roots: Iterable[Node]) -> int:
    """Those that reduce, outside the branches."""
    return sum(isinstance(each, RowPass) for each in in_order(roots))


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
    worthwhile: Container[Node],
    possible: Container[Node] = (),
    computes: Callable[[Node], Iterable[Node]] = lambda node: node.args,
) -> dict[Node, range]:
    """The values to carry, each with the numbers of the reducing passes after which it is still needed.

    A `worthwhile` value is carried if a later pass needs it, and a `possible` one if too many would compute it again.
    Both kinds vary within a row. `computes` gives the operands that a pass is sure to compute along with a node.
    """
    nodes, first, following = walk(outputs), dict[Node, int](), dict[Node, int]()
    count, per_row = 0, {node for node in nodes if node.op in PER_ROW}
    for each in in_order(outputs):
        following |= dict.fromkeys(each.results, count)  # the pass that computes these, or that follows their branch
        if isinstance(each, RowPass):
            first |= dict.fromkeys(walk(each.terms, Either(first, per_row), computes), count)
            count += 1

    # For each node, the last pass that needs it; and the same if the branches count, which are seldom taken.
    last, carried = dict.fromkeys(outputs, (count, count)), {}
    for node in reversed(nodes):
        made, (usually, ever) = first.get(node, count), last.get(node, (-1, -1))
        if node in following:
            usually, ever = following[node] if node.op in REDUCTIONS else -1, following[node]
        elif (node in worthwhile and made < usually) or (node in possible and made + MOST_RECOMPUTATIONS < ever):
            carried[node] = range(made, ever if node in possible else usually)
            usually = ever = made
        for arg in node.args:
            arg_usually, arg_ever = last.get(arg, (-1, -1))
            last[arg] = max(arg_usually, usually), max(arg_ever, ever)
    return dict(sorted(reversed(carried.items()), key=lambda item: item[1].start))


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
