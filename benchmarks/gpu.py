"""Time actkit on the GPU with events, beside plain CuPy, cupy.fuse, torch, torch.compile and a device copy.

Every contestant makes a new result from its own memory pool, and its result is checked before it is timed.
`ci/gpu` runs this. Its arguments, other than --rehearse, select cases as `gpu_cases.select` does.
"""

import importlib.util
import itertools
import math
import os
import statistics
import sys
import time
import timeit
import traceback
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

import actkit
from benchmarks import gpu_cases
from benchmarks.expressions import as_function
from tests import cuda

REHEARSAL = "--rehearse" in sys.argv
REHEARSED = (
    "sigmoid/float32",
    "bias_gelu/float32",
    "image_chw/float16",
    "transpose/bfloat16",
    "moments/10/float32",
    "isnan/float16",
)
BLOCK = 1 << 14  # elements; the arrays repeat a block of about this many
ELEMENTS = 2 * BLOCK if REHEARSAL else 1 << 28
ROUNDS, CALLS = (2, 1) if REHEARSAL else (5, 4)
SECONDS = float(os.environ.get("ACTKIT_GPU_SECONDS", "inf"))  # `ci/gpu` sets what is left of its time
SECONDS_FOR_A_CASE = 1.5  # without the two peers that compile, which take part only while all cases still have this

# These also race plain CuPy and cupy.fuse, in float32, as the chains and two row functions do.
CORE = ("relu", "sigmoid", "exp", "sqrt", "tanh", "hardswish", "gelu", "silu", "softplus", "mish", "elu", "log1p")
PEERS = ("cupy", "cupy.fuse", "torch", "torch.compile")
COMPILERS = ("cupy.fuse", "torch.compile")

cupy = cuda.load()


@dataclass
class Result:
    case: gpu_cases.Case
    seconds: dict  # by contestant
    share_of_copy: float

    def lead(self, peer):
        return self.seconds[peer] / self.seconds["actkit"]


def peers_of(case):
    if not case.formula or case.dtype != "float32" or (case.kind == "function" and case.function not in CORE):
        return ("torch", "torch.compile")
    return tuple(peer for peer in PEERS if peer != "cupy.fuse" or case.kind != "rows")


def load_torch():
    if importlib.util.find_spec("torch"):
        import torch

        if REHEARSAL or torch.cuda.is_available():
            return torch
    print("torch is left out: it is not installed with CUDA")
    return None


def to_cupy(block, repeats):
    return cupy.tile(cupy.asarray(block.view(f"u{block.itemsize}")), repeats).view(block.dtype)


def to_torch(torch, block, repeats):
    bits = torch.from_numpy(block.view(f"i{block.itemsize}")).to("cpu" if REHEARSAL else "cuda")
    return bits.repeat(repeats).view(getattr(torch, block.dtype.name))


def contestants(case, blocks, torch, peers):
    """Each is a call without arguments. Both libraries use the default stream, so CuPy's events time them all."""
    from cupyx.scipy.special import erf

    shapes, variables = (each.shape(ELEMENTS) for each in case.inputs), "xyz"[: len(blocks)]
    repeats = [[max(1, n // part) for n, part in zip(shape, block.shape)] for shape, block in zip(shapes, blocks)]
    arrays = [*map(to_cupy, blocks, repeats)]
    calls = {"actkit": partial(case.call, *arrays)}
    if "cupy" in peers:
        plain = as_function(case.formula, variables, vars(cupy) | {"erf": erf, "single": lambda x: x.astype("float32")})
        calls |= {"cupy": partial(plain, *arrays), "cupy.fuse": partial(cupy.fuse(kernel_name="fused")(plain), *arrays)}
    if torch:
        functional, tensors = torch.nn.functional, [*map(partial(to_torch, torch), blocks, repeats)]
        extra = {"log_sigmoid": functional.logsigmoid, "single": lambda x: x}  # torch's own promotion gives float32
        for name in ("mean", "std"):
            extra[f"imagenet_{name}"] = torch.tensor(gpu_cases.IMAGENET[name], device=tensors[0].device)
        eager = as_function(case.in_torch or case.formula, variables, vars(torch) | vars(functional) | extra)
        calls["torch"] = partial(eager, *tensors)
        if "torch.compile" in peers:
            compiled = torch.compile(eager, dynamic=False, backend="eager" if REHEARSAL else "inductor")
            calls["torch.compile"] = partial(compiled, *tensors)
    return {name: calls[name] for name in ("actkit", *peers) if name in calls}, sum(array.nbytes for array in arrays)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check(results, on_cpu):
    """Loosely, on the last block: a peer may round after every step. The tests check actkit's bounds."""
    for result, true in zip(as_tuple(results), as_tuple(on_cpu), strict=True):
        last = result[tuple(slice(-length, None) for length in true.shape)]
        last = last.get() if isinstance(last, cupy.ndarray) else last.float().cpu().numpy()
        wide = true.astype(np.float64)
        if true.dtype.kind in "bi":
            relative, absolute = 0, int(true.dtype.kind == "i")  # a tie may round to the other integer
        else:
            relative = max(1e-5, 8 * float(ml_dtypes.finfo(true.dtype).eps))
            absolute = relative * min(1, np.nanmax(abs(wide)))
        close = np.isclose(last.astype(np.float64), wide, relative, absolute, equal_nan=True)
        if not close.all():
            raise AssertionError(f"{np.sum(~close)} of {close.size} results are wrong")


def median_seconds(calls):
    """The contestants take turns. The untimed first call keeps the GPU busy while the host queues the timed ones."""
    times = {name: [] for name in calls}
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    for _ in range(ROUNDS):
        for name, call in calls.items():
            call()
            start.record()
            for _ in range(CALLS):
                call()
            end.record()
            end.synchronize()
            times[name].append(cupy.cuda.get_elapsed_time(start, end) / 1e3 / CALLS)
    return {name: statistics.median(values) for name, values in times.items()}


def copy_bandwidth():
    size = 4 * ELEMENTS
    source, target = cupy.zeros(size, np.uint8), cupy.empty(size, np.uint8)
    return 2 * size / median_seconds({"copy": partial(target.data.copy_from_device_async, source.data, size)})["copy"]


def race(case, torch, bandwidth, compiling):
    blocks, peers = case.arrays(BLOCK), [peer for peer in peers_of(case) if compiling or peer not in COMPILERS]
    on_cpu, (calls, traffic) = case.call(*blocks), contestants(case, blocks, torch, peers)
    for name, call in list(calls.items()):
        try:
            results = call()
            check(results, on_cpu)
        except Exception as error:
            if name == "actkit":
                raise
            print(f"  {name} is left out of {case.name}: {type(error).__name__}: {str(error).strip()[:200]}")
            del calls[name]
        else:
            traffic += sum(each.nbytes for each in as_tuple(results)) * (name == "actkit")
    seconds = median_seconds(calls)
    result = Result(case, seconds, traffic / seconds["actkit"] / bandwidth)
    leads = (f"{result.lead(peer):.2f}" if peer in seconds else "" for peer in PEERS)
    print_row(case.name, f"{seconds['actkit'] * 1e3:.3f}", f"{result.share_of_copy:.0%}", *leads)
    return result


def print_row(name, *cells):
    print(f"{name:<30}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def host_time_ratios():
    """A CuPy ufunc's host time over actkit's, for each way of calling."""
    x, out = cupy.zeros(16, np.float32), cupy.empty(16, np.float32)
    changing = itertools.cycle([cupy.zeros((rows, 64), np.float32) for rows in range(2, 202)])
    calls = {
        "with out": (actkit.exp, lambda function: function(x, out=out)),
        "changing shapes": (actkit.exp, lambda function: function(next(changing))),
        "softmax, changing shapes": (actkit.softmax, lambda function: function(next(changing))),
    }
    ratios = {}
    for name, (kernel, call) in calls.items():
        best = {kernel: math.inf, cupy.exp: math.inf}
        for _, function in itertools.product(range(1 if REHEARSAL else 20), best):
            cupy.cuda.Device().synchronize()  # a full queue would make the host wait
            best[function] = min(best[function], timeit.timeit(partial(call, function), number=200) / 200)
        print(f"host time, {name}: actkit {best[kernel] * 1e6:.1f} µs, a CuPy ufunc {best[cupy.exp] * 1e6:.1f} µs")
        ratios[name] = best[cupy.exp] / best[kernel]
    return ratios


def print_target(text, least, measured):
    if not measured:
        print(f"  not measured  {text}")
        return
    worst, missed = min(measured, key=measured.get), [name for name, value in measured.items() if value < least]
    print(f"  {'MISSED' if missed else 'met':<12}  {text}, at least {least}: worst {measured[worst]:.2f} ({worst})")
    if len(missed) > 1:
        print(f"{'':16}missed by {', '.join(missed)}")


def print_targets(results, host_ratios):
    def leads(peer, kind=None):
        raced = (each for each in results if peer in each.seconds and kind in (None, each.case.kind))
        return {each.case.name: each.lead(peer) for each in raced}

    print("\nTargets, for an H100:" + " (a rehearsal's figures mean nothing)" * REHEARSAL)
    print_target("share of a copy's bandwidth", 0.9, {each.case.name: each.share_of_copy for each in results})
    for peer in ("torch", "torch.compile"):
        print_target(f"speed over {peer}'s, in {len(leads(peer))} of {len(results)} cases", 1, leads(peer))
    print_target("chains' speed over plain CuPy's", 2, leads("cupy", "chain"))
    print_target("a CuPy ufunc's host time over actkit's", 0.5, host_ratios)


def main():
    words = [word for word in sys.argv[1:] if word != "--rehearse"]
    cases = [gpu_cases.BY_NAME[name] for name in REHEARSED] if REHEARSAL and not words else gpu_cases.select(words)
    cases.sort(key=lambda case: (case.kind == "function", "cupy" not in peers_of(case)))  # the likeliest misses first
    start, torch, bandwidth, results = time.monotonic(), load_torch(), copy_bandwidth(), []
    device = "host memory" if REHEARSAL else cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"\n{device}, CuPy {cupy.__version__}, about {ELEMENTS:,} elements")
    host_ratios = host_time_ratios()
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s. Under each peer is its time over actkit's.\n")
    print_row("", "actkit, ms", "of a copy", *PEERS)
    failed = False
    for done, case in enumerate(cases):
        if (left := SECONDS - (time.monotonic() - start)) < 10 * SECONDS_FOR_A_CASE:
            print(f"Out of time: {len(cases) - done} cases are left, from {case.name} on. Choose them with --cases.")
            break
        try:
            results.append(race(case, torch, bandwidth, left > (len(cases) - done + 20) * SECONDS_FOR_A_CASE))
        except Exception:
            failed = True
            print(f"FAILED {case.name}\n{traceback.format_exc()}", flush=True)
        cupy.get_default_memory_pool().free_all_blocks()
        if torch:
            torch.cuda.empty_cache()
    print_targets(results, host_ratios)
    sys.exit(failed)


if __name__ == "__main__":
    main()
