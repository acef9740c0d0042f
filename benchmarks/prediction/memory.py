"""The memory that a block sees, and its loads and stores. Global memory is this process's own."""

import ctypes
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.prediction import integers
from benchmarks.prediction.threads import InterpreterError

_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}

# Where CUDA puts things in constant bank 0 on an H100. The sizes of the block and the grid come first.
_STACK_POINTER, _PARAMETERS = 0x28, 0x210


class Access(NamedTuple):
    """One load or store by a block. Each warp among the threads makes one request."""

    space: str  # "global", "shared" or "local"
    is_store: bool
    width: int  # in bytes
    threads: np.ndarray
    addresses: np.ndarray


class Ranges:
    """Ranges of addresses that do not overlap, each given as (start, end)."""

    def __init__(self, ranges):
        self.starts, self.ends = np.array([(0, 0), *sorted(ranges)], np.int64).T

    def find(self, addresses):
        """The number of the range that holds each address, counted from 1; or 0 if none does."""
        numbers = np.searchsorted(self.starts, addresses, "right") - 1
        return np.where((addresses > 0) & (addresses < self.ends[numbers]), numbers, 0)


def readable_memory():
    """A load elsewhere would end the process. A kernel may read uploads that were made and cached long before."""
    mappings = (line.split()[:2] for line in Path("/proc/self/maps").read_text().splitlines())
    ranges = ([int(end, 16) for end in span.split("-")] for span, rights in mappings if rights.startswith("rw"))
    return Ranges(ranges)


def host_bytes(start, end):
    return np.frombuffer((ctypes.c_char * int(end - start)).from_address(int(start)), np.uint8)


class Memory:
    def __init__(self, launch, readable, writable):
        code = launch.code
        self.accesses = []
        self._allowed = {False: readable, True: writable}
        self._local_bytes = code.local_bytes
        # All ones is NaN in every float type, so a result that depends on unwritten memory is seen to be wrong.
        self._on_chip = {
            "shared": np.full(code.shared_bytes, 0xFF, np.uint8),
            "local": np.full(code.local_bytes * launch.block_size, 0xFF, np.uint8),
        }
        banks = {0: _launch_bank(launch), **code.constant_banks}
        self._banks = {number: _word_at_each_byte(data) for number, data in banks.items()}

    def constant(self, bank, addresses):
        if bank not in self._banks or addresses.max() >= len(self._banks[bank]):
            raise InterpreterError(f"unknown constant in bank {bank}; `__device__` variables are not supported")
        return self._banks[bank][addresses]

    def locate(self, access):
        """Log the access. Gives an array of bytes, and the indices into it, with a row for each thread."""
        space, addresses = access.space, access.addresses
        if (addresses % access.width).any():
            raise InterpreterError(f"a misaligned access to {space} memory")
        if space == "global":
            inside = self._allowed[access.is_store].find(addresses).all()
        else:
            inside = addresses.max() < (self._local_bytes if space == "local" else len(self._on_chip[space]))
        if not inside:
            raise InterpreterError(f"an access out of the bounds of {space} memory")
        self.accesses.append(access)
        if space == "global":
            data, starts = host_bytes(addresses.min(), addresses.max() + access.width), addresses - addresses.min()
        else:
            data, starts = self._on_chip[space], addresses + access.threads * self._local_bytes * (space == "local")
        return data, starts[:, None] + np.arange(access.width)


def _launch_bank(launch):
    bank = bytearray(np.uint32([launch.block_size, 1, 1, launch.blocks, 1, 1]).tobytes().ljust(_STACK_POINTER, b"\0"))
    bank += np.uint32(launch.code.local_bytes).tobytes()
    bank = bank.ljust(_PARAMETERS, b"\0")
    for (offset, _), argument in zip(launch.code.parameters, launch.arguments):
        bank = bank.ljust(_PARAMETERS + offset, b"\0") + argument
    return bytes(bank)


def _word_at_each_byte(data):
    return np.ndarray(len(data), "<u4", data + bytes(3), strides=1).astype(np.int64)


def _locate(step, space, *, is_store):
    threads = np.flatnonzero(step.active)
    addresses = step.address(step.operands[0 if is_store else 1], wide=space == "global")[threads]
    return step.threads.memory.locate(Access(space, is_store, step.choose(_WIDTHS, 4), threads, addresses))


def _load(step, space):
    data, indices = _locate(step, space, is_store=False)
    width = indices.shape[1]
    loaded = np.zeros((step.threads.count, max(width, 4)), np.uint8)
    loaded[step.active, :width] = data[indices]
    type = step.choose(integers.TYPES, integers.TYPES["U32"])
    words = [integers.narrowed(word, type) for word in loaded.view("<u4").astype(np.int64).T]
    return words if width > 4 else words[0]


def _store(step, space):
    data, indices = _locate(step, space, is_store=True)
    width = indices.shape[1]
    words = np.stack([step.word(1, part) for part in range(max(width // 4, 1))], axis=1)
    data[indices] = words.astype("<u4").view(np.uint8)[step.active, :width]
    return ()


# LD and ST take a generic address, which is a global one unless the code has read where the other spaces lie.
INSTRUCTIONS = {
    "LDG": lambda s: _load(s, "global"),
    "LD": lambda s: _load(s, "global"),
    "LDS": lambda s: _load(s, "shared"),
    "LDL": lambda s: _load(s, "local"),
    "STG": lambda s: _store(s, "global"),
    "ST": lambda s: _store(s, "global"),
    "STS": lambda s: _store(s, "shared"),
    "STL": lambda s: _store(s, "local"),
}
