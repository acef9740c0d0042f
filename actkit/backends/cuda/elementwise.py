"""Run a program with no reduction as one `cupy.ElementwiseKernel`, planned once for each class of layout."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from actkit.backends import layout, memory
from actkit.backends.cuda.arrays import addresses, empty
from actkit.backends.cuda.formula import OPTIONS
from actkit.backends.cuda.loop import source
from actkit.backends.cuda.plan import Grid, ThreadLoop, plan
from actkit.backends.cuda.replay import PythonRecording
from actkit.backends.protocol import MOST_LAYOUT_CLASSES
from actkit.graph import types
from actkit.graph.lock import LOCK
from actkit.graph.node import make
from actkit.graph.program import Program, Shape

_BLOCK_SIZE = 256  # threads: eight warps, which divides any GPU's limit for a multiprocessor


def kernel_name(name: str) -> str:
    """For profilers. Without the prefix, `tanh` and the like would collide with CUDA's own."""
    return "actkit_" + re.sub(r"\W", "_", name, flags=re.ASCII)


def run(name: str, program: Program, domain: Shape, operands: Sequence[Any]) -> None:
    """`operands` are the inputs, each a device array or a NumPy scalar, and then the outputs."""
    for kernel, parameters in program.cache.get("grids", ()):
        if found := parameters(domain, *operands):
            kernel(*found[0], size=found[1], block_size=_BLOCK_SIZE)
            return
    grid, parameters = plan_for(program, domain, operands)
    with LOCK:
        entry = _kernel(name, program, grid.loop), parameters
        program.cache["grids"] = (entry, *program.cache.get("grids", ()))[:MOST_LAYOUT_CLASSES]
    arguments, threads = parameters(domain, *operands)
    entry[0](*arguments, size=threads, block_size=_BLOCK_SIZE)


def plan_for(program: Program, domain: Shape, operands: Sequence[Any]) -> tuple[Grid, Callable[..., Any]]:
    """Also a function of (domain, *operands) in this class, which gives the kernel's arguments and threads."""
    recording = PythonRecording()
    lengths = recording.lengths(recording.argument(0), domain)
    values = [recording.argument(at + 1) for at in range(len(operands))]
    arrays = {
        at: recording.layout(value, example)
        for at, (value, example) in enumerate(zip(values, operands))
        if not recording.is_number(value, example)
    }
    grid = plan(program, lengths, arrays)
    arguments = [*(grid.starts.get(at, value) for at, value in enumerate(values)), *grid.geometry]
    return grid, recording.function(arguments, grid.threads)


def _kernel(name: str, program: Program, loop: ThreadLoop) -> Any:
    if loop not in program.cache:
        parameters, preamble, operation = source(program, loop)
        program.cache[loop] = cupy.ElementwiseKernel(
            parameters, "", operation, kernel_name(name), preamble=preamble, options=OPTIONS, no_return=True
        )
    return program.cache[loop]


def unaliased(value: Any, outs: Sequence[Any], in_place: Sequence[int]) -> Any:
    """An input, or a copy of it if writing to `outs` could change it before it is read. CuPy never makes that copy.

    Those at the positions `in_place` may be the very input.
    """
    if isinstance(value, np.ndarray):
        return value
    tests = [memory.clobbered if at in in_place else memory.may_overlap for at in range(len(outs))]
    return copied(value) if any(test(addresses(value), addresses(out)) for test, out in zip(tests, outs)) else value


def copied(array: Any) -> Any:
    """Dense, and in the same order. Unlike CuPy's own copy, it takes an unaligned array."""
    copy = empty(array.shape, layout.axis_order(array.shape, "K", [array]), array.dtype)
    run("copy", _COPIES[array.itemsize], array.shape, [array, copy])
    return copy


def identity(type: str) -> Program:
    return Program.of([make("input", type, attr=0)])


_COPIES = {types.BITS[type] // 8: identity(type) for type in ("uint8", "uint16", "uint32", "uint64")}
