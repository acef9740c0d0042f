"""Exact integer arithmetic, built from operations on machine integers.

Each value has a range that is known while tracing, and is computed in the narrowest machine integer that holds that
range. On uint8 data, (x - 128) * 3 lies from -384 to 381, so it is two int32 instructions and no more.

A sum of two int64s may overflow even the widest type. The machine integer is then still right modulo 2**64, and the
same operation in floats tells how often it has wrapped, since a float's error is tiny beside 2**64. That gives two
flags for each element: `above` where only an unsigned type holds the value, and `overflowed` where no type does, or a
divisor was 0. There the float stands for the value. A flag that the ranges rule out is None, and costs nothing.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, cast

from actkit.ir import ops, types
from actkit.ir.node import Node, Op, astype, constant, make, wrapped
from actkit.ir.types import DType

Flag = Node | None  # None is false in every element
_MOST_TERMS = 1 << 47  # of a sum: more would take hours to add, and with this many, 16-bit data still fits 64 bits


@dataclass(frozen=True, eq=False)
class Integer:
    node: Node  # the machine integer, of any integer type or bool
    low: int  # these two bound the elements that have not overflowed
    high: int
    above: Flag = None  # the value is too large for the widest signed type, so `node` reads as negative
    overflowed: Flag = None
    fallback: Node | None = None  # the value where it has overflowed, as a float
    modular: bool = True  # whether `node` has the true value's low bits even where that has overflowed

    def mapped(self, change: Callable[[Node], Node]) -> "Integer":
        above, overflowed, fallback = (part and change(part) for part in (self.above, self.overflowed, self.fallback))
        return replace(self, node=change(self.node), above=above, overflowed=overflowed, fallback=fallback)

    def converted(self, type: DType, from_float: Callable[[Node, DType], Node] = astype) -> Node:
        """Rounded once to a float type, or saturated to an integer type."""
        fits = type.is_integer and types.holds(type, self.low, self.high)
        if self.above is not None and not self.node.type.is_unsigned:
            unsigned = astype(wrapped(self.node, types.unsigned(self.node.type.bits)), type)
            node = unsigned if self.low >= 0 else _choose(self.above, unsigned, astype(self.node, type), type)
        else:
            node = wrapped(self.node, type) if fits else astype(self.node, type)
        return node if self.fallback is None else _choose(self.overflowed, from_float(self.fallback, type), node, type)


class Arithmetic:
    def __init__(self, widest: DType, float_type: DType) -> None:
        """`widest` is the widest signed type that the arrays' library has. Estimates are in `float_type`."""
        self._widest, self._float_type, self._bits = widest, float_type, widest.bits
        self._min, self._max = widest.range

    def of(self, node: Node, bounds: tuple[int, int] | None = None) -> Integer:
        low, high = bounds or ((node.value,) * 2 if node.op is ops.constant else node.type.range)
        node = astype(node, types.widened(node.type))
        return Integer(node, low, high, wrapped(node, self._widest) < 0 if high > self._max else None)

    def literal(self, value: int) -> Integer | None:
        """None if no machine integer holds it."""
        choices = types.int32, self._widest, types.unsigned(self._bits)
        return next((self.of(constant(value, type)) for type in choices if types.holds(type, value, value)), None)

    def length(self, count: Node) -> Integer:
        """An array's length, which is given as a float64."""
        if self._bits == 64:
            return self.of(astype(count, self._widest), (0, 1 << 53))
        return Integer(astype(count, self._widest), 0, self._max, None, count > self._max, count, modular=False)

    def apply(self, op: Op, *operands: Any) -> Integer | Node:
        """An element-wise operation. One that has no family of similar ones is the method of its own name."""
        if op in (ops.add, ops.subtract, ops.multiply):
            return self._modular(op, *operands)
        if op in ops.COMPARISONS:
            return self._compared(op, *operands)
        if op in (ops.minimum, ops.maximum):
            return self._extreme(op, *operands)
        if op in (ops.bitwise_or, ops.bitwise_xor):
            return self._bitwise(op, *operands)
        return cast(Integer, getattr(self, op.name)(*operands))

    # Operations that are right modulo any power of two

    def negative(self, a: Integer) -> Integer:
        return self._modular(ops.subtract, self._number(0), a)

    def _modular(self, op: Op, a: Integer, b: Integer) -> Integer:
        low, high = _range(op, a, b)
        type = self._type_for(low, high)
        node, estimate = op(wrapped(a.node, type), wrapped(b.node, type)), op(self._float(a), self._float(b))
        exact = self._checked(node, low, high, estimate, _either(a.overflowed, b.overflowed))
        return replace(exact, modular=a.modular and b.modular)

    def _checked(self, node: Node, low: int, high: int, estimate: Node, overflowed: Flag) -> Integer:
        """The value from `low` to `high` that has these low bits and is near the estimate."""
        above, span = None, 1 << self._bits
        if low >= 0 and self._max < high < span:
            above = node < 0
        elif low < self._min or high > self._max:
            excess = estimate - astype(node, estimate.type)
            if high > self._max:
                above = (node < 0) & (abs(excess - span) < span / 2)
            if low < self._min or high >= span:
                overflowed = _either(overflowed, _unless(above, ~(abs(excess) < span / 2)))
        return Integer(node, max(low, self._min), min(high, span - 1), above, overflowed, overflowed and estimate)

    # Comparisons and selections

    def _compared(self, op: Op, a: Integer, b: Integer) -> Node:
        holds = op(*self._operands(a, b))
        apart = a.above ^ b.above if a.above and b.above else a.above or b.above
        if apart is not None:  # there, the one that is above is the greater
            otherwise = None if op is ops.equal else apart if op is ops.not_equal else b.above
            holds = _pick(apart, otherwise, holds) or holds
        if (overflowed := _either(a.overflowed, b.overflowed)) is not None:
            holds = _pick(overflowed, op(self._float(a), self._float(b)), holds) or holds
        return holds

    def where(self, condition: Node, a: Integer, b: Integer) -> Integer:
        above, overflowed = _pick(condition, a.above, b.above), _pick(condition, a.overflowed, b.overflowed)
        node = ops.where(condition, *self._operands(a, b))
        fallback = overflowed and ops.where(condition, self._float(a), self._float(b))
        return Integer(
            node, min(a.low, b.low), max(a.high, b.high), above, overflowed, fallback, a.modular and b.modular
        )

    def _extreme(self, op: Op, a: Integer, b: Integer) -> Integer:
        low, high = _range(op, a, b)
        if not _either(a.above, b.above, a.overflowed, b.overflowed):
            return Integer(op(*self._operands(a, b)), low, high)
        take_b = self._compared(ops.less, *((a, b) if op is ops.maximum else (b, a)))
        chosen = self.where(take_b if b.overflowed is None else take_b | ops.isnan(self._float(b)), b, a)
        # Beside a value that has overflowed, the other may be chosen wherever it lies in its own range.
        return chosen if chosen.overflowed else self._bounded(chosen, low, high)

    def abs(self, a: Integer) -> Integer:
        if a.low >= 0 and a.overflowed is None:
            return a
        largest = max(-a.low, a.high)
        if a.overflowed is None and largest <= self._max:
            return Integer(abs(wrapped(a.node, self._type_for(0, largest))), 0, largest)
        magnitude = self.where(self._is_negative(a), self.negative(a), a)
        return self._bounded(magnitude, 0, max(largest, -self._min) if a.overflowed else largest)

    def sign(self, a: Integer) -> Integer:
        return self._clamped(a, -1, 1)

    def _clamped(self, a: Integer, low: int, high: int) -> Integer:
        return self._extreme(ops.minimum, self._extreme(ops.maximum, a, self._number(low)), self._number(high))

    def _is_negative(self, a: Integer) -> Node:
        return self._compared(ops.less, a, self._number(0))

    def _bounded(self, a: Integer, low: int, high: int) -> Integer:
        return replace(a, low=low, high=high, above=a.above if high > self._max else None)

    # Division

    def floor_divide(self, a: Integer, b: Integer) -> Integer:
        if _is_power_of_two(b):
            return self.bitwise_right_shift(a, self._number(b.low.bit_length() - 1))
        node, overflowed = self._floor_quotient(a, b)
        largest = max(-a.low, a.high)
        low, high = (min(a.low, 0), max(a.high, 0)) if b.low >= 0 else (-largest, largest)
        if b.low > 0:
            low, high = low // b.low, high // b.low
        quotient = self._checked(node, low, high, self._float(a) / self._float(b), overflowed)
        return self._with_fallback(quotient, ops.floor_divide, a, b)

    def remainder(self, a: Integer, b: Integer) -> Integer:
        if _is_power_of_two(b) and a.modular:
            return self.bitwise_and(a, self._number(b.low - 1))
        quotient, overflowed = self._floor_quotient(a, b)
        node = wrapped(a.node, quotient.type) - quotient * wrapped(b.node, quotient.type)
        low, high = min(0, b.low + 1), max(0, b.high - 1)
        above = b.above & (node < 0) if b.above is not None and high > self._max else None
        return self._with_fallback(Integer(node, low, high, above, overflowed), ops.remainder, a, b)

    def _floor_quotient(self, a: Integer, b: Integer) -> tuple[Node, Flag]:
        """The quotient's low bits, and where there is none. It never divides by a value that would trap."""
        largest = max(-a.low, a.high, -b.low, b.high)
        type = self._type_for(-largest, largest)
        x, y = wrapped(a.node, type), wrapped(b.node, type)
        overflowed = _either(a.overflowed, b.overflowed, ops.equal(y, 0) if b.low <= 0 <= b.high else None)
        y = _choose(overflowed, constant(1, type), y, type) if b.low < b.high or b.overflowed or b.low == 0 else y
        if a.above is None and b.above is None and not (a.low == self._min and b.low <= -1 <= b.high):
            return make(ops.floor_divide, type, x, y, attr=largest.bit_length()), overflowed

        a_negative, b_negative = _unless(a.above, x < 0), _unless(overflowed, _unless(b.above, y < 0))
        x, y = _choose(a_negative, -x, x, type), _choose(b_negative if b.low < 0 else None, -y, y, type)
        quotient = self._unsigned_quotient(x, y)
        rounded_up = quotient + astype(ops.not_equal(quotient * y, x), type)
        return _choose(a_negative ^ b_negative, -rounded_up, quotient, type), overflowed

    def _unsigned_quotient(self, x: Node, y: Node) -> Node:
        """It uses only signed operations, as torch has no others. Halving x makes the quotient at most 1 too low."""
        twice = ops.floor_divide((x >> 1) & self._max, ops.maximum(y, 1)) << 1
        quotient = ops.where(y < 0, 0, twice)
        return quotient + astype((y ^ self._min) <= ((x - quotient * y) ^ self._min), x.type)

    def _with_fallback(self, exact: Integer, op: Op, a: Integer, b: Integer) -> Integer:
        if exact.overflowed is None:
            return exact
        x, y = self._float(a), self._float(b)
        if a.overflowed is None and b.overflowed is None:  # the divisor is 0, or is -1 and the quotient too low
            fallback = x / y if op is ops.floor_divide else constant(math.nan, self._float_type)
        else:  # the other elements are kept from the float division's slow path for huge quotients
            fallback = op(ops.where(exact.overflowed, x, 1), y)
        return replace(exact, fallback=fallback, modular=False)

    # Bits. A negative number has infinitely many ones, as in Python.

    def bitwise_and(self, a: Integer, b: Integer) -> Integer:
        for value, mask in ((a, b), (b, a)):
            if mask.low >= 0 and mask.overflowed is None and value.modular:  # only the value's low bits matter
                type = self._type_for(0, mask.high)
                return self.of(wrapped(value.node, type) & wrapped(mask.node, type), (0, mask.high))
        return self._bitwise(ops.bitwise_and, a, b)

    def _bitwise(self, op: Op, a: Integer, b: Integer) -> Integer:
        (low, high), (x, y) = _range(op, a, b), self._operands(a, b)
        node, above, overflowed = op(x, y), None, _either(a.overflowed, b.overflowed)
        if high > self._max:
            negative = op(_unless(a.above, x < 0), _unless(b.above, y < 0)) if low else None
            above, overflowed = _unless(negative, node < 0), _either(overflowed, negative and negative & (node >= 0))
        no_bits = overflowed and constant(math.nan, self._float_type)
        return Integer(node, max(low, self._min), high, above, overflowed, no_bits, a.modular and b.modular)

    def bitwise_left_shift(self, a: Integer, n: Integer) -> Integer:
        count, overflowed = self._shift_count(n)
        ends = [end << min(max(places, 0), self._bits + 1) for end in (a.low, a.high) for places in (n.low, n.high)]
        type = self._type_for(min(ends), max(ends))
        most = type.bits - 1
        node = wrapped(a.node, type) << wrapped(ops.minimum(count, most) if n.high > most else count, type)
        node = ops.where(count > most, 0, node) if n.high > most else node
        shifted = self._checked(node, min(ends), max(ends), self._scaled(a, n, 1), _either(a.overflowed, overflowed))
        return replace(shifted, modular=a.modular and overflowed is None)

    def bitwise_right_shift(self, a: Integer, n: Integer) -> Integer:
        (count, overflowed), type = self._shift_count(n), self._type_for(a.low, a.high)
        ends = [end >> min(max(places, 0), self._bits) for end in (a.low, a.high) for places in (n.low, n.high)]
        x, count, most = wrapped(a.node, type), wrapped(count, type), type.bits - 1
        node, above = x >> (ops.minimum(count, most) if n.high > most else count), None
        if a.above is not None:  # zeros must come in from the left
            node = ops.where(a.above & (count > 0), ((x >> 1) & self._max) >> ops.maximum(count - 1, 0), node)
            above = a.above & (node < 0) if max(ends) > self._max else None
        overflowed = _either(a.overflowed, overflowed)
        # The floor of a negative number is at most -1, even where the scaling has underflowed to 0.
        floor = overflowed and ops.floor(self._scaled(a, n, -1))
        fallback = floor and ops.where(self._float(a) < 0, ops.minimum(floor, -1), floor)
        return Integer(node, min(ends), max(ends), above, overflowed, fallback, modular=overflowed is None)

    def _shift_count(self, n: Integer) -> tuple[Node, Flag]:
        """The count clamped to the width, and where it is negative or too large. There a shift is a float product."""
        if n.low >= 0 and n.high <= self._bits and n.overflowed is None:
            return wrapped(n.node, types.int32), None
        count = wrapped(self._clamped(n, 0, self._bits).node, types.int32)
        return count, _either(n.overflowed, self._is_negative(n) if n.low < 0 else None)

    def _scaled(self, a: Integer, n: Integer, sign: int) -> Node:
        x = self._float(a)
        return ops.where(ops.equal(x, 0), x, x * ops.exp2(self._float(n) * sign))

    # Reductions

    def total(self, op: Op, a: Integer, over: Callable[[Op, Node], Node], precise: DType) -> Integer:
        """A sum or a product. `over(op, terms)` makes a reduction. The estimate is in the type `precise`."""
        node, estimate = over(op, wrapped(a.node, self._widest)), over(op, a.converted(precise))
        overflowed = a.overflowed and ops.not_equal(over(ops.sum, astype(a.overflowed, self._widest)), 0)
        low, high = min(a.low, 0) * _MOST_TERMS, max(a.high, 0) * _MOST_TERMS
        if op is ops.prod:
            low, high = 4 * self._min, 4 * self._max  # `_checked` needs to know only that no type holds these
        return replace(self._checked(node, low, high, estimate, overflowed), modular=a.modular)

    def narrowest(self, a: Integer) -> Node:
        """Its machine integer, in the narrowest signed type that holds its range."""
        return wrapped(a.node, self._type_for(a.low, a.high))

    def extreme(self, op: Op, a: Integer, over: Callable[[Op, Node], Node]) -> Integer:
        """A maximum or a minimum."""
        x = self.narrowest(a)
        node, above = over(op, x), None
        if a.above is not None:
            # The machine integers sort rightly among the elements that are `above`, and among those that are not. For a
            # maximum the first kind wins if there is any, and for a minimum the second.
            above, wins = over(op, astype(a.above, x.type)) > 0, op is ops.max
            winner = over(op, ops.where(a.above if wins else ~a.above, x, self._min if wins else self._max))
            node = ops.where(above if wins else ~above, winner, node)
        overflowed = a.overflowed and over(ops.max, astype(a.overflowed, x.type)) > 0
        return Integer(
            node, a.low, a.high, above, overflowed, overflowed and over(op, self._float(a)), modular=overflowed is None
        )

    def _type_for(self, low: int, high: int) -> DType:
        """A type narrower than int32 would not be faster, as each lane ends as a float."""
        return types.int32 if types.holds(types.int32, low, high) else self._widest

    def _operands(self, a: Integer, b: Integer) -> tuple[Node, Node]:
        type = self._type_for(min(a.low, b.low), max(a.high, b.high))
        if (a.overflowed and a.modular) or (b.overflowed and b.modular):
            type = self._widest
        return wrapped(a.node, type), wrapped(b.node, type)

    def _float(self, a: Integer) -> Node:
        return a.converted(self._float_type)

    def _number(self, value: int) -> Integer:
        literal = self.literal(value)
        assert literal is not None
        return literal


def _range(op: Op, a: Integer, b: Integer) -> tuple[int, int]:
    assert op.range
    ends = op.range(a, b)
    return min(ends), max(ends)


def _is_power_of_two(a: Integer) -> bool:
    return a.node.op is ops.constant and a.low > 0 and a.low.bit_count() == 1


def _choose(flag: Flag, a: Node, b: Node, type: DType) -> Node:
    return b if flag is None else make(ops.where, type, flag, a, b)


def _either(*flags: Flag) -> Flag:
    present = [flag for flag in flags if flag is not None]
    return reduce(operator.or_, present) if present else None


def _unless(exception: Flag, flag: Node) -> Node:
    return flag if exception is None else flag & ~exception


def _pick(condition: Node, a: Flag, b: Flag) -> Flag:
    return _either(a and a & condition, b and _unless(condition, b))
