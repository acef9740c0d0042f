"""Which reductions the CPU's loops can fuse, and how the stages of a program are run.

A loop reduces one axis. So axes that are reduced together are first merged wherever memory allows: over the height
and width of an image, that leaves one axis. A reduction that still has several, or one too long for a single tile,
gets a stage of its own, which reduces the data to a few partial results and then reduces those.
"""

from collections.abc import Sequence

from actkit.backends.cpu import columns, tables
from actkit.backends.cpu.runtime.arrays import Array, NumPyArrays
from actkit.backends.cpu.runtime.running import Jobs
from actkit.backends.cpu.split_reductions import Levels, is_better_swept, longest_fused, with_axes_merged
from actkit.ir import ops
from actkit.ir.node import Node, Op
from actkit.ir.ops import ARG_REDUCTIONS
from actkit.ir.program import Program, Shape, broadcast, length_at, reduced_shape
from actkit.lower.narrowing import narrowed
from actkit.lower.simplify import simplified
from actkit.schedule import layout
from actkit.schedule import stages as scheduler
from actkit.schedule.stages import Placement, Stage, same_shape

# Storing a value and loading it again takes about as long as one exp while it stays in cache, and two from memory.
_PRICE_IN_CACHE, _PRICE_IN_MEMORY = 16, 32
_MOST_ELEMENTS_IN_CACHE = 1 << 21  # 8 MB of float32, a core's share of a last-level cache


class Stages:
    def __init__(self, library: NumPyArrays, jobs: Jobs) -> None:
        self._jobs, self._levels = jobs, Levels(library, jobs)

    def run(self, program: Program, inputs: list[Array], results: list[Array]) -> None:
        """The results have their shapes in the graph."""
        program, arrays = with_axes_merged(narrowed(program), [*inputs, *results])
        inputs, results = arrays[: len(inputs)], arrays[len(inputs) :]
        if program.reductions and (parts := columns.parted(program, inputs, results)):
            return self._run_parted(parts, inputs, results)
        searched = [node for node in program.reductions if node.op in ARG_REDUCTIONS and len(node.axes) > 1]
        program, inputs = self._simplified(program, inputs, [], searched)
        stages, in_result = _schedule(program, inputs, results)
        if len(stages) > 1 or not program.reductions:  # only a loop that has all the passes can skip some
            program, inputs = self._simplified(program, inputs, [ops.fast_path], [])
            stages, in_result = _schedule(program, inputs, results)
        main = results[stages[-1].results[0]]

        def run_stage(stage: Stage, inputs: list[Array]) -> Sequence[Array]:
            if stage.reduces:
                return self._levels.reduce(stage.program, inputs)
            shape = broadcast(array.layout.shape for array in inputs)
            outputs = [results[at] for at in stage.results]
            if not outputs:
                outputs = [
                    Array(main.layout)
                    if in_result and stage.stores
                    else self._levels.new(shape, inputs, stage.makes[0].type)
                ]
            may_stream = outputs[0].example is not None and not any(
                array.example is not None and layout.coincide(array.layout, outputs[0].layout) for array in inputs
            )
            if stage.results and (at := tables.byte_input(stage.program, inputs)) is not None:
                tables.run(self._jobs, self._levels, stage.program, inputs, outputs, at)
                return outputs
            domain = broadcast([*(array.layout.shape for array in outputs), shape])
            self._jobs.run(stage.program, domain, [*inputs, *outputs], may_stream)
            return outputs

        def release(array: Array) -> None:
            if array.layout is not main.layout:
                self._jobs.script.release(array.reference)

        scheduler.run(stages, inputs, run_stage, release)

    def _run_parted(self, parts: columns.Parted, inputs: list[Array], results: list[Array]) -> None:
        full = [results[at] for at in parts.full]
        stored = [self._levels.new(parts.row_shape, full, node.type) for node in parts.first.outputs[len(full) :]]
        self.run(parts.first, [inputs[at] for at in parts.first_reads], [*full, *stored])
        known = [*inputs, *full, *stored]
        self.run(parts.second, [known[at] for at in parts.second_reads], [results[at] for at in parts.totals])

    def _simplified(
        self, program: Program, inputs: list[Array], hints: list[Op], searched: list[Node]
    ) -> tuple[Program, list[Array]]:
        rewritten = simplified(program, hints, searched)
        shapes = program.shapes([array.layout.shape for array in inputs]) if searched else {}
        return rewritten.program, rewritten.inputs(inputs, shapes, self._levels.multiples)


def _schedule(program: Program, inputs: list[Array], results: list[Array]) -> tuple[list[Stage], bool]:
    targets = [array.layout.shape for array in results]
    finals = scheduler.by_shape(targets)
    if not program.reductions:
        return scheduler.schedule(program, {}, finals), False
    shapes, main = program.shapes([array.layout.shape for array in inputs]), finals[-1][0]
    placements = _placements(program, shapes, inputs, targets[main])
    finals = scheduler.with_riders(finals, targets, program, placements)
    if len(stages := scheduler.schedule(program, placements, finals)) == len(finals):
        return stages, False

    def fits(node: Node) -> bool:
        is_new = results[main].example is None
        return is_new and node.type == program.outputs[main].type and same_shape(shapes[node], targets[main])

    size = scheduler.largest_operand(program, shapes)
    price = _PRICE_IN_CACHE if size <= _MOST_ELEMENTS_IN_CACHE else _PRICE_IN_MEMORY
    small = scheduler.costly_and_small(program, shapes)
    return scheduler.schedule_in_bounded_memory(program, placements, finals, price, size, fits, small)


def _placements(program: Program, shapes: dict[Node, Shape], inputs: list[Array], main: Shape) -> dict[Node, Placement]:
    """Reductions share a loop if they have the same axis and operands of one shape. `main` is the last stage's."""
    placements, seen = {}, list[Shape]()
    has_shortcuts = any(node.op is ops.fast_path for node in program.nodes)  # those save passes only within one loop
    for node in program.reductions:
        shape, axes = shapes[node.args[0]], node.axes
        if not any(same_shape(shape, other) for other in seen):
            seen.append(shape)
        group = axes, next(at for at, other in enumerate(seen) if same_shape(shape, other))
        fuses = len(axes) == 1 and 0 < length_at(shape, axes[0]) <= longest_fused(inputs, axes[0])
        if fuses and not has_shortcuts and same_shape(shape, main):
            fuses = not is_better_swept(inputs, axes[0])
        joins_last = fuses and (same_shape(shape, main) or same_shape(reduced_shape(shape, axes), main))
        placements[node] = Placement(group, nests=fuses, joins_last=joins_last)
    return placements
