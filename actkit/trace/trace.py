"""Call a formula on tracers, and make a `Formula` of what it did."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from actkit.ir import ops, types
from actkit.ir.formula import Formula, Result
from actkit.ir.node import Axes, Node, View, astype, input_node, make, walk
from actkit.ir.program import last_axes
from actkit.ir.rewrite import substitute
from actkit.ir.types import DType
from actkit.lower.partition import Graph, partition
from actkit.trace.complex_arrays import ComplexTracer
from actkit.trace.context import CallTypes, Slot, SpecializationGuard, TraceContext, Width, active_context
from actkit.trace.dtypes import explaining_dtype
from actkit.trace.errors import misuse, reraising_caught_errors, untraceable
from actkit.trace.namespace import xp
from actkit.trace.promotion import convert, rounded_to, with_precision
from actkit.trace.tracer import Tracer, lift


class Trace(NamedTuple):
    formula: Formula
    arrays: list[tuple[Any, Axes]]  # (an argument's position or a captured array, where its axes lie in the graph)
    parts: list[str]  # for each of those, "real" or "imag" if it is complex, and the formula takes that view of it
    results: list[DType]  # each result's type before `dtype` and `outs`
    specializations: dict[SpecializationGuard, Any]  # what it depends on, beyond the slots and the static values
    lists_in_work: frozenset[int]  # the positions of the lists that it takes in the working type
    may_overflow: tuple[int, ...]  # the integer results that hold a limit of their type where they have no value


def trace(
    function: Callable[[list[Any]], Any], slots: Sequence[Slot], values: Sequence[Any], call_types: CallTypes
) -> Trace:
    """`function` takes the arguments as a list."""
    work, natural, dtype, outs, precision, *_ = call_types
    active = TraceContext(
        call_types, slots, values, (work, precision, dtype, *outs, None if dtype or outs else natural)
    )
    active.requested = dtype or next(iter(outs), None)
    token = active_context.set(active)
    try:
        arguments, operands = [], list[Node]()
        for position, (slot, value) in enumerate(zip(slots, values)):
            if slot.complex_name:
                nodes = [active.array(position, slot.type, slot.ndim, part) for part in ("real", "imag")]
                value = ComplexTracer(slot.complex_name, *map(Tracer.of_array, nodes))
                operands += nodes[: slot.operand]
            elif slot.kind == "array":
                value = Tracer.of_array(active.array(position, slot.type, slot.ndim))
                # A NumPy scalar comes as a float64, even if it is of a narrower type.
                if slot.origin == "number" and work == types.float32:
                    value = value.but(data_width=Width.NARROW)
                operands += [value.node] * slot.operand
            elif slot.kind == "number":
                value = Tracer(make(ops.number, slot.type, attr=position), scalar=True, is_python_number=True)
            value = with_precision(value, precision) if slot.operand and slot.kind != "static" else value
            is_array = slot.kind == "array" and slot.origin != "number"
            arguments.append(value.but(array_class=slot.array_class) if is_array else value)
        with explaining_dtype(), reraising_caught_errors():
            returned = function(arguments)
        if active.postponed:
            raise active.postponed.popitem()[1]
        results = results_of(returned)
        own_types = [_own_type(value, call_types) for value in results]
        out_types = outs if len(outs) == len(results) else [None] * len(results)
        stored = [*zip(results, own_types, out_types)]
        outputs = [_stored(*each, call_types) for each in stored]
        may_overflow = tuple(at for at, each in enumerate(stored) if _may_overflow(*each, call_types))
    finally:
        active_context.reset(token)
    outputs, lists = _with_lists_in_work(outputs, active)
    not_data = {*lists, *(position for position, fact in active.specializations if fact == "value")}
    layouts = result_layouts(results, operands)
    operands = [node for node in operands if active.position_of(node) not in not_data]
    graph, views = _numbered(outputs, layouts, operands, active, isinstance(returned, tuple))
    formula = partition(graph, call_types.reduced_precision, call_types.is_fast)
    arrays, parts = [(active.arrays[at], axes) for at, axes in views], [active.parts[at] for at, _ in views]
    return Trace(formula, arrays, parts, own_types, active.specializations, lists, may_overflow)


def _with_lists_in_work(outputs: list[Node], active: TraceContext) -> tuple[list[Node], frozenset[int]]:
    """A list has 64-bit items. Unless an operation needs all the bits, it is converted before the loop."""
    nodes, work = walk([*outputs, *active.needing_elements, *active.matched]), active.types.work
    lists = {node: active.position_of(node) for node in nodes if active.origin_of(node) == "list"}
    needing_all = [node for node in nodes if node.op is not ops.count and (node.op, node.type) != (ops.astype, work)]
    kept = {lists.get(node) for node in (*outputs, *(arg for node in needing_all for arg in node.args))}
    inputs = {node: make(ops.argument, work, attr=node.view) for node, at in lists.items() if at not in kept}
    if not inputs or not work.is_float:
        return outputs, frozenset()
    swaps = inputs | {astype(node, work): new for node, new in inputs.items()}
    active.replace(swaps)
    return list(substitute(outputs, swaps)), frozenset(at for node in inputs if (at := lists[node]) is not None)


def results_of(returned: Any) -> list[Tracer]:
    return [_result(value) for value in (returned if isinstance(returned, tuple) and returned else [returned])]


def _result(value: Any) -> Tracer:
    if value is None or isinstance(value, list | dict | tuple):
        raise untraceable(f"the formula returned {type(value).__name__}", "return an array, or a tuple of arrays")
    result = lift(value)
    result.require_whole()
    result.refuse_pair()
    return result


def _own_type(value: Tracer, call_types: CallTypes) -> DType:
    """The type of a result, before `dtype` and `out` apply."""
    if value.typed or value.node.type == types.bool_:
        return value.node.type
    type, natural = value.integer_type, call_types.natural
    if type is None or not call_types.is_users or (type.bits == 32 and natural == types.float64):
        return natural
    (low, high), exact = type.range, value.exact
    if exact and type.bits == 32 and not low <= exact.low <= exact.high <= high:
        return call_types.widest_integer
    if exact and exact.low < low and not call_types.dtype:
        remedy = "convert them to one type, as in x.astype(np.int64)"
        raise misuse("the result selects among uint64 and negative integers, and no type holds both", remedy)
    return type


def _may_overflow(value: Tracer, own_type: DType, out: DType | None, call_types: CallTypes) -> bool:
    """Whether a result may not fit an integer type that the user did not ask for, where saturating would be wrong."""
    if value.typed or call_types.dtype or own_type not in (types.int32, types.int64) or out not in (None, own_type):
        return False
    return bool(value.exact and (value.exact.overflowed or value.exact.high > own_type.range[1]))


def _stored(value: Tracer, own_type: DType, out: DType | None, call_types: CallTypes) -> Node:
    if own_type.is_float and call_types.precision:
        value = with_precision(value if value.typed else xp.positive(value), call_types.precision)
    first, *others = [type for type in (call_types.dtype, out) if type] or [own_type]
    if value.node.type == types.bool_ or (value.typed and value.node.type.is_float) or first == types.bool_:
        node = rounded_to(value.node, first)
    else:
        node = convert(value, first, rounds=True).node
    if value.exact and value.exact.fallback and _may_overflow(value, own_type, out, call_types):
        node = ops.where(ops.isnan(value.as_number()), first.range[0], node)
    return reduce(rounded_to, others, node)


def result_layouts(values: list[Tracer], operands: list[Node]) -> list[Result]:
    """Where each result's axes lie, and whether it is reduced."""
    most = max((len(node.view.axes) for node in operands), default=0)
    reduced = [x.reduced or x.axes != last_axes(max(x.ndim, most * x.has_dropped_axes)) for x in values]
    return [Result(x.axes if is_reduced else last_axes(x.ndim), is_reduced) for x, is_reduced in zip(values, reduced)]


def _numbered(
    outputs: list[Node], results: list[Result], operands: list[Node], active: TraceContext, is_tuple: bool
) -> tuple[Graph, list[View]]:
    """The graph with its leaves numbered, and where each of its arrays comes from."""
    nodes = walk([*outputs, *active.needing_elements, *active.matched])
    # An operand that the formula ignores still shapes a lone result that is not reduced.
    inputs = [node for node in nodes if node.op is ops.argument]
    ignored = [node for node in operands if all(node.view.array != other.view.array for other in inputs)]
    ndim = max((len(node.view.axes) for node in ignored if not is_tuple), default=0)
    results = [each if each.is_reduced else Result(last_axes(max(ndim, len(each.axes))), False) for each in results]
    inputs = sorted(inputs + ignored, key=lambda n: (isinstance(active.arrays[n.view.array], int), n.view))

    places = [position for position, slot in enumerate(active.slots) if slot.kind == "number"]
    swaps = {node: input_node(index, node.type) for index, node in enumerate(inputs)}
    swaps |= {
        node: make(ops.number, node.type, attr=places.index(node.index)) for node in nodes if node.op is ops.number
    }
    active.replace(swaps)
    graph = Graph(
        substitute(outputs, swaps),
        results,
        is_tuple,
        substitute(inputs, swaps),
        max((-min(node.view.axes, default=0) for node in inputs), default=0),
        substitute(ignored, swaps),
        active.needing_elements,
        active.matched,
    )
    return graph, [node.view for node in inputs]
