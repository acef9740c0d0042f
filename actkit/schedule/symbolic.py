"""Integers that record what is done with them, so that a plan made for one call can serve others.

A planner is ordinary Python on lengths, strides and addresses. Given `Symbol`s in their place, it runs as usual on
the values of an example call. Meanwhile a *launch trace* records each piece of arithmetic as an instruction, and each
comparison as a *guard*, which notes the branch that was taken:

    n = trace.emit("load", 1000, ...)          v0 = load ...
    if n > 16:                                 guard 16 < v0
        size = n * 4                           v1 = v0 * 4

For any other call that passes the guards, the planner would take the same branches, so replaying the trace gives
exactly what it would give. Those calls are one *layout class*.

A planner should therefore compare only what it must. `minimum` and `maximum` here do not compare; Python's do.
`int(symbol)` fixes the value, which makes a class of each one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, cast

ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.floordiv,  # only of a number that is not negative, by one that is positive
    "and": operator.and_,
    "minimum": min,
    "maximum": max,
}
GUARDS = ("less", "less_equal", "equal", "not_equal", "is")
ANY = (-(1 << 63), (1 << 63) - 1)
NOT_NEGATIVE = (0, ANY[1])


def _operator(op: str, is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    return lambda self, other: _arithmetic(op, other, self) if is_reflected else _arithmetic(op, self, other)


class Symbol:
    """`value` is the example's. In every call that passes the guards so far, it lies from `low` to `high`."""

    __slots__ = ("equal_to", "high", "is_late", "low", "number", "trace", "value")

    def __init__(self, trace: Any, number: int, value: int, bounds: tuple[int, int], is_late: bool) -> None:
        self.trace, self.number, self.value = trace, number, value
        self.low, self.high = bounds
        self.is_late = is_late  # whether it is known only after an effect
        self.equal_to: Symbol | int | None = None  # what a guard has shown it to equal, which is used from then on

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", is_reflected=True)
    __floordiv__, __rfloordiv__ = _operator("divide"), _operator("divide", is_reflected=True)
    __and__ = _operator("and")

    def __mod__(self, divisor: int) -> Any:
        assert divisor.bit_count() == 1, "only powers of two are needed"
        return self & (divisor - 1)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __lt__(self, other: Any) -> bool:
        return _less(self, other)

    def __gt__(self, other: Any) -> bool:
        return _less(other, self)

    def __le__(self, other: Any) -> bool:
        return not _less(other, self)

    def __ge__(self, other: Any) -> bool:
        return not _less(self, other)

    def __eq__(self, other: object) -> bool:
        return _equal(self, other)

    def __bool__(self) -> bool:
        return not _equal(self, 0)

    def __index__(self) -> int:
        _equal(self, self.value)
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


def minimum(a: int, b: int) -> int:
    return cast(int, _arithmetic("minimum", a, b))


def maximum(a: int, b: int) -> int:
    return cast(int, _arithmetic("maximum", a, b))


def ceil_divide(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def always_equal(a: int, b: int) -> bool:
    """Whether they are known to be equal in the whole layout class. It adds no guard, so False says nothing."""
    a, b = resolved(a), resolved(b)
    return a is b or (not isinstance(a, Symbol) and not isinstance(b, Symbol) and a == b)


def example_of(x: Any) -> Any:
    """The value in the example call, with no guard: nothing that is recorded may depend on it."""
    return x.value if isinstance(x, Symbol) else x


def resolved(x: Any) -> Any:
    while isinstance(x, Symbol) and x.equal_to is not None:
        x = x.equal_to
    return x


def _bounds(x: Any) -> tuple[int, int]:
    return (x.low, x.high) if isinstance(x, Symbol) else (x, x)


def _trace_of(a: Any, b: Any) -> Any:
    return (a if isinstance(a, Symbol) else b).trace


def _arithmetic(op: str, a: Any, b: Any) -> Any:
    a, b = resolved(a), resolved(b)
    value = ARITHMETIC[op](example_of(a), example_of(b))
    if not isinstance(a, Symbol) and not isinstance(b, Symbol):
        return value
    if op in ("add", "multiply") and not isinstance(a, Symbol):
        a, b = b, a
    if not isinstance(b, Symbol):
        if (op, b) in (("add", 0), ("subtract", 0), ("multiply", 1), ("divide", 1)):
            return a
        if (op, b) in (("multiply", 0), ("and", 0)):
            return 0
    assert op != "divide" or (example_of(a) >= 0 and example_of(b) > 0)
    low, high = ANY
    if op not in ("divide", "and"):  # these are monotonic in each operand, so the extremes are at the corners
        corners = [ARITHMETIC[op](p, q) for p in _bounds(a) for q in _bounds(b)]
        low, high = max(low, min(corners)), min(high, max(corners))
    return _trace_of(a, b).emit(op, value, a, b, bounds=(low, high))


def _less(a: Any, b: Any) -> bool:
    a, b = resolved(a), resolved(b)
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    if a is b or a_high < b_low or a_low >= b_high:
        return a_high < b_low
    holds = bool(example_of(a) < example_of(b))
    lesser, greater = (a, b) if holds else (b, a)
    _trace_of(a, b).guard("less" if holds else "less_equal", lesser, greater)
    if isinstance(lesser, Symbol):
        lesser.high = min(lesser.high, _bounds(greater)[1] - holds)
    if isinstance(greater, Symbol):
        greater.low = max(greater.low, _bounds(lesser)[0] + holds)
    return holds


def _equal(a: Any, b: Any) -> bool:
    a, b = resolved(a), resolved(b)
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    if a is b or a_high < b_low or b_high < a_low or a_low == a_high == b_low == b_high:
        return bool(example_of(a) == example_of(b))
    if not isinstance(a, Symbol) or (isinstance(b, Symbol) and b.number > a.number):
        a, b = b, a  # now a is a symbol, and b is a constant or an earlier symbol
    holds = bool(a.value == example_of(b))
    a.trace.guard("equal" if holds else "not_equal", a, b)
    if holds:
        a.equal_to = b
    elif not isinstance(b, Symbol) and b == a.low:
        a.low += 1
    return holds
