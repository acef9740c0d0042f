"""Generated code has no address in it, so it is the same in every process. The loader links its names."""

import ctypes
import gc
from pathlib import Path

import pytest

from actkit.backends.cpu.codegen.machine import _identity, host
from actkit.backends.cpu.runtime import elf, jit
from tests.interop.common import run_python

PRINT_IR = """
import llvmlite.binding as llvm
from actkit.backends.cpu.runtime import float_register, interpreter, job

parse, texts = llvm.parse_assembly, []
llvm.parse_assembly = lambda text, context: texts.append(text) or parse(text, context)
interpreter.replay(), job.runner(), float_register.control()
print(*texts)
"""


def test_the_c_api_is_linked_by_name(tmp_path):
    ir = run_python(tmp_path, PRINT_IR, ACTKIT_CACHE="off")
    assert "@Py_DecRef" in ir and "@_Py_NotImplementedStruct" in ir and "inttoptr" not in ir


# It has a table of constants, a function of the C library, one of its own, and a name that the caller supplies.
LINKED = """
@table = internal constant [2 x i64] [i64 30, i64 40]
@supplied = external global i64
declare i64 @labs(i64) nobuiltin

define internal i64 @pick(i64 %at) nounwind {
  %place = getelementptr i64, ptr @table, i64 %at
  %value = load i64, ptr %place
  ret i64 %value
}

define i64 @total(i64 %negative) nounwind {
  %at = call i64 @labs(i64 %negative)
  %picked = call i64 @pick(i64 %at)
  %given = load i64, ptr @supplied
  %sum = add i64 %picked, %given
  ret i64 %sum
}
"""
SUPPLIED = ctypes.c_int64(2)


def linked(ir):
    code = jit.Code(ir, lambda: ir, host(), {"supplied": ctypes.addressof(SUPPLIED)})
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.address("total"))(-1) == 42
    return code


@pytest.mark.parametrize("linker", ["either", "LLVM's"])
def test_every_kind_of_name_is_linked(linker, monkeypatch):
    if linker == "LLVM's":
        monkeypatch.setattr(elf, "load", lambda *_: None)
    linked(LINKED)


def test_code_with_writable_data_is_linked():
    linked(LINKED.replace("internal constant", "global"))


def test_a_call_works_where_llvm_must_link_everything(tmp_path):
    source = """
        import numpy as np, actkit
        from actkit.backends.cpu.runtime import elf

        elf.load = lambda *_: None
        actkit.set_num_threads(2)
        x = np.linspace(-4, 4, 1 << 20)
        assert all(np.allclose(actkit.exp(x), np.exp(x)) for _ in range(3))
    """
    run_python(tmp_path, source)


@pytest.mark.skipif(not _identity(), reason="only on x86-64 Linux is code linked without LLVM")
def test_code_is_never_writable_and_is_unmapped_when_it_dies(monkeypatch):
    def permissions(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            low, high = (int(end, 16) for end in line.split()[0].split("-"))
            if low <= address < high:
                return line.split()[1]

    def watched_free(base, size):
        free(base, size)
        after[range(base, base + size)] = permissions(base)  # at once, since the next code may take its place

    free, after = elf._free, {}
    monkeypatch.setattr(elf, "_free", watched_free)
    code = linked(LINKED)
    address = code.address("total")
    assert permissions(address) == "r-xp"
    after.clear()
    del code
    gc.collect()
    linked(LINKED)
    (left,) = (found for pages, found in after.items() if address in pages)
    assert left != "r-xp"
