"""The backend for CuPy's arrays."""

import cupy
import numpy as np

from actkit.backends.array_api.backend import ArrayApiBackend
from actkit.backends.cuda.recorder import CudaRecorder
from actkit.backends.cuda.runtime import kernels
from actkit.backends.cuda.runtime.arrays import CuPyArrays
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.schedule.launches import Launch


class CudaBackend(BuiltInBackend):
    name = "cupy"
    reuses_launches = True
    arrays = CuPyArrays

    def prepare(self, task: Task) -> Launch:
        recorder, result = self._recorded(task)
        return recorder.arrays.trace.launch(result)

    def explain(self, task: Task) -> list[str]:
        lines = []
        for loop, source, _ in self._recorded(task)[0].kernels:
            lines += [f"loop: {loop.summary()}", f"CUDA C:\n{kernels.text_of(task.name, loop.block_size, source)}"]
        return lines or ["loop: none, as the result is empty"]

    def _recorded(self, task: Task) -> tuple[CudaRecorder, int]:
        on_device = next(x for x in (*task.arrays, *task.outs) if not isinstance(x, np.ndarray))
        recorder = CudaRecorder(self.arrays(len(task.operands), on_device), task.name)
        return recorder, recorder.record(task.formula, task.arrays, task.outs, task.order)


BACKEND = ArrayApiBackend() if cupy.cuda.runtime.is_hip else CudaBackend()  # the kernels use NVIDIA's flags and headers
