"""Record what a call would launch, with CuPy on host memory. Nothing is built for the host, and nothing is run."""

import ctypes
from typing import NamedTuple
from unittest import mock

from benchmarks.prediction.machine_code import MachineCode, machine_code
from tests.cuda import compilers, host


class Launch(NamedTuple):
    name: str
    code: MachineCode
    blocks: int
    block_size: int
    arguments: tuple[bytes, ...]


class Recording(NamedTuple):
    launches: list[Launch]
    results: tuple  # CuPy arrays that no kernel has written to yet
    allocations: list  # each pointer and size, kept so that temporaries are still there when the launches are run


def record(cupy, call):
    launches, allocations, allocate = [], [], cupy.cuda.get_allocator()

    def note_launch(kernel, blocks, block_size, arguments, _order):
        code, pointers = machine_code(kernel), ctypes.cast(arguments, ctypes.POINTER(ctypes.c_void_p))
        values = tuple(ctypes.string_at(pointers[at], size) for at, (_, size) in enumerate(code.parameters))
        launches.append(Launch(kernel.name, code, blocks, block_size, values))

    def allocate_and_keep(size):
        pointer = allocate(size)
        allocations.append((pointer, size))
        return pointer

    with (
        mock.patch.object(compilers.Kernel, "compile", lambda kernel, **_: None),
        mock.patch.object(compilers.Kernel, "run", note_launch),
        cupy.cuda.using_allocator(allocate_and_keep),
    ):
        results = call()
    host.raise_faults()
    return Recording(launches, results if isinstance(results, tuple) else (results,), allocations)
