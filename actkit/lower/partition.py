"""Make a `Formula` of a graph: split it into operations on numbers alone, run once a call, and those on arrays."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from actkit.ir import ops, types, verify
from actkit.ir.formula import Formula, Result
from actkit.ir.node import Node, Precision, constant, make, walk
from actkit.ir.ops import REDUCTIONS
from actkit.ir.program import Program, extract, last_axes
from actkit.ir.rewrite import Nodes, rewrite, substitute
from actkit.lower.products import with_safe_products
from actkit.lower.relax import with_fast_functions
from actkit.lower.simplify import without_differentials

_HAVE_REDUCED_FORMS = (ops.exp, ops.expit, ops.expm1, ops.log, ops.log1p, ops.tanh, ops.ndtr, ops.sqrt)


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


def partition(graph: Graph, reduced_precision: bool = False, is_fast: bool = False) -> Formula:
    outputs = verify.after("removing differentials", without_differentials(graph.outputs))
    outputs = verify.after("guarding products", with_safe_products(outputs))
    if reduced_precision:
        outputs = verify.after("reducing precision", _in_reduced_precision(outputs))
    if is_fast:
        outputs = verify.after("marking fast functions", with_fast_functions(outputs))
    needing_elements = dict(zip(without_differentials(graph.needing_elements), graph.needing_elements.values()))
    # `measured` raises for any of its nodes whose arguments do not broadcast. A count of no axes puts one there.
    checks = [make(ops.count, types.float64, node, attr=()) for node in without_differentials(graph.matched)]
    nodes = walk([*outputs, *needing_elements, *checks])
    on_host: set[Node] = set()
    for node in nodes:
        if node.op is ops.count or (node.op is not ops.input and all(arg in on_host for arg in node.args)):
            on_host.add(node)
    edge = [*outputs, *(arg for node in walk(outputs, on_host) for arg in node.args)]
    scalars = [node for node in dict.fromkeys(edge) if node in on_host and node.op is not ops.constant]
    counts = [node for node in nodes if node.op is ops.count]

    shapeless = {node: constant(0, node.type) for node in on_host}
    full = [node for node, result in zip(outputs, graph.results) if not result.is_reduced]
    shaping = graph.ignored if full and not graph.is_tuple else []
    measured = substitute([*(node.args[0] for node in counts), *outputs, *shaping], shapeless)
    # A number may be read both as an integer and as a float.
    numbers = [node for node in nodes if node.op is ops.number]
    sources = [*range(len(counts)), *(len(counts) + node.index for node in numbers)]
    scalar_program, used = extract(scalars, [*counts, *numbers])
    is_elementwise = set(counts) <= set(checks) and not any(node.op in REDUCTIONS for node in nodes)
    is_elementwise &= all(result == (last_axes(graph.rank), False) for result in graph.results)
    program, program_inputs = extract(outputs, [*scalars, *graph.inputs])
    formula = Formula(
        program=program,
        program_inputs=tuple(program_inputs),
        scalars=scalar_program,
        scalar_inputs=tuple(sources[index] for index in used),
        counted_axes=tuple(node.axes for node in counts),
        measured=Program.of(measured),
        results=tuple(graph.results),
        is_tuple=graph.is_tuple,
        is_elementwise=is_elementwise,
        needing_elements=tuple((counts.index(count), op) for count, op in needing_elements.items()),
        source=Program.of(graph.outputs),
        shapes_may_differ=graph.is_tuple and not all(_spans(node, graph.inputs) for node in full),
        is_fast=is_fast,
    )
    return formula.interned()


def _spans(root: Node, inputs: Sequence[Node]) -> bool:
    """Whether it has the shape that all the inputs broadcast to, whatever their lengths."""
    return set(inputs) <= set(walk([root], args=lambda node: () if node.op in (*REDUCTIONS, ops.count) else node.args))


def _in_reduced_precision(outputs: Sequence[Node]) -> Nodes:
    reduces = any(node.op in REDUCTIONS for node in walk(outputs))
    precision, marked = (Precision.REDUCED_TERM, (ops.exp,)) if reduces else (Precision.REDUCED, _HAVE_REDUCED_FORMS)

    def rule(_: Node, node: Node) -> Node | None:
        is_marked = node.op in marked and node.type == types.float32 and node.precision in (None, Precision.SOFTMAX)
        return node.op(*node.args, attr=precision) if is_marked else None

    return rewrite(outputs, rule)
