"""A pytest plug-in that runs the loops for AVX-512 on a processor that has only AVX2: `pytest -p ci.avx512`.

actkit is told of a processor with AVX-512, and plans and prints its loops for that. LLVM is told of the real one, and
splits each vector in two. The few intrinsics that it cannot split become calls into avx512.c, which needs `cc`.

This checks actkit's code, but neither LLVM's choice of instructions nor speed. A process that a test starts runs AVX2.
"""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

_DECLARATION = re.compile(r"^declare (<.*?>) @(llvm\.x86\.avx512\w*\.([\w.]+))\((.*)\).*$", re.MULTILINE)


def pytest_addoption(parser):
    parser.addoption("--avx512-cpu", default="sapphirerapids", help="LLVM's name for it; znver4 gets other prefetches")


def _definition(declaration):
    """A function with the intrinsic's signature, which passes its result and its operands to C in memory."""
    result, name, instruction, parameters = declaration.groups()
    types = [result, *parameters.split(", ")]
    lines = [f"%place{at} = alloca {type}" for at, type in enumerate(types)]
    lines += [f"store {type} %x{at}, ptr %place{at}" for at, type in enumerate(types) if at]
    in_c, places = instruction.replace(".", "_"), ", ".join(f"ptr %place{at}" for at in range(len(types)))
    lines += [f"call void @{in_c}({places})", f"%y = load {result}, ptr %place0", f"ret {result} %y"]
    named = ", ".join(f"{type} %x{at}" for at, type in enumerate(types) if at)
    opening = (
        f"declare void @{in_c}({', '.join(['ptr'] * len(types))})\ndefine internal {result} @{name}({named}) #0 {{"
    )
    return "\n".join([opening, *lines, "}"])


@pytest.hookimpl(trylast=True)  # once the tests have chosen their cache
def pytest_configure(config):
    from actkit.backends.cpu.codegen import machine
    from actkit.backends.cpu.runtime import compiler

    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "avx512.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)

    real, object_file = compiler.host(), compiler.object_file
    features = ",".join(f"+{name}" for name in (*machine.LEVELS["x86-64-v4"], "avx512bf16"))
    pretended = real[0], config.getoption("--avx512-cpu"), features

    def emulated(ir, processor):
        if processor != pretended:
            return object_file(ir, processor)
        return object_file(_DECLARATION.sub(_definition, ir).replace("@llvm.x86.avx512", "@emulated"), real)

    compiler.object_file, machine.detected = emulated, lambda: list(pretended)
    machine.host.cache_clear()
    assert machine.host().register_bytes == 64
