"""From a function that prints LLVM IR to machine code in this process, by way of the disk cache.

What is compiled holds no address, so it is the same in every process. It refers by name to CPython's and NumPy's C API
and to Python objects, and the loader links those names.

An entry's key has all that decides its code: what the caller says that it prints, the processor, actkit's own source,
and the versions of Python, NumPy and llvmlite. So a hit prints no IR. Where the source cannot be read, as in a frozen
application, the key has the IR itself.
"""

import ctypes
import marshal
import re
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import llvmlite
import numpy as np

from actkit.backends import registry
from actkit.backends.cpu.codegen.builder import MODULE_BREAK
from actkit.backends.cpu.codegen.machine import Machine
from actkit.backends.cpu.runtime import elf
from actkit.support import code_cache, own_source
from actkit.support.imports import late_import

_NUMPY_API_INDEX = {"PyArray_NewFromDescr": ("_ARRAY_API", 94), "PyUFunc_ReplaceLoopBySignature": ("_UFUNC_API", 30)}
_FORMAT = 1  # Raise it when an entry's layout or LLVM's options change, since a frozen application has no digest.
_VERSIONS = f"{_FORMAT} {sys.version} {object.__basicsize__} {np.__version__} {llvmlite.__version__}"

# What frees each `Code`'s memory. The garbage collector may run in any thread, even during a fork, so it only lists
# the dead, and the next `Code` frees them.
_loaded: dict[weakref.ref["Code"], list[Callable[[], None]]] = {}
_dead: list[weakref.ref["Code"]] = []


class Code:
    """Machine code, which lives as long as this object."""

    def __init__(
        self, key: str, print_ir: Callable[[], str], machine: Machine, symbols: Mapping[str, int] | None = None
    ) -> None:
        """`key` must tell apart all that `print_ir` can print for one machine. `symbols` are addresses by name."""
        with suppress(IndexError):
            while True:
                for free in _loaded.pop(_dead.pop()):
                    free()
        self._addresses = known = dict(symbols or {})
        frees = _loaded[weakref.ref(self, _dead.append)] = []
        for exports, api, contents in marshal.loads(_entry(key, print_ir, machine)):  # each may call those before it
            known.update({name: address(name) for name in api})
            loaded = elf.load(contents, lambda name: known.get(name) or _in_c_library(name))
            addresses, free = loaded or _compiler().load(contents, exports, known, machine.processor)
            frees.append(free)
            known.update(addresses)

    def address(self, function: str) -> int:
        return self._addresses[function]


def _entry(key: str, print_ir: Callable[[], str], machine: Machine) -> bytes:
    """What `_compiled` gives for each module of the IR."""
    source = code_cache.folder() and own_source.digest()
    ir = "" if source else print_ir()
    key = f"{source} {_VERSIONS} {machine.processor}\n{ir or key}"
    if (entry := code_cache.load(key)) is None:
        entry = marshal.dumps([_compiled(module, machine) for module in (ir or print_ir()).split(MODULE_BREAK)])
        if not source or own_source.is_unchanged():  # the printer's modules may have been loaded only now
            code_cache.store(key, entry)
    return entry


def _compiled(module: str, machine: Machine) -> tuple[list[str], list[str], bytes]:
    """The functions that a module defines, the C API's names that it uses, and its object file."""
    exports = re.findall(r"^define (?!internal)[^@]*@([\w.]+)", module, re.MULTILINE)
    return exports, sorted({*re.findall(r"@(_?Py\w+)", module)}), _compiler().object_file(module, machine.processor)


def assembly(ir: str, machine: Machine) -> str:
    return "".join(_compiler().assembly(module, machine.processor) for module in ir.split(MODULE_BREAK))


@cache
def address(name: str) -> int:
    """Of a function or an object of CPython's or NumPy's C API."""
    if name not in _NUMPY_API_INDEX:
        return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    api, index = _NUMPY_API_INDEX[name]
    capsule = getattr(np._core._multiarray_umath, api)  # type: ignore[attr-defined]  # where every C extension finds it
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return ctypes.c_int64.from_address(table + 8 * index).value


def _in_c_library(name: str) -> int | None:
    """LLVM calls a few of its functions, such as `memcpy`. On Linux, `pythonapi` finds all that Python links to."""
    return address(name) if hasattr(ctypes.pythonapi, name) else None


def _compiler() -> Any:
    """With a warm cache this is the first that is seen of LLVM, long after the backend was chosen."""
    try:
        return late_import("actkit.backends.cpu.runtime.compiler")
    except (ImportError, OSError, RuntimeError) as error:
        registry.disable_llvm(error)
        raise registry.CannotCompile(error) from error
