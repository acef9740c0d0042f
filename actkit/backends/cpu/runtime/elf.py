"""Link an object file on x86-64 Linux without LLVM, so that a process whose code is all cached never loads that.

LLVM compiles for a JIT in the large code model, where every relocation is an absolute 64-bit address. So linking is
copying the sections into new pages, and filling in those addresses. Any other kind of file is left to LLVM.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

# The System V ABI defines these layouts and numbers.
_HEADER = struct.Struct("<6s12xH20xQ12xH2x")  # identification, machine, where the section table is, its length
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")  # type, flags, offset, size, link, info, alignment
_SYMBOL, _RELOCATION = struct.Struct("<IBxHQ8x"), struct.Struct("<QIIq")
_ELF64_LITTLE_ENDIAN, _EM_X86_64, _R_X86_64_64 = b"\x7fELF\x02\x01", 62, 1
_SHT_SYMTAB, _SHT_RELA, _SHF_WRITE, _SHF_ALLOC = 2, 4, 1, 2
_GLOBAL_FUNCTION = 0x12
_READ_WRITE, _READ_EXECUTE, _PRIVATE_ANONYMOUS, _MAP_FAILED = 3, 5, 0x22, 2**64 - 1


def load(contents: bytes, resolve: Callable[[str], int | None]) -> tuple[dict[str, int], Callable[[], None]] | None:
    """The addresses of the file's functions, and a function that frees them; or None if LLVM must link the file."""
    identification, machine, table, count = _HEADER.unpack_from(contents)
    if (sys.platform, identification, machine) != ("linux", _ELF64_LITTLE_ENDIAN, _EM_X86_64):
        return None
    sections = list(_SECTION.iter_unpack(contents[table : table + count * _SECTION.size]))
    bodies = [contents[offset : offset + size] for _, _, offset, size, *_ in sections]

    image, starts = bytearray(), dict[int, int]()
    symbols, relocations = list[tuple[str, int, int, int]](), list[tuple[int, int, int, int, int]]()
    for number, (kind, flags, _, _, link, patched, alignment) in enumerate(sections):
        if flags & _SHF_WRITE:
            return None
        if flags & _SHF_ALLOC:
            image += bytes(-len(image) % max(alignment, 1))
            starts[number] = len(image)
            image += bodies[number]
        elif kind == _SHT_SYMTAB:
            names = bodies[link]
            for at, *fields in _SYMBOL.iter_unpack(bodies[number]):
                symbols.append((names[at : names.index(0, at)].decode(), *fields))
        elif kind == _SHT_RELA:
            relocations += [(patched, *fields) for fields in _RELOCATION.iter_unpack(bodies[number])]
    imported = {name: resolve(name) for name, _, section, _ in symbols if name and not section}
    if None in imported.values() or any(kind != _R_X86_64_64 for _, _, kind, _, _ in relocations):
        return None

    base = _new_pages(len(image))
    addresses = [
        base + starts[at] + value if at in starts else imported.get(name) or 0 for name, _, at, value in symbols
    ]
    for patched, offset, _, symbol, addend in relocations:
        struct.pack_into("<Q", image, starts[patched] + offset, addresses[symbol] + addend)
    ctypes.memmove(base, bytes(image), len(image))
    _make_executable(base, len(image))
    exported = {name: address for (name, kind, *_), address in zip(symbols, addresses) if kind == _GLOBAL_FUNCTION}
    return exported, partial(_free, base, len(image))


def check() -> None:
    """Raises OSError if Linux refuses to make memory executable."""
    if sys.platform == "linux":
        _make_executable(base := _new_pages(1), 1)
        _free(base, 1)


def _new_pages(size: int) -> int:
    """An `mmap` object would unmap them as Python shuts down, when a daemon thread may still be running the code."""
    if (base := int(_libc().mmap(None, size, _READ_WRITE, _PRIVATE_ANONYMOUS, -1, 0))) == _MAP_FAILED:
        raise MemoryError("no memory is left for machine code")
    return base


def _make_executable(base: int, size: int) -> None:
    if _libc().mprotect(base, size, _READ_EXECUTE):
        number = ctypes.get_errno()
        _free(base, size)
        raise OSError(number, f"cannot make memory executable: {os.strerror(number)}")


def _free(base: int, size: int) -> None:
    _libc().munmap(base, size)


@cache
def _libc() -> Any:
    libc, pages = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes, libc.mmap.restype = (*pages, *[ctypes.c_int] * 3, ctypes.c_long), ctypes.c_void_p
    libc.mprotect.argtypes, libc.munmap.argtypes = (*pages, ctypes.c_int), pages
    return libc
