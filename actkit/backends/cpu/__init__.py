"""The NumPy backend: explicit vector code through llvmlite, run in tiles by one thread or several.

compiled    the backend, where LLVM can run
recorder    cuts a program into loops, with `split_reductions` and `tables` for the special cases
plan        chooses a loop for the layouts, and cuts it into tiles
codegen/    prints the loop as LLVM IR
runtime/    loads it and runs it
"""

import sys

from actkit.backends import registry
from actkit.backends.protocol import BuiltInBackend


def _load() -> BuiltInBackend:
    try:
        if sys.maxsize < 1 << 32:
            raise OSError("a 64-bit Python is needed")
        from actkit.backends.cpu import compiled
        from actkit.backends.cpu.codegen import machine
        from actkit.backends.cpu.runtime import abi, elf

        machine.detected()  # it loads LLVM, unless that has worked here before
        elf.check()
        abi.check()
    except (ImportError, OSError, RuntimeError) as error:
        registry.disable_llvm(error)
        from actkit.backends.array_api.backend import ArrayApiBackend

        return ArrayApiBackend()
    return compiled.CompiledBackend()


BACKEND = _load()
