"""The GPU's part of recording a launch. Each stage is one kernel.

All the reductions over the same axes share a kernel, whatever the layout and however long the rows, unless they form a
long chain. Kernels get addresses and do their own indexing, so one serves many shapes.
"""

from collections.abc import Sequence

from actkit.backends.cpu.recorder import scalars_in_frame
from actkit.backends.cuda.runtime import kernels
from actkit.backends.cuda.runtime.arrays import CuPyArrays
from actkit.ir.formula import Formula
from actkit.ir.node import Node
from actkit.ir.program import Program, Shape, broadcast, length_at
from actkit.schedule.arrays import Array, shapes_of
from actkit.schedule.columns import run_in_two_parts
from actkit.schedule.layout import Layout
from actkit.schedule.recorder import COPIES, Recorder
from actkit.schedule.stages import Placement, Stage, is_per_row


class CudaRecorder(Recorder[CuPyArrays]):
    store_cost = 64
    # A pass may compute all the earlier ones' values again, so a kernel's code grows with the square of this.
    most_nested = 16

    def __init__(self, arrays: CuPyArrays, name: str, compiles: bool = True) -> None:
        """If it does not compile, only its `kernels` are of use."""
        super().__init__(arrays)
        self.kernels: list[kernels.Kernel] = []
        self._name, self._compiles = name, compiles

    def scalars(self, formula: Formula, counts: Sequence[int], numbers: Sequence[int]) -> list[Array]:
        """They are computed on the host, and passed by value."""
        trace = self.arrays.trace
        words, outputs = scalars_in_frame(trace, formula, counts, numbers), range(len(formula.scalars.outputs))
        values = (trace.emit("load", 0, words, 8 * at, effect=True) for at in outputs)  # only after they are computed
        return [Array(Layout((), (), 1, 0), base=value, by_value=True) for value in values]

    def place(self, program: Program, reduction: Node, operand: Shape, inputs: list[Array], main: Shape) -> Placement:
        """The last stage can also take the reduction of a smaller array, which each of its rows then repeats."""
        has_same_rows = all(length_at(operand, axis) == length_at(main, axis) for axis in reduction.axes)
        batch = [axis for axis in range(-len(operand), 0) if axis not in reduction.axes]
        lies_within = all(length_at(operand, axis) in (length_at(main, axis), 1) for axis in batch)
        joins_last = lies_within and (has_same_rows or is_per_row(main, reduction.axes))
        return Placement(broadcast([operand, main]) if joins_last else operand, nests=True, joins_last=joins_last)

    def in_place_results(self, program: Program, shapes: Sequence[Shape]) -> Sequence[int]:
        """All the threads of a row read an input that has one element for the row, so none of them may overwrite it."""
        results = super().in_place_results(program, shapes)
        return () if any(is_per_row(shapes[results[0]], node.axes) for node in program.reductions) else results

    def run_program(self, program: Program, inputs: list[Array], results: list[Array]) -> None:
        if not (program.reductions and run_in_two_parts(self, program, inputs, results)):
            super().run_program(program, inputs, results)

    def run_stage(self, stage: Stage, inputs: list[Array], outputs: list[Array]) -> list[Array]:
        if not outputs:
            shapes = stage.program.shapes(shapes_of(inputs))
            outputs = [self.temporary(shapes[node], [], node.type.bits // 8) for node in stage.program.outputs]
        self.run_loop(stage.program, inputs, outputs)
        return outputs

    def run_loop(self, program: Program, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if not all(0 in shape for shape in shapes_of(outputs)):
            name = "copy" if program in COPIES.values() else self._name
            kernel, grid = kernels.planned(name, program, [*inputs, *outputs], self.arrays.device)
            self.kernels.append(kernel)
            if self._compiles:
                kernels.start(self.arrays, kernel, grid, [*inputs, *outputs])
