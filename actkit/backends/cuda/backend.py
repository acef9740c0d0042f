"""The backend for CuPy's arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver

from actkit.backends import registry
from actkit.backends.array_api.backend import ArrayApiBackend
from actkit.backends.cpu.runtime.assembler import assemble
from actkit.backends.cuda.recorder import CudaRecorder
from actkit.backends.cuda.runtime.arrays import CuPyArrays
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.schedule.launches import Launch
from actkit.support import dynamo


class CudaBackend(BuiltInBackend):
    name = "cupy"
    reuses_launches = True
    arrays = CuPyArrays

    def prepare(self, task: Task) -> Launch:
        """Only a launch that is prepared while another device is current pays for switching devices."""
        device, before = self._device_of(task), driver.ctxGetCurrent()
        with _made_current(device):
            recorder, context = CudaRecorder(self.arrays(len(task.operands), device), task.name), driver.ctxGetCurrent()
            launch = assemble(recorder.arrays.trace, recorder.record(task.formula, task.arrays, task.outs, task.order))

        @dynamo.opaque
        def from_elsewhere(*operands: Any) -> Any:
            if driver.ctxGetCurrent() == context:
                return launch(*operands)
            with _made_current(device):
                return launch(*operands)

        return launch if before == context else from_elsewhere

    def explain(self, task: Task) -> list[str]:
        with _made_current(device := self._device_of(task)):
            recorder = CudaRecorder(self.arrays(len(task.operands), device), task.name, compiles=False)
            recorder.record(task.formula, task.arrays, task.outs, task.order)
        lines = [
            line for each in recorder.kernels for line in (f"loop: {each.loop.summary()}", f"CUDA C:\n{each.text}")
        ]
        return lines or ["loop: none, as the result is empty"]

    def _device_of(self, task: Task) -> int:
        return int(self.arrays.device_of(next(x for x in (*task.arrays, *task.outs) if not isinstance(x, np.ndarray))))


@contextmanager
def _made_current(device: int) -> Iterator[None]:
    with cupy.cuda.Device(device):
        if not driver.ctxGetCurrent():  # a new thread has no context, even on its default device
            cupy.cuda.runtime.setDevice(device)
        yield


# The kernels use NVIDIA's flags and headers, and code from LLVM starts them.
BACKEND = CudaBackend() if not cupy.cuda.runtime.is_hip and registry.has_llvm() else ArrayApiBackend()
