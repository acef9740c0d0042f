"""Worker threads. They claim a job's tiles beside the calling thread, watch briefly for the next, and then sleep.

The caller never waits for a worker to start: one that comes late finds no tile left. So a busy pool, or one lost
in a fork, only makes a call slower.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np

from actkit.backends.cpu.codegen.machine import CACHE_LINE_BYTES
from actkit.backends.cpu.plan import MICROSECOND, PICOSECONDS_PER_THREAD
from actkit.backends.cpu.runtime import float_register
from actkit.backends.cpu.runtime.job import WORKER, Header, runner

PICOSECONDS_BETWEEN_SIGNALS = 5000 * MICROSECOND  # Python's own interval for switching threads
# About 0.3 ms. A core that has gone idle, above all a virtual one, can take longer to wake than the next call lasts.
_WATCHING_SPINS = 10_000
_SHORTEST_SHARED_TILE = MICROSECOND // 20  # threads take longer to claim a shorter one than one thread to compute it


class _Pool:
    def __init__(self) -> None:
        self.jobs: SimpleQueue[tuple[Any, int, int, int]] = SimpleQueue()
        self.workers = 0
        self.calls = ctypes.c_int64()  # counts up as a caller starts to work, and so has let go of the GIL

    def grow(self, wanted: int) -> int:
        """How many of the wanted workers there are."""
        while self.workers < wanted:
            try:
                threading.Thread(target=self._serve, name="actkit", daemon=True).start()
            except RuntimeError:  # the system has no thread to give, or the interpreter is ending
                break
            self.workers += 1
        return min(self.workers, wanted)

    def _serve(self) -> None:
        work, watch = runner().work, runner().watch
        while True:
            _keeps_job_alive, job, scratch, mode = self.jobs.get()
            float_register.control().set(mode)  # the caller's, so that no result depends on which thread took its tile
            work(job, scratch, WORKER)
            seen = self.calls.value
            if self.jobs.empty():
                watch(ctypes.addressof(self.calls), seen, _WATCHING_SPINS)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def load() -> None:
    """Compile all that `run` may need, so that a failure comes while the caller can still do without threads."""
    runner()
    float_register.control()


def run(table: bytearray, scratch_bytes: int, picoseconds: int, most_threads: int) -> None:
    """Compute a job. On any exit, no thread is still writing."""
    lead, close, calls = runner().lead, runner().close, _pool.calls
    job, tiles = ctypes.addressof(ctypes.c_char.from_buffer(table)), memoryview(table).cast("q")[Header.TILES]
    worthwhile = min(picoseconds // PICOSECONDS_PER_THREAD, tiles) if picoseconds > tiles * _SHORTEST_SHARED_TILE else 1
    helpers = _pool.grow(min(most_threads, worthwhile) - 1) if worthwhile > 1 else 0
    scratch = pitch = 0
    if scratch_bytes:
        pitch = scratch_bytes + -scratch_bytes % CACHE_LINE_BYTES
        memory = np.empty(pitch * (helpers + 1) + CACHE_LINE_BYTES, np.uint8)
        scratch = (memory.ctypes.data + CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES
    budget = max(1, tiles * PICOSECONDS_BETWEEN_SIGNALS // picoseconds)
    try:
        for helper in range(1, helpers + 1):
            _pool.jobs.put((table, job, scratch + helper * pitch, float_register.control().get()))
        while lead(job, scratch, budget, ctypes.addressof(calls)):  # Python handles Ctrl-C between these calls
            pass
        if helpers:
            _drain(close, job)
    except BaseException:  # with `finally`, a Ctrl-C on the way into `_drain` would skip it
        _drain(close, job)
        raise


def _drain(close: Callable[[int], int], job: int) -> None:
    try:
        while close(job):
            time.sleep(0)
    except BaseException:  # a Ctrl-C here must wait too, or the arrays could be freed under the workers
        _drain(close, job)
        raise
