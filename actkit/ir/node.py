"""Typed, interned nodes: building the same expression twice gives the same node."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Sequence
from enum import Enum, auto
from types import NoneType
from typing import Any, NamedTuple

from actkit.ir import ranges, types
from actkit.ir.types import DType
from actkit.support.caches import InternTable

Axes = tuple[int, ...]  # counted from the end, which broadcasting does not change, and in order

OPS: dict[str, Op] = {}


class Precision(Enum):
    """The attribute of a float32 operation that may give up digits. The first two are for results of 16 bits."""

    REDUCED = auto()  # 18 bits are enough.
    REDUCED_TERM = auto()  # The errors of a row's terms add up, so `exp` needs 20 bits there, as a GPU's `ex2` gives.
    FAST = auto()  # The user has asked for `precision="fast"`: see lower/math/fast.py.
    APPROXIMATE = auto()  # A GPU computes it with its approximate instructions.
    SOFTMAX = auto()  # An `exp` of softmax, whose bound grows with the operand and does not count subnormal results.


class View(NamedTuple):
    """The attribute of an `argument`: which of the call's arrays it is, and where its axes lie in the graph."""

    array: int
    axes: Axes


class Op:
    """The definition of an operation. Calling it makes a node, in which numbers take the nodes' type.

    A plain `Op` is a leaf, or is introduced by lowering. Those that a formula can use are `Traced`: see ops.py.

    `signature` has a letter for each operand, and one for the result, as in "bff->f". A `b` is a bool, and a `?` is
    any type. The other letters of one signature all stand for the same type, and say what that may be: `f` is float32
    or float64, `n` is that or an integer, `i` is an integer or a bool, and `t` is anything. Nothing computes in the
    storage types, such as float16. A `*` lets the last operand repeat, or be absent.

    `cost` is about how many vector instructions it takes, and `attr` is the class of its nodes' attribute. `range` is
    a rule as in ranges.py; without one, the result may be anything. `simplify` takes the operands, and gives a node
    with the same bits as the result, or None.
    """

    def __init__(
        self,
        name: str,
        signature: str,
        cost: int = 1,
        *,
        attr: Any = NoneType,
        range: ranges.Rule | None = None,
        simplify: Callable[..., Node | None] | None = None,
    ) -> None:
        OPS[name] = self  # a module defines its ops again if Ctrl-C has interrupted its import
        self.name, self.cost, self.attr, self.range, self.simplify = name, cost, attr, range, simplify
        self.takes, _, self.gives = signature.partition("->")
        self.conditions = 0 if self.gives == "b" else self.takes.count("b")  # these operands come first

    def __call__(self, *operands: Node | float, attr: Any = None) -> Node:
        type = next(value.type for value in operands[self.conditions :] if isinstance(value, Node))
        args = [value if isinstance(value, Node) else constant(value, type) for value in operands]
        simpler = self.simplify(*args) if self.simplify else None
        return simpler or make(self, types.bool_ if self.gives == "b" else type, *args, attr=attr)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _op_named, (self.name,)


def _op_named(name: str) -> Op:
    return OPS[name]


def _operator(name: str, *, swap: bool = False) -> Callable[[Node, Node | float], Node]:
    return lambda a, b: OPS[name](b, a) if swap else OPS[name](a, b)


class Node:
    """`op` applied to `args`. Unless it is NaN, its value lies from `low` to `high`."""

    __slots__ = ("__weakref__", "args", "attr", "high", "low", "op", "type")

    def __init__(self, op: Op, type: DType, args: tuple[Node, ...], attr: Any) -> None:
        self.op, self.type, self.args, self.attr = op, type, args, attr
        self.low: Any
        self.high: Any
        self.low, self.high = _float_range(self) if type.is_float else type.range

    def with_args(self, args: Sequence[Node]) -> Node:
        return self if tuple(args) == self.args else make(self.op, self.type, *args, attr=self.attr)

    @property
    def value(self) -> Any:
        """The number that a `constant` holds."""
        assert self.op.attr == float | int, self.op
        return self.attr

    @property
    def index(self) -> int:
        """The place of an `input` or a `number`."""
        assert isinstance(self.attr, int) and not self.args, self.op
        return self.attr

    @property
    def axes(self) -> Axes:
        """Those that a reduction or a `count` is over."""
        assert isinstance(self.attr, tuple) and self.args, self.op
        return self.attr

    @property
    def view(self) -> View:
        assert isinstance(self.attr, View), self.op
        return self.attr

    @property
    def precision(self) -> Precision | None:
        return self.attr if isinstance(self.attr, Precision) else None

    @property
    def stored_type(self) -> DType:
        """The type that it was converted from, or else its own."""
        return self.args[0].type if self.op is OPS["astype"] else self.type

    __add__, __radd__ = _operator("add"), _operator("add")
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")

    def __neg__(self) -> Node:
        return OPS["negative"](self)

    def __abs__(self) -> Node:
        return OPS["abs"](self)

    def __invert__(self) -> Node:
        return OPS["logical_not"](self)


_interned = InternTable(Node)


def make(op: Op, type: DType, *args: Node, attr: Any = None) -> Node:
    """A node exactly as it is given. This is for an operation whose operands do not tell its type."""
    key = (op, type, args, spelled(attr) if isinstance(attr, float) else attr)
    return _interned.get(key, op, type, args, attr)


def spelled(attr: Any) -> str:
    """Unlike `==`, this tells -0 from 0 and matches NaN. Unlike `repr`, it keeps NaN's sign, which `copysign` reads."""
    return "-nan" if attr != attr and math.copysign(1, attr) < 0 else repr(attr)


def constant(value: float, type: DType) -> Node:
    return make(OPS["constant"], type, attr=rounded(value, type) if type.is_float else int(value))


def input_node(index: int, type: DType) -> Node:
    return make(OPS["input"], type, attr=index)


def astype(x: Node, type: DType) -> Node:
    """Round once to a float type; to an integer type, truncate and saturate, with NaN to 0.

    A small type is converted by way of its widened one, so a backend meets few pairs of types. A float8 overflows here
    as any float does: it is trace/promotion.py that saturates it.
    """
    if x.type == type:
        return x
    if x.type.is_small and type != types.widened(x.type):
        x = astype(x, types.widened(x.type))
    if type.is_small:
        would_round_twice = type.is_float and x.type == types.float64
        return make(OPS["astype"], type, x if would_round_twice else astype(x, types.widened(type)))
    if x.op is OPS["constant"] and (x.value in (0, 1) if type.is_integer else type.is_float and not type.is_half):
        return constant(x.value, type)
    return make(OPS["astype"], type, x)


def wrapped(x: Node, type: DType) -> Node:
    """An integer or a bool in another integer type, keeping its low bits."""
    if x.type in (type, types.bool_):
        return astype(x, type)
    if x.op is not OPS["constant"]:
        return make(OPS["convert"], type, x)
    low, high = type.range
    return constant((x.value - low) % (high - low + 1) + low, type)


def rounded(value: float, type: DType) -> float:
    """To the nearest value of a float type. The processor's own conversion may be set to flush a subnormal one."""
    format = type.finfo
    try:
        if type != types.float64 and math.isfinite(value):
            unit = max(math.frexp(value)[1] - 1, format.min_exponent) - format.fraction
            value = math.copysign(math.ldexp(round(math.ldexp(value, -unit)), unit), value)
        return float(value) * math.inf if abs(float(value)) > format.largest else float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def extremes(node: Node, args: Sequence[ranges.Bounded]) -> Sequence[float]:
    """What the node's range rule gives for operands in these ranges, before rounding or overflow. It may be empty."""
    if node.op is OPS["constant"]:
        return [node.value]
    if node.op is OPS["bounded"]:
        return max(args[0].low, node.attr.low), min(args[0].high, node.attr.high)
    return node.op.range(*args) if node.op.range else ()


def _float_range(node: Node) -> tuple[float, float]:
    ends = () if node.type.is_storage else extremes(node, node.args)
    if not ends or any(map(math.isnan, ends)):
        return -math.inf, math.inf
    return rounded(min(ends), node.type), rounded(max(ends), node.type)


class Either(Container[Node]):
    """The union of two sets or mappings, without the copy that would make each short walk of a long graph slow."""

    def __init__(self, first: Container[Node], second: Container[Node]) -> None:
        self._first, self._second = first, second

    def __contains__(self, node: object) -> bool:
        return node in self._first or node in self._second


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
