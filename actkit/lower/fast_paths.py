"""A program's fast paths, for a library that cannot branch for each row. It branches once, for the whole array.

A norm sums its squares once, and needs further passes only for the rows that must be rescaled or recentred. A compiled
row loop branches for each row, and torch and JAX use this module. Other libraries, and a program that is cut into
stages, always take the general form.
"""

from functools import reduce
from typing import NamedTuple

from actkit.ir import ops
from actkit.ir.node import Node, input_node, make, walk
from actkit.ir.ops import REDUCTIONS
from actkit.ir.program import Program
from actkit.ir.rewrite import rewrite, substitute
from actkit.lower.simplify import folded


class Branches(NamedTuple):
    """`test` runs first. Its first output tells for each row whether `fast` serves, and its others follow the inputs.

    `mixed` serves any rows. It holds `by_row(ok, fast, general)`, whose value is that of `where`. So a row's bits do
    not depend on which branch the other rows call for.
    """

    test: Program
    fast: Program
    mixed: Program


def branches_of(program: Program, inputs: int) -> Branches | None:
    """`inputs` is how many the program is given. None if it has no fast path."""
    if (key := ("branches", inputs)) not in program.cache:
        program.cache[key] = _branches(program, inputs) if ops.fast_path in program.ops else None
    found: Branches | None = program.cache[key]
    return found


def _branches(program: Program, inputs: int) -> Branches:
    taken = walk(program.outputs, args=lambda node: node.args[:2] if node.op is ops.fast_path else node.args)
    conditions = dict.fromkeys(node.args[0] for node in taken if node.op is ops.fast_path)
    ok, *fast = rewrite([reduce(ops.logical_and, conditions), *program.outputs], _fast)
    mixed = rewrite(program.outputs, _mixed)
    sums = [node for node in walk([ok]) if node.op in REDUCTIONS]
    given = {node: input_node(at, node.type) for at, node in enumerate(sums, inputs)}
    return Branches(Program.of([ok, *sums]), *(Program.of(substitute(each, dict(given))) for each in (fast, mixed)))


def _fast(_: Node, node: Node) -> Node | None:
    return node.args[1] if node.op is ops.fast_path else folded(node)


def _mixed(_: Node, node: Node) -> Node | None:
    return make(ops.by_row, node.type, *node.args) if node.op is ops.fast_path else None
