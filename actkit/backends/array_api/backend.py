"""The backend for any library: the graph, run with that library's own functions."""

from functools import lru_cache
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.backends.array_api import blocks
from actkit.backends.array_api.dialects import dialect_for
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task, evaluate_scalars
from actkit.ir.program import Shape
from actkit.schedule.launches import Launch
from actkit.support import dynamo
from actkit.support.libraries import NUMPY

_MOST_SHAPES = 16  # a model calls one kernel on a few
_BOUND = ("numpy", "torch", "jax.numpy")  # the libraries whose calls skip the checks when they repeat


class ArrayApiBackend(BuiltInBackend):
    name = "array-api"

    def prepare(self, task: Task) -> Launch:
        run = blocks.run if _runs_in_blocks(task) else _whole
        return lambda *operands: run(task.with_operands(operands))

    def run_task(self, task: Task) -> Any:
        return self.prepare(task)(*task.operands)

    def launches(self, task: Task) -> tuple[Launch, ...]:
        """One that serves every layout, and makes the few checks that a signature leaves open."""
        is_empty = any(0 in array.shape for array in task.arrays)  # such a tensor shares the compiled path's binding
        if task.outs or is_empty or task.library.name not in _BOUND:
            return ()
        name, formula, library, order, count = task.name, task.formula, task.library, task.order, len(task.numbers)
        in_blocks = _runs_in_blocks(task)

        @lru_cache(_MOST_SHAPES)
        def measured(*shapes: Shape) -> tuple[list[Shape], list[int]]:
            return formula.shapes([*map(tuple, shapes)]).in_graph, formula.counts(shapes)

        @dynamo.opaque
        def launch(*operands: Any) -> Any:
            numbers, arrays = operands[:count], operands[count:]
            theirs = [array for array in arrays if not isinstance(array, np.ndarray)]
            if registry.choose(library, arrays) is not self or any(x.device != theirs[0].device for x in theirs[1:]):
                return NotImplemented
            try:
                in_graph, counts = measured(*[array.shape for array in arrays])
            except ValueError:  # the shapes do not fit, and the checks will say how
                return NotImplemented
            if in_blocks:
                return blocks.run(Task(name, formula, numbers, arrays, library, order=order))
            known = [*evaluate_scalars(formula, counts, numbers), *arrays]
            inputs = [known[index] for index in formula.program_inputs]
            results = dialect_for(library.xp, theirs).results(formula, inputs, in_graph)
            return tuple(results) if formula.is_tuple else results[0]

        return (launch,)


def _runs_in_blocks(task: Task) -> bool:
    return task.library is NUMPY and task.formula.fills_domain


def _whole(task: Task) -> Any:
    return task.packed(task.evaluate(task.library.xp, task.arrays))


BACKEND = ArrayApiBackend()
