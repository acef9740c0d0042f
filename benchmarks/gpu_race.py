"""Build the contestants of one GPU case, check their results, and time them in turns.

Every contestant makes a new result from its own memory pool. "actkit" runs on CuPy arrays, and "tensors" is actkit on
torch's.
"""

import importlib.util
import statistics
import sys
import time
from functools import cache, partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from benchmarks import gpu_cases
from benchmarks.peers.expressions import as_function
from tests.backends import cuda

REHEARSAL = "--rehearse" in sys.argv
BLOCK = 1 << 14  # elements; a large array repeats a block of about this many
ELEMENTS = 2 * BLOCK if REHEARSAL else 1 << 27
ROUNDS, CALLS = (2, 1) if REHEARSAL else (7, 8)

OURS = ("actkit", "tensors")
PEERS = ("cupy", "cupy.fuse", "torch", "torch.compile")
# These also race plain CuPy and cupy.fuse, in float32, as the chains and two row functions do.
CORE = ("relu", "sigmoid", "exp", "sqrt", "tanh", "hardswish", "gelu", "silu", "softplus", "mish", "elu", "log1p")

cupy = cuda.load()


class Time(NamedTuple):
    """Of one call, in seconds. The host queues work while the device runs, so a loop of calls takes the greater."""

    device: float
    host: float


@cache
def load_torch():
    """None unless it is installed with CUDA."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    return torch if REHEARSAL or torch.cuda.is_available() else None


def names_in(case):
    if case.kind == "fuse":
        return "actkit", "cupy"
    if case.kind == "training":
        return "tensors", "torch", "torch.compile"
    if case.kind == "resize":  # it has no kernel for CUDA tensors
        return "actkit", "torch", "torch.compile"
    if not case.formula or case.dtype != "float32" or (case.kind == "function" and case.function not in CORE):
        return *OURS, "torch", "torch.compile"
    return *OURS, *(peer for peer in PEERS if peer != "cupy.fuse" or case.kind != "rows")


def repeated(block, shape):
    repeats = [max(1, length // part) for length, part in zip(shape, block.shape)]
    return cupy.tile(cupy.asarray(block.view(f"i{block.itemsize}")), repeats).view(block.dtype)


def as_tensor(torch, array):
    """On the array's own memory, so that all contestants read the same."""
    bits = array.view(f"i{array.itemsize}")
    return (torch.from_numpy(bits.get()) if REHEARSAL else torch.from_dlpack(bits)).view(
        getattr(torch, array.dtype.name)
    )


def training(torch, function, tensors):
    """A forward and a backward pass, which gives the gradients. The first input serves as the cotangent too."""
    inputs = [tensor.detach().requires_grad_() for tensor in tensors]
    return lambda: torch.autograd.grad(function(*inputs), inputs, tensors[0])


def on_arrays(case, arrays):
    from cupyx.scipy.special import erf

    if case.kind == "fuse":
        return {"actkit": partial(case.call, *arrays), "cupy": partial(case.call.__wrapped__, *arrays)}
    functions = {"actkit": case.call}
    if case.formula:
        names = vars(cupy) | {"erf": erf, "single": lambda x: x.astype("float32")}
        plain = as_function(case.formula, "xyz"[: len(arrays)], names)
        functions |= {"cupy": plain, "cupy.fuse": cupy.fuse(kernel_name="fused")(plain)}
    return {name: partial(function, *arrays) for name, function in functions.items()}


def on_tensors(torch, case, arrays):
    functional, tensors = torch.nn.functional, [as_tensor(torch, array) for array in arrays]
    extra = {"log_sigmoid": functional.logsigmoid, "single": lambda x: x}  # torch's own promotion gives float32
    for name in ("mean", "std"):
        extra[f"imagenet_{name}"] = torch.tensor(gpu_cases.IMAGENET[name], device=tensors[0].device)
    eager = as_function(case.in_torch or case.formula, "xyz"[: len(arrays)], vars(torch) | vars(functional) | extra)
    torch.compiler.reset()  # or after eight cases it would reach its limit on compiling again, and run them eagerly
    compiled = torch.compile(eager, dynamic=False, backend="eager" if REHEARSAL else "inductor")
    functions = {"tensors": case.call, "torch": eager, "torch.compile": compiled}
    if case.kind == "training":
        return {name: training(torch, function, tensors) for name, function in functions.items()}
    return {name: partial(function, *tensors) for name, function in functions.items()}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def as_numpy(result):
    if isinstance(result, cupy.ndarray):
        return result.get()
    return (result.float() if result.is_floating_point() else result).cpu().numpy()


def on_the_cpu(case, blocks):
    if case.kind != "training":
        return [*map(np.asarray, as_tuple(case.call(*blocks)))]
    torch = load_torch()
    return [*map(as_numpy, training(torch, case.call, [*map(torch.from_numpy, blocks)])())]


def check(case, results, on_cpu):
    """Loosely, on the last elements: a peer may round after every step. The tests check actkit's bounds."""
    for result, true in zip(as_tuple(results), on_cpu, strict=True):
        last = as_numpy(result[(..., *(slice(-length, None) for length in true.shape))])
        last, wide = (each.ravel()[-4 * BLOCK :].astype(np.float64) for each in (last, true))
        if true.dtype.kind in "bi":
            relative, absolute = 0, int(true.dtype == np.int8)  # a tie may be quantised to the other integer
        else:
            relative, largest = max(1e-5, 8 * float(ml_dtypes.finfo(true.dtype).eps)), np.nanmax(abs(wide))
            # The terms of a long sum cancel, so its error is measured against the largest result.
            absolute = relative * (largest if case.kind in ("axes", "training") else min(1, largest))
            # torch resizes in floats, where Pillow rounds to a level after each pass.
            absolute += {"fast": 2e-5, "resize": 1.5 / 255 / min(gpu_cases.IMAGENET["std"])}.get(case.kind, 0)
        close = np.isclose(last, wide, relative, absolute, equal_nan=True)
        if not close.all():
            raise AssertionError(f"{np.sum(~close)} of {close.size} results are wrong")


def contestants(case):
    """Calls without arguments, each compiled and checked; and the bytes that the case must read and write."""
    torch, names, blocks = load_torch(), names_in(case), case.arrays(BLOCK)
    if not torch and "actkit" not in names:
        return {}, 0
    arrays = [repeated(block, each.shape(ELEMENTS)) for block, each in zip(blocks, case.inputs)]
    calls = on_arrays(case, arrays) | (on_tensors(torch, case, arrays) if torch and "torch" in names else {})
    calls, on_cpu, written = {name: calls[name] for name in names if name in calls}, on_the_cpu(case, blocks), 0
    for name, call in list(calls.items()):
        try:
            check(case, results := call(), on_cpu)
        except Exception as error:
            if name in OURS:
                raise
            print(f"  {name} is left out of {case.name}: {type(error).__name__}: {str(error).strip()[:200]}")
            del calls[name]
        else:
            written = written or sum(each.nbytes for each in as_tuple(results))
        results = None
        free_memory()
    return calls, written + sum(array.nbytes for array in arrays)


def free_memory():
    cupy.get_default_memory_pool().free_all_blocks()
    if torch := load_torch():
        torch.cuda.empty_cache()


def median_times(calls):
    """Both libraries use the default stream, so CuPy's events time them all."""
    times, ballast = {name: [] for name in calls}, cupy.empty(4 * ELEMENTS, np.uint8)
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    for _ in range(ROUNDS):
        for name, call in calls.items():
            # The device is kept busy until the host has queued all the calls, so neither waits for the other.
            for _ in range(1 if REHEARSAL else 12):
                ballast.data.memset_async(0, ballast.nbytes)
            call()
            call()
            start.record()
            began = time.perf_counter()
            for _ in range(CALLS):
                call()
            host = time.perf_counter() - began
            end.record()
            end.synchronize()
            times[name].append((cupy.cuda.get_elapsed_time(start, end) / 1e3 / CALLS, host / CALLS))
    return {name: Time(*map(statistics.median, zip(*pairs))) for name, pairs in times.items()}


def copy_bandwidth():
    size = 4 * ELEMENTS
    source, target = cupy.zeros(size, np.uint8), cupy.empty(size, np.uint8)
    copy = partial(target.data.copy_from_device_async, source.data, size)
    return 2 * size / median_times({"copy": copy})["copy"].device
