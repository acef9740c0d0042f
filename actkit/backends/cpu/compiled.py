"""The NumPy backend, where LLVM can run."""

from actkit.backends.cpu.codegen.machine import host
from actkit.backends.cpu.plan import Plan
from actkit.backends.cpu.runtime import jit, launch
from actkit.backends.cpu.runtime.arrays import NumPyArrays
from actkit.backends.cpu.runtime.launch_trace import Script
from actkit.backends.cpu.runtime.running import Jobs
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.ir.program import Program
from actkit.schedule.launches import Launch
from actkit.support.threads import get_num_threads


class CompiledBackend(BuiltInBackend):
    name = "numpy"
    reuses_launches = True
    arrays = NumPyArrays
    most_threads = staticmethod(get_num_threads)

    def prepare(self, task: Task) -> Launch:
        script = Script(len(task.operands))
        return script.launch(launch.record(task, self.arrays(script), Jobs(script, self.most_threads)))

    def explain(self, task: Task) -> list[str]:
        jobs, machine = _NotedJobs(Script(len(task.operands))), host()
        launch.record(task, self.arrays(jobs.script), jobs)
        if not jobs.plans:
            return ["loop: none, as the result is empty"]
        lines = [f"machine: {machine.cpu}, {machine.register_bytes * 8}-bit vectors"]
        if len(jobs.plans) > 1:
            return lines + [f"loop: {chosen}, for the stage\n{program}" for program, chosen in jobs.plans]
        ((program, chosen),) = jobs.plans
        ir = chosen.loop.source(program, machine)
        return [*lines, f"loop: {chosen}", f"LLVM IR:\n{ir}", f"assembly:\n{jit.assembly(ir, machine)}"]


class _NotedJobs(Jobs):
    """Notes the plans, and compiles nothing."""

    def __init__(self, script: Script) -> None:
        super().__init__(script, get_num_threads)
        self.plans: list[tuple[Program, Plan]] = []

    def tile_function(self, program: Program, chosen: Plan) -> int:
        self.plans.append((program, chosen))
        return 0

    def scalars_function(self, program: Program, counts: int) -> int:
        return 0
