"""Cut a program into stages, at the reductions that a backend cannot fuse with the rest, and run the stages in turn.

The CPU, for one, fuses only reductions over one axis. So it runs softmax(x - x.mean(0, keepdims=True)) as

    stage 1    s = sum(x, axis=0)
    last       d = x - s/n;  e = exp(d - max(d, axis=-1));  e / sum(e, axis=-1)

A later stage computes again whatever full-size values it needs, as memory is slower than a few operations. Only when
those operations have added up to a backend's `store_cost` is the value stored, by a stage of its own. That keeps the
time of a long chain linear. A costly value that is broadcast, such as each column's standard deviation, can be stored
too, or a loop would compute it again wherever it is used. The *final* stages give the results: there is one, unless
those differ in shape.
"""

import math
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from actkit.ir.node import Axes, Either, Node, walk
from actkit.ir.ops import REDUCTIONS, astype
from actkit.ir.program import Program, Shape, extract, length_at, reduced_shape
from actkit.schedule.row_passes import frontier

T = TypeVar("T")


class Placement(NamedTuple):
    """How a backend can run one reduction. One that has no placement is computed within any stage that needs it."""

    group: Any  # a hashable key; reductions of one group can share a stage
    nests: bool = False  # whether that holds even if one needs another's result
    joins_last: bool = False  # whether the last stage can compute it, beside others of its group


class Stage(NamedTuple):
    """A part of a program. `reads`, `writes` and `last_reads` hold nodes of the whole program."""

    program: Program
    reads: Sequence[Node]  # its inputs
    writes: Sequence[Node]  # its outputs
    last_reads: list[Node]  # the earlier stages' outputs that no later stage reads
    results: Sequence[int] = ()  # in a final stage, which of the whole program's outputs those are
    is_small: bool = False  # whether it stores a value that later stages broadcast

    @property
    def stores(self) -> bool:
        """Whether it stores a full-size value for later stages."""
        return not (self.reduces or self.results or self.is_small)

    @property
    def reduces(self) -> bool:
        """Whether it comes before the final ones, and its outputs are reductions, all over the same axes."""
        return not self.results and self.writes[0].op in REDUCTIONS


Finals = tuple[tuple[int, ...], ...]  # the outputs of each final stage


def by_shape(shapes: Sequence[Shape]) -> Finals:
    """A final stage for each shape among the results'. The largest comes last, as only that one fuses reductions."""
    firsts = first_of_same_shape(shapes)
    groups = (tuple(at for at, each in enumerate(firsts) if each == first) for first in dict.fromkeys(firsts))
    return tuple(sorted(groups, key=lambda group: math.prod(shapes[group[0]])))


def with_side_outputs(
    finals: Finals, targets: Sequence[Shape], program: Program, placements: Mapping[Node, Placement]
) -> Finals:
    """Move the results that have one element for each row into the last stage, if that reduces those rows.

    A quantizer, for example, returns its data and each row's scale. The loop that writes the data has the scale at
    hand, so writing it there as a side output saves a stage that would read all the input again.
    """
    last = next((node for node in reversed([*placements]) if placements[node].joins_last), None)
    if last is None:
        return finals
    per_row = reduced_shape(targets[finals[-1][0]], last.axes)
    moved = [results for results in finals[:-1] if same_shape(targets[results[0]], per_row)]
    joined = (*(results for results in finals[:-1] if results not in moved), finals[-1] + sum(moved, ()))
    return joined if any(node.axes == last.axes for node in _in_last_stage(program, placements, joined)) else finals


def same_shape(a: Shape, b: Shape) -> bool:
    """Whether they are equal, apart from leading axes of length 1."""
    return all(length_at(a, axis) == length_at(b, axis) for axis in range(-max(len(a), len(b)), 0))


def first_of_same_shape(shapes: Sequence[Shape]) -> list[int]:
    """For each shape, the position of the first that is the same. Symbolic shapes cannot be a dictionary's keys."""
    return [next(at for at, other in enumerate(shapes) if same_shape(shape, other)) for shape in shapes]


def is_per_row(shape: Shape, axes: Axes) -> bool:
    """Whether it has one element for each row of a reduction over these axes."""
    return same_shape(shape, reduced_shape(shape, axes))


def depths(program: Program) -> dict[Node, int]:
    """For each node, the most reductions on any path to it, not counting itself."""
    found: dict[Node, int] = {}
    for node in program.nodes:
        found[node] = max((found[arg] + (arg.op in REDUCTIONS) for arg in node.args), default=0)
    return found


def schedule(
    program: Program,
    placements: Mapping[Node, Placement],
    finals: Finals,
    store_cost: float = math.inf,
    small_values: tuple[Node, ...] = (),
) -> list[Stage]:
    """Each of the `small_values` is stored by a stage of its own, if an earlier stage has computed its reductions."""
    if (key := ("stages", *placements.items(), finals, store_cost, small_values)) not in program.cache:
        groups = grouped(program, placements, finals)
        if not groups and not small_values and len(finals) == 1:
            # In the cache, this stage would make the program refer to itself.
            return [Stage(program, program.inputs, program.outputs, [], range(len(program.outputs)))]
        program.cache[key] = _stages(program, groups, finals, store_cost, set(small_values))
    stages: list[Stage] = program.cache[key]
    return stages


def costly_values(program: Program, shapes: Mapping[Node, Shape], full: Container[Node]) -> tuple[Node, ...]:
    """The arrays that costly operations compute outside the `full` nodes, and that those nodes then broadcast."""
    costly = set[Node]()
    for node in program.nodes:
        is_broadcast = shapes[node] and node not in full and node.op not in REDUCTIONS
        # Narrowing a float64 parameter takes two loads, two conversions and a shuffle for each vector of a row.
        narrows = node.op is astype and node.args[0].type.bits > node.type.bits >= 32 and not program.reductions
        narrows = narrows and length_at(shapes[node], -1) > 1
        if is_broadcast and (node.op.cost > 1 or narrows or costly.intersection(node.args)):
            costly.add(node)
    used = (arg for node in program.nodes if node in full or node.op in REDUCTIONS for arg in node.args)
    return tuple(node for node in dict.fromkeys(used) if node in costly and not same_shape(shapes[node], ()))


def run(
    stages: Sequence[Stage],
    inputs: Iterable[tuple[Node, T]],
    run_stage: Callable[[Stage, list[T]], Sequence[T]],
    release: Callable[[T], None] = lambda value: None,
) -> None:
    """`run_stage` gives a stage's outputs, unless it is final. `release` is told of each that is no longer needed."""
    values = dict(inputs)
    for stage in stages:
        outputs = run_stage(stage, [values[node] for node in stage.reads])
        values.update(() if stage.results else zip(stage.writes, outputs))
        for node in stage.last_reads:
            release(values.pop(node))


def grouped(program: Program, placements: Mapping[Node, Placement], finals: Finals) -> list[list[Node]]:
    """The reductions of each stage before the final ones. Each is in the earliest stage that can take it."""
    in_last = _in_last_stage(program, placements, finals)
    groups: list[list[Node]] = []
    latest: dict[Node, int] = {}  # for each node, the latest stage whose reductions it needs
    for node in program.nodes:
        latest[node] = max((latest[arg] for arg in node.args), default=-1)
        if node in placements and node not in in_last:
            group, nests, _ = placements[node]
            possible = range(max(0, latest[node] + (not nests)), len(groups))
            latest[node] = next((at for at in possible if placements[groups[at][0]].group == group), len(groups))
            if latest[node] == len(groups):
                groups.append([])
            groups[latest[node]].append(node)
    return groups


def _in_last_stage(program: Program, placements: Mapping[Node, Placement], finals: Finals) -> set[Node]:
    """The reductions in the group of the final one that can join, unless an earlier stage needs them."""
    joining: list[Node] = []
    needed_earlier = {program.outputs[at] for results in finals[:-1] for at in results}
    for node in reversed(program.nodes):
        if node in placements and node not in needed_earlier:
            if placements[node].joins_last and (not joining or placements[node].group == placements[joining[0]].group):
                joining.append(node)
            else:
                needed_earlier.add(node)
        if node in needed_earlier:
            needed_earlier.update(node.args)
    return set(joining)


def _stages(
    program: Program, groups: list[list[Node]], finals: Finals, store_cost: float, small_values: Collection[Node]
) -> list[Stage]:
    final_use = _final_uses([*groups, list(program.outputs)])
    known, stages = {node: number for number, node in enumerate(program.inputs)}, list[Stage]()

    def add(outputs: list[Node], results: Sequence[int] = ()) -> None:
        read = sorted(frontier(outputs, known), key=known.__getitem__)
        stages.append(Stage(extract(outputs, read)[0], read, outputs, [], results, outputs[0] in small_values))
        known.update({} if results else {node: number for number, node in enumerate(outputs, len(known))})

    def store_small_values(outputs: list[Node]) -> None:
        for node in [node for node in walk(outputs, known) if node in small_values and node not in outputs]:
            if not any(each.op in REDUCTIONS for each in walk([node], known)):
                add([node])

    for at, reductions in enumerate(groups):
        store_small_values(reductions)
        needed_later = {node for node in walk(reductions, known) if final_use[node] > at}
        for node in _worth_storing(reductions, known, needed_later, store_cost):
            add([node])
        add(reductions)
    store_small_values([program.outputs[at] for at in finals[-1]])
    for results in finals:
        add([program.outputs[at] for at in results], results)
    last_reader = {node: stage for stage in stages for node in stage.reads if node.args}  # an input has no operands
    for node, stage in last_reader.items():
        stage.last_reads.append(node)
    return stages


def _final_uses(stage_outputs: list[list[Node]]) -> dict[Node, int]:
    """For each node, the last stage that is the first to compute something from it, or that has it as an output."""
    final_use: dict[Node, int] = {}
    for at, outputs in enumerate(stage_outputs):
        for node in walk(outputs, final_use):
            final_use.update(dict.fromkeys((node, *node.args), at))
        final_use.update(dict.fromkeys(outputs, at))
    return final_use


def _worth_storing(
    reductions: list[Node], known: Collection[Node], needed_later: Collection[Node], store_cost: float
) -> list[Node]:
    """The values that can be computed before these reductions, and whose cost has reached that of storing them."""
    nodes, too_late = walk(reductions, known) if store_cost < math.inf else [], set(reductions)
    for node in nodes:
        if any(arg in too_late for arg in node.args):
            too_late.add(node)
    # A value that depends on one of the reductions cannot be stored yet, so a later stage needs its operands instead.
    needed = walk(needed_later, args=lambda node: node.args if node in too_late and node.op not in REDUCTIONS else ())
    stored, candidates = dict[Node, None](), set(needed) - too_late
    for node in nodes:
        if node in candidates and node.op not in REDUCTIONS:
            operations = [each for each in walk([node], Either(known, stored)) if each.args]
            if sum(each.op.cost for each in operations) >= store_cost:
                stored[node] = None
    return list(stored)


def store_one_at_a_time(stages: Sequence[Stage]) -> bool:
    """Whether each stored value is read for the last time no later than by the stage that stores the next."""
    storing = [at for at, stage in enumerate(stages) if stage.stores]
    last_read = {node: at for at, stage in enumerate(stages) for node in stage.last_reads}
    return all(last_read.get(stages[at].writes[0], 0) <= following for at, following in pairwise(storing))
