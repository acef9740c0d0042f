"""How a launch calls a planned loop: directly, as a job on the calling thread, or as a job for the pool."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from actkit.backends.cpu.codegen.machine import CACHE_LINE_BYTES
from actkit.backends.cpu.plan import MICROSECOND, PICOSECONDS_PER_THREAD, Plan, is_shared
from actkit.backends.cpu.runtime import abi, job, pool
from actkit.backends.cpu.runtime.assembler import assemble
from actkit.schedule.launch_trace import LaunchTrace
from actkit.schedule.launches import Launch
from actkit.schedule.symbolic import always_equal, maximum, minimum
from actkit.support import dynamo
from actkit.support.threads import get_limit, was_one

# Another thread that takes the GIL may keep it for 5 ms, so a call shorter than this does not let go.
_LONGEST_HOLDING_GIL = 10 * MICROSECOND


def run(
    trace: LaunchTrace, plan: Plan, function: int, addresses: list[int], threads: Callable[[], int], skipped: int = 0
) -> None:
    """`function` is the address of the loop's tile function. `threads` is asked how many a long call may use.

    `skipped` is how many of the planned instructions the call's numbers spare each element.
    """
    releases_gil = plan.picoseconds >= _LONGEST_HOLDING_GIL
    if is_shared(plan.picoseconds):
        pool.load()
        words = job.job_words(plan, function, addresses)
        table = trace.call_for_object("PyByteArray_FromStringAndSize", trace.words(words), 8 * len(words))
        picoseconds = plan.picoseconds - skipped * plan.picoseconds_per_instruction
        args = table, *map(trace.new_int, (plan.scratch, picoseconds)), trace.constant(threads)
        trace.call_for_object("PyObject_Vectorcall", _runner_of(trace, picoseconds), trace.words(args), len(args), 0)
        return

    with _on_this_thread(trace, plan.scratch, releases_gil) as scratch:
        if always_equal(plan.tiles, 1):
            columns, rows = (axis.length for axis in plan.axes[:2])
            trace.call(function, trace.words(addresses), trace.words(plan.strides), rows, columns, scratch)
        else:
            table = trace.words(job.job_words(plan, function, addresses))
            trace.call(job.runner().work_address, table, scratch, job.ALONE)


def _runner_of(trace: LaunchTrace, picoseconds: int) -> int:
    """`_run_job`, or `_run_alone` if that is plainly what it would call. Python takes 4 µs to find that out.

    It is chosen by arithmetic and not by a guard, as another thread may change the limit at any moment.
    """
    get_limit()  # for `was_one`, as a call on tensors may never ask
    is_one = trace.load(ctypes.addressof(was_one), 0)
    longest = maximum(2 * PICOSECONDS_PER_THREAD, is_one * pool.PICOSECONDS_BETWEEN_SIGNALS)
    alone, asking = trace.constant(_run_alone()), trace.constant(_run_job)
    return asking + (alone - asking) * minimum(maximum(longest - picoseconds, 0), 1)


@dynamo.opaque
def _run_job(table: bytearray, scratch_bytes: int, picoseconds: int, threads: Callable[[], int]) -> None:
    """The pool's Python code takes 15 µs once the arrays have pushed it out of the cache, so one thread skips it.

    A long job needs it all the same, to notice Ctrl-C.
    """
    if (most := threads()) == 1 and picoseconds <= pool.PICOSECONDS_BETWEEN_SIGNALS:
        _run_alone()(table, scratch_bytes)
    else:
        pool.run(table, scratch_bytes, picoseconds, most)


@cache
def _run_alone() -> Launch:
    """A compiled function of a job's table and its bytes of scratch memory. It ignores any further arguments."""
    trace = LaunchTrace(2)
    table, scratch_bytes = map(trace.call, ("PyByteArray_AsString", "PyLong_AsSsize_t"), trace.arguments)
    with _on_this_thread(trace, scratch_bytes, releases_gil=True) as scratch:
        trace.call(job.runner().work_address, table, scratch, job.ALONE)
    return assemble(trace, trace.constant(None))


@contextmanager
def _on_this_thread(trace: LaunchTrace, scratch_bytes: int, releases_gil: bool) -> Iterator[int]:
    """Record what comes before and after a loop. It yields the address of the scratch memory."""
    scratch, owner = 0, None
    if not always_equal(scratch_bytes, 0):
        owner = trace.call_for_object("PyBytes_FromStringAndSize", 0, scratch_bytes + CACHE_LINE_BYTES)
        scratch = (owner + (abi.BYTES_DATA + CACHE_LINE_BYTES - 1)) & -CACHE_LINE_BYTES
    thread = trace.call("PyEval_SaveThread") if releases_gil else 0
    yield scratch
    if releases_gil:
        trace.call("PyEval_RestoreThread", thread)
    if owner is not None:
        trace.release(owner)
