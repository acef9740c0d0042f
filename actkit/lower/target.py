"""What lowering knows of the backend that it lowers for."""

from enum import Enum, auto
from typing import NamedTuple

from actkit.ir import ops, types
from actkit.ir.node import Node, Op, Precision
from actkit.ir.types import DType


class Reciprocals(Enum):
    """When a loop is to divide by a reciprocal, as division.py does."""

    NEVER = auto()
    IF_SHORT = auto()  # The divider takes a dividend that needs a test, or that keeps the multipliers busy.
    IF_UNTESTED = auto()  # A dividend that would need a test is left to the divider.
    ALWAYS = auto()


class Target(NamedTuple):
    # The operations that it implements beyond `ops.PRIMITIVES`, which are then not decomposed. With `ops.flush`, its
    # float32 arithmetic takes and gives 0 in place of a subnormal number. `ops.permute` comes with `ops.scale`,
    # `ops.exponent` and both mantissas.
    native: frozenset[Op] = frozenset()
    halves: frozenset[DType] = frozenset()  # the 16-bit floats that `convert` takes to and from float32
    fast_subnormals: bool = False  # they take no longer than other numbers
    costly_branches: bool = False  # an `unlikely` that is taken costs far more than its slow side
    is_array_api: bool = False  # only the standard's operations may be used

    # A decomposition also learns these two of the node that it replaces.
    reduced: bool = False  # it needs only the precision of a 16-bit result
    digits: int | None = None  # the magnitudes in its integer division have at most this many bits

    def for_node(self, node: Node) -> "Target":
        digits = node.attr if node.op in (ops.floor_divide, ops.quotient) else None
        return self._replace(reduced=node.precision is Precision.REDUCED, digits=digits)

    def flushes(self, x: Node) -> bool:
        return ops.flush in self.native and x.type == types.float32
