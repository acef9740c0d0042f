"""From LLVM IR text to machine code in this process. The IR is already vector code, so no optimiser runs.

What is compiled holds no address, so it is the same in every process, and its object file is kept on disk. The IR calls
CPython's and NumPy's C API by name, and each constant pointer in it is given a name here. The loader links those names.

The disk cache's key is the IR itself, with the processor and the version of LLVM. So an entry cannot be stale, whatever
has changed in a formula or in actkit.
"""

import ctypes
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from actkit.backends.cpu.codegen.machine import Machine
from actkit.backends.cpu.runtime.shield import shielded
from actkit.support import code_cache

_NUMPY_API_INDEX = {"PyArray_NewFromDescr": 94}
_POINTER = re.compile(r"inttoptr \(i64 (\d+) to ptr\)")
_API_NAME = re.compile(r"@(_?Py\w+)")
_EXPORTED = re.compile(r"^define (?!internal)[^@]*@([\w.]+)", re.MULTILINE)
_TARGET_OPTIONS = {"jit": True}

# For each `Code`, its loader, that loader's context, and the object file, which the loader does not copy. The garbage
# collector may run in any thread, even during a fork, so it only lists the dead, and the next compilation frees them.
_loaded: dict[weakref.ref["Code"], tuple[Any, Any, bytes]] = {}
_dead: list[weakref.ref["Code"]] = []


class Code:
    """Machine code, which lives as long as this object.

    One code generator serves all, since its tables take 0.8 MB. Each `Code` has an execution engine only to load the
    finished object file: that takes about 50 KB, and LLVM frees code no other way than a whole engine at a time, so a
    shared one would keep the code of a dropped kernel.
    """

    @shielded
    def __init__(self, ir: str, machine: Machine) -> None:
        while _dead:
            for resource in _loaded.pop(_dead.pop())[:2]:
                resource.close()
        ir, symbols = _without_addresses(ir)
        for name, value in symbols.items():
            llvm.add_symbol(name, value)
        object_file = _object_file(ir, machine)
        context = llvm.create_context()
        loader = llvm.create_mcjit_compiler(_module("", machine, context), _target_machine(machine))
        _loaded[weakref.ref(self, _dead.append)] = loader, context, object_file
        loader.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        loader.finalize_object()
        self._addresses = {name: int(loader.get_function_address(name)) for name in _EXPORTED.findall(ir)}

    def address(self, function: str) -> int:
        return self._addresses[function]


def _without_addresses(ir: str) -> tuple[str, dict[str, int]]:
    """The IR with names for its pointers, and the address of each name that the loader must link."""
    names: dict[str, str] = {}
    ir = _POINTER.sub(lambda found: "@" + names.setdefault(found[1], f"actkit.pointer.{len(names)}"), ir)
    symbols = {name: int(value) for value, name in names.items()}
    ir += "".join(f"@{name} = external global i8\n" for name in symbols)
    return ir, symbols | {name: address(name) for name in _API_NAME.findall(ir)}


def _object_file(ir: str, machine: Machine) -> bytes:
    versions = llvmlite.__version__, llvm.llvm_version_info
    key = f"{versions} {machine.triple} {machine.cpu} {machine.features} {_TARGET_OPTIONS}\n{ir}"
    if (found := code_cache.load(key)) is None:
        with _parsed(ir, machine) as module:
            found = bytes(_code_generator(machine).emit_object(module))
        code_cache.store(key, found)
    return found


@cache
def address(name: str) -> int:
    """Of a function or an object of CPython's or NumPy's C API."""
    if name not in _NUMPY_API_INDEX:
        return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]  # where every C extension finds it
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return ctypes.c_int64.from_address(table + 8 * _NUMPY_API_INDEX[name]).value


@shielded
def assembly(ir: str, machine: Machine) -> str:
    with _parsed(ir, machine) as module:
        module.verify()
        return str(_code_generator(machine).emit_assembly(module))


@shielded
def start() -> None:
    """Raises OSError where memory cannot be made executable."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.check_jit_execution()


@contextmanager
def _parsed(ir: str, machine: Machine) -> Iterator[Any]:
    with llvm.create_context() as context, _module(ir, machine, context) as module:
        yield module


def _module(ir: str, machine: Machine, context: Any) -> Any:
    layout = str(_code_generator(machine).target_data)  # it may raise, and a module must not outlive its context
    module = llvm.parse_assembly(ir, context)
    module.triple, module.data_layout = machine.triple, layout
    return module


def _target_machine(machine: Machine) -> Any:
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.cpu, machine.features, **_TARGET_OPTIONS
    )


_code_generator = cache(_target_machine)
