"""The CuPy backend: one `ElementwiseKernel` launch a call, after one of CuPy's reductions for each in the formula.

It runs on the arrays' device and the current stream, and never waits for either.
"""

import cupy

from actkit.backends.array_api import ArrayApiBackend
from actkit.backends.cuda import elementwise
from actkit.backends.cuda.arrays import resident
from actkit.backends.cuda.formula import function
from actkit.backends.cuda.launch import CudaLaunch
from actkit.backends.cuda.loop import source
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.scheduler import Stage
from actkit.backends.task import Launch, Task


class CudaBackend(BuiltInBackend):
    name = "cupy"
    reuses_launches = True

    def prepare(self, task: Task) -> Launch:
        return CudaLaunch(task)

    def explain(self, task: Task) -> list[str]:
        if all(0 in shape for shape in task.shapes):
            return ["loop: none, as the result is empty"]
        launch = CudaLaunch(task)
        if len(launch.stages) > 1 or launch.stages[0].program is not task.program:
            return [*map(_describe, launch.stages)]
        with launch.device:
            inputs = [*map(resident, task.program_inputs(task.arrays))]
            outputs = launch.in_graph(task.outs or launch.new_results(task.shapes))
            grid, _ = elementwise.plan_for(task.program, outputs[0].shape, [*inputs, *outputs])
        parameters, preamble, operation = source(task.program, grid.loop)
        accesses = "; ".join(access.value for access in grid.loop.accesses)
        summary = f"loop: {grid.loop.ndim}-d, {grid.loop.lanes} elements a thread ({accesses})"
        return [summary, f"CUDA C:\n{preamble}// for each thread i, given {parameters}\n{operation}"]


def _describe(stage: Stage) -> str:
    if not stage.reduces:
        return f"loop: a pass:\n{function(stage.program)}"
    (reduction,) = stage.program.outputs
    return f"loop: a pass and its {reduction.op}:\n{function(stage.program.part(reduction.args))}"


BACKEND = ArrayApiBackend() if cupy.cuda.runtime.is_hip else CudaBackend()  # the kernels use NVIDIA's flags and headers
