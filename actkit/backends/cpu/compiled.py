"""The NumPy backend, where LLVM can run."""

from actkit.backends.cpu.codegen.machine import host
from actkit.backends.cpu.recorder import CpuRecorder
from actkit.backends.cpu.runtime import jit
from actkit.backends.cpu.runtime.arrays import NumPyArrays
from actkit.backends.cpu.runtime.assembler import assemble
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.schedule.launches import Launch


class CompiledBackend(BuiltInBackend):
    name = "numpy"
    reuses_launches = True
    arrays = NumPyArrays

    def prepare(self, task: Task) -> Launch:
        arrays = self.arrays(len(task.operands))
        return assemble(arrays.trace, CpuRecorder(arrays).record(task.formula, task.arrays, task.outs, task.order))

    def explain(self, task: Task) -> list[str]:
        recorder, machine = CpuRecorder(self.arrays(len(task.operands)), compiles=False), host()
        recorder.record(task.formula, task.arrays, task.outs, task.order)
        if not recorder.plans:
            return ["loop: none, as the result is empty"]
        lines = [f"machine: {machine.cpu}, {machine.register_bytes * 8}-bit vectors"]
        if len(recorder.plans) > 1:
            return lines + [f"loop: {chosen}, for the stage\n{program}" for program, chosen in recorder.plans]
        ((program, chosen),) = recorder.plans
        ir = chosen.loop.source(program, machine)
        return [*lines, f"loop: {chosen}", f"LLVM IR:\n{ir}", f"assembly:\n{jit.assembly(ir, machine)}"]
