"""How the first call of a long chain grows with its length, and how soon Ctrl-C ends it.

Each call has a fresh process with the code cache off. LLVM and the code that all kernels share are loaded beforehand,
since their fixed cost would flatter a ratio.
"""

import os
import signal
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import actkit
from benchmarks.timing import Unsupported

ROUNDS = 3
# The short chain's number of steps, and a step. The long chain has ten times as many.
STEPS = {
    "mean": (50, lambda y, x, at: y - y.mean(-1, keepdims=True) + x),
    "layer_norm": (6, lambda y, x, at: actkit.layer_norm(y)),
    "remainder": (60, lambda y, x, at: (y + x) % (1_000_003 + at)),
    "both_axes": (200, lambda y, x, at: y - y.mean(at % 2, keepdims=True) + x),
    "arithmetic": (499, lambda y, x, at: y * 0.5 + x),
    "tanh": (499, lambda y, x, at: np.tanh(y) + x),
    "relu_gradient": (200, lambda y, x, at: actkit.relu(y) + x),
    "softmax_gradient": (20, lambda y, x, at: actkit.softmax(y) + x),
}
CASES = [f"{figure}/{name}" for figure in ("time", "memory", "interrupt") for name in STEPS]


def chain(step, count):
    def formula(x):
        y = x
        for at in range(count):
            y = step(y, x, at)
        return y

    return formula


def first_call(name, count):
    """Prints a line as the call begins, and then its seconds and its peak memory."""
    from benchmarks.footprint import peak_beyond_result

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background would ignore it
    x = np.arange(64_000, dtype="int64" if name == "remainder" else "float32").reshape(64, -1)
    actkit.set_num_threads(1)
    actkit.vjp(actkit.rms_norm)(*[np.ones((8, 100))] * 2)
    kernel = actkit.kernel(chain(STEPS[name][1], count))
    call = partial(actkit.vjp(kernel), x, x) if name.endswith("gradient") else partial(kernel, x)
    print(flush=True)
    start = time.perf_counter()
    try:
        peak = peak_beyond_result(call)
    except KeyboardInterrupt:
        return
    print(time.perf_counter() - start, peak)


def run(name, count, interrupt_after=None):
    """The figures that `first_call` prints; or the seconds from Ctrl-C until the process has ended."""
    command = [sys.executable, "-c", f"from benchmarks.compiling import first_call; first_call({name!r}, {count})"]
    place = {"cwd": Path(__file__).parents[1], "env": os.environ | {"ACTKIT_CACHE": "off"}}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **place) as process:
        process.stdout.readline()
        if interrupt_after:
            time.sleep(interrupt_after)
            process.send_signal(signal.SIGINT)
        start, printed = time.perf_counter(), process.stdout.read().split()
    if process.returncode or bool(printed) == bool(interrupt_after):
        raise RuntimeError(f"the chain {name} failed, or ended before it was interrupted")
    return time.perf_counter() - start if interrupt_after else dict(zip(("time", "memory"), map(float, printed)))


def growth(case):
    if not Path("/proc/self/clear_refs").exists():
        raise Unsupported("peak memory is read from Linux's /proc")
    figure, name = case.name.split("/")
    short, long = STEPS[name][0], 10 * STEPS[name][0]
    if figure == "interrupt":
        whole = run(name, long)["time"]
        return {"value": round(max(run(name, long, share * whole) for share in (0.1, 0.3, 0.5, 0.75)), 2), "unit": "s"}
    ratios = [run(name, long)[figure] / run(name, short)[figure] for _ in range(ROUNDS if figure == "time" else 1)]
    return {"value": round(statistics.median(ratios), 1), "unit": "×"}
