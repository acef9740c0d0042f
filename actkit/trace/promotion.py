"""A kernel's type rules: which type each operation on traced values is computed in.

An operation on integers alone is exact. Any other is in the working type, or in float64 if it is on numbers and wide
data alone or depends on an explicit float64. These rules do not apply to a call of an *int* function on integers,
whose working type is an integer type, and which wraps.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from actkit.ir import ops, types
from actkit.ir.node import Axes, Node, Op, astype, constant, make, rounded, walk
from actkit.ir.ops import ARG_REDUCTIONS
from actkit.ir.types import DType
from actkit.trace import array_classes
from actkit.trace.axes import aligned
from actkit.trace.complex_arrays import ComplexTracer
from actkit.trace.context import Width, current
from actkit.trace.errors import untraceable
from actkit.trace.integers import Arithmetic, Integer
from actkit.trace.tracer import Tracer, float_type, lift

_ARITHMETIC = (ops.add, ops.subtract, ops.multiply, ops.floor_divide, ops.remainder, ops.negative, ops.abs, ops.sign)
_EXACT = (*_ARITHMETIC, *ops.COMPARISONS, ops.minimum, ops.maximum, ops.where)
_SELECTIONS = (ops.positive, ops.minimum, ops.maximum, ops.where)
_CHANGE_NO_INTEGER = (ops.positive, ops.floor, ops.ceil, ops.trunc, ops.round)
_ON_BOOLS: dict[Op, Op] = {
    ops.bitwise_and: ops.logical_and,
    ops.bitwise_or: ops.logical_or,
    ops.bitwise_xor: ops.logical_xor,
}


def combine(op: Op, *operands: Any) -> Tracer:
    """Record an element-wise operation."""
    values = aligned([lift(operand) for operand in operands])
    conditions = [as_bool(value) for kind, value in zip(op.takes, values) if kind == "b"]
    numbers = values[len(conditions) :]
    type = _float_type(values, numbers)
    integer_type = None
    if op in (*_EXACT, *_CHANGE_NO_INTEGER) and (exact := _integers(numbers)):
        integer_type = _selected_type(numbers) if op in _SELECTIONS else None
        if integer_type in (types.uint32, types.uint64):
            exact = [_unsigned_if_possible(*each) for each in zip(numbers, exact)]
        result = exact[0] if op in _CHANGE_NO_INTEGER else _arithmetic(type).apply(op, *conditions, *exact)
    elif op in ops.COMPARISONS and (stored := _in_stored_type(*numbers)):
        result = op(*stored)
    else:
        result = op(*conditions, *(value.as_number(type) for value in numbers))
    return _result(result, type, values, numbers, integer_type)


def bitwise(op: Op, a: Any, b: Any) -> Tracer:
    values = aligned([lift(a), lift(b)])
    if all(value.node.type == types.bool_ for value in values) and op in _ON_BOOLS:
        return combine(_ON_BOOLS[op], *values)
    if not (exact := _integers(values)):
        remedy = "compare first, as in (mask != 0) & (x > 0), or convert with .astype(np.int64)"
        remedy = remedy if op in _ON_BOOLS else "multiply or floor-divide by a power of two"
        raise untraceable("`&`, `|`, `^`, `<<` and `>>` take integers and bools only", remedy)
    type = _float_type(values, values)
    return _result(_arithmetic(type).apply(op, *exact), type, values, values)


def reduce(op: Op, x: Tracer, positions: Axes, keepdims: bool) -> Tracer:
    """Record one of the IR's reductions over the axes at these positions."""
    call_types, in_graph = current().types, tuple(position for position in positions if -position <= x.graph_ndim)

    def over(op: Op, terms: Node) -> Node:
        type = call_types.widest_integer if op in ARG_REDUCTIONS else terms.type
        if in_graph:
            return make(op, type, terms, attr=in_graph)
        if op in ARG_REDUCTIONS:
            return ops.broadcast(constant(0, type), terms)
        return terms * terms if op is ops.sum_of_squares else terms

    type, exact = _float_type([x], [x]), x.integer()
    arithmetic = _arithmetic(type)
    if op in ARG_REDUCTIONS:
        node, exact = over(op, x.as_number(type) if exact is None else arithmetic.narrowest(exact)), None
    elif exact is None and op is ops.prod and type == types.float32:  # in float64, few products need to be rescaled
        node = astype(over(op, astype(x.as_number(type), call_types.widest_float)), type)
    elif exact is None:
        node = over(op, x.as_number(type))
    else:
        integer = arithmetic.narrowest(exact)

        def over_all(op: Op, terms: Node) -> Node:
            """Broadcast first, since a flag such as that of a zero divisor may depend on a number alone."""
            return over(op, _broadcast(terms, integer) if in_graph else terms)

        exact = (
            arithmetic.extreme(op, exact, over_all)
            if op in (ops.min, ops.max)
            else arithmetic.total(op, exact, over_all, call_types.widest_float)
        )
        node = exact.converted(type)
    current().count_operation()
    result = x.like(node, Width.of(node.type) if op in ARG_REDUCTIONS else x.data_width, exact=exact)
    kept = call_types.widest_integer if op is ops.sum else x.integer_type if op in (ops.min, ops.max) else None
    result = result.but(reduced=not x.scalar, integer_type=exact and kept)
    result.promoted = frozenset([call_types.widest_integer]) if exact and op in (ops.sum, ops.prod) else x.promoted
    return result if keepdims else dropping(result, positions)


def _broadcast(value: Node, integer: Node) -> Node:
    """The same value, made to depend on every array that this integer does."""
    if {node for node in walk([integer]) if node.op is ops.argument} <= set(walk([value])):
        return value
    return ops.broadcast(value, integer)


def dropping(x: Tracer, positions: Axes) -> Tracer:
    """Drop the axes at these positions, which have a length of 1."""
    axes = tuple(position for position in x.axes if position not in positions)
    return x.but(axes=axes, has_dropped_axes=bool(axes) and (x.has_dropped_axes or axes != x.axes))


def convert(x: Tracer, type: DType, *, rounds: bool = False) -> Tracer:
    """To an integer type or a float8 it saturates. `.astype` truncates to an integer, where `dtype=` rounds."""
    if type == types.bool_:
        return x.like(as_bool(x), Width.ANY)
    if type.is_small:
        wide = x.as_number() if type.is_float else convert(x, types.widened(type), rounds=rounds).node
        node = x.node if x.node.type == type else rounded_to(wide, type)
        return x.like(node, Width.ANY if x.scalar else Width.NARROW, typed=True)
    call_types, from_float = current().types, rounded_to if rounds else astype
    if type.is_integer and type.bits > call_types.widest_integer.bits:
        type = types.at_most(type, 32)
    width = Width.FLOAT64 if type == types.float64 else Width.ANY if x.scalar else Width.of(type)
    if type == types.float64 and x.exact is None:
        return x.like(astype(x.node, type), width, typed=True)
    exact = x.integer() if type.is_integer else x.exact
    if exact is None:
        node = from_float(x.as_number() if x.node.type.is_float else x.node, type)
        return x.like(node, width, typed=True)
    node = exact.converted(type, from_float)
    if type.is_float or exact.overflowed is not None:
        return x.like(node, width, typed=True)
    least, greatest = type.range
    bounds = min(max(exact.low, least), greatest), max(min(exact.high, greatest), least)
    return x.like(node, width, typed=True, exact=_arithmetic(call_types.work).of(node, bounds))


def rounded_to(node: Node, type: DType) -> Node:
    if node.type.is_float and type.is_integer:
        node = ops.round(astype(node, types.widened(node.type)))
    elif type.is_float and type.is_small and node.type != type:
        # The clamp is in the graph, so that a backend's conversion may overflow as its library's does.
        node = node if node.type == types.float64 else astype(node, types.float32)
        node = ops.minimum(ops.maximum(node, -type.finfo.largest), type.finfo.largest)
    return astype(node, type)


def with_precision(x: Tracer, precision: DType | None) -> Tracer:
    if type(x) is ComplexTracer:
        return ComplexTracer(x.name, *(with_precision(part, precision) for part in x.parts))
    if precision is None or x.node.type == types.bool_ or current().types.work.is_integer:
        return x
    half = astype(x.node, precision) if x.exact is None else x.exact.converted(precision)
    width = x.data_width if x.scalar else max(x.data_width, Width.NARROW)
    return x.like(astype(half, float_type(width, x.scalar)), width)


def as_bool(x: Tracer) -> Node:
    if x.node.op is ops.constant:
        return constant(bool(x.node.value), types.bool_)
    if x.exact is None and x.node.type.is_integer and x.data_width is Width.WIDE:
        return ops.not_equal(x.node, 0)  # a mask needs no float64 lanes
    return x.node if x.node.type == types.bool_ else combine(ops.not_equal, x, 0 if x.exact else 0.0).node


def _float_type(values: Sequence[Tracer], numbers: Sequence[Tracer]) -> DType:
    width = _width(numbers)
    if width is Width.WIDE and current().types.widest_integer == types.int32 and _are_numpys(values):
        return types.float64  # JAX lacks that type here, so its lowering leaves the operation to NumPy
    return float_type(width, all(value.scalar for value in values))


def _are_numpys(values: Sequence[Tracer]) -> bool:
    """Whether they depend on no array but lists, NumPy parameters and captured NumPy arrays."""
    active = current()
    inputs = [node for node in walk([value.node for value in values]) if node.op is ops.argument]
    return all(active.origin_of(node) or isinstance(active.arrays[node.view.array], np.ndarray) for node in inputs)


def _width(values: Sequence[Tracer]) -> Width:
    return max([value.data_width for value in values]) if values else Width.ANY


def _selected_type(choices: Sequence[Tracer]) -> DType | None:
    """The type that a selection among these integers is returned in, if any of them is an id or a total."""
    found = {x.node.type if x.typed and x.node.type.bits == 64 else x.integer_type for x in choices} - {None}
    if len(found) > 1:
        return types.uint64 if types.uint64 in found else current().types.widest_integer
    return next(iter(found), None)


def _unsigned_if_possible(x: Tracer, exact: Integer) -> Integer:
    """A number's range spans 0, so only its sign can tell whether an unsigned type holds it."""
    is_unsigned = x.node.op is ops.number and not current().specialize(x.node, "negative")
    return replace(exact, low=max(exact.low, 0)) if is_unsigned else exact


def _arithmetic(type: DType) -> Arithmetic:
    return Arithmetic(current().types.widest_integer, type)


def _integers(values: Sequence[Tracer]) -> list[Integer] | None:
    """None unless all are integers. Numbers come last, as looking at one specializes the trace on it."""
    if any(value.integer() is None for value in sorted(values, key=lambda value: not value.is_surely_float)):
        return None
    return [exact for value in values if (exact := value.integer())]


def _in_stored_type(*pair: Tracer) -> list[Node] | None:
    """To compare stored floats with a Python number, round it to their type, so that a sentinel equals itself."""
    data, number = pair if pair[1].scalar else pair[::-1]
    type, active = data.node.type, current()
    is_stored = type in types.FLOATS and (data.typed or data.node.op is ops.argument)
    if not is_stored or not number.is_python_number or type == _float_type(pair, pair):
        return None
    if any(
        active.specialize(node, "class") not in (int, float) for node in walk([number.node]) if node.op is ops.number
    ):
        return None
    compared, exact = types.float32 if type.is_half else type, number.as_number()
    near = constant(rounded(exact.value, type), compared) if exact.op is ops.constant else astype(exact, type)
    return [astype(near if value is number else data.node, compared) for value in pair]


def _result(
    result: Node | Integer,
    type: DType,
    values: Sequence[Tracer],
    numbers: Sequence[Tracer],
    integer_type: DType | None = None,
) -> Tracer:
    current().count_operation()
    exact, node = (result, result.converted(type)) if isinstance(result, Integer) else (None, result)
    scalar = all(value.scalar for value in values)
    return Tracer(
        node,
        max((value.axes for value in values), key=len),
        graph_ndim=max(value.graph_ndim for value in values),
        has_dropped_axes=any(value.has_dropped_axes for value in values),
        exact=exact,
        scalar=scalar,
        reduced=not scalar and all(value.scalar or value.reduced for value in values),
        data_width=Width.ANY if node.type == types.bool_ else _width(numbers),
        integer_type=integer_type,
        promoted=frozenset(each for x in numbers for each in x.promoted if node.type != types.bool_),
        is_python_number=all(value.is_python_number for value in values),
        array_class=array_classes.of_result(values),
        selection=_common_selection(values),
    )


def _common_selection(values: Sequence[Tracer]) -> Any:
    selection = next((value.selection for value in values if value.selection), None)
    if selection and any(value.ndim and (value.selection or [None])[0] is not selection.mask for value in values):
        remedy = "index every array with the same mask, or write np.where(mask, new, old)"
        raise untraceable("x[mask] can only be combined with numbers and with others of its mask", remedy)
    return selection
