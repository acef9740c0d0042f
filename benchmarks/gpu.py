"""Time actkit on the GPU with events, beside plain CuPy, cupy.fuse, torch, torch.compile and a device copy.

Every contestant makes a new result from its own memory pool, and its result is checked before it is timed.
`ci/gpu` runs this.
"""

import importlib.util
import math
import statistics
import sys
import time
import timeit
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import ml_dtypes
import numpy as np

import actkit
from benchmarks.expressions import as_function
from reference import samples
from reference.catalog import BY_NAME, FUNCTIONS
from reference.spellings import GELU, SPELLINGS
from tests import cuda

REHEARSAL = "--rehearse" in sys.argv
WIDTH = 3 << 10  # a row holds whole pixels
BLOCK_ROWS = 2 if REHEARSAL else 16  # the arrays repeat a block of this many rows
REPEATS = 2 if REHEARSAL else -(-(2**28) // (BLOCK_ROWS * WIDTH))
ROUNDS, CALLS = (2, 1) if REHEARSAL else (5, 4)
COMPILING_SECONDS = 110  # after this, the two peers that compile each case are left out

# These also race plain CuPy and the two compilers, in float32. Every function races torch in every type.
CORE = ("relu", "sigmoid", "exp", "sqrt", "tanh", "hardswish", "gelu", "silu", "softplus", "mish", "elu", "log1p")
COPY_TARGETS = {"float32": 0.9, "float16": 0.8, "bfloat16": 0.8}
PEERS = ("cupy", "cupy.fuse", "torch", "torch.compile")
COMPILERS = ("cupy.fuse", "torch.compile")

cupy = cuda.load()


@dataclass
class Case:
    kind: str  # "function", "chain" or "rows"
    name: str
    dtype: str
    kernel: Callable
    blocks: dict  # by variable; a 2-d one is repeated down its rows
    true: Callable
    formula: str
    torch_formula: str
    peers: tuple = PEERS
    seconds: dict = field(default_factory=dict)
    share_of_copy: float = 0.0

    def lead(self, peer):
        return self.seconds[peer] / self.seconds["actkit"]


def block(domain, dtype, seed=0):
    return samples.uniform(dtype, BLOCK_ROWS * WIDTH, domain, seed).reshape(BLOCK_ROWS, WIDTH)


def function_cases():
    for function in [BY_NAME["sigmoid"], BY_NAME["add"]] if REHEARSAL else FUNCTIONS:
        formula, in_torch = (text.format(**function.keywords) for text in SPELLINGS[function.name][:2])
        if function.name in ("softsign", "celu", "selu"):
            in_torch = f"{function.name}(x)"
        for dtype in COPY_TARGETS:
            blocks = {name: block(function.domain, dtype, seed) for seed, name in enumerate("xy"[: function.arity])}
            kernel = partial(function.kernel, **function.keywords)
            peers = PEERS if function.name in CORE and dtype == "float32" else ("torch",)
            texts = formula, in_torch or formula
            yield Case("function", function.name, dtype, kernel, blocks, function.reference, *texts, peers)


def chain_cases():
    from scipy.special import erf

    x, row = block((-4, 4), "float32"), samples.uniform("float32", WIDTH, (0.5, 1.5), 1)
    pixels, channels = block((0, 255), "uint8").reshape(-1, 3), {"mean": row[:3], "std": row[3:6]}
    chains = [
        ("bias_gelu", {"x": x, "b": row}, GELU.replace("x", "(x + b)"), "gelu(x + b)"),
        ("image", {"x": pixels, **channels}, "(single(x) / 255 - mean) / std", ""),
        ("ct_window", {"x": block((0, 2000), "int16")}, "(clip(single(x) - 1024, -160, 240) + 160) / 400", ""),
        ("splade", {"x": x, "mask": x[:, :1] > -3}, "log1p(maximum(x, 0)) * mask", "log1p(relu(x)) * mask"),
    ]
    for name, blocks, formula, in_torch in chains[:2] if REHEARSAL else chains:
        plain = as_function(formula, blocks, vars(np) | {"erf": erf, "single": lambda x: x})
        yield Case("chain", name, "float32", actkit.kernel(plain), blocks, plain, formula, in_torch or formula)


def row_cases():
    blocks = {"x": block((-4, 4), "float32")}
    for name, formula, in_torch in [
        ("softmax", "(e := exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)", "softmax(x, -1)"),
        ("rms_norm", "x / sqrt((x * x).mean(-1, keepdims=True) + 1e-6)", f"rms_norm(x, ({WIDTH},), eps=1e-6)"),
    ][: 1 if REHEARSAL else None]:
        true = as_function(formula, blocks, vars(np))
        yield Case("rows", name, "float32", getattr(actkit, name), blocks, true, formula, in_torch, ("cupy", "torch"))


def load_torch():
    if importlib.util.find_spec("torch"):
        import torch

        if REHEARSAL or torch.cuda.is_available():
            return torch
    print("torch is left out: it is not installed with CUDA")
    return None


def to_cupy(values):
    bits = cupy.asarray(values.view(f"u{values.itemsize}"))
    return (cupy.tile(bits, (REPEATS, 1)) if values.ndim == 2 else bits).view(values.dtype)


def to_torch(torch, values):
    bits = torch.from_numpy(values.view(f"i{values.itemsize}")).to("cpu" if REHEARSAL else "cuda")
    return (bits.repeat(REPEATS, 1) if values.ndim == 2 else bits).view(getattr(torch, values.dtype.name))


def contestants(case, torch, compiling):
    """Each is a call without arguments. Both libraries use the default stream, so CuPy's events time them all."""
    from cupyx.scipy.special import erf

    arrays = [to_cupy(values) for values in case.blocks.values()]
    plain = as_function(case.formula, case.blocks, vars(cupy) | {"erf": erf, "single": lambda x: x.astype("float32")})
    calls = {"actkit": partial(case.kernel, *arrays), "cupy": partial(plain, *arrays)}
    calls["cupy.fuse"] = partial(cupy.fuse(kernel_name="fused")(plain), *arrays)
    if torch:
        functional, tensors = torch.nn.functional, [to_torch(torch, values) for values in case.blocks.values()]
        extra = {"log_sigmoid": functional.logsigmoid, "single": lambda x: x}  # torch's own promotion gives float32
        eager = as_function(case.torch_formula, case.blocks, vars(torch) | vars(functional) | extra)
        calls["torch"] = partial(eager, *tensors)
        if "torch.compile" in case.peers:
            compiled = torch.compile(eager, dynamic=False, backend="eager" if REHEARSAL else "inductor")
            calls["torch.compile"] = partial(compiled, *tensors)
    wanted = ["actkit", *(peer for peer in case.peers if compiling or peer not in COMPILERS)]
    return {name: calls[name] for name in wanted if name in calls}, sum(array.nbytes for array in arrays)


def check(case, result):
    """Loosely, on the last block: a peer may round after every step. The tests check actkit's bounds."""
    true = case.true(*(values.astype(np.float64) for values in case.blocks.values()))
    last = result[-len(true) :]
    last = last.get() if isinstance(last, cupy.ndarray) else last.float().cpu().numpy()
    tolerance = max(1e-5, 8 * float(ml_dtypes.finfo(case.dtype).eps))
    close = np.isclose(last.astype(np.float64), true, tolerance, tolerance * (case.kind != "rows"), equal_nan=True)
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
    size = 4 * REPEATS * BLOCK_ROWS * WIDTH
    source, target = cupy.zeros(size, np.uint8), cupy.empty(size, np.uint8)
    return 2 * size / median_seconds({"copy": partial(target.data.copy_from_device_async, source.data, size)})["copy"]


def race(case, torch, bandwidth, compiling):
    calls, traffic = contestants(case, torch, compiling)
    for name, call in list(calls.items()):
        try:
            result = call()
            check(case, result)
        except Exception as error:
            if name == "actkit":
                raise
            print(f"  {name} is left out of {case.name}: {type(error).__name__}: {str(error).strip()[:200]}")
            del calls[name]
        else:
            traffic += result.nbytes * (name == "actkit")
    case.seconds = median_seconds(calls)
    case.share_of_copy = traffic / case.seconds["actkit"] / bandwidth
    leads = (f"{case.lead(peer):.2f}" if peer in case.seconds else "" for peer in PEERS)
    print_row(case.name, case.dtype, f"{case.seconds['actkit'] * 1e3:.3f}", f"{case.share_of_copy:.0%}", *leads)
    cupy.get_default_memory_pool().free_all_blocks()
    if torch:
        torch.cuda.empty_cache()


def print_row(name, *cells):
    print(f"{name:<16}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def host_time_ratio():
    x, out = cupy.zeros(16, np.float32), cupy.empty(16, np.float32)
    best = {actkit.exp: math.inf, cupy.exp: math.inf}
    for _ in range(20):
        for function in best:
            cupy.cuda.Device().synchronize()  # a full queue would make the host wait
            best[function] = min(best[function], timeit.timeit(lambda f=function: f(x, out=out), number=200) / 200)
    print(f"\nhost time for a call: actkit {best[actkit.exp] * 1e6:.1f} µs, a CuPy ufunc {best[cupy.exp] * 1e6:.1f} µs")
    return best[actkit.exp] / best[cupy.exp]


def print_target(text, least, measured):
    if not measured:
        print(f"  not measured  {text}")
        return
    worst, missed = min(measured, key=measured.get), [name for name, value in measured.items() if value < least]
    print(f"  {'MISSED' if missed else 'met':<12}  {text}, at least {least}: worst {measured[worst]:.2f} ({worst})")
    if len(missed) > 1:
        print(f"{'':16}missed by {', '.join(missed)}")


def print_targets(cases, host_ratio):
    print("\nTargets, for an H100:" + " (a rehearsal's figures mean nothing)" * REHEARSAL)
    functions = [case for case in cases if case.kind == "function"]
    for dtype, least in COPY_TARGETS.items():
        shares = {case.name: case.share_of_copy for case in functions if case.dtype == dtype}
        print_target(f"share of a copy's bandwidth in {dtype}", least, shares)
    over_torch = {f"{case.name} {case.dtype}": case.lead("torch") for case in functions if "torch" in case.seconds}
    print_target("functions' speed over torch's", 0.95, over_torch)
    over_cupy = {case.name: case.lead("cupy") for case in cases if case.kind == "chain" and "cupy" in case.seconds}
    print_target("chains' speed over plain CuPy's", 2, over_cupy)
    print_target("a CuPy ufunc's host time over actkit's", 0.5, {"exp": 1 / host_ratio})


def main():
    start, torch, bandwidth = time.monotonic(), load_torch(), copy_bandwidth()
    device = "host memory" if REHEARSAL else cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"\n{device}, CuPy {cupy.__version__}, {REPEATS * BLOCK_ROWS * WIDTH:,} elements")
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s. Under each peer is its time over actkit's.\n")
    print_row("", "type", "actkit, ms", "of a copy", *PEERS)
    cases = [*chain_cases(), *row_cases(), *function_cases()]
    cases.sort(key=lambda case: case.peers != PEERS)  # those with compiling peers first, while there is time
    for case in cases:
        try:
            race(case, torch, bandwidth, compiling=time.monotonic() - start < COMPILING_SECONDS)
        except Exception:
            print(f"FAILED {case.name} in {case.dtype}\n{traceback.format_exc()}", flush=True)
    print_targets([case for case in cases if case.seconds], host_time_ratio())
    sys.exit(not all(case.seconds for case in cases))


if __name__ == "__main__":
    main()
