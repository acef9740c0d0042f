"""A task's launch on the GPU: check the arrays, make the results, and start a kernel for each stage."""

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
from actkit.backends.task import Task, evaluate_scalars
from actkit.graph import types
from actkit.graph.node import Node
from actkit.graph.operations import HINTS, POSITIONS
from actkit.graph.program import Shape, broadcast, layout_index
from actkit.graph.rewrites import simplified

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
        shapes = geometry.checked_shapes(task.formula, inputs, outs)
        placements = [*zip(shapes.in_graph, task.formula.results)]
        self._orders = (
            [] if outs else [layout.result_order(shape, each.axes, task.order, inputs) for shape, each in placements]
        )
        self._indices = [
            layout_index(each.axes, len(shape)) if len(shape) > len(each.axes) else None for shape, each in placements
        ]
        finals = scheduler.by_shape(shapes.in_graph)
        self._in_place = finals[-1]  # only the last stage may overwrite an input
        targets = [layout.placed(out, each.axes, len(shape)) for out, (shape, each) in zip(outs, placements)]
        self._may_overlap = not all(
            (at < len(inputs) and number in self._in_place and layout.coincide(layouts[at], out))
            or layout.lie_apart(layouts[at], out)
            for number, out in enumerate(targets)
            for at in self._on_device
            if at < len(inputs) + number
        )
        if self._may_overlap and _overlap(task.outs):
            raise ValueError(memory.OUTS_OVERLAP)
        searched = [node for node in task.program.reductions if node.op in POSITIONS]
        self._simplified = simplified(task.program, HINTS, searched)
        known = [()] * len(task.formula.scalars.outputs) + [array.shape for array in inputs]
        input_shapes = [known[index] for index in task.formula.program_inputs]
        self.stages, self._stores_in_result = self._schedule(task, input_shapes, shapes.in_graph, finals)
        counts = task.formula.counts([array.shape for array in inputs])
        self._measure = recording.function(shapes.results, counts)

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
        return [empty(*each) for each in zip(shapes, self._orders, self._dtypes)]

    def in_graph(self, outs: Sequence[Any]) -> list[Any]:
        """Views of the results, with the axes that reductions have left."""
        return [out if index is None else out[index] for out, index in zip(outs, self._indices)]

    def _run(self, numbers: Any, arrays: Any, shapes: Sequence[Shape], counts: Sequence[int]) -> Any:
        outs = arrays[self._first_out :] or self.new_results(shapes)
        if any(out.size for out in outs):
            known, targets = [*self._scalars(counts, numbers), *arrays], self.in_graph(outs)
            inputs = [known[index] for index in self._formula.program_inputs]
            if self._may_overlap:
                inputs = [elementwise.unaliased(value, targets, self._in_place) for value in inputs]
            if self._simplified.program is not self._formula.program:
                of_nodes = self._formula.program.shapes([value.shape for value in inputs])
                inputs = self._simplified.inputs(inputs, of_nodes, _multiples)
            scheduler.run(self.stages, inputs, partial(self._run_stage, targets))
        return tuple(outs) if self._formula.is_tuple else outs[0]

    def _scalars(self, counts: Sequence[int], numbers: Sequence[Any]) -> list[Any]:
        if not self._formula.scalars.outputs:
            return []
        key, last = repr((counts, numbers)), self._last_scalars  # unlike ==, repr tells -0.0 from 0.0
        if key != last[0]:
            self._last_scalars = last = key, evaluate_scalars(self._formula, counts, numbers)
        return last[1]

    def _run_stage(self, results: Sequence[Any], stage: scheduler.Stage, inputs: list[Any]) -> list[Any]:
        if stage.reduces:
            (reduction,) = stage.program.outputs
            return [reduce(self._name, stage.program.part(reduction.args), reduction, inputs)]
        if stage.results or self._stores_in_result:
            outputs = [results[at] for at in stage.results or self._in_place[:1]]
        else:
            outputs = [cupy.empty(broadcast(array.shape for array in inputs), types.numpy_dtype(stage.makes[0].type))]
        if outputs[0].size:
            shape = outputs[0].shape if len(self.stages) == 1 else broadcast(x.shape for x in (*inputs, *outputs))
            elementwise.run(self._name, stage.program, shape, [*map(resident, inputs), *outputs])
        return outputs

    def _schedule(
        self, task: Task, inputs: list[Shape], results: list[Shape], finals: scheduler.Finals
    ) -> tuple[list[scheduler.Stage], bool]:
        """Each reduction is a stage of its own."""
        program, main = self._simplified.program, finals[-1][0]
        if not program.reductions:
            return scheduler.schedule(program, {}, finals), False
        shapes = program.shapes(self._simplified.inputs(inputs, task.program.shapes(inputs), lambda shape, *_: shape))

        def fits(node: Node) -> bool:
            return (
                not task.outs and node.type == task.dtypes[main] and scheduler.same_shape(shapes[node], results[main])
            )

        placements = {node: scheduler.Placement(group=number) for number, node in enumerate(program.reductions)}
        size = scheduler.largest_operand(program, shapes)
        return scheduler.schedule_in_bounded_memory(program, placements, finals, _PRICE_OF_STORING, size, fits)


def _multiples(shape: Shape, step: int, type: str) -> Any:
    return cupy.arange(0, shape[0] * max(step, 1), max(step, 1), dtype=type).reshape(shape)


def _overlap(outs: Sequence[Any]) -> bool:
    return any(memory.may_overlap(addresses(a), addresses(b)) for a, b in combinations(outs, 2))
