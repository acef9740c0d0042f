"""A kernel's machine code for an H100: NVRTC makes the cubin, and nvdisasm lists its instructions.

code = machine_code(launch.kernel)
assert code.local_bytes == 0 and code.registers <= 64
assert "LDG.E.128" in {instruction.mnemonic for instruction in code.instructions}
"""

import functools
import hashlib
import importlib.metadata
import os
import shutil
import struct
import subprocess
from dataclasses import dataclass

from benchmarks.prediction import sass
from tests.cuda.compilers import cache_folder

# What CuPy adds to a kernel's own options on an H100.
FLAGS = ("-ftz=true", "-arch=sm_90", "--device-as-default-execution-space")
NO_NVDISASM = "nvdisasm is missing: pip install nvidia-cuda-nvdisasm"

# The codes of the cubin's attributes, which nvdisasm prints as EIATTR_REGCOUNT and so on.
_REGISTER_COUNT, _STACK_SIZE, _PARAMETER = 0x2F, 0x12, 0x17
_HAS_PAYLOAD = 4  # the format of an attribute whose value follows its header


@dataclass(frozen=True)
class MachineCode:
    registers: int  # of each thread
    local_bytes: int  # of each thread: spilled registers, and arrays that are indexed at run time
    shared_bytes: int  # of each block, with the kilobyte that CUDA reserves in a block that has any
    instructions: tuple[sass.Instruction, ...]
    parameters: tuple[tuple[int, int], ...]  # the offset and size of each, in bytes
    constant_banks: dict[int, bytes]  # by number; bank 0 is the launch's, and is left out


@functools.cache
def nvdisasm():
    """The program's path, or None. Its wheel does not put it on the PATH."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm") or ()
    except importlib.metadata.PackageNotFoundError:
        files = ()
    return next((str(file.locate()) for file in files if file.name == "nvdisasm"), shutil.which("nvdisasm"))


def machine_code(kernel):
    """Of a `tests.cuda.compilers.Kernel`, whose source must have one `__global__` function."""
    return _machine_code(kernel.source, tuple(kernel.options))


@functools.lru_cache(maxsize=64)
def _machine_code(source, options):
    cubin, listing = _compiled(source, options)
    sections = dict(_sections(cubin))
    names = [name.removeprefix(".nv.info.") for name in sections if name.startswith(".nv.info.")]
    if len(names) != 1:
        raise ValueError(f"the source must have one kernel, but it has {names}")
    resources = dict(_attributes(sections[".nv.info"]))  # each holds a symbol's number, and then a value
    described = (value for code, value in _attributes(sections[f".nv.info.{names[0]}"]) if code == _PARAMETER)
    parameters = sorted(struct.unpack("<4xHHI", value) for value in described)
    return MachineCode(
        registers=int.from_bytes(resources[_REGISTER_COUNT][4:], "little"),
        local_bytes=int.from_bytes(resources[_STACK_SIZE][4:], "little"),
        shared_bytes=len(sections.get(f".nv.shared.{names[0]}", b"")),
        instructions=sass.parse(listing),
        parameters=tuple((offset, flags >> 18) for _, offset, flags in parameters),
        constant_banks={
            bank: data for bank in (2, 3) for name, data in sections.items() if name.startswith(f".nv.constant{bank}")
        },
    )


def _compiled(source, options):
    """The cubin and its listing. They are kept with the tests' other built kernels."""
    from cupy.cuda import compiler

    if not nvdisasm():
        raise RuntimeError(NO_NVDISASM)
    version = compiler._get_nvrtc_version()
    digest = hashlib.sha256(repr((source, options, FLAGS, version)).encode()).hexdigest()[:24]
    cubin, listing = cache_folder() / f"{digest}.cubin", cache_folder() / f"{digest}.sass"
    if not cubin.exists():
        shared_headers = ("--pch",) if version >= (12, 8) else ()
        program = compiler._NVRTCProgram(source, "kernel.cu", method="cubin")
        # CuPy takes the last byte for the end of a string and drops it, but nvdisasm needs it.
        _write(cubin, program.compile((*options, *FLAGS, *shared_headers))[0] + b"\0")
    if not listing.exists():
        _write(listing, subprocess.run([nvdisasm(), "-c", "-ndf", cubin], stdout=subprocess.PIPE, check=True).stdout)
    return cubin.read_bytes(), listing.read_text()


def _write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{os.getpid()}-{path.name}")
    draft.write_bytes(data)
    draft.replace(path)  # other processes see all of it or nothing


def _sections(elf):
    """The name and contents of each section of a 64-bit ELF file. One that only has a size is filled with zeros."""
    table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<II16xQQ", elf, table + index * entry_size) for index in range(count)]
    names = elf[headers[names_index][2] :]
    for name_at, kind, start, size in headers:
        only_a_size = kind == 8  # SHT_NOBITS
        yield names[name_at : names.index(0, name_at)].decode(), bytes(size) if only_a_size else elf[start:][:size]


def _attributes(section):
    """The code and payload of each attribute in an `.nv.info` section."""
    at = 0
    while at < len(section):
        format, code, size = struct.unpack_from("<BBH", section, at)
        size = size if format == _HAS_PAYLOAD else 0
        yield code, section[at + 4 : at + 4 + size]
        at += 4 + size
