"""A kernel's type rules: which type each step on traced values is computed in.

A step on integers alone is exact. Any other is in the working type, or in float64 if it is on numbers and wide data
alone or depends on an explicit float64. A call of an *int* function on integers is apart from all that: its working
type is an integer type, and it wraps.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from actkit.ir import types
from actkit.ir.node import Node, apply, astype, constant, make, rounded, walk
from actkit.ir.operations import ELEMENTWISE, POSITIONS
from actkit.ir.program import Axes
from actkit.ir.types import Width
from actkit.trace import array_classes
from actkit.trace.axes import aligned
from actkit.trace.context import current
from actkit.trace.errors import untraceable
from actkit.trace.integers import Arithmetic, Integer
from actkit.trace.tracer import Tracer, float_type, lift

_COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_ARITHMETIC = ("add", "subtract", "multiply", "floor_divide", "remainder", "negative", "abs", "sign")
_EXACT = (*_ARITHMETIC, *_COMPARISONS, "minimum", "maximum", "where")
_SELECTIONS = ("positive", "minimum", "maximum", "where")
_CHANGE_NO_INTEGER = ("positive", "floor", "ceil", "trunc", "round")


def combine(op: str, *operands: Any) -> Tracer:
    """Record an element-wise operation of the table, or `positive`, which only makes a number of its operand."""
    values = aligned([lift(operand) for operand in operands])
    takes = "f" if op == "positive" else ELEMENTWISE[op].takes
    conditions = [as_bool(value) for kind, value in zip(takes, values) if kind == "b"]
    numbers = values[len(conditions) :]
    type = _float_type(values, numbers)
    integer_type = None
    if op in (*_EXACT, *_CHANGE_NO_INTEGER) and (exact := _integers(numbers)):
        integer_type = _selected_type(numbers) if op in _SELECTIONS else None
        if integer_type in ("uint32", "uint64"):
            exact = [_unsigned_if_possible(*each) for each in zip(numbers, exact)]
        result = exact[0] if op in _CHANGE_NO_INTEGER else getattr(_arithmetic(type), op)(*conditions, *exact)
    elif op in _COMPARISONS and (stored := _in_stored_type(*numbers)):
        result = apply(op, *stored)
    else:
        nodes = [value.as_number(type) for value in numbers]
        result = nodes[0] if op == "positive" else apply(op, *conditions, *nodes)
    return _result(result, type, values, numbers, integer_type)


def bitwise(op: str, a: Any, b: Any) -> Tracer:
    """`op` is "and", "or", "xor", "left_shift" or "right_shift"."""
    values = aligned([lift(a), lift(b)])
    if all(value.node.type == "bool" for value in values) and not op.endswith("shift"):
        return combine(f"logical_{op}", *values)
    if not (exact := _integers(values)):
        remedy = "compare first, as in (mask != 0) & (x > 0), or convert with .astype(np.int64)"
        remedy = "multiply or floor-divide by a power of two" if op.endswith("shift") else remedy
        raise untraceable("`&`, `|`, `^`, `<<` and `>>` take integers and bools only", remedy)
    type = _float_type(values, values)
    return _result(getattr(_arithmetic(type), f"bitwise_{op}")(*exact), type, values, values)


def reduce(op: str, x: Tracer, positions: Axes, keepdims: bool) -> Tracer:
    """Record a reduction of the table over the axes at these positions."""
    call_types, in_graph = current().types, tuple(position for position in positions if -position <= x.rank)

    def over(op: str, terms: Node) -> Node:
        type = call_types.widest_integer if op in POSITIONS else terms.type
        if in_graph:
            return make(op, type, terms, attr=in_graph)
        if op in POSITIONS:
            return make("where", type, apply("equal", terms, terms), *[constant(0, type)] * 2)
        return terms * terms if op == "sum_of_squares" else terms

    type, exact = _float_type([x], [x]), x.integer()
    arithmetic = _arithmetic(type)
    if op in POSITIONS:
        node, exact = over(op, x.as_number(type) if exact is None else arithmetic.word(exact)), None
    elif exact is None and op == "prod" and type == "float32":  # in float64, few products need to be rescaled
        node = astype(over(op, astype(x.as_number(type), call_types.widest_float)), type)
    elif exact is None:
        node = over(op, x.as_number(type))
    else:
        word = arithmetic.word(exact)

        def over_all(op: str, terms: Node) -> Node:
            """A flag may follow from a number or a smaller array alone, as that of a zero divisor does."""
            return over(op, _broadcast(terms, word) if in_graph else terms)

        exact = (
            arithmetic.extreme(op, exact, over_all)
            if op in ("min", "max")
            else arithmetic.total(op, exact, over_all, call_types.widest_float)
        )
        node = exact.converted(type)
    current().count_operation()
    result = x.like(node, Width.of(node.type) if op in POSITIONS else x.width, exact=exact)
    kept = {"sum": call_types.widest_integer, "min": x.integer_type, "max": x.integer_type}
    result = result.but(reduced=not x.scalar, integer_type=exact and kept.get(op))
    return result if keepdims else dropping(result, positions)


def _broadcast(value: Node, word: Node) -> Node:
    """The same value, made to depend on every array that this integer does."""
    if {node for node in walk([word]) if node.op == "input"} <= set(walk([value])):
        return value
    return make("where", value.type, apply("equal", word, word), value, value)


def dropping(x: Tracer, positions: Axes) -> Tracer:
    """Without the axes at these positions, which have a length of 1."""
    axes = tuple(position for position in x.axes if position not in positions)
    return x.but(axes=axes, has_dropped_axes=bool(axes) and (x.has_dropped_axes or axes != x.axes))


def convert(x: Tracer, type: str, *, rounds: bool = False) -> Tracer:
    """To an integer type it saturates. `.astype` truncates on the way, where a call's `dtype=` rounds."""
    if type == "bool":
        return x.like(as_bool(x), Width.ANY)
    call_types, from_float = current().types, rounded_to if rounds else astype
    if type in types.INTEGERS and types.BITS[type] > types.BITS[call_types.widest_integer]:
        type = type.replace("64", "32")
    width = Width.FLOAT64 if type == "float64" else Width.ANY if x.scalar else Width.of(type)
    if type == "float64" and not x.is_computed_integer:
        return x.like(astype(x.node, type), width, typed=True)
    exact = x.integer() if type in types.INTEGERS else x.exact
    if exact is None:
        node = from_float(x.as_number() if x.node.type in types.FLOATS else x.node, type)
        return x.like(node, width, typed=True)
    node = exact.converted(type, from_float)
    if type in types.FLOATS or exact.lost is not None:
        return x.like(node, width, typed=True)
    least, greatest = types.integer_range(type)
    bounds = min(max(exact.low, least), greatest), max(min(exact.high, greatest), least)
    return x.like(node, width, typed=True, exact=_arithmetic(call_types.work).of(node, bounds))


def rounded_to(node: Node, type: str) -> Node:
    if node.type in types.FLOATS and type in types.INTEGERS:
        node = apply("round", astype(node, "float32") if node.type in types.HALVES else node)
    return astype(node, type)


def with_precision(x: Tracer, precision: str | None) -> Tracer:
    if precision is None or x.node.type == "bool" or current().types.work in types.INTEGERS:
        return x
    half = astype(x.node, precision) if x.exact is None else x.exact.converted(precision)
    width = x.width if x.scalar else max(x.width, Width.NARROW)
    return x.like(astype(half, float_type(width, x.scalar)), width)


def as_bool(x: Tracer) -> Node:
    if x.node.op == "constant":
        return constant(bool(x.node.attr), "bool")
    if x.exact is None and x.node.type in types.INTEGERS and x.width is Width.WIDE:
        return apply("not_equal", x.node, 0)  # a mask needs no float64 lanes
    return x.node if x.node.type == "bool" else combine("not_equal", x, 0 if x.is_computed_integer else 0.0).node


def _float_type(values: Sequence[Tracer], numbers: Sequence[Tracer]) -> str:
    width = _width(numbers)
    if width is Width.WIDE and current().types.widest_integer == "int32" and _are_numpys(values):
        return "float64"  # JAX lacks that type here, so its dialect leaves the operation to NumPy
    return float_type(width, all(value.scalar for value in values))


def _are_numpys(values: Sequence[Tracer]) -> bool:
    """Whether they depend on no array but lists, NumPy parameters and captured NumPy arrays."""
    active = current()
    inputs = [node for node in walk([value.node for value in values]) if node.op == "input"]
    return all(active.origin_of(node) or isinstance(active.arrays[node.attr[0]], np.ndarray) for node in inputs)


def _width(values: Sequence[Tracer]) -> Width:
    return max([value.width for value in values]) if values else Width.ANY


def _selected_type(choices: Sequence[Tracer]) -> str | None:
    """The type that a selection among these integers is returned in, if any of them is an id or a total."""
    found = {x.node.type if x.typed and types.BITS[x.node.type] == 64 else x.integer_type for x in choices} - {None}
    if len(found) > 1:
        return "uint64" if "uint64" in found else current().types.widest_integer
    return next(iter(found), None)


def _unsigned_if_possible(x: Tracer, exact: Integer) -> Integer:
    """A number's range spans 0, so only its sign can tell whether an unsigned type holds it."""
    is_unsigned = x.node.op == "number" and not current().ask(x.node, "negative")
    return replace(exact, low=max(exact.low, 0)) if is_unsigned else exact


def _arithmetic(real: str) -> Arithmetic:
    return Arithmetic(current().types.widest_integer, real)


def _integers(values: Sequence[Tracer]) -> list[Integer] | None:
    """None unless all are integers. Numbers come last, as the trace depends on each one that it asks about."""
    if any(value.integer() is None for value in sorted(values, key=lambda value: not value.is_surely_float)):
        return None
    return [exact for value in values if (exact := value.integer())]


def _in_stored_type(*pair: Tracer) -> list[Node] | None:
    """Stored floats and a Python number, which is rounded to their type. Only then is a sentinel equal to itself."""
    data, number = pair if pair[1].scalar else pair[::-1]
    type, active = data.node.type, current()
    is_stored = type in types.FLOATS and (data.typed or data.node.op == "input")
    if not is_stored or not number.is_python_number or type == _float_type(pair, pair):
        return None
    if any(active.ask(node, "class") not in (int, float) for node in walk([number.node]) if node.op == "number"):
        return None
    compared, exact = "float32" if type in types.HALVES else type, number.as_number()
    near = constant(rounded(exact.attr, type), compared) if exact.op == "constant" else astype(exact, type)
    return [astype(near if value is number else data.node, compared) for value in pair]


def _result(
    result: Node | Integer,
    type: str,
    values: Sequence[Tracer],
    numbers: Sequence[Tracer],
    integer_type: str | None = None,
) -> Tracer:
    current().count_operation()
    exact, node = (result, result.converted(type)) if isinstance(result, Integer) else (None, result)
    scalar = all(value.scalar for value in values)
    return Tracer(
        node,
        max((value.axes for value in values), key=len),
        rank=max(value.rank for value in values),
        has_dropped_axes=any(value.has_dropped_axes for value in values),
        exact=exact,
        scalar=scalar,
        reduced=not scalar and all(value.scalar or value.reduced for value in values),
        width=Width.ANY if node.type == "bool" else _width(numbers),
        integer_type=integer_type,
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
