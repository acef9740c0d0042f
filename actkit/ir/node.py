"""Typed, interned nodes: building the same expression twice gives the same node."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable
from typing import Any
from weakref import WeakValueDictionary

from actkit.ir import types
from actkit.ir.operations import ELEMENTWISE
from actkit.support.lock import LOCK

_interned: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()


def _operator(op: str, *, swap: bool = False) -> Callable[[Node, Node | float], Node]:
    return lambda a, b: apply(op, b, a) if swap else apply(op, a, b)


class Node:
    """`op` applied to `args`. Unless it is NaN, its value lies from `low` to `high`."""

    __slots__ = ("__weakref__", "args", "attr", "high", "low", "op", "type")

    def __init__(self, op: str, type: str, args: tuple[Node, ...], attr: Any) -> None:
        self.op, self.type, self.args, self.attr = op, type, args, attr
        self.low, self.high = _bounds(self)

    __add__, __radd__ = _operator("add"), _operator("add")
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")

    def __neg__(self) -> Node:
        return apply("negative", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __invert__(self) -> Node:
        return apply("logical_not", self)


def make(op: str, type: str, *args: Node, attr: Any = None) -> Node:
    key = (op, type, args, attr.hex() if isinstance(attr, float) else attr)  # hex() tells -0 from 0 and matches NaN
    with LOCK:  # a weak dictionary's `setdefault` is not atomic
        return _interned.get(key) or _interned.setdefault(key, Node(op, type, args, attr))


def constant(value: float, type: str) -> Node:
    return make("constant", type, attr=rounded(value, type) if type in types.FLOATS else int(value))


def rounded(value: float, type: str) -> float:
    """To the nearest value of a float type. The processor's own conversion may be set to flush a subnormal one."""
    format = types.FORMATS[type]
    try:
        if type != "float64" and math.isfinite(value):
            unit = max(math.frexp(value)[1] - 1, format.min_exponent) - format.fraction
            value = math.copysign(math.ldexp(round(math.ldexp(value, -unit)), unit), value)
        return float(value) * math.inf if abs(float(value)) > format.largest else float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def apply(op: str, *operands: Node | float) -> Node:
    """An element-wise operation, simplified only in ways that keep its bits. Numbers take the nodes' type."""
    values = operands[1:] if op in ("where", "rarely", "shortcut") else operands
    type = next(value.type for value in values if isinstance(value, Node))
    args = [value if isinstance(value, Node) else constant(value, type) for value in operands]
    if op == "where" and args[0].op == "constant":
        return args[1] if args[0].attr else args[2]
    if op in ELEMENTWISE and ELEMENTWISE[op].gives == "b":
        return make(op, "bool", *args)
    return _simplified(op, args[0], args[-1]) or make(op, type, *args)


def astype(x: Node, type: str) -> Node:
    """Round once to a float type; to an integer type, truncate and saturate, with NaN to 0."""
    if x.type == type:
        return x
    if x.op == "constant" and (type in ("float32", "float64") or (type in types.INTEGERS and x.attr in (0, 1))):
        return constant(x.attr, type)
    return make("astype", type, x)


def wrapped(x: Node, type: str) -> Node:
    """An integer or a bool in another integer type, keeping its low bits."""
    if x.type in (type, "bool"):
        return astype(x, type)
    low, high = types.integer_range(type)
    return constant((x.attr - low) % (high - low + 1) + low, type) if x.op == "constant" else make("convert", type, x)


def _simplified(op: str, a: Node, b: Node) -> Node | None:
    if op == "negative" and a.op == "negative":
        return a.args[0]
    if op == "multiply" and a.op == "constant" and a.attr == 1:
        return b
    if b.op != "constant" or b.type not in types.FLOATS:
        return None
    if op in ("multiply", "divide") and b.attr == 1:
        return a
    if op == "divide" and abs(math.frexp(b.attr)[0]) == 0.5 and 2.0**-126 <= abs(b.attr) <= 2.0**126:
        return apply("multiply", a, 1 / b.attr)
    if (op == "maximum" and a.low >= b.attr) or (op == "minimum" and a.high <= b.attr):
        return a
    return None


def _bounds(node: Node) -> tuple[float, float]:
    if node.type not in types.FLOATS:
        return types.integer_range(node.type)
    ends = _extremes(node.op, node.attr, *node.args) if node.type not in types.HALVES else None
    if not ends or any(map(math.isnan, ends)):
        return -math.inf, math.inf
    return rounded(min(ends), node.type), rounded(max(ends), node.type)


def _extremes(op: str, attr: Any, *args: Node) -> list[float] | None:
    match op, args:
        case "constant", ():
            return [attr]
        case "astype" | "flush", (a,):
            return [a.low, a.high] + [0.0] * (op == "flush")
        case "with_differential", (a, _):
            return [a.low, a.high]
        case "bounded", (a,):
            return [max(a.low, attr[0]), min(a.high, attr[1])]
        case "negative", (a,):
            return [-a.low, -a.high]
        case "abs", (a,):
            return [0.0, max(-a.low, a.high)]
        case "exp", (a,):
            return [0.0, 1.0 if a.high <= 0 else math.inf]
        case "add", (a, b):
            return [a.low + b.low, a.high + b.high]
        case "subtract", (a, b):
            return (
                [-math.inf, 0.0]
                if b.op in ("max", "max_of_numbers") and b.args[0] is a
                else [a.low - b.high, a.high - b.low]
            )
        case "multiply", (a, b):
            if a is b:
                return [0.0, a.low * a.low, a.high * a.high]
            return [p * q for p in (a.low, a.high) for q in (b.low, b.high)]
        case "maximum" | "minimum", (a, b) if not any(x.op == "constant" and math.isnan(x.attr) for x in args):
            pick = max if op == "maximum" else min
            return [pick(a.low, b.low), pick(a.high, b.high)]
        case "where", (condition, a, b) if condition.op == "less" and condition.args == (b, a) and a.op == "constant":
            return [a.attr, max(a.attr, b.high)]
        case "where", (_, a, b):
            return [a.low, a.high, b.low, b.high]
    return None


def walk(
    roots: Iterable[Node], stop: Container[Node] = (), args: Callable[[Node], Iterable[Node]] = lambda node: node.args
) -> list[Node]:
    """The nodes under `roots`, each after its arguments, not entering those in `stop`. It does not recurse."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen and node not in stop:
            seen.add(node)
            stack.append((node, True))
            stack.extend([(arg, False) for arg in args(node)][::-1])
    return order


def rewrite(
    roots: Iterable[Node], done: dict[Node, Node], rule: Callable[[Node], Node | None] = lambda node: None
) -> tuple[Node, ...]:
    """Swap in the nodes of `done`, and what `rule` gives for a node, itself rewritten. `done` records the work."""
    roots = tuple(roots)
    for node in walk(roots, done):
        if (replacement := rule(node)) is not None:
            (done[node],) = rewrite([replacement], done, rule)
        else:
            done[node] = make(node.op, node.type, *(done[arg] for arg in node.args), attr=node.attr)
    return tuple(done[root] for root in roots)
