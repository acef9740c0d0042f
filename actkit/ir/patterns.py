"""Finding and replacing small shapes of graph, from the leaves up."""

from collections.abc import Callable, Iterable, Mapping

from actkit.ir import types
from actkit.ir.node import Node, make, walk
from actkit.ir.operations import REDUCTIONS

Rule = Callable[[Node], Node | None]


def rebuilt(
    roots: Iterable[Node], rule: Rule = lambda node: None, known: Mapping[Node, Node] | None = None
) -> tuple[Node, ...]:
    """Unlike `rewrite`, this shows the rule a node whose arguments it has been applied to already."""
    roots, done = tuple(roots), dict(known or {})
    for node in walk(roots, done):
        new = make(node.op, node.type, *(done[arg] for arg in node.args), attr=node.attr)
        done[node] = rule(new) or new
    return tuple(done[root] for root in roots)


def placeholder(name: str, type: str) -> Node:
    """In a pattern, it stands for any node."""
    return make("placeholder", type, attr=name)


def matched(pattern: Node, node: Node) -> dict[str, Node] | None:
    """What each placeholder stands for. A reduction must have the same axes; a hint such as "coarse" may differ."""
    found, pairs = dict[str, Node](), [(pattern, node)]
    while pairs:
        pattern, node = pairs.pop()
        if pattern.op == "placeholder":
            is_same = found.setdefault(pattern.attr, node) is node and node.type == pattern.type
        elif not pattern.args:
            is_same = pattern is node
        else:
            is_same = pattern.op == node.op and (node.op not in REDUCTIONS or pattern.attr == node.attr)
            pairs += zip(pattern.args, node.args)
        if not is_same:
            return None
    return found


def folded(node: Node) -> Node | None:
    """The same value and shape without a step that a constant makes idle, such as x * 1."""
    match node.op, node.args:
        case "flush", (x,):
            return x
        case ("multiply", (x, one)) | ("fma", (x, one, _)) if _is(one, 1):
            return x if node.op == "multiply" else make("add", node.type, x, node.args[2])
        case "subtract", (x, zero) if _is(zero, 0):
            return x
        case "where", (condition, a, b) if (truth := _truth(condition)) is not None:
            taken = a if truth else b
            return taken if _shaped_by(taken) == _shaped_by(node) else None
    return None


def _is(node: Node, value: float) -> bool:
    return node.type in types.FLOATS and node is make("constant", node.type, attr=float(value))


def _truth(condition: Node) -> bool | None:
    if condition.op == "logical_and" and any(arg.op == "constant" and not arg.attr for arg in condition.args):
        return False
    return bool(condition.attr) if condition.op == "constant" else None


def _shaped_by(node: Node) -> set[Node]:
    """The inputs and the reductions that are broadcast together to give a node its shape."""
    nodes = walk([node], args=lambda each: () if each.op in REDUCTIONS else each.args)
    return {each for each in nodes if each.op == "input" or each.op in REDUCTIONS}
