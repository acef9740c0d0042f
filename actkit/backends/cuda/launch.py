"""A task's launch on the GPU: check the arrays, make the results, and start a kernel for each stage."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import cupy
import numpy as np

from actkit.backends import geometry, layout, memory, scheduler
from actkit.backends.cuda import kernels, stages
from actkit.backends.cuda.arrays import addresses, empty, resident, temporary
from actkit.backends.cuda.replay import PythonRecording
from actkit.backends.task import Task, evaluate_scalars
from actkit.graph import types
from actkit.graph.program import Program, Shape, layout_index

RunKernel = Callable[[Program, Sequence[Any]], None]


class CudaLaunch:
    def __init__(self, task: Task) -> None:
        self._formula, self._first_array = task.formula, len(task.numbers)
        self._first_out, self._dtypes = len(task.arrays), [*map(types.numpy_dtype, task.dtypes)]
        self._run_kernel = partial(kernels.run, task.name)
        arrays = [*task.arrays, *task.outs]
        self._on_device = [at for at, array in enumerate(arrays) if not isinstance(array, np.ndarray)]
        self._device = arrays[self._on_device[0]].device.id
        self._last_scalars: tuple[str, list[Any]] = "", []

        recording = PythonRecording()
        layouts = [recording.layout(recording.argument(at), array) for at, array in enumerate(arrays)]
        inputs, outs = layouts[: self._first_out], layouts[self._first_out :]
        shapes = geometry.checked_shapes(task.formula, inputs, outs)
        placements = [*zip(shapes.in_graph, task.formula.results)]
        self._orders = (
            [] if outs else [layout.result_order(shape, each.axes, task.order, inputs) for shape, each in placements]
        )
        self._indices = [
            layout_index(each.axes, len(shape)) if len(shape) > len(each.axes) else None for shape, each in placements
        ]
        known = [()] * len(task.formula.scalars.outputs) + [array.shape for array in inputs]
        input_shapes = [known[index] for index in task.formula.program_inputs]
        self._schedule = stages.schedule(task.program, input_shapes, shapes.in_graph, bool(outs))
        self._reads = [task.formula.program_inputs[at] for at in self._schedule.reads]
        targets = [layout.placed(out, each.axes, len(shape)) for out, (shape, each) in zip(outs, placements)]
        self._may_overlap = not all(
            (at < len(inputs) and number in self._schedule.in_place and layout.coincide(layouts[at], out))
            or layout.lie_apart(layouts[at], out)
            for number, out in enumerate(targets)
            for at in self._on_device
            if at < len(inputs) + number
        )
        if self._may_overlap and _overlap(task.outs):
            raise ValueError(memory.OUTS_OVERLAP)
        counts = task.formula.counts([array.shape for array in inputs])
        self._measure = recording.function(shapes.results, counts)

    def __call__(self, *operands: Any) -> Any:
        arrays, device = operands[self._first_array :], self._device
        if any(arrays[at].data.device_id != device for at in self._on_device) or not (found := self._measure(*arrays)):
            return NotImplemented
        if self._may_overlap and _overlap(arrays[self._first_out :]):
            return NotImplemented
        if cupy.cuda.runtime.getDevice() == device:
            return self._run(operands[: self._first_array], arrays, *found)
        with cupy.cuda.Device(device):
            return self._run(operands[: self._first_array], arrays, *found)

    def rehearse(self, task: Task) -> list[tuple[Program, Sequence[Any]]]:
        """Each stage's program and operands, with nothing run."""
        found, known = list[tuple[Program, Sequence[Any]]](), [*task.scalars, *task.arrays]
        with cupy.cuda.Device(self._device):
            targets = self._in_graph(task.outs or self._new_results(task.shapes))
            self._run_stages([known[index] for index in self._reads], targets, lambda *each: found.append(each))
        return found

    def _new_results(self, shapes: Sequence[Shape]) -> list[Any]:
        return [*map(empty, shapes, self._orders, self._dtypes)]

    def _in_graph(self, outs: Sequence[Any]) -> list[Any]:
        """Views of the results, with the axes that reductions have left."""
        return [out if index is None else out[index] for out, index in zip(outs, self._indices)]

    def _run(self, numbers: Any, arrays: Any, shapes: Sequence[Shape], counts: Sequence[int]) -> Any:
        outs = arrays[self._first_out :] or self._new_results(shapes)
        if any(out.size for out in outs):
            known, targets = [*self._scalars(counts, numbers), *arrays], self._in_graph(outs)
            inputs = [known[index] for index in self._reads]
            if self._may_overlap:
                inputs = [kernels.unaliased(value, targets, self._schedule.in_place) for value in inputs]
            self._run_stages(inputs, targets, self._run_kernel)
        return tuple(outs) if self._formula.is_tuple else outs[0]

    def _scalars(self, counts: Sequence[int], numbers: Sequence[Any]) -> list[Any]:
        if not self._formula.scalars.outputs:
            return []
        key, last = repr((counts, numbers)), self._last_scalars  # unlike ==, repr tells -0.0 from 0.0
        if key != last[0]:
            self._last_scalars = last = key, [*map(resident, evaluate_scalars(self._formula, counts, numbers))]
        return last[1]

    def _run_stages(self, inputs: list[Any], results: Sequence[Any], run_kernel: RunKernel) -> None:
        def run_stage(stage: scheduler.Stage, inputs: list[Any]) -> list[Any]:
            if stage.results:
                outputs = [results[at] for at in stage.results]
            elif stage.stores and self._schedule.store is not None:
                outputs = [results[self._schedule.store]]
            else:
                shapes = stage.program.shapes([value.shape for value in inputs])
                made = ((shapes[node], types.numpy_dtype(node.type)) for node in stage.program.outputs)
                outputs = [temporary(cupy.ndarray(shape, dtype)) for shape, dtype in made]
            if any(output.size for output in outputs):
                run_kernel(stage.program, [*inputs, *outputs])
            return outputs

        scheduler.run(self._schedule.stages, [*map(resident, inputs)], run_stage)


def _overlap(outs: Sequence[Any]) -> bool:
    return any(memory.may_overlap(addresses(a), addresses(b)) for a, b in combinations(outs, 2))
