"""The CuPy backend: one launch for a formula whose reductions, if it has any, are all over the same axes.

It runs on the arrays' device and the current stream, and never waits for either.
"""

import cupy

from actkit.backends.array_api.backend import ArrayApiBackend
from actkit.backends.cuda.runtime import kernels
from actkit.backends.cuda.runtime.arrays import CuPyArrays
from actkit.backends.cuda.runtime.launch import Recorder
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.schedule.launches import Launch


class CudaBackend(BuiltInBackend):
    name = "cupy"
    reuses_launches = True
    arrays = CuPyArrays

    def prepare(self, task: Task) -> Launch:
        return Recorder(task, self.arrays).launch()

    def explain(self, task: Task) -> list[str]:
        if all(0 in shape for shape in task.shapes):
            return ["loop: none, as the result is empty"]
        recorder, lines = Recorder(task, self.arrays), []
        recorder.launch()
        for loop, source, _ in recorder.kernels:
            text = kernels.text_of(task.name, loop.block_size, source)
            lines += [f"loop: {loop.summary()}", f"CUDA C:\n{text}"]
        return lines


BACKEND = ArrayApiBackend() if cupy.cuda.runtime.is_hip else CudaBackend()  # the kernels use NVIDIA's flags and headers
