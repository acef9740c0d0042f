"""Make a `Formula` of a graph: split it into the steps on numbers alone, which run once a call, and those on arrays."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from actkit.ir.formula import Formula, Result
from actkit.ir.node import Node, make, rewrite, walk
from actkit.ir.operations import COARSE, COARSE_TERM, HAS_COARSE_FORM, REDUCTIONS
from actkit.ir.program import Program, extract, last_axes
from actkit.lower.products import with_safe_products
from actkit.lower.simplify import without_differentials


class Graph(NamedTuple):
    """The `attr` of an `input` is its place among the call's arrays, and that of a `number` among its numbers."""

    outputs: Sequence[Node]
    results: Sequence[Result]
    is_tuple: bool
    inputs: Sequence[Node]
    rank: int  # the most axes that an input has
    ignored: Sequence[Node] = ()  # the inputs that only shape a lone result which is not reduced
    needing_elements: Mapping[Node, str] = {}  # counts, and the reductions that need them not to be 0
    matched: Sequence[Node] = ()  # nodes that are never computed, but whose arguments must broadcast


def partition(graph: Graph, coarse: bool = False) -> Formula:
    outputs = with_safe_products(without_differentials(graph.outputs))
    outputs = _coarsened(outputs) if coarse else outputs
    needing_elements = dict(zip(without_differentials(graph.needing_elements), graph.needing_elements.values()))
    # `measured` raises for any of its nodes whose arguments do not broadcast. A count of no axes puts one there.
    checks = [make("count", "float64", node, attr=()) for node in without_differentials(graph.matched)]
    nodes = walk([*outputs, *needing_elements, *checks])
    on_host: set[Node] = set()
    for node in nodes:
        if node.op == "count" or (node.op != "input" and all(arg in on_host for arg in node.args)):
            on_host.add(node)
    edge = [*outputs, *(arg for node in walk(outputs, on_host) for arg in node.args)]
    scalars = [node for node in dict.fromkeys(edge) if node in on_host and node.op != "constant"]
    counts = [node for node in nodes if node.op == "count"]

    shapeless = {node: make("constant", node.type, attr=0) for node in on_host}
    full = [node for node, result in zip(outputs, graph.results) if not result.is_reduced]
    shaping = graph.ignored if full and not graph.is_tuple else []
    measured = rewrite([*(node.args[0] for node in counts), *outputs, *shaping], shapeless)
    # A number may be read both as an integer and as a float.
    numbers = [node for node in nodes if node.op == "number"]
    sources = [*range(len(counts)), *(len(counts) + node.attr for node in numbers)]
    scalar_program, used = extract(scalars, [*counts, *numbers])
    is_elementwise = set(counts) <= set(checks) and not any(node.op in REDUCTIONS for node in nodes)
    is_elementwise &= all(result == (last_axes(graph.rank), False) for result in graph.results)
    return Formula.of(
        *extract(outputs, [*scalars, *graph.inputs]),
        scalar_program,
        [sources[index] for index in used],
        [node.attr for node in counts],
        Program.of(measured),
        list(graph.results),
        graph.is_tuple,
        is_elementwise,
        [(counts.index(count), op) for count, op in needing_elements.items()],
        Program.of(graph.outputs),
        graph.is_tuple and not all(_spans(node, graph.inputs) for node in full),
    )


def _spans(root: Node, inputs: Sequence[Node]) -> bool:
    """Whether it has the shape that all the inputs broadcast to, whatever their lengths."""
    return set(inputs) <= set(walk([root], args=lambda node: () if node.op in (*REDUCTIONS, "count") else node.args))


def _coarsened(outputs: Sequence[Node]) -> tuple[Node, ...]:
    reduces = any(node.op in REDUCTIONS for node in walk(outputs))
    mark, ops = (COARSE_TERM, ("exp",)) if reduces else (COARSE, HAS_COARSE_FORM)

    def marked(node: Node) -> Node | None:
        wanted = node.op in ops and node.attr is None and node.type == "float32"
        return make(node.op, node.type, *node.args, attr=mark) if wanted else None

    return rewrite(outputs, {}, marked)
