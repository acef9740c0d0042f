"""Plan one stage's program as one kernel, and record its start. A kernel is compiled once for each kind of loop."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cupy
from cupy.cuda import driver

from actkit.backends.cuda import plan, row_plan
from actkit.backends.cuda.codegen.grid import CudaC, Grid, KernelLoop
from actkit.backends.cuda.codegen.printer import C_TYPES, OPTIONS, block
from actkit.backends.cuda.runtime.arrays import CuPyArrays
from actkit.ir.program import Program
from actkit.schedule.arrays import Array
from actkit.schedule.symbolic import ceil_divide
from actkit.support.lock import LOCK

_BLOCK_SIZE = 256  # of independent threads: eight warps, which divides any GPU's limit for a multiprocessor


@dataclass
class Kernel:
    name: str
    loop: KernelLoop
    source: CudaC

    @property
    def text(self) -> str:
        """The CUDA C of the whole kernel. If its threads are independent, their number is its last parameter."""
        source, size = self.source, self.loop.block_size
        parameters, body = [f"const {C_TYPES[type]} {name}" for name, type in source.parameters.items()], source.body
        if size is None:
            parameters.append("const long long size")
            body = [f"const long long i = blockIdx.x * {_BLOCK_SIZE}ll + threadIdx.x;", "if (i >= size) return;", *body]
        bounds = f"{size}, {source.resident_blocks}" if source.resident_blocks else size or _BLOCK_SIZE
        opening = f'extern "C" __global__ void __launch_bounds__({bounds}) {self.name}({", ".join(parameters)})'
        return "\n".join([source.preamble, *block(opening, body)])

    @cached_property
    def raw(self) -> Any:
        return cupy.RawKernel(self.text, self.name, OPTIONS)

    @cached_property
    def elementwise(self) -> Any:
        declared = ", ".join(f"{type} {name}" for name, type in self.source.parameters.items())
        keywords = {"preamble": self.source.preamble, "options": OPTIONS, "no_return": True}
        return cupy.ElementwiseKernel(declared, "", "\n".join(self.source.body), self.name, **keywords)


def planned(name: str, program: Program, operands: Sequence[Array], device: int) -> tuple[Kernel, Grid]:
    """`operands` are the inputs and then the outputs, which are not empty."""
    layouts = {at: each.layout for at, each in enumerate(operands) if not each.by_value}
    if program.reductions:
        multiprocessors = cupy.cuda.runtime.deviceGetAttribute(cupy.cuda.runtime.cudaDevAttrMultiProcessorCount, device)
        grid = row_plan.plan(program, layouts, multiprocessors)
    else:
        grid = plan.plan(program, layouts)
    with LOCK:
        if (key := (grid.loop, *grid.geometry)) not in program.cache:
            # Profilers show the name. Without the prefix, `tanh` and the like would collide with CUDA's own.
            name = "actkit_" + re.sub(r"\W", "_", name, flags=re.ASCII)
            program.cache[key] = Kernel(name, grid.loop, grid.loop.source(program, grid.geometry))
    return program.cache[key], grid


def start(arrays: CuPyArrays, kernel: Kernel, grid: Grid, operands: Sequence[Array]) -> None:
    trace, phases = arrays.trace, kernel.source.phases
    arguments = [*(each.base + first for each, first in zip(operands, grid.starts)), *grid.geometry.values()]
    # An `ElementwiseKernel` would add microseconds to a call on tensors, and need CuPy's object for their stream.
    if grid.loop.block_size is None and arrays.uses_elementwise_kernel:
        size, block_size = trace.new_int(grid.size), trace.new_int(_BLOCK_SIZE)
        trace.call_python(kernel.elementwise, *map(trace.new_int, arguments), size=size, block_size=block_size)
    elif grid.loop.block_size is None:
        _launch(arrays, kernel, ceil_divide(grid.size, _BLOCK_SIZE), [*arguments, grid.size])
    elif phases == 1:
        _launch(arrays, kernel, grid.size, arguments)
    else:
        partials = arrays.new_temporary((grid.partials,), [0], kernel.source.partial_bytes)
        for phase, blocks in enumerate([*[grid.size] * (phases - 1), grid.last_size]):
            _launch(arrays, kernel, blocks, [*arguments, phase, partials.base])


def _launch(arrays: CuPyArrays, kernel: Kernel, blocks: int, arguments: Sequence[int]) -> None:
    """A call of the `RawKernel` would convert each argument, which takes longer than the driver's own work.

    Every argument is a word. A 32-bit parameter gets its low bytes, which are the first on every CUDA host.
    """
    trace, function = arrays.trace, kernel.raw.kernel  # which compiles it for the current device
    trace.constant(function)
    words, shape = trace.words(arguments), (blocks, 1, 1, kernel.loop.block_size or _BLOCK_SIZE, 1, 1)
    pointers = trace.words([words + 8 * at for at in range(len(arguments))])
    leading, trailing = ([*map(trace.new_int, each)] for each in [(function.ptr, *shape, 0), (pointers, 0)])
    trace.call_python(driver.launchKernel, *leading, arrays.stream_handle, *trailing)
