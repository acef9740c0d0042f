"""From LLVM IR text to machine code in this process. The IR is already vector code, so no optimiser runs."""

import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from actkit.backends.cpu.machine import Machine
from actkit.graph.lock import LOCK

# The loaders of code that is no longer used. The garbage collector may run in any thread, even during a fork, so
# they wait here to be freed under the lock.
_retired: list[tuple[Any, Any]] = []
_STACK_BYTES = 8 << 20  # what a main thread has on Linux, which LLVM is made for


class Code:
    """Machine code, which lives as long as this object.

    One code generator serves all, since its tables take 0.8 MB. Each `Code` has an execution engine only to load the
    finished object file: that takes about 50 KB, and LLVM frees code no other way than a whole engine at a time.
    """

    def __init__(self, ir: str, machine: Machine) -> None:
        with LOCK:
            while _retired:
                for resource in _retired.pop():
                    resource.close()
            with llvm.create_context() as context, _parse(ir, machine, context) as module:
                # The loader does not copy this.
                self._object_file = _on_a_large_stack(_code_generator(machine).emit_object, module)
            context = llvm.create_context()
            self._loader = llvm.create_mcjit_compiler(_parse("", machine, context), _target_machine(machine))
            self._loader.add_object_file(llvm.ObjectFileRef.from_data(self._object_file))
            self._loader.finalize_object()
        weakref.finalize(self, _retired.append, (self._loader, context)).atexit = False

    def address(self, function: str) -> int:
        with LOCK:
            return int(self._loader.get_function_address(function))


def assembly(ir: str, machine: Machine) -> str:
    with LOCK, llvm.create_context() as context, _parse(ir, machine, context) as module:
        module.verify()
        return str(_on_a_large_stack(_code_generator(machine).emit_assembly, module))


@cache
def start() -> None:
    """Raises OSError where memory cannot be made executable."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.check_jit_execution()


def _on_a_large_stack(generate: Callable[[Any], Any], module: Any) -> Any:
    """LLVM recurses deeply, and would overflow the stack of a thread that was given a small one."""
    if threading.current_thread() is threading.main_thread():
        return generate(module)
    results: list[Any] = []
    thread = threading.Thread(target=lambda: results.append(generate(module)), name="actkit compiler")
    size = threading.stack_size(_STACK_BYTES)
    try:
        thread.start()
    except RuntimeError:  # the system has no thread to give, or the interpreter is ending
        return generate(module)
    finally:
        threading.stack_size(size)
    thread.join()
    return results[0]


def _parse(ir: str, machine: Machine, context: Any) -> Any:
    start()
    module = llvm.parse_assembly(ir, context)
    module.triple = machine.triple
    module.data_layout = str(_code_generator(machine).target_data)
    return module


def _target_machine(machine: Machine) -> Any:
    return llvm.Target.from_triple(machine.triple).create_target_machine(machine.cpu, machine.features, jit=True)


_code_generator = cache(_target_machine)
