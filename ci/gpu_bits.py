"""Every element-wise built-in, in every float type, gives on the GPU the bits that it gives on the CPU.

The exceptions are a NaN's payload, a zero's sign, and what the flushing of subnormals explains. A 16-bit
result may also be the neighbour of the CPU's, since the GPU computes it with approximate instructions. And
AVX-512 has a method of its own for `erf` in float32.
"""

import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from reference import samples
from reference.catalog import BY_NAME
from tests.arrays import FLOATS
from tests.backends import cuda
from tests.machines import FLUSH_FLOOR, cpu_has_fma

REHEARSED = ("gelu", "swiglu")


def operands(function, dtype, count):
    ordinary = [samples.uniform(dtype, count, function.domain, seed) for seed in range(function.arity)]
    if function.gate:  # a huge second operand would magnify a flushed gate
        return ordinary
    anything = [samples.whole_range(dtype, count, seed) for seed in range(function.arity)]
    if dtype.itemsize == 2 and function.arity == 1:
        anything = [samples.every_half(dtype)]
    return [np.concatenate([samples.extremes(dtype), *pair]) for pair in zip(ordinary, anything)]


@np.errstate(all="ignore")
def difference(cupy, function, dtype, count):
    """A line on the results that differ, or None."""
    inputs = operands(function, dtype, count)
    results = (
        function.kernel(*inputs, **function.keywords),
        function.kernel(*map(cupy.asarray, inputs), **function.keywords).get(),
    )
    on_cpu, on_gpu = (result.astype(np.float64) for result in results)
    same = (on_cpu == on_gpu) | (np.isnan(on_cpu) & np.isnan(on_gpu))
    if results[0].itemsize == 2:
        same |= abs(np.subtract(*(result.view(np.uint16) for result in results), dtype=np.int32)) == 1
    if function.name == "erf" and dtype == np.float32:
        same |= abs(on_cpu - on_gpu) <= function.bound.ulp * abs(np.spacing(results[0]))
    if dtype == np.float64:  # the CPU takes other steps around subnormals, which are slow there
        same |= np.maximum(abs(on_cpu), abs(on_gpu)) < 2 * np.finfo(np.float64).smallest_normal
    else:
        same |= np.abs(on_cpu - on_gpu) < FLUSH_FLOOR
        for size in (np.abs(x.astype(np.float64)) for x in inputs):
            same |= (size > 0) & (size < np.finfo(np.float32).smallest_normal)
    if same.all():
        return None
    at = np.argmin(same)
    return (
        f"{function.name} in {dtype}: {np.sum(~same)} of {same.size} differ; at {[float(x[at]) for x in inputs]} "
        f"the CPU gives {on_cpu[at]} and the GPU {on_gpu[at]}"
    )


def differences(names, count, dtype):
    """How many functions differ or fail. Each is printed at once, in case the run is stopped."""
    cupy, faults = cuda.load(), 0
    for name in names:
        try:
            line = difference(cupy, BY_NAME[name], np.dtype(dtype), count)
        except Exception:
            line = f"{name} in {dtype}: {traceback.format_exc()}"
        if line:
            print(line, flush=True)
            faults += 1
    return faults


def main():
    if not cpu_has_fma():
        print("bits: not compared, as this CPU has no FMA and so rounds differently")
        return
    names, count = (REHEARSED, 1 << 12) if "--rehearse" in sys.argv else (tuple(BY_NAME), 1 << 20)
    with ProcessPoolExecutor(len(FLOATS), multiprocessing.get_context("spawn")) as pool:  # most of it is compiling
        faults = sum(pool.map(partial(differences, names, count), FLOATS))
    print(f"\nbits: {faults} of {len(names) * len(FLOATS)} cases differ between CPU and GPU")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
