"""Figures that are not a race: start-up time, loops compiled, peak memory, and the memory that a kernel keeps."""

import ctypes
import functools
import importlib.util
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

import actkit
from benchmarks import compiling, data, fused, starting
from benchmarks.timing import Unsupported
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.base import parts
from reference.catalog import BY_NAME

IMPORT = "import time, numpy; start = time.perf_counter(); import actkit; print(time.perf_counter() - start)"
FIRST_CALL = """
import time, numpy, actkit{bfloat16}
actkit.subtract(numpy.ones(8, "float16"), numpy.ones(8))  # loads LLVM, and compiles a loop that is not the one timed
x = numpy.ones({size}, "{dtype}")
start = time.perf_counter()
actkit.{name}(*[x] * {arity}, **{keywords})
print(time.perf_counter() - start)
"""
FIRST_FUSED_CALL = """
import gc, time, warnings, numpy, actkit
from reference.existing import EXISTING
warnings.simplefilter("ignore")
function, (args, keywords) = EXISTING["{name}"].load(), EXISTING["{name}"].new_arguments()
actkit.fuse(numpy.ma.is_mask)(numpy.ones(1 << 16))  # loads the hooks
actkit.subtract(numpy.ones(1 << 20, "float16"), numpy.ones(1))  # loads LLVM, and compiles the shared code
function(*args, **keywords)  # for the library's own imports and caches
gc.collect()  # those imports have made a full collection due, which would fall into the call
start = time.perf_counter()
account = actkit.fuse(function).explain(*args, **keywords)
print((time.perf_counter() - start) / account.count("\\npass "))
"""
# It prints how many loops were compiled for a captured number that is new at every call.
CHANGING_NUMBER = """
import numpy, actkit
from actkit.backends.cpu.codegen import tile
source, loops = tile.Loop.source, []
tile.Loop.source = lambda *args: loops.append(None) or source(*args)
x, kernel = numpy.ones(1000, "float32"), actkit.kernel(lambda x: x * {factor} + 1)
for gain in numpy.linspace(0.5, 2, 201).tolist():
    assert numpy.allclose(kernel(x), {factor} + 1)
print(len(loops))
"""
FACTORS = {"captured_number/read": "gain", "captured_number/derived": "(1 - gain / 4)"}
LIVE_KERNELS = """
import gc, mmap, pathlib, numpy, actkit
x, kernels = numpy.ones(1000, "float32"), []

def resident_after(count):
    for _ in range(count):
        c = len(kernels) + 2.5
        kernels.append(actkit.kernel(eval(f"lambda x: x * {{c}} + 1")))  # a function of its own, with c as a literal
        assert (kernels[-1](x) == c + 1).all()
    gc.collect()
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

before = resident_after({warm_up})  # loads LLVM, and grows the heap to what one compilation needs
print((resident_after({count}) - before) / {count})
"""


def figure_from_fresh_process(program):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "ACTKIT_CACHE": "off"}  # as when newly installed
    return float(
        subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[1], env=environment)
    )


def startup(case):
    if case.name == "import":
        seconds = statistics.median(figure_from_fresh_process(IMPORT) for _ in range(5))
    else:
        function = BY_NAME[case.name]
        bfloat16 = ", ml_dtypes" if case.dtype == "bfloat16" else ""
        call = {"name": function.public_name or function.name, "arity": function.arity, "keywords": function.keywords}
        seconds = figure_from_fresh_process(
            FIRST_CALL.format(size=case.size, dtype=case.dtype, bfloat16=bfloat16, **call)
        )
    return {"value": round(seconds * 1e3, 1), "unit": "ms"}


fresh, growth = starting.time_ratio, compiling.growth


def first(case):
    """Reading and compiling the function's source counts too."""
    if not importlib.util.find_spec(library := case.name.partition("/")[0]):
        raise Unsupported(f"{library} is not installed")
    return {"value": round(figure_from_fresh_process(FIRST_FUSED_CALL.format(name=case.name)) * 1e3, 1), "unit": "ms"}


def compiles(case):
    program = CHANGING_NUMBER.format(factor=FACTORS[case.name])
    return {"value": round(figure_from_fresh_process(program)), "unit": "loops"}


def memory(case):
    """A function runs in place. Compiling counts; loading LLVM does not."""
    if not Path("/proc/self/clear_refs").exists():
        raise Unsupported("peak memory is read from Linux's /proc")
    if case.name == "fused_chain":
        pixels = data.uniform((1 << 24, 3), 0, 256, np.uint8)
        call = functools.partial(actkit.fuse(fused.chain), pixels, np.float32([0.4] * 3))
    elif case.name in WORKLOADS:
        call = WORKLOADS[case.name].build().enter_actkit().call
    else:
        function = BY_NAME[case.name]
        x = data.uniform(case.size, *function.domain, np.dtype(case.dtype))
        call = functools.partial(function.kernel, *[x] * function.arity, inplace=True, **function.keywords)
    actkit.negative(np.ones(8))
    return {"value": round(peak_beyond_result(call) / 1e6, 1), "unit": "MB"}


def kernels(case, warm_up=20, count=200):
    """Kernels that have each been called once and are all still held."""
    if not Path("/proc/self/statm").exists():
        raise Unsupported("resident memory is read from Linux's /proc")
    each = figure_from_fresh_process(LIVE_KERNELS.format(warm_up=warm_up, count=count))
    return {"value": round(each / 1e3, 1), "unit": "KB"}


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
    allocated = 0 if given else sum(part.nbytes for part in parts(result))
    return max(0, rise["VmHWM"] - rise["RssFile"] - rise["RssShmem"] - allocated)


def resident():
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {key: int(fields[key].split()[0]) * 1024 for key in ("VmHWM", "RssFile", "RssShmem")}
