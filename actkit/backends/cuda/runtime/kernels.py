"""Plan one stage's program as one kernel, and record its start. A kernel is compiled once for each kind of loop."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import cupy

from actkit.backends.cuda import plan, row_plan
from actkit.backends.cuda.codegen.grid import CudaC, KernelLoop
from actkit.backends.cuda.codegen.printer import C_TYPES, OPTIONS, block
from actkit.backends.cuda.runtime.arrays import CuPyArrays
from actkit.ir import types
from actkit.ir.program import Program
from actkit.schedule.arrays import Array
from actkit.support.lock import LOCK

_BLOCK_SIZE = 256  # of an ElementwiseKernel: eight warps, which divides any GPU's limit for a multiprocessor


class CachedKernel(NamedTuple):
    loop: KernelLoop
    source: CudaC
    start: Any  # CuPy's kernel, which is compiled when it is first called


def record(arrays: CuPyArrays, name: str, program: Program, operands: Sequence[Array]) -> CachedKernel:
    """`operands` are the inputs and then the outputs, which are not empty."""
    layouts = {at: each.layout for at, each in enumerate(operands) if not each.by_value}
    if program.reductions:
        grid = row_plan.plan(program, layouts, _multiprocessors(arrays.trace.device))
    else:
        grid = plan.plan(program, layouts)
    with LOCK:
        if (key := (grid.loop, *grid.geometry)) not in program.cache:
            source = grid.loop.source(program, grid.geometry)
            program.cache[key] = CachedKernel(grid.loop, source, _cupy_kernel(name, grid.loop.block_size, source))
        kernel: CachedKernel = program.cache[key]

    addresses = (each.reference if each.by_value else each.base + start for each, start in zip(operands, grid.starts))
    arguments = (*addresses, *grid.geometry.values())
    start = partial(arrays.trace.call_python, kernel.start, stream=arrays.stream)
    if grid.loop.block_size is None:
        start(*arguments, size=grid.size, block_size=_BLOCK_SIZE)
    elif kernel.source.phases == 1:
        start((grid.size,), (grid.loop.block_size,), arguments)
    else:
        partials = arrays.new_temporary((grid.partials,), [0], kernel.source.partial_bytes)
        for phase, blocks in enumerate([*[grid.size] * (kernel.source.phases - 1), grid.last_size]):
            start((blocks,), (grid.loop.block_size,), (*arguments, phase, partials.base))
    return kernel


def _multiprocessors(device: int) -> int:
    count: int = cupy.cuda.runtime.deviceGetAttribute(cupy.cuda.runtime.cudaDevAttrMultiProcessorCount, device)
    return count


def text_of(name: str, block_size: int | None, source: CudaC) -> str:
    """The CUDA C of a whole kernel; or with no block size, the same without what `ElementwiseKernel` adds."""
    parameters = ", ".join(f"const {C_TYPES[type]} {parameter}" for parameter, type in source.parameters.items())
    if block_size is None:
        opening = f"// For each thread i:\nvoid {_prefixed(name)}({parameters})"
    else:
        bounds = f"{block_size}, {source.resident_blocks}" if source.resident_blocks else block_size
        opening = f'extern "C" __global__ void __launch_bounds__({bounds}) {_prefixed(name)}({parameters})'
    return "\n".join([source.preamble, *block(opening, source.body)])


def _prefixed(name: str) -> str:
    """For profilers. Without the prefix, `tanh` and the like would collide with CUDA's own."""
    return "actkit_" + re.sub(r"\W", "_", name, flags=re.ASCII)


def _cupy_kernel(name: str, block_size: int | None, source: CudaC) -> Any:
    if block_size is not None:
        # CuPy passes a Python int as 8 bytes. A 32-bit parameter gets the low ones, which are first on every CUDA host.
        return cupy.RawKernel(text_of(name, block_size, source), _prefixed(name), OPTIONS)
    declared = (f"{types.unsigned(t.bits) if t.is_storage else t} {each}" for each, t in source.parameters.items())
    keywords = {"preamble": source.preamble, "options": OPTIONS, "no_return": True}
    return cupy.ElementwiseKernel(", ".join(declared), "", "\n".join(source.body), _prefixed(name), **keywords)
