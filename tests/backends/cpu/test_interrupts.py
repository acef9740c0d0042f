"""Ctrl-C at any line of a first call gives KeyboardInterrupt, and leaves the process usable."""

import os
import textwrap

import pytest

from tests.interop.common import run_python

# The files that load LLVM, call it, or run what it has made. ACTKIT_TEST_EVERY_CASE=1 takes all of actkit, for minutes.
FILES = "__init__|abi|compiled|compiler|elf|float_register|jit|machine|pool|recorder|running|shield"
EVERY = os.environ.get("ACTKIT_TEST_EVERY_CASE")
WATCHED = "llvmlite|actkit" if EVERY else f"llvmlite|cpu.(\\w+.)?({FILES}).py"

PRELUDE = """
import dis, gc, os, re, signal, sys, threading, time
import numpy as np
import actkit

x = np.linspace(-4, 4, 100, dtype=np.float32)

def in_another_thread(call):
    results = []
    thread = threading.Thread(target=lambda: results.append(call()))
    thread.start(), thread.join()
    return results[0]

def check_usable():
    '''From another thread too, which any lock that was left held would stop.'''
    assert np.allclose(in_another_thread(lambda: actkit.kernel(lambda x: np.tanh(x) + 2)(x)), np.tanh(x) + 2)
    assert np.allclose(actkit.kernel(lambda x: np.tanh(x) + 3)(x), np.tanh(x) + 3)
    assert gc.isenabled()
"""

AT_EVERY_LINE = """
    watched, seen = re.compile(sys.argv[1]).search, set()

    def interrupt(frame, event, _):
        # Python handles no signal at a bare `try:`, nor on the way out of a `with`, which is its line's second visit.
        is_line = event == "line" and frame.f_code.co_code[frame.f_lasti] != dis.opmap["NOP"]
        if is_line and (place := (frame.f_code.co_filename, frame.f_lineno)) not in seen:
            seen.add(place)
            signal.raise_signal(signal.SIGINT)
        return interrupt

    def at_every_line(call):
        '''Repeat the call, each time interrupted at the first line that has not been, until there is none.'''
        while True:
            before = len(seen)
            sys.settrace(lambda frame, *_: interrupt if watched(frame.f_code.co_filename) else None)
            try:
                result = call()
            except KeyboardInterrupt:
                continue
            finally:
                sys.settrace(None)
            assert len(seen) == before, "an interrupt was lost"
            return result

    signal.signal(signal.SIGINT, signal.default_int_handler)
    actkit.set_num_threads(2)
    large = np.linspace(-4, 4, 1 << 21, dtype=np.float32)
    assert np.array_equal(at_every_line(lambda: actkit.relu(x)), np.maximum(x, 0))
    assert np.allclose(at_every_line(lambda: actkit.exp(large)), np.exp(large))
    assert "assembly" in at_every_line(lambda: actkit.relu.explain(x))
    assert at_every_line(lambda: (actkit.kernel(lambda x: x * 3)(x), gc.collect()))[0][0] == -12  # frees its code
    check_usable()
    files = {os.path.basename(file) for file, _ in seen}
    assert {"jit.py", "shield.py", "pool.py"} <= files and not any("binding" in file for file, _ in seen), files
"""


@pytest.fixture
def run(tmp_path):
    limit = 1800 if EVERY else 120
    return lambda source, *args: run_python(
        tmp_path, PRELUDE + textwrap.dedent(source), *args, limit=limit, ACTKIT_CACHE="off"
    )


def test_at_every_line_of_the_calling_thread(run):
    run(AT_EVERY_LINE, WATCHED)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")
@pytest.mark.parametrize("then", ["check_usable()", "fork()", "pass"])
def test_the_caller_returns_while_llvm_is_still_at_work(run, then):
    output = run(f"""
        import warnings
        import llvmlite.binding as llvm

        actkit.relu(x)
        emit, has_returned = llvm.TargetMachine.emit_object, threading.Event()

        def slow_emit(self, module):
            llvm.TargetMachine.emit_object = emit
            while not has_returned.is_set():  # until the caller is waiting, a signal may not wake it
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                has_returned.wait(0.5)
            time.sleep(0.1)
            print("emitted", flush=True)
            return emit(self, module)

        def fork():
            warnings.simplefilter("ignore", DeprecationWarning)
            if os.fork() == 0:
                check_usable(), os._exit(0)
            assert os.wait()[1] == 0

        llvm.TargetMachine.emit_object = slow_emit
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            actkit.exp(x)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
            has_returned.set()
        {then}
    """)
    assert output.split() == ["interrupted", "emitted"]
