"""In what order a row loop computes a program's reductions, and which values it keeps from one pass for the next."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from actkit.ir import ops, types
from actkit.ir.node import Node, walk
from actkit.ir.ops import PER_ROW, REDUCTIONS
from actkit.ir.program import Program


class Pass(NamedTuple):
    reductions: list[Node]


class Branch(NamedTuple):
    """Shortcuts with one condition. Where that fails, their general sides are computed, with passes of their own."""

    ok: Node
    shortcuts: list[Node]


def in_order(roots: Iterable[Node], known: Container[Node] = ()) -> Iterator[Pass | Branch]:
    """All that must come before the roots can be computed. Each needs only `known` and those before it."""
    nodes = walk(roots, known, _always_needed)
    pending = {node for node in nodes if node.op in PER_ROW}
    while pending:
        waiting: set[Node] = set()
        for node in nodes:
            if any(arg in pending or arg in waiting for arg in _always_needed(node)):
                waiting.add(node)
        ready = [node for node in nodes if node in pending and node not in waiting]
        if reductions := [node for node in ready if node.op in REDUCTIONS]:
            yield Pass(reductions)
            pending.difference_update(reductions)
            continue
        # One whose general side needs another goes after it, or the other's passes would be written twice.
        ok = min(ready, key=lambda node: len(pending.intersection(walk(node.args[2:], known)))).args[0]
        shortcuts = [node for node in ready if node.args[0] is ok]
        yield Branch(ok, shortcuts)
        pending.difference_update(shortcuts)


def has_one_pass(program: Program) -> bool:
    return len([*in_order(program.outputs)]) == 1


def costs_per_element(program: Program, constant_inputs: Container[Node]) -> dict[Node, int]:
    """Of the steps that a loop takes for each element: not once for a slice, nor only in a branch."""
    if not program.reductions:
        return {node: node.op.cost for node in program.nodes}
    nodes, varying = walk(program.outputs, args=_always_needed), set[Node]()
    for node in nodes:
        if (
            node not in constant_inputs
            and node.op not in PER_ROW
            and (node.op is ops.input or varying.intersection(node.args))
        ):
            varying.add(node)
    return {node: node.op.cost for node in nodes if node in varying or node.op in REDUCTIONS}


def saved_values(program: Program, gathered: Container[Node]) -> list[Node]:
    """The topmost costly values that one pass computes and a later one needs. Gathering an input counts as costly."""
    per_slice = {node for node in program.nodes if node.op in PER_ROW}
    varying = set[Node]()
    for node in program.nodes:
        if node.op is ops.input or (node not in per_slice and any(arg in varying for arg in node.args)):
            varying.add(node)
    passes = [each.reductions for each in in_order(program.outputs) if isinstance(each, Pass)]
    computed, saved = set[Node](), dict[Node, None]()
    for roots in [*([node.args[0] for node in reductions] for reductions in passes), program.outputs]:
        nodes = walk(roots, per_slice | computed)
        saved |= {node: None for node in (*roots, *(arg for n in nodes for arg in n.args)) if node in computed}
        computed |= {node for node in nodes if node in varying and (node.op.cost > 1 or node in gathered)}
    return [node for node in saved if node.type != types.bool_]


def reads_after_saving(outputs: Sequence[Node], saved: Node, constant_inputs: Container[Node]) -> bool:
    """Whether any pass or branch after the one that saves this value loads an input that varies within a slice."""
    done = set[Node]()
    for each in in_order(outputs):
        done.update(each.reductions if isinstance(each, Pass) else each.shortcuts)
        if isinstance(each, Pass) and saved in walk(each.reductions):
            break
    return any(node.op is ops.input and node not in constant_inputs for node in walk(outputs, {*done, saved}))


def _always_needed(node: Node) -> Sequence[Node]:
    return node.args[:2] if node.op is ops.fast_path else node.args
