"""Record a task's launch on the GPU: check the arrays, make the results, and start a kernel for each stage."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from actkit.backends.cuda import recorder as stages
from actkit.backends.cuda.runtime import kernels
from actkit.backends.cuda.runtime.arrays import Array, CuPyArrays, as_scalar
from actkit.backends.cuda.runtime.launch_trace import PythonRecording
from actkit.backends.task import Task, evaluate_scalars
from actkit.ir import types
from actkit.ir.formula import Formula
from actkit.ir.node import input_node
from actkit.ir.program import Program, Shape
from actkit.ir.types import DType
from actkit.schedule import checks as geometry
from actkit.schedule import layout, memory
from actkit.schedule import stages as scheduler
from actkit.schedule.launches import Launch
from actkit.schedule.layout import Layout

_COPIES = {size: Program.of([input_node(0, types.unsigned(8 * size))]) for size in (1, 2, 4, 8)}


class Recorder:
    def __init__(self, task: Task, library: type[CuPyArrays]) -> None:
        self.kernels: list[kernels.Kernel] = []
        self._task, self._recording = task, PythonRecording(len(task.operands))
        self._arrays = library(
            self._recording, next(x for x in (*task.arrays, *task.outs) if not isinstance(x, np.ndarray))
        )

    def launch(self) -> Launch:
        task, formula, recording, arrays = self._task, self._task.formula, self._recording, self._arrays
        examples, numbers = [*task.arrays, *task.outs], recording.arguments[: len(task.numbers)]
        given = [arrays.read(*each) for each in zip(recording.arguments[len(numbers) :], examples)]
        inputs, outs = given[: len(task.arrays)], given[len(task.arrays) :]

        layouts = [array.layout for array in inputs]
        shapes = geometry.checked_shapes(formula, layouts, [out.layout for out in outs])
        if any(arrays.overlap(out, other) for at, out in enumerate(outs) for other in outs[:at]):
            raise ValueError(memory.OUTS_OVERLAP)
        for out in outs:
            arrays.note_write(out)
        results = outs or [
            arrays.new_result(shape, layout.result_order(in_graph, result.axes, task.order, layouts), type)
            for shape, in_graph, result, type in zip(shapes.results, shapes.in_graph, formula.results, task.dtypes)
        ]
        if not all(0 in shape for shape in shapes.results):
            targets = [
                array._replace(layout=layout.placed(array.layout, result.axes, len(in_graph)))
                for array, result, in_graph in zip(results, formula.results, shapes.in_graph)
            ]
            known = [*self._scalars(formula.counts([each.shape for each in layouts]), numbers), *inputs]
            self._run_stages([known[index] for index in formula.program_inputs], targets, outs)
        return recording.function(task.packed([result.reference for result in results]), arrays.device)

    def _scalars(self, counts: Sequence[int], numbers: Sequence[int]) -> list[Array]:
        if not (outputs := self._task.formula.scalars.outputs):
            return []
        values = self._recording.act(_scalars_function(self._task.formula), tuple(counts), tuple(numbers))
        items = self._recording.items(values, [0] * len(outputs))
        return [Array(Layout((), (), 1, 0), item, by_value=True) for item in items]

    def _run_stages(self, inputs: list[Array], targets: Sequence[Array], outs: Sequence[Array]) -> None:
        """`targets` are the results with their shapes in the graph, and `outs` the same as the caller gave them."""
        schedule = stages.schedule(self._task.program, _shapes(inputs), _shapes(targets), bool(outs))
        written = [(out, targets[at].layout if at in schedule.in_place else None) for at, out in enumerate(outs)]

        def run_stage(stage: scheduler.Stage, inputs: list[Array]) -> list[Array]:
            if stage.results:
                outputs = [targets[at] for at in stage.results]
            elif stage.stores and schedule.store is not None:
                outputs = [targets[schedule.store]]
            else:
                shapes = stage.program.shapes(_shapes(inputs))
                outputs = [self._temporary(shapes[node], node.type) for node in stage.program.outputs]
            if not all(0 in shape for shape in _shapes(outputs)):
                self._start(self._task.name, stage.program, [*inputs, *outputs])
            return outputs

        def release(array: Array) -> None:
            if all(array is not target for target in targets):
                self._recording.release(array.reference)

        reads = [self._unaliased(inputs[at], written) for at in schedule.reads]
        scheduler.run(schedule.stages, reads, run_stage, release)

    def _temporary(self, shape: Shape, type: DType, axes: list[int] | None = None) -> Array:
        return self._arrays.new_temporary(shape, axes or [*range(len(shape))], type.bits // 8)

    def _start(self, name: str, program: Program, operands: Sequence[Array]) -> None:
        self.kernels.append(kernels.record(self._arrays, name, program, operands))

    def _unaliased(self, array: Array, outs: Sequence[tuple[Array, Layout | None]]) -> Array:
        """An input, or a copy of it if writing to `outs` could change it before it is read. CuPy never makes that copy.

        Each out comes with the layout that an input may have to be overwritten in place, if there is one.
        """
        if array.example is None or all(
            (in_place and layout.coincide(array.layout, in_place)) or not self._arrays.overlap(array, out)
            for out, in_place in outs
        ):
            return array
        shape, program = array.layout.shape, _COPIES[array.layout.itemsize]
        copy = self._temporary(shape, program.outputs[0].type, layout.axis_order(shape, "K", [array.layout]))
        self._start("copy", program, [array, copy])  # unlike CuPy's own copy, it takes an unaligned array
        return copy


def _shapes(operands: Sequence[Array]) -> list[Shape]:
    return [each.layout.shape for each in operands]


def _scalars_function(formula: Formula) -> Callable[[Shape, tuple[Any, ...]], list[Any]]:
    @lru_cache(maxsize=256)
    def evaluate(counts: Shape, numbers: tuple[Any, ...], _text: str) -> list[Any]:
        return [*map(as_scalar, evaluate_scalars(formula, counts, numbers))]

    return lambda counts, numbers: evaluate(counts, numbers, repr(numbers))  # unlike ==, repr tells -0.0 from 0.0
