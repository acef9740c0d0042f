"""A task's launch on the GPU: check the arrays, make the results, and start a kernel for each stage."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any

import cupy
import numpy as np

from actkit.backends import geometry, layout, memory, scheduler
from actkit.backends.cuda import elementwise
from actkit.backends.cuda.arrays import addresses, empty, resident
from actkit.backends.cuda.reductions import reduce
from actkit.backends.cuda.replay import PythonRecording
from actkit.backends.layout import Layout
from actkit.backends.task import Task, evaluate_scalars
from actkit.graph import types
from actkit.graph.node import Node
from actkit.graph.program import Shape, broadcast

_PRICE_OF_STORING = 64  # in operations; a GPU does about that many in the time of a store and a load


class CudaLaunch:
    def __init__(self, task: Task) -> None:
        self._name, self._formula, self._first_array = task.name, task.formula, len(task.numbers)
        self._first_out, self._dtypes = len(task.arrays), [*map(types.numpy_dtype, task.dtypes)]
        arrays = [*task.arrays, *task.outs]
        self._on_device = [at for at, array in enumerate(arrays) if not isinstance(array, np.ndarray)]
        self.device = arrays[self._on_device[0]].device
        self._last_scalars: tuple[str, list[Any]] = "", []

        recording = PythonRecording()
        layouts = [recording.layout(recording.argument(at), array) for at, array in enumerate(arrays)]
        inputs, outs = layouts[: self._first_out], layouts[self._first_out :]
        domain = geometry.checked_domain(task.formula, inputs, outs)
        self._axes = [] if outs else layout.axis_order(domain, task.order, inputs)
        self._may_overlap = not all(
            (at < len(inputs) and layout.coincide(layouts[at], out)) or layout.lie_apart(layouts[at], out)
            for place, out in enumerate(outs, len(inputs))
            for at in self._on_device
            if at < place
        )
        if self._may_overlap and _overlap(task.outs):
            raise ValueError(memory.OUTS_OVERLAP)
        self.stages, self._stores_in_result = _schedule(task, domain, inputs)
        counts = task.formula.counts([array.shape for array in inputs])
        self._measure = recording.function(domain, task.formula.result_shapes(domain), counts)

    def __call__(self, *operands: Any) -> Any:
        arrays, device = operands[self._first_array :], self.device.id
        if any(arrays[at].data.device_id != device for at in self._on_device) or not (found := self._measure(*arrays)):
            return NotImplemented
        if self._may_overlap and _overlap(arrays[self._first_out :]):
            return NotImplemented
        if cupy.cuda.runtime.getDevice() == device:
            return self._run(operands[: self._first_array], arrays, *found)
        with cupy.cuda.Device(device):
            return self._run(operands[: self._first_array], arrays, *found)

    def new_results(self, shapes: Sequence[Shape]) -> list[Any]:
        return [empty(shape, self._axes, dtype) for shape, dtype in zip(shapes, self._dtypes)]

    def _run(self, numbers: Any, arrays: Any, domain: Shape, shapes: Sequence[Shape], counts: Sequence[int]) -> Any:
        outs = arrays[self._first_out :] or self.new_results(shapes)
        if 0 not in domain:
            known = [*self._scalars(counts, numbers), *arrays]
            inputs = [known[index] for index in self._formula.program_inputs]
            if len(self.stages) > 1:
                inputs = scheduler.run_all_but_last(self.stages, inputs, partial(self._run_stage, outs[0]))
            inputs = [*map(resident, inputs)]
            if self._may_overlap:
                inputs = [elementwise.unaliased(value, outs) for value in inputs]
            elementwise.run(self._name, self.stages[-1].program, domain, [*inputs, *outs])
        return tuple(outs) if self._formula.is_tuple else outs[0]

    def _scalars(self, counts: Sequence[int], numbers: Sequence[Any]) -> list[Any]:
        if not self._formula.scalars.outputs:
            return []
        key, last = repr((counts, numbers)), self._last_scalars  # unlike ==, repr tells -0.0 from 0.0
        if key != last[0]:
            self._last_scalars = last = key, evaluate_scalars(self._formula, counts, numbers)
        return last[1]

    def _run_stage(self, result: Any, stage: scheduler.Stage, inputs: list[Any]) -> list[Any]:
        if stage.reduces:
            (reduction,) = stage.program.outputs
            return [reduce(self._name, stage.program.part(reduction.args), reduction, inputs)]
        shape, dtype = broadcast(array.shape for array in inputs), types.numpy_dtype(stage.makes[0].type)
        stored = result if self._stores_in_result else cupy.empty(shape, dtype)
        if stored.size:
            elementwise.run(self._name, stage.program, shape, [*map(resident, inputs), stored])
        return [stored]


def _overlap(outs: Sequence[Any]) -> bool:
    return any(memory.may_overlap(addresses(a), addresses(b)) for a, b in combinations(outs, 2))


def _schedule(task: Task, domain: Shape, arrays: Sequence[Layout]) -> tuple[list[scheduler.Stage], bool]:
    """Each reduction is a stage of its own."""
    program, shapes = task.program, [()] * len(task.formula.scalars.outputs) + [array.shape for array in arrays]

    def fits(node: Node) -> bool:
        shape = program.shapes([shapes[index] for index in task.formula.program_inputs])[node]
        return not task.outs and node.type == task.dtypes[0] and shape == domain

    placements = {node: scheduler.Placement(group=number) for number, node in enumerate(program.reductions)}
    return scheduler.schedule_in_bounded_memory(program, placements, _PRICE_OF_STORING, math.prod(domain), fits)
