"""Call a formula on tracers, and make a `Formula` of what it did."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from actkit.graph import types
from actkit.graph.errors import TraceError, untraceable
from actkit.graph.formula import Formula
from actkit.graph.namespace import xp
from actkit.graph.node import Node, apply, astype, make, rewrite, walk
from actkit.graph.operations import COARSE, HAS_COARSE_FORM, REDUCTIONS
from actkit.graph.program import Program, extract
from actkit.graph.tracer import Recording, Tracer, lift, recording


class Slot(NamedTuple):
    """What tracing may know of an argument."""

    kind: str  # "array", "number" or "static"
    operand: bool
    type: str = ""
    ndim: int = 0


class CallTypes(NamedTuple):
    """The types that a call has settled on."""

    work: str
    natural: str  # that of a numeric result, if neither `dtype` nor `outs` says otherwise
    dtype: str | None
    outs: tuple[str, ...]
    precision: str | None
    coarse: bool = False  # a built-in of one 16-bit operand, whose result is rounded to 16 bits again


class Trace(NamedTuple):
    formula: Formula
    arrays: list[tuple[Any, int]]  # (an argument's position or a captured array, new axes to append to it)
    results: list[str]  # each result's type before `dtype` and `outs`


def trace(
    function: Callable[[list[Any]], Any], slots: Sequence[Slot], values: Sequence[Any], call_types: CallTypes
) -> Trace:
    """`function` takes the arguments as a list. Of `values`, only the static ones are read."""
    stored = (
        call_types.precision,
        call_types.dtype,
        *call_types.outs,
        None if call_types.dtype or call_types.outs else call_types.natural,
    )
    has_axes = all(slot.ndim for slot in slots if slot.operand and slot.kind == "array")
    active = Recording(call_types.work, call_types.natural, (call_types.work, *stored), has_axes)
    token = recording.set(active)
    try:
        arguments, operands, numbers = [], [], list[Node]()
        for position, (slot, value) in enumerate(zip(slots, values)):
            if slot.kind == "array":
                value = Tracer(active.array(position, slot.type), slot.ndim)
                operands += [value.node] * slot.operand
            elif slot.kind == "number":
                numbers.append(make("number", slot.type, attr=len(numbers)))
                value = Tracer(numbers[-1], scalar=True)
            arguments.append(
                with_precision(value, call_types.precision) if slot.operand and slot.kind != "static" else value
            )
        returned = function(arguments)
        results = [_result(value) for value in (returned if isinstance(returned, tuple) and returned else [returned])]
        natural = [_natural_type(value, call_types) for value in results]
        outs = call_types.outs if len(call_types.outs) == len(results) else [None] * len(results)
        outputs = [_stored(value, type, out, call_types) for value, type, out in zip(results, natural, outs)]
    finally:
        recording.reset(token)
    if call_types.coarse and not any(node.op in REDUCTIONS for node in walk(outputs)):
        outputs = list(rewrite(outputs, {}, _coarsened))
    formula, arrays = _partition(
        outputs, operands, numbers, active, isinstance(returned, tuple), max(r.ndim for r in results)
    )
    return Trace(formula, arrays, natural)


def _coarsened(node: Node) -> Node | None:
    wanted = node.op in HAS_COARSE_FORM and node.attr is None and node.type == "float32"
    return make(node.op, node.type, *node.args, attr=COARSE) if wanted else None


def with_precision(value: Tracer, precision: str | None) -> Tracer:
    work = recording.get().work
    if precision is None or value.node.type == "bool" or work in types.INTEGERS:
        return value
    wide = value.node if value.node.type in types.FLOATS else value.as_number()
    return value.like(astype(astype(wide, precision), "float64" if value.scalar else work))


def converted(node: Node, type: str) -> Node:
    """As `dtype=` converts: to an integer type it rounds, where `.astype` truncates."""
    if node.type in types.FLOATS and type in types.INTEGERS:
        node = apply("round", astype(node, "float32") if node.type in types.HALVES else node)
    return astype(node, type)


def _result(value: Any) -> Tracer:
    if value is None or isinstance(value, list | dict | tuple):
        raise untraceable(f"the formula returned {type(value).__name__}", "return an array, or a tuple of arrays")
    result = lift(value)
    if result.reduced:
        raise TraceError(
            "the formula returns a reduction: a kernel's result has the full shape, as in "
            "x - x.max(axis=-1, keepdims=True); to get the reduction itself, call it outside the kernel"
            + result.owner.last_reduction
        )
    return result


def _natural_type(value: Tracer, call_types: CallTypes) -> str:
    return value.node.type if value.typed or value.node.type == "bool" else call_types.natural


def _stored(value: Tracer, natural: str, out: str | None, call_types: CallTypes) -> Node:
    if natural in types.FLOATS and call_types.precision:
        value = with_precision(value if value.typed else xp.positive(value), call_types.precision)
    node = value.node if value.typed or natural == "bool" else value.as_number()
    for type in [type for type in (call_types.dtype, out) if type] or [natural]:
        node = converted(node, type)
    return node


def _partition(
    outputs: list[Node], operands: list[Node], numbers: list[Node], active: Recording, is_tuple: bool, ndim: int
) -> tuple[Formula, list[tuple[Any, int]]]:
    """Split the graph into the steps on numbers alone, which run once a call, and those on arrays."""
    nodes = walk(outputs)
    on_host: set[Node] = set()
    for node in nodes:
        if node.op == "count" or (node.op != "input" and all(arg in on_host for arg in node.args)):
            on_host.add(node)
    edge = [*outputs, *(arg for node in walk(outputs, on_host) for arg in node.args)]
    scalars = [node for node in dict.fromkeys(edge) if node in on_host and node.op != "constant"]
    counts = [node for node in nodes if node.op == "count"]

    # An operand that the formula ignores still shapes the result.
    inputs = [node for node in nodes if node.op == "input"]
    ignored = [node for node in operands if all(node.attr[0] != other.attr[0] for other in inputs)]
    inputs = sorted(inputs + ignored, key=lambda n: (isinstance(active.arrays[n.attr[0]], int), n.attr))

    shapeless = {node: make("constant", node.type, attr=0) for node in on_host}
    numbered = {node: make("input", node.type, attr=index) for index, node in enumerate(inputs)}
    measured = rewrite([*(node.args[0] for node in counts), *outputs, *ignored], shapeless | numbered)
    formula = Formula.of(
        *extract(outputs, [*scalars, *inputs]),
        *extract(scalars, [*counts, *numbers]),
        [node.attr for node in counts],
        Program.of(measured),
        is_tuple,
        ndim,
    )
    return formula, [(active.arrays[node.attr[0]], node.attr[1]) for node in inputs]
