"""The CuPy backend: one `ElementwiseKernel` launch a call, after one of CuPy's reductions for each in the formula.

It runs on the arrays' device and the current stream, and never waits for either.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import cupy
import numpy as np

from actkit.backends import memory
from actkit.backends.cuda.arrays import addresses, resident
from actkit.backends.cuda.formula import function
from actkit.backends.cuda.launch import prepare, unaliased
from actkit.backends.cuda.loop import source
from actkit.backends.cuda.plan import plan
from actkit.backends.cuda.reductions import reduce
from actkit.backends.protocol import Call, Task, task_of
from actkit.backends.stages import Stage, split

Replay = Callable[..., Any]


class CudaBackend:
    name = "cupy"

    def run(self, call: Call) -> Any:
        task, current = task_of(call), cupy.cuda.runtime.getDevice()
        with _device(task) as device:
            allocators = task.allocators(cupy.ndarray)
            outs = task.outs or [new() for new in allocators]
            if 0 in task.shape:
                return task.packed(outs)
            if any(memory.may_overlap(addresses(a), addresses(b)) for a, b in combinations(task.outs, 2)):
                raise ValueError(memory.OUTS_OVERLAP)
            given = _last_inputs(task.name, _stages(task), task.operands)
            inputs = [unaliased(value, task.outs) for value in given]
            program, fresh = _stages(task)[-1].program, not task.outs
            launch = prepare(task.name, program, task.shape, [*inputs, *outs], fresh=fresh, fixed=_fixed(task))
            launch(*inputs, *outs)
        # A launch that was planned for a copy, or that never sees one of the arrays, cannot vouch for later calls.
        if all(a is b for a, b in zip(inputs, given)) and len(task.operands) == len(task.scalars) + len(task.arrays):
            replay = _replay(task, launch, allocators)
            task.replay = replay if device.id == current else partial(_on_device, device.id, replay)
        return task.packed(outs)

    def explain(self, call: Call) -> str:
        task = task_of(call)
        if 0 in task.shape:
            return "loop: none, as the result is empty"
        if task.program.reductions:
            return "\n".join(
                f"loop: a pass{f' and its {stage.reduction.op}' if stage.reduction else ''}:\n{function(stage.program)}"
                for stage in _stages(task)
            )
        with _device(task):
            operands = [*map(resident, task.operands), *(task.outs or [new() for new in task.allocators(cupy.ndarray)])]
        loop = plan(task.program, task.shape, operands).loop
        parameters, preamble, operation = source(task.program, loop)
        accesses = "; ".join(access.value for access in loop.accesses)
        summary = f"loop: {loop.ndim}-d, {loop.lanes} elements a thread ({accesses})"
        return f"{summary}\nCUDA C:\n{preamble}// for each thread i, given {parameters}\n{operation}"


def _device(task: Task) -> Any:
    return next(array.device for array in (*task.arrays, *task.outs) if not isinstance(array, np.ndarray))


def _stages(task: Task) -> list[Stage]:
    return split(task.program, task.program.reductions, keep=False)  # computing a value again beats storing it


def _last_inputs(name: str, stages: list[Stage], operands: Sequence[Any]) -> list[Any]:
    """Run the reductions, and give the inputs of the element-wise pass that follows them."""
    values = list(operands)
    for program, reads, reduction in stages:
        if reduction is not None:
            values.append(reduce(name, program, reduction, [values[index] for index in reads]))
    return [resident(values[index]) for index in stages[-1].reads]


def _fixed(task: Task) -> int:
    """How many of the last pass's inputs are the call's numbers, which come first and are the same in a replay."""
    return sum(index < len(task.scalars) for index in _stages(task)[-1].reads)


def _replay(task: Task, launch: Replay, allocators: list[Callable[[], Any]]) -> Replay:
    """Each layer costs host time, so a call gets only those that it needs."""
    name, stages, count = task.name, _stages(task), len(task.operands)
    on_host = [at for at in range(len(task.scalars), count) if isinstance(task.operands[at], np.ndarray)]

    def reducing(*arrays: Any) -> Any:
        devices = {array.data.device_id for array in arrays if not isinstance(array, np.ndarray)}
        if devices != {cupy.cuda.runtime.getDevice()}:
            return NotImplemented
        return launch(*_last_inputs(name, stages, arrays[:count]), *arrays[count:])

    def uploading(*arrays: Any) -> Any:
        values = list(arrays)
        for at in on_host:
            values[at] = resident(values[at])
        return launch(*values)

    def several(*arrays: Any) -> Any:
        outs = arrays[count:] or tuple(new() for new in allocators)
        return NotImplemented if run(*arrays[:count], *outs) is NotImplemented else outs

    run = reducing if len(stages) > 1 else uploading if on_host else launch
    if task.formula.is_tuple:
        return several
    return run if task.outs else lambda *inputs: run(*inputs, allocators[0]())


def _on_device(device: int, replay: Replay, *arrays: Any) -> Any:
    with cupy.cuda.Device(device):
        return replay(*arrays)


BACKEND = CudaBackend()
