"""How a launch calls a planned loop: directly, as a job on the calling thread, or as a job for the pool."""

from collections.abc import Callable

from actkit.backends.cpu.codegen.machine import CACHE_LINE_BYTES
from actkit.backends.cpu.plan import MICROSECOND, Plan
from actkit.backends.cpu.runtime import abi, job, pool
from actkit.backends.cpu.runtime.launch_trace import CpuLaunchTrace
from actkit.schedule.symbolic import always_equal

# Another thread that takes the GIL may keep it for 5 ms, so a call shorter than this does not let go.
_LONGEST_HOLDING_GIL = 10 * MICROSECOND


def run(trace: CpuLaunchTrace, plan: Plan, function: int, addresses: list[int], threads: Callable[[], int]) -> None:
    """`function` is the address of the loop's tile function. `threads` is asked at each call how many it may use."""
    releases_gil = plan.picoseconds >= _LONGEST_HOLDING_GIL
    if releases_gil and plan.picoseconds >= 2 * pool.PICOSECONDS_PER_THREAD:
        words = job.job_words(plan, function, addresses)
        table = trace.call_for_object("PyByteArray_FromStringAndSize", trace.words(words), 8 * len(words))
        sizes = trace.new_int(plan.scratch), trace.new_int(plan.picoseconds)
        trace.call_python(pool.run, table, *sizes, trace.constant(threads))
        return

    scratch, owner = 0, None
    if not always_equal(plan.scratch, 0):
        owner = trace.call_for_object("PyBytes_FromStringAndSize", 0, plan.scratch + CACHE_LINE_BYTES)
        scratch = (owner + (abi.BYTES_DATA + CACHE_LINE_BYTES - 1)) & -CACHE_LINE_BYTES
    thread = trace.call("PyEval_SaveThread") if releases_gil else 0
    if always_equal(plan.tiles, 1):
        columns, rows = (axis.length for axis in plan.axes[:2])
        trace.call(function, trace.words(addresses), trace.words(plan.strides), rows, columns, scratch)
    else:
        table = trace.words(job.job_words(plan, function, addresses))
        trace.call(job.runner().work_address, table, scratch, job.ALONE)
    if releases_gil:
        trace.call("PyEval_RestoreThread", thread)
    if owner is not None:
        trace.release(owner)
