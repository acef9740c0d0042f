"""Call a formula on tracers, and make a `Formula` of what it did."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from actkit.ir import types
from actkit.ir.formula import Formula, Result
from actkit.ir.node import Node, apply, astype, make, rewrite, walk
from actkit.ir.program import Axes, last_axes
from actkit.lower.partition import Graph, partition
from actkit.trace.context import CallTypes, Question, Recording, Slot, recording
from actkit.trace.errors import misuse, untraceable
from actkit.trace.namespace import xp
from actkit.trace.promotion import convert, rounded_to, with_precision
from actkit.trace.tracer import Tracer, lift


class Trace(NamedTuple):
    formula: Formula
    arrays: list[tuple[Any, Axes]]  # (an argument's position or a captured array, where its axes lie in the graph)
    results: list[str]  # each result's type before `dtype` and `outs`
    answers: dict[Question, Any]  # what it depends on, beyond the slots and the static values
    lists_in_work: frozenset[int]  # the positions of the lists that it takes in the working type
    may_overflow: tuple[int, ...]  # the integer results that hold a limit of their type where they have no value


def trace(
    function: Callable[[list[Any]], Any], slots: Sequence[Slot], values: Sequence[Any], call_types: CallTypes
) -> Trace:
    """`function` takes the arguments as a list."""
    work, natural, dtype, outs, precision, *_ = call_types
    active = Recording(call_types, slots, values, (work, precision, dtype, *outs, None if dtype or outs else natural))
    active.requested = dtype or next(iter(outs), None)
    token = recording.set(active)
    try:
        arguments, operands = [], list[Node]()
        for position, (slot, value) in enumerate(zip(slots, values)):
            if slot.kind == "array":
                value = Tracer.of_array(active.array(position, slot.type, slot.ndim))
                if slot.origin == "number" and work == "float32":  # a narrower NumPy scalar, which comes as a float64
                    value = value.but(width=types.Width.NARROW)
                operands += [value.node] * slot.operand
            elif slot.kind == "number":
                value = Tracer(make("number", slot.type, attr=position), scalar=True, is_python_number=True)
            value = with_precision(value, precision) if slot.operand and slot.kind != "static" else value
            is_array = slot.kind == "array" and slot.origin != "number"
            arguments.append(value.but(array_class=slot.array_class) if is_array else value)
        returned = function(arguments)
        results = results_of(returned)
        own_types = [_own_type(value, call_types) for value in results]
        out_types = outs if len(outs) == len(results) else [None] * len(results)
        stored = [*zip(results, own_types, out_types)]
        outputs = [_stored(*each, call_types) for each in stored]
        may_overflow = tuple(at for at, each in enumerate(stored) if _may_overflow(*each, call_types))
    finally:
        recording.reset(token)
    outputs, lists = _with_lists_in_work(outputs, active)
    not_data = {*lists, *(position for position, fact in active.answers if fact == "value")}
    layouts = placed(results, operands)
    operands = [node for node in operands if active.position_of(node) not in not_data]
    graph, arrays = _numbered(outputs, layouts, operands, active, isinstance(returned, tuple))
    formula = partition(graph, call_types.coarse)
    return Trace(formula, arrays, own_types, active.answers, lists, may_overflow)


def _with_lists_in_work(outputs: list[Node], active: Recording) -> tuple[list[Node], frozenset[int]]:
    """A list has 64-bit items. Unless a step needs them all, it is converted once a call rather than in the loop."""
    nodes, work = walk([*outputs, *active.needing_elements, *active.matched]), active.types.work
    lists = {node: active.position_of(node) for node in nodes if active.origin_of(node) == "list"}
    needing_all = [node for node in nodes if node.op != "count" and (node.op, node.type) != ("astype", work)]
    kept = {lists.get(node) for node in (*outputs, *(arg for node in needing_all for arg in node.args))}
    inputs = {node: make("input", work, attr=node.attr) for node, at in lists.items() if at not in kept}
    if not inputs or work not in types.FLOATS:
        return outputs, frozenset()
    swaps = inputs | {astype(node, work): new for node, new in inputs.items()}
    active.replace(swaps)
    return list(rewrite(outputs, swaps)), frozenset(at for node in inputs if (at := lists[node]) is not None)


def results_of(returned: Any) -> list[Tracer]:
    return [_result(value) for value in (returned if isinstance(returned, tuple) and returned else [returned])]


def _result(value: Any) -> Tracer:
    if value is None or isinstance(value, list | dict | tuple):
        raise untraceable(f"the formula returned {type(value).__name__}", "return an array, or a tuple of arrays")
    result = lift(value)
    result.require_whole()
    return result


def _own_type(value: Tracer, call_types: CallTypes) -> str:
    """That of a result, before `dtype` and `out`."""
    if value.typed or value.node.type == "bool":
        return value.node.type
    type, natural = value.integer_type, call_types.natural
    if type is None or not call_types.is_users or (types.BITS[type] == 32 and natural == "float64"):
        return natural
    (low, high), exact = types.integer_range(type), value.exact
    if exact and types.BITS[type] == 32 and not low <= exact.low <= exact.high <= high:
        return call_types.widest_integer
    if exact and exact.low < low and not call_types.dtype:
        remedy = "convert them to one type, as in x.astype(np.int64)"
        raise misuse("the result selects among uint64 and negative integers, and no type holds both", remedy)
    return type


def _may_overflow(value: Tracer, own_type: str, out: str | None, call_types: CallTypes) -> bool:
    """Whether it may have no value in an integer type that the user did not ask for, and so would not saturate."""
    if value.typed or call_types.dtype or own_type not in ("int32", "int64") or out not in (None, own_type):
        return False
    return bool(value.exact and (value.exact.lost or value.exact.high > types.integer_range(own_type)[1]))


def _stored(value: Tracer, own_type: str, out: str | None, call_types: CallTypes) -> Node:
    if own_type in types.FLOATS and call_types.precision:
        value = with_precision(value if value.typed else xp.positive(value), call_types.precision)
    first, *others = [type for type in (call_types.dtype, out) if type] or [own_type]
    if value.node.type == "bool" or (value.typed and value.node.type in types.FLOATS) or first == "bool":
        node = rounded_to(value.node, first)
    else:
        node = convert(value, first, rounds=True).node
    if value.exact and value.exact.fallback and _may_overflow(value, own_type, out, call_types):
        node = apply("where", apply("isnan", value.as_number()), types.integer_range(first)[0], node)
    return reduce(rounded_to, others, node)


def placed(values: list[Tracer], operands: list[Node]) -> list[Result]:
    """Where each result's axes lie, and whether it is reduced."""
    most = max((len(node.attr[1]) for node in operands), default=0)
    reduced = [x.reduced or (x.has_dropped_axes and x.axes != last_axes(max(x.ndim, most))) for x in values]
    return [Result(x.axes if is_reduced else last_axes(x.ndim), is_reduced) for x, is_reduced in zip(values, reduced)]


def _numbered(
    outputs: list[Node], results: list[Result], operands: list[Node], active: Recording, is_tuple: bool
) -> tuple[Graph, list[tuple[Any, Axes]]]:
    """The graph with its leaves numbered, and where each of its arrays comes from."""
    nodes = walk([*outputs, *active.needing_elements, *active.matched])
    # An operand that the formula ignores still shapes a lone result that is not reduced.
    inputs = [node for node in nodes if node.op == "input"]
    ignored = [node for node in operands if all(node.attr[0] != other.attr[0] for other in inputs)]
    ndim = max((len(node.attr[1]) for node in ignored if not is_tuple), default=0)
    results = [each if each.is_reduced else Result(last_axes(max(ndim, len(each.axes))), False) for each in results]
    inputs = sorted(inputs + ignored, key=lambda n: (isinstance(active.arrays[n.attr[0]], int), n.attr))

    places = [position for position, slot in enumerate(active.slots) if slot.kind == "number"]
    swaps = {node: make("input", node.type, attr=index) for index, node in enumerate(inputs)}
    swaps |= {node: make("number", node.type, attr=places.index(node.attr)) for node in nodes if node.op == "number"}
    active.replace(swaps)
    graph = Graph(
        rewrite(outputs, swaps),
        results,
        is_tuple,
        rewrite(inputs, swaps),
        max((-min(node.attr[1], default=0) for node in inputs), default=0),
        rewrite(ignored, swaps),
        active.needing_elements,
        active.matched,
    )
    return graph, [(active.arrays[node.attr[0]], node.attr[1]) for node in inputs]
