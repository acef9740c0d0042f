"""The NumPy backend, where LLVM can run."""

from collections.abc import Callable
from typing import Any

import numpy as np

from actkit.backends import memory
from actkit.backends.cpu import jit
from actkit.backends.cpu.launch import prepare, source
from actkit.backends.cpu.machine import host
from actkit.backends.cpu.plan import plan
from actkit.backends.cpu.staged import fuses, staged, stages_of
from actkit.backends.protocol import Call, task_of


class CompiledBackend:
    name = "numpy"

    def run(self, call: Call) -> Any:
        task, given = task_of(call), task_of(call).operands
        allocators = task.allocators(np.empty)
        outs = task.outs or [new() for new in allocators]
        if 0 in task.shape:
            return task.packed(outs)
        inputs = [memory.unaliased(array, task.outs) for array in given]
        if fuses(task.program, task.shape, inputs):
            trusting, guarded = prepare(task.program, task.shape, [*inputs, *outs], fresh=not task.outs)
        else:
            trusting, guarded = staged(task.program, task.shape), None
        trusting(*inputs, *outs)

        if any(array is not original for array, original in zip(inputs, given)):
            pass  # planned for a copy, whose layout a later call's arrays need not have
        elif not task.outs:
            task.replay = _allocating(trusting, allocators, task.formula.is_tuple)
        elif guarded and not task.formula.is_tuple and not any(_interleave(array, outs[0]) for array in inputs):
            task.replay = guarded
        else:
            task.replay = _guarding(trusting, len(inputs), task.formula.is_tuple)
        return task.packed(outs)

    def explain(self, call: Call) -> str:
        task, machine = task_of(call), host()
        lines = [f"machine: {machine.cpu}, {machine.register_bytes * 8}-bit vectors"]
        if 0 in task.shape:
            return "loop: none, as the result is empty"
        if not fuses(task.program, task.shape, task.operands):
            for stage in stages_of(task.program, task.shape):
                lines.append(
                    f"loop: a stage{f', then its {stage.reduction.op}' if stage.reduction else ''}:\n{stage.program}"
                )
            return "\n".join(lines)
        outs = task.outs or [new() for new in task.allocators(np.empty)]
        chosen = plan(task.program, task.shape, [*task.operands, *outs], machine, fresh=not task.outs)
        ir = source(task.program, chosen.loop, machine)
        return "\n".join([*lines, f"loop: {chosen}", f"LLVM IR:\n{ir}", f"assembly:\n{jit.assembly(ir, machine)}"])


def _allocating(launch: Callable[..., Any], allocators: list[Callable[[], Any]], is_tuple: bool) -> Callable[..., Any]:
    def several(*inputs: Any) -> Any:
        outs = tuple(new() for new in allocators)
        launch(*inputs, *outs)
        return outs

    new = allocators[0]
    return several if is_tuple else lambda *inputs: launch(*inputs, new())


def _interleave(a: Any, b: Any) -> bool:
    """A launch's own guard goes by extents, so it turns such views away."""
    return bool(np.may_share_memory(a, b)) and not memory.may_overlap(a, b)


def _guarding(launch: Callable[..., Any], count: int, is_tuple: bool) -> Callable[..., Any]:
    def guarded(*arrays: Any) -> Any:
        inputs, outs = arrays[:count], arrays[count:]
        for at, out in enumerate(outs):
            if not out.flags.writeable or any(memory.may_overlap(other, out) for other in outs[:at]):
                return NotImplemented
            if any(memory.clobbered(array, out) for array in inputs):
                return NotImplemented
        launch(*arrays)
        return outs if is_tuple else outs[0]

    return guarded
