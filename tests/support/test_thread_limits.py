"""A call uses no more threads than threadpoolctl allows, nor on a tensor more than torch's own count."""

import numpy as np
import pytest

import actkit
from actkit.backends.cpu.runtime import pool
from tests.functions.test_rows import threads
from tests.interop.common import run_python

LARGE = np.ones(1 << 22, np.float32)


@pytest.fixture
def threads_used(monkeypatch):
    """The most threads that any job of a call has had, the second time that it was made too."""
    helpers, grow = [], pool._pool.grow
    monkeypatch.setattr(pool._pool, "grow", lambda wanted: helpers.append(wanted) or grow(wanted))

    def measure(call):
        helpers.clear()
        call(), call()
        return 1 + max(helpers, default=0)

    with threads(4):
        yield measure


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # or nothing is fused
@pytest.mark.parametrize("function", [actkit.gelu, actkit.fuse(lambda x: np.exp(x * x) + 1)], ids=["kernel", "fuse"])
def test_threadpoolctl_lowers_the_count_within_its_block(threads_used, function):
    limits = pytest.importorskip("threadpoolctl").threadpool_limits
    for limit, count in [(1, 1), (2, 2), (9, 4), ({"blas": 1}, 4), ({"actkit": 3}, 3)]:
        with limits(limit):
            with limits(1):
                assert actkit.get_num_threads() == 1
            assert threads_used(lambda: function(LARGE)) == actkit.get_num_threads() == count
        assert threads_used(lambda: function(LARGE)) == 4


@pytest.mark.parametrize("imports", ["actkit, threadpoolctl", "threadpoolctl, actkit"])
def test_either_may_be_imported_first_and_the_default_is_not_pinned(tmp_path, imports):
    pytest.importorskip("threadpoolctl")
    program = f"""
        import os, threading, {imports}, numpy as np
        with threadpoolctl.threadpool_limits(1):
            actkit.gelu(np.ones(1 << 22))
        assert threading.active_count() == 1 and actkit.get_num_threads() == 3
        os.environ["ACTKIT_NUM_THREADS"] = "5"
        print([each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "actkit"])
    """
    assert run_python(tmp_path, program, ACTKIT_NUM_THREADS=3) == "[5]"


@pytest.mark.parametrize("imports", ["threadpoolctl", "numpy, threadpoolctl"])
def test_a_limit_that_was_set_before_the_import_holds_until_its_block_ends(tmp_path, imports):
    pytest.importorskip("threadpoolctl")
    program = f"""
        import {imports}
        with threadpoolctl.threadpool_limits(3), threadpoolctl.threadpool_limits(1, user_api="blas"):
            with threadpoolctl.threadpool_limits(2):
                import actkit
                with threadpoolctl.threadpool_limits(1):
                    print(actkit.get_num_threads())
                print(actkit.get_num_threads())
            print(actkit.get_num_threads())
        print(actkit.get_num_threads())
    """
    assert run_python(tmp_path, program, ACTKIT_NUM_THREADS=5).split() == ["1", "2", "3", "5"]


@pytest.mark.parametrize(
    ("before", "count"), [("threadpool_limits(1)", "1"), ("with threadpool_limits(1): pass", "5"), ("pass", "5")]
)
def test_a_bare_limit_before_the_import_holds_but_openblas_own_setting_does_not(tmp_path, before, count):
    threadpoolctl = pytest.importorskip("threadpoolctl")
    has_pool = any(each.get("threading_layer") == "pthreads" for each in threadpoolctl.threadpool_info())
    if not (has_pool and hasattr(threadpoolctl.OpenBLASController, "_SHARED_STATE")):
        pytest.skip("a bare limit leaves no record here")
    program = f"""
        import numpy
        from threadpoolctl import threadpool_limits
        {before}
        import actkit
        print(actkit.get_num_threads())
    """
    assert run_python(tmp_path, program, ACTKIT_NUM_THREADS=5, OPENBLAS_NUM_THREADS=1) == count


@pytest.mark.slow
@pytest.mark.parametrize(("theirs", "count"), [(1, 1), (2, 2), (6, 4)])
def test_torchs_count_limits_tensors_alone(threads_used, theirs, count):
    torch = pytest.importorskip("torch")
    before, x = torch.get_num_threads(), torch.tensor(LARGE, requires_grad=True)
    torch.set_num_threads(theirs)
    try:
        assert threads_used(lambda: actkit.gelu(x.detach())) == count
        assert threads_used(lambda: actkit.gelu(x).backward(x.detach())) == count
        assert threads_used(lambda: actkit.gelu(LARGE)) == 4
    finally:
        torch.set_num_threads(before)
