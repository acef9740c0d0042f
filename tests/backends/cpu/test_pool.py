"""Which loops are offered to other threads."""

import sys

import numpy as np
import pytest

import actkit
from actkit.backends.cpu.runtime import pool, running
from actkit.support import threads


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_square_is_too_quick_for_threads_where_another_power_is_not(monkeypatch, dtype):
    jobs, run = [], pool.run
    monkeypatch.setattr(pool, "run", lambda *job: (jobs.append(job), run(*job)))
    monkeypatch.setattr(threads, "_chosen", None)
    actkit.set_num_threads(2)
    power, x = actkit.kernel(lambda x, y: x**y), np.full((1 << 20) // np.dtype(dtype).itemsize, 4, dtype)
    for y, count in [(2, 0), (2.0, 0), (-2, 1), (2.5, 2), (2, 2)]:
        assert (power(x, y) == 4.0**y).all() and len(jobs) == count


@pytest.mark.parametrize(("side", "helpers"), [(6, []), (64, [1])])
def test_tiny_tiles_are_not_shared(monkeypatch, side, helpers):
    wanted = []
    monkeypatch.setattr(pool._pool, "grow", lambda count: wanted.append(count) or 0)
    monkeypatch.setattr(threads, "_chosen", None)
    actkit.set_num_threads(2)
    x = np.arange(256 * side**2 * (4096 // side**2), dtype=float).reshape(-1, side, side).transpose(0, 2, 1)
    assert np.array_equal(actkit.relu(x, order="C"), x) and wanted == helpers


def test_one_thread_runs_no_python_until_the_count_is_raised(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", None)
    x, asked = np.ones(1 << 20, np.float32), list[bool]()

    def asks():
        actkit.relu(x), asked.clear()
        sys.setprofile(lambda frame, *_: asked.append(frame.f_code is running._run_job.__code__))
        try:
            assert actkit.relu(x).all()
        finally:
            sys.setprofile(None)
        return any(asked)

    for change, number in [(actkit.set_num_threads, 2), (threads.set_limit, None)]:
        actkit.set_num_threads(2), change(1)
        assert not asks()
        change(number)
        assert asks()


@pytest.mark.parametrize("callers", [0, 1, 17, 59])
def test_the_caller_and_a_worker_meet_and_leave_no_tile_out(monkeypatch, callers):
    """The worker takes tiles from the end, so its position counts down along every axis."""

    def in_turn(table, *_):
        address, work = np.frombuffer(table, np.uint8).ctypes.data, pool.runner().work
        assert memoryview(table).cast("q")[pool.Header.TILES] > callers
        work(address, 0, callers)
        work(address, 0, pool.WORKER)

    monkeypatch.setattr(pool, "run", in_turn)
    monkeypatch.setattr(threads, "_chosen", None)
    actkit.set_num_threads(2)
    whole = np.zeros((4, 5, 6, 11, 4000), np.float32)
    x = whole[:3, :4, :5, :10, :3999]
    actkit.kernel(lambda x: x + 1)(x, inplace=True)
    assert (x == 1).all() and np.count_nonzero(whole) == x.size
