"""The driver of every pass over a graph, and pattern matching."""

from collections.abc import Callable, Iterable

from actkit.ir.node import Node, Op, make, walk
from actkit.ir.ops import REDUCTIONS
from actkit.ir.types import DType

Nodes = tuple[Node, ...]
_PLACEHOLDER = Op("placeholder", "->?", attr=str)


def rewrite(
    roots: Iterable[Node],
    rule: Callable[[Node, Node], Node | None] | None = None,
    done: dict[Node, Node] | None = None,
    args: Callable[[Node], Iterable[Node]] = lambda node: node.args,
) -> Nodes:
    """Rebuild a graph from the leaves up.

    `rule(old, new)` is shown each node as it was, and with its operands rewritten. It gives the node's replacement, or
    None to keep `new`. `done` has replacements that are known beforehand, and the others are added to it. `args`
    chooses the operands to enter.
    """
    roots, done = tuple(roots), {} if done is None else done
    for old in walk(roots, done, args):
        new = old.with_args([done.get(arg, arg) for arg in old.args])
        done[old] = (rule(old, new) if rule else None) or new
    return tuple(done[root] for root in roots)


def substitute(roots: Iterable[Node], replacements: dict[Node, Node]) -> Nodes:
    """Each node that is rebuilt is added to `replacements`, so several calls can share the work."""
    return rewrite(roots, done=replacements)


def expand(roots: Iterable[Node], rule: Callable[[Node], Node | None]) -> Nodes:
    """Apply a rule until it has nothing to replace. It sees a node's operands before they are expanded themselves."""
    done: dict[Node, Node] = {}

    def again(old: Node, new: Node) -> Node | None:
        return rewrite([found], again, done)[0] if (found := rule(old)) else None

    return rewrite(roots, again, done)


def placeholder(name: str, type: DType) -> Node:
    """In a pattern, it stands for any node."""
    return make(_PLACEHOLDER, type, attr=name)


def matched(pattern: Node, node: Node) -> dict[str, Node] | None:
    """What each placeholder stands for. A reduction must have the same axes, but a precision may differ."""
    found, pairs = dict[str, Node](), [(pattern, node)]
    while pairs:
        pattern, node = pairs.pop()
        if pattern.op is _PLACEHOLDER:
            is_same = found.setdefault(pattern.attr, node) is node and node.type == pattern.type
        elif not pattern.args:
            is_same = pattern is node
        else:
            is_same = pattern.op is node.op and (node.op not in REDUCTIONS or pattern.axes == node.axes)
            pairs += zip(pattern.args, node.args)
        if not is_same:
            return None
    return found
