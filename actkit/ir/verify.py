"""Check a graph against the definitions of its operations.

This takes as long as a pass, so only the tests turn it on. They then verify the output of every pass, and every
program that is made, whatever made it.
"""

from collections.abc import Callable, Container, Iterable

from actkit.ir import ops, types
from actkit.ir.node import Node, Op, walk
from actkit.ir.types import DType

enabled = False

_ALLOWS: dict[str, Callable[[DType], bool]] = {
    "b": lambda type: type is types.bool_,
    "f": lambda type: type.is_float and not type.is_storage,
    "n": lambda type: type is not types.bool_ and not type.is_storage,
    "i": lambda type: not type.is_float and not type.is_storage,
    "t": lambda type: True,
    "?": lambda type: True,
}


class InvalidGraph(AssertionError):
    """This is a fault in actkit, whatever the formula was."""


def after(stage: str, roots: tuple[Node, ...], allowed: Container[Op] | None = None) -> tuple[Node, ...]:
    """The roots, which are verified if that is enabled."""
    if enabled:
        verify(roots, f"after {stage}, the graph", allowed)
    return roots


def verify(roots: Iterable[Node], stage: str, allowed: Container[Op] | None = None) -> None:
    """Without `allowed`, a graph may hold any operation."""
    for node in walk(roots):
        if fault := _fault(node) if allowed is None or node.op in allowed else "it is not allowed here":
            operands = ", ".join(arg.type for arg in node.args)
            raise InvalidGraph(f"{stage} has {node.op}({operands}) -> {node.type}, but {fault}")


def _fault(node: Node) -> str | None:
    op, takes = node.op, node.op.takes
    if not isinstance(node.type, DType):
        return "that type is a plain string"
    if takes.endswith("*"):
        takes = takes[:-2] + takes[-2] * (len(node.args) - len(takes) + 2)
    typed = [*zip(takes, (arg.type for arg in node.args)), (op.gives, node.type)]
    shared = {type for letter, type in typed if letter not in "b?"}
    if len(takes) != len(node.args) or len(shared) > 1 or not all(_ALLOWS[letter](type) for letter, type in typed):
        return f"its signature is {op.takes}->{op.gives}"
    if not isinstance(node.attr, op.attr):
        return f"its attribute is {node.attr!r}"
    if op in ops.REDUCTIONS and not (node.axes and node.axes == tuple(sorted(set(node.axes))) and node.axes[-1] < 0):
        return f"its axes {node.axes} are not negative and in order"
    return None
