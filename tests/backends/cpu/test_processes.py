"""actkit must never hang or corrupt the program around it. Each case runs in a new process, under a time limit."""

import os
import platform
import sys
import textwrap

import pytest

from actkit.support import threads
from tests.interop.common import run_python

PRELUDE = """
import os, platform, signal, sys, threading, time, warnings
import numpy as np
import actkit

warnings.filterwarnings("ignore", "This process .* is multi-threaded")

def check(kernel=actkit.tanh, true=np.tanh, size=1 << 20):
    x = np.linspace(-4, 4, size, dtype=np.float32)
    assert np.allclose(kernel(x), true(x), rtol=1e-5, atol=1e-6)

def workers():
    return sum(thread.name == "actkit" for thread in threading.enumerate())

def in_threads(count, work):
    barrier = threading.Barrier(count)
    started = [threading.Thread(target=lambda n=n: (barrier.wait(), work(n))) for n in range(count)]
    for thread in started:
        thread.start()
    return started

def fork(work):
    if (child := os.fork()) == 0:
        work()
        os._exit(0)
    return child

def succeeded(child):
    return os.waitpid(child, 0)[1] == 0
"""

posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's affinity, limits or control groups")
slow = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    return lambda source, before="", **keywords: run_python(
        tmp_path, textwrap.dedent(before) + PRELUDE + textwrap.dedent(source), **keywords
    )


@posix
def test_a_forked_child_gets_workers_of_its_own(run):
    run("""
        actkit.set_num_threads(3)
        check()
        def child():
            check(), check(actkit.exp, np.exp)
            assert workers() == 2
        assert succeeded(fork(child))
        check()
    """)


@posix
@slow
@pytest.mark.parametrize("before", ["", "import logging, concurrent.futures.thread, random"])
def test_fork_during_the_first_import_trace_and_compile_of_another_thread(run, before):
    run(f"""
        {before}
        sys.setswitchinterval(1e-5)
        first_calls = [
            lambda: check(size=100),
            lambda: actkit.relu(np.ones(2), dtype="bfloat16"),
            lambda: actkit.relu(np.ones(2).view(np.recarray)),
        ]
        children = []
        for call in first_calls:
            (thread,) = in_threads(1, lambda _: call())
            for _ in range(4):
                time.sleep(0.003)
                children.append(fork(call))
            thread.join()
        assert all(map(succeeded, children))
    """)


@posix
@slow
@pytest.mark.racing
def test_fork_while_other_threads_compile_and_run(run):
    run("""
        actkit.set_num_threads(3)
        check()
        done = False
        def scaled(k):
            check(actkit.kernel(lambda x: x * k), lambda x: x * k, 100)
        def busy(n):
            for k in iter(time.perf_counter, None):
                if done:
                    break
                check() if n else scaled(k % 1)
        busy_threads = in_threads(2, busy)
        for k in range(12):
            assert succeeded(fork(lambda: (scaled(k), check())))
        done = True
    """)


@slow
def test_worker_processes_use_one_thread_each_unless_told_otherwise(run):
    run("""
        import multiprocessing
        def task():
            check()
            return actkit.get_num_threads(), workers()
        if __name__ == "__main__":
            check()
            for method in multiprocessing.get_all_start_methods():
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.apply(task) == (1, 0)
                    pool.apply(actkit.set_num_threads, (2,))
                    assert pool.apply(task) == (2, 1)
    """)


def test_threads_race_from_the_first_call_on_while_the_count_changes(run):
    run("""
        sys.setswitchinterval(1e-6)
        shifted = actkit.kernel(lambda x: actkit.tanh(x) + x.max())
        def work(n):
            for size in (1 << 19, 100, 1 << 19):
                check(size=size + n % 2), check(shifted, lambda x: np.tanh(x) + 4, size)
                actkit.set_num_threads(1 + n % 4)
        in_threads(8, work)
    """)


@slow
@pytest.mark.racing
def test_threads_race_to_fill_and_empty_the_caches(run):
    run("""
        sys.setswitchinterval(1e-6)
        def work(n):
            for k in range(150):
                x = np.full(k + 1, k, np.float32)
                assert (actkit.add(x, n) == k + n).all()
                if k % 10 == 0:  # equal graphs, made at once and dropped
                    assert (actkit.kernel(lambda a, b: a * k - a * b)(x, x) == 0).all()
        in_threads(6, work)
    """)


def test_threads_mix_repeated_and_computed_numbers(run):
    """Without the GIL, a look-up that borrows a reference crashes here within seconds."""
    run("""
        from actkit.call import cache
        cache.MOST_ENTRIES = 2  # so that entries are dropped while other threads use them
        x = np.ones(16, np.float32)
        def work(n):
            for k in range(20_000):
                number = 0.5 if k % 2 else k / 4
                assert actkit.add(x, number)[0] == 1 + number
                if k % 200 == n:
                    assert actkit.add(x, [k] * 16, order="KCF"[k % 3])[0] == 1 + k
        in_threads(8, work)
    """)


@posix
@pytest.mark.parametrize("count", [1, 3])
def test_ctrl_c_ends_a_long_call_with_no_worker_still_writing(run, count):
    run(f"""
        actkit.set_num_threads({count})
        @actkit.kernel
        def long(x):
            for _ in range(8):
                x = np.tanh(x) + 1
            return x
        out = np.zeros(1 << 27, np.float32)
        x = np.broadcast_to(np.ones(1 << 12), (1 << 15, 1 << 12))
        def interrupt(_):
            while not out[0]:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        in_threads(1, interrupt)
        try:
            long(x, out=out.reshape(x.shape))
        except KeyboardInterrupt:
            written = np.count_nonzero(out[::4096])
        time.sleep(0.2)
        assert 0 < written == np.count_nonzero(out[::4096]) < len(x) // 2
        check()
    """)


@posix
@pytest.mark.parametrize("count", [1, 3])
def test_ctrl_c_ends_a_reduction_over_one_long_row(run, count):
    run(f"""
        actkit.set_num_threads({count})
        total = actkit.kernel(lambda x: np.sin(np.sin(np.sin(x))).sum())
        row, out = np.broadcast_to(1.0, 1 << 36), np.zeros(())
        total(row[: 1 << 22], out=out.copy())  # compiles the loops
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for _ in range(2):  # the first interrupt may come before the loop has started
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                total(row, out=out)
            except KeyboardInterrupt:
                pass
            assert out == 0, "the sum was finished first"
        check()
    """)


@linux
@slow
def test_a_live_kernel_takes_little_memory(run):
    run("""
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        def compiled(c):
            kernel = actkit.kernel(lambda x: x * c + 1)
            assert kernel(np.ones(100, np.float32))[0] == c + 1
            return kernel
        kernels = [compiled(c + 0.5) for c in range(10)]
        before = resident()
        kernels += [compiled(c + 0.5) for c in range(10, 160)]
        assert (each := (resident() - before) / 150) < 100e6 / 600, each
    """)


@pytest.mark.parametrize("size", [1 << 14, 1 << 22])
def test_exit_with_workers_alive_and_a_call_under_way(run, size):
    program = f"""
        import atexit
        actkit.set_num_threads(3)
        check()
        atexit.register(check, actkit.exp, np.exp)
        x = np.ones({size}, np.float32)
        def forever():
            while True:
                actkit.gelu(x)
        actkit.gelu(x)
        threading.Thread(target=forever, daemon=True).start()
        print(workers())
    """
    assert run(program) == "2"


@linux
def test_idle_workers_use_no_processor_time_and_small_calls_start_none(run):
    run("""
        actkit.set_num_threads(3)
        check(size=1000)
        assert workers() == 0
        check()
        clocks = [time.pthread_getcpuclockid(t.ident) for t in threading.enumerate() if t.name == "actkit"]
        for _ in range(20):  # a busy machine may leave a worker waiting for its turn
            before = [*map(time.clock_gettime_ns, clocks)]
            time.sleep(0.2)
            if idle := before == [*map(time.clock_gettime_ns, clocks)]:
                break
        assert clocks and idle
    """)


@linux
def test_affinity_and_the_environment_set_the_default(run):
    run("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        check()
        assert (actkit.get_num_threads(), workers()) == (1, 0)
        for name, text, count in [("OMP_NUM_THREADS", "3,2", 3), ("ACTKIT_NUM_THREADS", "5", 5)]:
            os.environ[name] = text
            assert actkit.get_num_threads() == count
        os.environ["ACTKIT_NUM_THREADS"] = "many"
        with warnings.catch_warnings(record=True) as caught:
            assert actkit.get_num_threads() == actkit.get_num_threads() == 3 and len(caught) == 1
        actkit.set_num_threads(2)
        assert actkit.get_num_threads() == 2
    """)


@linux
@pytest.mark.parametrize(
    ("groups", "files", "count"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "800000 100000"}, 2),
        ("0::/not/mounted/here", {"cpu.max": "400000 100000"}, 4),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "3000", "cpu,cpuacct/a/cpu.cfs_period_us": "1000"}, 3),
        ("3:cpuacct,cpu:/", {"cpu,cpuacct/cpu.cfs_quota_us": "3000", "cpu,cpuacct/cpu.cfs_period_us": "1000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "3000", "cpu/cpu.cfs_period_us": "1000"}, 3),
        ("2:memory:/\n1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, 64),
    ],
)
def test_a_control_group_quota_limits_the_default(tmp_path, monkeypatch, groups, files, count):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    quota = threads._quota(tmp_path)
    monkeypatch.setattr(threads, "_quota", lambda: quota)
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name in ("ACTKIT_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert threads.get_num_threads() == count


def test_nothing_is_written_so_a_read_only_home_does(run, tmp_path):
    home = tmp_path / "home"
    home.mkdir(0o500)
    before = """
        import os, sys
        def forbid(event, args):
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event in ("os.mkdir", "socket.connect"):
                print(event, args, file=sys.stderr)
        sys.dont_write_bytecode = True
        sys.addaudithook(forbid)
    """
    run("check()", before, HOME=home, XDG_CACHE_HOME=home, TMPDIR=home)
    assert not list(home.iterdir())


FALLS_BACK = """
import tracemalloc
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for thread in in_threads(3, lambda _: check()):
        thread.join()
    check(actkit.relu, lambda x: np.maximum(x, 0))
assert len(caught) == 1 and "llvmlite" in str(caught[0].message), caught
assert actkit.backend_for([]).name == "array-api"
x = np.zeros(1 << 23, np.float32)
tracemalloc.start()
assert actkit.sigmoid(x, inplace=True) is x and tracemalloc.get_traced_memory()[1] < x.nbytes / 8
assert (x == 0.5).all()
"""


def test_without_llvmlite_there_is_one_warning(run):
    run(FALLS_BACK, "import sys; sys.modules['llvmlite'] = None")


def test_with_objects_of_an_unknown_layout_there_is_one_warning(run):
    run(FALLS_BACK, "import ctypes; ctypes.c_int32 = ctypes.c_int64.__ctype_be__  # misreads an array's rank")


@linux
def test_without_executable_memory_there_is_one_warning(run):
    refuse = """
        import ctypes
        PR_SET_MDWE = 65  # the kernel then refuses to make this process's memory executable
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (1, 0, 0, 0))):
            sys.exit(print("unsupported"))
    """
    if run(textwrap.dedent(refuse) + FALLS_BACK) == "unsupported":
        pytest.skip("this kernel cannot refuse executable memory to one process (Linux 6.3 can)")


@slow
@pytest.mark.parametrize("order", ["ours(), theirs(), ours(actkit.exp, np.exp)", "theirs(), ours(), theirs()"])
def test_numba_in_the_same_process(run, order):
    pytest.importorskip("numba")
    run(f"""
        ours = check
        def theirs():
            import numba
            check(numba.vectorize(lambda x: x * x), np.square)
        {order}
    """)


@slow
def test_more_than_2_to_the_31_elements(run):
    program = """
        x = np.zeros((1 << 31) + 77, np.int8)
        places = [0, (1 << 31) - 1, 1 << 31, x.size - 1]
        x[places] = -3
        actkit.add(x, 1, inplace=True)
        actkit.negative(x[::-(1 << 15)], inplace=True)
        print(x[places], np.count_nonzero(x) == x.size)
    """
    assert run(program) == "[-2 -2 -2  2] True"


@linux
def test_an_allocation_or_a_thread_that_fails_does_no_harm(run):
    run("""
        import resource
        actkit.set_num_threads(1)
        check()
        huge = np.broadcast_to(np.float32(1), (1 << 20, 1 << 20))
        x = np.arange(1 << 25, dtype=np.float32)
        actkit.negative(x[:9][::-1], out=x[:9].copy())
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
        for call in (lambda: actkit.tanh(huge), lambda: actkit.negative(x[::-1], out=x)):
            try:
                call()
                sys.exit("no MemoryError")
            except MemoryError:
                assert (x[1], x[-2]) == (1, x.size - 2)
        threading.stack_size(1 << 30)
        actkit.set_num_threads(4)
        check()
        assert workers() == 0
    """)


FLUSHING = """
import contextlib
from actkit.backends.cpu.runtime.float_register import control

@contextlib.contextmanager
def flushing():
    mode = control().get()
    control().set(mode | (0x8040 if platform.machine() == "x86_64" else 1 << 24))
    assert sys.float_info.min / 2 == 0
    yield
    assert sys.float_info.min / 2 == 0
    control().set(mode)
"""
known_processor = pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="sets a mode register")


@known_processor
def test_workers_follow_the_callers_flush_mode(run):
    run(
        FLUSHING
        + textwrap.dedent("""
        actkit.set_num_threads(4)
        x = np.full(1 << 22, 1e-39, np.float32)
        for _ in range(5):
            assert actkit.multiply(x, 0.5).all()
            with flushing():
                flushed = actkit.multiply(x, 0.5)
            assert not flushed.any() and workers() == 3
    """)
    )


@known_processor
@pytest.mark.parametrize("backend", ["numpy", "array-api"])
def test_a_kernel_that_was_traced_while_flushing_keeps_its_constants(run, backend):
    run(
        FLUSHING
        + textwrap.dedent(f"""
        zero, x = np.zeros(1, np.float32), np.float32([-100])
        cases = [
            (actkit.kernel(lambda x: np.maximum(x, 1e-40)), zero, np.float32(1e-40)),
            (actkit.kernel(lambda x: x + np.float32(1e-40)), zero, np.float32(1e-40)),
            (actkit.kernel(lambda x: np.maximum(abs(x), 5e-324)), np.zeros(1), 5e-324),
            (actkit.exp, x, np.exp(x)),
        ]
        with actkit.use_backend("{backend}"):
            for kernel, x, true in cases:
                with flushing():
                    kernel(x)
                assert kernel(x) == true
    """)
    )


def test_a_thread_with_a_small_stack(run):
    run("""
        x = np.ones((2, 12000), np.float32)
        calls = [(x, -1), (x, 0), (np.ones((4000, 70), np.float32), 0), (np.ones((70, 700)), 1), (x.T.copy(), 1)]
        for x, axis in calls:
            actkit.softmax(x, axis)
        threading.stack_size(65536 if platform.machine() == "x86_64" else 131072)
        def work(_):
            for x, axis in calls:
                assert np.allclose(actkit.softmax(x, axis), 1 / x.shape[axis])
                assert np.allclose(actkit.log_softmax(x, axis), -np.log(x.shape[axis]))
        in_threads(1, work)
    """)
