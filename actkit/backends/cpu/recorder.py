"""The CPU's part of recording a launch: which reductions its loops can fuse, and how a stage is run.

A loop reduces one axis. The other cases are first brought to that form, or to a faster one:

    integers alone                                    narrower lanes (lower/narrowing.py)
    several reduced axes                              merged where memory allows, as an image's height and width are
    those that remain, or one very long axis          a stage of its own, as a split reduction (split_reductions.py)
    a strided axis of a large array, in many passes   a stage for each pass, which sweeps the rows in memory order
    column totals beside full-size results            the full-size results first, then one sweep (schedule/columns.py)
    a costly formula of one 8-bit array               a table of its 256 results (tables.py)
    operands in different orders, all axes short      a copy in an order between theirs
"""

from collections.abc import Callable, Hashable, Sequence

from actkit.backends.cpu import split_reductions, tables
from actkit.backends.cpu.codegen import scalars
from actkit.backends.cpu.codegen.machine import host
from actkit.backends.cpu.plan import SHORT_AXIS, Plan, plan
from actkit.backends.cpu.runtime import running
from actkit.backends.cpu.runtime.arrays import NumPyArrays
from actkit.backends.cpu.runtime.jit import Code
from actkit.ir import ops
from actkit.ir.formula import Formula
from actkit.ir.node import Node
from actkit.ir.ops import ARG_REDUCTIONS
from actkit.ir.program import Program, Shape, broadcast, length_at, reduced_shape
from actkit.lower.narrowing import narrowed
from actkit.lower.simplify import simplified
from actkit.schedule import columns
from actkit.schedule.arrays import Array, layouts_of, shapes_of
from actkit.schedule.launch_trace import LaunchTrace
from actkit.schedule.layout import Layout, axis_order
from actkit.schedule.recorder import COPIES, Recorder
from actkit.schedule.stages import Placement, Stage, same_shape
from actkit.schedule.symbolic import maximum, minimum
from actkit.support.lock import LOCK

_FEWEST_REORDERED, _MOST_REORDERED = 1 << 12, 1 << 19  # elements; the copy must repay its loop, and stay in cache


class CpuRecorder(Recorder[NumPyArrays]):
    store_cost = 16  # about one exp
    stores_small_values = True

    def __init__(self, arrays: NumPyArrays, compiles: bool = True) -> None:
        """If it does not compile, only its `plans` are of use."""
        super().__init__(arrays)
        self.plans: list[tuple[Program, Plan]] = []
        self._compiles, self._numbers = compiles, dict[int, Array]()  # what `scalars` has given, by identity

    def scalars(self, formula: Formula, counts: Sequence[int], numbers: Sequence[int]) -> list[Array]:
        """They lie in the launch's frame."""
        words = scalars_in_frame(self.arrays.trace, formula, counts, numbers) if self._compiles else 0
        sizes = (node.type.bits // 8 for node in formula.scalars.outputs)
        found = [Array(Layout((), (), size, words + 8 * at)) for at, size in enumerate(sizes)]
        self._numbers = {id(array): array for array in found}
        return found

    def place(self, program: Program, reduction: Node, operand: Shape, inputs: list[Array], main: Shape) -> Placement:
        axis, *others = reduction.axes
        fuses = not others and 0 < length_at(operand, axis) <= split_reductions.longest_fused(inputs, axis)
        if fuses and ops.fast_path not in program.ops and same_shape(operand, main):  # those need a single loop
            fuses = not split_reductions.is_better_swept(inputs, axis)
        joins_last = fuses and (same_shape(operand, main) or same_shape(reduced_shape(operand, (axis,)), main))
        return Placement(operand, nests=fuses, joins_last=joins_last)

    def is_slow_to_walk(self, array: Layout, axis: int) -> bool:
        return length_at(array.shape, axis) > SHORT_AXIS and split_reductions.has_batch_inside(array, axis)

    def run_program(self, program: Program, inputs: list[Array], results: list[Array]) -> None:
        program, arrays = split_reductions.with_axes_merged(program, [*inputs, *results])
        inputs, results = arrays[: len(inputs)], arrays[len(inputs) :]
        searches = any(node.op in ARG_REDUCTIONS and node.args[0].type.is_integer for node in program.reductions)
        program = narrowed(program, searches and split_reductions.has_long_rows(inputs))
        if program.reductions and columns.run_in_two_parts(self, program, inputs, results):
            return
        # An arg-reduction over several axes becomes an extreme, and then the least position that has that value.
        if expanded := [node for node in program.reductions if node.op in ARG_REDUCTIONS and len(node.axes) > 1]:
            rewritten, shapes = simplified(program, [], expanded), program.shapes(shapes_of(inputs))
            program, inputs = rewritten.program, rewritten.inputs(inputs, shapes, self.arrays.multiples)
        super().run_program(program, inputs, results)

    def run_stage(self, stage: Stage, inputs: list[Array], outputs: list[Array]) -> list[Array]:
        if stage.reduces:
            return split_reductions.reduce(self, stage.program, inputs)
        if stage.results and (at := tables.byte_input(stage.program, inputs)) is not None:
            tables.run(self, stage.program, inputs, outputs, at)
            return outputs
        outputs = outputs or [self.temporary(broadcast(shapes_of(inputs)), inputs, stage.writes[0].type.bits // 8)]
        if not stage.program.reductions:
            inputs = [self._with_long_runs(array, outputs[0].layout) for array in inputs]
        self.run_loop(stage.program, inputs, outputs)
        return outputs

    def _with_long_runs(self, array: Array, out: Layout) -> Array:
        """An input, or a copy of it if all its axes are short and lie in another order than the output's.

        No two would merge, so each tile would have only a few elements. The copy keeps the input's faster axes, which
        it therefore reads in long runs, and has the slower ones in the output's order, so that those merge.
        """
        shape, half = array.layout.shape, len(array.layout.shape) // 2
        if half < 2 or len(shape) != len(out.shape):
            return array
        faster, order = axis_order(shape, "K", [array.layout])[-half:], axis_order(shape, "K", [out])
        crosses = set(faster).isdisjoint(order[-half:]) and all(length <= SHORT_AXIS for length in shape)
        if not crosses or not _FEWEST_REORDERED <= array.layout.size <= _MOST_REORDERED:
            return array
        axes = [axis for axis in order if axis not in faster] + faster
        copy = self.arrays.new_temporary(shape, axes, array.layout.itemsize)
        self.run_loop(COPIES[array.layout.itemsize], [array], [copy])
        return copy

    def run_loop(self, program: Program, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if 0 in (domain := broadcast(shapes_of([*outputs, *inputs]))):
            return
        may_stream = outputs[0].example is not None and not any(columns.is_overwritten(x, outputs[0]) for x in inputs)
        layouts = layouts_of([*inputs, *outputs])
        chosen = plan(program, domain, layouts, host(), may_stream)
        self.plans.append((program, chosen))
        if self._compiles:
            trace = self.arrays.trace
            function = _compiled(trace, program, "tile", chosen.loop, lambda: chosen.loop.source(program, host()))
            addresses, skipped = [each.address for each in layouts], self._skipped_by_squares(program, inputs)
            running.run(trace, chosen, function, addresses, self.arrays.most_threads, skipped)

    def _skipped_by_squares(self, program: Program, inputs: Sequence[Array]) -> int:
        """A power is one multiplication when its exponent is 2, and then threads would often only slow the call."""
        skipped = 0
        for y in (node.args[1] for node in program.nodes if node.op is ops.pow and not program.reductions):
            if y.op is ops.input and id(inputs[y.index]) in self._numbers:
                word = self.arrays.trace.emit("load", 0, inputs[y.index].layout.address, 0, effect=True)
                two = 1 << (y.type.bits - 2)  # its bits, with zeros above them as in the frame
                side = minimum(maximum(word, two - 1), two + 1) - two  # no guard can test what is known this late
                skipped += (1 - side * side) * (ops.pow.cost - 1)
        return skipped


def scalars_in_frame(trace: LaunchTrace, formula: Formula, counts: Sequence[int], numbers: Sequence[int]) -> int:
    """Compute the outputs of `formula.scalars` into a word each, and give the address of the first."""
    program, known = formula.scalars, [*counts, *numbers]
    counted = sum(index < len(counts) for index in formula.scalar_inputs)
    function = _compiled(trace, program, "scalars", counted, lambda: scalars.source(program, counted, host()))
    words = trace.words([0] * len(program.outputs))
    trace.call(function, trace.words([known[index] for index in formula.scalar_inputs]), words)
    return words


def _compiled(trace: LaunchTrace, program: Program, name: str, variant: Hashable, source: Callable[[], str]) -> int:
    """The address of a function that is compiled once for the program, and lives as long as any launch of it."""
    with LOCK:
        if (name, variant) not in program.cache:
            program.cache[name, variant] = Code(f"{name} {variant!r}\n{program}", source, host())
    code: Code = program.cache[name, variant]
    trace.constant(code)
    return code.address(name)
