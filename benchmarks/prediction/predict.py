"""From a call to its figures: record the launches, run a block of each, check what it stored, and count."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from benchmarks.prediction import counts, h100, launches, memory
from benchmarks.prediction.interpreter import run_block
from benchmarks.prediction.threads import WARP


class WrongResult(Exception):
    """The kernel is wrong, or the interpreter has misread it. Either way, its figures would mean nothing."""


@dataclass
class Prediction:
    launches: int
    grids: list[tuple[int, int]]  # each launch's blocks, and threads in a block
    registers: int  # this and the next two are the most that any launch has
    local_bytes: int
    shared_bytes: int
    per_element: dict[str, float]  # by pipe: instructions, each counted for all 32 lanes; for "L1", wavefronts
    accesses: dict[str, float]  # by threads, for each element, under names such as "global load 128"
    budgets: dict[str, float]  # by pipe: its time over a copy's
    traffic: float  # the bytes moved to and from memory, over a copy's
    coalescing: dict[str, float]  # bytes of sectors touched over bytes used; see `Counts`, and "all"
    ceiling: float  # the share of a copy's bandwidth that the peak rates allow
    runs: list = field(repr=False)  # each launch, with the run of its middle block

    @property
    def busiest_pipe(self):
        return max(self.budgets, key=self.budgets.get)

    @property
    def budget_used(self):
        return self.budgets[self.busiest_pipe]


def predict(cupy, call, inputs, expected):
    """`call` takes CuPy copies of the NumPy `inputs`, and should give `expected`: a NumPy array, or a tuple of them."""
    on_device = [cupy.asarray(array) for array in inputs]
    recording = launches.record(cupy, lambda: call(*on_device))
    expected = expected if isinstance(expected, tuple) else (expected,)
    allocations = [*((array.data, array.nbytes) for array in on_device), *recording.allocations]
    arrays = memory.Ranges((pointer.ptr, pointer.ptr + size) for pointer, size in allocations)
    runs = _run(recording.launches, arrays)

    stored = counts.distinct_bytes([each for _, run in runs for each in counts.in_global_memory(run, is_store=True)])
    checked = sum(_check(result, true, stored) for result, true in zip(recording.results, expected, strict=True))
    share = checked / sum(true.size for true in expected)
    if share * max((launch.blocks for launch, _ in runs), default=0) < 0.25:
        raise WrongResult(f"the middle block stored {checked} results, far fewer than its share")

    # A grid's last block may be partly idle, which weighs more in these small arrays than in real ones.
    scales = [1 / share] if len(runs) == 1 else [launch.blocks for launch, _ in runs]
    everything = (*inputs, *expected)
    return _figures(
        runs, scales, arrays, max(each.size for each in everything), sum(each.nbytes for each in everything)
    )


def _run(all_launches, arrays):
    """A launch that others follow is run in full, because they may need any of its results."""
    readable, runs = memory.readable_memory(), []
    for launch in all_launches:
        middle = (launch.blocks - 1) // 2
        runs.append((launch, run_block(launch, middle, readable, arrays)))
        if len(runs) < len(all_launches):
            for block in (block for block in range(launch.blocks) if block != middle):
                run_block(launch, block, readable, arrays)
    return runs


def _check(result, true, stored):
    """Compare the elements of a result that lie at the `stored` addresses, and give their number."""
    if (result.shape, result.dtype) != (true.shape, true.dtype):
        raise WrongResult(f"the result is {result.dtype}{result.shape}, not {true.dtype}{true.shape}")
    offsets = sum(index * stride for index, stride in zip(np.indices(result.shape, sparse=True), result.strides))
    start = result.data.ptr
    chosen = np.isin(offsets, stored[(stored >= start) & (stored < result.data.mem.ptr + result.data.mem.size)] - start)
    values = np.ndarray(result.shape, result.dtype, _bytes_from(result), strides=result.strides)[chosen]
    values, wanted = values.astype(np.float64), np.asarray(true)[chosen].astype(np.float64)
    close = np.isclose(values, wanted, *_tolerances(true.dtype, wanted), equal_nan=True)
    if not close.all():
        example = f"{values[~close][0]} for {wanted[~close][0]}"
        raise WrongResult(f"{np.sum(~close)} of the block's {close.size} results are wrong, such as {example}")
    return close.size


def _bytes_from(array):
    return memory.host_bytes(array.data.ptr, array.data.mem.ptr + array.data.mem.size)


def _tolerances(dtype, wanted):
    """Relative and absolute. They are loose: the tests check the error bounds."""
    if dtype.kind in "biu":
        return 0, int(dtype.kind != "b")  # a tie may round the other way
    limits, finite = ml_dtypes.finfo(dtype), abs(wanted[np.isfinite(wanted)])
    relative = max(1e-4, 4 * float(limits.eps))
    typical = np.median(finite) if finite.size else 0
    return relative, max(relative * typical, 2 * float(limits.smallest_subnormal), 1e-30)


def _figures(runs, scales, arrays, elements, copy_bytes):
    totals, traffic, seconds = counts.Counts(), 0, 0
    for (launch, run), blocks in zip(runs, scales):
        block = counts.count(run)
        for name, counter in vars(block).items():
            getattr(totals, name).update({key: value * blocks for key, value in counter.items()})
        moved = h100.memory_traffic(launch, run, blocks, arrays)
        traffic += moved
        seconds += max(moved / h100.BANDWIDTH, *(h100.pipe_seconds(p, n * blocks) for p, n in block.pipes.items()))

    # L1 keeps a loaded sector for the block's other requests, but each store goes on to L2 by itself.
    for counter in (totals.used, totals.touched):
        counter["all"] = counter["block's loads"] + counter["stores"]
    copy_seconds, codes = copy_bytes / h100.BANDWIDTH, [launch.code for launch, _ in runs]
    return Prediction(
        launches=len(runs),
        grids=[(launch.blocks, launch.block_size) for launch, _ in runs],
        registers=max(code.registers for code in codes),
        local_bytes=max(code.local_bytes for code in codes),
        shared_bytes=max(code.shared_bytes for code in codes),
        per_element={pipe: uses * (1 if pipe == "L1" else WARP) / elements for pipe, uses in totals.pipes.items()},
        accesses={name: uses / elements for name, uses in sorted(totals.widths.items())},
        budgets={pipe: h100.pipe_seconds(pipe, uses) / copy_seconds for pipe, uses in totals.pipes.items()},
        traffic=traffic / copy_bytes,
        coalescing={
            kind: totals.touched[kind] / totals.used[kind] if totals.used[kind] else 1.0
            for kind in ("loads", "block's loads", "stores", "all")
        },
        ceiling=min(1.0, copy_seconds / seconds),
        runs=runs,
    )
