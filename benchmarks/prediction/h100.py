"""An H100 SXM's peak rates and capacities, and the times that they allow."""

import numpy as np

from benchmarks.prediction import counts
from benchmarks.prediction.threads import WARP

MULTIPROCESSORS = 132
CLOCK = 1.75e9  # a second
BANDWIDTH = 3.0e12  # bytes a second, read and written, in a copy
L2_BYTES = 50 << 20

# For one multiprocessor: a warp's instructions in a clock, or L1's wavefronts; and what its resident blocks share.
RATES = {"issue": 4, "half-rate": 2, "eighth-rate": 0.5, "L1": 1}
MOST_BLOCKS, MOST_WARPS, SHARED_BYTES = 32, 64, 228 << 10
SCHEDULERS, SCHEDULER_REGISTERS, REGISTER_STEP = 4, 1 << 14, 8


def pipe_seconds(pipe, uses):
    return uses / (RATES[pipe] * MULTIPROCESSORS * CLOCK)


def resident_blocks(launch):
    """On one multiprocessor."""
    warps, code = -(-launch.block_size // WARP), launch.code
    warp_registers = WARP * (code.registers + -code.registers % REGISTER_STEP)
    most_warps = min(MOST_WARPS, SCHEDULERS * (SCHEDULER_REGISTERS // warp_registers))
    return min(MOST_BLOCKS, most_warps // warps, SHARED_BYTES // max(code.shared_bytes, 1))


def memory_traffic(launch, run, blocks, arrays):
    """The bytes that `blocks` like this one move to and from memory. `arrays` are the `Ranges` that they lie in."""
    sizes = arrays.ends - arrays.starts

    def by_array(addresses):
        return np.bincount(arrays.find(addresses), minlength=len(sizes))

    loads = counts.in_global_memory(run, is_store=False)
    read = by_array(counts.distinct_bytes(loads))
    written = by_array(counts.distinct_bytes(counts.in_global_memory(run, is_store=True)))
    traffic = np.minimum(read * blocks, sizes).sum() + np.minimum(written * blocks, sizes).sum()

    # An array that two blocks or more read, such as a weight, stays in L2, where one copy serves them all.
    is_own = read * blocks < 2 * sizes
    held = read[is_own].sum() * resident_blocks(launch) * MULTIPROCESSORS + sizes[~is_own & (read > 0)].sum()
    if held > L2_BYTES:
        requested = sum(by_array(counts.requested(access)) * access.width for access in loads)
        traffic += (requested - read)[is_own].sum() * blocks
    return float(traffic)
