"""How a script runs a program: it plans a loop, compiles that if need be, and calls it in the cheapest way."""

from collections.abc import Callable, Hashable, Sequence

from actkit.backends.cpu.codegen import scalars
from actkit.backends.cpu.codegen.machine import CACHE_LINE_BYTES, host
from actkit.backends.cpu.plan import MICROSECOND, Plan, plan
from actkit.backends.cpu.runtime import abi, job, pool
from actkit.backends.cpu.runtime.arrays import Array
from actkit.backends.cpu.runtime.jit import Code
from actkit.backends.cpu.runtime.launch_trace import Script
from actkit.ir.program import Program, Shape
from actkit.schedule.symbolic import always_equal
from actkit.support.lock import LOCK

# Another thread that takes the GIL may keep it for 5 ms, so a call shorter than this does not let go.
_LONGEST_HOLDING_GIL = 10 * MICROSECOND


class Jobs:
    def __init__(self, script: Script, most_threads: Callable[[], int]) -> None:
        self.script, self._most_threads = script, most_threads

    def run(self, program: Program, domain: Shape, arrays: Sequence[Array], may_stream: bool = False) -> None:
        """`arrays` are the inputs and then the outputs."""
        if 0 in domain:
            return
        script, layouts = self.script, [array.layout for array in arrays]
        chosen = plan(program, domain, layouts, host(), may_stream)
        function, addresses = self.tile_function(program, chosen), [each.address for each in layouts]
        if chosen.picoseconds < _LONGEST_HOLDING_GIL:
            self._run_here(chosen, function, addresses, release_gil=False)
        elif chosen.picoseconds < 2 * pool.PICOSECONDS_PER_THREAD:
            self._run_here(chosen, function, addresses, release_gil=True)
        else:
            words = job.job_words(chosen, function, addresses)
            table = script.call_for_object("PyByteArray_FromStringAndSize", script.words(words), 8 * len(words))
            sizes = script.new_int(chosen.scratch), script.new_int(chosen.picoseconds)
            script.call_python(pool.run, table, *sizes, script.constant(self._most_threads))

    def tile_function(self, program: Program, chosen: Plan) -> int:
        return self._compiled(program, chosen.loop, "tile", lambda: chosen.loop.source(program, host()))

    def scalars_function(self, program: Program, counts: int) -> int:
        return self._compiled(program, ("scalars", counts), "scalars", lambda: scalars.source(program, counts, host()))

    def _compiled(self, program: Program, key: Hashable, name: str, source: Callable[[], str]) -> int:
        with LOCK:
            if key not in program.cache:
                program.cache[key] = Code(source(), host())
        code: Code = program.cache[key]
        self.script.constant(code)
        return code.address(name)

    def _run_here(self, chosen: Plan, function: int, addresses: list[int], release_gil: bool) -> None:
        script, scratch, owner = self.script, 0, None
        if not always_equal(chosen.scratch, 0):
            owner = script.call_for_object("PyBytes_FromStringAndSize", 0, chosen.scratch + CACHE_LINE_BYTES)
            scratch = (owner + (abi.BYTES_DATA + CACHE_LINE_BYTES - 1)) & -CACHE_LINE_BYTES
        thread = script.call("PyEval_SaveThread") if release_gil else 0
        if always_equal(chosen.tiles, 1):
            columns, rows = (axis.length for axis in chosen.axes[:2])
            script.call(function, script.words(addresses), script.words(chosen.strides), rows, columns, scratch)
        else:
            table = script.words(job.job_words(chosen, function, addresses))
            script.call(job.runner().work_address, table, scratch, job.UNLIMITED)
        if release_gil:
            script.call("PyEval_RestoreThread", thread)
        if owner is not None:
            script.release(owner)
