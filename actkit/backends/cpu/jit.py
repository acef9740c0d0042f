"""From LLVM IR text to machine code in this process. The IR is already vector code, so no optimiser runs."""

import weakref
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from actkit.backends.cpu.machine import Machine
from actkit.graph.lock import LOCK

# Engines whose code is no longer used. The garbage collector may run in any thread, even during a fork, so they
# wait here to be freed under the lock.
_retired: list[tuple[Any, Any]] = []


class Code:
    """Machine code, which lives as long as this object."""

    def __init__(self, ir: str, machine: Machine) -> None:
        with LOCK:
            while _retired:
                for resource in _retired.pop():
                    resource.close()
            context = llvm.create_context()
            engine = llvm.create_mcjit_compiler(_parse(ir, machine, context), _target_machine(machine))
            engine.finalize_object()
        self._engine = engine
        weakref.finalize(self, _retired.append, (engine, context)).atexit = False

    def address(self, function: str) -> int:
        with LOCK:
            return int(self._engine.get_function_address(function))


def assembly(ir: str, machine: Machine) -> str:
    with LOCK, llvm.create_context() as context, _parse(ir, machine, context) as module:
        module.verify()
        with _target_machine(machine) as target:
            return str(target.emit_assembly(module))


@cache
def start() -> None:
    """Raises OSError where memory cannot be made executable."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.check_jit_execution()


def _parse(ir: str, machine: Machine, context: Any) -> Any:
    start()
    module = llvm.parse_assembly(ir, context)
    module.triple = machine.triple
    return module


def _target_machine(machine: Machine) -> Any:
    return llvm.Target.from_triple(machine.triple).create_target_machine(machine.cpu, machine.features, jit=True)
