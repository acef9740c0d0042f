"""Interval arithmetic: the range rules that the operations' definitions name.

A rule takes the operands' ranges, and gives numbers among which are the least and the greatest exact result; or none,
if it cannot tell. The same rules bound every float node as it is made, the exact integers of a trace
(trace/integers.py), and the integers that are moved into narrow lanes (lower/narrowing.py).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

Ends = Sequence[Any]
Rule = Callable[..., Ends]


class Bounded(Protocol):
    """A node, a `Range`, or anything else that has these."""

    @property
    def low(self) -> Any: ...

    @property
    def high(self) -> Any: ...


class Range(NamedTuple):
    low: Any
    high: Any


def of_first(a: Bounded, *_: Bounded) -> Ends:
    return a.low, a.high


def or_zero(a: Bounded) -> Ends:
    return a.low, a.high, 0.0


def negative(a: Bounded) -> Ends:
    return -a.low, -a.high


def absolute(a: Bounded) -> Ends:
    return 0, max(-a.low, a.high)


def exp(a: Bounded) -> Ends:
    return 0.0, 1.0 if a.high <= 0 else math.inf


def add(a: Bounded, b: Bounded) -> Ends:
    return a.low + b.low, a.high + b.high


def subtract(a: Bounded, b: Bounded) -> Ends:
    return a.low - b.high, a.high - b.low


def multiply(a: Bounded, b: Bounded) -> Ends:
    if a is b:
        return 0, a.low * a.low, a.high * a.high
    return [p * q for p in (a.low, a.high) for q in (b.low, b.high)]


def maximum(a: Bounded, b: Bounded) -> Ends:
    return max(a.low, b.low), max(a.high, b.high)


def minimum(a: Bounded, b: Bounded) -> Ends:
    return min(a.low, b.low), min(a.high, b.high)


def either(condition: Bounded, a: Bounded, b: Bounded) -> Ends:
    return a.low, a.high, b.low, b.high


def bitwise(a: Bounded, b: Bounded) -> Ends:
    """A negative number has infinitely many ones, as in Python."""
    size = 1 << max(~a.low, a.high, ~b.low, b.high, 0).bit_length()
    return -size if min(a.low, b.low) < 0 else 0, size - 1


def right_shift(a: Bounded, count: Bounded) -> Ends:
    return (a.low >> count.low, a.high >> count.low) if 0 <= count.low == count.high else ()


def floor_divide(a: Bounded, b: Bounded) -> Ends:
    return (a.low // b.low, a.high // b.low) if isinstance(b.low, int) and 0 < b.low == b.high else ()
