"""Time the host's part of a call on the GPU, beside a CuPy ufunc's. It needs no GPU.

Without one, the driver's calls are made empty. They would add the same time to both sides, so the ratios are upper
bounds. `benchmarks.gpu` prints the same rows.
"""

import itertools
import os
import statistics
import timeit
from functools import partial

import numpy as np

import actkit
from actkit.fusion.lazy.metadata import LARGE_ON_GPU
from benchmarks import gpu_cases
from tests.backends import cuda

TARGETS = {"with out": 2, "changing shapes": 2, "softmax, changing shapes": 2, "a tensor": 3}  # the greatest ratios
CALLS = 50  # so few do not fill the device's queue, which would make the host wait


def pairs_on_arrays(cupy):
    """For each way of calling, actkit's call and CuPy's."""
    x, out = cupy.empty(16, np.float32), cupy.empty(16, np.float32)
    changing = itertools.cycle([cupy.empty((rows, 64), np.float32) for rows in range(2, 202)])
    held, split, large = (cupy.empty(shape, np.float32) for shape in [(64, 4096), (8, 50257), LARGE_ON_GPU])
    fused = actkit.fuse(plain := gpu_cases.three_steps)
    return {
        "with out": (lambda: actkit.exp(x, out=out), lambda: cupy.exp(x, out=out)),
        "changing shapes": (lambda: actkit.exp(next(changing)), lambda: cupy.exp(next(changing))),
        "softmax, changing shapes": (lambda: actkit.softmax(next(changing)), lambda: cupy.exp(next(changing))),
        "softmax, in registers": (partial(actkit.softmax, held), partial(cupy.exp, held)),
        "softmax, split": (partial(actkit.softmax, split), partial(cupy.exp, split)),
        "fuse of three steps, not deferred": (partial(fused, x), partial(plain, x)),
        "fuse of three steps, deferred": (partial(fused, large), partial(plain, large)),
    }


def measure(cupy, name, pair, rounds):
    """Print the two calls' times, and give the median of their ratios."""
    times = []
    for _ in range(rounds + 1):  # the first compiles
        cupy.cuda.Device().synchronize()
        times.append([timeit.timeit(call, number=CALLS) / CALLS for call in pair])
    ours, theirs, ratio = map(statistics.median, zip(*[(a, b, a / b) for a, b in times[1:]]))
    print(f"host time, {name}: actkit {ours * 1e6:.1f} µs, CuPy {theirs * 1e6:.1f} µs, {ratio:.2f} times", flush=True)
    return ratio


def ratios(with_torch, rounds=100):
    """actkit's time over CuPy's, for each way of calling."""
    cupy = cuda.load()
    found = {name: measure(cupy, name, pair, rounds) for name, pair in pairs_on_arrays(cupy).items()}
    if with_torch:
        import torch

        with cuda.cuda_tensors() as device:
            tensor, array = torch.empty(16, device=device), cupy.empty(16, np.float32)
            found["a tensor"] = measure(
                cupy, "a tensor", (partial(actkit.exp, tensor), partial(cupy.exp, array)), rounds
            )
    return found


if __name__ == "__main__":
    os.environ.setdefault("ACTKIT_TEST_CUPY", "gpu" if cuda.has_gpu() else "empty")
    ratios(with_torch=True)
