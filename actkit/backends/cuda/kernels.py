"""Run one stage's program as one kernel, which is planned once for each class of layout and compiled once for each loop."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from actkit.backends import layout, memory
from actkit.backends.cuda import plan, row_plan
from actkit.backends.cuda.arrays import addresses, empty, temporary
from actkit.backends.cuda.formula import C_TYPES, OPTIONS, block
from actkit.backends.cuda.grid import Grid, Source
from actkit.backends.cuda.replay import PythonRecording
from actkit.backends.protocol import MOST_LAYOUT_CLASSES
from actkit.graph import types
from actkit.graph.lock import LOCK
from actkit.graph.node import make
from actkit.graph.program import Program

Start = Callable[[Sequence[Any], int, int], None]  # given a kernel's arguments, and its grid's size and partials

_BLOCK_SIZE = 256  # of an ElementwiseKernel: eight warps, which divides any GPU's limit for a multiprocessor


def run(name: str, program: Program, operands: Sequence[Any]) -> None:
    """`operands` are the inputs, each a device array or a NumPy scalar, and then the outputs, which are not empty."""
    for start, replay in program.cache.get("grids", ()):
        if found := replay(*operands):
            return start(*found)  # type: ignore[no-any-return]
    grid, replay = planned(program, operands)
    with LOCK:
        if (key := (grid.loop, *grid.geometry)) not in program.cache:
            program.cache[key] = _compiled(name, grid.loop.block_size, grid.loop.source(program, grid.geometry))
        start = program.cache[key]
        program.cache["grids"] = ((start, replay), *program.cache.get("grids", ()))[:MOST_LAYOUT_CLASSES]
    start(*replay(*operands))


def planned(program: Program, operands: Sequence[Any]) -> tuple[Grid, Callable[..., Any]]:
    """Also a function of operands in this class of layout, which gives what a `Start` takes."""
    recording = PythonRecording()
    values = [recording.argument(at) for at in range(len(operands))]
    arrays = {
        at: recording.layout(value, example)
        for at, (value, example) in enumerate(zip(values, operands))
        if not recording.is_number(value, example)
    }
    grid = (row_plan if program.reductions else plan).plan(program, arrays)
    arguments = [*(grid.starts[at] if at in arrays else value for at, value in enumerate(values))]
    return grid, recording.function([*arguments, *grid.geometry.values()], grid.size, grid.partials)


def text_of(name: str, block_size: int | None, source: Source) -> str:
    """The CUDA C of a whole kernel; or with no block size, the same without what `ElementwiseKernel` adds."""
    parameters = ", ".join(f"const {C_TYPES[type]} {parameter}" for parameter, type in source.parameters.items())
    if block_size is None:
        opening = f"// For each thread i:\nvoid {_prefixed(name)}({parameters})"
    else:
        bounds = f"{block_size}, 1" if source.prefers_registers else block_size
        opening = f'extern "C" __global__ void __launch_bounds__({bounds}) {_prefixed(name)}({parameters})'
    return "\n".join([source.preamble, *block(opening, source.body)])


def _prefixed(name: str) -> str:
    """For profilers. Without the prefix, `tanh` and the like would collide with CUDA's own."""
    return "actkit_" + re.sub(r"\W", "_", name, flags=re.ASCII)


def _compiled(name: str, block_size: int | None, source: Source) -> Start:
    if block_size is None:
        declared = (f"{'uint16' if type in types.HALVES else type} {each}" for each, type in source.parameters.items())
        keywords = {"preamble": source.preamble, "options": OPTIONS, "no_return": True}
        kernel = cupy.ElementwiseKernel(", ".join(declared), "", "\n".join(source.body), _prefixed(name), **keywords)
        return lambda arguments, size, _: kernel(*arguments, size=size, block_size=_BLOCK_SIZE)

    # CuPy passes a Python int as 8 bytes. A 32-bit parameter gets the low ones, which come first on every CUDA host.
    kernel = cupy.RawKernel(text_of(name, block_size, source), _prefixed(name), OPTIONS)
    if source.phases == 1:
        return lambda arguments, size, _: kernel((size,), (block_size,), arguments)

    def in_phases(arguments: Sequence[Any], size: int, partials: int) -> None:
        scratch = temporary(cupy.ndarray(partials * source.partial_bytes, np.uint8))
        for phase in range(source.phases):
            kernel((size,), (block_size,), (*arguments, phase, scratch.data.ptr))

    return in_phases


def unaliased(value: Any, outs: Sequence[Any], in_place: Sequence[int]) -> Any:
    """An input, or a copy of it if writing to `outs` could change it before it is read. CuPy never makes that copy.

    Those at the positions `in_place` may be the very input.
    """
    if isinstance(value, np.ndarray | np.generic):
        return value
    tests = [memory.clobbered if at in in_place else memory.may_overlap for at in range(len(outs))]
    return _copied(value) if any(test(addresses(value), addresses(out)) for test, out in zip(tests, outs)) else value


def _copied(array: Any) -> Any:
    """Dense, and in the same order. Unlike CuPy's own copy, it takes an unaligned array."""
    copy = temporary(empty(array.shape, layout.axis_order(array.shape, "K", [array]), array.dtype))
    run("copy", _COPIES[array.itemsize], [array, copy])
    return copy


_COPIES = {size: Program.of([make("input", f"uint{8 * size}", attr=0)]) for size in (1, 2, 4, 8)}
