"""Which reductions share a kernel: all those over the same axes, whatever the layout and however long the rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from actkit.ir import ops
from actkit.ir.node import Axes, Node
from actkit.ir.program import Program, Shape, broadcast, length_at, reduced_shape
from actkit.lower.simplify import simplified
from actkit.schedule import stages as scheduler
from actkit.schedule.stages import Placement, Stage, same_shape

_PRICE_OF_STORING = 64  # in operations; a GPU does about that many in the time of a store and a load


class Schedule(NamedTuple):
    stages: list[Stage]
    reads: Sequence[int]  # which of the program's inputs they are given
    in_place: Sequence[int]  # the results that may be written over an input of the same layout
    store: int | None = None  # the result whose memory the stages may use for a full-size value


def schedule(program: Program, inputs: Sequence[Shape], results: Sequence[Shape], has_outs: bool) -> Schedule:
    """The results have their shapes in the graph."""
    found, shapes = _schedule(program, inputs, results, has_outs), program.shapes(inputs)
    last = found.stages[-1].program.reductions
    shortcuts = [shapes[node] for node in program.nodes if node.op is ops.fast_path]
    if not shortcuts or (len(found.stages) == 1 and last and all(_is_per_row(x, last[0].axes) for x in shortcuts)):
        return found
    plain = simplified(program, [ops.fast_path])  # only a kernel that has all the passes can skip some
    return _schedule(plain.program, [inputs[at] for at in plain.reads], results, has_outs)._replace(reads=plain.reads)


def _schedule(program: Program, inputs: Sequence[Shape], results: Sequence[Shape], has_outs: bool) -> Schedule:
    finals, reads = scheduler.by_shape(results), range(len(inputs))
    if not program.reductions:
        return Schedule(scheduler.schedule(program, {}, finals), reads, finals[-1])
    shapes, main = program.shapes(inputs), finals[-1][0]
    placements = _placements(program, shapes, results[main])

    def fits(node: Node) -> bool:
        return not has_outs and node.type == program.outputs[main].type and same_shape(shapes[node], results[main])

    joined = scheduler.with_riders(finals, results, program, placements)
    size = scheduler.largest_operand(program, shapes)
    stages, in_result = scheduler.schedule_in_bounded_memory(program, placements, joined, _PRICE_OF_STORING, size, fits)
    # All threads of a row read an input that has one element for the row, while one of them writes such a result.
    last = stages[-1].program.reductions
    in_place = () if last and _is_per_row(results[main], last[0].axes) else finals[-1]
    return Schedule(stages, reads, in_place, main if in_result else None)


def _placements(program: Program, shapes: Mapping[Node, Shape], main: Shape) -> dict[Node, Placement]:
    """`main` is the shape of the last stage's results. Each of its rows may repeat the reduction of a smaller array."""
    placements, seen = {}, list[Shape]()
    for node in program.reductions:
        operand, axes = shapes[node.args[0]], node.axes
        loop = _loop_shape(operand, main, axes)
        shape = operand if loop is None else loop
        if not any(same_shape(shape, other) for other in seen):
            seen.append(shape)
        group = axes, next(at for at, other in enumerate(seen) if same_shape(shape, other))
        placements[node] = Placement(group, nests=True, joins_last=loop is not None)
    return placements


def _loop_shape(operand: Shape, main: Shape, axes: Axes) -> Shape | None:
    """That of a loop which reduces the operand and gives results of the shape `main`, if there is one."""
    has_same_rows = all(length_at(operand, axis) == length_at(main, axis) for axis in axes)
    batch = [axis for axis in range(-len(operand), 0) if axis not in axes]
    lies_within = all(length_at(operand, axis) in (length_at(main, axis), 1) for axis in batch)
    return broadcast([operand, main]) if lies_within and (has_same_rows or _is_per_row(main, axes)) else None


def _is_per_row(shape: Shape, axes: Axes) -> bool:
    return same_shape(shape, reduced_shape(shape, axes))
