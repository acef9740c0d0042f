"""The backend for any library that follows the array API standard. torch and JAX each have a subclass.

The dispatch cache has keys only for the arrays of NumPy, CuPy, torch and JAX. Any other library's calls, like those on
Dask and on a plug-in, are checked in full every time.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.backends.array_api import blocks
from actkit.backends.array_api.lowering import Lowering, sizes_of
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.schedule.launches import Launch
from actkit.support import dynamo
from actkit.support.libraries import NUMPY, device_of

_MOST_SHAPES = 16  # a model calls one kernel on a few


class ArrayApiBackend(BuiltInBackend):
    name = "array-api"

    def lowering(self, xp: Any, arrays: Sequence[Any]) -> Lowering:
        """`arrays` are those of a call's that belong to the namespace, and are not NumPy's."""
        return Lowering.shared(xp, device_of(arrays[0]) if arrays else None)

    def run_task(self, task: Task) -> Any:
        if task.library is NUMPY and task.formula.fills_domain:
            return blocks.run(task)
        return task.stored(task.packed(registry.evaluate(task, task.library.xp, task.arrays)))

    def launches(self, task: Task) -> tuple[Launch, ...]:
        """One that serves every layout, and makes the few checks that the key of the dispatch cache leaves open."""
        # An empty tensor has the same key as a compiled call's, whose entry must not be replaced.
        if task.outs or any(0 in array.shape for array in task.arrays):
            return ()
        name, formula, library, order, count = task.name, task.formula, task.library, task.order, len(task.numbers)
        cached_sizes = lru_cache(_MOST_SHAPES)(partial(sizes_of, formula))

        @dynamo.opaque
        def launch(*operands: Any) -> Any:
            numbers, arrays = operands[:count], operands[count:]
            own = [array for array in arrays if not isinstance(array, np.ndarray)]
            if registry.choose(library, arrays) is not self or any(x.device != own[0].device for x in own[1:]):
                return NotImplemented
            try:
                sizes = cached_sizes(*[array.shape for array in arrays])
            except ValueError:  # the shapes do not fit, and the checks will say how
                return NotImplemented
            if library is NUMPY:
                return self.run_task(Task(name, formula, numbers, arrays, library, order=order))
            results = self.lowering(library.xp, own).evaluate(formula, numbers, arrays, sizes)
            return tuple(results) if formula.is_tuple else results[0]

        return (launch,)


BACKEND = ArrayApiBackend()
