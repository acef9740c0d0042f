"""Figures that are not a race: start-up time and peak memory."""

import ctypes
import functools
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

import actkit
from benchmarks import data
from benchmarks.workloads import WORKLOADS
from reference.catalog import BY_NAME

IMPORT = "import time, numpy; start = time.perf_counter(); import actkit; print(time.perf_counter() - start)"
FIRST_CALL = """
import time, numpy, actkit
{bfloat16}
actkit.subtract(numpy.ones(8, "float16"), numpy.ones(8))  # loads LLVM, and compiles a loop that is not the one timed
x = numpy.ones({size}, "{dtype}")
start = time.perf_counter()
actkit.{name}(*[x] * {arity}, **{keywords})
print(time.perf_counter() - start)
"""


def seconds_in_fresh_process(program):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
    return float(
        subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[1], env=environment)
    )


def startup(case):
    if case.name == "import":
        seconds = statistics.median(seconds_in_fresh_process(IMPORT) for _ in range(5))
    else:
        function = BY_NAME[case.name]
        program = FIRST_CALL.format(
            bfloat16="import ml_dtypes" if case.dtype == "bfloat16" else "",
            name=function.public_name or function.name,
            arity=function.arity,
            keywords=function.keywords,
            size=case.size,
            dtype=case.dtype,
        )
        seconds = seconds_in_fresh_process(program)
    return {"value": round(seconds * 1e3, 1), "unit": "ms"}


def memory(case):
    """A function runs in place. Compiling counts; loading LLVM does not."""
    if not Path("/proc/self/clear_refs").exists():
        return {"skipped": {"all": "peak memory is read from Linux's /proc"}}
    if case.name in WORKLOADS:
        call = WORKLOADS[case.name].build().enter_actkit().call
    else:
        function = BY_NAME[case.name]
        x = data.uniform(case.size, *function.domain, data.dtype_named(case.dtype))
        call = functools.partial(function.kernel, *[x] * function.arity, inplace=True, **function.keywords)
    actkit.negative(np.ones(8))
    return {"value": round(peak_beyond_result(call) / 1e6, 1), "unit": "MB"}


def peak_beyond_result(call):
    """Bytes by which the peak rises, less a newly allocated result and the pages of mapped files."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)  # or memory that was freed earlier could hide a temporary
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident()
    result = call()
    rise = {key: value - before[key] for key, value in resident().items()}
    given = any(result is argument for argument in (*call.args, *call.keywords.values()))
    return max(0, rise["VmHWM"] - rise["RssFile"] - rise["RssShmem"] - (0 if given else result.nbytes))


def resident():
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {key: int(fields[key].split()[0]) * 1024 for key in ("VmHWM", "RssFile", "RssShmem")}
