"""Every call into LLVM. The IR is already vector code, so no optimiser runs.

Importing this module loads LLVM, which takes longer than several cached first calls, so it waits for the first miss.
The import raises OSError where memory cannot be made executable.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from actkit.backends.cpu.runtime.shield import shielded

Processor = tuple[str, str, str]  # a triple, a CPU's name and its features, as LLVM takes them


@shielded
def _start() -> Any:
    import llvmlite.binding as llvm  # importing it calls LLVM too

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.check_jit_execution()
    return llvm


llvm = _start()


@shielded
def host() -> Processor:
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@shielded
def object_file(ir: str, processor: Processor) -> bytes:
    with _parsed(ir, processor) as module:
        return bytes(_code_generator(processor).emit_object(module))


@shielded
def assembly(ir: str, processor: Processor) -> str:
    with _parsed(ir, processor) as module:
        module.verify()
        return str(_code_generator(processor).emit_assembly(module))


@shielded
def load(
    contents: bytes, exports: Iterable[str], symbols: Mapping[str, int], processor: Processor
) -> tuple[dict[str, int], Callable[[], None]]:
    """Link an object file. This gives the addresses of its functions, and a function that frees them.

    Each file has an execution engine of its own, of about 50 KB, since LLVM frees code only a whole engine at a time.
    One code generator serves all, as its tables take 0.8 MB.
    """
    for name, value in symbols.items():
        llvm.add_symbol(name, value)
    context = llvm.create_context()
    engine = llvm.create_mcjit_compiler(_module("", processor, context), _target_machine(processor))
    _engines[key := id(engine)] = engine, context, contents
    engine.add_object_file(llvm.ObjectFileRef.from_data(contents))
    engine.finalize_object()
    return {name: int(engine.get_function_address(name)) for name in exports}, lambda: _free(key)


# Only shielded code may drop these objects. An engine does not copy its object file, so that is kept beside it.
_engines: dict[int, tuple[Any, Any, bytes]] = {}


@shielded
def _free(key: int) -> None:
    for resource in _engines.pop(key)[:2]:
        resource.close()


@contextmanager
def _parsed(ir: str, processor: Processor) -> Iterator[Any]:
    with llvm.create_context() as context, _module(ir, processor, context) as module:
        yield module


def _module(ir: str, processor: Processor, context: Any) -> Any:
    layout = str(_code_generator(processor).target_data)  # it may raise, and a module must not outlive its context
    module = llvm.parse_assembly(ir, context)
    module.triple, module.data_layout = processor[0], layout
    return module


def _target_machine(processor: Processor) -> Any:
    triple, cpu, features = processor
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, jit=True)


_code_generator = cache(_target_machine)
