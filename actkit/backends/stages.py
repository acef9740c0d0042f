"""Split a program at the reductions that a backend cannot fuse, into programs that run one after another."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from actkit.graph.node import Node, walk
from actkit.graph.operations import REDUCTIONS, cost
from actkit.graph.program import Program, extract


class Stage(NamedTuple):
    """Values are numbered: first the whole program's inputs, then what each stage but the last has made."""

    program: Program
    reads: list[int]
    reduction: Node | None = None  # reduce the program's one result by this node's `op` and `attr`


def split(program: Program, unfused: Collection[Node], *, keep: bool = True) -> list[Stage]:
    """With `keep`, a costly value that several stages need is stored by a stage of its own, not computed again."""
    key = ("stages", tuple(unfused), keep)
    if key not in program.cache:
        needs = [[reduction.args[0]] for reduction in unfused] + [list(program.outputs)]
        kept = worth_keeping(needs, {*program.inputs, *unfused}) if keep else []
        known, stages = list(program.inputs), []
        for node in program.nodes:
            if node in unfused:
                stages.append(Stage(*extract(node.args, known), node))
            elif node in kept:
                stages.append(Stage(*extract([node], known)))
            else:
                continue
            known.append(node)
        program.cache[key] = [*stages, Stage(*extract(program.outputs, known))]
    found: list[Stage] = program.cache[key]
    return found


def worth_keeping(passes: Iterable[list[Node]], known: Collection[Node], costly: Collection[Node] = ()) -> list[Node]:
    """The topmost costly values that one pass computes and a later one needs. Each pass is a list of its roots."""
    computed: set[Node] = set()
    kept: dict[Node, None] = {}
    for roots in passes:
        nodes = walk(roots, {*known, *computed})
        kept |= {node: None for node in (*roots, *(arg for n in nodes for arg in n.args)) if node in computed}
        varying = set[Node]()  # not one value for a whole row
        for node in walk(roots):
            if node.op == "input" or (node.op not in REDUCTIONS and any(arg in varying for arg in node.args)):
                varying.add(node)
        computed |= {node for node in nodes if node in varying and (cost(node.op) > 1 or node in costly)}
    return list(kept)
