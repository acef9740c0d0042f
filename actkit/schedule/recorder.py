"""Record a launch: read the arrays, check them, make the results, and run the program's stages.

The recorder runs once for each class of layout, on symbols (see symbolic.py), and what it does goes into a launch
trace. The CPU and the GPU each have a subclass, which says which reductions its loops can fuse and how a loop is run.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from actkit.ir import ops, types
from actkit.ir.formula import Formula
from actkit.ir.node import Node, input_node
from actkit.ir.program import Program, Shape, varying
from actkit.lower.relax import with_fast_arithmetic
from actkit.lower.simplify import simplified, with_ranges_stated
from actkit.schedule import layout, memory, stages
from actkit.schedule.arrays import Array, Arrays, layouts_of, require, shapes_of
from actkit.schedule.layout import Layout
from actkit.schedule.stages import Placement, Stage
from actkit.schedule.symbolic import maximum

A = TypeVar("A", bound=Arrays)

COPIES = {size: Program.of([input_node(0, types.unsigned(8 * size))]) for size in (1, 2, 4, 8)}  # by item size
# A stored value larger than this would be a full-size temporary, rather than scratch memory that stays in cache.
_MOST_ELEMENTS_STORED_APART = 1 << 18
# Computing such values again, in every stage, takes the square of a chain's length. So a long chain does store them.
_MOST_VALUES_RECOMPUTED = 16
# A value of small operands repays a stage of its own if the call is this long, and uses each element this often.
_FEWEST_ELEMENTS_FOR_STAGES, _FEWEST_USES = 1 << 12, 8
# A GPU's stage takes a launch. So it stores only between stages, and only if a loop is as long as several launches.
_FEWEST_ELEMENTS_FOR_LAUNCHES = 1 << 22
_MOST_SMALL_VALUES = 8  # each compiles a loop
_MOST_IN_REGISTERS = 4  # a loop keeps the parameters of so many channels


class Recorder(ABC, Generic[A]):
    store_cost: int  # how many operations take as long as storing an element and loading it again
    stores_small_values = False  # whether even a short call gives a costly value that it broadcasts a stage of its own
    most_nested = math.inf  # reductions in one stage, each of which needs the one before

    def __init__(self, arrays: A) -> None:
        self.arrays, self._is_fused = arrays, False

    @abstractmethod
    def scalars(self, formula: Formula, counts: Sequence[int], numbers: Sequence[int]) -> list[Array]:
        """The outputs of `formula.scalars`, as 0-d arrays."""

    @abstractmethod
    def place(self, program: Program, reduction: Node, operand: Shape, inputs: list[Array], main: Shape) -> Placement:
        """Give the shape of the reduction's loop as its group. `main` is the shape of the last stage's results."""

    @abstractmethod
    def run_stage(self, stage: Stage, inputs: list[Array], outputs: list[Array]) -> list[Array]:
        """Give the stage's outputs, which are new temporaries if `outputs` is empty."""

    @abstractmethod
    def run_loop(self, program: Program, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Plan and run a program that one loop can compute."""

    def in_place_results(self, program: Program, shapes: Sequence[Shape]) -> Sequence[int]:
        """The results that may overwrite an input of the same layout: the last stage's, as no stage reads after it."""
        return stages.by_shape(shapes)[-1]

    def is_slow_to_walk(self, array: Layout, axis: int) -> bool:
        """Whether a loop that reduces this axis is so slow that it should not also store full-size results."""
        return False

    def record(self, formula: Formula, given_inputs: Sequence[Any], given_outs: Sequence[Any], order: str) -> int:
        """Give the launch's result. The trace's arguments stand for the numbers, and then for these example arrays."""
        arrays, examples, self._is_fused = self.arrays, [*given_inputs, *given_outs], formula.is_fused
        number_count = len(arrays.trace.arguments) - len(examples)
        given = self._read(arrays.trace.arguments[number_count:], examples)
        inputs, outs = given[: len(given_inputs)], given[len(given_inputs) :]

        shapes = formula.shapes(shapes_of(inputs))
        for at, (out, shape) in enumerate(zip(outs, shapes.results)):
            require(out.layout.shape == shape)
            require(not layout.overlaps_itself(out.layout.shape, out.layout.strides, out.layout.itemsize))
            if any(self._overlap(out, other) for other in outs[:at]):
                raise ValueError(memory.OUTS_OVERLAP)
            arrays.begin_write(out)

        program = with_ranges_stated(with_fast_arithmetic(formula) if formula.is_fast else formula.program)
        layouts = layouts_of(inputs)
        results = outs or [
            arrays.new_result(shape, layout.result_order(in_graph, result.axes, order, layouts), node.type)
            for shape, in_graph, result, node in zip(shapes.results, shapes.in_graph, formula.results, program.outputs)
        ]
        if not all(0 in shape for shape in shapes.results):
            targets = [
                array._replace(layout=layout.placed(array.layout, result.axes, len(in_graph)))
                for array, result, in_graph in zip(results, formula.results, shapes.in_graph)
            ]
            counts, numbers = formula.counts(shapes_of(inputs)), arrays.trace.arguments[:number_count]
            known = [*(self.scalars(formula, counts, numbers) if formula.scalars.outputs else ()), *inputs]
            in_place = self.in_place_results(program, shapes.in_graph) if outs else ()
            written = [(out, targets[at].layout if at in in_place else None) for at, out in enumerate(outs)]
            self.run_program(program, [self._unaliased(known[at], written) for at in formula.program_inputs], targets)
        references = [result.reference for result in results]
        return arrays.trace.new_tuple(references) if formula.is_tuple else references[0]

    def run_program(self, program: Program, inputs: list[Array], results: list[Array]) -> None:
        """The results have their shapes in the graph."""
        scheduled, stores_in_result = self._schedule(program, inputs, results)
        if not _can_take_fast_paths(program, scheduled, shapes_of(inputs)):
            program, reads, _ = simplified(program, [ops.fast_path])
            inputs = [inputs[at] for at in reads]
            scheduled, stores_in_result = self._schedule(program, inputs, results)
        main = results[scheduled[-1].results[0]]

        def run_stage(stage: Stage, inputs: list[Array]) -> list[Array]:
            outputs = [main] if stores_in_result and stage.stores else [results[at] for at in stage.results]
            return self.run_stage(stage, inputs, outputs)

        def release(array: Array) -> None:
            if array is not main:
                self.arrays.trace.release(array.reference)

        stages.run(scheduled, zip(program.inputs, inputs), run_stage, release)

    def temporary(self, shape: Shape, like: Sequence[Array], itemsize: int) -> Array:
        """Its axes lie in memory as those of the largest array in `like` do, or in C order if that is empty."""
        return self.arrays.new_temporary(shape, layout.axis_order(shape, "K", layouts_of(like)), itemsize)

    def copied(self, array: Array, shape: Shape, like: Sequence[Array]) -> Array:
        """A temporary that holds the array, broadcast to this shape. CuPy's own copy would refuse an unaligned one."""
        copy = self.temporary(shape, like, array.layout.itemsize)
        self.run_loop(COPIES[array.layout.itemsize], [array], [copy])
        return copy

    def _read(self, references: Sequence[int], examples: Sequence[Any]) -> list[Array]:
        """An array that the example has twice, as a call in place does, is read once."""
        found: dict[int, tuple[int, Array]] = {}
        for reference, example in zip(references, examples):
            if id(example) in found:
                self.arrays.trace.guard("is", reference, found[id(example)][0])
            else:
                found[id(example)] = reference, (array := self.arrays.read(reference, example))
                layout.fix_unit_strides(array.layout)
        return [found[id(example)][1] for example in examples]

    def _overlap(self, a: Array, b: Array) -> bool:
        """Views whose extents meet may only interleave, as the two halves of each row do. NumPy can tell."""
        if layout.extents_are_disjoint(a.layout, b.layout):
            return False
        test = self.arrays.may_overlap
        return self.arrays.trace.predicate(test, a.reference, b.reference, example=test(a.example, b.example))

    def _unaliased(self, array: Array, outs: Sequence[tuple[Array, Layout | None]]) -> Array:
        """An input, or a copy of it if writing to `outs` could change an element before that is read.

        Each out comes with the layout that an input may have to be overwritten in place, if there is one.
        """
        is_safe = array.example is None or all(
            (in_place and layout.coincide(array.layout, in_place)) or not self._overlap(array, out)
            for out, in_place in outs
        )
        return array if is_safe else self.copied(array, array.layout.shape, [array])

    def _schedule(self, program: Program, inputs: list[Array], results: list[Array]) -> tuple[list[Stage], bool]:
        """Stages that need no full-size temporary, and whether they store values in the last stage's first result."""
        targets = shapes_of(results)
        finals = stages.by_shape(targets)
        if not program.reductions:
            small_values = self._small_values(program, shapes_of(inputs), targets[finals[-1][0]])
            return stages.schedule(program, {}, finals, small_values=small_values), False
        shapes, main = program.shapes(shapes_of(inputs)), finals[-1][0]
        arrays = [array for array in inputs if array.layout.shape] or inputs  # there may be thousands of numbers
        placed = [self.place(program, node, shapes[node.args[0]], arrays, targets[main]) for node in program.reductions]
        # Reductions can share a stage if they have the same axes, loops of the same shape, and a like depth.
        loops, depths = stages.first_of_same_shape([placement.group for placement in placed]), stages.depths(program)
        placements = {
            node: placement._replace(group=(node.axes, loop, depths[node] // self.most_nested))
            for node, placement, loop in zip(program.reductions, placed, loops)
        }
        finals = stages.with_side_outputs(finals, targets, program, placements)
        small_values = self._small_values(program, shapes_of(inputs), shapes[program.reductions[0].args[0]])
        if not stages.grouped(program, placements, finals):
            return stages.schedule(program, placements, finals, small_values=small_values), False

        full = varying(program.nodes, lambda node: bool(shapes[node]))
        sizes = [math.prod(shapes[node.args[0]]) for node in program.reductions]
        if self.stores_small_values or any(size >= _FEWEST_ELEMENTS_FOR_LAUNCHES for size in sizes):
            small_values += stages.costly_values(program, shapes, full)
        scheduled = stages.schedule(program, placements, finals, self.store_cost, small_values)
        if not (stored := [stage.writes[0] for stage in scheduled if stage.stores]):
            return scheduled, False
        all_fit = results[main].example is None and all(
            node.type == program.outputs[main].type and stages.same_shape(shapes[node], targets[main])
            for node in stored
        )
        if all_fit and stages.store_one_at_a_time(scheduled):
            return scheduled, True
        is_long = len(stored) > _MOST_VALUES_RECOMPUTED or max(map(depths.__getitem__, placements)) >= self.most_nested
        if not is_long and max(sizes) > _MOST_ELEMENTS_STORED_APART:
            scheduled = stages.schedule(program, placements, finals, small_values=small_values)
        return scheduled, False

    def _small_values(self, program: Program, inputs: list[Shape], loop: Shape) -> tuple[Node, ...]:
        """A loop would compute a value of small operands, such as each channel's deviation, again for every row."""
        may_be_costly = any(op.cost > 1 or op is ops.astype for op in program.ops)
        if not self.stores_small_values or sum(map(bool, inputs)) < 2 or not may_be_costly:
            return ()
        # The order of a loop's sums depends on its cost, and a kernel gives a row the same bits alone as in a batch.
        if program.reductions and not self._is_fused:
            return ()
        shapes, full = program.shapes(inputs), set[Node]()
        for node in program.nodes:
            if node.op in ops.PER_ROW or full.intersection(node.args) or stages.same_shape(shapes[node], loop):
                full.add(node)
        # Each test of a size is a guard, which a new shape may fail. So a call with nothing to store makes none.
        if not stages.costly_values(program, shapes, full) or (size := math.prod(loop)) < _FEWEST_ELEMENTS_FOR_STAGES:
            return ()
        share = size // _FEWEST_USES
        full |= {node for node in program.nodes if node not in full and math.prod(shapes[node]) > share}
        sizes = {node: math.prod(shapes[node]) for node in stages.costly_values(program, shapes, full)}
        values = tuple(node for node in sizes if sizes[node] > _MOST_IN_REGISTERS)
        are_few, total = len(values) <= _MOST_SMALL_VALUES, sum(sizes[node] for node in values)
        return values if are_few and total <= maximum(share, _MOST_ELEMENTS_STORED_APART) else ()


def _can_take_fast_paths(program: Program, scheduled: Sequence[Stage], inputs: Sequence[Shape]) -> bool:
    """A fast path skips some passes over a row, which only a loop that has all the passes can do."""
    if not (fast_paths := [node for node in program.nodes if node.op is ops.fast_path]):
        return True
    if sum(not stage.is_small for stage in scheduled) > 1 or not program.reductions:
        return False
    shapes = program.shapes(inputs)
    return all(stages.is_per_row(shapes[node], program.reductions[0].axes) for node in fast_paths)
